"""One sample's way through an environment, in token ids: what was sampled is never encoded again."""

import asyncio
import copy
import json
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.config.schema import Config
from rlhf.data.chats import as_chat, is_messages, plain_messages
from rlhf.data.prompts import encode
from rlhf.data.tables import folded
from rlhf.data.text import check_characters
from rlhf.engines.text import decode_after, response_text, sample_of, visible_text
from rlhf.environment import Step, ToolEnvironment, called
from rlhf.errors import UserError
from rlhf.local_imports import code_used_by
from rlhf.seeds import derive_seed
from rlhf.types import MAX_REWARD, Messages, Prompt, Request, Sample, Tokenizer, Trajectory
from rlhf.user_code import identity, import_named, where

# It yields what it waits for, and is sent the outcome.
Episode = Generator[Request | Future[Any], Any, Sample]
_MARK = "\u2063turn\u2063"
_TOOLS_IN_WORDS = (
    "You can call these tools:\n{}\nTo call one, write "
    '<tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}</tool_call>'
)


def single_turn(tokenizer: Tokenizer, _: Prompt, request: Request) -> Episode:
    return sample_of(tokenizer, (yield request), 0, request.sampling.stop)


class Episodes:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, factory: Callable[[], Any] | None, prompt_tokens: int
    ) -> None:
        self._config, self._tokenizer, self._prompt_tokens = config.env, tokenizer, prompt_tokens
        self._template_kwargs, self._has_seen_a_chat = config.data.chat_template_kwargs, False
        if config.env.tools and not factory:
            functions = [import_named("env.tools", spec) for spec in config.env.tools]
            self._factory: Callable[[], Any] = partial(ToolEnvironment, functions, config.env.timeout)
            self.identity = ", ".join(map(identity, functions))
            self.uses = [code_used_by(spec) for spec in config.env.tools]
        else:
            self.uses = [code_used_by(factory or config.env.path)]
            factory = factory or import_named("env.path", str(config.env.path))
            self._factory, self.identity = partial(factory, **config.env.kwargs), identity(factory)
        self._special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def try_on(self, prompt: Prompt, request: Request) -> None:
        """Up to the first turn, so that a mistake shows before any model has loaded."""
        episode = self(prompt, request)
        waited = next(episode)
        while isinstance(waited, Future):
            waited = episode.send(waited.result())
        if self._config.max_turns > 1 and self._has_seen_a_chat:
            try:
                self._observed(prompt, as_chat("?"), True, Trajectory(prompt.ids, [], [], [], "length"))
            except UserError as error:
                raise UserError(f"{error} If every episode is one turn, set env.max_turns=1.") from None

    def __call__(self, prompt: Prompt, request: Request) -> Episode:
        environment = yield self._start(prompt, self._factory)
        in_lower_case = {folded(name): value for name, value in prompt.columns.items()}
        row = copy.deepcopy(in_lower_case | prompt.columns | {"prompt": prompt.content, "answer": prompt.answer})
        given = yield self._start(prompt, environment.reset, row)
        is_chat, start = self._opening(prompt, given, getattr(environment, "tools", ()))
        self._has_seen_a_chat |= is_chat
        whole, turns, rewards = Trajectory(start, [], [], [], "length"), list[dict[str, Any]](), []
        for turn in range(self._config.max_turns):
            room = request.sampling.max_tokens - len(whole.response_ids)
            sampling = replace(request.sampling, max_tokens=min(room, self._config.turn_tokens or room))
            seed = derive_seed(request.seed, turn)
            action = yield Request(start + whole.response_ids, sampling, seed, request.logprobs)
            whole = _with_action(whole, action)
            text = response_text(self._tokenizer, action, stop=())  # a stop string is often the end of a call
            turns.append({"role": "assistant", "content": text})
            step = _checked(prompt, (yield self._start(prompt, environment.step, text)))
            rewards += [] if step.reward is None else [float(step.reward)]
            if step.done:
                break
            messages = plain_messages(f"The environment, on {prompt.row}", as_chat(step.observation))
            ids = self._observed(prompt, messages, is_chat, action)
            if turn + 1 == self._config.max_turns or len(whole.response_ids) + len(ids) >= request.sampling.max_tokens:
                whole = replace(whole, finish="length")  # an observation that nothing follows is left out
                break
            whole, turns = _with_observation(whole, ids), turns + messages
        text, raw = (
            self._text(whole, request.sampling.eos_ids),
            decode_after(self._tokenizer, start, whole.response_ids),
        )
        reward = sum(rewards) if rewards else None
        return Sample(whole, 0, text, raw, turns, {"environment": reward}, reward=reward)

    def _text(self, whole: Trajectory, eos_ids: tuple[int, ...]) -> str:
        """Without the tokens that end the policy's turns, and those that the template frames observations with."""
        pairs = zip(whole.response_ids, whole.action_mask, strict=True)
        ids = [token for token, is_action in pairs if token not in (eos_ids if is_action else self._special_ids)]
        return visible_text(self._tokenizer, whole.prompt_ids, ids)

    def _start(self, prompt: Prompt, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        async def guarded() -> Any:
            try:
                async with asyncio.timeout(self._config.timeout + 1) as limit:  # a tool's own limit comes first
                    return await called(function, *arguments)
            except UserError:
                raise
            except Exception as error:
                late = f"did not answer within {self._config.timeout:g} s (env.timeout)."
                fault = late if limit.expired() else f"raised {where(error)}"
                raise UserError(f"The environment, on {prompt.row}, {fault}") from None

        return asyncio.run_coroutine_threadsafe(guarded(), self._loop)

    def _opening(self, prompt: Prompt, given: Any, tools: Any) -> tuple[bool, list[int]]:
        content: Any = prompt.content if given is None else given
        if not (isinstance(content, str) or (content and is_messages(content))):
            raise UserError(f"The environment's reset, on {prompt.row}, returned {given!r:.60}, which is no prompt.")
        if given is None and not tools:
            return not isinstance(content, str), prompt.ids
        content = as_chat(content) if tools else content
        content = content if isinstance(content, str) else plain_messages(prompt.row, content)
        rendered = partial(encode, self._tokenizer, place=prompt.row)
        ids = rendered(content, template_kwargs=self._template_kwargs | ({"tools": list(tools)} if tools else {}))[1]
        if tools and ids == rendered(content, template_kwargs=self._template_kwargs)[1]:  # the template ignores them
            words = _TOOLS_IN_WORDS.format("\n".join(json.dumps(tool["function"]) for tool in tools))
            first = content[0] | {"content": f"{words}\n\n{content[0]['content']}"}
            ids = rendered([first, *content[1:]], template_kwargs=self._template_kwargs)[1]
        if len(ids) > self._prompt_tokens:
            raise UserError(
                f"{prompt.row}: the environment's prompt has {len(ids)} tokens; "
                f"data.max_prompt_tokens allows {self._prompt_tokens}."
            )
        return not isinstance(content, str), ids

    def _observed(self, prompt: Prompt, messages: Messages, is_chat: bool, action: Trajectory) -> list[int]:
        """What the template puts between the policy's words and its next turn, found on a stand-in for the past."""
        text = "".join(str(message["content"]) for message in messages)
        check_characters(prompt.row, "the environment's observation", text)
        if is_chat:
            past = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            try:
                text = encode(self._tokenizer, past + messages, prompt.row, self._template_kwargs)[0]
            except UserError:  # it has no such role
                text = encode(self._tokenizer, past + as_chat(text or "."), prompt.row, self._template_kwargs)[0]
            if _MARK not in text:
                raise UserError("The chat template drops earlier assistant turns, so it cannot serve an environment.")
            text = text.partition(_MARK)[2]
            if action.finish == "eos":
                text = text.removeprefix(self._tokenizer.decode(action.response_ids[-1:]))
        return self._tokenizer.encode(text, add_special_tokens=False)


def _with_action(whole: Trajectory, action: Trajectory) -> Trajectory:
    return Trajectory(
        prompt_ids=whole.prompt_ids,
        response_ids=whole.response_ids + action.response_ids,
        action_mask=whole.action_mask + [True] * len(action.response_ids),
        logprobs=whole.logprobs + action.logprobs,
        finish=action.finish,
        versions=whole.versions + action.versions,
    )


def _with_observation(whole: Trajectory, ids: list[int]) -> Trajectory:
    return replace(whole, response_ids=whole.response_ids + ids, action_mask=whole.action_mask + [False] * len(ids))


def _checked(prompt: Prompt, given: Any) -> Step:
    if isinstance(given, tuple) and len(given) == 3:
        observation, reward, done = given
        is_readable = done or isinstance(observation, str) or (observation and is_messages(observation))
        if is_readable and (reward is None or (hasattr(reward, "__float__") and abs(float(reward)) <= MAX_REWARD)):
            return Step(*given)
    wanted = "Step(text or messages, finite reward, done)"
    raise UserError(f"The environment's step, on {prompt.row}, returned {given!r:.80}, not {wanted}.")
