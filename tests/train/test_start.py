"""What must fail before the first step."""

import shutil
from types import SimpleNamespace

import pytest
import transformers

from rlhf import Environment, UserError


def test_a_save_that_cannot_work_stops_the_run_before_its_first_step(make_trainer, monkeypatch):
    trainer = make_trainer()
    trainer.tokenizer.init_kwargs["odd"] = {1j}
    with pytest.raises(UserError, match=r"could not be saved.*did not start"):
        trainer.fit()
    assert trainer.step == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, used=10**9 - 1000, free=1000))
    with pytest.raises(UserError, match="GB free"):
        make_trainer().fit()


def test_bad_gold_and_a_bad_template_are_found_before_a_model_loads(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    (tmp_path / "a.csv").write_text("prompt;answer\n" + "a;1\n" * 600 + "b;#DIV/0!\n")
    for key in ("data.train", "data.eval"):
        with pytest.raises(UserError, match=r"a\.csv:602: .*spreadsheet's error"):
            make_trainer(f"{key}={tmp_path}/a.csv", "reward.fn=gsm8k", reward=None)
    forgetful = "data.chat_template={% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match="drops earlier assistant turns"):
        make_trainer("data.chat=true", forgetful, environment=Environment)
