"""Supervisor: runs users' reward functions, environments, tools and agents in processes that can simply be killed.

A worker that freezes or dies is killed, and another takes its place. If it was running one call, that call has failed.
If it was running several, each is made again in a worker of its own, so that only the one at fault fails.
"""

import asyncio
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import cloudpickle

from rlhf.errors import UserError, first_line
from rlhf.sandbox import worker
from rlhf.sandbox.calls import Failure, Interrupted, not_answering
from rlhf.sandbox.process import ChildProcess
from rlhf.sandbox.watchdog import Watchdog
from rlhf.utils.redact import known_secrets, remember

T = TypeVar("T")
_MAX_INTERRUPTIONS = 20  # through other calls' faults, before a call counts as failed itself
_START_SECONDS = 600  # long, since importing the user's code may load a model
_EXIT_SECONDS = 5
_MIN_FROZEN_SECONDS = 3  # loading a large library holds Python's lock for a second or two


@dataclass(frozen=True)
class SupervisorSettings:
    noun: str  # for messages, as in "reward function"
    section: str  # of the config, which has the keys `timeout` and `isolate`
    timeout: float
    isolate: bool  # with False, the code runs in this process
    max_workers: float = math.inf
    # With a worker for each core, another starts only if none comes free in this time, as when the calls only wait.
    patience_seconds: float = 5.0


class Host(Protocol):
    """The process that holds a service."""

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the service. Raises `Failure`, `Interrupted`, or for a mistake in the run, `UserError`."""


class Supervisor:
    """Keeps the processes that hold a `worker.Service`. Its `async` methods must all run on one event loop."""

    def __init__(
        self, make_service: Callable[[], worker.Service], settings: SupervisorSettings, code_hash: Callable[[], object]
    ) -> None:
        """Loads the code at once, so that a mistake shows early. `code_hash` changes if the code's files are edited."""
        self._settings, self._code_hash, self._first_hash = settings, code_hash, code_hash()
        self._workers: list[_Worker] = []
        self._max_workers = settings.max_workers
        self._shared: _Worker | None = None
        self._leased: set[_Worker] = set()  # each to one caller
        self._line, self._one_is_free = asyncio.Lock(), asyncio.Event()
        self.in_process: _InProcess | None = None
        if not settings.isolate:
            self.in_process = _InProcess(make_service(), settings)
            self.description = self.in_process.service.description
            return
        try:
            self._pickled_factory = cloudpickle.dumps(make_service)
        except Exception as error:
            raise UserError(
                f"The {settings.noun} cannot be copied to a worker ({first_line(error)}). "
                f"Set {settings.section}.isolate=false."
            ) from None
        weakref.finalize(self, _end_all, self._workers)
        self.description = self._start_worker().started.result()

    @property
    def seems_frozen(self) -> bool:
        return any(process.seems_frozen for process in self._workers)

    async def run(self, use: Callable[[Host], Awaitable[T]], alone: bool = False) -> T:
        """Awaits `use(host)`, and starts it again if it is interrupted. With `alone`, no other call shares the host."""
        for _ in range(_MAX_INTERRUPTIONS):
            try:
                async with self._host(alone) as host:
                    return await use(host)
            except Interrupted as interruption:
                alone = alone or interruption.is_suspect
        raise Failure(f"lost its process or its event loop {_MAX_INTERRUPTIONS} times.")

    async def call(self, method: str, *arguments: object, alone: bool = False) -> Any:
        """Calls a method that keeps no state, and so can be called again in another process."""
        return await self.run(lambda host: host.call(method, *arguments), alone)

    def close(self) -> None:
        """Ends the processes. A later call starts them again, and may be on another event loop."""
        if self.in_process:
            self.in_process.close()
        _end_all(self._workers)
        self._line, self._one_is_free = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def _host(self, alone: bool) -> AsyncIterator[Host]:
        if self.in_process:
            yield self.in_process
        elif alone:
            process = await self._lease_worker()
            try:
                yield process
            finally:
                self._leased.discard(process)
                self._one_is_free.set()
        else:  # one process serves all such calls, so that they can share state
            if self._shared is None or self._shared.has_ended:
                self._shared = self._idle_worker() or self._start_worker()
            yield self._shared

    async def _lease_worker(self) -> "_Worker":
        async with self._line:  # callers take their turns in the order in which they came
            while (process := self._idle_worker()) is None:
                patience: float | None = None
                if len(self._leased) < self._max_workers:
                    patience = 0 if len(self._leased) < cores_per_rank() else self._settings.patience_seconds
                self._one_is_free.clear()
                try:
                    await asyncio.wait_for(self._one_is_free.wait(), patience)
                except TimeoutError:
                    if self._leased and self._code_hash() != self._first_hash:
                        self._max_workers = len(self._leased)  # only these have the code that the run began with
                    else:
                        self._start_worker()
            self._leased.add(process)
            return process

    def _idle_worker(self) -> "_Worker | None":
        self._workers[:] = [process for process in self._workers if not process.has_ended]
        idle = (process for process in self._workers if process is not self._shared and process not in self._leased)
        return next(idle, None)

    def _start_worker(self) -> "_Worker":
        if self._code_hash() != self._first_hash:
            raise UserError(
                f"The code of the {self._settings.noun} was edited during the run, and a worker has to load it again. "
                "Restore the code to go on."
            )
        self._workers.append(_Worker(self._pickled_factory, self._settings))
        return self._workers[-1]


def cores_per_rank() -> int:
    return max((os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


class _InProcess:
    """The trainer's own process as the host, for code that shares state with the user's program."""

    def __init__(self, service: worker.Service, settings: SupervisorSettings) -> None:
        self.service: Any = service
        self._settings = settings
        self._watchdog: Watchdog | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        noun, section, timeout = self._settings.noun, self._settings.section, self._settings.timeout
        self._watchdog = self._watchdog or Watchdog(
            timeout,
            f"The {noun} has frozen the trainer's process for over {timeout:g} s ({section}.timeout), so the process "
            f"is killed. The same command goes on from the last checkpoint. With {section}.isolate=true, such a call "
            "is stopped and the process lives.",
        )
        with self._watchdog.watching():
            return await getattr(self.service, method)(*arguments)

    def close(self) -> None:
        self.service.close()
        if self._watchdog:
            self._watchdog.close()
        self._watchdog = None


class _Worker(ChildProcess):
    """A worker process as the host, with a thread that listens to it."""

    def __init__(self, pickled_factory: bytes, settings: SupervisorSettings) -> None:
        super().__init__(worker.__name__)
        self.started: Future[Any] = Future()  # with the service's description
        self.has_ended = False
        self._settings, self._last_heard = settings, math.inf
        self._calls: dict[int, Future[object]] = {}
        self._running: set[int] = set()  # the calls that have entered the user's code
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._sender = ThreadPoolExecutor(1)  # a frozen worker reads nothing, so a send may block
        self._sender.submit(self.connection.send, (known_secrets(), settings.timeout, pickled_factory))
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def seems_frozen(self) -> bool:
        return not self.has_ended and time.monotonic() - self._last_heard > _MIN_FROZEN_SECONDS

    async def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            if self.has_ended:
                raise Interrupted
            number = next(self._numbers)
            self._sender.submit(self.connection.send, (number, method, cloudpickle.dumps(arguments)))
            self._calls[number] = outcome = Future[object]()
        return await asyncio.wrap_future(outcome)

    def ask_to_end(self) -> bool:
        """Asks an idle worker to exit as a program does, which flushes the user's files. Returns whether it did ask."""
        with self._lock:
            is_idle = self.started.done() and not (self.has_ended or self._calls or self.seems_frozen)
            self.has_ended = True
            with suppress(OSError):
                if is_idle:
                    self.connection.send(None)
        return is_idle

    def _listen(self) -> None:
        settings = self._settings
        seconds: float = _START_SECONDS
        try:
            while self.connection.poll(seconds) and self._take(self.connection.recv()):
                self._last_heard, seconds = time.monotonic(), max(settings.timeout, _MIN_FROZEN_SECONDS)
            failure = not_answering(settings.timeout, f"{settings.section}.timeout")
        except (EOFError, OSError):
            failure = Failure(f"ended its process, with status {self.kill(_EXIT_SECONDS)}.")
        self.kill()
        with self._lock:
            was_asked_to_end, self.has_ended = self.has_ended, True
            self._sender.shutdown()
        self.connection.close()
        self._fail_to_start(Failure(f"did not load within {_START_SECONDS} s.") if failure.is_timeout else failure)
        for number, outcome in self._calls.items():
            is_suspect = number in self._running and not was_asked_to_end
            is_at_fault = is_suspect and len(self._running) == 1
            _settle(outcome, self.started.exception() or (failure if is_at_fault else Interrupted(is_suspect)))

    def _take(self, message: object) -> bool:
        """Acts on a message of the worker's. Returns False if the worker must be killed."""
        match message:
            case worker.Started(Failure() as failure):
                self._fail_to_start(failure)
            case worker.Started(outcome):
                _settle(self.started, outcome)
            case worker.Secrets(values):
                remember(values)
            case worker.Entered(number) if number in self._calls:
                self._running.add(number)
            case worker.Returned(number, outcome):
                with self._lock:
                    self._running.discard(number)
                    _settle(self._calls.pop(number), outcome)
        return not isinstance(message, worker.Overdue)

    def _fail_to_start(self, failure: Failure) -> None:
        noun, section = self._settings.noun, self._settings.section
        _settle(self.started, UserError(f"As a worker loaded it, the {noun} {failure} Try {section}.isolate=false."))


def _end_all(workers: list[_Worker]) -> None:
    were_asked = [(process, process.ask_to_end()) for process in workers]
    workers.clear()
    for process, was_asked in were_asked:
        process.kill(_EXIT_SECONDS if was_asked else 0)


def _settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # it is settled already, or was cancelled
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
