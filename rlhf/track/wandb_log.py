"""wandb: metrics, the config and a table of samples."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config
from rlhf.config.secrets import shown
from rlhf.console import say, warn
from rlhf.errors import first_line
from rlhf.types import Metrics

_COLUMNS = ["step", "kind", "prompt", "response", "reward"]
_SAMPLES_A_STEP = 4
_FINISH_SECONDS = 120  # it would wait for a lost connection for ever; `wandb sync` sends what is left
_TABLE_UPLOADS = 10  # a table is sent whole each time


def start_wandb(config: Config, folder: Path, **more: Any) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    mode: Any = config.wandb.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or ("online" if _logged_in(wandb) else "offline")
    arguments: dict[str, Any] = config.wandb.model_dump(exclude={"mode"}) | {
        "name": config.wandb.name or folder.resolve().name,
        "config": shown(config),
        "dir": folder,
        "reinit": "create_new",
        # Its metadata has the command line, and with it any secret that was typed there.
        "settings": wandb.Settings(console="off", silent=True, finish_timeout=_FINISH_SECONDS, x_disable_meta=True),
        **more,
    }
    try:
        run = wandb.init(mode=mode, **arguments)
    except wandb.Error as error:
        if mode != "online":
            raise
        warn(f"wandb could not go online ({first_line(error)}), so it logs offline.")
        run = wandb.init(mode="offline", **arguments)
    if mode != "disabled":  # by WANDB_MODE
        say(f"wandb: {run.url or f'offline, in {folder}/wandb'}")
    return run


class WandbLog:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import wandb

        self._wandb, self._rows, self._last_step = wandb, list[list[Any]](), config.train.steps
        self._has_failed = False
        with self._spared():
            self._run = start_wandb(config, folder, id=run_id, resume="allow")

    @contextmanager
    def _spared(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its helper process, its socket and its files each fail in their own way
            if not self._has_failed:
                warn(f"wandb failed ({first_line(error)}). Training goes on, and metrics.jsonl has everything.")
            self._has_failed = True

    def log(self, step: int, metrics: Metrics, kind: str, records: Sequence[dict[str, Any]]) -> None:
        for record in records[:: max(len(records) // _SAMPLES_A_STEP, 1)][:_SAMPLES_A_STEP]:
            prompt = record["prompt"]
            text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
            self._rows.append([step, kind, text, record["response"], record["reward"]])
        values: dict[str, Any] = dict(metrics)
        if step == self._last_step or (step and step % -(-self._last_step // _TABLE_UPLOADS) == 0):
            with self._spared():
                table = self._wandb.Table
                values["samples"] = table(columns=[*_COLUMNS], data=self._rows[-table.MAX_ROWS :])
        with self._spared():
            self._run.log(values, step=step, commit=False)  # an evaluation may follow; the next step commits it

    def finish(self, failed: bool) -> None:
        with self._spared():
            self._run.finish(exit_code=int(failed))


def _logged_in(wandb: Any) -> bool:
    from requests.utils import get_netrc_auth

    settings = wandb.setup().settings
    return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))
