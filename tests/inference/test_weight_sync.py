"""The engine holds the trainer's weights, and the run stops when it does not. All on real vLLM."""

import itertools
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
import transformers
from shortcuts import wide

from rlhf import SyncError, infer_guard
from rlhf.distributed.deepspeed_compat import full_numel
from rlhf.inference.vllm import VllmEngine
from rlhf.inference.vllm_sync import WeightSync
from rlhf.models import weights
from rlhf.models.weights import adapter_weights, model_weights
from rlhf.rollout.sampling import training_sampling
from rlhf.types import Request, Sampling

LORA = ("model.lora.rank=4", "model.lora.alpha=12")
WARPED = ("rollout.temperature=0.7", "rollout.top_p=0.9")


def engine_gap(trainer, sampling, temperature, **options):
    """The largest difference on any token, against the model's plain forward pass."""
    with infer_guard(trainer, **options) as predictor:
        requests = [Request(trainer.tokenizer.encode(p), sampling, i, True) for i, p in enumerate(tiny.PROMPTS)]
        trajectories = predictor.generate_across_replica(requests)
    gaps = []
    for trajectory in trajectories:
        ids, start = tiny.ids([trajectory.prompt_ids + trajectory.response_ids]), len(trajectory.prompt_ids)
        with torch.no_grad():
            logits = trainer.model(ids).logits[0, start - 1 : -1].float() / temperature
        if sampling.top_p < 1:
            logits = transformers.TopPLogitsWarper(sampling.top_p)(None, logits)
        logprobs = logits.log_softmax(-1).gather(1, ids[0, start:, None])[:, 0].cpu()
        gaps.append(logprobs - torch.tensor(trajectory.logprobs))
    return torch.cat(gaps).abs().max().item()


def models_adapters_and_samplings():
    """`make test` runs each model once, and LoRA and the two samplings take turns."""
    for number, model in enumerate(tiny.ARCHITECTURES):
        for has_lora, is_warped in itertools.product((False, True), repeat=2):
            name = f"{model}-{'lora' if has_lora else 'full'}-{'top-p' if is_warped else 'plain'}"
            marks = [] if number % 4 == 2 * is_warped + has_lora else [pytest.mark.wide]
            yield pytest.param(model, LORA if has_lora else (), WARPED if is_warped else (), id=name, marks=marks)


@pytest.mark.parametrize(("model", "lora", "sampling"), list(models_adapters_and_samplings()))
@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_engine_and_trainer_agree_after_updates(make_trainer, engine, model, lora, sampling):
    algorithm = "algo.name=grpo" if bool(lora) == bool(sampling) else "algo.name=ppo"
    trainer = make_trainer(f"rollout.engine={engine}", algorithm, "train.steps=3", *lora, *sampling, model=model)
    fixed = max(tiny.random_trajectories(0), key=lambda trajectory: trajectory.action_count)
    before = tiny.plain_logprobs(trainer.model, fixed).detach()
    trainer.fit()
    assert trainer.run.predictor.engine.name == engine
    assert (tiny.plain_logprobs(trainer.model, fixed) - before).abs().max() > 0.01  # stale weights would show
    assert all(step["sync/logprob_gap"] < 1e-4 for step in tiny.read_lines(trainer.output / "metrics.jsonl"))
    assert engine_gap(trainer, training_sampling(trainer.config, eos_ids=(tiny.EOS,)), 0.7 if sampling else 1) < 1e-4
    if engine == "vllm" and lora:
        assert bool(trainer.run.predictor.engine.adapter_rank) == (model != "gpt2" and not tiny.ON_GPU)


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_temperature_alone_is_compared_at_that_temperature(make_trainer, engine):
    trainer = make_trainer(f"rollout.engine={engine}", "rollout.temperature=0.7")
    assert trainer.fit()["sync/logprob_gap"] < 1e-4
    assert engine_gap(trainer, training_sampling(trainer.config, eos_ids=(tiny.EOS,)), 0.7) < 1e-4


@pytest.mark.wide
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"target_modules": ["q_proj", "v_proj"]},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"], "bias": "all"},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    ],
    ids=["scales", "part-of-a-fused-layer", "dora", "saved-modules", "embeddings"],
)
def test_every_kind_of_lora_gives_what_peft_gives(options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **options})
    loop = SimpleNamespace(model=peft.get_peft_model(tiny.model(), config).eval(), tokenizer=tiny.tokenizer())
    for _ in range(2):
        tiny.perturb(loop.model)
        assert engine_gap(loop, Sampling(8), 1.0, engine="vllm") < 1e-4
    with loop.model.disable_adapter():
        assert engine_gap(loop, Sampling(8), 1.0) < 1e-4


def drop_from_reload(monkeypatch, engine, dropped):
    rpc = type(engine.llm).collective_rpc

    def lossy(method, kwargs=None, **rest):
        if method == "reload_weights":
            kwargs = {"weights_iterator": ((n, t) for n, t in kwargs["weights_iterator"] if n != dropped)}
        return rpc(engine.llm, method, kwargs=kwargs, **rest)

    monkeypatch.setattr(engine.llm, "collective_rpc", lossy)


@pytest.mark.parametrize("name", [wide("llama"), "llama-tied", wide("qwen2"), "qwen3", "gpt2"])
def test_leaving_out_any_one_tensor_is_caught(name, monkeypatch):
    model = tiny.model(name)
    with infer_guard(SimpleNamespace(model=model, tokenizer=tiny.tokenizer()), engine="vllm") as predictor:
        engine, sync = predictor.engine, predictor.engine.sync
        assert [weight.name for weight in model_weights(model, merge=True)] == list(model.state_dict())
        for dropped in model.state_dict():
            drop_from_reload(monkeypatch, engine, dropped)
            with pytest.raises(SyncError, match=dropped):
                sync.push(model)
    predictor.close()


@pytest.mark.parametrize("name", ["llama-tied", wide("gpt2")])
def test_the_fingerprint_alone_catches_any_one_stale_tensor(name, monkeypatch):
    """Every name arrives, but one tensor has its old values."""
    model = tiny.model(name)
    with infer_guard(SimpleNamespace(model=model, tokenizer=tiny.tokenizer()), engine="vllm") as predictor:
        engine, sync = predictor.engine, predictor.engine.sync
        load = engine.send_weights
        for stale, parameter in model.named_parameters():
            old = parameter.detach().clone()
            parameter.data += 1e-6
            with monkeypatch.context() as patch, pytest.raises(SyncError, match=f"fingerprint.*{stale}"):
                patch.setattr(
                    engine, "send_weights", lambda w, s=stale, o=old: load((n, o if n == s else t) for n, t in w)
                )
                sync.push(model)
            sync.push(model)
    predictor.close()


def test_leaving_out_any_one_adapter_tensor_is_caught(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm", *LORA, *tiny.RUNTIME_ADAPTER)
    with infer_guard(trainer):
        engine, sync = trainer.run.predictor.engine, trainer.run.predictor.engine.sync
        load, names = engine.send_adapter, [weight.name for weight in adapter_weights(trainer.model)]
        assert len(names) == 28
        for dropped in names:
            tiny.perturb(trainer.model)
            with monkeypatch.context() as patch, pytest.raises(SyncError):
                patch.setattr(engine, "send_adapter", lambda w, d=dropped: load((n, t) for n, t in w if n != d))
                sync.push(trainer.model, base_is_current=True)
            sync.push(trainer.model, base_is_current=True)


def test_an_adapter_that_never_loads_is_caught(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm", *LORA, *tiny.RUNTIME_ADAPTER)
    monkeypatch.setattr(VllmEngine, "send_adapter", lambda self, weights: list(weights))
    with pytest.raises(SyncError, match="did not arrive"):
        trainer.fit()
    assert trainer.step == 0


def test_an_adapter_that_loads_but_is_not_applied_is_caught(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm", "rollout.max_logprob_gap=100", *LORA, *tiny.RUNTIME_ADAPTER)
    engine = trainer.run.predictor.engine.llm.llm_engine
    add_request = engine.add_request
    monkeypatch.setattr(engine, "add_request", lambda *args, lora_request: add_request(*args))
    with pytest.raises(SyncError, match="did not apply the LoRA adapter"):
        trainer.fit()
    assert not any(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)  # the test one is gone


@pytest.mark.parametrize("fault", [wide("not called"), wide("consumes and discards"), "reloads the old weights"])
def test_a_reload_that_does_nothing_at_step_5_in_bfloat16_is_caught(make_trainer, monkeypatch, fault):
    trainer = make_trainer("rollout.engine=vllm", "model.dtype=bfloat16", "train.lr=1e-6", "train.steps=8")
    engine, last = trainer.run.predictor.engine, []
    rpc = engine.llm.collective_rpc

    def faulty(method, kwargs=None, **rest):
        if method != "reload_weights":
            return rpc(method, kwargs=kwargs, **rest)
        if trainer.step == 4 and fault == "not called":
            return None
        weights = [(name, tensor.clone()) for name, tensor in kwargs["weights_iterator"]]
        if trainer.step < 4:
            last[:] = weights
        elif fault == "consumes and discards":
            return None
        return rpc(method, kwargs={"weights_iterator": iter(last)})

    monkeypatch.setattr(engine.llm, "collective_rpc", faulty)
    with pytest.raises(SyncError, match="stale"):
        trainer.fit()
    assert trainer.step == len(tiny.read_lines(trainer.output / "metrics.jsonl")) == 4


@pytest.mark.parametrize("lora", [(), wide(LORA)], ids=["full", "lora"])
def test_tiny_bfloat16_updates_raise_no_false_alarm(make_trainer, lora):
    trainer = make_trainer("rollout.engine=vllm", "model.dtype=bfloat16", "train.lr=1e-6", "train.steps=12", *lora)
    assert trainer.fit()["step"] == 12


def test_the_probe_alone_catches_an_engine_left_on_junk(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm")
    monkeypatch.setattr(WeightSync, "push", lambda *args, **kwargs: None)
    with pytest.raises(SyncError, match="after the sync"):
        trainer.fit()


@pytest.mark.parametrize("claims_success", [False, True])
def test_a_kept_prefix_cache_is_caught(make_trainer, monkeypatch, tmp_path, claims_success):
    prompts = tiny.write_lines(tmp_path / "long.jsonl", [{"prompt": tiny.PROMPTS[-1]}])
    trainer = make_trainer("rollout.engine=vllm", f"data.train={prompts}", "train.lr=1e-7")
    monkeypatch.setattr(trainer.run.predictor.engine.llm, "reset_prefix_cache", lambda: claims_success)
    with pytest.raises(SyncError, match="prefix cache"):
        trainer.fit()


def test_a_failed_sync_leaves_a_usable_trainer(make_trainer, monkeypatch):
    trainer = make_trainer("rollout.engine=vllm")
    drop_from_reload(monkeypatch, trainer.run.predictor.engine, "model.norm.weight")
    with pytest.raises(SyncError), infer_guard(trainer, offload_model=True):
        pass
    assert trainer.fit()["sync/logprob_gap"] < 1e-4


def test_a_sync_that_is_skipped_stops_the_run(make_trainer):
    def leaves_the_predictor_on(completion_ids):
        if predictor:  # not yet in the trial
            predictor.enable(offload_model=False)
        return tiny.varied(completion_ids)

    predictor = None
    trainer = make_trainer("rollout.engine=vllm", reward=leaves_the_predictor_on)
    with infer_guard(trainer) as made:
        predictor = made
    with pytest.raises(SyncError, match="step 2 came from stale weights"):
        trainer.fit()


def test_a_sync_holds_one_bucket_and_with_lora_moves_the_adapter_alone(make_trainer, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_ELEMENTS", 5000)
    for lora in (0, 4):
        settings = ("train.zero_stage=3", f"model.lora.rank={lora}", "train.steps=3", *tiny.RUNTIME_ADAPTER)
        trainer = make_trainer("rollout.engine=vllm", *settings)
        engine, loads, gathered = trainer.run.predictor.engine, [], []

        def watched(bucket, original=weights.gathered, gathered=gathered):
            bucket = list(bucket)
            gathered.append(sum(map(full_numel, bucket)))
            return original(bucket)

        with monkeypatch.context() as patch:
            patch.setattr(weights, "gathered", watched)
            patch.setattr(
                engine,
                "send_weights",
                lambda w, t=trainer, load=engine.send_weights, n=loads: n.append(t.step) or load(w),
            )
            trainer.fit()
        assert max(gathered) <= 5000 + max(map(full_numel, trainer.model.parameters()))
        assert set(loads) == ({0} if lora else {0, 1, 2})
