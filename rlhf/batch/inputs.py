"""What a batch job checks, and knows of its input, before any model loads."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlhf.batch.chunks import Item, items_of
from rlhf.config.keys import values_of
from rlhf.config.schema import Config
from rlhf.data.columns import Row
from rlhf.data.prompts import fitted_prompt
from rlhf.errors import UserError
from rlhf.infer.select import check_engine_settings
from rlhf.models.load import context_length, load_model_config, load_policy_tokenizer, model_identity
from rlhf.seeds import digest
from rlhf.types import Prompt

_HOW_IT_RUNS = (
    *("rollout.engine", "rollout.tensor_parallel", "rollout.vllm", "rollout.deepspeed", "rollout.offload"),
    *("rollout.prompts", "rollout.max_logprob_gap", "task.chunk", "task.sweep", "model.trust_remote_code"),
    *("data.input", "data.eval"),
)


def scan_input(config: Config, check: Callable[[Item], None]) -> tuple[int, str]:
    """Reads every row once, so that a broken one is found now and not hours in. Returns their number and digest."""
    if not config.data.input:
        raise UserError("data.input is required: the file of rows to work on.")
    if config.env.path or config.env.tools:
        raise UserError("Environments are for training, and its data.eval. The batch jobs take one turn.")
    count = 0

    def rows() -> Iterator[bytes]:
        nonlocal count
        for item in items_of(config):
            check(item)
            count += 1
            yield json.dumps(item.row, default=str).encode()

    summary = digest(rows())
    return count, f"{count} rows ({summary})"


def job_identity(name: str, config: Config, rows: str, sections: Sequence[str]) -> dict[str, Any]:
    values = {k: v for k, v in values_of(config).items() if k.startswith(tuple(sections)) and k not in _HOW_IT_RUNS}
    weights = {key: model_identity(values[key]) for key in ("model.path", "model.adapter") if values.get(key)}
    return {"the job": name, "data.input": rows} | values | weights


class Prompter:
    """The tokenizer of a job's model, and the lengths that follow from its context and the limits."""

    def __init__(self, config: Config, path: str, new_tokens: int, tokenizer_paths: Sequence[str] = ()) -> None:
        if not path:
            raise UserError("model.path is required.")
        model = load_model_config("model.path", path, config.model.trust_remote_code)
        if not config.ray.workers:
            check_engine_settings(config.rollout)
        self.tokenizer, self._data = load_policy_tokenizer(config, (*tokenizer_paths, path)), config.data
        wanted = config.data.max_prompt_tokens + new_tokens
        limits = (context_length(model), config.rollout.vllm.get("max_model_len"), wanted)
        self.max_length: int = min(limit for limit in limits if isinstance(limit, int) and limit > 0)
        self.prompt_tokens = self.max_length - new_tokens
        if self.prompt_tokens < 1:
            raise UserError(
                f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {self.max_length}."
            )

    def prompt(self, row: Row, limit: int | None = None) -> Prompt | None:
        """None for one that `data.overlong` drops."""
        return fitted_prompt(row, self.tokenizer, self._data, limit or self.prompt_tokens)[0]
