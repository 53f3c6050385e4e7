"""vLLM on the trainer's own tensors. All on real vLLM."""

from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from comparing import assert_same_steps, outcome
from shortcuts import wide

from rlhf import InferEvalModel, SyncError, UserError, infer_guard
from rlhf.inference import vllm_compat
from rlhf.inference.vllm import VllmEngine

VLLM, SHARED = ("rollout.engine=vllm", "algo.name=grpo"), "rollout.share_weights=true"
AUTO, LORA = "rollout.share_weights=auto", "model.lora.rank=4"


def storages(model):
    return {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def assert_generates_as_the_model(trainer, **options):
    with infer_guard(trainer, **options) as predictor:
        texts = predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0)
    assert texts == tiny.greedy(trainer.model, trainer.tokenizer)
    return predictor


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("llama", ("train.zero_stage=2", "algo.name=ppo")),
        wide("llama-tied", ("train.zero_stage=0",)),
        ("qwen2", (LORA, *tiny.RUNTIME_ADAPTER)),
        wide("qwen3", ("train.zero_stage=1",)),
        wide("llama", ("train.zero_stage=2", "train.offload_optimizer=true", "rollout.max_staleness=1")),
    ],
    ids=str,
)
def test_a_run_holds_one_copy_sends_nothing_and_takes_the_same_steps(make_trainer, monkeypatch, model, more):
    copying = make_trainer(*VLLM, *more, "rollout.share_weights=false", model=model)
    copying.fit()
    assert not storages(vllm_compat.model_of(copying.run.predictor.engine.llm)) & storages(copying.model)
    copying.close()

    monkeypatch.delattr(VllmEngine, "send_weights")
    sharing = make_trainer(*VLLM, *more, SHARED, "rollout.offload=true", model=model)
    sharing.fit()
    assert storages(vllm_compat.model_of(sharing.run.predictor.engine.llm)) <= storages(sharing.model)
    assert_same_steps(sharing.output, copying.output)


@pytest.mark.wide
@pytest.mark.parametrize("stage", [2, 0])
def test_in_bfloat16_a_resumed_run_ends_on_the_same_bits(make_trainer, stage):
    settings = (*VLLM, SHARED, "model.dtype=bfloat16", f"train.zero_stage={stage}", "train.steps=3")
    unbroken = make_trainer(*settings)
    unbroken.fit(), unbroken.close()
    stopped = make_trainer(*settings, "train.steps=1")
    stopped.fit(), stopped.close()
    make_trainer(*settings, f"output={stopped.output}").fit()
    assert outcome(stopped.output) == outcome(unbroken.output)


def test_the_guard_keeps_its_contract_and_nothing_touches_the_shared_weights(make_trainer, monkeypatch):
    trainer = make_trainer(*VLLM, SHARED, "train.zero_stage=2")
    trainer.fit()
    before, addresses, engine, levels = (
        weights_of(trainer.model),
        storages(trainer.model),
        trainer.run.predictor.engine,
        [],
    )
    if not tiny.ON_GPU:  # vLLM's sleep does nothing here, so only what is asked of it can be seen
        monkeypatch.setattr(engine, "sleeps", True)
        monkeypatch.setattr(engine.llm, "sleep", lambda level: levels.append(level))
        monkeypatch.setattr(engine.llm, "wake_up", lambda tags: True)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), infer_guard(trainer, offload_model=True) as predictor:
            InferEvalModel(trainer).disable()
            assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == tiny.greedy(
                trainer.model, trainer.tokenizer
            )
            raise ZeroDivisionError
    with pytest.raises(UserError, match="would overwrite the trainer's weights"), infer_guard(trainer) as predictor:
        predictor.set_state_dict(tiny.model(seed=1).state_dict())
    assert 2 not in levels and trainer.run.predictor.engine is engine
    trainer.close()
    assert storages(trainer.model) == addresses
    torch.testing.assert_close(weights_of(trainer.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("side", ["trainer", "vllm"])
def test_a_tensor_that_leaves_the_shared_memory_stops_the_run(make_trainer, side):
    trainer = make_trainer(*VLLM, SHARED, "train.zero_stage=0")
    engine = trainer.run.predictor.engine
    engine.load(trainer.run.models.policy.weights(0))
    norm = (trainer.model if side == "trainer" else vllm_compat.model_of(engine.llm)).model.norm.weight
    norm.data = norm.data.clone()  # the values are still right, so no probe could show it
    with pytest.raises(SyncError, match="memory"):
        engine.load(trainer.run.models.policy.weights(1))


@pytest.mark.wide
def test_in_a_loop_of_one_s_own_edits_and_new_tensors_both_arrive():
    loop = SimpleNamespace(model=tiny.model(), tokenizer=tiny.tokenizer())
    engine = assert_generates_as_the_model(loop, engine="vllm", share_weights=True).engine
    tiny.perturb(loop.model, 0.1)
    assert assert_generates_as_the_model(loop).engine is engine
    for parameter in loop.model.parameters():
        parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    predictor = assert_generates_as_the_model(loop)
    assert predictor.engine is not engine and predictor.engine.shared
    predictor.close()


@pytest.fixture
def auto_shares(monkeypatch):
    """As on a GPU, or where memory is short."""
    from rlhf.planner import choose

    usual = choose._generation_choices  # noqa: SLF001
    monkeypatch.setattr(choose, "_generation_choices", lambda *args: usual(*args[:3], was_shared=True))


def test_auto_takes_a_copy_for_another_state_dict(make_trainer, auto_shares):
    trainer, other = make_trainer(*VLLM, AUTO), tiny.model(seed=1)
    before = weights_of(trainer.model)
    with infer_guard(trainer) as predictor:
        assert predictor.engine.shared
        predictor.set_state_dict(other.state_dict())
        assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == tiny.greedy(other, trainer.tokenizer)
    torch.testing.assert_close(weights_of(trainer.model), before, rtol=0, atol=0)
    assert trainer.fit()["sync/logprob_gap"] < 1e-4


def test_auto_takes_a_copy_for_an_adapter_that_must_be_merged(make_trainer, auto_shares, capsys):
    dora = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True)
    assert make_trainer(*VLLM, AUTO, peft_config=dora).fit()["sync/logprob_gap"] < 1e-4
    assert "vLLM keeps a copy of the weights, since this adapter has to be merged" in capsys.readouterr().out
    with pytest.raises(UserError, match="share_weights is true, but this adapter"):
        make_trainer(*VLLM, SHARED, peft_config=dora)


@pytest.mark.parametrize(
    ("model", "key", "reason"),
    [
        ("llama", "train.zero_stage=3", "ZeRO-3 splits"),
        ("llama", "rollout.vllm.quantization=fp8", "gives the engine other weights"),
        ("gpt2", "seed=0", "rearranges the weights of a gpt2 model"),
    ],
)
def test_true_is_refused_where_it_cannot_be(make_trainer, monkeypatch, model, key, reason):
    monkeypatch.delattr("rlhf.train.build.load_policy_for_learner")
    with pytest.raises(UserError, match=f"rollout.share_weights is true, but .*{reason}"):
        make_trainer(*VLLM, SHARED, key, model=model)


@pytest.mark.wide
@pytest.mark.parametrize(
    "kind", ["mistral", "gemma-tied", "gemma2-tied", "gemma3_text-tied", "phi3", "granite", "glm4", "cohere-tied"]
)
def test_other_families_with_llamas_layers(kind):
    model = tiny.model(kind, num_attention_heads=2, num_key_value_heads=2)
    loop = SimpleNamespace(model=model, tokenizer=tiny.tokenizer())
    assert_generates_as_the_model(loop, engine="vllm", share_weights=True)
    tiny.perturb(model, 0.1)
    assert_generates_as_the_model(loop).close()
