"""evaluate and generate read their data as the model's run did."""

import pytest
import tiny
from shortcuts import wide

from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate


@pytest.mark.parametrize("weights", ["model.lora.rank=2", wide("model.lora.rank=0")])
def test_a_runs_data_settings_apply_unless_given(make_trainer, run_job, tmp_path, weights):
    rows = [{"ask": prompt, "prompt": "not this"} for prompt in tiny.PROMPTS[:3]]
    data = tiny.write_lines(tmp_path / "rows.jsonl", rows)
    (tmp_path / "t.jinja").write_text("{{ tone }}" + tiny.TEMPLATE)
    reading = ("data.chat=true", "data.prompt_key=ask", "data.chat_template_kwargs.tone=calm")
    sampling = ("eval.temperature=0", "rollout.max_tokens=8", "train.steps=1", weights)
    trainer = make_trainer(
        f"data.train={data}", f"data.eval={data}", f"data.chat_template={tmp_path}/t.jinja", *reading, *sampling
    )
    logged_reward = trainer.fit()["eval/reward"]
    logged = [row["response"] for row in tiny.read_lines(trainer.output / "evals/step-1.jsonl")]
    (tmp_path / "t.jinja").unlink()

    def generated(name, *words, rows=rows):
        return [row["responses"][0] for row in run_job(generate, f"{name}.jsonl", *words, rows=rows)]

    reward = ("reward.fn=varied_reward:varied", "reward.isolate=false")
    for number, part in enumerate(["", "final", "checkpoint-1"]):
        model = f"model.path={trainer.output / part}"
        assert generated(number, model) == logged
        assert run_job(evaluate, f"e{number}", model, *reward, rows=rows)[0]["reward"] == pytest.approx(logged_reward)
    assert generated("plain", model, "data.chat=false") != logged
    assert generated("renamed", model, rows=[{"question": row["ask"]} for row in rows]) == logged
