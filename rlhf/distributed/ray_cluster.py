"""Joining a Ray cluster, or starting a local one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rlhf.config.schema import RayConfig
from rlhf.distributed.ray_compat import rule_out_clusters
from rlhf.errors import UserError, first_line
from rlhf.utils.launcher import usable_cores

# A cluster's workers do not inherit the command's environment. These must be there before Ray forms the group.
_NETWORK_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_")
_ACCOUNT_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


class Accounts:
    """The command's variables for the hub and wandb, on their way to a worker.

    They travel as an argument that shows nothing when printed, since Ray would write a `runtime_env` to its logs.
    """

    __slots__ = ("_variables",)

    def __init__(self) -> None:
        self._variables = {name: os.environ[name] for name in _ACCOUNT_VARIABLES if name in os.environ}

    def apply(self) -> None:
        os.environ.update(self._variables)


@contextmanager
def ray_session(config: RayConfig, devices: int) -> Iterator[dict[str, float]]:
    """Yields the resources to ask for each of `devices` processes."""
    if not find_spec("ray"):
        raise UserError("ray.workers needs Ray, which is not installed. Install this package with its ray extra.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("ray.workers starts its own processes. Run it with python or rlhf, not torchrun.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if config.address is None:
        rule_out_clusters()
    variables = {name: value for name, value in os.environ.items() if name.startswith(_NETWORK_VARIABLES)}
    options: dict[str, object] = {"address": config.address}
    if config.address is None:
        # Ray's CPUs are only a quota. One more than the workers take leaves room for Ray's own tasks.
        options = {"address": "local", "num_cpus": devices + 1, "include_dashboard": False}
        options["_node_ip_address"] = "127.0.0.1"
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | variables
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, runtime_env={"env_vars": variables}, **options)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"ray.address: cannot reach '{config.address}': {first_line(error)}") from None
    try:
        total = ray.cluster_resources()
        kind = "GPU" if total.get("GPU") else "CPU"
        if config.address is None and total[kind] < devices:  # a cluster may grow
            needed = f"1 {kind}" if devices == 1 else f"{devices} {kind}s"
            raise UserError(
                f"ray.workers needs {needed}, and this machine has {total[kind]:g}. "
                "Lower ray.workers, or set ray.address to a cluster."
            )
        yield {"CPU": 1, "GPU": 1} if kind == "GPU" else {"CPU": 1}
    finally:
        ray.shutdown()


class ThreadShare:
    """The host threads that each of a job's Ray workers uses. Ray would give each one, however many cores there are."""

    def __init__(self, workers: int) -> None:
        self._workers, self._asked_for = workers, os.environ.get("OMP_NUM_THREADS")

    def apply(self) -> None:
        """Shares a node's cores among the workers that it can hold, unless the user set a count. A worker calls it."""
        import ray
        import torch

        own_node = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == own_node)
        workers_on_node = min(self._workers, int(resources.get("GPU") or resources["CPU"]))
        os.environ["OMP_NUM_THREADS"] = self._asked_for or str(max(usable_cores() // workers_on_node, 1))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def enter_folder(folder: str) -> None:
    """Enters the command's working folder, so that a worker reads relative paths as the command did."""
    if not os.path.isdir(folder):
        raise UserError(f"A Ray worker cannot see '{folder}'. Run the command in a folder that all nodes share.")
    os.chdir(folder)
