"""How a command's process ends: one message on each machine, an exit status, and no rank left waiting."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TextIO

from rlhf.config.schema import ClusterConfig
from rlhf.errors import SyncError, UserError
from rlhf.redact import redacted


@contextmanager
def job_process() -> Iterator[None]:
    try:
        yield
    except (UserError, SyncError) as error:
        _fail(f"rlhf: error: {error}", 2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        _fail("rlhf: interrupted.", 130)
    except SystemExit:
        _leave_ranks()
        raise
    except Exception as error:
        if _ring() is None:
            raise
        cause = f"rlhf: error: rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
        if "Timed out waiting" in str(error):  # gloo's words
            cause += "It waited for another rank for longer than cluster.timeout allows."
        time.sleep(0.5)  # if this only follows from another rank's end, the ring has the better message
        _fail(cause, 1)
    else:
        _leave_ranks()


def print_traceback(*exception: Any) -> None:
    """Another library's error may quote a secret."""
    print(redacted("".join(traceback.format_exception(*exception))), end="", file=sys.stderr)


def leave_closed_pipe() -> NoReturn:
    """As in `rlhf --help | head`. Python would flush into the pipe again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(0)


def join_ranks(cluster: ClusterConfig) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from rlhf.dist import groups, peers

        world = groups.initialize(cluster)
        # A copy of the terminal, since a run sends the descriptor itself to its log.
        terminal = open(os.dup(2), "w", errors="replace")  # noqa: SIM115
        peers.Ring(world, partial(_report_once, stream=terminal), cluster.peer_timeout)


def _ring() -> Any:
    peers = sys.modules.get("rlhf.dist.peers")
    return peers and peers.Ring.current


def _leave_ranks() -> None:
    if ring := _ring():
        import torch.distributed

        ring.leave()
        torch.distributed.destroy_process_group()


def _fail(message: str, status: int) -> None:
    message = redacted(message)
    is_first = _report_once(message, sys.stderr)
    if ring := _ring():
        ring.tell(message)
        time.sleep(1)  # for the cause to go round before the broken connections do
        sys.stdout.flush()
        os._exit(status)  # a tidy exit would wait for the other ranks
    if not is_first:
        time.sleep(1)  # torchrun ends every rank as soon as one exits
    sys.exit(status)


def _report_once(message: str, stream: TextIO) -> Any:
    """Under torchrun several ranks meet the same mistake. The first on each machine reports it."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(error_file).parent.parent / "rlhf-reported").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass  # with nowhere to agree, twice is better than never
    print(f"\n{message}\n", file=stream, flush=True)
    return True
