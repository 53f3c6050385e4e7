"""reward.fn=code on HumanEval's canonical solutions and on broken ones: the scores, and the programs a second.

python benchmarks/code_grader.py humaneval.jsonl
"""

import json
import sys
import time
from pathlib import Path

from rlhf.config.schema import RewardConfig
from rlhf.rewards.combined import Rewards
from rlhf.types import Group, Prompt, Sample, Trajectory

RESPONSES = {
    "canonical, as the body": "{canonical_solution}",
    "canonical, whole in a fenced block": "Here it is:\n```python\n{prompt}{canonical_solution}```\nDone.",
    "returns None": "    return None\n",
    "raises": "    raise ValueError\n",
    "exits with status 0": "    import os; os._exit(0)\n",
    "equal to everything": "    from unittest.mock import ANY\n    return ANY\n",
}


def main(path: str) -> None:
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    rewards = Rewards([RewardConfig(fn="code")])
    for name, form in RESPONSES.items():
        groups = [
            Group(
                Prompt(row["task_id"], row["prompt"], row["prompt"], [], row),
                [Sample(Trajectory([], [], [], [], "eos"), 0, form.format(**row))],
            )
            for row in rows
        ]
        started = time.perf_counter()
        passed = [group.prompt.row for group in rewards.score(groups) if group.samples[0].reward]
        rate = len(rows) / (time.perf_counter() - started)
        which = f" ({', '.join(passed)})" if 0 < len(passed) < 5 else ""
        print(f"RESULT {name}: {len(passed)} of {len(rows)} score 1{which}, at {rate:.1f} programs a second")


if __name__ == "__main__":
    main(sys.argv[1])
