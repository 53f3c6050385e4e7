"""Other projects' environments, against their real packages: MCP, OpenEnv and verifiers."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import tiny
from processes import ROOT, finish, wait_for
from scripted import episodes_of, json_call, played, start

from rlhf import UserError

OTHERS = ROOT / "tests/others"
MCP = f"env.mcp={sys.executable} {OTHERS}/mcp_tools.py"


def python_with(library):
    python = Path(sys.prefix, "others", library, "bin/python")
    assert python.exists(), f"`make test-all` installs {library}"
    return python


@contextmanager
def serving(python, script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen(
        [python, OTHERS / script, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_for(lambda: psutil.Process(process.pid).net_connections(), process)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()


def results_of(sample):
    return [turn["content"] for turn in sample.turns if turn["role"] != "assistant"]


def test_a_command_serves_tools_is_started_again_and_ends_with_the_run():
    calls = [("add", '{"a": 2, "name": 3}'), ("add", '{"a": "x"}'), ("pid",), ("crash",), ("pid",)]
    tokenizer, requests = tiny.tokenizer(), []
    turns = [*(json_call(*call) for call in calls), "Done</s>"]
    sample = played(tokenizer, turns, MCP, "env.max_turns=6", "env.isolate=false", requests=requests)
    total, refusal, first, crash, second = results_of(sample)
    assert total == "5" and refusal.startswith("Error") and crash.startswith("Error") and first != second
    assert [use.has_failed for use in sample.tool_uses] == [False, True, False, True, False]
    assert '"description": "Adds."' in tokenizer.decode(requests[0].prompt_ids)
    assert not psutil.pid_exists(int(second))


@pytest.mark.wide
def test_a_url_serves_tools_beside_our_own_and_its_loss_stops_the_run():
    tokenizer, turns = tiny.tokenizer(), [json_call("add", '{"a": 2, "name": 3}')] * 3 + ["Done</s>"]
    with serving(sys.executable, "mcp_tools.py") as (url, server):
        episodes = episodes_of(tokenizer, f"env.mcp={url}/mcp", "env.tools=python")
        try:
            assert results_of(start(episodes, tokenizer, turns).result(60)) == ["5"] * 3
            server.kill()
            server.wait()
            with pytest.raises(UserError, match="cannot be reached"):
                start(episodes, tokenizer, turns).result(60)
        finally:
            episodes.close()


@pytest.mark.parametrize(
    ("command", "cause"), [("no-such-program", "No such file"), (f"{sys.executable} -c 1/0", "ZeroDiv")]
)
def test_a_server_that_does_not_start_is_named_with_its_error(command, cause):
    with pytest.raises(UserError, match=f"env.mcp: .* cannot be reached .*{cause}"):
        episodes_of(tiny.tokenizer(), f"env.mcp={command}", "env.isolate=false")


@pytest.mark.wide
def test_openenv_servers_play_text_json_and_tools_and_train(make_trainer):
    tokenizer = tiny.tokenizer()
    with serving(python_with("openenv"), "openenv_servers.py") as (url, _):

        def play(path, turns, *more):
            episodes = episodes_of(tokenizer, f"env.openenv={url}/{path}", "env.isolate=false", *more)
            try:
                return start(episodes, tokenizer, turns, seed=13).result(60)
            finally:
                episodes.close()

        sample = play("text", ["1</s>", "5</s>"], "env.kwargs.offset=2")
        assert (sample.reward, results_of(sample)) == (0.75, ["No."])
        assert sample.own_prompt == [{"role": "user", "content": "hi\n\nGuess task 13."}]
        sample = play("json", ["three</s>", '{"number": "x"}</s>', 'So {"number": 3}</s>'])
        assert sample.reward == 1 and [text[:6] for text in results_of(sample)] == ["Error:"] * 2
        sample = play("tools", [json_call("add", '{"a": 20, "b": 22}'), "Done</s>"])
        assert "42" in results_of(sample)[0] and sample.trajectory.finish == "eos"

        settings = (f"env.openenv={url}/text", "data.train=null", "algo.name=grpo", "env.turn_tokens=3")
        trainer = make_trainer(*settings, "rollout.max_tokens=60", "data.max_prompt_tokens=60", reward=None)
        metrics = trainer.fit()
    assert (metrics["env/failed"], metrics["policy/updates"]) == (0, 1) and metrics["sync/logprob_gap"] < 1e-4


@pytest.mark.wide
def test_a_verifiers_taskset_brings_its_rows_and_its_rewards(settings_for, tmp_path):
    python = python_with("verifiers")

    def train(*more, status=0):
        settings = ("env.verifiers=toy-taskset", "data.train=null", "rollout.prompts=2", "rollout.samples=3", *more)
        words = settings_for(*settings, "data.max_prompt_tokens=60", "env.timeout=300", f"output={tmp_path}/run")
        variables = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return finish(
            subprocess.Popen([python, "-m", "rlhf", "grpo", *words], cwd=OTHERS, env=variables, **pipes), status
        )

    assert "needs a sandbox" in train("env.kwargs.agent.harness.id=bash", status=2)
    train("train.steps=1", "data.eval={later: {env: {kwargs: {taskset: {first: 7}}}}}")
    records = tiny.read_lines(tmp_path / "run/rollouts/step-1.jsonl")
    assert sorted(record["extras"]["agent/number"] for record in records) == [0, 0, 0, 1, 1, 1]
    assert all(record["prompt"][0]["content"] == f"Say {record['extras']['agent/number']:.0f}" for record in records)
    assert [record["reward"] for record in records] == [len(record["response"].strip()) % 5 for record in records]
    assert tiny.read_lines(tmp_path / "run/metrics.jsonl")[0]["policy/updates"] == 1
    assert tiny.read_lines(tmp_path / "run/evals/metrics.jsonl")[-1]["eval/later/reward/agent/number"] == 7.5
