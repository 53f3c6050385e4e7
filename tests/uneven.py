"""What the tests of asynchronous runs share: prompts that are all different, and what was trained at each step."""

import tiny

PROMPTS_A_STEP = 3
# The tiny model ends a response with a chance of about 1 in 20 at each token, so the lengths have a long tail.
UNEVEN = ("algo.name=grpo", "rollout.samples=2", "rollout.max_tokens=60", "rollout.max_staleness=2", "train.steps=6")


def distinct_prompts(folder, steps=6):
    """The setting for a file of exactly one pass."""
    rows = [{"prompt": f"{number}: {tiny.PROMPTS[number % 3]}"} for number in range(steps * PROMPTS_A_STEP)]
    return f"data.train={tiny.write_lines(folder / 'distinct.jsonl', rows)}"


def assert_each_prompt_once_within_the_bound(folder, samples=2, bound=2):
    rows = tiny.read_lines(folder / "metrics.jsonl")
    records = [each for row in rows for each in tiny.read_lines(folder / f"rollouts/step-{row['step']}.jsonl")]
    numbers = sorted(int(record["prompt"].partition(":")[0]) for record in records)
    assert numbers == sorted(list(range(len(rows) * PROMPTS_A_STEP)) * samples), folder
    assert 0 < max(row["rollout/staleness_max"] for row in rows) <= bound, folder
    assert max(record["staleness"] for record in records) == max(row["rollout/staleness_max"] for row in rows)
    assert all(row["sync/logprob_gap"] < 1e-4 and row["time/wait"] >= 0 for row in rows), folder
