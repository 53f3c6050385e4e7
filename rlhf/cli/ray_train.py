"""Training on workers that Ray Train starts."""

import io
import logging
import os
import signal
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, TypedDict

from rlhf.config.schema import Config
from rlhf.distributed.ray_cluster import Accounts, ThreadShare, enter_folder, ray_session
from rlhf.errors import LostRank, SyncError, UserError
from rlhf.utils.launcher import tune_process

if TYPE_CHECKING:
    from ray.actor import ActorHandle


class _Mailbox:
    """A Ray actor that holds lists of messages between the command and its workers.

    The command puts signal numbers under "signal". The workers put their printed text under "output", and the
    exceptions that end them under "error".
    """

    def __init__(self) -> None:
        self._items: dict[str, list[object]] = defaultdict(list)

    def put(self, key: str, item: object) -> None:
        self._items[key].append(item)

    def get(self, key: str, remove: bool = False) -> list[object]:
        return self._items.pop(key, []) if remove else self._items[key]


class _WorkerArguments(TypedDict):
    config: Config
    mailbox: "ActorHandle"
    folder: str  # the command's working directory
    accounts: Accounts
    threads: ThreadShare


class _MailboxWriter(io.TextIOBase):
    """A worker's stdout, which the command prints."""

    def __init__(self, mailbox: "ActorHandle") -> None:
        self._mailbox = mailbox

    def write(self, text: str) -> int:
        self._mailbox.put.remote("output", text)
        return len(text)


def train_on_ray(config: Config) -> None:
    with ray_session(config.ray, config.ray.workers) as resources, tempfile.TemporaryDirectory() as scratch:
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        logging.getLogger("ray.train").setLevel(logging.ERROR)
        mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
        arguments = _WorkerArguments(
            config=config,
            mailbox=mailbox,
            folder=os.getcwd(),
            accounts=Accounts(),
            threads=ThreadShare(config.ray.workers),
        )
        job = TorchTrainer(
            _train_on_worker,
            train_loop_config=arguments,
            scaling_config=ScalingConfig(num_workers=config.ray.workers, use_gpu="GPU" in resources),
            # Only Ray's own records go there, and on a cluster every node must see them.
            run_config=RunConfig(storage_path=os.path.abspath("runs/.ray") if config.ray.address else scratch),
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: mailbox.put.remote("signal", number))
        with ThreadPoolExecutor(1) as thread:  # in the main thread, Ray would take the signals for itself
            fitting = thread.submit(job.fit)
            is_over = False
            while not is_over:
                is_over = bool(wait([fitting], timeout=0.3).done)
                print(*ray.get(mailbox.get.remote("output", remove=True)), sep="", end="", flush=True)
        if errors := ray.get(mailbox.get.remote("error")):
            raise errors[0]
        for rank, failure in getattr(fitting.exception(), "worker_failures", {}).items():
            if "health check failed" in str(failure):  # Ray's words for a worker that has died
                raise LostRank(f"rank {rank}")
        fitting.result()


def _train_on_worker(arguments: _WorkerArguments) -> None:
    arguments["accounts"].apply()
    arguments["threads"].apply()
    import ray

    from rlhf.train.trainer import Trainer

    mailbox = arguments["mailbox"]
    tune_process()

    def pass_signal_on() -> None:
        while not (numbers := ray.get(mailbox.get.remote("signal"))):
            time.sleep(0.5)
        trainer.run.stop.reason = numbers[0]

    try:
        enter_folder(arguments["folder"])
        with redirect_stdout(_MailboxWriter(mailbox)):  # type: ignore[type-var]
            trainer = Trainer(arguments["config"])
            threading.Thread(target=pass_signal_on, daemon=True).start()
            trainer.fit()
        ray.get(mailbox.get.remote("output"))  # returns once all of this worker's output has arrived
    except (UserError, SyncError, LostRank, KeyboardInterrupt, SystemExit) as error:
        ray.get(mailbox.put.remote("error", error))
        if isinstance(error, Exception) and not getattr(error, "is_raised_on_all_ranks", False):
            raise  # so that Ray ends the ranks that are still waiting
