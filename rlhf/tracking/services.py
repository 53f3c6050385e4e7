"""The trackers that log.to names: wandb, TensorBoard and MLflow."""

import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from rlhf.config.schema import Config
from rlhf.config.secrets import as_yaml, shown
from rlhf.errors import UserError, first_line
from rlhf.tracking.folder import flattened
from rlhf.tracking.wandb_log import WandbLog
from rlhf.types import Metrics
from rlhf.utils.console import log, warn

Records = Sequence[Mapping[str, object]]  # one for each sample
_MLFLOW_ID_TAG = "rlhf.run_id"


class Service(Protocol):
    def log(self, step: int, metrics: Metrics, kind: str, records: Records) -> None:
        """`kind` is train or eval."""

    def finish(self, failed: bool) -> None: ...


class TensorBoardLog:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=first_step)  # a resume repeats some steps
        self._writer.add_text("config", "".join(f"    {line}\n" for line in as_yaml(config).splitlines()), first_step)
        log(f"TensorBoard: tensorboard --logdir {folder}")

    def log(self, step: int, metrics: Metrics, kind: str, records: Records) -> None:
        for name, value in _finite(metrics).items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self, failed: bool) -> None:
        self._writer.close()


class MlflowLog:
    """Logs to MLFLOW_TRACKING_URI, or else to a database beside the run's folder. A resume goes on in the same run."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        address = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve().parent / 'mlflow.db'}"
        self._client = client = MlflowClient(address)
        found = client.get_experiment_by_name(config.wandb.project)
        experiment = found.experiment_id if found else client.create_experiment(config.wandb.project)
        if earlier := client.search_runs([experiment], f"tags.`{_MLFLOW_ID_TAG}` = '{run_id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            name = config.wandb.name or folder.resolve().name
            self._id = client.create_run(experiment, tags={_MLFLOW_ID_TAG: run_id}, run_name=name).info.run_id
            settings = flattened(shown(config)).items()
            client.log_batch(self._id, params=[Param(_mlflow_name(key), value) for key, value in settings])
        log(f"MLflow: {address}")

    def log(self, step: int, metrics: Metrics, kind: str, records: Records) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        rows = [Metric(_mlflow_name(name), value, now, step) for name, value in _finite(metrics).items()]
        self._client.log_batch(self._id, metrics=rows)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    """MLflow allows few characters in a name, so that pass@4 becomes pass_4."""
    return re.sub(r"[^\w./ -]", "_", name)


def _finite(metrics: Metrics) -> Metrics:
    return {name: float(value) for name, value in metrics.items() if value is not None and math.isfinite(value)}


def check_services(config: Config) -> None:
    for name in config.log.to:
        if name != "wandb" and not find_spec(name):
            raise UserError(f"log.to names {name}, which is not installed. Install this package with its {name} extra.")


class Services:
    """All the trackers of a run. One that fails gives one warning, and never stops the training."""

    def __init__(self, config: Config, folder: Path, run_id: str, first_step: int = 0) -> None:
        self._services: dict[str, Service] = {}
        self._failed: set[str] = set()
        for name in dict.fromkeys(config.log.to):
            with self._surviving_failure(name):
                if name == "tensorboard":
                    self._services[name] = TensorBoardLog(config, folder, first_step)
                elif name == "mlflow":
                    self._services[name] = MlflowLog(config, folder, run_id)
                elif config.wandb.mode != "disabled":
                    self._services[name] = WandbLog(config, folder, run_id)

    def log(self, step: int, metrics: Metrics, kind: str, records: Records = ()) -> None:
        for name, service in self._services.items():
            with self._surviving_failure(name):
                service.log(step, metrics, kind, records)

    def finish(self, failed: bool) -> None:
        for name, service in self._services.items():
            with self._surviving_failure(name):
                service.finish(failed)

    @contextmanager
    def _surviving_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker's process, socket and files each fail in their own way
            if name not in self._failed:
                warn(f"{name} failed ({first_line(error)}). Training goes on, and metrics.jsonl has everything.")
            self._failed.add(name)
