"""Tests run this under torchrun: many runs in one set of ranks, which take long to start."""

import json
import sys
from pathlib import Path

import tiny
import torch
from shortcuts import write_report_without_charts

import rlhf
from rlhf.tracking import tracker

tracker.write_report = write_report_without_charts
for words in json.loads(Path(sys.argv[1]).read_text()):
    config = rlhf.load_config(None, words)
    with rlhf.Trainer(config, reward=tiny.varied if config.algo.name in ("grpo", "ppo") else None) as trainer:
        trainer.fit()
torch.distributed.destroy_process_group()
