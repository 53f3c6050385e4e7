"""One episode of the user's own agent, which calls the policy through the endpoint."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import takewhile

from rlhf.config.schema import EnvConfig
from rlhf.envs.agent_history import History, prompt_text
from rlhf.envs.chat_format import ChatFormat
from rlhf.envs.endpoint import Endpoint
from rlhf.envs.interface import Sampler, UserSide, row_of, tree_of
from rlhf.envs.openai_format import MODEL_NAME, ChatRequest, Choice, Completion, FinishReason, RequestError
from rlhf.envs.replies import Reply
from rlhf.envs.tools import BARE_CALL, uses_of
from rlhf.errors import UserError
from rlhf.inference.text import decode_after, response_text
from rlhf.rewards.scores import redacted_extras
from rlhf.sandbox.calls import Failure, Interrupted
from rlhf.types import Messages, Prompt, Request, Sample, Sampling, ToolUse, Trajectory
from rlhf.utils.seeds import derive_seed

_MOST_CHARS_A_TOKEN = 128  # a longer text is refused without being tokenized
_ENDLESS = (
    "had not ended {:g} s (env.timeout) after its last reply. It has spent rollout.max_tokens, so it should stop at "
    "an empty reply whose finish_reason is length."
)
_NO_TOKENS_LEFT = Choice(Reply("", "", []), "length", 0)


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
        user: UserSide,
        warn_once: Callable[[str], None],
    ) -> None:
        self._config, self._chat, self._max_length = config, chat, max_length
        self._request, self._sample, self._user, self._warn_once = request, sample, user, warn_once
        self._history, self._budget = History(chat), TokenBudget(request.sampling.max_tokens)
        self._choices_asked = 0
        self._running: set[asyncio.Future[list[Trajectory | None]]] = set()
        self._turns: Messages = []
        self._uses: list[ToolUse] | None = None
        self._last_text, self._last_raw_text, self._has_run_out = "", "", False

    async def play(self, prompt: Prompt, endpoint: Endpoint) -> Sample:
        await self._user("open", None, {}, {})
        with endpoint.key_for(self._complete) as key:
            row = copy.deepcopy(row_of(prompt))
            offered = {"row": row, "base_url": endpoint.url, "api_key": key, "model": MODEL_NAME}
            try:
                reward, metrics = await self._user("run_agent", offered)
            except Failure as failure:
                if failure.is_timeout and self._has_run_out:
                    raise Failure(_ENDLESS.format(self._config.timeout)) from None
                raise
            finally:
                for unanswered in self._running:
                    unanswered.cancel()
        if not self._turns:
            self._warn_once(
                "an episode has ended without a reply from the policy, so it trains nothing. Episodes share a process, "
                "so each must give base_url and api_key to a client of its own, and not to a global."
            )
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
            counted_tokens=sum(trajectory.action_count for trajectory in (*forks, last)),
            tool_uses=None if self._uses is None else tuple(self._uses),
        )

    async def _complete(self, asked: ChatRequest) -> Completion:
        """Nothing is recorded of a call that is cancelled, since the agent never sees its reply."""
        for name in _ignored(asked, self._request.sampling):
            self._warn_once(f"the agent sets {name}, which is ignored: what is sampled follows the run's config alone.")
        text, request = self._request_of(asked)
        sampling = asyncio.ensure_future(self._sample_choices(asked, request))
        self._running.add(sampling)
        try:
            await asyncio.wait([sampling])
        finally:
            self._running.discard(sampling)
            sampling.cancel()
        if sampling.cancelled():
            raise RequestError("The episode has ended.", 401, "invalid_api_key")
        actions = sampling.result()

        if self._turns and any(actions):  # the first call's messages are the episode's prompt
            added = list(takewhile(lambda message: message.role != "assistant", reversed(asked.messages)))
            self._turns += [message.as_a_turn(asked.messages) for message in reversed(added)]
        if asked.tools and self._uses is None:
            self._uses = []
        if not all(actions):
            self._has_run_out = True
            self._warn_once(
                "a call of the agent got an empty reply, since its episode had spent rollout.max_tokens. "
                "Raise that, or give each call a max_tokens."
            )
        choices = [self._choice(asked, text, action) if action else _NO_TOKENS_LEFT for action in actions]
        return Completion(choices, len(request.prompt_ids))

    async def _sample_choices(self, asked: ChatRequest, request: Request) -> list[Trajectory | None]:
        """env.timeout does not run meanwhile. Only a reply with tokens restarts it, so that no loop is endless."""
        actions: list[Trajectory | None] = []
        try:
            await self._tell("agent_waits")
            actions = await asyncio.gather(*(self._sample_choice(asked, request) for _ in range(asked.n or 1)))
            return actions
        finally:
            await self._tell("agent_goes_on", any(actions))

    async def _tell(self, method: str, *arguments: object) -> None:
        with suppress(Failure, Interrupted):  # `run_agent` raises the same
            await self._user(method, *arguments)

    def _request_of(self, asked: ChatRequest) -> tuple[str, Request]:
        """Returns a call's text after the chat template, and the episode's request with that as its prompt."""
        try:
            text = prompt_text(self._chat, asked)
            if len(text) <= _MOST_CHARS_A_TOKEN * self._max_length:
                ids, images = self._history.context_of(text, self._chat.images.read("messages", asked.image_urls))
                if 0 < len(ids) < self._max_length:
                    return text, replace(self._request, prompt_ids=ids, images=images)
        except UserError as error:
            raise RequestError(str(error), param="messages") from None
        raise RequestError(
            f"This model's maximum context length is {self._max_length} tokens, and the messages leave no room for a "
            "reply. Shorten them, or raise data.max_prompt_tokens.",
            code="context_length_exceeded",
            param="messages",
        )

    async def _sample_choice(self, asked: ChatRequest, request: Request) -> Trajectory | None:
        """Samples one choice of a call, or returns None if the episode has no tokens left."""
        seed, self._choices_asked = derive_seed(self._request.seed, self._choices_asked), self._choices_asked + 1
        room = self._max_length - len(request.prompt_ids)
        limits = asked.max_completion_tokens, asked.max_tokens, self._config.turn_tokens, room
        fair_share = max(self._budget.left // (asked.n or 1), 1)  # or the first choice could leave the others nothing
        async with self._budget.reserved(min(limit for limit in (*limits, fair_share) if limit)) as tokens:
            if not tokens:
                return None
            sampling = replace(self._request.sampling, max_tokens=tokens, stop=self._stop_strings(asked))
            action = await self._sample(replace(request, sampling=sampling, seed=seed))
            self._budget.left -= action.action_count
        return action

    def _stop_strings(self, asked: ChatRequest) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._request.sampling.stop + asked.stop_strings))

    def _choice(self, asked: ChatRequest, text: str, action: Trajectory) -> Choice:
        """Records the reply too. `text` is its prompt."""
        self._history.add(text, action)
        self._last_text = response_text(self._chat.tokenizer, action, self._stop_strings(asked))
        self._last_raw_text = decode_after(self._chat.tokenizer, action.prompt_ids, action.response_ids)
        reply = self._reply_of(asked, action, self._last_text)
        self._turns.append(reply.as_message())
        reason: FinishReason = "length" if action.finish == "length" else "tool_calls" if reply.calls else "stop"
        return Choice(reply, reason, action.action_count)

    def _reply_of(self, asked: ChatRequest, action: Trajectory, text: str) -> Reply:
        """A turn whose calls are malformed or cut off is given to the agent as text."""
        without_calls = self._chat.read(action, text, tools=())
        if not asked.tools or asked.tool_choice == "none" or action.finish == "length":
            return without_calls
        reply = self._chat.read(action, text, asked.schemas)
        uses = uses_of(reply.calls, asked.schemas)
        if BARE_CALL.match(without_calls.content) and all(use.has_failed for use in uses):  # it is an answer in JSON
            return without_calls
        self._uses = [*(self._uses or ()), *uses]
        if any(call.fault for call in reply.calls):
            return without_calls
        return reply._replace(calls=reply.calls[:1]) if asked.parallel_tool_calls is False else reply


def _ignored(asked: ChatRequest, sampling: Sampling) -> Iterator[str]:
    """The settings that would change what is sampled, which the loss could not follow."""
    given = asked.model_extra or {}
    harmless: dict[str, object] = {
        **{name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")},
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs"), 0),
        **{name: {} for name in ("logit_bias", "chat_template_kwargs")},
        **dict.fromkeys(("seed", "reasoning_effort", "functions")),
        "response_format": {"type": "text"},
    }
    yield from (name for name, value in harmless.items() if given.get(name) not in (None, value))
    if asked.tool_choice not in (None, "auto", "none"):
        yield "tool_choice"
