"""A step at ten times the samples, and a start at ten times the rows. Each is a process of its own.

python benchmarks/scaling.py [key=value ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from batch import MODEL, command, written
from speed import made_up_rows

SETTINGS = ("reward.fn=rlhf.models.toy:toy_reward", "train.steps=2", "rollout.max_tokens=16", "wandb.mode=disabled")
# The smaller step fills a pass, so that both have the same activations.
SETTINGS += (f"model.path={MODEL}", "train.micro_batch_tokens=384", "data.chat=true", "rollout.engine=vllm")

print("| samples | rows | step, s | outside the steps, s | peak GB |\n|---|---|---|---|---|")
for prompts, rows in ((2, 2_000), (20, 2_000), (2, 20_000)):
    with tempfile.TemporaryDirectory() as folder:
        source = written(Path(folder, "rows.jsonl"), ({"prompt": question} for question, _ in made_up_rows(rows)))
        start, sizes = time.perf_counter(), (f"rollout.prompts={prompts}", f"data.train={source}")
        command("grpo", *SETTINGS, *sizes, f"output={folder}/run", *sys.argv[1:])
        steps = list(map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines()))
        outside = time.perf_counter() - start - sum(step["time/step"] for step in steps)
    cells = f"{steps[-1]['time/step']:.1f} | {outside:.0f} | {steps[-1]['memory/peak_gb']:.2f}"
    print(f"| {8 * prompts} | {rows:,} | {cells} |", flush=True)
