"""Chunks on a pool of Ray Data actors. Each is the first rank of a replica, in a placement group with the others."""

import io
import itertools
import logging
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as td

from rlhf.config.schema import ClusterConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.ray_cluster import Accounts, ThreadShare, enter_folder, ray_session
from rlhf.errors import BrokenWeights, SyncError, UserError
from rlhf.jobs.batch.chunks import Chunk, Work, Worker
from rlhf.jobs.batch.output import log_path
from rlhf.utils.console import log, noise_to
from rlhf.utils.launcher import tune_process

_RESTARTS = 3  # of a worker that died. Its chunk is done again, and Ray Data passes on only one result.


@dataclass(frozen=True)
class _Job:
    """What each rank of a replica is told."""

    make_worker: Callable[[Ranks], Worker]
    ranks: int
    cluster: ClusterConfig
    folder: str
    log: Path
    accounts: Accounts
    threads: ThreadShare


def on_ray(work: Work, make_worker: Callable[[Ranks], Worker]) -> Generator[Any, None, None]:
    config, folder, accounts = work.config, os.getcwd(), Accounts()
    size, workers = config.rollout.tensor_parallel, config.ray.workers
    job = _Job(make_worker, size, config.cluster, folder, log_path(config), accounts, ThreadShare(workers * size))
    with ray_session(config.ray, workers * size) as resources:
        import pyarrow
        import ray
        from ray.util import placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.target_max_block_size = 1  # a block for each chunk

        def read(_: Any) -> Iterator[Any]:
            accounts.apply()
            enter_folder(folder)
            try:
                for chunk in work.chunks("GPU" in resources):
                    yield pyarrow.table({"pickled": [pickle.dumps(chunk)]})
            except UserError as error:  # passed on as a chunk, since Ray would wrap it in a traceback
                yield pyarrow.table({"pickled": [pickle.dumps(error)]})

        # Made here, since Ray also calls `placed` when it starts no actor.
        bundles = itertools.cycle([placement_group([resources] * size, strategy="PACK") for _ in range(workers)])

        def placed() -> dict[str, Any]:
            place = PlacementGroupSchedulingStrategy(next(bundles), 0, placement_group_capture_child_tasks=True)
            return {"scheduling_strategy": place}

        options = {"num_cpus": 1, "num_gpus": resources.get("GPU", 0)}
        results = ray.data.range(1, override_num_blocks=1).map_batches(read, batch_size=None, num_cpus=0.5).map_batches(
            _Replica,
            fn_constructor_args=(job, options),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
            ray_remote_args_fn=placed,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
            **options,
        )  # fmt: skip
        shown: set[str] = set()
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for weights, outcome, said in map(pickle.loads, batch["pickled"].to_pylist()):
                for line in set(said.splitlines()) - shown:  # every replica says the same as it starts
                    log(line)
                    shown.add(line)
                if isinstance(outcome, Exception) and not isinstance(outcome, BrokenWeights):
                    raise outcome
                yield weights, outcome


class _Rank:
    def __init__(self, rank: int, job: _Job, address: dict[str, str], store: td.Store | None = None) -> None:
        # Ray shows each actor its own GPU alone.
        os.environ.update(address, RANK=str(rank), WORLD_SIZE=str(job.ranks), LOCAL_RANK="0")
        job.accounts.apply()
        job.threads.apply()
        self._job = job
        self._store = store or td.TCPStore(address["MASTER_ADDR"], int(address["MASTER_PORT"]))
        self._worker: Worker | None = None

    def run(self, chunk: Chunk) -> Any:
        try:
            enter_folder(self._job.folder)
            with noise_to(self._job.log):
                if self._worker is None:
                    tune_process()
                    replica = groups.initialize(self._job.cluster, self._store)
                    self._worker = self._job.make_worker(replica)
                return self._worker(chunk)
        except (UserError, SyncError) as error:
            return error


class _Replica:
    def __init__(self, job: _Job, options: dict[str, Any]) -> None:
        import ray
        from ray.util import get_current_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # On a socket of our own, since torch's would listen on every interface.
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = listener.getsockname()
        store = td.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        address = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
        if host == "127.0.0.1":
            address["LOCAL_WORLD_SIZE"] = str(job.ranks)
        self._own, remote, self._others = _Rank(0, job, address, store), ray.remote(_Rank), []
        for rank in range(1, job.ranks):
            place = PlacementGroupSchedulingStrategy(get_current_placement_group(), rank)
            self._others.append(remote.options(scheduling_strategy=place, **options).remote(rank, job, address))

    def __call__(self, batch: Any) -> Any:
        import pyarrow

        chunks = map(pickle.loads, batch["pickled"].to_pylist())
        return pyarrow.table({"pickled": [pickle.dumps(self._run(chunk)) for chunk in chunks]})

    def _run(self, chunk: Chunk | UserError) -> Any:
        import ray

        if isinstance(chunk, UserError):
            return None, chunk, ""
        others = [rank.run.remote(chunk) for rank in self._others]
        try:
            with redirect_stdout(io.StringIO()) as said:
                outcome = self._own.run(chunk)
            if not isinstance(outcome, Exception):
                ray.get(others)
        except Exception:
            if not self._others:
                raise
            traceback.print_exc()
            os._exit(1)  # another rank may have died, and only a restart makes the replica whole
        return chunk.weights, outcome, said.getvalue()
