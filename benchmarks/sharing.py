"""The peak memory of a GRPO run with one copy of the weights and with two, in full and with LoRA.

    python benchmarks/sharing.py [key=value ...]

Each is a run of memory.py's, in a process of its own. The gradients' norms are the first step's. In float32 both runs
sample the same tokens, so these must agree. The time to generate is the last step's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from learning import read_lines
from memory import MODELS, SETTINGS


def run(*words: str) -> tuple[float, float, list[dict]]:
    """Returns the peak and the weights' size in GB, and the run's metrics."""
    with tempfile.TemporaryDirectory() as output:
        words = (*SETTINGS, f"model.path={MODELS[0]}", "model.dtype=float32", f"output={output}", *words)
        script = Path(__file__).with_name("memory.py")
        subprocess.run([sys.executable, script, "--measure", *words], check=True, stdout=sys.stderr)
        _, peak, weights = json.loads(Path(output, "memory.json").read_text())
        return peak, weights, read_lines(Path(output, "metrics.jsonl"))


def main(overrides: list[str]) -> None:
    print("| trained | weights, GB | with two, GB | with one | saved, of the weights | gradient norms | generate, s |")
    print("|---" * 7 + "|")
    for name, rank in (("full", 0), ("LoRA", 16)):
        (two, weights, copied), (one, _, shared) = (
            run(f"model.lora.rank={rank}", "rollout.engine=vllm", f"rollout.share_weights={shares}", *overrides)
            for shares in (False, True)
        )
        norms = " and ".join(f"{steps[0]['policy/grad_norm']:.6f}" for steps in (copied, shared))
        seconds = " and ".join(f"{steps[-1]['time/generate']:.1f}" for steps in (copied, shared))
        row = f"{weights:.2f} | {two:.2f} | {one:.2f} | {(two - one) / weights:.2f} | {norms} | {seconds}"
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
