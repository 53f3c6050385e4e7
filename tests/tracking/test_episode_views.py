"""Episodes in the metrics, the warnings and the report."""

from dataclasses import replace

import tiny
from scripted import json_call, played

from rlhf import Environment, Step, ToolEnvironment
from rlhf.distributed.ranks import ALONE
from rlhf.rollout.records import records_of, summary_across_ranks
from rlhf.tracking.report import write_report
from rlhf.types import Group, Prompt


def divide(by: int):
    """Divides.

    Args:
        by: By what.
    """
    return 1 / by


def test_calls_and_errors_are_counted_by_tool():
    scripts = (
        [json_call("divide", '{"by": 0}'), json_call("divide", '{"by": 1}'), json_call("what"), "1</s>"],
        ["1</s>"],
    )
    samples = [played(tiny.tokenizer(), turns, environment=ToolEnvironment([divide])) for turns in scripts]
    samples = [replace(sample, index=index) for index, sample in enumerate(samples)]
    metrics = summary_across_ranks(records_of([Group(Prompt("row", "", "", [], {}), samples)]).values(), ALONE)
    assert {name: value for name, value in metrics.items() if name.startswith("tools/")} == {
        "tools/calls_mean": 1.5,
        "tools/error_share": 2 / 3,
        "tools/divide/calls_mean": 1,
        "tools/divide/error_share": 0.5,
        "tools/unknown/calls_mean": 0.5,
        "tools/unknown/error_share": 1,
    }
    assert (metrics["response/turns_mean"], metrics["env/failed"]) == (2.5, 0)


def test_the_report_shows_turns_as_text_and_the_run_warns_of_tools_that_are_never_called(
    make_trainer, model_folder, capsys
):
    class Hostile(Environment):
        tools = ({"type": "function", "function": {"name": "f"}},)

        def step(self, action):
            return Step([{"role": "tool", "name": "<i>", "content": "<script>"}], reward=len(action))

    settings = (
        "data.max_prompt_tokens=300",
        "rollout.max_tokens=40",
        "env.turn_tokens=3",
        "env.max_turns=2",
        "train.steps=3",
    )
    trainer = make_trainer(*settings, f"model.path={model_folder(max_position_embeddings=512)}", environment=Hostile)
    trainer.fit()
    assert "no tool has been called in 3 steps" in capsys.readouterr().out
    write_report([trainer.output], trainer.output / "report.html")
    page = (trainer.output / "report.html").read_text()
    observation = '<div class="turn observation"><div class="note">tool &lt;i&gt;</div><div class="text">&lt;script&gt;'
    assert observation in page and '<div class="turn policy">' in page and "<script>" not in page
