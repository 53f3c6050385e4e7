"""The one reader of rows. Whatever its format and the method, a row becomes a prompt and any replies to it."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from rlhf.config.schema import DataConfig
from rlhf.data import chats, overlap
from rlhf.data.choices import with_choices
from rlhf.data.documents import COLOSSAL
from rlhf.data.fields import Fields, is_filled
from rlhf.data.fields import column as column
from rlhf.data.fields import first_column as first_column
from rlhf.data.fields import kept_columns as kept_columns
from rlhf.data.overlap import Content
from rlhf.data.readers import Rows, read_rows
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.types import Columns, Messages
from rlhf.utils.seeds import digest

Kind = Literal["prompt", "completion", "pair"]  # what a method wants of a row: no reply, one, or two

# The columns to look for when a key is not set. A later tier counts only if the row has no name of an earlier tier.
_USUAL_NAMES = {
    "prompt_key": (
        ("prompt", "question", "problem", "input", "query", "instruction", "messages"),
        ("text",),
        ("conversations", "conversation", "question_stem"),
    ),
    "answer_key": (("answer", "gold", "ground_truth", "solution", "target"), ("label",), ("answerkey",)),
}
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = (*_USUAL_NAMES["prompt_key"][0], *_CHAT_COLUMNS)
_COMPLETION_COLUMNS = ("completion", "output", "response", "answer", "solution", "target", "chosen")
_LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_SIDES = ("chosen", "rejected")
_METADATA = re.compile(r"(.*_)?(u?u?id|source|datasource|model|split|category|language|lang|score|rating|margin)(_.*)?")
# A row may set the template's variables, but not how it is applied.
_NOT_VARIABLES = re.compile(
    r"chat_template|conversation|messages|tokenize.*|add_generation_prompt|continue_.*|return_.*"
)
_NO_PROMPT = "(no prompt:"
OTHER_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
_OTHER_MEDIA_PLACEHOLDER = re.compile(r"<\|?(video|audio)[\w ]*\|?>")


class Row(NamedTuple):
    """A row of the user's data as a conversation. Its prompt and its replies are all text, or all messages."""

    place: str  # the file and line
    content: Content  # the prompt, before any chat template. That of a whole text or a whole chat is empty.
    columns: Columns  # what a reward function may ask for
    answer: Any
    tools: list[Columns] | None = None
    images: tuple[object, ...] = ()  # as the row has them, unread
    origin: int = 0  # the number of its source, where a key lists several
    replies: tuple[Content, ...] = ()  # one for sft; for a pair, the chosen and the rejected
    template_kwargs: Columns | None = None  # the row's own
    weight: float = 1.0  # of its replies in the loss
    margin: float = 0.0
    unused: tuple[str, ...] = ()  # the filled columns that were not read
    notes: tuple[str, ...] = ()  # on how it was read
    key: str | None = None  # for a method that samples, the prompt's column, if it has one of its own

    @property
    def source(self) -> str | None:
        """The data set that the row says it is from, in verl's `data_source` or OpenRLHF's `datasource`."""
        name = column(self.columns, "data_source") or column(self.columns, "datasource")
        return None if name is None else str(name)

    @property
    def messages(self) -> Messages:
        """The messages of the prompt and of all the replies. A row of plain text has none."""
        return [message for part in (self.content, *self.replies) if isinstance(part, list) for message in part]


def raw_rows(sources: Sequence[str], config: DataConfig) -> Rows:
    """The rows of all the sources, as the files have them."""
    known_names = {*_SIDES, "completion"}
    known_names.update(folded(key) for key in (config.prompt_key, config.answer_key) if key)
    for tiers in _USUAL_NAMES.values():
        known_names.update(*tiers)
    for source in sources:
        is_empty = True
        for place, row in read_rows(source, known_names):
            is_empty = False
            yield place, row
        if is_empty:
            raise UserError(f"'{source}' has no rows.")


def load_rows(sources: Sequence[str], config: DataConfig, needs_answer: bool) -> list[Row]:
    return [parse_row(place, row, config, needs_answer) for place, row in raw_rows(sources, config)]


def parse_row(
    place: str,
    row: Columns,
    config: DataConfig,
    needs_answer: bool = False,
    shows_choices: bool = True,
    needs_prompt: bool = True,
    kind: Kind = "prompt",
) -> Row:
    """Reads a row. With `shows_choices`, a multiple-choice prompt gets its options appended."""
    fields, answer, key = Fields(place, row, config.ignore), None, None
    columns = dict(row)
    if kind == "prompt":
        key, prompt, answer = _prompt_and_answer(fields, columns, config, needs_answer, needs_prompt)
        replies: list[Content] = []
    else:
        prompt, replies = _completion(fields, config) if kind == "completion" else _pair(fields, config)
    if shows_choices and isinstance(prompt, str) and prompt and (choices := column(columns, "choices")):
        prompt = with_choices(prompt, choices, answer if kind == "prompt" else first_column(row, ("answer", "label")))
        fields.take("choices")
    if fields.left and fields.find(*OTHER_MEDIA_COLUMNS) and (found := _OTHER_MEDIA_PLACEHOLDER.search(str(prompt))):
        raise fields.error(f"the prompt refers to {found[0]}, but only text and images can reach the model.")

    in_column = _images_in_column(fields) if config.images and fields.left else []
    has_messages = any(isinstance(part, list) for part in (prompt, *replies))
    images, template_kwargs = in_column, None
    if has_messages or (prompt and (config.chat or (in_column and replies))):
        parts, images = _images_taken_out(fields, _as_chats(fields, prompt, replies), in_column)
        prompt, replies = parts[0], [*parts[1:]]
        template_kwargs = _template_kwargs(fields) if fields.left else None
    tools = chats.objects_in(fields, "the tools column", fields.take("tools", "functions")) if fields.left else None
    fields.take("data_source", "datasource")
    weight, margin = _weight(fields) if replies else 1.0, _margin(fields) if kind == "pair" else 0.0
    return Row(
        place=place,
        content=prompt,
        columns=columns,
        answer=answer,
        tools=tools or None,
        images=tuple(images),
        replies=tuple(replies),
        template_kwargs=template_kwargs,
        weight=weight,
        margin=margin,
        unused=tuple(fields.left),
        notes=tuple(fields.notes),
        key=key,
    )


def labelled_rows(place: str, row: Columns, config: DataConfig) -> list[Row]:
    """Reads a row for KTO, with a true or false `label` among its columns. A preference pair gives two such rows."""
    fields = Fields(place, row, config.ignore)
    key = fields.find("label", "kto_tag")
    if key is None and all(side in fields.names for side in _SIDES):
        pair = parse_row(place, row, config, kind="pair")
        sides = zip(pair.replies, (True, False), strict=True)
        return [pair._replace(replies=(reply,), columns=pair.columns | {"label": label}) for reply, label in sides]
    if key is None:
        raise fields.error("kto needs a column label, which is true for a desirable reply and false for another.")
    label = _LABELS.get(str(row[key]).strip().lower())
    if label is None:
        raise fields.error(f"'{key}' must be true or false, and is {row[key]!r:.40}.")
    parsed = parse_row(place, {name: cell for name, cell in row.items() if name != key}, config, kind="completion")
    weights = {parsed.weight, *(message.get("weight", 1) for message in parsed.messages)}
    if weights - {0, 1}:
        raise fields.error(
            "for kto a row counts whole or not at all, so a weight must be 0 or 1. See algo.kto_weights."
        )
    return [parsed._replace(columns=parsed.columns | {"label": label})]


def has_prompt(content: Content) -> bool:
    """False for the stand-in of a row that has no prompt column."""
    return isinstance(content, str) or not str(content[0].get("content")).startswith(_NO_PROMPT)


# The prompt and the replies


def _prompt_and_answer(
    fields: Fields, columns: Columns, config: DataConfig, needs_answer: bool, needs_prompt: bool
) -> tuple[str | None, Content, Any]:
    """Reads a row for the methods that sample.

    Takes a column named prompt out of `columns`, where a reward finds the others.
    """
    key, reply = None, None
    if COLOSSAL in fields.row and not config.prompt_key:
        prompt: Content = "\n\n".join(str(cell) for name in ("instruction", "input") if (cell := fields.take(name)))
    elif (
        has_sides := bool(fields.find("chosen")) and column(fields.row, "rejected") is not None
    ) and not _has_prompt_column(fields, config):
        prompt = _pair(fields, config)[0]
    elif not (needs_prompt or config.prompt_key or _candidates(fields, "prompt_key")):
        # An agent or an environment makes the prompt. The digest keeps different rows apart.
        prompt = chats.as_chat(f"{_NO_PROMPT} {digest([repr(fields.row).encode(errors='replace')])})")
    else:
        key = prompt_column(fields, config)
        cell = chats.turns_in(fields, fields.row[key])
        if isinstance(cell, dict) and "stem" in cell:  # as ARC was first published
            columns["choices"], fields.left[key] = cell.get("choices"), cell["stem"]
        prompt = _prompt(fields, key, config)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if chats.is_sharegpt(cell):  # its last turn is the answer, and no part of the prompt
                reply = prompt.pop()["content"] or None
            elif has_sides:
                prompt = overlap.parted_chats(
                    fields, prompt, [chats.as_chat(side, "assistant") for side in _sides(fields)]
                )[0]
    has_words = any(is_filled(message["content"]) for message in chats.as_chat(prompt))
    if not (
        has_words or (prompt and isinstance(prompt, list) and (not needs_prompt or fields.find(*chats.IMAGE_COLUMNS)))
    ):
        raise fields.error("the prompt is empty.")
    if key == "prompt":  # a reward may ask for `question` by that name
        del columns[key]
    answer = _answer(fields, key, config, is_needed=needs_answer and reply is None)
    return key, prompt, reply if answer is None else answer


def _completion(fields: Fields, config: DataConfig) -> tuple[Content, list[Content]]:
    """Reads a row for sft: a whole chat, a prompt with its completion, or a whole text."""
    prompt_key, answer_key = (folded(key or "") for key in (config.prompt_key, config.answer_key))
    wanted = (answer_key,) if answer_key else _COMPLETION_COLUMNS
    key, chat_key = fields.find(*wanted), fields.find(*((prompt_key,) if prompt_key else _CHAT_COLUMNS))
    chat = chats.turns_in(fields, fields.left[chat_key]) if chat_key else None
    if chat_key and isinstance(chat, list) and not answer_key and folded(key or "") != "completion":
        chat = chats.as_chat(chats.read_content(fields, chat_key, chat))
        if not key or chat[-1]["role"] == "assistant":
            del fields.left[chat_key]
            _take_repeats(fields, chat)
            return [], [chat]

    if key and (prompt_key or answer_key or not fields.names.keys().isdisjoint(_PROMPT_COLUMNS)):
        reply = _reply(fields, key)
        prompt = _prompt_of_replies(fields, config, [reply])
        (reply,) = overlap.without_repeated_text(fields, prompt, [reply])
        is_plain = (
            isinstance(prompt, str)
            and isinstance(reply, str)
            and not (config.chat or fields.find(*chats.IMAGE_COLUMNS))
        )
        # TRL's completion follows its prompt as it is. Under any other name, a reply is the next word.
        if is_plain and folded(key) != "completion" and not re.search(r"\s", f"{prompt[-1:]}{reply[:1]}"):
            reply = f" {reply}"
        return prompt, [reply]

    is_a_line = list(fields.row) == ["prompt"] and (".txt" in fields.place.lower() or fields.place.startswith("<"))
    text_key = prompt_key or ("prompt" if is_a_line else "text")
    if not answer_key and (key := fields.find(text_key)):
        return "", [_reply(fields, key)]
    if any(name in fields.names and not fields.find(name) for name in (*wanted, *_CHAT_COLUMNS, text_key)):
        return "", [""]  # it is left out, and counted
    row = fields.row
    hint = nearest(config.answer_key or "completion", row) or nearest("messages", row) or nearest("text", row)
    raise fields.error(
        "sft needs a column text, a column messages, or a prompt and a completion, and the row has "
        f"{', '.join(map(repr, row)):.200}. Name other columns in data.prompt_key and data.answer_key.{hint}"
    )


def _pair(fields: Fields, config: DataConfig) -> tuple[Content, list[Content]]:
    """A preference pair, whose prompt is in a column, inside both sides, or both."""
    sides = chosen, rejected = _sides(fields)
    if _has_prompt_column(fields, config):
        prompt = _prompt_of_replies(fields, config, sides)
        return prompt, overlap.without_repeated_text(fields, prompt, sides)
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        messages, replies = overlap.parted_chats(fields, [], [chats.as_chat(side, "assistant") for side in sides])
        return messages, [*replies]
    shared = overlap.marked_prompt(chosen, rejected)
    if shared is None:  # only their likeness says that the sides hold a prompt, so there must be no other candidate
        _refuse_a_lost_prompt(fields, config)
        shared = overlap.shared_words(chosen, rejected)
        if not shared:
            fields.notes.append("the pair has no prompt, in a column or at the start of both its sides.")
    return shared, [chosen.removeprefix(shared), rejected.removeprefix(shared)]


def _sides(fields: Fields) -> list[Content]:
    if fields.find("chosen") and isinstance(column(fields.row, "rejected"), str) and not fields.find("rejected"):
        return [_reply(fields, "chosen"), ""]  # a sampled reply may be empty. The pair is left out, and counted.
    if missing := [side for side in _SIDES if not fields.find(side)]:
        filled = ", ".join(map(repr, fields.left))
        hint = " Rows with a label are for algo.loss=kto." if "label" in map(folded, fields.row) else ""
        raise fields.error(
            f"a pair needs chosen and rejected, and the row has no '{missing[0]}'. It has {filled:.200}.{hint}"
        )
    return [_reply(fields, side) for side in _SIDES]


def _refuse_a_lost_prompt(fields: Fields, config: DataConfig) -> None:
    if empty := _candidates(fields, "prompt_key"):
        raise fields.error(f"the prompt is empty, in the column '{empty[0]}'.")
    for name, cell in fields.left.items():
        if isinstance(cell, str | list) and not _METADATA.fullmatch(folded(name)):
            raise fields.error(
                f"the pair has no prompt, unless that is the column '{name}'. If it is, set data.prompt_key={name}. "
                f"If the prompt is inside chosen and rejected, set data.ignore={name}."
            )
    if config.chat:
        raise fields.error("data.chat needs the user's message, and the pair has no prompt. Add a prompt column.")


def _reply(fields: Fields, key: str) -> Content:
    cell = fields.take(key)
    return str(cell) if isinstance(cell, int | float) else chats.read_content(fields, key, cell)


def _prompt_of_replies(fields: Fields, config: DataConfig, replies: list[Content]) -> Content:
    """Finds the prompt of a row that has replies.

    Of several prompt columns, those that a chat in the row repeats do not count.
    """
    if not config.prompt_key and len(_candidates(fields, "prompt_key")) > 1:
        if isinstance(replies[0], list) and replies[0][0]["role"] != "assistant":
            _take_repeats(fields, replies[0])
        elif chat_key := fields.find(*_CHAT_COLUMNS):
            chat = fields.left.pop(chat_key)
            _take_repeats(fields, chats.as_chat(chats.read_content(fields, chat_key, chat)))
            fields.left[chat_key] = chat
    is_in_the_reply = isinstance(replies[0], list) and replies[0][0]["role"] != "assistant"
    if is_in_the_reply and not _has_prompt_column(fields, config):
        return []
    return _prompt(fields, prompt_column(fields, config), config)


def _take_repeats(fields: Fields, chat: Messages) -> None:
    for name in _PROMPT_COLUMNS:
        content = chats.turns_in(fields, fields.left[key]) if (key := fields.find(name)) else None
        if (
            key
            and isinstance(content, str | list)
            and overlap.is_within(chats.read_content(fields, key, content), chat)
        ):
            del fields.left[key]


def _prompt(fields: Fields, key: str, config: DataConfig) -> Content:
    """The prompt in the column `key`, with the parts that Alpaca and its like keep in other columns."""
    if key not in fields.left:
        raise fields.error("the prompt is empty.")
    prompt = chats.read_content(fields, "a prompt", fields.left.pop(key))
    if not isinstance(prompt, str) or not fields.left:
        return prompt
    is_alpaca = folded(key) == "instruction"
    others = [name for name in ("input", "context") if name != folded(config.answer_key or "")]  # the latter is Dolly's
    if is_alpaca and (cell := fields.take(*others)) is not None:
        prompt = f"{prompt}\n\n{cell}"
    history = _history(fields, is_required_to_fit=is_alpaca)
    makes_a_chat = history or (is_alpaca and "input" in fields.names and fields.find("system"))
    return [*history, *chats.as_chat(prompt)] if makes_a_chat else prompt


def _history(fields: Fields, is_required_to_fit: bool) -> Messages:
    """The earlier turns in a column `history`, as [instruction, response] pairs or as messages."""
    key = fields.find("history")
    cell = chats.literal(fields.left[key]) if key else []
    if isinstance(cell, list) and all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in cell):
        cell = [
            {"role": role, "content": text}
            for pair in cell
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if chats.is_messages(cell) or chats.is_sharegpt(cell):
        fields.take("history")
        return chats.as_chat(chats.read_content(fields, "history", cell))
    if is_required_to_fit:
        raise fields.error(f"history must be a list of [instruction, response] pairs, but is {cell!r:.60}.")
    return []


def _as_chats(fields: Fields, prompt: Content, replies: list[Content]) -> list[Messages]:
    """The prompt and the replies as messages, after the row's system column, with each reply's turns weighed."""
    messages, chats_of_replies = (
        chats.as_chat(prompt) if prompt else [],
        [chats.as_chat(message, "assistant") for message in replies],
    )
    if replies:
        messages, chats_of_replies = overlap.parted_chats(fields, messages, chats_of_replies)
    key = fields.find("system", "system_prompt") if fields.left else None
    if key and isinstance(system := fields.left[key], str):
        opening = messages or chats_of_replies[0]
        if opening[0]["role"] != "system":
            opening.insert(0, {"role": "system", "content": system})
        if system.strip() in opening[0]["content"]:
            del fields.left[key]
    return [messages] + [
        [chats.with_weight(fields, message) if message["role"] == "assistant" else message for message in reply]
        for reply in chats_of_replies
    ]


# What goes with them


def _images_in_column(fields: Fields) -> list[object]:
    key = fields.find(*chats.IMAGE_COLUMNS)
    images = chats.images_in(fields.take(key)) if key else []
    if (other := fields.find("image")) and chats.images_in(fields.take(other))[0] not in images:
        raise fields.error(f"the columns '{key}' and '{other}' hold different images. Put them all in one.")
    return images


def _images_taken_out(
    fields: Fields, parts: list[Messages], in_column: list[object]
) -> tuple[list[Messages], list[object]]:
    """The messages without their images, and the row's images in order."""
    in_messages = [image for part in parts for message in part for image in message.get("images", ())]
    if not in_messages:
        return parts, in_column
    empty_places = sum(image is None for image in in_messages)
    if empty_places != len(in_column) and in_messages != in_column:
        raise fields.error(
            f"the messages have {empty_places} parts of type 'image' to fill, and the row has {len(in_column)} images "
            "in a column."
        )
    remaining = iter(in_column)
    return list(map(chats.without_images, parts)), [
        next(remaining) if image is None else image for image in in_messages
    ]


def _template_kwargs(fields: Fields) -> Columns | None:
    variables = chats.literal(fields.take("chat_template_kwargs") or {})
    if not isinstance(variables, dict) or any(_NOT_VARIABLES.fullmatch(str(name)) for name in variables):
        raise fields.error(
            f"chat_template_kwargs must be a mapping of the template's variables, and is {variables!r:.60}."
        )
    for name in ("enable_thinking", "reasoning_effort"):
        if (cell := fields.take(name)) is not None:
            variables = variables | {name: chats.literal(cell.lower()) if isinstance(cell, str) else cell}
    return chats.without_nulls(variables) or None


def _weight(fields: Fields) -> float:
    """The weight that the row's flags give it. A label of 0 is more often a class, so only false counts there."""
    weight = 1.0
    for name in (*chats.WEIGHT_KEYS, "kto_tag", "label") if fields.left else ():
        key = fields.find(name)
        if key and (name != "label" or str(fields.left[key]).lower() in ("true", "false")):
            weight *= chats.weight_of(fields, key, fields.take(key))
            if weight not in (0, 1):
                fields.notes.append(
                    f"the column '{key}' weighs the row's loss. If it should not, set data.ignore={key}."
                )
    return weight


def _margin(fields: Fields) -> float:
    cell = fields.take("margin")
    margin = 0.0 if cell is None else chats.literal(cell)
    if not (isinstance(margin, int | float) and abs(margin) < math.inf):
        raise fields.error(f"margin must be a finite number, with a decimal point, and is {cell!r:.40}.")
    return float(margin)


def _answer(fields: Fields, prompt_key: str | None, config: DataConfig, is_needed: bool) -> object:
    """The gold answer. The prompt's column is taken for it only if data.answer_key names that."""
    key = config.answer_key or "reward_model.ground_truth"  # where verl keeps the answer
    for name, cell in fields.row.items():
        if isinstance(cell, dict) and key.startswith(f"{name}.") and (field := key[len(name) + 1 :]) in cell:
            fields.take(name)
            return cell[field]
    candidates = [
        name for name in _candidates(fields, "answer_key", config.answer_key) if config.answer_key or name != prompt_key
    ]
    if len(candidates) != 1 and not (is_needed or config.answer_key):
        return None
    key = _only(fields, candidates, "answer_key", config.answer_key)
    fields.take(key)
    return fields.row[key]


# Which column is which


def prompt_column(fields: Fields, config: DataConfig) -> str:
    candidates = _candidates(fields, "prompt_key", config.prompt_key)
    if len(candidates) == 2 and sorted(map(folded, candidates)) == ["input", "instruction"]:  # Alpaca's format
        return fields.names["instruction"]
    return _only(fields, candidates, "prompt_key", config.prompt_key)


def _has_prompt_column(fields: Fields, config: DataConfig) -> bool:
    return bool(config.prompt_key) or any(name in fields.left for name in _candidates(fields, "prompt_key"))


def _candidates(fields: Fields, setting: str, configured: str | None = None) -> list[str]:
    """The columns that may be meant by `setting`, which is prompt_key or answer_key, and is set to `configured`."""
    if configured in fields.row:
        return [str(configured)]
    fitting = _names_that_fit(tuple(fields.row), setting, configured)
    # Files with different columns, once joined, have each other's columns as empty cells.
    return next(
        (filled for tier in fitting if (filled := [name for name in tier if name in fields.left])),
        fitting[0][:1] if fitting else [],
    )


@lru_cache(maxsize=1024)
def _names_that_fit(names: tuple[str, ...], setting: str, configured: str | None) -> list[list[str]]:
    tiers = [(folded(configured),)] if configured else _USUAL_NAMES[setting]
    return [fitting for tier in tiers if (fitting := [name for name in names if folded(name) in tier])]


def _only(fields: Fields, candidates: list[str], setting: str, configured: str | None) -> str:
    """The one column that `setting` means. It is an error if there are several, or none."""
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise fields.error(f"the columns {' and '.join(map(repr, candidates))} both fit. Set data.{setting}.")
    row = fields.row
    where = f"among {', '.join(f'{name!r:.40}' for name in row)}"
    if configured:
        raise fields.error(f"data.{setting} is '{configured}', which is not {where}.{nearest(configured, row)}")
    if setting == "answer_key" and "output" in fields.names:
        hint = " If 'output' holds the answer, as in Alpaca's files, set data.answer_key=output."
    else:
        hint = next(filter(None, (nearest(name, row) for name in _USUAL_NAMES[setting][0])), "")
    raise fields.error(f"no {setting.removesuffix('_key')} column {where}. Set data.{setting}.{hint}")
