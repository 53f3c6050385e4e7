"""Ending every rank when one fails, also on other machines, where a collective would wait for many minutes.

The ranks form a ring of their own. Each has a thread that waits on the rank before it, which either sends a cause,
says goodbye, dies and so closes the connection, or drops off the network, which the kernel's probes find out.
"""

import atexit
import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as td

from rlhf.config.schema import ClusterConfig
from rlhf.distributed import groups
from rlhf.distributed.network import connections_kept_alive
from rlhf.distributed.ranks import Ranks
from rlhf.utils.launcher import kill_launcher_if_stuck
from rlhf.utils.redact import redacted
from rlhf.utils.torch_compat import default_store, standalone_group

_MESSAGE_BYTES = 8192
_OUT_OF_REACH = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
_MAIN_THREAD_SECONDS = 5  # for the main thread to end by itself, as it does when all ranks meet the same mistake
_OTHER_RANKS_SECONDS = 15  # for the other ranks to reach the point at which one has failed
_LAUNCHER_SECONDS = 20  # for torchrun to end by itself
_NETWORK_IS_DOWN = "The network between the hosts is down, or that host is."
_SEND_TIMEOUT, _FOR_EVER = timedelta(seconds=10), timedelta(days=365)


class FailureMonitor:
    """Watches the rank before this one in a ring, and tells the rank after it of a failure.

    Each link carries one message.
    """

    current: "FailureMonitor | None" = None  # the one that a command has started

    def __init__(self, world: Ranks, report: Callable[[str], None], peer_timeout: float) -> None:
        self._report, self._peer_timeout = report, peer_timeout
        with connections_kept_alive(peer_timeout):
            # Not one of torch's own groups, which end when a job is split into a training and a generating side.
            self._group = standalone_group(td.PrefixStore("ring", default_store()), world.rank, world.size, _FOR_EVER)
            self._group.barrier().wait()  # gloo can be told to connect only on first use
        self._hosts = world.all_gather(socket.gethostname())
        self._before, self._after = ((world.rank + shift) % world.size for shift in (-1, 1))
        self._sent = threading.Lock()  # never released, so that only the first message is sent
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def leave(self) -> None:
        """Say goodbye to the next rank, and wait for the goodbye of the rank before."""
        self.tell("")
        self._listener.join()

    def tell(self, cause: str) -> None:
        """Send the cause of a failure to the next rank. An empty cause is a goodbye."""
        if self._sent.acquire(blocking=False):
            message = bytearray(cause.encode(errors="replace")[-_MESSAGE_BYTES:].ljust(_MESSAGE_BYTES, b"\0"))
            with suppress(RuntimeError):  # that rank is gone already
                self._group.send([torch.frombuffer(message, dtype=torch.uint8)], self._after, 0).wait(_SEND_TIMEOUT)

    def abort(self, cause: str, after_seconds: float = 1) -> None:
        """Report the cause, pass it on around the ring, and end this process."""
        self._report(cause)
        if _NETWORK_IS_DOWN in cause:
            kill_launcher_if_stuck(after_seconds + _LAUNCHER_SECONDS)
        self.tell(cause)
        time.sleep(after_seconds)
        os._exit(1)

    def _listen(self) -> None:
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            self._group.recv([message], self._before, 0).wait(_FOR_EVER)
            cause = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError as error:
            cause = self._explain(error)
        if cause:
            self._on_failure(cause)

    def _on_failure(self, cause: str) -> None:
        self.abort(cause, _MAIN_THREAD_SECONDS)

    def _explain(self, error: RuntimeError) -> str:
        rank = self._before
        if any(os.strerror(code) in str(error) for code in _OUT_OF_REACH):
            return (
                f"rlhf: error: rank {rank}, on {self._hosts[rank]}, has been out of reach for {self._peer_timeout:g} s "
                f"(cluster.peer_timeout). {_NETWORK_IS_DOWN} "
                "Once the host can be reached, run the same command to go on from what was last saved."
            )
        return (
            f"rlhf: error: rank {rank} ended without a word. It was killed, perhaps for lack of memory, "
            f"or it crashed: see logs/rank-{rank}.log in the run's folder."
        )


class ScriptFailureMonitor(FailureMonitor):
    """The monitor of a user's own script. It ends the process only while a `Trainer` is at work, and needs its peers.

    At other times the script may go on alone, for instance to upload its model after the other ranks have exited.
    """

    _started: "ScriptFailureMonitor | None" = None
    _needs_peers = threading.Event()

    def __init__(self, world: Ranks, peer_timeout: float) -> None:
        self._has_hung_up = False
        terminal = open(os.dup(2), "w", errors="replace")  # noqa: SIM115  (a run sends descriptor 2 to its log)
        super().__init__(world, partial(print, file=terminal, flush=True), peer_timeout)
        atexit.register(self._hang_up)

    @classmethod
    def start_on_all_ranks(cls, cluster: ClusterConfig) -> None:
        """Starts this process's monitor, unless it has one or is the only rank."""
        if cls._started is None and FailureMonitor.current is None and groups.world_size() > 1:
            cls._started = cls(groups.initialize(cluster), cluster.peer_timeout)

    @classmethod
    @contextmanager
    def watching(cls) -> Iterator[None]:
        """Marks a block, or a function that it decorates, in which the loss of another rank ends this process."""
        is_nested = cls._needs_peers.is_set()
        cls._needs_peers.set()
        try:
            yield
        finally:
            if not is_nested:
                cls._needs_peers.clear()

    def _on_failure(self, cause: str) -> None:
        while not self._has_hung_up:
            self._needs_peers.wait()
            time.sleep(_MAIN_THREAD_SECONDS)  # an exception, which the script can catch, is better if one comes
            if self._needs_peers.is_set():
                self.abort(cause)

    def _hang_up(self) -> None:
        """Tells the next rank at exit how this one ended, and gets the listener out of gloo, where it would crash."""
        self._has_hung_up, error = True, getattr(sys, "last_value", None)
        self.tell(redacted(f"rlhf: error: rank {groups.job_rank()} failed: {error!r}") if error else "")
        with suppress(RuntimeError):  # a wait that times out closes the group's connections
            self._group.recv([torch.zeros(1)], self._before, 1).wait(timedelta(milliseconds=1))
        self._listener.join(1)


@contextmanager
def waiting_with(error: BaseException | str | None, seconds: float = _OTHER_RANKS_SECONDS) -> Iterator[None]:
    """Marks a block that waits for the other ranks.

    If this rank has an `error`, the job ends with it after `seconds`.
    """
    if error is None or FailureMonitor.current is None:
        yield
        return
    timer = threading.Timer(seconds, FailureMonitor.current.abort, [f"rlhf: error: {error}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
