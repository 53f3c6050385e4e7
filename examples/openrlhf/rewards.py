"""A reward as OpenRLHF calls it: by position, with each response at the end of its query."""

import torch


def reward_func(queries, prompts, labels):
    responses = [query[len(prompt) :] for query, prompt in zip(queries, prompts, strict=True)]
    right = torch.tensor([float(label in response) for response, label in zip(responses, labels, strict=True)])
    lengths = torch.tensor([float(len(response)) for response in responses])
    return {"rewards": right - lengths / 1000, "scores": right, "extra_logs": {"characters": lengths}}
