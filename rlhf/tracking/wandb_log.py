"""wandb: metrics, the config and a table of samples."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.config.schema import Config
from rlhf.config.secrets import shown
from rlhf.errors import first_line
from rlhf.types import Metrics
from rlhf.utils.console import log, warn

if TYPE_CHECKING:
    import wandb

_COLUMNS = ["step", "kind", "prompt", "response", "reward"]
_SAMPLES_PER_STEP = 4
_FINISH_SECONDS = 120  # wandb would wait for a lost connection for ever; `wandb sync` sends what is left
_TABLE_UPLOADS = 10  # in a run; few, since the table is sent whole each time


def start_wandb(config: Config, folder: Path, **init_arguments: str) -> "wandb.Run":
    """Starts a wandb run, offline if it cannot go online. `init_arguments` are passed on to `wandb.init`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    mode: Any = _mode(config)  # wandb checks it
    arguments: dict[str, Any] = config.wandb.model_dump(exclude={"mode"}) | {
        "name": config.wandb.name or folder.resolve().name,
        "config": shown(config),
        "dir": folder,
        "reinit": "create_new",
        # wandb's metadata has the command line, and with it any secret that was typed there.
        "settings": wandb.Settings(console="off", silent=True, finish_timeout=_FINISH_SECONDS, x_disable_meta=True),
        **init_arguments,
    }
    try:
        run = wandb.init(mode=mode, **arguments)
    except wandb.Error as error:
        if mode != "online":
            raise
        warn(f"wandb could not go online ({first_line(error)}), so it logs offline.")
        run = wandb.init(mode="offline", **arguments)
    if mode != "disabled":  # by WANDB_MODE
        where = run.url or f"offline, in {folder}/wandb"
        log(f"wandb: {where}")
    return run


class WandbLog:
    """A run's log in wandb."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import wandb

        self._wandb = wandb
        self._last_step = config.train.steps
        self._table_rows: list[list[object]] = []
        self._run = start_wandb(config, folder, id=run_id, resume="allow")
        # wandb drops a row whose own step is below its last, as are those that a resumed run repeats.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics, kind: str, records: Sequence[Mapping[str, object]]) -> None:
        """Logs `metrics`, and adds a few evenly spaced samples to the table. `kind` is train or eval."""
        stride = max(len(records) // _SAMPLES_PER_STEP, 1)
        for record in records[::stride][:_SAMPLES_PER_STEP]:
            prompt = record["prompt"]
            text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
            self._table_rows.append([step, kind, text, record["response"], record["reward"]])
        values: dict[str, object] = {**metrics, "step": step}
        upload_every = math.ceil(self._last_step / _TABLE_UPLOADS)
        try:
            if records and (step == self._last_step or (step > 0 and step % upload_every == 0)):
                table = self._wandb.Table
                values["samples"] = table(columns=[*_COLUMNS], data=self._table_rows[-table.MAX_ROWS :])
        finally:  # a table that fails must not lose the metrics
            self._run.log(values)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _mode(config: Config) -> str:
    if config.wandb.mode != "auto":
        return config.wandb.mode
    if from_environment := os.environ.get("WANDB_MODE"):
        return from_environment
    return "online" if _is_logged_in() else "offline"


def _is_logged_in() -> bool:
    import wandb
    from requests.utils import get_netrc_auth

    settings = wandb.setup().settings
    return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))
