"""The errors that end a run with one message."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlhf.utils.redact import redacted


class UserError(ValueError):
    """A mistake in the settings, data or reward. The message names the cause."""

    is_raised_on_all_ranks = False  # if not, the other ranks may be waiting in a collective

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(argument) if isinstance(argument, str) else argument for argument in args))


class BrokenWeights(UserError):
    """A checkpoint cannot be used. A sweep skips it, and goes on to the other checkpoints."""


class SyncError(RuntimeError):
    """The generation engine does not hold the trainer's weights."""


class LostRank(RuntimeError):
    """Another rank has died, or is out of reach. The argument says which, as in "rank 3"."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} was lost. It was killed, perhaps for lack of memory, or it crashed: see its log in the "
            "run's folder. The same command goes on from what was last saved."
        )


def nearest(name: str, valid: Iterable[str], least_likeness: float = 0.6) -> str:
    """A sentence that offers the valid name closest to `name`, or an empty string if none is close."""
    by_folded = {option.casefold(): option for option in valid}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=least_likeness)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def nearest_path(path: str | Path) -> str:
    """Offers the closest name, as `nearest` does, for the first part of `path` that does not exist."""
    missing = Path(path)
    while not missing.parent.exists():
        missing = missing.parent
    if not missing.parent.is_dir():
        return ""
    wants_file = missing.suffix[1:].isalpha()
    names = [entry.name for entry in missing.parent.iterdir() if entry.is_file() or not wants_file]
    close = difflib.get_close_matches(missing.name, names, n=1)
    return f" Did you mean '{missing.parent / close[0] / Path(path).relative_to(missing)}'?" if close else ""


def first_few(names: Sequence[str], most: int = 4) -> str:
    """The first few names, as in "a, b, c, d and 3 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def text_of(error: BaseException) -> str:
    """Returns the message of an error from the user's code, which may hold what cannot be written, such as 2**20000."""
    try:
        return str(error)
    except Exception:
        return "(its message cannot be written as text)"


def one_line(error: BaseException) -> str:
    """An error's message on one line and without secrets, for when its first line would not say enough."""
    return " ".join(redacted(str(error)).split())[:500] or type(error).__name__


def first_line(error: BaseException) -> str:
    """The first line of an error's message, without secrets. An error with no message gives its type."""
    lines = redacted(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__
