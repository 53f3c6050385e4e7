"""A taskset of the `verifiers` library as an agent. The library plays and scores each episode through our endpoint."""

import asyncio
import copy
import itertools
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from rlhf.errors import UserError, one_line
from rlhf.types import Columns

ROWS_OF_AN_ENDLESS_TASKSET = 10_000


class VerifiersAgent:
    """Plays the task that a row's `task_index` names. `keys` are the library's config of the environment."""

    def __init__(self, taskset: str, keys: Mapping[str, Any]) -> None:
        if not find_spec("verifiers"):
            raise UserError("env.verifiers needs the verifiers package. Install this package with its verifiers extra.")
        self.taskset = taskset
        if os.getcwd() not in sys.path:  # a taskset may be a module in the working folder
            sys.path.append(os.getcwd())
        try:
            self._environment = _environment_of(taskset, keys)
        except (ImportError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"env.verifiers: '{taskset}' cannot be loaded: {one_line(error):.500}") from None

    @cached_property
    def _tasks(self) -> list[Any]:
        taskset = self._environment.taskset
        return list(itertools.islice(taskset, None if taskset.bounded else ROWS_OF_AN_ENDLESS_TASKSET))

    def rows(self) -> Iterator[Columns]:
        """Yields a row for each task. Its hash lets a resumed run notice that the tasks have changed."""
        for index, task in enumerate(self._tasks):
            prompt = {"prompt": [{"role": "user", "content": task.data.prompt_text}]} if task.data.prompt_text else {}
            yield {**prompt, "task_index": index, "task_hash": task.hash}

    async def __call__(self, row: Columns, base_url: str, api_key: str, model: str) -> dict[str, object]:
        from verifiers.v1.clients import EvalClientConfig, ModelContext

        if "task_index" not in row:
            raise UserError("env.verifiers brings its own rows, so give its set no path, and no data.train.")
        task = (await asyncio.to_thread(lambda: self._tasks))[int(row["task_index"])]
        # The library reads keys only from variables, and keeps those with API_KEY in their name from its programs.
        variable = f"RLHF_API_KEY_{secrets.token_hex(8)}"
        os.environ[variable] = api_key
        environment = copy.copy(self._environment)  # its servers keep a client for each key, so they end with the key
        try:
            async with environment.serving():
                context = ModelContext(model, EvalClientConfig(base_url=base_url, api_key_var=variable))
                episode = await environment.run_episode(task, context)
        finally:
            del os.environ[variable]
        if not episode.ok:
            errors = [error for error in (episode.last_error, *(trace.last_error for trace in episode.traces)) if error]
            raise RuntimeError(errors[0].message if errors else "the episode did not end well")
        traces = [trace for trace in episode.traces if trace.agent.trainable] or episode.traces
        metrics = {name: value for trace in traces for name, value in trace.metrics.items()}
        return metrics | {"reward": sum(trace.reward for trace in traces) / len(traces)}


def _environment_of(taskset: str, keys: Mapping[str, Any]) -> Any:
    """Loads the environment, to run on this machine unless `keys` say otherwise. The library's default is a cloud."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import default_harness_id, load_environment, load_harness, resolve_env_config

    keys = {**keys, "taskset": {**keys.get("taskset", {}), "id": taskset}}
    is_local = []
    for role, agent in agent_config_fields(resolve_env_config(keys)).items():
        if "runtime" not in keys.get(role, {}):
            has_a_harness = agent.harness is not None or default_harness_id(taskset) != "bash"
            chat_alone = {} if has_a_harness else {"harness": {"id": "null"}}
            keys[role] = {**chat_alone, **keys.get(role, {}), "runtime": {"type": "subprocess"}}
            is_local.append(role)
    config = resolve_env_config(keys)
    for role in is_local:
        if load_harness(config.agent_harnesses()[role]).EXECUTES_CODE:
            raise UserError(
                f"env.verifiers: the harness of '{taskset}' runs the policy's code, and so needs a sandbox. "
                f"Name one of the library's, as in env.kwargs.{role}.runtime.type=docker."
            )
    return load_environment(config)
