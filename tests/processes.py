"""Starting the product as users do."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
TORCHRUN = ("-m", "torch.distributed.run", "--local-addr=127.0.0.1")


def start(*command, cwd=ROOT, inside=(), variables=()):
    return subprocess.Popen(
        [*inside, sys.executable, *map(str, command)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | dict(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0, timeout=500):
    """Returns what it printed. A `status` of None is any failure."""
    try:
        printed = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, printed
    return printed


def run(*command, status=0, cwd=ROOT):
    return finish(start(*command, cwd=cwd), status)


def ranks(count):
    return *TORCHRUN, "--standalone", f"--nproc-per-node={count}"


def two_nodes(*command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    return [start(*TORCHRUN, "--nnodes=2", f"--node-rank={node}", *address, *command) for node in range(2)]


def wait_for(condition, process, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(process.communicate()[0])
        time.sleep(0.05)
