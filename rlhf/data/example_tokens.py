"""An example's tokens, and which of them are trained."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from rlhf.config.schema import DataConfig
from rlhf.data import chats, reward_text
from rlhf.data.columns import Row
from rlhf.data.example_rows import ExampleRow
from rlhf.data.images import ImageReader
from rlhf.data.prompts import refuse_images, render_turns, text_of
from rlhf.data.text import check_characters
from rlhf.data.turn_text import REASONING_KEYS, turn_text
from rlhf.errors import UserError
from rlhf.special_tokens import added_ids, with_start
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
        self._special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.other_end_ids: set[int] = set()  # that end the template's replies, and that the model does not list
        self.lost_reasoning = False  # whether the template dropped any from the latest example's trained turns

    def for_language_model(self, example: ExampleRow) -> list[list[Trajectory]]:
        row, self.lost_reasoning = example.row, False
        if not self._reader:
            refuse_images(row._replace(content=[*chats.as_chat(row.content), {"content": str(example.replies)}]))
            row = row._replace(images=())
        if isinstance(row.content, str):
            if len(example.replies) == 1 and not str(example.replies[0]).strip():
                return [[]]
            return self._completions(row, [str(reply) for reply in example.replies])
        return [
            self._turns(row, row.content, chats.as_chat(reply), len(example.replies) > 1) for reply in example.replies
        ]

    def for_reward_model(self, example: ExampleRow) -> list[list[Trajectory]]:
        """Its one action stands after the text's last token, where the score is read."""
        row, texts = example.row, []
        refuse_images(row)
        for reply in example.replies:
            if isinstance(reply, str):
                texts.append(f"{row.content}{reply}")
            else:
                texts.append(self._whole_chat(row, reward_text.joined(chats.as_chat(row.content), reply)))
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
        encoded = self._encoded(row, [prompt, *(prompt + completion for completion in completions)])
        alone, *wholes = (with_start(ids, self._start_ids) for ids in encoded)
        wholes = [ids if ids[-1:] == [end] and len(ids) > len(alone) else [*ids, end] for ids in wholes]
        start = max(_shared_length([alone, *wholes]), 1)  # nothing predicts the first token
        return [[_trained_from(start, ids)] if start < len(ids) else [] for ids in wholes]

    def _turns(self, row: Row, prompt: Messages, reply: Messages, is_of_pair: bool) -> list[Trajectory]:
        """Each of the assistant's turns is trained after the text that the template gives the model to write it.

        Usually one turn's text continues the last one's, and they make one trajectory. Where the template rewrites
        earlier turns, as when it drops their reasoning, a new trajectory begins.
        """
        messages = reward_text.joined(prompt, reply)
        first = len(messages) - len(reply)
        if row.images and self._reader:
            replies_start = next((at for at, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
            if chats.placeholder_count(messages[max(first, replies_start) :]):
                raise UserError(f"{row.place}: an image comes after a reply that is trained. Images must come before.")
        trajectories: list[Trajectory] = []
        for index in range(max(first, 1), len(messages)):
            message = messages[index]
            has_words = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
            if message["role"] != "assistant" or message.get("weight") == 0 or not (has_words or is_of_pair):
                continue
            is_continued = index == first < len(prompt)
            turn = self._turn(row, prompt if is_continued else messages[:index], messages[: index + 1], is_continued)
            earlier = trajectories[-1].prompt_ids + trajectories[-1].response_ids if trajectories else None
            if earlier and turn.prompt_ids[: len(earlier)] == earlier:
                trajectories[-1] = trajectories[-1].with_observation(turn.prompt_ids[len(earlier) :]).followed_by(turn)
            else:
                trajectories.append(turn)
        return trajectories

    def _turn(self, row: Row, before: Messages, through: Messages, is_continued: bool) -> Trajectory:
        whole = self._whole_chat(row, through)
        if before[-1]["role"] == "assistant" and not is_continued:  # two replies in a row
            context = self._rendered(row, before, prompts_for_a_turn=True)
        else:
            context = text_of(row._replace(content=self._with_images(row, before)), self._tokenizer, self._config)
        if not is_continued:
            whole, loses_reasoning = turn_text(row.place, through, context, whole, partial(self._rendered, row))
            self.lost_reasoning |= loses_reasoning
        images: Images | None = None
        if row.images and self._reader:
            _, context_ids, images = self._reader.encoded(row, context, self._tokenizer)
            ids = self._reader.encoded(row, whole, self._tokenizer)[1]
        else:
            context_ids, ids = self._encoded(row, [context, whole])
        start = max(_shared_length([context_ids, ids]), 1)
        return replace(_trained_from(start, ids[:start] + self._through_end(ids[start:], through[-1])), images=images)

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

    def _whole_chat(self, row: Row, messages: Messages) -> str:
        text, last = self._rendered(row, messages, prompts_for_a_turn=False), messages[-1]
        if last.get("tool_calls"):
            without_calls = {key: value for key, value in last.items() if key != "tool_calls"}
            if text == self._rendered(row, [*messages[:-1], without_calls], prompts_for_a_turn=False):
                raise UserError(
                    f"{row.place}: the chat template drops the assistant's tool calls. Set data.chat_template."
                )
        return text

    def _rendered(self, row: Row, messages: Messages, prompts_for_a_turn: bool) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{row.place}: the row is a chat, but the tokenizer has no template. Set data.chat_template."
            )
        options = self._config.chat_template_kwargs | ({"tools": row.tools} if row.tools else {})
        try:
            return render_turns(self._tokenizer, self._with_images(row, messages), options, prompts_for_a_turn)
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from None

    def _with_images(self, row: Row, messages: Messages) -> Messages:
        return self._reader.chat_of(row._replace(content=messages)) if row.images and self._reader else messages

    def _encoded(self, row: Row, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if len(text) > _MOST_CHARS_A_TOKEN * self._limit:
                raise TooLong
            check_characters(row.place, "the row", text)
        return [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]


def length_of(replies: Sequence[Sequence[Trajectory]]) -> int:
    return max(len(each.prompt_ids) + len(each.response_ids) for reply in replies for each in reply)


def truncated(replies: list[list[Trajectory]], limit: int, bos: int | None) -> list[list[Trajectory]]:
    """The prompt loses its start, down to half of the limit. If that is not enough, the replies lose their ends."""
    prompt_length = min(len(each.prompt_ids) for reply in replies for each in reply)
    dropped = min(length_of(replies) - limit, max(prompt_length - limit // 2, 0))

    def cut(each: Trajectory) -> Trajectory:
        kept = each.prompt_ids[:1] if each.prompt_ids[0] == bos else []
        prompt = kept + each.prompt_ids[len(kept) + dropped :]
        room = max(limit - len(prompt), 0)
        return replace(
            each, prompt_ids=prompt, response_ids=each.response_ids[:room], action_mask=each.action_mask[:room]
        )

    return [[each for each in map(cut, reply) if each.action_count] for reply in replies]


def truncated_for_reward_model(replies: list[list[Trajectory]], limit: int, bos: int | None) -> list[list[Trajectory]]:
    return [[replace(each, prompt_ids=reward_text.end_of(each.prompt_ids, limit, bos))] for (each,) in replies]


def _shared_length(rows: list[list[int]]) -> int:
    return len(os.path.commonprefix(rows))  # type: ignore[type-var]  # noqa: RUF071  (these are ids, not paths)


def _trained_from(start: int, ids: list[int]) -> Trajectory:
    return Trajectory(ids[:start], ids[start:], [True] * (len(ids) - start), [], "eos")
