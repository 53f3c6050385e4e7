"""The same training, on workers that Ray Train starts."""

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
from typing import Any

from rlhf.config.schema import Config
from rlhf.dist.ray_cluster import Accounts, enter_folder, ray_session
from rlhf.errors import SyncError, UserError
from rlhf.launcher import tune_process


class _Mailbox:
    """Carries a signal from the command to the workers, and what they say and how they end back."""

    def __init__(self) -> None:
        self._items: dict[str, list[Any]] = defaultdict(list)

    def put(self, key: str, item: Any) -> None:
        self._items[key].append(item)

    def get(self, key: str, remove: bool = False) -> list[Any]:
        return self._items.pop(key, []) if remove else self._items[key]


class _Said(io.TextIOBase):
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def write(self, text: str) -> int:
        self._mailbox.put.remote("said", text)
        return len(text)


def train_on_ray(config: Config) -> None:
    with ray_session(config.ray, config.ray.workers) as resources, tempfile.TemporaryDirectory() as scratch:
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        logging.getLogger("ray.train").setLevel(logging.ERROR)
        mailbox: Any = ray.remote(num_cpus=0)(_Mailbox).remote()
        job = TorchTrainer(
            _work,
            train_loop_config={"config": config, "mailbox": mailbox, "folder": os.getcwd(), "accounts": Accounts()},
            scaling_config=ScalingConfig(num_workers=config.ray.workers, use_gpu="GPU" in resources),
            # Only Ray's own records go there, and on a cluster every node must see them.
            run_config=RunConfig(storage_path=os.path.abspath("runs/.ray") if config.ray.address else scratch),
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: mailbox.put.remote("signal", number))
        with ThreadPoolExecutor(1) as thread:  # in the main one, Ray would take the signals for itself
            fitting, is_over = thread.submit(job.fit), False
            while not is_over:
                is_over = bool(wait([fitting], timeout=0.3).done)
                print(*ray.get(mailbox.get.remote("said", remove=True)), sep="", end="", flush=True)
        if ends := ray.get(mailbox.get.remote("end")):
            raise ends[0]
        fitting.result()


def _work(given: dict[str, Any]) -> None:
    given["accounts"].apply()
    import ray

    from rlhf.run.trainer import Trainer

    mailbox = given["mailbox"]
    tune_process()

    def pass_signal_on() -> None:
        while not (numbers := ray.get(mailbox.get.remote("signal"))):
            time.sleep(0.5)
        trainer.parts.stop.reason = numbers[0]

    try:
        enter_folder(given["folder"])
        with redirect_stdout(_Said(mailbox)):  # type: ignore[type-var]
            trainer = Trainer(given["config"])
            threading.Thread(target=pass_signal_on, daemon=True).start()
            trainer.fit()
        ray.get(mailbox.get.remote("said"))  # all of it has then arrived
    except (UserError, SyncError, KeyboardInterrupt, SystemExit) as error:
        ray.get(mailbox.put.remote("end", error))
        if isinstance(error, Exception) and not getattr(error, "is_raised_on_all_ranks", False):
            raise  # so that Ray ends the ranks that are still waiting
