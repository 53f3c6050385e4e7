"""The planner's estimate beside the measured peak, for two sizes of model, in full and with LoRA.

    python benchmarks/memory.py [key=value ...]

Each is a run of two GRPO steps in a process of its own. The peak is the largest resident size on CPU, and the most
that torch held on a GPU, where the estimate is taken without its allowance for the runtime.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SETTINGS = (
    *("algo.name=grpo", "data.train=builtin:reviews", "data.max_prompt_tokens=12", "train.steps=2"),
    *("rollout.prompts=4", "rollout.samples=8", "rollout.max_tokens=16", "wandb.mode=disabled"),
    "reward.fn=rlhf.models.toy:toy_reward",
)


def measure(words: list[str]) -> None:
    from rlhf.utils.launcher import tune_process

    tune_process()
    import torch

    from rlhf import Trainer, load_config
    from rlhf.cli.plan import plan_for

    config = load_config(None, words)
    plan = plan_for(config, None, None, None)[1]
    Trainer(config).fit()
    planned, peak = plan.device_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        planned, peak = planned - plan.phases["train"].device["runtime"], torch.cuda.max_memory_reserved()
    weights = plan.phases["train"].device["policy"]
    Path(config.output, "memory.json").write_text(json.dumps([planned / 1e9, peak / 1e9, weights / 1e9]))


def main(overrides: list[str]) -> None:
    print("| model | trained | planned, GB | measured, GB | error |\n|---|---|---|---|---|")
    for model in MODELS:
        for name, rank in (("full", 0), ("LoRA", 16)):
            with tempfile.TemporaryDirectory() as output:
                words = [*SETTINGS, f"model.path={model}", f"model.lora.rank={rank}", f"output={output}", *overrides]
                subprocess.run([sys.executable, __file__, "--measure", *words], check=True, stdout=sys.stderr)
                planned, peak, _ = json.loads(Path(output, "memory.json").read_text())
            print(
                f"| {model.partition('/')[2]} | {name} | {planned:.2f} | {peak:.2f} | {planned / peak - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:])
