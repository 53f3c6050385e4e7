"""rollout/test_dedicated_ranks.py runs this under torchrun: many runs in one set of ranks, which take long to start.

Each run is a list of settings. A word that starts with "+" is not a setting, and says what is to happen to the run.
"""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import tiny
import torch
import transformers
from shortcuts import import_vllm_for_many_starts, write_report_without_charts

import rlhf
from rlhf.distributed.channel import Channel
from rlhf.models import weights
from rlhf.rollout import weight_stream
from rlhf.rollout.generating_loop import GeneratingLoop
from rlhf.tracking import tracker

RANK = os.environ["RANK"]


def often_flat(completion_ids):
    return [float(len(ids) > 8) for ids in completion_ids]


class Breaks(rlhf.Environment):
    def reset(self, row):
        self.breaks = row["prompt"].startswith("12:")

    def step(self, action):
        return rlhf.Step(reward=1 / (not self.breaks) * len(action), done=True)


class Events:
    def __init__(self, events):
        self.events = events

    def on_step(self, trainer, metrics):
        if "+signal" in self.events and trainer.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        if "+dawdles" in self.events and trainer.step == 2:
            time.sleep(3)
        if "+edit" in self.events:
            trainer.model.get_input_embeddings().weight.data.mul_(1.5)


def broadcast(channel, tensor, usual=Channel.broadcast):
    usual(channel, tensor)
    if tensor.is_floating_point():
        seen["elements broadcast"] += tensor.numel()
        if "+damage" in words and channel.roles.rank == channel.roles.generating[-1]:
            tensor.view(-1)[0] += 1e-3
    return tensor


def receive(channel, seconds, usual=Channel.receive):
    messages = usual(channel, seconds)
    seen["groups received"] += sum(type(message).__name__ == "EndedGroup" for message in messages)
    return messages


def serve(loop, usual=GeneratingLoop.serve):
    end = usual(loop)
    seen["elements kept"] = sum(each.numel() for each in loop._model.parameters() if not each.is_meta)  # noqa: SLF001
    return end


GeneratingLoop.serve = serve
import_vllm_for_many_starts()
gc.freeze()  # as conftest.py does, and for the same reason
gc.freeze = gc.unfreeze = lambda: None
weights.BUCKET_ELEMENTS = weight_stream.BUCKET_ELEMENTS = 20_000  # so that a tiny model takes several
tracker.write_report = write_report_without_charts
for words in json.loads(Path(sys.argv[1]).read_text()):
    seen = {"elements broadcast": 0, "groups received": 0}
    config = rlhf.load_config(None, [*(word for word in words if not word.startswith("+")), "reward.isolate=false"])
    options = {"callbacks": [Events(words)], "environment": Breaks if "+breaks" in words else None}
    kept_in_float32 = ["model.norm.weight"] if "+float32-norms" in words else None  # until DeepSpeed casts it
    try:
        with (
            mock.patch.object(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", kept_in_float32),
            mock.patch.multiple(Channel, broadcast=broadcast, receive=receive),
            rlhf.Trainer(config, reward=often_flat if "+flat" in words else tiny.varied, **options) as trainer,
        ):
            seen |= {"metrics": trainer.fit(), "step": trainer.step, "trains": trainer.trains}
    except (rlhf.UserError, rlhf.SyncError, SystemExit) as error:
        seen["error"] = f"{type(error).__name__}: {error}"
    Path(f"{config.output}.{RANK}.json").write_text(json.dumps(seen))
torch.distributed.destroy_process_group()
