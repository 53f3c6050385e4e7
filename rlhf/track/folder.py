"""A run's folder."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlhf.config.schema import Config
from rlhf.dist import groups
from rlhf.errors import UserError

FORMAT_VERSION = 1


class RunFolder:
    """Made by every rank. Only rank 0 writes to it, but for the logs."""

    def __init__(self, config: Config) -> None:
        self.path = Path(groups.all_gather(config.output or first_free(f"runs/{config.algo.name}"))[0]).expanduser()
        self.log = self.path / "logs" / f"rank-{groups.rank()}.log"
        self.check_unused()
        if groups.rank() == 0:
            values = config.model_dump(mode="json") | {"output": str(self.path)}
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                (self.path / "run.json").write_text(json.dumps({"format": FORMAT_VERSION}) + "\n")
                OmegaConf.save(OmegaConf.create(_escaped(values)), self.path / "config.yaml")
            except OSError as error:
                raise UserError(f"output: cannot write to '{self.path}': {error.strerror}.") from None

    def check_unused(self) -> None:
        """A start that failed before its first step may be tried again. Nothing else is overwritten."""
        is_ours = (self.path / "run.json").exists() and (self.path / "logs").is_dir()
        names = ["metrics.jsonl", "final", *([] if is_ours else ["config.yaml", "run.json", "rollouts", "evals"])]
        if found := groups.all_gather([name for name in names if (self.path / name).exists()])[0]:
            raise UserError(
                f"output: '{self.path}' already holds a run ({found[0]}), which would be overwritten. "
                f"Delete it, or choose another, such as output={first_free(str(self.path))}"
            )

    def write_lines(self, name: str, records: Iterable[Mapping[str, Any]], append: bool = False) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("a" if append else "w", encoding="utf-8", errors="backslashreplace") as file:
            for record in records:
                # JSON has no NaN.
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
                file.write(json.dumps(finite, ensure_ascii=False, default=str) + "\n")


def first_free(stem: str) -> str:
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path(name).exists())


def _escaped(value: Any) -> Any:
    """Resolved text must not be read as an interpolation when the file is loaded again."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
