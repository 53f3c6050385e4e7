"""Run under torchrun by test_ranks.py: rank 1's engine is a little wrong, and all of the groups are flat."""

import sys
from dataclasses import replace

import torch

import rlhf
from rlhf.dist import groups
from rlhf.engines import hf
from rlhf.run import inputs


def shifted(row, finish, usual=hf._trajectory):
    trajectory = usual(row, finish)
    return replace(trajectory, logprobs=[logprob + 0.006 for logprob in trajectory.logprobs])


if groups.rank() == 1:
    hf._trajectory = shifted
    inputs.raw_rows = None  # rank 0 reads for all
try:
    rlhf.Trainer(rlhf.load_config(None, sys.argv[1:]), reward=lambda completions: [1] * len(completions)).fit()
except rlhf.SyncError as error:
    print(error)
torch.distributed.destroy_process_group()
