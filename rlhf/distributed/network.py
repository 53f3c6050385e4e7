"""The network between the ranks: which interface they use, and noticing that a host has dropped off it."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_PROBES = 5  # keep-alive probes that must go unanswered in a row before a host counts as gone


def choose_interface(on_one_machine: bool) -> None:
    """Chooses loopback on one machine, and otherwise the interface that leads to rank 0. A user's setting is kept.

    Left alone, gloo takes the address of the host's name, which on many systems is a loopback one.
    """
    if sys.platform != "linux":
        return
    if on_one_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        return
    address = _own_address_towards(os.environ.get("MASTER_ADDR", "localhost"))
    if address is None or ipaddress.ip_address(address).is_loopback:
        return
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _own_address_towards(host: str) -> str | None:
    """Connecting a UDP socket only looks the route up. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return None


@contextmanager
def connections_kept_alive(seconds: float) -> Iterator[None]:
    """The TCP connections that the block opens will fail once their far end has been out of reach for `seconds`.

    The kernels send and answer the probes. A heartbeat from Python would stop during any long call that holds the
    interpreter, such as a write to a slow disk, and would then end a healthy job.
    """
    before = _connections()
    yield
    if sys.platform != "linux":
        return
    interval = max(round(seconds / (_PROBES + 1)), 1)
    for descriptor in _connections() - before:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:  # it may have closed since
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def _connections() -> set[int]:
    return {
        connection.fd
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_ESTABLISHED
    }
