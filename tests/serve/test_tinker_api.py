"""The real SDK against one real server, on vLLM, with a tied head and only two adapter slots."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tinker
import tiny
import torch
from safetensors.torch import load_file
from serving import (
    as_datums,
    assert_gradient_is,
    assert_sampled_by,
    plain_logprobs,
    rl_data,
    running,
    sample,
    trained_client,
)
from tinker.proto.request_conv import forward_backward_request_to_proto
from transformers import AutoModelForCausalLM

from rlhf.cli.main import main

pytestmark = pytest.mark.cpu_only("vLLM's LoRA kernels refuse float32")


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    keys = "rollout.engine=vllm", "serve.adapter_slots=2", "train.micro_batch_tokens=64", "serve.session_timeout=15"
    with running(model_folder("llama-tied"), tmp_path_factory.mktemp("serve") / "output", *keys) as started:
        yield started


@pytest.fixture
def service(server):
    with server.service() as opened:
        yield opened


def post(server, path, **options):
    return httpx.post(f"{server.url}/api/v1/{path}", headers={"X-API-Key": server.key}, **options)


def by_formula(name, logprobs, inputs):
    q, advantages = inputs["logprobs"], inputs["advantages"]
    ratio = (logprobs - q).exp()
    if name == "gspo":
        ratio = (logprobs - q)[inputs["sequence_ratio_mask"] == 1].mean().exp().detach()
        ratio = ratio * logprobs.exp() / logprobs.exp().detach()
    objectives = {
        "cross_entropy": logprobs * inputs["weights"],
        "importance_sampling": ratio * advantages,
        "ppo": torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages),
        "gspo": torch.min(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages),
        "cispo": ratio.clamp(0, 1.1).detach() * logprobs * advantages,
        "dro": logprobs * advantages - 0.5 * 0.05 * (logprobs - q) ** 2,
    }
    return -objectives[name].sum()


def test_every_loss_has_pefts_logprobs_and_gradient_over_calls_that_add_up(server, service):
    configs = {
        **dict.fromkeys(["cross_entropy", "importance_sampling", "ppo"]),
        "cispo": {"clip_high_threshold": 1.1},
        "dro": {"beta": 0.05},
        "gspo": {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1},
    }
    client = trained_client(server, service, 0, rank=5)
    model = server.as_peft(client.save_state("start").result().path)
    assert model.lm_head.lora_B.default.weight.any()
    for loss, config in configs.items():
        model.zero_grad()
        client.forward(as_datums(rl_data(3), loss), loss, config)  # which must add nothing
        for data in rl_data(1), rl_data(2):
            output = client.forward_backward(as_datums(data, loss), loss, config).result()
            total = 0
            for (ids, inputs), own in zip(data, output.loss_fn_outputs, strict=True):
                logprobs = plain_logprobs(model, ids, inputs["target_tokens"])
                torch.testing.assert_close(own["logprobs"].to_torch(), logprobs, atol=1e-4, rtol=0)
                total += by_formula(loss, logprobs, inputs)
            assert output.metrics["loss:sum"] == pytest.approx(total.item(), rel=1e-4)
            total.backward()
        assert_gradient_is(model, server, client, loss)


def test_a_custom_loss_has_pefts_gradient(server, service):
    client, data = trained_client(server, service, 0, rank=2, train_mlp=False, train_unembed=False), rl_data(1)
    model = server.as_peft(client.save_state("start").result().path)
    assert {name.rpartition(".")[2] for name in model.targeted_module_names} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    datums = [
        tinker.Datum(d.model_input, {"target_tokens": d.loss_fn_inputs["target_tokens"]}) for d in as_datums(data)
    ]
    client.forward_backward_custom(datums, lambda _, logprobs: (torch.cat(logprobs).var(), {})).result()
    torch.cat([plain_logprobs(model, ids, inputs["target_tokens"]) for ids, inputs in data]).var().backward()
    assert_gradient_is(model, server, client, "custom")


def test_updates_are_those_of_torchs_adamw_and_go_on_from_a_saved_state(server, service):
    client = service.create_lora_training_client(server.model, rank=4).result()
    model = server.as_peft(client.save_state("start").result().path)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    params = tinker.AdamParams(learning_rate=0.01, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1, grad_clip_norm=2)
    for step in range(3):
        client.forward_backward(as_datums(rl_data(step)), "cross_entropy")
        client.optim_step(params)
        client.optim_step(params)  # with no gradient, it changes nothing
        path = client.save_state(f"step-{step}").result().path
        client = service.create_training_client_from_state_with_optimizer(path).result()
        for ids, inputs in rl_data(step):
            by_formula("cross_entropy", plain_logprobs(model, ids, inputs["target_tokens"]), inputs).backward()
        assert torch.nn.utils.clip_grad_norm_(trained, 2) > 2
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(server.as_peft(path).state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_more_adapters_than_slots_sample_together_and_stay_snapshots(server, service):
    samplers, models = [service.create_sampling_client(base_model=server.model).result()], [tiny.model("llama-tied")]
    for seed, options in enumerate(
        [{"rank": 3}, {"rank": 32, "train_unembed": False}, {"rank": 8, "train_attn": False}]
    ):
        client = trained_client(server, service, seed, **options)
        path = client.save_weights_for_sampler("then").result().path
        models.append(server.as_peft(path))
        made = service.create_sampling_client(path) if seed == 1 else client.save_weights_and_get_sampling_client()
        samplers.append(made.result())
        client.forward_backward(as_datums(rl_data(9)), "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=0.05)).result()
        server.rest().delete_checkpoint_from_tinker_path(path).result()
    prompt = list(range(10, 60))  # long enough for the prefix cache, which must keep the adapters apart
    together = [sample(sampler, prompt, temperature=0.7) for _ in range(2) for sampler in samplers]
    for sampler, model, future in zip(samplers * 2, models * 2, together, strict=True):
        assert_sampled_by(model, future.result(), prompt, 0.7)
        alone = sample(sampler, prompt, temperature=0.7).result()
        assert [own.tokens for own in alone.sequences] == [own.tokens for own in future.result().sequences]
        first, *scored = sampler.compute_logprobs(tinker.ModelInput.from_ints(prompt)).result()
        assert first is None
        torch.testing.assert_close(
            torch.tensor(scored), plain_logprobs(model, prompt[:-1], prompt[1:]), atol=1e-4, rtol=0
        )


def test_sampling_parameters(server, service):
    sampler, model = service.create_sampling_client(base_model=server.model).result(), tiny.model("llama-tied")
    futures = [sample(sampler, temperature=0), sample(sampler, top_k=1), sample(sampler, seed=None, max_tokens=None)]
    greedy, top, unseeded = (future.result() for future in futures)
    assert_sampled_by(model, greedy)
    assert top.sequences[0].tokens == greedy.sequences[0].tokens and top.sequences[0].logprobs == [0] * 12
    assert unseeded.sequences[0].tokens != unseeded.sequences[1].tokens
    assert {(len(own.tokens), own.stop_reason) for own in unseeded.sequences} == {(125, "length")}
    for stop, last in ([40], 40), ("z", tiny.tokenizer().convert_tokens_to_ids("z")), (None, tiny.EOS):
        sequences = sample(sampler, count=48, max_tokens=100, stop=stop).result().sequences
        ends = {last, *model.generation_config.eos_token_id}
        assert last in {own.tokens[-1] for own in sequences if own.stop_reason == "stop"}
        assert all(ends.isdisjoint(own.tokens[:-1]) for own in sequences)
    last_two = sampler.compute_logprobs(tinker.ModelInput.from_ints([5, 6, 7, 8]), prompt_logprobs_last_n=2).result()
    assert last_two[:2] == [None, None] and last_two[2:] == pytest.approx(
        plain_logprobs(model, [5, 6, 7], [6, 7, 8])[1:].tolist(), abs=1e-4
    )


def test_clients_that_run_at_once_get_what_they_get_alone_beside_one_that_fails(server, service):
    def run(seed):
        client = service.create_lora_training_client(server.model, rank=2 + seed, seed=seed).result()
        for step in range(3):
            data = rl_data(step)  # the same prompts as the others have, which they must not share
            if seed == 3:
                data[0][1]["logprobs"] -= 1000  # the ratio overflows
            future = client.forward_backward(as_datums(data, "ppo"), "importance_sampling")
            client.optim_step(tinker.AdamParams(learning_rate=0.01, eps=1e-3))
            if seed == 3:
                with pytest.raises(tinker.RequestFailedError, match="not finite"):
                    future.result()
        return load_file(server.folder(client.save_state("end").result().path) / "adapter_model.safetensors")

    with ThreadPoolExecutor(4) as threads:
        *together, failed = threads.map(run, range(4))
    for seed, weights in enumerate(together):
        torch.testing.assert_close(weights, run(seed), atol=1e-5, rtol=0)
    assert not any(tensor.any() for name, tensor in failed.items() if "lora_B" in name)


def test_repeated_and_reordered_requests_take_effect_once_and_in_order(server, service):
    expected = trained_client(server, service, 0, rank=4)
    client = service.create_lora_training_client(server.model, rank=4, seed=0).result().model_id
    given = tinker.types.ForwardBackwardInput(data=as_datums(rl_data(0)), loss_fn="cross_entropy", loss_fn_config=None)
    first = tinker.types.ForwardBackwardRequest(forward_backward_input=given, model_id=client, seq_id=1)
    for _ in range(2):
        saving = post(server, "save_weights", json={"model_id": client, "seq_id": 3, "path": "end"}).json()
        adam = {"learning_rate": 0.004, "eps": 1e-4}
        post(server, "optim_step", json={"model_id": client, "seq_id": 2, "adam_params": adam}).raise_for_status()
        for _ in range(2):
            post(server, "forward_backward", content=forward_backward_request_to_proto(first).SerializeToString())
        path = post(server, "retrieve_future", json={"request_id": saving["request_id"]}).json()["path"]
    for file in "adapter_model.safetensors", "optimizer.safetensors":
        wanted = server.folder(expected.save_state("end", overwrite=True).result().path)
        torch.testing.assert_close(load_file(server.folder(path) / file), load_file(wanted / file))


def test_a_bad_request_fails_at_once_with_its_cause_and_the_client_goes_on(server, service):
    client = trained_client(server, service, 0, rank=4)
    sampler, good = client.save_weights_and_get_sampling_client().result(), as_datums(rl_data(0))
    saved = client.save_state("taken").result().path

    def train(tokens=(1, 2), loss="cross_entropy", config=None, **inputs):
        inputs = {"target_tokens": [2] * len(tokens), "weights": [1.0] * len(tokens)} | inputs
        return client.forward_backward(
            [*good, tinker.Datum(tinker.ModelInput.from_ints(list(tokens)), inputs)], loss, config
        )

    prompt, params = tinker.ModelInput.from_ints([1]), tinker.SamplingParams(max_tokens=1)
    faults = {
        "no published formula": lambda: train(loss="stable_reinforce"),
        "needs a number for 'beta'": lambda: train(loss="dro"),
        "loss_fn_config has clip, but ppo takes": lambda: train(loss="ppo", config={"clip": 0.2}),
        "but ppo takes target_tokens, logprobs, advantages": lambda: train(loss="ppo"),
        r"data\[6\].model_input has a token outside": lambda: train([tiny.VOCABULARY]),
        "target_tokens has a token outside": lambda: train(target_tokens=[-100, 2]),
        "has 129 tokens": lambda: train([1] * 129),
        "weights has 1 values": lambda: train(weights=[1.0]),
        "not finite": lambda: train(weights=[1.0, float("nan")]),
        "Top-k targets": lambda: train(target_tokens=torch.ones(2, 3, dtype=torch.long)),
        "beta2=1.0": lambda: client.optim_step(tinker.AdamParams(beta2=1)),
        "only optimizer is AdamW": lambda: client.optim_step(tinker.types.DimuonParams(learning_rate=0.1)),
        "pass overwrite=True": lambda: client.save_state("taken"),
        "cannot name a checkpoint": lambda: client.save_state("../../outside"),
        "uploads nothing": lambda: client.save_weights_external("a"),
        "are snapshots": lambda: client.save_weights_and_get_sampling_client(kind="inflight"),
        "not a path that this server gave": lambda: service.create_training_client_from_state("tinker://../weights/a"),
        "no checkpoint at": lambda: service.create_sampling_client(f"{saved}-not"),
        "and not 'Qwen/Qwen3-8B'": lambda: service.create_lora_training_client("Qwen/Qwen3-8B"),
        "from 1 to 512": lambda: service.create_lora_training_client(server.model, rank=513),
        "fit with the prompt's 3 tokens": lambda: sample(sampler, max_tokens=126),
        "num_samples must be": lambda: sample(sampler, count=10**9),
        "temperature must be": lambda: sample(sampler, temperature=-1),
        "does not compute topk_prompt": lambda: sampler.sample(prompt, 1, params, topk_prompt_logprobs=2),
        "does not serve": lambda: server.rest().publish_checkpoint_from_tinker_path(saved),
    }
    for cause, call in faults.items():
        with pytest.raises(tinker.TinkerError, match=cause):
            call().result(timeout=20)
    assert client.optim_step(tinker.AdamParams()).result().metrics == {"unclipped_grad_l2:mean": 0}
    assert_sampled_by(server.as_peft(saved), sample(sampler).result())
    assert not list(server.output.parent.rglob("outside"))

    train()
    client.optim_step(tinker.AdamParams(learning_rate=1e30))
    with pytest.raises(tinker.TinkerError, match="has diverged"):
        client.save_weights_and_get_sampling_client().result()


def test_it_needs_its_key_and_refuses_what_is_malformed_or_too_large(server):
    assert server.url.startswith("http://127.0.0.1:")
    for headers in {}, {"X-API-Key": "tml-wrong"}:
        assert httpx.post(f"{server.url}/api/v1/create_session", headers=headers).status_code == 401
    for path, body in ("forward_backward", b"\xff"), ("asample", b"[" * 100_000), ("optim_step", b"{}"):
        assert post(server, path, content=body).status_code == 400
    assert post(server, "asample", content=b" " * (65 * 2**20)).status_code == 413
    assert post(server, "retrieve_future", json={"request_id": "unknown"}).status_code == 404
    assert all(server.key not in file.read_text() for file in (server.output / "logs").iterdir())


def test_states_are_listed_exported_and_deleted(server, service, tmp_path):
    client, rest = trained_client(server, service, 0, rank=4, user_metadata={"task": "sums"}), server.rest()
    state = client.save_state("a", ttl_seconds=3600, user_metadata={"step": "1"}).result().path
    weights = client.save_weights_for_sampler("a").result().path
    listed = rest.list_checkpoints(client.model_id).result().checkpoints
    assert [(own.tinker_path, own.checkpoint_type) for own in listed] == [(state, "training"), (weights, "sampler")]
    assert listed[0].user_metadata == {"step": "1"} and listed[0].expires_at and not listed[1].expires_at
    assert rest.list_user_checkpoints(limit=1).result().checkpoints == listed[1:]
    assert rest.get_training_run_by_tinker_path(state).result().user_metadata == {"task": "sums"}
    assert client.model_id in [run.training_run_id for run in rest.list_training_runs().result().training_runs]
    assert rest.get_weights_info_by_tinker_path(weights).result().lora_rank == 4
    assert client.get_tokenizer().encode("ab") == tiny.tokenizer().encode("ab")

    main(["export", f"model.path={server.folder(state)}", f"output={tmp_path / 'merged'}"])
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] is False
    response = sample(service.create_sampling_client(state).result()).result()
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), response)

    rest.delete_checkpoint_from_tinker_path(state).result()
    assert rest.list_checkpoints(client.model_id).result().checkpoints == listed[1:]
    assert not server.folder(state).exists()


@pytest.mark.wide
def test_a_client_that_closes_or_falls_silent_is_freed(server):
    def wait_until_freed(seconds):
        deadline = time.monotonic() + seconds
        while list(server.output.glob(".snapshots/*/*")):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with server.service() as service:
        trained_client(server, service, 0).save_weights_and_get_sampling_client().result()
        assert list(server.output.glob(".snapshots/*/*"))
    wait_until_freed(5)

    session = post(server, "create_session", json={}).json()["session_id"]
    asked = {"session_id": session, "model_seq_id": 0, "base_model": server.model, "lora_config": {"rank": 1}}
    made = post(server, "create_model", json=asked).json()
    post(server, "retrieve_future", json={"request_id": made["request_id"]})
    asked = {"model_id": made["model_id"], "seq_id": 1, "sampling_session_seq_id": 0}
    post(
        server,
        "retrieve_future",
        json={"request_id": post(server, "save_weights_for_sampler", json=asked).json()["request_id"]},
    )
    assert list(server.output.glob(".snapshots/*/*"))
    wait_until_freed(25)
    assert post(server, "session_heartbeat", json={"session_id": session}).status_code == 410


@pytest.mark.wide
def test_a_higher_rank_gets_larger_slots_while_another_client_samples(server, service):
    clients = [trained_client(server, service, 0, rank=rank) for rank in (4, 70)]
    samplers = [client.save_weights_and_get_sampling_client().result() for client in clients]
    futures = [sample(sampler, max_tokens=100) for sampler in samplers * 2]
    for client, future in zip(clients * 2, futures, strict=True):
        assert_sampled_by(server.as_peft(client.save_state("a", overwrite=True).result().path), future.result())
    assert "for adapters of up to rank 128" in server.printed
