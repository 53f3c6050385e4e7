"""infer_guard, Predictor and InferEvalModel, as a user calls them."""

import copy
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from shortcuts import wide
from tiny import greedy

from rlhf import InferEvalModel, Predictor, UserError, infer_guard
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.distributed.offload import weight_tensors

ENGINES = ["vllm", "hf"]


@pytest.fixture(scope="module", params=ENGINES)
def loop(request):
    """A user's own training loop, with its engine started."""
    made = SimpleNamespace(model=tiny.model(), tokenizer=tiny.tokenizer())
    with infer_guard(made, engine=request.param) as predictor:
        assert predictor.engine_name == request.param
    yield made
    predictor.close()


def all_tensors(trainer):
    state = trainer.training_state()
    weights = [tensor for model in (state.model, *state.other_models) for tensor in weight_tensors(model)]
    return weights + state.optimizer_state_and_gradients()


def snapshot(trainer):
    return {
        "tensors": [tensor.detach().clone() for tensor in all_tensors(trainer)],
        "torch": torch.get_rng_state(),
        "python": list(random.getstate()[1]),
        "numpy": np.random.get_state()[1:3],
        "modes": [module.training for module in trainer.model.modules()],
    }


@pytest.mark.parametrize(("engine", "stage"), [wide("vllm", 0), ("vllm", 2), ("vllm", 3), ("hf", 1), ("hf", 3)])
def test_everything_is_the_same_after_the_guard(make_trainer, model_folder, engine, stage):
    settings = (f"train.zero_stage={stage}", "algo.kl_coef=0.1", f"critic.path={model_folder()}")
    trainer = make_trainer(f"rollout.engine={engine}", *settings)
    trainer.fit()
    trainer.model.train()
    trainer.model.lm_head.eval()
    before = snapshot(trainer)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in all_tensors(trainer)}.values()
    resident = sum(storage.nbytes() for storage in storages)
    for fails in (False, True):
        try:
            with infer_guard(trainer, offload_model=True) as predictor:
                assert not trainer.model.training
                # hf keeps the policy.
                assert sum(storage.nbytes() for storage in storages) < (0.05 if engine == "vllm" else 0.3) * resident
                assert len(predictor.predict(tiny.PROMPTS, max_tokens=4)) == 4
                torch.rand(1), random.random(), np.random.rand()
                if fails:
                    raise ZeroDivisionError
        except ZeroDivisionError:
            assert fails
        # DeepSpeed's buckets start uninitialised, so they may hold NaN.
        torch.testing.assert_close(snapshot(trainer), before, rtol=0, atol=0, equal_nan=True)
        assert not predictor.is_available


@pytest.mark.wide
@pytest.mark.parametrize("settings", [("train.zero_stage=2",), ("train.zero_stage=3", "model.lora.rank=4")])
def test_offloading_and_stray_guards_do_not_change_training(make_trainer, settings):
    def interrupting(completion_ids):
        if busy:  # not yet in the trial
            with pytest.raises(ZeroDivisionError), infer_guard(busy, offload_model=True) as predictor:
                predictor.predict(["x"], max_tokens=3)
                raise ZeroDivisionError
        return tiny.varied(completion_ids)

    common = ("rollout.engine=vllm", "train.steps=3", "algo.kl_coef=0.1", *settings)
    quiet = make_trainer(*common, "rollout.offload=false")
    quiet.fit()
    busy = None
    busy = make_trainer(*common, "rollout.offload=true", reward=interrupting)
    busy.fit()
    with gathered_model(quiet.model), gathered_model(busy.model):
        torch.testing.assert_close(busy.model.state_dict(), quiet.model.state_dict(), rtol=0, atol=0)


def test_a_forward_pass_on_offloaded_weights_is_a_clear_error(make_trainer):
    trainer, ids = make_trainer("rollout.engine=vllm"), tiny.ids([[3, 4]])
    expected = trainer.model(ids).logits
    with infer_guard(trainer, offload_model=True):
        for use in (
            lambda: trainer.model(ids),
            lambda: trainer.model.model.embed_tokens(ids),
            trainer.model.state_dict,
        ):
            with pytest.raises(RuntimeError, match="offloaded"):
                use()
        stand_in = InferEvalModel(trainer)
        stand_in.enable()
        assert torch.equal(stand_in(ids).logits, expected)
        stand_in.disable()
    assert torch.equal(trainer.model(ids).logits, expected)


@pytest.mark.parametrize("lora", [0, 4])
def test_sleep_wake_and_offload_come_in_order(make_trainer, monkeypatch, lora):
    """On CPU vLLM's sleep frees nothing, so zeroing its weights stands in for level 2, which keeps no host copy."""
    trainer, calls = make_trainer("rollout.engine=vllm", "rollout.offload=true", f"model.lora.rank={lora}"), []
    engine = trainer.run.predictor.engine
    engine.sleeps = True
    engine.sleep()

    def record(owner, name):
        def recorded(*args, original=getattr(owner, name), **kwargs):
            calls.append((name, *kwargs.values(), "away" if not trainer.model.lm_head.weight.numel() else "here"))
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, recorded)

    for owner, name in [(engine.llm, "wake_up"), (engine, "send_weights"), (engine, "submit"), (engine.llm, "sleep")]:
        record(owner, name)
    assert trainer.fit()["sync/logprob_gap"] < 1e-4
    each_step = [("wake_up", ["weights"], "here"), ("send_weights", "here"), ("wake_up", ["kv_cache"], "away")]
    adapter_probe = [*each_step, ("sleep", 2, "away")] if lora else []
    steps = 2 * [*each_step, ("submit", "away"), ("sleep", 2, "away")]
    assert [call for call, _ in itertools.groupby(calls)] == adapter_probe + steps


def test_only_the_training_loop_skips_a_sync(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm", "data.eval=builtin:reviews-eval", "eval.every=1")
    engine, loads = trainer.run.predictor.engine, []
    load = engine.send_weights
    monkeypatch.setattr(engine, "send_weights", lambda weights: loads.append(trainer.step) or load(weights))
    trainer.fit()
    assert loads == [0, 1, 2]  # five guards, three versions
    tiny.perturb(trainer.model, 0.1)
    with infer_guard(trainer) as predictor:
        texts = predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0)
    assert texts == greedy(trainer.model, trainer.tokenizer)


def test_a_users_loop_always_generates_from_its_current_weights(loop):
    loop.optimizer, seen = torch.optim.AdamW(loop.model.parameters(), lr=0.01), []
    ids = tiny.ids([loop.tokenizer.encode(tiny.PROMPTS[-1])])
    for _ in range(3):
        loop.model(ids, labels=ids).loss.backward()
        loop.optimizer.step()
        gradient = loop.model.lm_head.weight.grad.clone()
        with infer_guard(loop, offload_model=True) as predictor:
            assert all(state["exp_avg"].numel() == 0 for state in loop.optimizer.state.values())
            seen.append(predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0))
        assert seen[-1] == greedy(loop.model, loop.tokenizer)
        assert torch.equal(loop.model.lm_head.weight.grad, gradient)
    assert seen[0] != seen[-1]
    loop.model.load_state_dict(tiny.model().state_dict())


def test_entering_twice_is_safe(loop):
    with infer_guard(loop, offload_model=True) as outer:
        with infer_guard(loop, offload_model=True) as inner:
            assert inner is outer
        outer.enable()
        assert len(outer.predict(["x"], max_tokens=2)) == 1
        with pytest.raises(UserError, match="inside another"), infer_guard(loop, eval_model=tiny.model()):
            pass
    with pytest.raises(UserError, match="not enabled"):
        outer.predict(["x"])


def test_another_model_can_be_evaluated(loop):
    other = tiny.model("gpt2", seed=1)
    with infer_guard(loop, offload_model=True, eval_model=other) as predictor:
        texts = predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0)
        assert InferEvalModel(loop).config is other.config
        with pytest.raises(RuntimeError, match="offloaded"):
            loop.model(tiny.ids([[3]]))
    predictor.close()
    assert texts == greedy(other, loop.tokenizer) != greedy(loop.model, loop.tokenizer)
    with infer_guard(loop) as predictor:
        assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == greedy(loop.model, loop.tokenizer)


def test_set_state_dict_holds_until_disable_and_spares_the_model(loop):
    other, own = tiny.model(seed=5), greedy(loop.model, loop.tokenizer)
    with infer_guard(loop, offload_model=True) as predictor:
        with pytest.raises(UserError, match=r"lacks lm_head\.weight"):
            predictor.set_state_dict({k: v for k, v in other.state_dict().items() if k != "lm_head.weight"})
        predictor.set_state_dict(other.state_dict())
        assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == greedy(other, loop.tokenizer) != own
    assert greedy(loop.model, loop.tokenizer) == own
    predictor.enable()
    assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == own
    predictor.disable()


def test_seeds_stop_strings_and_penalties(loop):
    with infer_guard(loop) as predictor:
        first = predictor.predict(["a", "a"], max_tokens=12)
        seeded = predictor.predict(tiny.PROMPTS, max_tokens=12, seed=1)
        assert predictor.predict(tiny.PROMPTS[:1], max_tokens=12, seed=1) == seeded[:1]
        index, stop = next((i, c) for i, text in enumerate(seeded) for c in text[2:] if c.isascii() and c.isalnum())
        stopped = predictor.predict(tiny.PROMPTS, max_tokens=12, seed=1, stop=stop)
        assert stopped[index] == seeded[index].partition(stop)[0]
        penalised = predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0, repetition_penalty=1.5)
        assert penalised == greedy(loop.model, loop.tokenizer, repetition_penalty=1.5)
        assert predictor.predict(tiny.PROMPTS, max_tokens=8, top_k=1) == greedy(loop.model, loop.tokenizer)
        assert predictor.predict([]) == []
    with infer_guard(loop) as predictor:
        later = predictor.predict(["a", "a"], max_tokens=12)
        assert later != first and later[0] != later[1] and first[0] != first[1]


def test_samples_follow_the_models_distribution(loop):
    ids, count = tiny.ids([[0, 50, 60]]), 600
    top = (loop.model(ids).logits[0, -1] / 0.2).topk(5)
    with infer_guard(loop):
        options = {"do_sample": True, "temperature": 0.2, "top_k": 5, "num_return_sequences": count}
        drawn = InferEvalModel(loop).generate(ids, max_new_tokens=1, trunc_input=True, **options)
    shares = torch.stack([(drawn == token).float().mean() for token in top.indices])
    assert shares.sum().item() == pytest.approx(1)
    torch.testing.assert_close(shares, top.values.softmax(0), atol=0.08, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict("one string"), "list of prompts"),
        (lambda p: p.predict(["x"], max_token=3), "Did you mean 'max_tokens'"),
        (lambda p: p.predict(["x"], max_tokens=128), "length of 128"),
        (lambda p: p.predict(["x"], temperature=-1), "temperature is -1"),
    ],
)
def test_bad_calls_are_named(loop, call, message):
    with infer_guard(loop) as predictor, pytest.raises(UserError, match=message):
        call(predictor)


@pytest.mark.parametrize("side", ["left", "right"])
def test_infer_eval_model_returns_what_transformers_returns(loop, side):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    left, batch = (
        tokenizer(tiny.PROMPTS, padding=True, padding_side=s, return_tensors="pt").to(tiny.DEVICE)
        for s in ("left", side)
    )
    options, stand_in = {"max_new_tokens": 30, "pad_token_id": 7}, InferEvalModel(loop)
    new = loop.model.generate(**left, **options)[:, left.input_ids.shape[1] :]
    assert (new == 7).any()
    expected = torch.cat([batch.input_ids, new], 1)
    assert torch.equal(stand_in.generate(**batch, **options), expected)
    with infer_guard(loop, offload_model=True):
        assert torch.equal(stand_in.generate(**batch, **options), expected)
        assert torch.equal(stand_in.generate(**batch, **options, trunc_input=True), new)
        assert torch.equal(stand_in.generate(**batch, **options, return_dict_in_generate=True).sequences, expected)
        with pytest.raises(UserError, match="num_beams"):
            stand_in.generate(**batch, num_beams=2)
        by_default = stand_in.generate(**left), stand_in.generate(**left, max_length=64)
    assert torch.equal(by_default[0], loop.model.generate(**left))
    assert torch.equal(by_default[1], loop.model.generate(**left, max_length=64))


def test_a_transformers_trainer_and_a_deepspeed_engine_are_accepted(make_trainer, tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=not tiny.ON_GPU)
    ours = make_trainer()
    expected = greedy(model, tokenizer)
    for trainer in (
        transformers.Trainer(model, arguments, processing_class=tokenizer),
        SimpleNamespace(model=deepspeed_engine(copy.deepcopy(model)), tokenizer=ours.tokenizer),
    ):
        with infer_guard(trainer, offload_model=True, engine="vllm") as predictor:
            assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == expected
        predictor.close()
    with pytest.raises(UserError, match=r"\.model and \.tokenizer"), infer_guard(model):
        pass


def deepspeed_engine(model):
    from rlhf.learner.zero import start_deepspeed

    config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6}}
    return start_deepspeed(model, torch.optim.AdamW(model.parameters()), config)


@pytest.mark.wide
def test_a_predictor_alone_can_be_closed_and_enabled_again():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    predictor = Predictor(model, tokenizer, engine="vllm")
    for _ in range(2):
        assert not predictor.is_available
        predictor.enable()
        assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == greedy(copy.deepcopy(model), tokenizer)
        predictor.close()
