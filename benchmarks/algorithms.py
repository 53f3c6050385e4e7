"""Every algorithm on the addition recipe, as a table and one plot.

    python benchmarks/algorithms.py OUTPUT [NAME ...] [key=value ...]

The runs are short, so they sample at temperature 1, where rewards come sooner. They make two updates a step, since
with one the losses do not differ. A run that OUTPUT holds is reported, not run again.
"""

import sys
from pathlib import Path

from learning import ROOT, read_lines
from matplotlib.figure import Figure

from rlhf.utils.launcher import tune_process

tune_process()

from rlhf import Trainer, load_config  # noqa: E402

SETTINGS = ("train.steps=10", "train.schedule=constant", "train.minibatches=2", "rollout.temperature=1")
SETTINGS += ("rollout.top_k=0", "rollout.engine=vllm", "wandb.mode=disabled")
PRESETS = ("ppo", "grpo", "dr_grpo", "dapo", "rloo", "reinforce_pp", "gspo", "cispo")
METHODS = {name: f"algo.name={name}" for name in PRESETS} | {
    "dppo": "algo.loss=dppo",
    "sapo": "algo.loss=sapo algo.aggregation=sequence",
    "score_centering": "algo.loss=score_centering",
    "gdpo": "algo.advantage=gdpo",
    "maxrl": "algo.advantage=maxrl",
}


def main(output: str, *arguments: str) -> None:
    overrides = [word for word in arguments if word not in METHODS]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    curves, bars = figure.subplots(1, 2)
    rows = ["| Method | before | after |", "|---|---|---|"]
    for name in [word for word in arguments if word in METHODS] or METHODS:
        folder = Path(output, name)
        if not (folder / "final").exists():
            words = [*SETTINGS, *METHODS[name].split(), f"output={folder}", *overrides]
            with Trainer(load_config(ROOT / "configs/grpo_addition.yaml", words)) as trainer:
                trainer.fit()
        steps = read_lines(folder / "metrics.jsonl")
        before, *_, after = (row["eval/reward"] for row in read_lines(folder / "evals/metrics.jsonl"))
        curves.plot([row["step"] for row in steps], [row["reward/mean"] for row in steps])
        bars.bar_label(bars.barh(name, after), fmt=" %.2f")
        rows.append(f"| `{name}` | {before:.3f} | {after:.3f} |")
    bars.axvline(before, color="black", linestyle=":")
    bars.set(xlabel="held-out accuracy (dotted: before training)", xlim=(0, 1))
    bars.invert_yaxis()
    curves.set(xlabel="step", ylabel="training reward")
    figure.savefig(Path(output, "algorithms.png"), dpi=100)
    print("\n".join(rows))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
