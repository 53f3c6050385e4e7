"""Apart from tiny.py, so that a reward's worker need not import torch."""


def varied(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]
