"""Where a reward function runs: in worker processes, which can be killed, or in the trainer's process."""

import asyncio
import contextvars
import copy
import queue
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rlhf.child_process import START_SECONDS, ChildProcess, pickled_for_a_worker
from rlhf.console import user_prints
from rlhf.errors import UserError
from rlhf.rewards.calls import Call, Function, FunctionInfo, Outcome, describe, resolve, run_calls, timed_out

_ASYNC_MARGIN_SECONDS = 2  # lets the worker cancel an async call itself, before it would be killed


class InProcess:
    """Calls the function in the trainer's process, where only an async function can be stopped at the timeout."""

    def __init__(self, function: str | Function, timeout: float) -> None:
        self._function = resolve(function)
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()
        weakref.finalize(self, self._loop.close)
        self.function_info = describe(self._function)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        with user_prints():
            # Copied, so that a function which edits its arguments cannot change what is trained on.
            return run_calls(self._function, copy.deepcopy(calls), self._timeout, self._loop)

    def close(self) -> None:
        pass


class Workers:
    """Up to `count` processes, started as they are needed. A process that overruns is killed and replaced."""

    def __init__(self, function: str | Function, timeout: float, count: int) -> None:
        self._pickled_function = pickled_for_a_worker(function, "The reward function", "reward")
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(count)  # each thread waits for one worker
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._all: weakref.WeakSet[_Worker] = weakref.WeakSet()
        self._times_closed = 0  # a call that was queued under an earlier count is cancelled
        worker = self._take_worker()
        self.function_info: FunctionInfo = worker.function_info
        self._idle.put(worker)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        times_closed = self._times_closed
        if self.function_info.is_async and len(calls) > 1:
            outcomes = self._run_in_a_worker(calls, times_closed)
            if len(outcomes) == len(calls):
                return outcomes
            # One call blocked or ended the worker. Run them separately, so that only that call is lost.
        futures = [self._submit(call, times_closed) for call in calls]
        return [future.result() for future in futures]

    def start(self, call: Call) -> Future[Outcome]:
        """Run `call` as soon as a process is free, without waiting for it."""
        return self._submit(call, self._times_closed)

    def _submit(self, call: Call, times_closed: int) -> Future[Outcome]:
        context = contextvars.copy_context()
        return self._threads.submit(context.run, lambda: self._run_in_a_worker([call], times_closed)[0])

    def _run_in_a_worker(self, calls: Sequence[Call], times_closed: int) -> list[Outcome]:
        """An outcome for each call, or a single failure if the worker as a whole did not answer."""
        if times_closed != self._times_closed:
            return [Outcome(failure="was cancelled.")]
        seconds = self._timeout
        if self.function_info.is_async:
            seconds += _ASYNC_MARGIN_SECONDS
        worker = self._take_worker()
        try:
            worker.connection.send((calls, self._timeout))
            outcomes = worker.receive(seconds)
        except TimeoutError:
            return [Outcome(failure=timed_out(self._timeout))]
        except (EOFError, OSError):
            return [Outcome(failure=f"ended its process, with status {worker.kill()}.")]
        self._idle.put(worker)
        return outcomes

    def _take_worker(self) -> "_Worker":
        with suppress(queue.Empty):
            return self._idle.get_nowait()
        worker = _Worker()
        self._all.add(worker)
        worker.load(self._pickled_function)
        return worker

    def close(self) -> None:
        """Kill the processes, which also cancels a `run` in another thread. A later `run` starts new processes."""
        self._times_closed += 1
        self._idle = queue.SimpleQueue()
        for worker in list(self._all):
            worker.kill()


class _Worker(ChildProcess):
    """One process that runs `calls.serve`."""

    function_info: FunctionInfo

    def __init__(self) -> None:
        super().__init__("rlhf.rewards.calls")

    def load(self, pickled_function: bytes) -> None:
        try:
            self.connection.send_bytes(pickled_function)
            reply = self.receive(START_SECONDS)
        except TimeoutError:
            raise UserError(
                f"The reward function did not load within {START_SECONDS} s, so its process was stopped. "
                "With reward.isolate=false it has no such limit."
            ) from None
        except (EOFError, OSError):
            raise UserError(f"The reward function's process ended as it loaded, with status {self.kill()}.") from None
        if isinstance(reply, UserError):
            raise reply
        self.function_info = reply

    def receive(self, seconds: float) -> Any:
        """The worker's next message. If none comes in time, the worker is killed and TimeoutError is raised."""
        if not self.connection.poll(seconds):
            self.kill()
            raise TimeoutError
        return self.connection.recv()
