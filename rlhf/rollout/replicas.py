"""The generating replicas, as the training ranks see them: giving them orders, and waiting for their replies."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from rlhf.distributed.channel import Channel
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import StopRequest, raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.rollout import messages

T = TypeVar("T")
_POLL_SECONDS = 0.05


class Replicas:
    def __init__(self, channel: Channel, ranks: Ranks, stop: StopRequest) -> None:
        """`ranks` are the training ranks."""
        self.channel, self.count = channel, len(channel.leaders)
        self._ranks, self._stop = ranks, stop
        self._unread: list[object] = []
        self._has_ended = False

    def order(self, replica: int, order: object) -> None:
        """Sends an order to a replica, from the first rank alone."""
        if self._ranks.rank == 0:
            self.channel.send(self.channel.leaders[replica], order)

    def order_all(self, order: object) -> None:
        for replica in range(self.count):
            self.order(replica, order)

    def read(self, kind: type[T]) -> list[T]:
        """Removes and returns the messages of this kind that have arrived."""
        found = [message for message in self._unread if isinstance(message, kind)]
        self._unread = [message for message in self._unread if not isinstance(message, kind)]
        return found

    def replies_across_ranks(
        self, kind: type[T], on_every_rank: bool = False, even_if_stopped: bool = False
    ) -> list[T]:
        """Waits for one from each replica. They come to the first rank alone, unless `on_every_rank` is set."""
        expected = self.count if on_every_rank or self._ranks.rank == 0 else 0
        self.wait_across_ranks(
            lambda: sum(isinstance(message, kind) for message in self._unread) >= expected, even_if_stopped
        )
        return self.read(kind)

    def wait_across_ranks(self, is_over: Callable[[], bool], even_if_stopped: bool = False) -> None:
        """Waits until `is_over` holds on every rank.

        A replica's failure, or a request to stop, is raised on all of them.
        """
        seconds, deadline = 0.0, time.monotonic() + self.channel.timeout_seconds
        while True:
            arrived = self.channel.receive(seconds)
            self._unread += arrived
            if arrived:
                deadline = time.monotonic() + self.channel.timeout_seconds
            if not even_if_stopped:
                self._stop.check_across_ranks(self._ranks)
                self._raise_failure_across_ranks()
            is_waiting = not is_over()
            if not self._ranks.all_reduce_any(is_waiting):
                return
            if is_waiting and time.monotonic() > deadline:
                raise UserError(
                    f"The generating ranks have sent nothing for {self.channel.timeout_seconds:g} s (cluster.timeout). "
                    "See their logs in the run's folder."
                )
            seconds = _POLL_SECONDS if is_waiting else 0.0

    def end(self, order: messages.End) -> None:
        if not self._has_ended:
            self._has_ended = True
            for replica in range(self.count):
                with suppress(RuntimeError):  # it has ended already, and its error is the one to show
                    self.order(replica, order)
            self.channel.close()

    def _raise_failure_across_ranks(self) -> None:
        failures = [message.error for message in self._unread if isinstance(message, messages.Failed)]
        if error := self._ranks.all_reduce_first(failures[0] if failures else None):
            with raise_on_all_ranks(self._ranks):  # which marks it, so that the run saves
                raise error
