"""Users' code finds its own rank's GPU, in a worker process and in a thread."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from rlhf import Environment, Step
from rlhf.sandbox.own_gpu import variables_with_own_gpu_first

READS_ITS_GPUS = """
import os

def reward(completions):
    first, *_, last = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return [100 * int(os.environ["LOCAL_RANK"]) + 10 * int(first) + int(last)] * len(completions)
"""


@pytest.fixture
def as_third_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(("visible", "expected"), [(None, "2,1,0,3"), ("4,5,GPU-ab,7", "GPU-ab,5,4,7")])
def test_a_child_has_the_ranks_gpu_first_and_the_spare_ones_where_they_were(
    as_third_rank, monkeypatch, visible, expected
):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "2"} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    assert variables_with_own_gpu_first() == {"CUDA_VISIBLE_DEVICES": expected, "LOCAL_RANK": "0"}


@pytest.mark.cpu_only("the rank's number is made up")
def test_a_reward_worker_is_started_so(as_third_rank, monkeypatch, run_job, tmp_path):
    from rlhf.jobs.score import score

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    (tmp_path / "reads.py").write_text(READS_ITS_GPUS)
    rows = run_job(score, "out.jsonl", f"reward.fn={tmp_path}/reads.py", rows=[{"prompt": "a", "responses": ["b"]}])
    assert rows[0]["scores"] == [67]


@pytest.mark.cpu_only("the rank's number is made up")
def test_each_thread_that_runs_users_code_selects_the_ranks_gpu(make_trainer, monkeypatch):
    selected = threading.local()

    cuda = SimpleNamespace(is_initialized=lambda: True, set_device=lambda gpu: setattr(selected, "gpu", gpu))
    monkeypatch.setattr("rlhf.sandbox.own_gpu._local_rank", lambda: 2)
    monkeypatch.setattr("rlhf.sandbox.own_gpu.sys", SimpleNamespace(modules={"torch": SimpleNamespace(cuda=cuda)}))

    async def reward(completion_ids):
        return [selected.gpu] * len(completion_ids)

    class Plain(Environment):
        def step(self, action):
            return Step(reward=selected.gpu, done=True)

    class Async(Environment):
        async def step(self, action):
            return Step(reward=selected.gpu, done=True)

    for options in ({"reward": reward}, *({"reward": None, "environment": kind} for kind in (Plain, Async))):
        assert make_trainer("train.steps=1", **options).fit()["reward/mean"] == 2
