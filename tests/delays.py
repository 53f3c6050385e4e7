"""An environment whose timing differs on every rank and in every run."""

import random
import time

from rlhf import Environment, Step


class Delayed(Environment):
    def step(self, action):
        time.sleep(random.SystemRandom().uniform(0, 0.1))
        return Step("go", reward=len(action) / 10, done=len(action) % 4 == 0)
