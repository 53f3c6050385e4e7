"""The time until a million short rows are ready to train on: read, checked against the grader, and tokenized.

python benchmarks/start_up.py [ROWS] [key=value ...]
torchrun --nproc-per-node 2 benchmarks/start_up.py    # each rank's share of the work
"""

import csv
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from rlhf import load_config
from rlhf.distributed import groups
from rlhf.train.rl_task import load_rl_task_across_ranks
from rlhf.utils.launcher import tune_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_files(folder: Path, count: int) -> None:
    import pyarrow
    from pyarrow import parquet

    rows = [{"prompt": f"What is {n} + {n % 977}?", "answer": str(n + n % 977)} for n in range(count)]
    (folder / "strings.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with (folder / "strings.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "answer"], *(row.values() for row in rows)])
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats))
    parquet.write_table(pyarrow.Table.from_pylist(chats), folder / "chats.parquet")


def cpu_seconds() -> float:
    """Of this process and of the workers that it has waited for."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def main(count: str = "1000000", *overrides: str) -> None:
    tune_process()
    world = groups.initialize()
    with tempfile.TemporaryDirectory() as own:
        folder = Path(world.broadcast_object(own))
        if groups.rank() == 0:
            write_files(folder, int(count))
        for name in ("strings.jsonl", "strings.csv", "chats.jsonl", "chats.parquet"):
            world.barrier()
            words = [f"model.path={MODEL}", f"data.train={folder / name}", "reward.fn=gsm8k", *overrides]
            began, used = time.monotonic(), cpu_seconds()
            prompts = len(load_rl_task_across_ranks(load_config(None, words), [], None, world).train)
            seconds, used = time.monotonic() - began, cpu_seconds() - used
            print(f"rank {groups.rank()}, {name}: {prompts:,} prompts in {seconds:.1f} s, with {used:.1f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
