"""An example's tokens, and which of them are trained."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

from rlhf.config.schema import DataConfig
from rlhf.data import chats, reward_text
from rlhf.data.columns import Row
from rlhf.data.images import ImageReader
from rlhf.data.prompts import (
    refuse_dropped_calls,
    refuse_images,
    render_turns,
    render_whole,
    template_variables,
    text_of,
)
from rlhf.data.special_tokens import added_ids, with_start
from rlhf.data.text import check_characters
from rlhf.data.turn_text import turn_text
from rlhf.errors import UserError
from rlhf.types import Columns, Images, Messages, Tokenizer, Trajectory

_MOST_CHARS_A_TOKEN = 64  # a text that is longer than this allows is not tokenized, which would take gigabytes


class TooLong(Exception):
    """A text is so far over the limit that it was not tokenized."""


class ExampleEncoder:
    """Gives the trajectories of each of a row's replies. A reply with nothing to train on has none."""

    def __init__(
        self, tokenizer: Tokenizer, config: DataConfig, limit: int, end_ids: Collection[int], reader: ImageReader | None
    ) -> None:
        self._tokenizer, self._config, self._limit, self._reader = tokenizer, config, limit, reader
        self._start_ids, self._end_ids = added_ids(tokenizer)[0], set(end_ids)
        self._end_texts = tuple(tokenizer.decode([token]) for token in end_ids)
        self._special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.other_end_ids: set[int] = set()  # that end the template's replies, and that the model does not list
        self.lost_reasoning = False  # whether the template dropped any from the latest example's trained turns

    def for_language_model(self, row: Row) -> list[list[Trajectory]]:
        self.lost_reasoning = False
        if not self._reader:
            refuse_images(row)
            row = row._replace(images=())
        elif row.images and isinstance(row.content, str):  # an image with its caption
            captions = tuple(chats.as_chat(reply, "assistant") for reply in row.replies)
            row = row._replace(content=chats.as_chat(row.content), replies=captions)
        if isinstance(row.content, str):
            replies = self._completions(row, [str(reply) for reply in row.replies])
        else:
            replies = [self._turns(row, row.content, chats.as_chat(reply)) for reply in row.replies]
        return [
            [
                trajectory if set(trajectory.loss_weights) - {1} else replace(trajectory, loss_weights=[])
                for trajectory in reply
            ]
            for reply in replies
        ]

    def for_reward_model(self, row: Row) -> list[list[Trajectory]]:
        """Tokenizes a pair for a reward model.

        Its one action stands after the text's last token, where the score is read.
        """
        refuse_images(row)
        texts, variables = [], template_variables(row, self._config.chat_template_kwargs)
        for reply in row.replies:
            if isinstance(reply, str):
                texts.append(f"{row.content}{reply}")
            else:
                chat = reward_text.joined(chats.as_chat(row.content), list(map(self._without_end, reply)))
                texts.append(render_whole(self._tokenizer, chat, row.place, variables, prompts_for_a_turn=False))
        is_chat = not isinstance(row.content, str)
        sides = [reward_text.reward_ids(self._tokenizer, ids, is_chat) for ids in self._encoded(row, texts)]
        return [[Trajectory(ids, [0], [True], [], "eos")] if ids else [] for ids in sides]

    def _completions(self, row: Row, completions: list[str]) -> list[list[Trajectory]]:
        """Each is encoded with its prompt, and trained from the first token that the prompt alone does not have."""
        prompt, end = str(row.content), self._tokenizer.eos_token_id
        if end is None:
            raise UserError(
                "The tokenizer has no end token, so the model could not learn to stop. Set model.tokenizer."
            )
        if self._config.overlong == "truncate":  # what is left is still far over the limit
            half = _MOST_CHARS_A_TOKEN * self._limit // 2
            prompt, completions = prompt[-half:], [text[:half] for text in completions]
        completions = [text.rstrip() if text.rstrip().endswith(self._end_texts) else text for text in completions]
        encoded = self._encoded(row, [prompt, *(prompt + completion for completion in completions)])
        alone, *wholes = (with_start(ids, self._start_ids) for ids in encoded)
        wholes = [ids if ids and ids[-1] in self._end_ids else [*ids, end] for ids in wholes]
        start = max(_shared_length([alone, *wholes]), 1)  # nothing predicts the first token
        return [[_trained_from(start, ids, row.weight)] if start < len(ids) else [] for ids in wholes]

    def _turns(self, row: Row, prompt: Messages, reply: Messages) -> list[Trajectory]:
        """Each of the assistant's turns is trained after the text that the template gives the model to write it.

        Usually one turn's text continues the last one's, and they make one trajectory. Where the template rewrites
        earlier turns, as when it drops their reasoning, a new trajectory begins.
        """
        messages = reward_text.joined(prompt, [self._without_end(message) for message in reply])
        first = len(messages) - len(reply)
        trained = [at for at in range(max(first, 1), len(messages)) if is_trained(messages[at])]
        if not trained:
            return []
        if row.images and chats.placeholder_count(messages[trained[0] :]):
            raise UserError(f"{row.place}: an image is in or after a reply that is trained. Images must come before.")

        def last_turn_of(chat: Messages) -> Trajectory:
            is_continued = first < len(prompt) and chat[-1] is messages[first]
            return self._turn(row, prompt if is_continued else chat[:-1], chat, is_continued)

        last = last_turn_of(messages[: trained[-1] + 1])
        if len(_ids(last)) > self._limit and self._config.overlong != "truncate":
            raise TooLong
        if len(trained) > 2:
            with suppress(UserError):  # a template may refuse a chat with turns left out
                whole = _from_neighbours(last_turn_of, messages, trained)
                if whole and _ids(whole) == _ids(last):
                    return [whole]
        trajectories: list[Trajectory] = []
        for turn in [*(last_turn_of(messages[: at + 1]) for at in trained[:-1]), last]:
            if trajectories and (between := _between(trajectories[-1], turn)) is not None:
                trajectories[-1] = trajectories[-1].with_observation(between).followed_by(turn)
            else:
                trajectories.append(turn)
        return trajectories

    def _turn(self, row: Row, before: Messages, through: Messages, is_continued: bool) -> Trajectory:
        whole = self._rendered(row, through, prompts_for_a_turn=False)
        if is_continued:
            context = text_of(row._replace(content=self._with_images(row, before)), self._tokenizer, self._config)
        else:
            context = self._rendered(row, before, prompts_for_a_turn=True)
            whole, loses_reasoning = turn_text(row.place, through, context, whole, partial(self._rendered, row))
            self.lost_reasoning |= loses_reasoning
        images: Images | None = None
        if row.images and self._reader:
            _, context_ids, images = self._reader.encoded(row, context, self._tokenizer)
            ids = self._reader.encoded(row, whole, self._tokenizer)[1]
        else:
            context_ids, ids = self._encoded(row, [context, whole])
        start, turn = max(_shared_length([context_ids, ids]), 1), through[-1]
        ids = ids[:start] + self._through_end(ids[start:], turn)
        return replace(_trained_from(start, ids, row.weight * turn.get("weight", 1)), images=images)

    def _without_end(self, message: Columns) -> Columns:
        """The template ends each turn, so an end token that was saved with the words would be a second."""
        words = message["content"].rstrip()
        end = next((text for text in self._end_texts if words.endswith(text)), None)
        is_markup = end == "</s>" and "<s>" in words.lstrip().removeprefix("<s>")  # HTML's strike-through
        return message | {"content": words.removesuffix(end)} if end and not is_markup else message

    def _through_end(self, ids: list[int], message: Columns) -> list[int]:
        """A reply's tokens through the one that ends it, without what the template puts after that."""
        ends = [at for at, token in enumerate(ids) if token in self._end_ids]
        if len(ends) > 1:  # the reply's own words may spell one, as HTML's </s> does
            spelt = sum(str(message).count(self._tokenizer.decode([token])) for token in self._end_ids)
            ends = ends[min(spelt, len(ends) - 1) :]
        if ends:
            return ids[: ends[0] + 1]
        while ids and not self._tokenizer.decode(ids[-1:]).strip():
            ids = ids[:-1]
        if ids and ids[-1] in self._special_ids:  # a base model with a chat model's template
            self.other_end_ids.add(ids[-1])
            return ids
        if self._tokenizer.eos_token_id is None:
            raise UserError("Neither the chat template nor the tokenizer has a token that ends a reply.")
        return [*ids, self._tokenizer.eos_token_id]

    def _rendered(self, row: Row, messages: Messages, prompts_for_a_turn: bool) -> str:
        """The model reads the text that prompts for a turn, so it is that one which must hold every message."""
        chat, variables = self._with_images(row, messages), template_variables(row, self._config.chat_template_kwargs)
        if prompts_for_a_turn:
            return render_whole(self._tokenizer, chat, row.place, variables, prompts_for_a_turn)
        refuse_dropped_calls(self._tokenizer, chat, row.place, variables)
        return render_turns(self._tokenizer, chat, variables, prompts_for_a_turn, row.place)

    def _with_images(self, row: Row, messages: Messages) -> Messages:
        return self._reader.chat_of(row._replace(content=messages)) if row.images and self._reader else messages

    def _encoded(self, row: Row, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if len(text) > _MOST_CHARS_A_TOKEN * self._limit:
                raise TooLong
            check_characters(row.place, "the row", text)
        return [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]


def is_trained(message: Columns) -> bool:
    has_words = message["content"].strip() or any(map(message.get, ("tool_calls", *chats.REASONING_KEYS)))
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(has_words)


def _from_neighbours(
    last_turn_of: Callable[[Messages], Trajectory], messages: Messages, trained: list[int]
) -> Trajectory | None:
    """The chat as one trajectory, in time that is linear in its turns. None if the template rewrites a turn.

    Each turn is tokenized after the chat's opening and the turn before it, and not after the whole history.
    """
    opening = messages[: trained[0]]
    whole = last_turn_of(messages[: trained[0] + 1])
    for earlier, later in pairwise(trained):
        turn = last_turn_of(opening + messages[earlier : later + 1])
        between = _between(last_turn_of([*opening, messages[earlier]]), turn)
        if between is None:
            return None
        whole.response_ids.extend(between + turn.response_ids)
        whole.action_mask.extend([False] * len(between) + turn.action_mask)
        whole.loss_weights.extend(turn.loss_weights)
    return whole


def _between(earlier: Trajectory, later: Trajectory) -> list[int] | None:
    """The tokens from the end of one turn to the start of the next. None if the later has another history."""
    known = _ids(earlier)
    return later.prompt_ids[len(known) :] if later.prompt_ids[: len(known)] == known else None


def _ids(trajectory: Trajectory) -> list[int]:
    return trajectory.prompt_ids + trajectory.response_ids


def length_of(replies: Sequence[Sequence[Trajectory]]) -> int:
    return max(len(trajectory.prompt_ids) + len(trajectory.response_ids) for reply in replies for trajectory in reply)


def truncated(replies: list[list[Trajectory]], limit: int, bos: int | None) -> list[list[Trajectory]]:
    """The prompt loses its start, down to half of the limit. If that is not enough, the replies lose their ends."""
    prompt_length = min(len(trajectory.prompt_ids) for reply in replies for trajectory in reply)
    dropped = min(length_of(replies) - limit, max(prompt_length - limit // 2, 0))

    def cut(trajectory: Trajectory) -> Trajectory:
        kept = trajectory.prompt_ids[:1] if trajectory.prompt_ids[0] == bos else []
        prompt = kept + trajectory.prompt_ids[len(kept) + dropped :]
        room = max(limit - len(prompt), 0)
        mask = trajectory.action_mask[:room]
        weights = trajectory.loss_weights[: sum(mask)]
        return replace(
            trajectory,
            prompt_ids=prompt,
            response_ids=trajectory.response_ids[:room],
            action_mask=mask,
            loss_weights=weights,
        )

    return [[trajectory for trajectory in map(cut, reply) if trajectory.action_count] for reply in replies]


def truncated_for_reward_model(replies: list[list[Trajectory]], limit: int, bos: int | None) -> list[list[Trajectory]]:
    return [
        [replace(trajectories, prompt_ids=reward_text.end_of(trajectories.prompt_ids, limit, bos))]
        for (trajectories,) in replies
    ]


def _shared_length(rows: list[list[int]]) -> int:
    return len(os.path.commonprefix(rows))  # type: ignore[type-var]  # noqa: RUF071  (these are ids, not paths)


def _trained_from(start: int, ids: list[int], weight: float) -> Trajectory:
    count = len(ids) - start
    return Trajectory(ids[:start], ids[start:], [True] * count, [], "eos", loss_weights=[weight] * count)
