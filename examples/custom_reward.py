"""GRPO with a reward written in Python, then sampling from the result.

python examples/custom_reward.py [key=value ...]
"""

import sys
from pathlib import Path

from rlhf import Trainer, infer_guard, load_config


def brevity(completion_ids: list[list[int]]) -> list[float]:
    return [-len(ids) / 10 for ids in completion_ids]


recipe = Path(__file__).parent.parent / "configs" / "grpo.yaml"
with Trainer(load_config(recipe, ["train.steps=5", *sys.argv[1:]]), reward=brevity) as trainer:
    trainer.fit()
    with infer_guard(trainer) as predictor:
        question = [{"role": "user", "content": "What is 37 + 45?"}]
        print(predictor.predict([question], max_tokens=32, temperature=0))
