"""engines/test_v2_runner.py runs this: several runs on vLLM in one process, each leaving what its sampler recorded."""

import json
import pickle
import sys
from pathlib import Path

import tiny
from shortcuts import write_report_without_charts
from watching import record_batches

import rlhf
from rlhf.distributed import groups
from rlhf.tracking import tracker
from rlhf.types import trajectories_of

tracker.write_report = write_report_without_charts
for words in json.loads(Path(sys.argv[1]).read_text()):
    with rlhf.Trainer(rlhf.load_config(None, [*words, "reward.isolate=false"]), reward=tiny.varied) as trainer:
        batches = record_batches(trainer)
        trainer.fit()
        with rlhf.infer_guard(trainer) as predictor:
            seen = {
                "is_v2": predictor.engine.llm.llm_engine.vllm_config.use_v2_model_runner,
                "greedy": predictor.predict(tiny.PROMPTS[:2], max_tokens=4, temperature=0),
                "untruncated": predictor.predict(tiny.PROMPTS[:1], max_tokens=2),
            }
        seen["steps"] = [trajectories_of(each for group in batch.groups for each in group.samples) for batch in batches]
        (trainer.output / f"seen-{groups.rank()}.pickle").write_bytes(pickle.dumps(seen))
