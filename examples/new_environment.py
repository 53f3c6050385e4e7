"""An environment of your own: guess a number from hints.

rlhf grpo configs/grpo.yaml reward=null env.path=examples/new_environment.py:Guessing env.turn_tokens=8 \\
    rollout.max_tokens=96
"""

import re

from rlhf import Environment, Step


class Guessing(Environment):
    def reset(self, row: dict) -> list[dict]:
        self.secret = int(row["answer"]) % 8 + 1
        return [{"role": "user", "content": "Guess my number, from 1 to 8."}]

    def step(self, action: str) -> Step:
        guess = re.search(r"[1-8]", action)
        if not guess:
            return Step("Say a number.", reward=-0.1)
        if int(guess[0]) == self.secret:
            return Step(reward=1, done=True)
        return Step("Higher." if int(guess[0]) < self.secret else "Lower.", reward=0)
