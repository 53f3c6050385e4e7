"""A training command on two hosts, which are network namespaces of this machine. It needs root and iproute2.

    python benchmarks/two_hosts.py launch/ppo.py CONFIG.yaml [key=value ...]

The hosts reach only each other, so the models must be folders, or in the hub's cache already.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from hosts import can_make_hosts, two_hosts

if __name__ == "__main__":
    if len(sys.argv) < 3 or not can_make_hosts():
        sys.exit(__doc__)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // 2, 1)))
    with two_hosts() as hosts:
        nodes = hosts.torchrun(*sys.argv[1:])
        for node in nodes:
            for line in node.stdout:
                print(line, end="", flush=True)
        sys.exit(max(abs(node.wait()) for node in nodes))
