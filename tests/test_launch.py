"""The launchers and examples, as processes."""

import tiny
from processes import ranks, run


def test_the_launcher_under_torchrun_on_vllm(settings_for, tmp_path):
    settings = settings_for("reward.fn=rewards:varied", "rollout.engine=vllm", "data.eval=builtin:reviews-eval")
    printed = run(*ranks(1), "launch/ppo.py", *settings, f"output={tmp_path}/launched")
    assert printed.count("Engine: vllm") == printed.count("Held-out reward") == 1
    assert (tmp_path / "launched/final/model.safetensors").exists()


def test_a_mistake_is_printed_once_under_torchrun(settings_for):
    assert run(*ranks(2), "launch/ppo.py", *settings_for("train.stpes=1"), status=None).count("'train.steps'?") == 1


def test_the_reward_function_example(settings_for, tmp_path):
    run("examples/custom_reward.py", *settings_for("data.eval=null", f"output={tmp_path}/example"))
    assert "reward/brevity" in tiny.read_lines(tmp_path / "example/metrics.jsonl")[0]


def test_the_own_loop_example(model_folder):
    printed = run("examples/own_loop.py", model_folder())
    assert "Engine: vllm" in printed and printed.count("round ") == 3
