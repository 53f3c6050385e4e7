"""Rollout time with and without long-tail control, in turns on one engine.

    python benchmarks/long_tail.py [key=value ...]

The prompts make the lengths heavy-tailed: one in eight asks for a story, and the others for a capital.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rlhf.launcher import tune_process

tune_process()

from rlhf import Trainer, infer_guard, load_config  # noqa: E402
from rlhf.dist.ranks import ALONE  # noqa: E402
from rlhf.rollout.collect import RolloutSettings, collect_across_ranks  # noqa: E402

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
        f"output={folder}/run",
    ]
    settings += [
        "algo.name=grpo",
        "reward.fn=length",
        "rollout.samples=2",
        "rollout.max_tokens=256",
        "rollout.engine=vllm",
    ]
    trainer = Trainer(load_config(None, settings + sys.argv[1:]))
    rollout = RolloutSettings(trainer.config.rollout.samples, trainer.parts.sampling, True, None, trainer.stop)
    times = {0: [], EXTRA: []}
    lengths = {0: [], EXTRA: []}
    for number in range(ROUNDS):
        prompts = trainer.parts.task.train[number * (PROMPTS + EXTRA) :]
        for extra in times:
            with infer_guard(trainer) as predictor:
                start, wanted = time.perf_counter(), dict(enumerate(prompts[:PROMPTS]))
                spare = prompts[PROMPTS : PROMPTS + extra]
                groups = collect_across_ranks(predictor, ALONE, wanted, rollout, number, spare)
                times[extra].append(time.perf_counter() - start)
            lengths[extra] += [sample.trajectory.action_count for group in groups for sample in group.samples]
for extra, seconds in times.items():
    print(
        f"RESULT extra_prompts={extra}: {', '.join(f'{s:.1f}' for s in seconds)} s; mean length "
        f"{statistics.fmean(lengths[extra]):.0f}, median {statistics.median(lengths[extra]):.0f}"
    )
print(f"RESULT {sum(times[0]) / sum(times[EXTRA]):.2f}x")
