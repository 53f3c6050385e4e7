"""Servers on other models, engines and ranks, and what a server finds of an earlier one."""

import re
import signal
import socket

import pytest
import tinker
from processes import ROOT, finish, ranks, start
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

from rlhf.cli.main import main
from rlhf.inference import vllm_compat

pytestmark = pytest.mark.cpu_only("vLLM's LoRA kernels refuse float32")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "count", "keys"),
    [
        ("gpt2", 1, "rollout.engine=hf"),
        ("qwen2", 1, "rollout.engine=vllm rollout.share_weights=true train.gradient_checkpointing=true"),
        ("qwen3", 2, "rollout.engine=vllm"),
        ("llama-tied", 2, "rollout.engine=vllm rollout.tensor_parallel=2"),
    ],
)
def test_two_clients_have_pefts_samples_and_gradients(model_folder, tmp_path, name, count, keys):
    launcher = ranks(count) if count > 1 else ()
    with (
        running(model_folder(name), tmp_path / "output", *keys.split(), launcher=launcher) as server,
        server.service() as service,
    ):
        clients = [trained_client(server, service, seed, rank=4 + seed) for seed in range(2)]
        models = [server.as_peft(client.save_state("start").result().path) for client in clients]
        samplers = [client.save_weights_and_get_sampling_client().result() for client in clients]
        for model, future in zip(models, [sample(sampler) for sampler in samplers], strict=True):
            assert_sampled_by(model, future.result())
        data = [rl_data(5), rl_data(6, groups=[1])]  # the second has fewer data than there are ranks
        for client, own in zip(clients, data, strict=True):
            client.forward_backward(as_datums(own), "cross_entropy")
        for client, model, own in zip(clients, models, data, strict=True):
            for ids, inputs in own:
                (-plain_logprobs(model, ids, inputs["target_tokens"]) @ inputs["weights"]).backward()
            assert_gradient_is(model, server, client, "end")
    assert "slower hf engine" not in server.printed


@pytest.mark.wide
def test_saved_state_outlives_a_kill_and_expired_state_does_not(model_folder, tmp_path):
    def after_a_step(client):
        client.forward_backward(as_datums(rl_data(1)), "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=0.01))
        return client.forward(as_datums(rl_data(2)), "cross_entropy").result().metrics["loss:sum"]

    words = model_folder(), tmp_path / "output", "rollout.engine=hf"
    with running(*words) as server:
        with server.service() as service:
            client = trained_client(server, service, 0, rank=2)
            path, expected = client.save_state("kept").result().path, after_a_step(client)
            brief = server.folder(client.save_state("brief", ttl_seconds=3600).result().path)
        server.stop(signal.SIGKILL)
    facts = brief / "state.json"
    facts.write_text(re.sub(r'"expires_at": "\d{4}', '"expires_at": "2000', facts.read_text()))
    folder = server.folder(path)  # as a kill leaves it, between the two renames of an overwrite
    folder.rename(folder.with_name(".kept.old"))
    folder.with_name(".kept.partial").mkdir()

    with running(*words) as server:
        with server.service() as service:
            assert after_a_step(service.create_training_client_from_state_with_optimizer(path).result()) == expected
        assert [each.name for each in folder.parent.iterdir()] == ["kept"]
        assert server.stop() == 0 and "Traceback" not in server.printed


@pytest.mark.wide
def test_a_state_of_format_5_opens(in_copy_of, tmp_path):
    in_copy_of("format-5-served")
    (run,) = (tmp_path / "served").iterdir()
    path = f"tinker://{run.name.replace('-', ':')}/weights/state"
    with running(tmp_path / "model", tmp_path / "served", "rollout.engine=hf") as server, server.service() as service:
        client = service.create_training_client_from_state_with_optimizer(path).result()
        again = server.folder(client.save_state("again").result().path)
        assert_sampled_by(server.as_peft(path), sample(service.create_sampling_client(path).result()).result())
    for name in "adapter_model.safetensors", "optimizer.safetensors":
        assert (again / name).read_bytes() == (server.folder(path) / name).read_bytes()


@pytest.mark.wide
def test_the_documented_client_learns_its_password(model_folder, tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[0]
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder("qwen3")).replace("1e-3", "1e-2")
    with running(model_folder("qwen3"), tmp_path / "output", "rollout.engine=hf") as server:
        variables = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": server.key}
        printed = finish(start("-c", code, variables=variables))
    assert "blue whale" in printed and "/weights/password" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train.lr=1e-3", "train.lr"),
        ("serve.context=9999", "the model's context is 128"),
        ("serve.api_key=secret", "tml-"),
        ("serve.port={taken}", "Cannot listen"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(model_folder, tmp_path, capsys, words, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        words = words.format(taken=taken.getsockname()[1])
        main(["serve", f"model.path={model_folder()}", f"output={tmp_path}", words])
    error = capsys.readouterr().err
    assert cause in error and "secret" not in error


@pytest.mark.wide
@pytest.mark.parametrize("lost", ["layers.1.mlp.down_proj", "lm_head"])
def test_an_adapter_that_does_not_reach_its_slot_whole_is_noticed(model_folder, tmp_path, monkeypatch, capsys, lost):
    def load_in_part(llm, adapter_id, rank, weights, load=vllm_compat.load_adapter):
        load(llm, adapter_id, rank, ((name, tensor) for name, tensor in weights if lost not in name))

    monkeypatch.setattr(vllm_compat, "load_adapter", load_in_part)
    monkeypatch.setattr("rlhf.serve.run._serving", lambda *_: pytest.fail("The server started."))
    with pytest.raises(SystemExit):
        words = "rollout.engine=vllm", "model.dtype=float32", "serve.port=0"
        main(["serve", f"model.path={model_folder()}", f"output={tmp_path}", *words])
    assert re.search(f"stale weights.*{lost}", capsys.readouterr().err)
