"""The life of a run's episodes. Each is a coroutine on an event loop of ours, on which no code of the user's runs."""

import asyncio
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rlhf.config.schema import Config
from rlhf.data.images import ImageReader
from rlhf.envs.chat_format import ChatFormat
from rlhf.envs.environment_episode import EnvironmentEpisode
from rlhf.envs.images import EpisodeImages
from rlhf.envs.interface import Sampler, UserSide
from rlhf.envs.session import Sessions, Setup
from rlhf.envs.spec import EnvSpec
from rlhf.errors import UserError
from rlhf.rewards.environments import Wanted
from rlhf.sandbox.background import BackgroundLoop
from rlhf.sandbox.calls import Failure, Interrupted
from rlhf.sandbox.supervisor import Host, Supervisor, SupervisorSettings
from rlhf.types import Prompt, Request, Sample, Tokenizer, Trajectory
from rlhf.utils.console import warn
from rlhf.utils.redact import redacted
from rlhf.utils.seeds import derive_seed

if TYPE_CHECKING:
    from rlhf.envs.endpoint import Endpoint

T = TypeVar("T")
_Play = Callable[[UserSide], Coroutine[object, object, Sample]]
NEARLY_ALL = 0.9  # a run stops when this share of its episodes fail
_MAX_WARNINGS = 10
_MOST_TRIALS = 16


class Surroundings(NamedTuple):
    """What a run tells its episodes."""

    tokenizer: Tokenizer
    wanted: Wanted  # whether the rewards read the environments
    prompt_limit: int
    max_length: int  # the engine's context
    image_reader: ImageReader | None = None
    most_images: int = 0  # in one context


class Episodes:
    """Plays the episodes of a run's environments, tools or agent."""

    def __init__(self, config: Config, code: EnvSpec, surroundings: Surroundings) -> None:
        tokenizer, wanted, prompt_limit, max_length, image_reader, most_images = surroundings
        self.config, self.code, self._prompt_limit, self._max_length = config.env, code, prompt_limit, max_length
        self._retries = config.env.retries if config.env.on_error == "retry" else 0
        self._who = "The agent" if code.has_agent else "The environment"
        uses_own_syntax = config.env.tool_syntax == "auto"
        images = EpisodeImages(image_reader, most_images)
        # A copy, since a tokenizer may not be set up in one thread while it encodes in another.
        self._chat = ChatFormat(copy.deepcopy(tokenizer), config.data.chat_template_kwargs, uses_own_syntax, images)
        if code.has_agent:
            self._prepare_for_agents()
        setup = Setup(code, {} if code.verifiers else config.env.kwargs, config.env.timeout, wanted)
        isolates = code.shares_no_state_with_this_process if config.env.isolate == "auto" else config.env.isolate
        settings = SupervisorSettings("environment, tool or agent", "env", config.env.timeout, isolates)
        self.supervisor = Supervisor(partial(Sessions, setup), settings, code_hash=lambda: code.uses)
        self.identity, self.uses = self.supervisor.description, code.uses
        self._numbers = itertools.count()
        self._loop = BackgroundLoop()
        self._endpoint: Endpoint | None = None
        self._warned: set[str] = set()

    def submit(self, coroutine: Coroutine[object, object, T]) -> Future[T]:
        """Runs a coroutine on the episodes' loop."""
        return self._loop.submit(coroutine)

    def close(self) -> None:
        """Ends the endpoint and any worker. A later episode starts them again."""
        if self._endpoint:
            self.submit(self._endpoint.stop()).result()
        self._endpoint = None
        self._loop.close()
        self.supervisor.close()

    def try_on(self, prompts: Iterable[Prompt], has_no_others: bool = True) -> dict[str | None, object]:
        """Starts an episode in each environment, so that a mistake shows before any model has loaded.

        Returns those environments by their names, if the rewards want them. Where episodes may fail, a few prompts are
        tried. An agent cannot be tried without a policy.
        """
        environments: dict[str | None, object] = {}
        errors: dict[str | None, list[UserError]] = defaultdict(list)
        for prompt in () if self.code.has_agent else prompts:
            name = self.code.environment_for(prompt.row, prompt.columns)
            if name in environments:
                continue
            for _ in range(1 + self._retries):
                try:
                    trial = self._in_a_session(prompt, partial(self._up_to_the_first_turn, prompt))
                    environments[name] = self.submit(trial).result().environment
                    break
                except Failure as failure:
                    errors[name].append(UserError(self._message(prompt, failure)))
            if name not in environments and (self.config.on_error == "stop" or len(errors[name]) >= _MOST_TRIALS):
                raise errors[name][0]
            if len(environments) == max(len(self.code.environments), 1):
                break
        if errors and has_no_others and not environments:
            raise next(iter(errors.values()))[0]
        return environments

    async def _up_to_the_first_turn(self, prompt: Prompt, user: UserSide) -> Sample:
        episode = self._environment_episode(prompt, user)
        trajectory = await episode.open()
        episode.check_template()
        return Sample(trajectory, 0)

    async def play(self, prompt: Prompt, request: Request, sample: Sampler) -> Sample:
        """An episode that fails is tried again, left unscored or raised, as env.on_error says."""
        failures = 0
        while True:
            try:
                played = await self._in_a_session(prompt, partial(self._attempt, prompt, request, sample))
                return replace(played, has_episode=True)
            except Failure as failure:
                message = self._message(prompt, failure)
            if self.config.on_error == "stop":
                raise UserError(f"{message} To go on after such a failure, set env.on_error to skip or retry.")
            failures += 1
            if failures > self._retries:
                self._warn_once(f"{message} The episode is left unscored.", kind=message.split(", ", 2)[-1])
                nothing = Trajectory(prompt.ids, [], [], [], "eos")
                return Sample(nothing, 0, failed=("environment",), failure=message, has_episode=True)
            self._warn_once(f"{message} The episode is started again.", kind="retry")
            request = replace(request, seed=derive_seed(request.seed, "retry"))

    async def _attempt(self, prompt: Prompt, request: Request, sample: Sampler, user: UserSide) -> Sample:
        if not self.code.has_agent:
            return await self._environment_episode(prompt, user).play(request, sample)
        from rlhf.envs.agent_episode import AgentEpisode
        from rlhf.envs.endpoint import Endpoint

        self._endpoint = self._endpoint or Endpoint()
        chat = self._chat.with_variables(prompt.template_kwargs)
        episode = AgentEpisode(self.config, chat, self._max_length, request, sample, user, self._warn_once)
        return await episode.play(prompt, self._endpoint)

    def _environment_episode(self, prompt: Prompt, user: UserSide) -> EnvironmentEpisode:
        return EnvironmentEpisode(
            self.config, self.code, self._chat.with_variables(prompt.template_kwargs), self._prompt_limit, prompt, user
        )

    async def _in_a_session(self, prompt: Prompt, play: _Play) -> Sample:
        """Plays an episode, from its start again if it loses its process through another episode's fault."""
        return await self.supervisor.run(partial(self._on_host, prompt, play))

    async def _on_host(self, prompt: Prompt, play: _Play, host: Host) -> Sample:
        """Plays an episode, and closes its environment however it ends. Even a cancellation waits for that."""
        number = next(self._numbers)

        async def user(method: str, *arguments: object) -> Any:
            # Plain tools keep no state, so their calls can move to another process while the episode goes on.
            callee = self.supervisor if self.code.has_plain_tools and method == "answer" else host
            return await callee.call("call", number, method, *arguments)

        try:
            sample = await play(user)
        finally:
            closing = asyncio.ensure_future(self._close(prompt, user))
            try:
                await asyncio.shield(closing)
            finally:
                await closing
        return replace(sample, environment=closing.result())

    async def _close(self, prompt: Prompt, user: UserSide) -> object:
        environment = fault = None
        try:
            environment, fault = await user("close")
        except Failure as failure:
            fault = str(failure)
        except Interrupted:
            fault = "could not run, since its worker process had ended." if self.code.environments else None
        if fault:
            self._warn_once(f"the environment's close, on {prompt.row}, {fault}", kind=fault)
        return environment

    def _prepare_for_agents(self) -> None:
        from rlhf.envs.endpoint import prepare_process_for_agents

        if not self._chat.tokenizer.chat_template:
            raise UserError("An agent sends chats, and the tokenizer has no chat template. Set data.chat_template.")
        self._chat.syntax.check()
        prepare_process_for_agents()

    def _message(self, prompt: Prompt, failure: Failure) -> str:
        return redacted(f"{self._who}, on {prompt.row}, {failure}")

    def _warn_once(self, message: str, kind: str | None = None) -> None:
        """The run's logs have every failure."""
        if (kind or message) not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind or message)
            warn(message, every_rank=True)
