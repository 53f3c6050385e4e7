"""The compiled training pass has the plain one's gradients, and compiles once."""

import copy

import pytest
import tiny
import torch
from comparing import outcome
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from rlhf.dist.ranks import ALONE
from rlhf.learner import heads, layers
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.network import Network
from rlhf.learner.packing import shared_pack
from rlhf.learner.trial import choose_pass_across_ranks


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    layers.compiled_function.cache_clear()
    torch.compiler.reset()


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
def backend(request, monkeypatch):
    """aot_eager traces the same graphs, and spares the minutes that a C++ compiler takes."""
    monkeypatch.setattr(torch, "compile", lambda f, usual=torch.compile, **o: usual(f, backend=request.param, **o))


def test_any_pack_has_the_plain_gradient_and_none_compiles_again(backend):
    model = tiny.model("qwen3")
    plain, network = copy.deepcopy(model), Network(model)
    choose_pass_across_ranks(network, "policy", 64, ALONE)
    before = counters["stats"]["unique_graphs"]
    compile_pass_across_ranks(network, "policy", 64, 0.7, is_sharded=False, ranks=ALONE)
    graphs = counters["stats"]["unique_graphs"]
    assert network.compiles_layers and graphs > before and all(p.grad is None for p in model.parameters())
    for seed, group_sizes in enumerate([(3, 1, 4), (2,), (1, 1, 1, 1, 1), (8,) * 6]):
        samples = tiny.random_trajectories(seed, group_sizes, gaps=True)
        expected = torch.cat([tiny.plain_logprobs(plain, sample, 0.7) for sample in samples])
        with layers.any_length_compiles_once():
            logprobs = network(shared_pack(samples, tiny.DEVICE), 0.7).logprobs.cpu()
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
        assert trainer.parts.models.policy.network.compiles_layers
        return trainer.output

    assert outcome(fit("train.steps=4", f"output={fit()}")) == outcome(fit("train.steps=4"))


@pytest.mark.parametrize("backend", ["aot_eager"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ("algo.name=grpo train.zero_stage=3 algo.entropy_coef=0.1", "head"),
        pytest.param(
            "algo.name=grpo model.lora.rank=4 algo.kl_coef=0.1 train.gradient_checkpointing=true train.zero_stage=2",
            "pass",
            marks=pytest.mark.wide,
        ),
        pytest.param("critic.path={model} algo.kl_coef=0.1 rollout.engine=vllm", "pass", marks=pytest.mark.wide),
    ],
)
def test_a_compiled_run_takes_the_plain_runs_steps(make_trainer, model_folder, backend, capsys, settings, part):
    settings = (*settings.format(model=model_folder()).split(), "train.micro_batch_tokens=50", "train.steps=3")
    plain, compiled = (make_trainer(*settings, f"train.compile={choice}").fit() for choice in (False, True))
    printed = capsys.readouterr().out
    assert printed.count(f"Compiling the policy's {part}") == 1 and "uncompiled" not in printed
    for key in ("reward/mean", "policy/grad_norm", "value/grad_norm", "policy/entropy"):
        assert compiled.get(key, 0) == pytest.approx(plain.get(key, 0), rel=1e-3)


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
