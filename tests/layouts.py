"""dist/test_ranks.py runs this under torchrun: many runs in one set of ranks, which take long to start."""

import contextlib
import gc
import json
import sys
from pathlib import Path

import psutil
import tiny
import torch
from shortcuts import import_vllm_for_many_starts, write_report_without_charts
from torch.distributed import distributed_c10d

import rlhf
from rlhf.distributed.deepspeed_compat import full_numel
from rlhf.models import classifier_adapter
from rlhf.rewards import classifier
from rlhf.tracking import tracker
from rlhf.train import models


def reached():
    return int(rlhf.dist.all_reduce(torch.ones(1, device=tiny.DEVICE)))


def load_model(*args, original=models.load_model, **options):
    model = original(*args, **options)
    held = sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters())
    seen["loaded shares"].append(held / sum(map(full_numel, model.parameters())))
    return model


def unpickled(tensor, size, *rest, original=distributed_c10d._tensor_to_object):  # noqa: SLF001
    """Every object that torch's collectives deliver passes through here."""
    seen["bytes received"] += int(size)
    return original(tensor, size, *rest)


distributed_c10d._tensor_to_object = unpickled  # noqa: SLF001
import_vllm_for_many_starts()
gc.freeze()  # as conftest.py does, and for the same reason
gc.freeze = gc.unfreeze = lambda: None
models.load_model = classifier.load_model = classifier_adapter.load_model = load_model
tracker.write_report = write_report_without_charts
for words in json.loads(Path(sys.argv[1]).read_text()):
    seen = {"rewarded": 0, "bytes received": 0, "loaded shares": [], "trained tokens": []}
    reward = None if any(word.startswith("reward.model=") for word in words) else tiny.varied
    with rlhf.Trainer(rlhf.load_config(None, [*words, "reward.isolate=false"]), reward=reward) as trainer:

        def prepare(batch, original=trainer.run.algorithm.prepare, seen=seen, size=trainer.config.rollout.samples):
            minibatches = original(batch)
            trained = {each.sample.index: each.sample.trajectory for part in minibatches for each in part.experiences}
            groups = {}
            for index, trajectory in trained.items():
                slot = index // size
                groups[slot] = groups.get(slot, len(trajectory.prompt_ids)) + len(trajectory.response_ids)
            seen["trained tokens"].append(list(groups.values()))
            return minibatches

        def score(groups, *rest, original=trainer.run.task.rewards.score, seen=seen, **options):
            seen["rewarded"] += sum(len(group.samples) for group in groups)
            return original(groups, *rest, **options)

        trainer.run.algorithm.prepare, trainer.run.task.rewards.score = prepare, score
        seen["bytes received"] = 0
        trainer.fit()
        connections = psutil.Process().net_connections()
        seen["listening"] = sorted({each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN})
        seen["bytes in fit"] = seen["bytes received"]
        with rlhf.infer_guard(trainer):
            seen["reached"] = [reached()]
        seen["reached"].append(reached())
        with contextlib.suppress(ZeroDivisionError), rlhf.infer_guard(trainer):
            seen["source"] = int(rlhf.dist.broadcast(tiny.ids(torch.distributed.get_rank())))
            raise ZeroDivisionError
        seen["reached"].append(reached())
        (trainer.output / f"seen-{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
torch.distributed.destroy_process_group()
