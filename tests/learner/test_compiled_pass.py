"""The compiled training pass has the plain one's gradients, and compiles once."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import families
import numpy
import pictures
import pytest
import tiny
import torch
from comparing import outcome
from shortcuts import wide
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.multiprocessing.reductions import StorageWeakRef

from rlhf.distributed import threads
from rlhf.distributed.ranks import ALONE
from rlhf.learner import heads, layers
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.packing import shared_pack
from rlhf.learner.policy_model import PolicyModel, Replay
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.models.experts import has_experts


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    layers.compiled_function.cache_clear()
    torch.compiler.reset()


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
def backend(request, monkeypatch):
    """aot_eager traces the same graphs, and spares the minutes that a C++ compiler takes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=request.param))


def test_any_pack_has_the_plain_gradient_and_none_compiles_again(backend):
    model = tiny.model("qwen3")
    plain, policy_model = copy.deepcopy(model), PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    before = counters["stats"]["unique_graphs"]
    compile_pass_across_ranks(policy_model, "policy", 64, 0.7, ranks=ALONE)
    graphs = counters["stats"]["unique_graphs"]
    assert (
        policy_model.fast_paths.compiled_layers and graphs > before and all(p.grad is None for p in model.parameters())
    )
    for seed, group_sizes in enumerate([(3, 1, 4), (2,), (1, 1, 1, 1, 1), (8,) * 6]):
        samples = tiny.random_trajectories(seed, group_sizes, gaps=True)
        expected = torch.cat([tiny.plain_logprobs(plain, sample, 0.7) for sample in samples])
        with layers.any_length_compiles_once():
            logprobs = policy_model(shared_pack(samples, tiny.DEVICE), 0.7).logprobs.cpu()
            ((logprobs + expected) @ torch.randn(len(expected))).backward()
        torch.testing.assert_close(logprobs, expected, rtol=1e-5, atol=1e-4)
    ours, theirs = ({name: p.grad for name, p in each.named_parameters()} for each in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-4)
    assert counters["stats"]["unique_graphs"] == graphs
    assert all("forward" not in vars(layer) for layer in layers.decoder_layers(model))


@pytest.mark.wide
def test_a_compiled_run_resumes_on_the_same_bits(make_trainer):
    def fit(*settings):
        torch.compiler.reset()  # as in a new process
        trainer = make_trainer(
            "algo.name=grpo", "train.compile=true", "rollout.temperature=0.7", *settings, model="qwen3"
        )
        trainer.fit()
        assert trainer.run.models.policy.policy_model.fast_paths.compiled_layers
        return trainer.output

    assert outcome(fit("train.steps=4", f"output={fit()}")) == outcome(fit("train.steps=4"))


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["aot_eager"], indirect=True)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "algo.name=grpo train.zero_stage=3 algo.entropy_coef=0.1"),
        (
            "llama",
            "algo.name=grpo model.lora.rank=4 algo.kl_coef=0.1 train.gradient_checkpointing=true train.zero_stage=2",
        ),
        ("llama", "algo.name=grpo model.lora.rank=4 train.gradient_checkpointing=true train.zero_stage=3"),
        ("llama", "critic.path={model} algo.kl_coef=0.1 rollout.engine=vllm"),
        ("mixtral", "algo.name=grpo algo.replay_experts=true train.zero_stage=3 train.gradient_checkpointing=true"),
        ("mixtral", "algo.name=grpo model.lora.rank=4 model.lora.experts=true"),
        ("qwen3_5", "algo.name=grpo data.train={pictures}"),
    ],
)
def test_a_compiled_run_takes_the_plain_runs_steps(make_trainer, tmp_path, backend, capsys, family, settings):
    folder = families.save(family, tmp_path / "model")
    settings = settings.format(model=folder, pictures=pictures.write_rows(tmp_path)).split()
    settings += [f"model.path={folder}", "train.micro_batch_tokens=50", "train.steps=3"]
    plain, compiled = (make_trainer(*settings, f"train.compile={choice}").fit() for choice in (False, True))
    printed = capsys.readouterr().out
    assert printed.count("Compiling the policy's pass") == 1 and "uncompiled" not in printed
    for key in ("reward/mean", "policy/grad_norm", "value/grad_norm", "policy/entropy"):
        assert compiled.get(key, 0) == pytest.approx(plain.get(key, 0), rel=1e-3)


@pytest.mark.parametrize("backend", ["aot_eager"], indirect=True)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3_moe", torch.bfloat16),
        *(wide(name, torch.float32) for name in ("gpt_oss", "deepseek_v3", "gemma4-moe", "granitemoehybrid", "lfm2")),
    ],
)
@pytest.mark.wide
def test_layers_with_experts_or_recurrences_compile_once(backend, family, dtype):
    model = families.model(family).to(tiny.DEVICE, dtype)
    policy_model, generator = PolicyModel(model), numpy.random.default_rng(0)
    policy_model.replay = Replay(experts=has_experts(model))
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    compile_pass_across_ranks(policy_model, "policy", 64, 1.0, ALONE)
    graphs = counters["stats"]["unique_graphs"]
    assert policy_model.fast_paths.compiled_layers

    def gradient(samples, is_compiled):
        policy_model.use(compiled_layers=is_compiled)
        model.zero_grad()
        with layers.any_length_compiles_once():
            policy_model(policy_model.pack(samples, tiny.DEVICE), 1.0).logprobs.sum().backward()
        return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])

    for seed, group_sizes in enumerate([(3, 1, 4), (8,) * 3]):
        samples = [
            replace(each, experts=generator.random((len(each.prompt_ids + each.response_ids), 2, 4)).argsort()[..., :2])
            for each in tiny.random_trajectories(seed, group_sizes)
        ]
        compiled, plain = gradient(samples, True), gradient(samples, False)
        assert (compiled - plain).norm() < (1e-4 if dtype == torch.float32 else 0.03) * plain.norm()
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.wide
def test_compiled_layers_under_zero_3_keep_no_weight_whole_for_the_backward_pass(make_trainer, backend):
    limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    never_kept = f"train.deepspeed={ {'zero_optimization': {f'stage3_{name}': 0 for name in limits}} }"
    trainer = make_trainer("algo.name=grpo", "train.zero_stage=3", "train.compile=true", never_kept, "train.steps=1")
    layer, gathered, alive = layers.decoder_layers(trainer.model)[0], [], []
    weight = layer.mlp.up_proj.weight

    def gather_a_copy(*_):  # on one rank, the gathered weight would be the shard itself
        weight.data = weight.data.clone()
        gathered.append(StorageWeakRef(weight.untyped_storage()))

    layer.register_forward_pre_hook(gather_a_copy)
    trainer.run.models.policy.policy_model.head.register_forward_hook(
        lambda *_: alive.append((weight.numel(), not gathered[-1].expired()))
    )
    assert trainer.fit()["policy/grad_norm"] > 0 and trainer.run.models.policy.policy_model.fast_paths.compiled_layers
    assert set(alive) == {(0, False)}


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["aot_eager"], indirect=True)
def test_a_run_whose_steps_take_one_thread_compiles_nothing_in_them(make_trainer, backend, monkeypatch):
    """A GPU rank starts with all of its threads, and then trains with one."""
    monkeypatch.setattr(threads, "groups", SimpleNamespace(device=lambda: torch.device("cuda")))
    torch.set_num_threads(2)
    try:
        trainer = make_trainer("algo.name=grpo", "train.compile=true", "train.gradient_checkpointing=true")
        graphs = counters["stats"]["unique_graphs"]
        trainer.fit()
    finally:
        torch.set_num_threads(1)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.cpu_only("a GPU's kernels come from Triton")
def test_without_a_compiler_the_run_says_so_and_goes_on(make_trainer, capsys):
    with inductor_config.patch({"cpp.cxx": ("/no/such/g++",), "force_disable_caches": True}):
        metrics = make_trainer("train.compile=true").fit()
    assert "runs uncompiled, since torch.compile failed" in capsys.readouterr().out
    assert metrics["policy/grad_norm"] == make_trainer().fit()["policy/grad_norm"]


def test_a_compiler_that_gets_it_wrong_is_not_used(make_trainer, monkeypatch, capsys):
    def miscompiled(function, **_):
        return lambda *args, **kwargs: 1.1 * function(*args, **kwargs)

    monkeypatch.setattr(layers, "compiled_function", miscompiled)
    monkeypatch.setattr(heads, "compiled_function", lambda function: function)
    metrics = make_trainer("train.compile=true").fit()
    assert "differ from the plain pass's" in capsys.readouterr().out
    assert metrics["policy/grad_norm"] == make_trainer().fit()["policy/grad_norm"]
