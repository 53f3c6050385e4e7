"""The host memory that offloading uses."""

from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from watching import record_host_buffers

from rlhf import infer_guard
from rlhf.distributed.offload import Offloader, optimizer_tensors


def test_host_buffers_are_reused_and_views_stay_joined():
    flat, offloader, buffers = torch.arange(8.0, device=tiny.DEVICE), Offloader(), []
    holder = SimpleNamespace(optimizer=None, parts=[flat[:4], {"rest": flat[4:]}])
    for _ in range(2):
        with record_host_buffers() as filled, offloader.offloaded(optimizer_tensors(holder)):
            assert flat.untyped_storage().nbytes() == 0
            buffers += filled
        flat += 1
    first, second = buffers
    assert first.data_ptr() == second.data_ptr() and len(first) == flat.nbytes
    assert holder.parts[1]["rest"].tolist() == [6, 7, 8, 9]


@pytest.mark.wide
def test_host_memory_is_flat_over_300_switches(make_trainer):
    trainer, sizes = make_trainer("rollout.engine=vllm", "train.zero_stage=2", "algo.kl_coef=0.1"), []
    trainer.fit()
    for _ in range(320):
        with infer_guard(trainer, offload_model=True) as predictor:
            predictor.predict(["x"], max_tokens=1)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[20] < 0.03 * min(sizes[20], 1e9)  # what earlier tests left must not widen the margin
