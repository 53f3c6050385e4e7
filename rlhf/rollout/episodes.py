"""One sample's way through an environment, in token ids: what was sampled is never encoded again."""

import asyncio
import copy
import json
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rlhf.config.schema import Config
from rlhf.data.chats import as_chat, is_messages, plain_messages
from rlhf.data.prompts import encode
from rlhf.data.tables import folded
from rlhf.data.text import check_characters
from rlhf.engines.text import decode_after, response_text, sample_of, visible_text
from rlhf.environment import Environment, Step, ToolEnvironment, called
from rlhf.errors import UserError
from rlhf.local_imports import code_used_by
from rlhf.seeds import derive_seed
from rlhf.types import MAX_REWARD, Columns, Messages, Prompt, Request, Sample, Tokenizer, Trajectory
from rlhf.user_code import identity, import_named, where

# An episode yields what it waits for, a request to the engine or a call to the environment, and is sent the outcome.
Episode = Generator[Request | Future[object], Any, Sample]
_TURN_PLACEHOLDER = "\u2063turn\u2063"  # stands for the policy's words in a chat that is only rendered
_TOOLS_IN_WORDS = (
    "You can call these tools:\n{}\nTo call one, write "
    '<tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}</tool_call>'
)


def single_turn(tokenizer: Tokenizer, request: Request) -> Episode:
    trajectory = yield request
    return sample_of(tokenizer, trajectory, 0, request.sampling.stop)


class _Opening(NamedTuple):
    """The prompt of an episode's first turn."""

    ids: list[int]
    is_chat: bool


class Episodes:
    """Starts an episode in a new environment each time that it is called."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, factory: Callable[[], Environment] | None, prompt_tokens: int
    ) -> None:
        self._config, self._tokenizer, self._prompt_tokens = config.env, tokenizer, prompt_tokens
        self._template_kwargs = config.data.chat_template_kwargs
        self._has_seen_a_chat = False
        if config.env.tools and not factory:
            functions = [import_named("env.tools", spec) for spec in config.env.tools]
            self._factory: Callable[[], Environment] = partial(ToolEnvironment, functions, config.env.timeout)
            self.identity = ", ".join(map(identity, functions))
            self.uses = [code_used_by(spec) for spec in config.env.tools]
        else:
            self.uses = [code_used_by(factory or config.env.path)]
            factory = factory or import_named("env.path", str(config.env.path))
            self._factory = partial(factory, **config.env.kwargs)
            self.identity = identity(factory)
        self._special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def try_on(self, prompt: Prompt, request: Request) -> None:
        """Runs an episode up to its first turn, so that a mistake shows before any model has loaded."""
        episode = self(prompt, request)
        awaited = next(episode)
        while isinstance(awaited, Future):
            awaited = episode.send(awaited.result())
        if self._config.max_turns > 1 and self._has_seen_a_chat:
            try:
                self._observation_ids(prompt, as_chat("?"), True, Trajectory(prompt.ids, [], [], [], "length"))
            except UserError as error:
                raise UserError(f"{error} If every episode is one turn, set env.max_turns=1.") from None

    def __call__(self, prompt: Prompt, request: Request) -> Episode:
        environment = yield self._call(prompt, self._factory)
        first_observation = yield self._call(prompt, environment.reset, _row_for_reset(prompt))
        opening = self._opening(prompt, first_observation, getattr(environment, "tools", ()))
        self._has_seen_a_chat |= opening.is_chat

        max_tokens = request.sampling.max_tokens
        so_far = Trajectory(opening.ids, [], [], [], "length")
        turns: Messages = []
        rewards: list[float] = []
        for turn in range(self._config.max_turns):
            room = max_tokens - len(so_far.response_ids)
            sampling = replace(request.sampling, max_tokens=min(room, self._config.turn_tokens or room))
            context, seed = opening.ids + so_far.response_ids, derive_seed(request.seed, turn)
            action = yield replace(request, prompt_ids=context, sampling=sampling, seed=seed)
            so_far = so_far.followed_by(action)
            text = response_text(self._tokenizer, action, stop=())  # a stop string is often the end of a tool call
            turns.append({"role": "assistant", "content": text})

            returned = yield self._call(prompt, environment.step, text)
            step = _checked_step(prompt, returned)
            if step.reward is not None:
                rewards.append(float(step.reward))
            if step.done:
                break

            messages = plain_messages(f"The environment, on {prompt.row}", as_chat(step.observation))
            ids = self._observation_ids(prompt, messages, opening.is_chat, action)
            if turn + 1 == self._config.max_turns or len(so_far.response_ids) + len(ids) >= max_tokens:
                so_far = replace(so_far, finish="length")  # an observation that no action follows is left out
                break
            so_far = _with_observation(so_far, ids)
            turns += messages

        text = self._visible_text(so_far, request.sampling.eos_ids)
        raw_text = decode_after(self._tokenizer, opening.ids, so_far.response_ids)
        reward = sum(rewards) if rewards else None
        return Sample(so_far, 0, text, raw_text, turns, {"environment": reward}, reward=reward)

    def _visible_text(self, trajectory: Trajectory, eos_ids: tuple[int, ...]) -> str:
        """Without the tokens that end the policy's turns, and those that the template frames observations with."""
        ids = []
        for token, is_action in zip(trajectory.response_ids, trajectory.action_mask, strict=True):
            hidden = eos_ids if is_action else self._special_ids
            if token not in hidden:
                ids.append(token)
        return visible_text(self._tokenizer, trajectory.prompt_ids, ids)

    def _call(self, prompt: Prompt, function: Callable[..., object], *arguments: object) -> Future[object]:
        """Starts the user's function in the background."""

        async def with_time_limit() -> object:
            try:
                async with asyncio.timeout(self._config.timeout + 1) as limit:  # a tool's own limit comes first
                    return await called(function, *arguments)
            except UserError:
                raise
            except Exception as error:
                if limit.expired():
                    fault = f"did not answer within {self._config.timeout:g} s (env.timeout)."
                else:
                    fault = f"raised {where(error)}"
                raise UserError(f"The environment, on {prompt.row}, {fault}") from None

        return asyncio.run_coroutine_threadsafe(with_time_limit(), self._loop)

    def _opening(self, prompt: Prompt, from_reset: str | Messages | None, tools: Sequence[Any]) -> _Opening:
        content = prompt.content if from_reset is None else from_reset
        if not _is_text_or_chat(content):
            raise UserError(
                f"The environment's reset, on {prompt.row}, returned {from_reset!r:.60}, which is no prompt. "
                "Return a string, a list of messages, or None for the row's own prompt."
            )
        if from_reset is None and not tools:
            return _Opening(prompt.ids, is_chat=not isinstance(content, str))

        if isinstance(content, str) and not tools:
            opening = _Opening(encode(self._tokenizer, content, prompt.row, self._template_kwargs)[1], is_chat=False)
        else:
            chat = plain_messages(prompt.row, as_chat(content))
            opening = _Opening(self._chat_ids(prompt, chat, tools), is_chat=True)
        if len(opening.ids) > self._prompt_tokens:
            raise UserError(
                f"{prompt.row}: the environment's prompt has {len(opening.ids)} tokens; "
                f"data.max_prompt_tokens allows {self._prompt_tokens}."
            )
        return opening

    def _chat_ids(self, prompt: Prompt, chat: Messages, tools: Sequence[Any]) -> list[int]:
        without_tools = encode(self._tokenizer, chat, prompt.row, self._template_kwargs)[1]
        if not tools:
            return without_tools
        with_tools = encode(self._tokenizer, chat, prompt.row, self._template_kwargs | {"tools": list(tools)})[1]
        if with_tools != without_tools:
            return with_tools
        # The template has no place for tools, so the first message describes them.
        description = _TOOLS_IN_WORDS.format("\n".join(json.dumps(tool["function"]) for tool in tools))
        first = chat[0] | {"content": f"{description}\n\n{chat[0]['content']}"}
        return encode(self._tokenizer, [first, *chat[1:]], prompt.row, self._template_kwargs)[1]

    def _observation_ids(self, prompt: Prompt, messages: Messages, is_chat: bool, action: Trajectory) -> list[int]:
        """What the template puts between the policy's words and its next turn, found on a stand-in for the past."""
        text = "".join(str(message["content"]) for message in messages)
        check_characters(prompt.row, "the environment's observation", text)
        if is_chat:
            past = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN_PLACEHOLDER}]
            try:
                text = encode(self._tokenizer, past + messages, prompt.row, self._template_kwargs)[0]
            except UserError:  # the template lacks the messages' role, such as "tool"
                text = encode(self._tokenizer, past + as_chat(text or "."), prompt.row, self._template_kwargs)[0]
            if _TURN_PLACEHOLDER not in text:
                raise UserError("The chat template drops earlier assistant turns, so it cannot serve an environment.")
            text = text.partition(_TURN_PLACEHOLDER)[2]
            if action.finish == "eos":
                text = text.removeprefix(self._tokenizer.decode(action.response_ids[-1:]))
        return self._tokenizer.encode(text, add_special_tokens=False)


def episodes_for(
    config: Config, tokenizer: Tokenizer, factory: Callable[[], Environment] | None, prompt_tokens: int
) -> Episodes | None:
    """None if the run has no environment."""
    has_environment = factory or config.env.path or config.env.tools
    return Episodes(config, tokenizer, factory, prompt_tokens) if has_environment else None


def _row_for_reset(prompt: Prompt) -> Columns:
    """A copy, which the environment may change. Each column is also under its name in lower case."""
    in_lower_case = {folded(name): value for name, value in prompt.columns.items()}
    return copy.deepcopy(in_lower_case | prompt.columns | {"prompt": prompt.content, "answer": prompt.answer})


def _with_observation(so_far: Trajectory, ids: list[int]) -> Trajectory:
    return replace(so_far, response_ids=so_far.response_ids + ids, action_mask=so_far.action_mask + [False] * len(ids))


def _is_text_or_chat(value: object) -> bool:
    return isinstance(value, str) or (bool(value) and is_messages(value))


def _checked_step(prompt: Prompt, returned: object) -> Step:
    if isinstance(returned, tuple) and len(returned) == 3:
        observation, reward, done = returned
        is_finite = reward is None or (hasattr(reward, "__float__") and abs(float(reward)) <= MAX_REWARD)
        if is_finite and (done or _is_text_or_chat(observation)):
            return Step(observation, reward, done)
    wanted = "Step(text or messages, finite reward, done)"
    raise UserError(f"The environment's step, on {prompt.row}, returned {returned!r:.80}, not {wanted}.")
