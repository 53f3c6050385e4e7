"""Environments and tools that hang or die. The row's `how` says in which way."""

import asyncio
import os
import time
from pathlib import Path

from rlhf import Environment, Step


def misbehave(how: str):
    """Hangs or dies.

    Args:
        how: In which way.
    """
    if how == "sleeps":
        time.sleep(600)
    while how == "spins":
        pass
    if how == "exits":
        raise SystemExit(3)
    if how == "is cancelled":
        raise asyncio.CancelledError
    if how == "crashes":
        os._exit(7)
    return 9**9**9 if how == "freezes" else "fine"


async def misbehave_async(how: str):
    """Hangs or dies on the event loop.

    Args:
        how: In which way.
    """
    await asyncio.sleep(600 if how == "awaits" else 0.05)
    return misbehave(how)


class Plain(Environment):
    def reset(self, row):
        self.row = row

    def step(self, action):
        return Step(misbehave(self.row["how"]), reward=1, done=True)

    def close(self):
        if "closed" in self.row:
            Path(self.row["closed"]).touch()


class Async(Plain):
    async def step(self, action):
        return Step(await misbehave_async(self.row["how"]), reward=1, done=True)


async def agent(row):
    await asyncio.create_task(misbehave_async(row["how"]))
    return 1
