"""Shows that a change leaves behaviour as it was: small float32 jobs, through public names alone, on two checkouts.

    python benchmarks/same_results.py record OLD_CHECKOUT /tmp/before
    python benchmarks/same_results.py record . /tmp/after
    python benchmarks/same_results.py compare /tmp/before /tmp/after

Tokens and texts must be equal. Weights and metrics may differ by rounding.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

TOLERANCE = 1e-5  # an environment's timing changes the batches, and so the rounding, between two runs of one checkout
COMMON = (
    "model.path=model model.dtype=float32 data.train=rows.jsonl wandb.mode=disabled train.steps=3 train.lr=1e-3 "
    "rollout.prompts=4 rollout.samples=4 rollout.max_tokens=12 rollout.engine=vllm train.micro_batch_tokens=64 "
    "reward.fn=task.py:reward reward.isolate=false"
)
HELD_OUT = "data.eval=rows.jsonl eval.every=2"
ON_ONE_RANK = {
    "ppo-critic": f"critic.path=model critic.warmup=1 algo.kl_coef=0.1 algo.kl_target=1 train.epochs=2 {HELD_OUT}",
    "ppo-value-head": "critic.detach=false critic.warmup=1 train.warmup=1 train.schedule=cosine rollout.engine=hf",
    "grpo-lora": f"algo.name=grpo model.lora.rank=4 algo.kl_coef=0.1 rollout.temperature=0.8 {HELD_OUT}",
    "grpo-top-p": "algo.name=grpo rollout.top_p=0.9 algo.entropy_coef=0.01 rollout.extra_prompts=2 rollout.engine=hf",
    "dapo": "algo.name=dapo train.minibatches=2 algo.mask_truncated=true",
    "rloo": "algo.name=rloo algo.kl_coef=0.1 rollout.engine=hf",
    "reinforce-pp": "algo.name=reinforce_pp rollout.engine=hf",
    "environment": "algo.name=grpo env.path=task.py:Echo env.turn_tokens=4 rollout.max_tokens=24 rollout.engine=hf",
}
ON_TWO_RANKS = {
    "two-replicas": "algo.name=grpo train.zero_stage=2",
    "tensor-parallel": f"algo.kl_coef=0.1 train.minibatches=2 train.zero_stage=3 rollout.tensor_parallel=2 {HELD_OUT}",
}
SAMPLING = "model.dtype=float32 data.input=rows.jsonl rollout.samples=2 rollout.max_tokens=8"
BATCH_JOBS = [
    f"generate model.path=model {SAMPLING} rollout.engine=vllm output=generated.jsonl",
    "score data.input=generated.jsonl model.path=model reward.fn=task.py:reward output=scored.jsonl",
    f"evaluate model.path=grpo-lora {SAMPLING} rollout.engine=vllm reward.fn=task.py:reward output=sweep",
    f"evaluate model.path=dapo {SAMPLING} task.kind=loss rollout.engine=hf output=loss",
]
TASK = '''
from rlhf import Environment, Step

def reward(prompts, completion_ids):
    """Half of the groups are flat."""
    return [sum(ids) % 7 / 7 if len(prompt) % 2 else 0.5 for prompt, ids in zip(prompts, completion_ids)]

class Echo(Environment):
    def reset(self, row):
        return None

    def step(self, action):
        return Step(" and", reward=len(action) / 10, done=len(action) % 3 == 0)
'''


def record(checkout: str, folder: str) -> None:
    Path(folder).mkdir(parents=True)
    variables = os.environ | {"PYTHONPATH": str(Path(checkout).resolve()), "OMP_NUM_THREADS": "1"}
    two_ranks = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for launcher in ([], two_ranks):
        command = [sys.executable, *launcher, str(Path(__file__).resolve()), "run"]
        subprocess.run(command, cwd=folder, env=variables, check=True)


def run() -> None:
    from rlhf import Trainer, load_config
    from rlhf.cli.main import main

    is_batch_job = "WORLD_SIZE" not in os.environ
    if is_batch_job:
        write_inputs()
    for name, settings in (ON_ONE_RANK if is_batch_job else ON_TWO_RANKS).items():
        with Trainer(load_config(None, f"{COMMON} {settings} output={name}".split())) as trainer:
            trainer.fit()
    for job in BATCH_JOBS if is_batch_job else ():
        main(job.split())


def write_inputs() -> None:
    from rlhf.models.toy import save_toy_model

    save_toy_model(Path("model"), width=64, layers=2)
    ends = {"eos_token_id": list(range(0, 320, 12))}  # many, so that responses differ in length
    Path("model/generation_config.json").write_text(json.dumps(ends))
    rows = [{"prompt": "The river" + "." * count, "answer": "was high"} for count in range(7)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("task.py").write_text(TASK)


def compare(before: str, after: str) -> None:
    paths = [path for pattern in ("*.jsonl", "*.safetensors") for path in sorted(Path(before).rglob(pattern))]
    gaps = {}
    for path in paths:
        other = Path(after, path.relative_to(before))
        read = read_lines if path.suffix == ".jsonl" else load_file
        gaps[path.relative_to(before)] = largest_gap(read(path), read(other)) if other.exists() else math.inf
    for path, gap in gaps.items():
        if gap > TOLERANCE:
            print(f"{path} differs by {gap:.3g}")
    print(f"{len(gaps)} files compared. The largest difference is {max(gaps.values()):.3g}.")
    sys.exit(max(gaps.values()) > TOLERANCE)


def read_lines(path: Path) -> list[dict]:
    """Times and memory differ from run to run, so only their names are compared."""
    rows = map(json.loads, path.read_bytes().splitlines())
    return [{key: None if key.startswith(("time/", "memory/")) else row[key] for key in row} for row in rows]


def largest_gap(first: object, second: object) -> float:
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() <= second.keys():  # it may add metrics
        return max((largest_gap(first[key], second[key]) for key in first), default=0.0)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return max(map(largest_gap, first, second), default=0.0)
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return (first - second).abs().nan_to_num(math.inf).max().item() if first.shape == second.shape else math.inf
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second)
    return 0.0 if first == second else math.inf


if __name__ == "__main__":
    {"record": record, "run": run, "compare": compare}[sys.argv[1]](*sys.argv[2:])
