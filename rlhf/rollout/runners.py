"""What turns prompts into requests to the engine, and the engine's answers into samples."""

import asyncio
import itertools
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import nullcontext, suppress
from typing import NamedTuple, Protocol

from rlhf.envs.episodes import Episodes
from rlhf.inference.text import sample_of
from rlhf.types import Prompt, Request, Sample, Tokenizer, Trajectory

EpisodeKey = tuple[int, ...]  # the episodes that sort first are submitted first


class RequestKey(NamedTuple):
    episode: EpisodeKey
    number: int = 0  # an agent may have several requests at once


class Events(NamedTuple):
    requests: dict[RequestKey, Request]
    ended: dict[EpisodeKey, Sample]


class EpisodeRunner(Protocol):
    def start(self, key: EpisodeKey, prompt: Prompt, request: Request) -> None:
        """`request` is for the prompt as it stands, with the whole of rollout.max_tokens."""

    def answer(self, key: RequestKey, trajectory: Trajectory) -> None: ...

    def events(self) -> Events:
        """What has happened since the last call."""

    def cancel(self) -> None:
        """Ends every episode that is under way."""


class Runners:
    """An `EpisodeRunner` that hands each episode to the runner of its prompt's data set."""

    def __init__(self, episodes: Mapping[str, Episodes], tokenizer: Tokenizer) -> None:
        self._episodes, self._has_events = episodes, threading.Event()
        self._runners: dict[Episodes | None, EpisodeRunner] = {None: SingleTurnRunner(tokenizer)}
        self._runners |= {of_set: MultiTurnRunner(of_set, self._has_events) for of_set in episodes.values()}
        self._asked_by: dict[RequestKey, EpisodeRunner] = {}

    def start(self, key: EpisodeKey, prompt: Prompt, request: Request) -> None:
        self._runners[self._episodes.get(prompt.dataset)].start(key, prompt, request)

    def answer(self, key: RequestKey, trajectory: Trajectory) -> None:
        self._asked_by.pop(key).answer(key, trajectory)

    def events(self) -> Events:
        self._has_events.clear()
        joined = Events({}, {})
        for runner in self._runners.values():
            requests, ended = runner.events()
            self._asked_by |= dict.fromkeys(requests, runner)
            joined.requests.update(requests)
            joined.ended.update(ended)
        return joined

    def wait_for_events(self, seconds: float) -> None:
        """Returns at once if every event comes from the engine."""
        if self._episodes:
            self._has_events.wait(seconds)

    def cancel(self) -> None:
        for runner in self._runners.values():
            runner.cancel()


class SingleTurnRunner:
    """Each sample is one request."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._events = tokenizer, Events({}, {})
        self._stop_strings: dict[EpisodeKey, tuple[str, ...]] = {}

    def start(self, key: EpisodeKey, prompt: Prompt, request: Request) -> None:
        self._events.requests[RequestKey(key)], self._stop_strings[key] = request, request.sampling.stop

    def answer(self, key: RequestKey, trajectory: Trajectory) -> None:
        self._events.ended[key.episode] = sample_of(self._tokenizer, trajectory, 0, self._stop_strings.pop(key.episode))

    def events(self) -> Events:
        events, self._events = self._events, Events({}, {})
        return events

    def cancel(self) -> None:
        """Nothing runs but the engine."""


class MultiTurnRunner:
    """The episodes run in another thread, and leave their requests and their ends here."""

    def __init__(self, episodes: Episodes, has_events: threading.Event) -> None:
        self._episodes, self._numbers = episodes, itertools.count()
        limit = episodes.config.max_concurrent
        self._places = asyncio.Semaphore(limit) if limit else nullcontext()
        self._tasks: set[asyncio.Task[object]] = set()  # only the episodes' thread touches this
        self._has_started = False
        self._requests: queue.SimpleQueue[tuple[RequestKey, Request]] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[tuple[EpisodeKey, Future[Sample]]] = queue.SimpleQueue()
        self._answers: dict[RequestKey, Future[Trajectory]] = {}
        self._has_events = has_events

    def start(self, key: EpisodeKey, prompt: Prompt, request: Request) -> None:
        def on_end(outcome: Future[Sample]) -> None:
            if not outcome.cancelled():
                self._ended.put((key, outcome))
                self._has_events.set()

        self._has_started = True
        self._episodes.submit(self._play(key, prompt, request)).add_done_callback(on_end)

    def answer(self, key: RequestKey, trajectory: Trajectory) -> None:
        with suppress(InvalidStateError):  # an agent has ended without waiting for it
            self._answers.pop(key).set_result(trajectory)

    def events(self) -> Events:
        """Raises what an episode has raised."""
        requests = dict(self._requests.get() for _ in range(self._requests.qsize()))
        ended = dict(self._ended.get() for _ in range(self._ended.qsize()))
        return Events(requests, {key: ended[key].result() for key in sorted(ended)})

    def cancel(self) -> None:
        """Waits for the environments to close, unless their process is frozen."""
        if self._has_started:
            self._has_started, cancelling = False, self._episodes.submit(self._cancel())
            while not cancelling.done() and not self._episodes.supervisor.seems_frozen:
                wait([cancelling], timeout=0.1)

    async def _play(self, key: EpisodeKey, prompt: Prompt, request: Request) -> Sample:
        async def sample(turn: Request) -> Trajectory:
            request_key = RequestKey(key, next(self._numbers))
            self._answers[request_key] = answer = Future[Trajectory]()
            self._requests.put((request_key, turn))
            self._has_events.set()
            return await asyncio.wrap_future(answer)

        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        async with self._places:
            return await self._episodes.play(prompt, request, sample)

    async def _cancel(self) -> None:
        await asyncio.sleep(0)  # so that the episodes which were just submitted have begun
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
