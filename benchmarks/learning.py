"""Run a recipe over several seeds, on vLLM, and print its held-out results as a table.

    python benchmarks/learning.py configs/grpo_addition.yaml --output runs/addition [key=value ...]

A seed whose folder already holds a finished run is reported, not run again.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

from rlhf import load_config

ROOT = Path(__file__).resolve().parent.parent


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def train(recipe: str, overrides: list[str], seed: int, folder: Path) -> None:
    launcher = ROOT / "launch" / f"{load_config(recipe).algo.name}.py"
    settings = [*overrides, f"seed={seed}", f"output={folder}", "rollout.engine=vllm"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, str(launcher), recipe, *settings], check=True)


def distinct_pairs(records: list[dict]) -> str:
    """The share of word pairs that are distinct over all answers. A policy that repeats itself lowers it."""
    pairs = [pair for record in records for pair in itertools.pairwise(record["response"].lower().split())]
    return f"{len(set(pairs)) / len(pairs):.0%}"


def explained_variance(steps: list[dict]) -> str:
    """The critic's, as the mean over the run's second half. Each step's is measured before the critic trains on it."""
    return f"{statistics.fmean(step['value/explained_variance'] for step in steps[len(steps) // 2 :]):.2f}"


def report(seed: int, folder: Path, with_pairs: bool) -> dict[str, str]:
    steps, evaluations = read_lines(folder / "metrics.jsonl"), read_lines(folder / "evals" / "metrics.jsonl")
    before, after = evaluations[0], evaluations[-1]
    row = {
        "seed": str(seed),
        "steps": str(len(steps)),
        "before": f"{before['eval/reward']:.3f}",
        "after": f"{after['eval/reward']:.3f}",
        "KL": f"{after['eval/kl']:.1f}" if "eval/kl" in after else "-",
        **({"explained variance": explained_variance(steps)} if "value/explained_variance" in steps[0] else {}),
        "largest gap": f"{max(step['sync/logprob_gap'] for step in steps):.0e}",
    }
    if with_pairs:
        answers = (read_lines(folder / f"evals/step-{each['step']}.jsonl") for each in (before, after))
        row["distinct word pairs"] = " to ".join(map(distinct_pairs, answers))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--pairs", action="store_true", help="report how varied the held-out answers are")
    arguments = parser.parse_intermixed_args()
    folders = {int(seed): arguments.output / f"seed-{seed}" for seed in arguments.seeds.split(",")}
    for seed, folder in folders.items():
        if not (folder / "final").exists():
            train(arguments.recipe, arguments.overrides, seed, folder)
    rows = [report(seed, folder, arguments.pairs) for seed, folder in folders.items()]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
