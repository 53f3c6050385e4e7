"""vLLM beside a trainer: its start, its failures, its sleep, and the options that it gets on a GPU."""

import gc
import os
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from processes import finish, start

from rlhf import Predictor
from rlhf.config.schema import EngineConfig
from rlhf.distributed.ranks import ALONE
from rlhf.inference import select, vllm_options
from rlhf.inference.interface import EnginePlan
from rlhf.inference.vllm_compat import allow_sleep_on_a_shared_gpu
from rlhf.inference.vllm_options import gpu_arguments
from rlhf.types import MemoryPlan


@pytest.mark.wide
def test_a_second_start_has_the_same_compile_cache_key(make_trainer):
    def key(**options):
        trainer = make_trainer("rollout.engine=vllm", **options)
        return trainer.run.predictor.engine.llm.llm_engine.vllm_config.compute_hash()

    assert key() == key() != key(model="llama-tied")


@pytest.mark.parametrize("stage", ["warming up", "after the core has started"])
def test_an_engine_that_fails_to_start_is_freed_before_hf_starts(monkeypatch, stage):
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine

    held, alive = [], []

    def fail(owner, *_):
        core = owner if isinstance(owner, EngineCore) else owner.engine_core.engine_core
        model = core.model_executor.driver_worker.worker.model_runner.model
        held.extend(map(weakref.ref, (*model.parameters(), model)))
        raise NotImplementedError("no kernel for this model")

    def start_hf(*args, usual=select.HfEngine):
        alive.extend(each for each in held if each() is not None)
        return usual(*args)

    if stage == "warming up":
        usual = EngineCore._initialize_kv_caches  # noqa: SLF001  (the fault is planted inside vLLM)
        monkeypatch.setattr(EngineCore, "_initialize_kv_caches", lambda core, config: fail(core, usual(core, config)))
    else:
        monkeypatch.setattr(LLMEngine, "get_supported_tasks", fail)
    monkeypatch.setattr(select, "HfEngine", start_hf)
    predictor = Predictor(tiny.model(), tiny.tokenizer())
    predictor.enable()
    assert predictor.engine_name == "hf" and held and not alive
    predictor.close()
    gc.collect()
    assert torch.distributed.is_initialized()


def test_sleep_survives_another_process_that_grows_meanwhile(monkeypatch):
    """vLLM's own GPU worker, on a card whose free memory falls."""
    from vllm.v1.worker.gpu_worker import Worker

    free, levels = iter(range(100, 0, -1)), []
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (next(free), 100))
    worker = SimpleNamespace(sleep_mode_backend=SimpleNamespace(suspend=levels.append))
    worker.vllm_config = SimpleNamespace(model_config=SimpleNamespace(enable_nccl_comm_suspend=False))
    worker.sleep = partial(Worker.sleep, worker)
    with pytest.raises(AssertionError, match="Memory usage increased"):
        worker.sleep(level=1)
    allow_sleep_on_a_shared_gpu(worker)
    worker.sleep(level=1)
    assert levels == [1, 1]


@pytest.fixture
def on_one_gpu(monkeypatch):
    """vLLM's own parser reads the options that a rank would give it, on a card of 80 GB with 60 free."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (60e9, 80e9))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def options(needs, **settings):
        config = EngineConfig(**settings)
        ours = gpu_arguments(config, needs, offloads=True, ranks=ALONE)
        return vllm_options.import_vllm().EngineArgs(**vllm_options.with_user_options(ours, config.vllm))

    return options


def test_a_planned_engine_asks_for_its_cache_alone_and_runs_all_samples_at_once(on_one_gpu):
    memory = MemoryPlan(2, 4096, cache_bytes=int(8e9))
    sleeping, awake = (
        on_one_gpu(EnginePlan(memory=memory, samples=512, may_stay_awake=stays)) for stays in (False, True)
    )
    assert (sleeping.kv_cache_memory_bytes, sleeping.gpu_memory_utilization, sleeping.max_num_seqs) == (8e9, 0.1, 512)
    assert sleeping.enable_sleep_mode and not awake.enable_sleep_mode and not awake.disable_custom_all_reduce


def test_ranks_that_each_see_one_gpu_reduce_by_nccl_alone(on_one_gpu):
    options = on_one_gpu(EnginePlan(), tensor_parallel=2, vllm={"compilation_config": {"cudagraph_num_of_warmups": 3}})
    assert options.disable_custom_all_reduce and options.compilation_config.pass_config.fuse_allreduce_rms is False
    assert options.compilation_config.cudagraph_num_of_warmups == 3
    from vllm.envs import environment_variables

    assert not any(environment_variables[f"VLLM_ALLREDUCE_USE_{name}"]() for name in ("SYMM_MEM", "FLASHINFER"))


@pytest.mark.wide
@pytest.mark.cpu_only("on a GPU vLLM always compiles")
@pytest.mark.parametrize("has_compiler", [False, True])
def test_vllm_compiled_on_a_cpu_follows_the_weights(settings_for, tmp_path, has_compiler):
    """In a process of its own, since vLLM's compiler changes torch's settings for good."""
    program = "import sys, rlhf.train.build as t, rlhf.cli.main as cli; t.should_compile_cpu_engine = lambda *_: True"
    words = settings_for(
        "rollout.engine=vllm", "reward.fn=varied_reward:varied", "train.steps=3", f"output={tmp_path}/run"
    )
    variables = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    if not has_compiler:
        variables |= {"CXX": "/no/such/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    printed = finish(start("-c", f"{program}; cli.main(sys.argv[1:])", "grpo", *words, variables=variables))
    assert "Engine: vllm" in printed and ("Trying vLLM uncompiled" in printed) != has_compiler
    assert all(step["sync/logprob_gap"] < 1e-4 for step in tiny.read_lines(tmp_path / "run/metrics.jsonl"))
