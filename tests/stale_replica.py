"""objectives/test_gap_check.py runs this under torchrun: rank 1's engine is a little wrong, and every group is flat."""

import sys
from dataclasses import replace

import torch

import rlhf
from rlhf.distributed import groups
from rlhf.inference.hf import HfEngine
from rlhf.train import rl_task as inputs


def shifted(trajectory):
    return replace(trajectory, logprobs=[logprob + 0.006 for logprob in trajectory.logprobs])


def advance(engine, usual=HfEngine.advance):
    return [(key, shifted(trajectory)) for key, trajectory in usual(engine)]


if groups.rank() == 1:
    HfEngine.advance = advance
    inputs.raw_rows = None  # rank 0 reads for all
try:
    rlhf.Trainer(rlhf.load_config(None, sys.argv[1:]), reward=lambda completions: [1] * len(completions)).fit()
except rlhf.SyncError as error:
    print(error)
torch.distributed.destroy_process_group()
