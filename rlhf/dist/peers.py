"""Ending every rank when one fails, also on other machines, where a collective would wait for many minutes.

The ranks form a ring of their own. Each has a thread that waits on the rank before it, which either sends a cause,
says goodbye, dies and so closes the connection, or drops off the network, which the kernel's probes find out.
"""

import errno
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as td

from rlhf.dist.network import connections_kept_alive
from rlhf.dist.ranks import Ranks
from rlhf.launcher import kill_launcher_if_stuck
from rlhf.torch_compat import default_store, standalone_group

_MESSAGE_BYTES = 8192
_OUT_OF_REACH = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
_MAIN_THREAD_SECONDS = 5  # for the main thread to end by itself, as it does when all ranks meet the same mistake
_OTHER_RANKS_SECONDS = 15  # for the other ranks to reach the point at which one has failed
_LAUNCHER_SECONDS = 20  # for torchrun to end by itself
_NETWORK_IS_DOWN = "The network between the hosts is down, or that host is."
_SEND_TIMEOUT, _FOR_EVER = timedelta(seconds=10), timedelta(days=365)


class Ring:
    """This rank's links to the rank before it and the rank after it. Each link carries one message."""

    current: "Ring | None" = None  # only the commands start one: a library must not end its caller's process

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
        Ring.current = self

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


@contextmanager
def waiting_with(error: BaseException | str | None, seconds: float = _OTHER_RANKS_SECONDS) -> Iterator[None]:
    """For a block that waits for the other ranks. If this rank has an `error`, the job ends with it after `seconds`."""
    if error is None or Ring.current is None:
        yield
        return
    timer = threading.Timer(seconds, Ring.current.abort, [f"rlhf: error: {error}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
