"""A trained model is given its prompts as its run gave them, unless the job says otherwise."""

from pathlib import Path
from typing import Any

import yaml

from rlhf.checkpoint import migrations
from rlhf.config.load import load_config
from rlhf.config.schema import Config
from rlhf.data.columns import column
from rlhf.errors import UserError, one_line
from rlhf.jobs.batch.chunks import items_of
from rlhf.tracking.folder import RunFolder, checkpoints
from rlhf.utils.console import log

# The chat template and the processor's settings are not here, since they are saved with the model.
_COLUMN_KEYS = ("prompt_key", "answer_key")
_DATA_KEYS = (*_COLUMN_KEYS, "chat", "chat_template_kwargs", "max_prompt_tokens", "overlong", "images")


def with_data_settings_of_run(config: Config) -> Config:
    """The config, with the data keys that it leaves out taken from the run that trained its model, if there is one."""
    run = run_of(config.model.adapter or config.model.path)
    if run is None:
        return config
    config = with_quantization_of_run(config, run)
    saved = migrations.upgrade_data_settings(_section(run, "data"), RunFolder(run).description()["format"])
    taken = {key: saved[key] for key in _DATA_KEYS if key in saved and key not in config.data.model_fields_set}
    first = next(iter(items_of(config)), None)
    for key in _COLUMN_KEYS:  # another data set may call its columns otherwise
        if taken.get(key) and (first is None or column(first.row, taken[key]) is None):
            del taken[key]
    of_run = load_config({"data": taken | {"input": config.data.input}})
    changed = {key: value for key in taken if (value := getattr(of_run.data, key)) != getattr(config.data, key)}
    if changed:
        log(f"Reading the data as the run in {run} did: {', '.join(f'data.{key}' for key in changed)}")
    config.variables.update(of_run.variables)
    return config.model_copy(update={"data": config.data.model_copy(update=changed)})


def with_quantization_of_run(config: Config, run: Path) -> Config:
    """An adapter is put on the base that it was trained on."""
    if not _section(run, "model").get("quantize") or "quantize" in config.model.model_fields_set:
        return config
    log(f"Loading the model in 4 bits, as the run in {run} did. model.quantize=null loads it unquantized.")
    return config.model_copy(update={"model": config.model.model_copy(update={"quantize": "nf4"})})


def run_of(model: str) -> Path | None:
    """The folder of the run that `model` is, or of which it is a checkpoint or the final model."""
    path = Path(model).expanduser().resolve()
    if not model or not path.is_dir():
        return None
    is_saved_by_a_run = path.name == "final" or path in checkpoints(path.parent).values()
    folder = path.parent if is_saved_by_a_run and not (path / "run.json").exists() else path
    return folder if (folder / "run.json").exists() and (folder / "config.yaml").exists() else None


def _section(run: Path, name: str) -> dict[str, Any]:
    path = run / "config.yaml"
    try:
        return {**yaml.safe_load(path.read_bytes())[name]}
    except (yaml.YAMLError, OSError, KeyError, TypeError) as error:
        raise UserError(f"'{path}' is damaged, so the run's data settings are unknown: {one_line(error)}") from None
