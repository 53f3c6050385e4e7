"""Scheduler: decides which of the clients' jobs the ranks run next. It lives on rank 0, on the server's event loop."""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from typing import Any

from rlhf.serve import jobs
from rlhf.serve.worker import Results

FIRST_SLOT_RANK = 32  # the SDK's default. A higher rank starts vLLM again.
TURN_SECONDS = 5.0  # for which training or sampling goes on while the other waits
_IDLE_SECONDS = 0.5  # between empty rounds, in which the ranks notice a signal
# A step's requests arrive over some milliseconds. Waiting for a lull lets them start as one batch.
_LULL_SECONDS, _MOST_LULL_WAITS = 0.01, 20


class Scheduler:
    """Keeps each owner's jobs in their order, and batches those of different owners.

    Training and sampling take turns. Each goes on while it has work, so that clients with like steps fall into step.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._futures: dict[int, asyncio.Future[Any]] = {}
        self._queues: dict[str, deque[tuple[int, jobs.Job]]] = {}  # of each training client or sampler
        self._sampling: set[int] = set()  # the jobs that are in the engines
        self._slot_rank = FIRST_SLOT_RANK
        self._arrived = asyncio.Event()
        self._trains = False
        self._turn_start, self._turn_seconds = time.monotonic(), TURN_SECONDS

    def submit(self, owner: str, job: jobs.Job) -> "asyncio.Future[Any]":
        number = next(self._numbers)
        self._futures[number] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner, deque()).append((number, job))
        self._arrived.set()
        return self._futures[number]

    async def next_round(self, results: Results) -> jobs.Round:
        """Takes the last round's results."""
        for number, result in results.items():
            self._sampling.discard(number)
            future = self._futures.pop(number)
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
        if not self._sampling:
            await self._wait_for_work()
        return self._choose()

    async def _wait_for_work(self) -> None:
        if not self._queues and not await self._arrives_within(_IDLE_SECONDS):
            return
        is_quick = any(not isinstance(queue[0][1], jobs.Pass | jobs.Sample) for queue in self._queues.values())
        for _ in range(0 if is_quick else _MOST_LULL_WAITS):
            if not await self._arrives_within(_LULL_SECONDS):
                return

    async def _arrives_within(self, seconds: float) -> bool:
        self._arrived.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), seconds)
        return self._arrived.is_set()

    def _choose(self) -> jobs.Round:
        heads = [queue[0][1] for queue in self._queues.values()]
        wanted_rank = max((job.rank for job in heads if isinstance(job, jobs.Sample)), default=0)
        if not self._sampling:
            self._slot_rank = max(self._slot_rank, wanted_rank)
        admits = wanted_rank <= self._slot_rank  # or else the engine empties first, so that it can start again
        can_sample = bool(self._sampling) or wanted_rank > 0
        self._take_turns(any(isinstance(job, jobs.Pass) for job in heads), can_sample)

        order = jobs.Round(self._slot_rank)
        for owner, queue in list(self._queues.items()):
            job = queue[0][1]
            if isinstance(job, jobs.Sample):
                while queue and isinstance(job := queue[0][1], jobs.Sample) and admits and not self._trains:
                    order.samples[queue.popleft()[0]] = job
            elif not isinstance(job, jobs.Pass):
                order.jobs[queue.popleft()[0]] = job
            elif self._trains:  # a backward pass has its client's gradient to itself, so that it can fail alone
                order.passes[queue.popleft()[0]] = job
                while not job.backward and queue and isinstance(job := queue[0][1], jobs.Pass):
                    order.passes[queue.popleft()[0]] = job
            if not queue:
                del self._queues[owner]
        self._sampling |= order.samples.keys()
        order.advances = bool(self._sampling) and not self._trains
        return order

    def _take_turns(self, can_train: bool, can_sample: bool) -> None:
        elapsed = time.monotonic() - self._turn_start
        can_go_on, other_waits = (can_train, can_sample) if self._trains else (can_sample, can_train)
        if not other_waits:
            self._turn_start = time.monotonic()
        elif not can_go_on or elapsed > self._turn_seconds:
            # A pass cannot be cut short, so sampling then gets as long as training took.
            self._turn_seconds = max(TURN_SECONDS, elapsed) if self._trains and can_train else TURN_SECONDS
            self._trains, self._turn_start = not self._trains, time.monotonic()
