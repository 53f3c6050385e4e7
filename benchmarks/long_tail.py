"""Rollout time with and without long-tail control, in turns on one engine.

    python benchmarks/long_tail.py [key=value ...]

The prompts make the lengths heavy-tailed: one in eight asks for a story, and the others for a capital.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from rlhf.utils.launcher import tune_process

tune_process()

from rlhf import Trainer, load_config  # noqa: E402
from rlhf.tracking.clock import Clock  # noqa: E402

PROMPTS, EXTRA, ROUNDS = 8, 2, 3
COUNTRIES = ("France", "Japan", "Italy", "Egypt", "Spain", "Canada", "Peru")
ASKED = [f"What is the capital of {country}?" for country in COUNTRIES] + ["Write a long story about a lighthouse."]
EXAMPLE = [{"role": "user", "content": "What is the capital of Kenya?"}, {"role": "assistant", "content": "Nairobi."}]

with tempfile.TemporaryDirectory() as folder:
    rows = [{"prompt": [*EXAMPLE, {"role": "user", "content": text}]} for text in ASKED * 8]
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [
        "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"data.train={folder}/rows.jsonl",
    ]
    settings += [
        "algo.name=grpo",
        "reward.fn=length",
        "rollout.samples=2",
        "rollout.max_tokens=256",
        "rollout.engine=vllm",
    ]
    settings += [f"rollout.prompts={PROMPTS}", f"train.steps={ROUNDS}", "data.shuffle=false", "wandb.mode=disabled"]
    times = {0: [], EXTRA: []}
    lengths = {0: [], EXTRA: []}
    for extra in times:
        words = [*settings, f"rollout.extra_prompts={extra}", f"output={folder}/run-{extra}", *sys.argv[1:]]
        with Trainer(load_config(None, words)) as trainer:
            for step in range(1, ROUNDS + 1):
                clock = Clock()
                batch = trainer.run.rollout.next_batch(step, clock)
                trainer.run.rollout.publish(trainer.run.models.policy.weights(version=step))
                times[extra].append(clock.metrics("step")["time/generate"])
                lengths[extra] += [sample.action_count for group in batch.groups for sample in group.samples]
for extra, seconds in times.items():
    print(
        f"RESULT extra_prompts={extra}: {', '.join(f'{s:.1f}' for s in seconds)} s; mean length "
        f"{statistics.fmean(lengths[extra]):.0f}, median {statistics.median(lengths[extra]):.0f}"
    )
print(f"RESULT {sum(times[0]) / sum(times[EXTRA]):.2f}x")
