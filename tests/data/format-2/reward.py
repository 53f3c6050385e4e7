def reward(completion_ids):
    return [sum(ids) % 17 / 17 for ids in completion_ids]
