"""Stopping a run at a whole step, on all ranks alike."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from rlhf.distributed import failure_monitor
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError

TIME_LIMIT = -1  # a reason to stop, beside the signals' numbers


class Stopped(BaseException):
    """A request to stop has been met. It is no `Exception`, so that a broad `except` in a reward cannot swallow it."""

    def __init__(self, reason: int) -> None:
        super().__init__(reason)
        self.reason = reason


class StopRequest:
    """A request to stop, from SIGTERM, Ctrl-C or the clock. Long phases look at it between their parts."""

    def __init__(self, minutes: float | None = None) -> None:
        self._deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
        self._listening = False
        self._is_interruptible = False
        self.reason = 0  # the number of the signal that was received, or 0 for none
        self.mid_update = False  # the weights are between two steps, so the step has to be finished

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    previous = signal.signal(number, self._on_signal)  # None if it was not set from Python
                    undo.callback(signal.signal, number, previous or signal.SIG_DFL)
            self._listening = True
            undo.callback(setattr, self, "_listening", False)
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work with no collectives and no effect on the weights, which a signal may cut anywhere."""
        self._is_interruptible = True
        try:
            if self.reason:
                raise Stopped(self.reason)
            yield
        finally:
            self._is_interruptible = False

    def check_across_ranks(self, ranks: Ranks) -> None:
        """Raises `Stopped` on all of the ranks if any of them was asked to stop."""
        if not self._listening or self.mid_update:
            return
        own_reason = self.reason
        if not own_reason and time.monotonic() > self._deadline:
            own_reason = TIME_LIMIT
        if reason := ranks.all_reduce_first(own_reason):
            raise Stopped(reason)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == self.reason == signal.SIGINT:  # the second Ctrl-C does not wait for the save
            raise KeyboardInterrupt
        self.reason = number
        if self._is_interruptible:
            self._is_interruptible = False
            raise Stopped(number)


@contextmanager
def raise_on_all_ranks(ranks: Ranks) -> Iterator[None]:
    """Raises on all ranks a user's mistake or a stop that ends the block on one, so that they can still save."""
    own: BaseException | None = None
    try:
        yield
    except (UserError, Stopped) as raised:
        own = raised
    with failure_monitor.waiting_with(own if isinstance(own, UserError) else None):
        first = ranks.all_reduce_first(own)
    if first:
        # This rank's copy of the same error is preferred, since it has a traceback.
        error = own if own is not None and own.args == first.args else first
        error.is_raised_on_all_ranks = True  # type: ignore[attr-defined]
        raise error
