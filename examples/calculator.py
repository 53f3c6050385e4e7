"""A calculator that the policy calls by writing calc(A + B). configs/grpo_calculator.yaml trains with it."""

import re

from rlhf import Environment, Step

_CALL = re.compile(r"calc\((\d{1,12}) ?\+ ?(\d{1,12})\)")
_WORKED_EXAMPLE = [
    {"role": "system", "content": "To add numbers, write calc(A + B)."},
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "calc(12 + 30)"},
    {"role": "user", "content": "It gives 42."},
    {"role": "assistant", "content": "42"},
]


class Calculator(Environment):
    def reset(self, row: dict) -> list[dict]:
        return _WORKED_EXAMPLE + row["prompt"]

    def step(self, action: str) -> Step:
        call = _CALL.search(action)
        return Step(f"It gives {int(call[1]) + int(call[2])}.") if call else Step(done=True)
