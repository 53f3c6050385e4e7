"""One sample's way through an environment, in token ids: what was sampled is never encoded again."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from rlhf.config.schema import EnvConfig
from rlhf.data.chats import IMAGE, as_chat, plain_messages
from rlhf.data.columns import has_prompt
from rlhf.data.special_tokens import added_ids, with_start
from rlhf.data.tables import folded
from rlhf.envs.chat_format import ChatFormat
from rlhf.envs.control_tokens import unescaped
from rlhf.envs.environment import Step
from rlhf.envs.images import PLACEHOLDER, as_logged, with_placeholders
from rlhf.envs.interface import Sampler, UserSide, row_of, tree_of
from rlhf.envs.session import Answer, Opened
from rlhf.envs.spec import ENVIRONMENT_COLUMN, EnvSpec
from rlhf.envs.tools import (
    MAX_CALLS_A_TURN,
    ToolCall,
    no_result_within,
    tool_message,
    uses_of,
    writable,
)
from rlhf.envs.trl_style import with_text_added
from rlhf.errors import UserError
from rlhf.inference.text import decode_after, response_text, visible_text
from rlhf.sandbox.calls import Failure
from rlhf.types import Columns, Images, Messages, Prompt, Request, Sample, ToolUse, Trajectory
from rlhf.utils.seeds import derive_seed

_NO_CHAT = [{"role": "user", "content": ""}]


class EnvironmentEpisode:
    def __init__(
        self, config: EnvConfig, code: EnvSpec, chat: ChatFormat, prompt_limit: int, prompt: Prompt, user: UserSide
    ) -> None:
        self._config, self._code, self._chat, self._prompt_limit = config, code, chat, prompt_limit
        self._prompt, self._user = prompt, user
        self._own_prompt: str | Messages | None = None

    async def open(self) -> Trajectory:
        """Resets the environment, and returns the episode's prompt with no response yet."""
        prompt = self._prompt
        name = self._code.environment_for(prompt.row, prompt.columns)
        rows = copy.deepcopy((row_of(prompt), _row_for_trl(prompt, is_chosen_by_column=name is not None)))
        self._opened: Opened = await self._user("open", name, *rows)
        if self._opened.runs_the_calls and self._opened.tools:
            self._chat.syntax.check()
        try:
            ids, images, self._is_chat = self._first_prompt(self._opened)
        except UserError as error:
            if self._opened.prompt is None:
                raise
            raise Failure(f"returned a prompt from reset that cannot be used: {error}") from None
        if len(ids) > self._prompt_limit:
            raise Failure(f"made a prompt of {len(ids)} tokens; data.max_prompt_tokens allows {self._prompt_limit}.")
        return self._trajectory_from(ids, images)

    def _trajectory_from(self, ids: list[int], images: Images | None) -> Trajectory:
        return Trajectory(ids, [], [], [], "length", tree=None if images else tree_of(self._prompt), images=images)

    def check_template(self) -> None:
        """Raises, after `open`, what the chat template would raise at a second turn."""
        if self._is_chat and self._config.max_turns > 1:
            try:
                self._chat.text_between_turns(self._prompt.row, as_chat("?"), (), follows_calls=False)
            except UserError as error:
                raise UserError(f"{error} If every episode is one turn, set env.max_turns=1.") from None

    async def play(self, request: Request, sample: Sampler) -> Sample:
        so_far, max_tokens = await self.open(), request.sampling.max_tokens
        first_length = len(so_far.prompt_ids)
        forks: list[Trajectory] = []  # the learner takes images only in a prompt, so each new one starts a trajectory
        turns: Messages = []
        uses: list[ToolUse] = []
        rewards: list[float] = []
        by_turn: list[tuple[int, float]] = []
        for turn in range(self._config.max_turns):
            context, seed = so_far.prompt_ids + so_far.response_ids, derive_seed(request.seed, turn)
            room = first_length + max_tokens - len(context)
            sampling = replace(request.sampling, max_tokens=min(room, self._config.turn_tokens or room))
            action = await sample(
                replace(request, prompt_ids=context, sampling=sampling, seed=seed, images=so_far.images)
            )
            so_far = so_far.followed_by(action)
            text = response_text(self._chat.tokenizer, action, stop=())  # a stop string is often the end of a call
            message, calls = self._read(action, text)
            turns.append(message)

            step, used = await self._answer(text, calls)
            uses += used
            if step.reward is not None:
                rewards.append(step.reward)
            by_turn.append((so_far.action_count - 1, step.reward or 0.0))
            if step.done:
                break

            messages, new_images = self._messages_of(step)
            observation = self._observation_text(messages, action, sampling.eos_ids, follows_calls=bool(calls))
            is_last_turn = turn + 1 == self._config.max_turns
            ids, images = self._followed_by(so_far, observation, [] if is_last_turn else new_images)
            if is_last_turn or len(ids) >= first_length + max_tokens:
                so_far = replace(so_far, finish="length")  # an observation that no action follows is left out
                break
            if new_images:
                forks.append(replace(so_far, finish=action.finish))
                so_far = self._trajectory_from(ids, images)
            else:
                so_far = so_far.with_observation(ids[len(context) + len(action.response_ids) :])
            turns += as_logged(messages)

        by_class = await self._user("reward") if self._opened.is_trl_style else {}
        rewards += [value for value in by_class.values() if value is not None]
        reward = sum(rewards) if rewards else None
        whole = _as_one(forks, so_far)
        return Sample(
            so_far,
            index=0,
            text=self._visible_text(whole, request.sampling.eos_ids),
            raw_text=decode_after(self._chat.tokenizer, whole.prompt_ids, whole.response_ids),
            forks=tuple(forks),
            counted_tokens=len(whole.response_ids) if forks else None,
            turns=turns,
            rewards={"environment": reward, **by_class},
            reward=reward,
            placed_rewards=by_turn if self._config.turn_rewards else (),
            own_prompt=self._own_prompt,
            last_turn=text,
            tool_uses=tuple(uses) if self._opened.tools else None,
        )

    def _first_prompt(self, opened: Opened) -> tuple[list[int], Images | None, bool]:
        """Returns the first prompt's ids and images, and whether it is a chat."""
        prompt, chat = self._prompt, self._chat
        content = prompt.content if opened.prompt is None else opened.prompt
        if not has_prompt(content):
            if not opened.added_text:
                raise UserError(
                    f"{prompt.row}: there is no prompt column, nor a prompt from reset. Set data.prompt_key."
                )
            content = _NO_CHAT
        if opened.prompt is None and not opened.tools and not opened.added_text:
            return prompt.ids, prompt.images, bool(prompt.images) or not isinstance(content, str)
        content, given_images = with_placeholders(content)
        if opened.prompt is None and prompt.images:
            content, given_images = (
                _with_places_for(prompt.images, content),
                [file.source for file in prompt.images.files],
            )
        added_text = chat.control.escaped(writable(opened.added_text))
        if isinstance(content, str) and not opened.tools:
            self._own_prompt = unescaped(content + added_text)
            ids = chat.control.ids(chat.prompt_text(prompt.row, content + added_text))
            if not (ids := with_start(ids, added_ids(chat.tokenizer)[0])):
                raise Failure("made an empty prompt.")
            return ids, None, False
        messages = with_text_added(plain_messages(prompt.row, as_chat(content)), added_text)
        if opened.prompt is not None or added_text:
            self._own_prompt = as_logged([message | {"content": unescaped(message["content"])} for message in messages])
        text, files = chat.prompt_text(prompt.row, messages, opened.tools), chat.images.read(prompt.row, given_images)
        return *chat.images.extended([], None, text, files, chat.control.ids), True

    def _read(self, action: Trajectory, text: str) -> tuple[Columns, list[ToolCall]]:
        """The turn as a message, and its calls."""
        if not self._opened.tools:
            return {"role": "assistant", "content": text}, []
        reply = self._chat.read(action, text, self._opened.tools)
        as_written = {} if self._opened.is_trl_style else {"content": text}
        return reply.as_message() | as_written, reply.calls[:MAX_CALLS_A_TURN]

    async def _answer(self, text: str, calls: Sequence[ToolCall]) -> Answer:
        """Asks for the observation. If a plain tool takes its process with it, that is the observation."""
        if not self._code.has_plain_tools:
            return await self._user("answer", text, calls)
        if not calls:
            return Answer(Step(done=True), [])
        try:
            return await self._user("answer", text, calls)
        except Failure as failure:
            fault = no_result_within(self._config.timeout) if failure.is_timeout else f"the tool {failure}"
            return self._all_failed(calls, fault)

    def _all_failed(self, calls: Sequence[ToolCall], fault: str) -> Answer:
        uses = [ToolUse(use.name, has_failed=True) for use in uses_of(calls, self._opened.tools)]
        return Answer(Step([tool_message(call, f"Error: {fault}") for call in calls]), uses)

    def _messages_of(self, step: Step) -> tuple[Messages, list[object]]:
        """Returns an observation's messages, and its images."""
        observation, images = with_placeholders(step.observation)
        messages = plain_messages(f"The environment, on {self._prompt.row}", as_chat(observation))
        if images and not self._is_chat:
            raise UserError(f"{self._prompt.row}: an observation has an image, so the prompt must be a chat.")
        if images and self._config.turn_rewards:
            raise UserError("env.turn_rewards cannot be used with observations that have images. Remove the key.")
        return [message | {"content": writable(message["content"])} for message in messages], images

    def _observation_text(
        self, messages: Messages, action: Trajectory, eos_ids: Sequence[int], follows_calls: bool
    ) -> str:
        chat = self._chat
        if not self._is_chat:
            return chat.joined_text(messages)
        text = chat.text_between_turns(self._prompt.row, chat.control.escaped(messages), eos_ids, follows_calls)
        return text.removeprefix(chat.end_token(action))

    def _followed_by(self, so_far: Trajectory, text: str, new_images: list[object]) -> tuple[list[int], Images | None]:
        """Returns the whole context after an observation, and all of its images."""
        chat, context = self._chat, so_far.prompt_ids + so_far.response_ids
        files = chat.images.read(self._prompt.row, new_images, len(so_far.images.files) if so_far.images else 0)
        return chat.images.extended(context, so_far.images, text, files, chat.control.following_ids)

    def _visible_text(self, trajectory: Trajectory, eos_ids: tuple[int, ...]) -> str:
        """Returns the episode's text without the tokens that end the policy's turns, and those that the template frames
        observations with.
        """
        ids = []
        for token, is_action in zip(trajectory.response_ids, trajectory.action_mask, strict=True):
            hidden = eos_ids if is_action else self._chat.control.special_ids
            if token not in hidden:
                ids.append(token)
        return visible_text(self._chat.tokenizer, trajectory.prompt_ids, ids)


def _as_one(forks: Sequence[Trajectory], last: Trajectory) -> Trajectory:
    """Joins an episode's trajectories, each of which has the one before it in its prompt. It is for the logs."""
    whole, *later = *forks, last
    for trajectory in later:
        observation = trajectory.prompt_ids[len(whole.prompt_ids) + len(whole.response_ids) :]
        whole = whole.with_observation(observation).followed_by(replace(trajectory, experts=None))
    return whole


def _with_places_for(images: Images, content: str | Messages) -> Messages:
    """Returns a row's prompt with a placeholder for each of its images. Those that it does not place go first."""
    messages = [message | {"content": message["content"].replace(IMAGE, PLACEHOLDER)} for message in as_chat(content)]
    if not any(PLACEHOLDER in message["content"] for message in messages):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = PLACEHOLDER * len(images.files) + first["content"]
    return messages


def _row_for_trl(prompt: Prompt, is_chosen_by_column: bool) -> Columns:
    row = prompt.columns | {"prompt": prompt.content if has_prompt(prompt.content) else _NO_CHAT}
    return {name: value for name, value in row.items() if not is_chosen_by_column or folded(name) != ENVIRONMENT_COLUMN}
