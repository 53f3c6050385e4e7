"""A reward as verl calls it: once a sample. The other keys of its result become metrics."""


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = ground_truth in solution_str
    return {"score": is_right - len(solution_str) / 1000, "acc": is_right}
