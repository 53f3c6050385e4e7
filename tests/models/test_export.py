"""The saved model opens in plain transformers or peft."""

import json
import shutil

import families
import peft
import pytest
import tiny
import torch
import transformers
from transformers.integrations import deepspeed

from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.models import export

IDS = tiny.ids([[0, 40, 50, 60, 70]])


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("model", ["llama-tied", "gpt2"])
def test_final_opens_with_plain_transformers_or_peft(make_trainer, model, lora, stage):
    trainer = make_trainer(f"model.lora.rank={lora}", f"train.zero_stage={stage}", model=model)
    trainer.fit()
    final = trainer.output / "final"
    assert [path.name for path in final.glob("*.safetensors")] == [f"{'adapter_' * bool(lora)}model.safetensors"]
    opened = (peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM).from_pretrained(final)
    opened.to(tiny.DEVICE)
    with gathered_model(trainer.model), torch.no_grad():
        torch.testing.assert_close(opened(IDS).logits, trainer.model(IDS).logits)
        assert (opened(IDS).logits - tiny.model(model)(IDS).logits).abs().max() > 0.01
    assert transformers.AutoTokenizer.from_pretrained(final).encode("ab") == tiny.tokenizer().encode("ab")


def test_a_negative_pad_token_in_the_config_saves(make_trainer, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    loose = json.loads((folder / "config.json").read_text()) | {"pad_token_id": -1, "temperature": 0.5}
    (folder / "config.json").write_text(json.dumps(loose))
    trainer = make_trainer(f"model.path={folder}", "train.steps=1")
    trainer.fit()
    saved = transformers.AutoModelForCausalLM.from_pretrained(trainer.output / "final").generation_config
    assert (saved.pad_token_id, saved.temperature) == (None, 0.5)


def test_under_zero_3_experts_are_read_by_layer_and_written_by_file(make_trainer, tmp_path, monkeypatch):
    folder, stacked = families.save("mixtral", tmp_path / "model"), []
    usual = deepspeed._apply_weight_conversions_to_state_dict  # noqa: SLF001

    def stack(model, tensors, mapping):
        stacked.append({name.split(".")[2] for name in tensors if ".experts." in name})
        return usual(model, tensors, mapping)

    monkeypatch.setattr(deepspeed, "_apply_weight_conversions_to_state_dict", stack)
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 200_000)
    trainer = make_trainer(f"model.path={folder}", "train.zero_stage=3", "train.lr=0", "train.steps=1")
    trainer.fit()
    assert sorted(map(sorted, filter(None, stacked))) == [["0"], ["1"]]
    files = list((trainer.output / "final").glob("*.safetensors"))
    assert len(files) > 4 and all(file.stat().st_size < 210_000 for file in files)
    saved, original = (
        transformers.AutoModelForCausalLM.from_pretrained(each) for each in (trainer.output / "final", folder)
    )
    torch.testing.assert_close(saved.state_dict(), original.state_dict(), rtol=0, atol=0)
