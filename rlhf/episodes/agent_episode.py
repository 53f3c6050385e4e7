"""One episode of the user's own agent, which calls the policy through the endpoint."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import takewhile

from rlhf.config.schema import EnvConfig
from rlhf.engines.text import decode_after, response_text
from rlhf.episodes.agent_history import History, prompt_text
from rlhf.episodes.chat_format import ChatFormat
from rlhf.episodes.endpoint import Endpoint
from rlhf.episodes.interface import Sampler, UserSide, row_of, tree_of
from rlhf.episodes.openai_format import MODEL_NAME, ChatRequest, Choice, Completion, FinishReason, RequestError
from rlhf.episodes.replies import Reply
from rlhf.episodes.user_loop import POLL_SECONDS
from rlhf.errors import UserError
from rlhf.rewards.scores import redacted_extras
from rlhf.seeds import derive_seed
from rlhf.tools import BARE_CALL, uses_of
from rlhf.types import Messages, Prompt, Request, Sample, Sampling, ToolUse, Trajectory

_MOST_CHARS_A_TOKEN = 128  # a longer text is refused without being tokenized


class TokenBudget:
    """What one episode may still sample. Calls that run at once must not together pass it."""

    def __init__(self, tokens: int) -> None:
        self.left, self._reserved = tokens, 0
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def reserved(self, wanted: int) -> AsyncIterator[int]:
        """Yields how many tokens a call may sample. It waits for other calls rather than be cut short by them."""
        async with self._changed:
            await self._changed.wait_for(lambda: not self._reserved or wanted <= self.left - self._reserved)
            tokens = min(wanted, self.left)
            self._reserved += tokens
        try:
            yield tokens
        finally:
            async with self._changed:
                self._reserved -= tokens
                self._changed.notify_all()


class AgentEpisode:
    def __init__(
        self,
        config: EnvConfig,
        chat: ChatFormat,
        max_length: int,
        request: Request,
        sample: Sampler,
        warn_once: Callable[[str], None],
    ) -> None:
        self._config, self._chat, self._max_length = config, chat, max_length
        self._request, self._sample, self._warn_once = request, sample, warn_once
        self._history, self._budget = History(chat), TokenBudget(request.sampling.max_tokens)
        self._choices_asked = 0
        self._running: set[asyncio.Future[Choice]] = set()
        self._last_sampled = time.monotonic()
        self._turns: Messages = []
        self._uses: list[ToolUse] | None = None
        self._last_text, self._last_raw_text, self._has_run_out = "", "", False

    async def play(self, prompt: Prompt, user: UserSide, endpoint: Endpoint) -> Sample:
        await user("open", None, {}, {})
        with endpoint.key_for(self._complete) as key:
            row = copy.deepcopy(row_of(prompt))
            offered = {"row": row, "base_url": endpoint.url, "api_key": key, "model": MODEL_NAME}
            reward, metrics = await self._run_agent(user, offered)
        *forks, last = self._history.trajectories(tree_of(prompt)) or [Trajectory(prompt.ids, [], [], [], "eos")]
        return Sample(
            replace(last, finish="length") if self._has_run_out else last,
            index=0,
            text=self._last_text,
            raw_text=self._last_raw_text,
            turns=self._turns,
            rewards={"environment": reward},
            extras=redacted_extras({f"agent/{name}": value for name, value in metrics.items()}),
            reward=reward,
            forks=tuple(forks),
            last_turn=self._last_text,
            counted_tokens=self._request.sampling.max_tokens - self._budget.left,
            tool_uses=None if self._uses is None else tuple(self._uses),
        )

    async def _run_agent(self, user: UserSide, offered: Mapping[str, object]) -> tuple[float | None, dict[str, object]]:
        """env.timeout counts only the time in which the agent does not wait for the policy."""
        running = asyncio.ensure_future(user("run_agent", offered))
        self._last_sampled = time.monotonic()
        try:
            while not (await asyncio.wait([running], timeout=POLL_SECONDS))[0]:
                if not self._running and time.monotonic() - self._last_sampled > self._config.timeout:
                    telling = asyncio.ensure_future(user("time_out_agent"))
                    await asyncio.gather(running, telling, return_exceptions=True)
            return running.result()
        finally:
            for unfinished in (running, *self._running):  # a reply that the agent has not waited for is not trained on
                unfinished.cancel()

    async def _complete(self, asked: ChatRequest) -> Completion:
        for name in _ignored(asked, self._request.sampling):
            self._warn_once(f"the agent sets {name}, which is ignored: sampling follows the run's rollout keys.")
        text, ids = self._prompt_of(asked)
        if self._turns:  # the first call's messages are the episode's prompt
            news = list(takewhile(lambda message: message.role != "assistant", reversed(asked.messages)))
            self._turns += [message.as_a_turn(asked.messages) for message in reversed(news)]
        if asked.tools and self._uses is None:
            self._uses = []
        choices = [asyncio.ensure_future(self._choice(asked, text, ids)) for _ in range(asked.n or 1)]
        self._running.update(choices)
        await asyncio.wait(choices)
        self._running.difference_update(choices)
        if any(choice.cancelled() for choice in choices):
            raise RequestError("The episode has ended.", 401, "invalid_api_key")
        return Completion([choice.result() for choice in choices], len(ids))

    def _prompt_of(self, asked: ChatRequest) -> tuple[str, list[int]]:
        try:
            text = prompt_text(self._chat, asked)
        except UserError as error:
            raise RequestError(str(error), param="messages") from None
        if len(text) <= _MOST_CHARS_A_TOKEN * self._max_length:
            ids = self._history.ids_of(text)
            if 0 < len(ids) < self._max_length:
                return text, ids
        raise RequestError(
            f"This model's maximum context length is {self._max_length} tokens, and the messages leave no room for a "
            "reply. Shorten them, or raise data.max_prompt_tokens.",
            code="context_length_exceeded",
            param="messages",
        )

    async def _choice(self, asked: ChatRequest, text: str, ids: list[int]) -> Choice:
        seed, self._choices_asked = derive_seed(self._request.seed, self._choices_asked), self._choices_asked + 1
        limits = asked.max_completion_tokens, asked.max_tokens, self._config.turn_tokens, self._max_length - len(ids)
        stop = tuple(dict.fromkeys(self._request.sampling.stop + asked.stop_strings))
        async with self._budget.reserved(min(limit for limit in limits if limit)) as tokens:
            if not tokens:
                self._has_run_out = True
                return Choice(Reply("", "", []), "length", 0)
            sampling = replace(self._request.sampling, max_tokens=tokens, stop=stop)
            action = await self._sample(replace(self._request, prompt_ids=ids, sampling=sampling, seed=seed))
            self._budget.left -= action.action_count
        self._history.add(text, action)
        self._last_sampled = time.monotonic()
        self._last_text = response_text(self._chat.tokenizer, action, stop)
        self._last_raw_text = decode_after(self._chat.tokenizer, ids, action.response_ids)
        reply = self._reply_of(asked, action, self._last_text)
        self._turns.append(reply.as_message())
        reason: FinishReason = "length" if action.finish == "length" else "tool_calls" if reply.calls else "stop"
        return Choice(reply, reason, action.action_count)

    def _reply_of(self, asked: ChatRequest, action: Trajectory, text: str) -> Reply:
        """A turn whose calls are malformed or cut off is given to the agent as text."""
        as_text = self._chat.read(action, text, tools=())
        if not asked.tools or asked.tool_choice == "none" or action.finish == "length":
            return as_text
        reply = self._chat.read(action, text, asked.schemas)
        uses = uses_of(reply.calls, asked.schemas)
        if BARE_CALL.match(as_text.content) and all(use.has_failed for use in uses):  # it is an answer in JSON
            return as_text
        self._uses = [*(self._uses or ()), *uses]
        if any(call.fault for call in reply.calls):
            return as_text
        return reply._replace(calls=reply.calls[:1]) if asked.parallel_tool_calls is False else reply


def _ignored(asked: ChatRequest, sampling: Sampling) -> Iterator[str]:
    """The settings that would change what is sampled, which the loss could not follow."""
    given = asked.model_extra or {}
    as_it_is: dict[str, object] = {
        **{name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")},
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs"), 0),
        **{name: {} for name in ("logit_bias", "chat_template_kwargs")},
        **dict.fromkeys(("seed", "reasoning_effort", "functions")),
        "response_format": {"type": "text"},
    }
    yield from (name for name, value in as_it_is.items() if given.get(name) not in (None, value))
    if asked.tool_choice not in (None, "auto", "none"):
        yield "tool_choice"
