"""Where a reward function runs: in processes that can be killed, or in this one."""

import asyncio
import contextvars
import copy
import os
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import cloudpickle

from rlhf.console import terminal, user_prints
from rlhf.errors import UserError, first_line
from rlhf.rewards.calls import Call, Description, Function, Outcome, describe, resolve, run_calls, timed_out

_START_SECONDS = 600  # its imports may load a model
_ASYNC_MARGIN_SECONDS = 2  # for the worker's own, gentler timeout to come first
_PROGRAM = "import sys; from rlhf.rewards.calls import Connection, serve; serve(Connection(int(sys.argv[1])))"


class InProcess:
    def __init__(self, given: str | Function, timeout: float) -> None:
        self._function, self._timeout, self._loop = resolve(given), timeout, asyncio.new_event_loop()
        weakref.finalize(self, self._loop.close)
        self.description = describe(self._function)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        with user_prints():  # on copies, so that a function which edits its arguments cannot change what is trained
            return run_calls(self._function, copy.deepcopy(calls), self._timeout, self._loop)

    def close(self) -> None:
        pass


class Workers:
    """Up to `count` processes, started as they are needed. One that overruns is killed, and replaced."""

    def __init__(self, given: str | Function, timeout: float, count: int) -> None:
        try:
            self._function = cloudpickle.dumps(given)
        except Exception as error:
            raise UserError(
                f"The reward function cannot be copied to a worker ({first_line(error)}). Set reward.isolate=false."
            ) from None
        self._timeout, self._threads = timeout, ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._all: weakref.WeakSet[_Worker] = weakref.WeakSet()
        self._epoch = 0
        worker = self._take()
        self.description: Description = worker.description
        self._idle.put(worker)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        epoch = self._epoch
        if self.description.is_async and len(calls) > 1:
            outcomes = self._ask(calls, epoch)
            if len(outcomes) == len(calls):
                return outcomes
        # Also after one of an async function's calls blocked the others: that one alone must be lost.
        return [future.result() for future in [self._submit(call, epoch) for call in calls]]

    def start(self, call: Call) -> Future[Outcome]:
        """Run `call` as soon as a process is free, without waiting for it."""
        return self._submit(call, self._epoch)

    def _submit(self, call: Call, epoch: int) -> Future[Outcome]:
        return self._threads.submit(contextvars.copy_context().run, lambda: self._ask([call], epoch)[0])

    def _ask(self, calls: Sequence[Call], epoch: int) -> list[Outcome]:
        if epoch != self._epoch:
            return [Outcome(failure="was cancelled.")]
        worker = self._take()
        try:
            worker.connection.send((calls, self._timeout))
            outcomes = worker.answer(self._timeout + _ASYNC_MARGIN_SECONDS * self.description.is_async)
        except TimeoutError:
            return [Outcome(failure=timed_out(self._timeout))]
        except (EOFError, OSError):
            return [Outcome(failure=f"ended its process, with status {worker.kill()}.")]
        self._idle.put(worker)
        return outcomes

    def _take(self) -> "_Worker":
        with suppress(queue.Empty):
            return self._idle.get_nowait()
        worker = _Worker()
        self._all.add(worker)
        worker.load(self._function)
        return worker

    def close(self) -> None:
        """Also cancels a `run` in another thread. A later one starts new processes."""
        self._epoch, self._idle = self._epoch + 1, queue.SimpleQueue()
        for worker in list(self._all):
            worker.kill()


class _Worker:
    description: Description

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        output = None
        with suppress(OSError, AttributeError):  # a notebook's stream has no descriptor
            output = terminal().file.fileno()
        # In a session of its own, so that Ctrl-C spares it, and a kill reaches whatever it started.
        command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=environment,
        )
        theirs.close()
        self._end = weakref.finalize(self, _kill, self._process)

    def load(self, function: bytes) -> None:
        try:
            self.connection.send_bytes(function)
            self.description = self.answer(_START_SECONDS)
        except (EOFError, OSError):
            raise UserError(f"The reward function's process ended as it loaded, with status {self.kill()}.") from None
        if isinstance(self.description, UserError):
            raise self.description

    def answer(self, seconds: float) -> Any:
        if not self.connection.poll(seconds):
            self.kill()
            raise TimeoutError
        return self.connection.recv()

    def kill(self) -> int:
        self._end()
        return self._process.wait()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
