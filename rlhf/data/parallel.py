"""Work on the batches of a large data set, shared among this machine's cores."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from rlhf.errors import UserError
from rlhf.utils.launcher import die_with_parent

T = TypeVar("T")
R = TypeVar("R")
BATCHES_BEFORE_FORKING = 64  # a small data set is done before starting processes would pay off
_MAX_PROCESSES = 8  # one reader cannot feed more
_BATCHES_AHEAD = 4  # submitted in advance, for each process

_work: Callable[[Any], Any]  # set in each worker, which inherits it by the fork, so that it need not be pickled


def with_results(work: Callable[[T], R], batches: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Each batch with `work(batch)`, in order. `work` may run in a fork, so it must not print or change any state."""
    stream = iter(batches)
    processes = _usable_cores()
    serial_batches = itertools.islice(stream, BATCHES_BEFORE_FORKING) if processes > 1 else stream
    for batch in serial_batches:
        yield batch, work(batch)

    # A fork has the tokenizer already, where a new process would spend many seconds on imports.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    pending: deque[tuple[T, Future[R]]] = deque()
    try:
        while True:
            for batch in itertools.islice(stream, _BATCHES_AHEAD * processes - len(pending)):
                pending.append((batch, pool.submit(_run, batch)))
            if not pending:
                return
            batch, future = pending.popleft()
            yield batch, future.result()
    except BrokenProcessPool:
        raise UserError("A process that tokenizes the data was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if can_fork else 1


def _start_worker(work: Callable[[T], R], parent: int) -> None:
    global _work
    _work = work
    die_with_parent(parent)
    gc.freeze()  # a garbage collection would copy every page of the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork


def _run(batch: object) -> Any:
    return _work(batch)
