"""`rlhf export` and `Trainer.save_model`: the merged weights, the card, and the upload to a mock hub."""

import base64
import hashlib
import http.server
import json
import threading

import peft
import pytest
import supervised
import tiny
import torch
import transformers
from huggingface_hub import ModelCard, constants
from shortcuts import wide

import rlhf
from rlhf.cli.main import main
from rlhf.jobs.export import export


def exported(source, output, *words):
    return export(rlhf.load_config(None, [f"model.path={source}", f"output={output}", *words]))


def logits_of(model):
    return model(tiny.ids([[0, 40, 50, 60]])).logits


@pytest.mark.parametrize("words", ["model.lora.rank=4", "seed=1", wide("model.lora.rank=4 model.quantize=nf4")])
def test_the_folder_is_the_trained_model_with_a_true_card(make_trainer, tmp_path, words):
    private = "reward.kwargs={api_key: sk-0123456789abcdef0123}"
    held_out = tiny.write_lines(tmp_path / "held.jsonl", [{"prompt": "So"}])
    trainer = make_trainer(
        *words.split(), private, "algo.name=grpo", "train.lr=1e-2", "checkpoint.every=1", f"data.eval={held_out}"
    )
    last = trainer.fit()
    folder = exported(trainer.output, tmp_path / "new/model")
    assert not [path for path in folder.iterdir() if path.name.startswith(("adapter", "resume"))]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(tiny.DEVICE)
    torch.testing.assert_close(logits_of(model), logits_of(trainer.model), rtol=0, atol=1e-4)
    assert model.generation_config.eos_token_id == tiny.model().generation_config.eos_token_id

    card = ModelCard.load(folder / "README.md")
    assert card.data.tags == ["grpo"] and card.data.base_model is None and "by grpo for 2 steps" in card.text
    assert f"| {last['eval/reward']:.4g} |" in card.text and 'data.train: ["prompts.jsonl"]' in card.text
    (reward,) = trainer.run.task.rewards.weights
    assert f"rewarded by `{reward}` with the weight 1." in card.text
    assert "sk-0123" not in card.text and str(tmp_path.parent) not in card.text
    earlier = (exported(trainer.output / "checkpoint-1", tmp_path / "earlier") / "README.md").read_text()
    assert "for 1 step " in earlier and "were not evaluated" in earlier

    trainer.save_model(tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {path.name for path in folder.iterdir()}
    for name in ("README.md", "model.safetensors"):
        assert (tmp_path / "model" / name).read_bytes() == (folder / name).read_bytes()
    for overwrite in (trainer.save_model, lambda path: exported(trainer.output, path)):
        with pytest.raises(rlhf.UserError, match="exists already"):
            overwrite(folder)


def test_vllm_reads_a_merged_adapter_of_peft(model_folder, job_settings, tmp_path, capsys):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).to(tiny.DEVICE).eval()
    model.save_pretrained(tmp_path / "adapter")
    folder = exported(tmp_path / "adapter", tmp_path / "merged")
    rows = [{"prompt": prompt} for prompt in tiny.PROMPTS]
    words = job_settings("out.jsonl", f"model.path={folder}", "rollout.engine=vllm", rows=rows)
    written = tiny.read_lines(rlhf.generate(rlhf.load_config(None, words)))
    assert [row["responses"][0] for row in written] == tiny.greedy(model, tiny.tokenizer())
    assert "Engine: vllm" in capsys.readouterr().out and "No record" in (folder / "README.md").read_text()


def test_a_reward_model_stays_a_classifier(make_supervised, tmp_path):
    trainer = make_supervised("reward_model")
    trainer.fit()
    folder = exported(trainer.output / "final", tmp_path / "scorer")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).to(tiny.DEVICE)
    torch.testing.assert_close(supervised.reward_of(model, "Hm"), supervised.reward_of(trainer.model, "Hm"))


@pytest.fixture
def hub(monkeypatch):
    """A mock of the hub's routes for a commit. Gives what it has stored, by name."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body, reply, status = self.rfile.read(int(self.headers["content-length"])), {}, 200
            if self.headers["authorization"] != "Bearer hf_the_right_token":
                status = 401
            elif self.path == "/api/repos/create":
                stored["the repository"], reply = json.loads(body), {"url": f"{address}/org/name"}
            elif "/preupload/" in self.path:
                files = json.loads(body)["files"]
                reply = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            elif self.path == "/api/models/org/name/commit/main":
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                stored.update({file["path"]: base64.b64decode(file["content"]) for file in files})
                commit = hashlib.sha1(body).hexdigest()
                reply = {"commitUrl": f"{address}/org/name/commit/{commit}", "commitOid": commit}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    stored = {}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield stored
        server.shutdown()


def test_the_upload_is_private_and_whole_and_a_bad_token_fails_first(hub, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_wrong_token_of_some_length")
    with pytest.raises(rlhf.UserError, match="hf auth login") as refusal:
        exported(model_folder(), tmp_path / "model", "export.hub=org/name")
    assert "hf_a_wrong" not in str(refusal.value) and not (tmp_path / "model").exists()
    monkeypatch.setenv("HF_TOKEN", "hf_the_right_token")
    folder = exported(model_folder(), tmp_path / "model", "export.hub=org/name")
    repository = hub.pop("the repository")
    assert repository.get("private") or repository["visibility"] == "private"
    assert hub == {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_refuses_a_key_of_training(model_folder, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", f"model.path={model_folder()}", f"output={tmp_path}/model", "train.steps=3"])
    assert "train.steps is not used by export" in capsys.readouterr().err
