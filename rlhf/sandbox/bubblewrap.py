"""The sandbox for code that the policy writes: a Python process under bubblewrap, with limits.

The process has no network and no environment variables of ours. It sees the system's libraries and this Python's
packages, read-only, and a small /tmp of its own. Everything that it starts ends with it.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from rlhf.errors import UserError

MAX_MEMORY_BYTES = 1 << 30  # of each process
MAX_PROCESSES = 16  # threads count too
MAX_OUTPUT_BYTES = 16 << 20  # of each file, and of what it prints
MAX_TMP_BYTES = 64 << 20
_TRIAL_SECONDS = 60
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",  # so that a program's score repeats
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve memory against the limit
}


class Finished(NamedTuple):
    """How a script ended, and what it printed."""

    status: int | None  # None if it ran out of time
    output: str
    errors: str


class Sandboxed:
    """A running process. `start` makes one."""

    def __init__(self, process: "subprocess.Popen[bytes]", output: IO[bytes], errors: IO[bytes]) -> None:
        self._process, self._output, self._errors = process, output, errors

    def wait(self, seconds: float) -> Finished:
        try:
            status: int | None = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        self.kill()
        return Finished(status, _text_of(self._output), _text_of(self._errors))

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@contextmanager
def start(role: str, given: str, stdin: str = "", descriptors: Sequence[int] = ()) -> Iterator[Sandboxed]:
    """Runs a role of `inside/main.py`, which is handed the text `given` and the open `descriptors`."""
    with ExitStack() as stack:
        given_file, input_file, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        for file, text in ((given_file, given), (input_file, stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        descriptors = [given_file.fileno(), *descriptors]
        # The kernel does not limit root's processes, so under root each sandbox becomes a user of its own.
        user = (1 << 30) + secrets.randbelow(1 << 29) if os.geteuid() == 0 else 0
        numbers = [user, MAX_MEMORY_BYTES, MAX_PROCESSES, MAX_OUTPUT_BYTES, *descriptors]
        process = subprocess.Popen(
            [*_command(), role, *map(str, numbers)],
            stdin=input_file,
            stdout=output,
            stderr=errors,
            pass_fds=descriptors,
            env=_VARIABLES | {"PYTHONPATH": os.pathsep.join(_package_folders())},
            start_new_session=True,  # so that it has no terminal, and one signal ends it all
        )
        sandboxed = Sandboxed(process, output, errors)
        stack.callback(sandboxed.kill)
        yield sandboxed


def run_script(code: str, seconds: float, stdin: str = "") -> Finished:
    with start("script", code, stdin) as script:
        return script.wait(seconds)


@cache
def require_sandbox(needed_by: str) -> None:
    """Refuses to go on unless a program really runs in the sandbox."""
    refusal = f"{needed_by} runs the policy's code only in a sandbox, and there is none"
    if not _executable():
        raise UserError(f"{refusal}. It needs Linux and bubblewrap, which `make setup`, apt and conda-forge install.")
    trial = run_script("print(6 * 7)", _TRIAL_SECONDS)
    if trial.output != "42\n":
        raise UserError(
            f"{refusal}: bubblewrap could not run Python ({trial.errors.strip()[-300:]}). It needs user namespaces, "
            "which a container or the system may forbid. docs/troubleshooting.md says how to allow them."
        )


def _executable() -> str | None:
    """The system's comes first, since on Ubuntu only that one is allowed to make namespaces."""
    return shutil.which("bwrap") or shutil.which("bwrap", path=sysconfig.get_path("scripts"))


def _package_folders() -> list[str]:
    return sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})


@cache
def _command() -> list[str]:
    bwrap, python = str(_executable()), os.path.realpath(sys.executable)
    options = subprocess.run([bwrap, "--help"], capture_output=True, text=True, check=False).stdout
    command = [bwrap, "--die-with-parent", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    if os.geteuid() == 0:
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", *(["--disable-userns"] if "--disable-userns" in options else [])]
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--dir", "/tmp"]
    if "--size" in options:  # before version 0.7, /tmp cannot be bounded, and so stays read-only
        command += ["--perms", "1777", "--size", str(MAX_TMP_BYTES), "--tmpfs", "/tmp"]
    for path in (*_SYSTEM, os.path.realpath(Path(sys.base_prefix, "lib")), python, *_package_folders()):
        command += ["--dir", os.path.dirname(path), "--ro-bind-try", path, path]
    command += ["--ro-bind", str(Path(__file__).with_name("inside")), "/inside", "--remount-ro", "/", "--chdir", "/tmp"]
    return [*command, python, "-S", "-X", "utf8", "/inside/main.py"]


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
