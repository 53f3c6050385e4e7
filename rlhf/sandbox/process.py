"""A Python process that runs the user's code, and that can be killed with whatever it has started."""

import os
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from multiprocessing import Pipe

from rlhf.sandbox.own_gpu import variables_with_own_gpu_first
from rlhf.utils.console import terminal

_PROGRAM = (
    "import sys; from importlib import import_module; from multiprocessing.connection import Connection; "
    "import_module(sys.argv.pop(1)).serve(Connection(int(sys.argv.pop(1))))"
)


class ChildProcess:
    """Calls the function `serve` of `module` with the other end of `connection`."""

    def __init__(self, module: str) -> None:
        self.connection, childs_end = Pipe()
        stdout = None
        with suppress(OSError, AttributeError):  # a notebook's stream has no descriptor
            stdout = terminal().file.fileno()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, module, str(childs_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            pass_fds=[childs_end.fileno()],
            start_new_session=True,  # so that Ctrl-C spares the child, and a kill reaches whatever it started
            env=os.environ | variables_with_own_gpu_first() | {"PYTHONPATH": paths},
        )
        childs_end.close()
        self._kill_once = weakref.finalize(self, _kill, self._process)

    def kill(self, grace_seconds: float = 0) -> int:
        """The process first has `grace_seconds` to end by itself. Returns the exit status."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._kill_once()
        return self._process.wait()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
