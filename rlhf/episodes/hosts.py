"""Where the user's environments and agents run: in the trainer's process, or in a worker that can be killed."""

import asyncio
import itertools
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import cloudpickle

from rlhf.child_process import START_SECONDS, ChildProcess, pickled_for_a_worker
from rlhf.episodes import worker
from rlhf.episodes.frozen import Watchdog, busy_threads
from rlhf.episodes.session import Failure, Sessions, Setup, not_answering
from rlhf.errors import UserError
from rlhf.redact import known_secrets, remember
from rlhf.user_calls import Interrupted

_EXIT_SECONDS = 5
_MIN_FROZEN_SECONDS = 3  # loading a large library holds Python's lock for a second or two


class Host(Protocol):
    identity: str  # of the user's code

    @property
    def seems_frozen(self) -> bool: ...

    async def call(self, number: int, method: str, *arguments: object) -> Any:
        """As `Sessions.call`."""

    def close(self) -> None:
        """A later call starts it again."""


class InProcess:
    seems_frozen = False

    def __init__(self, setup: Setup) -> None:
        self._sessions, self._trainers_thread = Sessions(setup), threading.get_native_id()
        self.identity = self._sessions.code.identity()
        self._watchdog: Watchdog | None = None

    async def call(self, number: int, method: str, *arguments: object) -> Any:
        self._watchdog = self._watchdog or Watchdog(self._sessions.setup.timeout, self._trainers_thread)
        return await self._sessions.call(number, method, *arguments)

    def close(self) -> None:
        self._sessions.close()
        if self._watchdog:
            self._watchdog.close()
        self._watchdog = None


class InWorker:
    """One process serves all episodes, so that they can share state. It is replaced if it freezes or dies."""

    def __init__(self, setup: Setup) -> None:
        self._pickled_setup = pickled_for_a_worker(setup, "The environment or agent", "env")
        self._timeout, self._code, self._uses = setup.timeout, setup.code, setup.code.uses
        self._worker: _Worker | None = _Worker(self._pickled_setup, setup.timeout)
        self.identity = self._worker.started.result()

    @property
    def seems_frozen(self) -> bool:
        return self._worker is not None and time.monotonic() - self._worker.last_heard > _MIN_FROZEN_SECONDS

    async def call(self, number: int, method: str, *arguments: object) -> Any:
        if self._worker is None or self._worker.has_ended:
            if method == "close":  # the environment has gone with its process
                return None, None
            if self._code.uses != self._uses:
                raise UserError(
                    "The code of the environment or agent was edited during the run, and its worker has to start "
                    "again. Restore the code to go on."
                )
            self._worker = _Worker(self._pickled_setup, self._timeout)
        current = self._worker
        await asyncio.shield(asyncio.wrap_future(current.started))
        return await asyncio.wrap_future(current.start_call(number, method, arguments))

    def close(self) -> None:
        if self._worker:
            self._worker.end(0 if self.seems_frozen else _EXIT_SECONDS)
        self._worker = None


@dataclass
class _Call:
    outcome: Future[object] = field(default_factory=Future)
    threads: set[int] = field(default_factory=set)  # in which it has run the user's code


class _Worker(ChildProcess):
    def __init__(self, pickled_setup: bytes, timeout: float) -> None:
        super().__init__(worker.__name__)
        self.started: Future[str] = Future()  # with the code's identity
        self.has_ended, self.last_heard = False, math.inf
        self._timeout, self._calls, self._numbers = timeout, dict[int, _Call](), itertools.count()
        self._lock = threading.Lock()
        self._sender = ThreadPoolExecutor(1)  # a frozen worker reads nothing, so a send may block
        self._sender.submit(self.connection.send, known_secrets())
        self._sender.submit(self.connection.send_bytes, pickled_setup)
        threading.Thread(target=self._listen, daemon=True).start()

    def start_call(self, episode: int, method: str, arguments: tuple[object, ...]) -> Future[object]:
        with self._lock:
            if self.has_ended:
                raise Interrupted
            number = next(self._numbers)
            self._calls[number] = call = _Call()
            self._sender.submit(self.connection.send_bytes, cloudpickle.dumps((number, episode, method, arguments)))
        return call.outcome

    def end(self, grace_seconds: float) -> None:
        """It exits as a program does, so that the user's files are flushed and `atexit` runs."""
        with self._lock:
            if not self.has_ended:
                self._sender.submit(self.connection.send, None)
        self.kill(grace_seconds)

    def _listen(self) -> None:
        busy: set[int] = set()
        try:
            seconds: float = START_SECONDS
            while self.connection.poll(seconds):
                self._take(self.connection.recv())
                self.last_heard, seconds = time.monotonic(), max(self._timeout, _MIN_FROZEN_SECONDS)
            busy, failure = busy_threads(self.pid), not_answering(self._timeout)
        except (EOFError, OSError):
            failure = Failure(f"ended its process, with status {self.kill(_EXIT_SECONDS)}.")
        self.kill()
        with self._lock:
            self.has_ended = True
            self._sender.shutdown()
        self.connection.close()
        _settle(self.started, UserError(f"As it was imported, the environment or agent {failure}"))
        # Where no thread stands out, every call that was running is a suspect.
        running = [call for call in self._calls.values() if call.threads]
        suspects = [call for call in running if call.threads & busy] or running
        for call in self._calls.values():
            _settle(call.outcome, failure if any(call is each for each in suspects) else Interrupted())

    def _take(self, message: object) -> None:
        match message:
            case worker.Started(outcome):
                _settle(self.started, outcome)
            case worker.Secrets(values):
                remember(values)
            case worker.Entered(number, thread) if number in self._calls:
                self._calls[number].threads.add(thread)
            case worker.Returned(number, outcome):
                _settle(self._calls.pop(number).outcome, outcome)


def _settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # it is settled already, or was cancelled
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
