"""How a command's process ends: one message on each machine, an exit status, and no rank left waiting."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, TextIO

from rlhf.config.schema import ClusterConfig
from rlhf.errors import LostRank, SyncError, UserError
from rlhf.utils.redact import redacted

if TYPE_CHECKING:
    from rlhf.distributed.failure_monitor import FailureMonitor

if TYPE_CHECKING:
    pass


@contextmanager
def job_process() -> Iterator[None]:
    """Turns the way in which a command ends into a message and an exit status, and tells the other ranks."""
    try:
        yield
    except UserError as error:
        _fail(f"rlhf: error: {error}", 2)
    except SyncError as error:
        _fail(f"rlhf: error: {error}", 1)
    except LostRank as error:
        time.sleep(0.5)  # that rank may have sent its own cause, which is then shown instead
        _fail(f"rlhf: error: {error}", 1)
    except KeyboardInterrupt:
        _fail("rlhf: interrupted.", 130)
    except SystemExit:
        _leave_ranks()
        raise
    except Exception as error:
        if _failure_monitor() is None:
            raise
        cause = f"rlhf: error: rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
        if "Timed out waiting" in str(error):  # gloo's words
            cause += "This rank waited for another for longer than cluster.timeout allows."
        time.sleep(0.5)  # if another rank failed first, this lets its message arrive and be shown instead
        _fail(cause, 1)
    else:
        _leave_ranks()


def print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """A `sys.excepthook` that hides secrets, which another library's error may quote."""
    print(redacted("".join(traceback.format_exception(kind, error, frames))), end="", file=sys.stderr)


def leave_closed_pipe() -> NoReturn:
    """Exits quietly, as after `rlhf --help | head`. Python would otherwise flush into the pipe again, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(0)


def join_ranks(cluster: ClusterConfig) -> None:
    """Forms the process group, and the monitor through which ranks learn of each other's failures."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from rlhf.distributed import failure_monitor, groups

        world = groups.initialize(cluster)
        # A copy of the terminal, since a run sends the descriptor itself to its log.
        terminal = open(os.dup(2), "w", errors="replace")  # noqa: SIM115

        def report(message: str) -> None:
            _report_once(message, terminal)

        failure_monitor.FailureMonitor.current = failure_monitor.FailureMonitor(world, report, cluster.peer_timeout)


def _failure_monitor() -> "FailureMonitor | None":
    """The monitor that `join_ranks` formed, if any. Its module is not imported here, since that would import torch."""
    failure_monitor = sys.modules.get("rlhf.distributed.failure_monitor")
    return failure_monitor.FailureMonitor.current if failure_monitor else None


def _leave_ranks() -> None:
    if monitor := _failure_monitor():
        import torch.distributed

        monitor.leave()
        torch.distributed.destroy_process_group()


def _fail(message: str, status: int) -> NoReturn:
    message = redacted(message)
    is_first = _report_once(message, sys.stderr)
    if monitor := _failure_monitor():
        monitor.tell(message)
        time.sleep(1)  # so that the other ranks learn the cause before they see a broken connection
        sys.stdout.flush()
        os._exit(status)  # a tidy exit would wait for the other ranks
    if not is_first:
        time.sleep(1)  # so that the first rank can print, since torchrun ends every rank as soon as one exits
    sys.exit(status)


def _report_once(message: str, stream: TextIO) -> bool:
    """Prints the message unless another rank on this machine has reported already, and returns whether it did.

    Under torchrun, several ranks often meet the same mistake.
    """
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(error_file).parent.parent / "rlhf-reported").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass  # without the marker file, a repeated message is better than none
    print(f"\n{message}\n", file=stream, flush=True)
    return True
