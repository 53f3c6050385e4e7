"""The examples of sft, reward-model and dpo: tokenized once, and kept in a temporary file."""

import hashlib
import json
import math
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, NamedTuple

from rlhf.config.datasets import DataSet
from rlhf.config.schema import Config
from rlhf.data.chats import as_chat
from rlhf.data.columns import Kind, Row, labelled_rows, parse_row, raw_rows
from rlhf.data.example_tokens import (
    ExampleEncoder,
    TooLong,
    is_trained,
    length_of,
    truncated,
    truncated_for_reward_model,
)
from rlhf.data.images import ImageReader
from rlhf.data.order import dataset_names
from rlhf.data.parallel import with_results
from rlhf.data.prompt_set import batches, label_of
from rlhf.data.unused_columns import shape_of
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError, first_few
from rlhf.types import Columns, Group, Messages, Prompt, Sample, Tokenizer, trajectories_of
from rlhf.utils.console import counting, warn

_LOGGED_CHARS = 1000  # of a prompt or a reply, so that the run's log is no second copy of the data
_NAMED_ROWS = 4
_DEALT_AT_ONCE = 1024  # examples
_EMPTY, _IDENTICAL, _DROPPED, _TRUNCATED = "empty", "identical", "dropped", "truncated"
_FLAGGED, _WITHOUT_REASONING = "flagged", "without reasoning"


@dataclass
class ExampleSet:
    """Every rank knows its figures. The rank that read it holds all of its examples, until they are dealt out.

    An example is a `Group` with one sample, or with a chosen and a rejected one.
    """

    dataset_names: list[str]
    dataset_keys: list[str]  # in the config
    dataset_sizes: Counter[int] = field(default_factory=Counter)
    identity: str = ""
    longest: int = 0  # in tokens
    tokens: int = 0
    highest_token: tuple[int, str] = (0, "")  # with the place of a row that has it
    most_images: int = 0
    forms: set[str] = field(default_factory=set)  # chat, text, or both
    other_end_ids: set[int] = field(default_factory=set)  # as in `ExampleEncoder`
    shapes: dict[Hashable, Row] = field(default_factory=dict)  # the first row of each `shape_of`
    hashes: array = field(default_factory=lambda: array("q"))  # of each example's tokens
    ends: array = field(default_factory=lambda: array("Q", [0]))  # example i lies between ends[i] and ends[i + 1]
    file: IO[bytes] | None = None
    holders: Ranks = ALONE  # example i is in the file of rank i % size of these

    def __len__(self) -> int:
        return self.dataset_sizes.total()

    def __getitem__(self, index: int) -> Group:
        assert self.file is not None
        self.file.seek(self.ends[index // self.holders.size])
        group = pickle.load(self.file)  # the file has no name, and only this process has written to it
        origin, key = (label_of(index, self.dataset_sizes, of) for of in (self.dataset_names, self.dataset_keys))
        return replace(group, prompt=replace(group.prompt, origin=origin, index=index, dataset=key))

    def holds(self, index: int) -> bool:
        return self.file is not None and index % self.holders.size == self.holders.rank

    def dealt_across_ranks(self, ranks: Ranks) -> "ExampleSet":
        """Returns the set with this rank's share of rank 0's examples, so that no step has to wait for rank 0."""
        if ranks.size == 1:
            return self
        file = tempfile.TemporaryFile(prefix="rlhf-examples-")  # noqa: SIM115
        own = replace(self.figures(), ends=array("Q", [0]), file=file, holders=ranks)
        count = ranks.size * math.ceil(_DEALT_AT_ONCE / ranks.size)
        for start in range(0, len(self), count):
            pickled = list(map(self._pickled, range(start, min(start + count, len(self))))) if self.file else []
            for data in ranks.scatter([pickled[rank :: ranks.size] for rank in range(ranks.size)]):
                own.append_pickled(data)
        return own

    def _pickled(self, index: int) -> bytes:
        assert self.file is not None
        self.file.seek(self.ends[index])
        return self.file.read(self.ends[index + 1] - self.ends[index])

    def figures(self) -> "ExampleSet":
        """Returns the set's sizes without its examples, for the other ranks."""
        return replace(self, shapes={}, hashes=array("q"), ends=array("Q"), file=None)

    def append_pickled(self, pickled: bytes) -> None:
        assert self.file is not None
        try:
            self.file.write(pickled)
        except OSError as error:
            raise UserError(
                f"Cannot keep the tokenized data in '{tempfile.gettempdir()}' (TMPDIR): {error.strerror}."
            ) from None
        self.ends.append(self.file.tell())

    def append(self, group: Group, row: Row) -> None:
        self.append_pickled(pickle.dumps(group))
        self.dataset_sizes[row.origin] += 1
        self.forms.add("text" if isinstance(row.content, str) else "chat")
        for trajectory in trajectories_of(group.samples):
            ids = trajectory.prompt_ids + trajectory.response_ids
            self.longest, self.tokens = max(self.longest, len(ids)), self.tokens + len(ids)
            self.highest_token = max(self.highest_token, (max(ids), row.place), key=lambda pair: pair[0])
            self.most_images = max(self.most_images, len(trajectory.images.files) if trajectory.images else 0)


class _Encoded(NamedTuple):
    group: Group | None
    fate: str | None  # why it is left out or changed
    other_end_ids: set[int]


def build_examples(
    datasets: Sequence[DataSet],
    name: str,
    config: Config,
    tokenizer: Tokenizer,
    limit: int,
    end_ids: Collection[int],
    reader: ImageReader | None,
) -> ExampleSet:
    """Examples of at most `limit` tokens. Messages call the data set `name`."""
    keys = [dataset.key for dataset in datasets]
    examples = ExampleSet(dataset_names(datasets), keys, file=tempfile.TemporaryFile(prefix="rlhf-examples-"))  # noqa: SIM115
    encode = partial(_encoded, config, ExampleEncoder(tokenizer, config.data, limit, end_ids, reader), tokenizer, limit)
    digest = hashlib.blake2b(digest_size=6)
    counts, places = Counter[str | None](), dict[str | None, list[str]]()
    with counting(f"Reading {name}") as advance:
        for batch, results in with_results(lambda rows: list(map(encode, rows)), batches(_rows(datasets, config))):
            for row, (group, fate, other_end_ids) in zip(batch, results, strict=True):
                counts[fate] += 1
                if counts[fate] <= _NAMED_ROWS:
                    places.setdefault(fate, []).append(row.place)
                if group:
                    examples.append(group, row)
                    examples.other_end_ids |= other_end_ids
                    content = content_of(group)
                    examples.hashes.append(hash(content))
                    digest.update(content.encode())
                    examples.shapes.setdefault(shape_of(row), row)
            advance(len(batch))
    _report(name, counts, places, limit, has_any=bool(examples))
    examples.identity = f"{len(examples)} examples ({digest.hexdigest()})"
    return examples


def _rows(datasets: Sequence[DataSet], config: Config) -> Iterator[Row]:
    kind: Kind = "pair" if config.trains_on_pairs else "completion"
    for number, dataset in enumerate(datasets):
        for place, row in raw_rows(dataset.paths, config.data):
            if config.algo.loss == "kto":
                yield from (parsed._replace(origin=number) for parsed in labelled_rows(place, row, config.data))
                continue
            parsed = parse_row(place, row, config.data, kind=kind)._replace(origin=number)
            if parsed.margin and config.algo.name != "reward_model":  # only its loss has a margin
                parsed = parsed._replace(unused=(*parsed.unused, "margin"))
            yield parsed._replace(unused=()) if "row" in config.asked else parsed


def _why_left_out(row: Row) -> str | None:
    replies = [as_chat(reply, "assistant") for reply in row.replies]
    weights = {row.weight, *(message.get("weight", 1) for reply in replies for message in reply)}
    if len(replies) == 2 and weights - {0, 1}:
        raise UserError(f"{row.place}: a pair and its turns count whole or not at all, so a weight must be 0 or 1.")
    if not row.weight:
        return _FLAGGED
    return None if all(any(map(is_trained, reply)) for reply in replies) else _EMPTY


def _encoded(config: Config, encoder: ExampleEncoder, tokenizer: Tokenizer, limit: int, row: Row) -> _Encoded:
    is_reward_model, overlong = config.algo.name == "reward_model", config.data.overlong
    if fate := _why_left_out(row):
        return _Encoded(None, fate, set())
    try:
        replies = encoder.for_reward_model(row) if is_reward_model else encoder.for_language_model(row)
        if all(replies) and length_of(replies) - is_reward_model > limit:  # a reward model's action is no token
            if overlong != "truncate" or any(trajectory.images for reply in replies for trajectory in reply):
                raise TooLong
            cut = truncated_for_reward_model if is_reward_model else truncated
            replies, fate = cut(replies, limit, tokenizer.bos_token_id), _TRUNCATED
    except TooLong:
        if overlong == "error":
            raise UserError(
                f"{row.place}: the example is over the {limit} tokens that data.max_tokens allows. "
                "Raise that limit if the model's context has room, or set data.overlong to drop or truncate."
            ) from None
        return _Encoded(None, _DROPPED, set())
    if encoder.lost_reasoning and not fate:
        fate = _WITHOUT_REASONING
    if not all(replies):
        return _Encoded(None, _EMPTY, set())
    if len(replies) == 2 and replies[0] == replies[1]:
        return _Encoded(None, _DROPPED if fate == _TRUNCATED else _IDENTICAL, set())

    shown = _prompt_of(row)
    for_the_loss: Columns = {"margin": row.margin}
    if config.algo.loss == "kto":
        for_the_loss["label"] = row.columns["label"]
    if "row" in config.asked:
        for_the_loss["row"] = row.columns
    prompt = Prompt(row.place, _shown(shown)[-_LOGGED_CHARS:], "", [], for_the_loss, source=row.source)
    samples = []
    for reply, (*forks, last) in zip(row.replies, replies, strict=True):
        words = reply if isinstance(reply, str) or row.content else reply[len(shown) :]
        samples.append(Sample(last, 0, _shown(words)[:_LOGGED_CHARS], forks=tuple(forks)))
    return _Encoded(Group(replace(prompt, images=replies[0][0].images), samples), fate, encoder.other_end_ids)


def _prompt_of(row: Row) -> str | Messages:
    """The prompt of a whole chat is what comes before the assistant first speaks."""
    reply = row.replies[0]
    if row.content or isinstance(reply, str):
        return row.content
    return reply[: next(at for at, message in enumerate(reply) if at and message["role"] == "assistant")]


def _shown(content: str | Messages) -> str:
    if isinstance(content, str):
        return content
    if len(content) == 1 and content[0]["content"]:
        return content[0]["content"]
    return "\n".join(f"{item['role']}: {item['content'] or item.get('tool_calls') or ''}" for item in content)


def content_of(example: Group) -> str:
    """What an example adds to its set's identity, which a resumed run must find unchanged."""
    content: list[object] = [
        json.loads(json.dumps(value, default=lambda _: None)) for value in example.prompt.columns.values()
    ]
    for trajectory in trajectories_of(example.samples):
        content.append(
            (
                trajectory.prompt_ids,
                trajectory.response_ids,
                bytes(trajectory.action_mask),
                trajectory.images and trajectory.images.files,
            )
        )
        content += trajectory.loss_weights
    return repr(content)


def _report(
    name: str, counts: Counter[str | None], places: dict[str | None, list[str]], limit: int, has_any: bool
) -> None:
    reasons = {
        _EMPTY: "left out for having nothing to train on",
        _FLAGGED: "left out since a column of theirs, such as label or weight, says so",
        _IDENTICAL: "left out since chosen and rejected are identical",
        _DROPPED: f"dropped for being over {limit} tokens (data.max_tokens, data.overlong)",
        _TRUNCATED: f"truncated to {limit} tokens (data.max_tokens, data.overlong)",
        _WITHOUT_REASONING: "trained without their reasoning, which the chat template drops (data.chat_template)",
    }
    found = []
    for fate, reason in reasons.items():
        if count := counts[fate]:
            more = f" and {count - _NAMED_ROWS} more" if count > _NAMED_ROWS else ""
            found.append(f"{count} of {counts.total()} rows of {name} are {reason}: {first_few(places[fate])}{more}.")
    if not has_any:
        raise UserError(f"No example of {name} is left. {' '.join(found)}")
    for message in found:
        warn(message)
