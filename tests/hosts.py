"""Two hosts on this machine: network namespaces, with one link between them that can be cut."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

from processes import start

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# The tests' own process is a job on one machine, and so has set these to loopback.
UNSET = ("--unset=GLOO_SOCKET_IFNAME", "--unset=NCCL_SOCKET_IFNAME", "--unset=VLLM_HOST_IP")


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("ip") and subprocess.run(["unshare", "--net", "true"]).returncode == 0


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Hosts:
    def __init__(self):
        self.names = [f"rlhf-{secrets.token_hex(3)}-{number}" for number in range(2)]
        self.started = []

    def torchrun(self, *command, rendezvous="static"):
        """One rank on each host. Nothing tells gloo which interface to use."""
        nodes = []
        for number, name in enumerate(self.names):
            options = [f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"]
            if rendezvous == "c10d":  # the hosts have one name, so each is told its address and its role
                options = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29500", "--rdzv-id=job"]
                options += [f"--local-addr={ADDRESSES[number]}", f"--rdzv-conf=is_host={int(number == 0)}"]
            launcher = ("-m", "torch.distributed.run", "--nnodes=2", *options)
            nodes.append(start(*launcher, *command, inside=("ip", "netns", "exec", name, "env", *UNSET)))
        self.started += nodes
        return nodes

    def set_link(self, state):
        ip(f"-n {self.names[1]} link set wire {state}")


@contextmanager
def two_hosts():
    hosts = Hosts()
    try:
        for name in hosts.names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {hosts.names[0]} type veth peer name wire netns {hosts.names[1]}")
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield hosts
    finally:
        for process in hosts.started:
            process.kill()
        for name in hosts.names:
            subprocess.run(["ip", "netns", "delete", name])
