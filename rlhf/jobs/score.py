"""`rlhf score`: each row's responses, with their rewards."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.config.load import check_is_a_config
from rlhf.config.schema import Config
from rlhf.data.chats import as_chat
from rlhf.data.columns import Row, column, first_column, kept_columns, parse_row
from rlhf.data.documents import is_lmflow
from rlhf.data.folders import TRAIN
from rlhf.data.prompts import prompt_of, text_of
from rlhf.data.readers import read_document
from rlhf.data.text import check_characters
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError
from rlhf.inference.select import check_engine_settings
from rlhf.jobs.batch.chunks import Chunk, Item, Result
from rlhf.jobs.batch.files import (
    fill_file_across_ranks,
    output_path,
    passed_through,
    warn_of_changed_columns,
    write_lmflow,
    write_rows,
)
from rlhf.jobs.batch.inputs import job_identity, ranks_of_job, scan_input_across_ranks, with_chosen_split
from rlhf.jobs.batch.parquet import NUMBER, Rows
from rlhf.models.load import load_policy_tokenizer, resolve_dtype
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.combined import Rewards
from rlhf.rewards.conventions import RewardBatch
from rlhf.types import Group, Sample, Trajectory
from rlhf.utils.console import log, warn

_PAIR = ("chosen", "rejected")
_RESPONSE_COLUMNS = ("responses", "response", "output")
_IS_CHAT = "rlhf_is_chat"  # only on the way to _write_selected


def score(config: Config) -> Path:
    """Writes each row of data.input with its responses' rewards to `output`, and returns that path."""
    check_is_a_config(config, "score")
    output, scorer = output_path(config, ".json"), _ScoreWorker(config)
    needs_trial = not config.ray.workers  # a worker's machine may have what a reward needs, and this one lacks
    if not config.ray.workers:
        check_engine_settings(config.rollout)

    config, added = with_chosen_split(config, [TRAIN]), set[str]()

    def check(items: list[Item]) -> None:
        nonlocal needs_trial
        for item in items:
            group = scorer.group(item)
            kept_columns(item.place, item.row, config.data.keep)
            added.update(_added_names(item, config))
            if group.samples and needs_trial:
                scorer.rewards.try_on(group.prompt, len(group.samples), scorer.encode, None)
                needs_trial = False

    ranks = ranks_of_job(config)
    found = scan_input_across_ranks(config, check, ranks)
    warn_of_changed_columns(config, found, added)
    scorer.close()
    is_lmflow_file = all(is_lmflow(read_document(Path(name).expanduser())) for name in config.data.input)
    if output.suffix.lower() == ".json" and not (is_lmflow_file and config.score.write == "scores"):
        raise UserError("output: .json is for the scores of an LMFlow file. Use .jsonl or .parquet.")
    write = _write_lmflow if is_lmflow_file and output.suffix.lower() != ".parquet" else None
    if config.score.write != "scores":
        write = partial(_write_selected, config)
    job = job_identity("score", config, found, ("seed", "data.", "score.", "model.dtype"), scorer.tokenizer)
    fill_file_across_ranks(
        config, ranks, job, found, None, partial(_ScoreWorker, config), _summarize, write, scorer.rewards
    )
    log(f"The results of {found.rows} rows are in {output}")
    return output


class _ScoreWorker:
    def __init__(self, config: Config, replica: Ranks | None = None) -> None:
        """Makes the worker. With no `replica` it only checks rows, and loads no reward model."""
        self._config, self._replica = config, replica or ALONE
        self.rewards = Rewards(config.reward, (), config.model.trust_remote_code)
        self.rewards.refuse_self_judges()
        has_tokenizer = config.model.path or config.model.tokenizer
        self.tokenizer = load_policy_tokenizer(config, [config.model.path]) if has_tokenizer else None
        if self.rewards.needs_tokens and self.tokenizer is None:
            raise UserError("This reward counts tokens. Set model.path or model.tokenizer to say whose.")
        if replica:
            for reward in self.rewards.with_models:
                reward.load(resolve_dtype(config.model.dtype), config.rollout, replica)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False) if self.tokenizer else []

    def group(self, item: Item) -> Group:
        data, row = self._config.data, item.row
        if set(row) == {"text"} and isinstance(row["text"], str):  # LMFlow's text_only: the text is all there is
            parsed, texts = Row(item.place, "", {}, None), [row["text"]]
        else:
            parsed = parse_row(item.place, row, data, self.rewards.needs_answers)
            if first_column(row, _RESPONSE_COLUMNS) is None and all(column(row, side) is not None for side in _PAIR):
                parsed, texts = _pair(parsed, parse_row(item.place, row, data, kind="pair"))
            else:
                texts = _responses(item)
        self.rewards.check([parsed])
        for response in texts:
            check_characters(item.place, "a response", response)
        content = parsed.content
        text = content if isinstance(content, str) else "".join(f"{m['content']}\n" for m in content)
        if self.tokenizer and text:
            text = text_of(parsed, self.tokenizer, data)
        samples: list[Sample] = []
        prompt = prompt_of(parsed, text, [])
        for response, ids in zip(texts, map(self.encode, texts), strict=True):
            index = item.number << 20 | len(samples)
            samples.append(Sample(Trajectory([], ids, [True] * len(ids), [], "eos"), index, response))
        return Group(prompt, samples)

    def close(self) -> None:
        self.rewards.close()

    def __call__(self, chunk: Chunk) -> list[Result]:
        batch = list(map(self.group, chunk.items))
        if self._replica.rank == 0:
            batch = self.rewards.score(batch, None, self._config.seed)
        else:  # a replica's other ranks only take part in its reward models' forward passes
            for reward in self.rewards.with_models:
                if isinstance(reward, ClassifierReward):
                    reward.start(RewardBatch.of(batch))()
        results = []
        for item, group in zip(chunk.items, batch, strict=True):
            reasons = list(map(_reason, group.samples))
            added = {"reasons": reasons} if any(reasons) and self._config.score.write == "scores" else {}
            result = passed_through(item, self._config, [*_added_names(item, self._config), *added]) | added
            result["scores"] = [sample.reward for sample in group.samples]
            if self._config.score.write != "scores" or "responses" not in item.row:
                result["responses"] = [sample.text for sample in group.samples]
            if self._config.score.write != "scores":
                key = parse_row(item.place, item.row, self._config.data).key if group.prompt.content else None
                result[key if key and key in result else "prompt"] = group.prompt.content
                result[_IS_CHAT] = not isinstance(group.prompt.content, str)
            results.append(result)
        return results


def _reason(sample: Sample) -> str:
    """What the judges and the code grader said of a sample."""
    return "\n".join(str(text) for key, text in sample.extras.items() if key.endswith("/reason"))


def _added_names(item: Item, config: Config) -> list[str]:
    """The columns that the job writes, but for those that the responses came from, which it may reorder."""
    has_list = column(item.row, "responses") is not None
    if config.score.write == "best":
        return ["scores", "score"] + ["response"] * has_list
    if config.score.write == "pairs":
        is_a_pair = first_column(item.row, _RESPONSE_COLUMNS) is None
        return ["scores", "score_chosen", "score_rejected", *(() if is_a_pair else _PAIR)]
    return ["scores"]


def _responses(item: Item) -> list[str]:
    given = first_column(item.row, _RESPONSE_COLUMNS)
    if given is None:
        wanted = "responses, response, output, or chosen and rejected"
        raise UserError(f"{item.place}: the row has no {wanted}, among {', '.join(item.row)}.")
    listed = given if isinstance(given, list) else [given]
    texts: list[Any] = [response.get("text") if isinstance(response, dict) else response for response in listed]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{item.place}: a response is a string, and these are {given!r:.60}.")
    if isinstance(given, str) and column(item.row, "responses") is not None:
        raise UserError(
            f"{item.place}: responses is one string, not a list. For one response, name the column response."
        )
    return texts


def _pair(row: Row, pair: Row) -> tuple[Row, list[str]]:
    """The prompt, with any earlier turns that only the sides have, and the words of each side."""
    sides = [as_chat(reply, "assistant") for reply in pair.replies]
    if any(len(side) > 1 or "tool_calls" in side[0] for side in sides):
        raise UserError(f"{row.place}: score takes one reply in words on each side, and this pair has more.")
    has_earlier_turns = isinstance(pair.content, list) and len(pair.content) > 1
    return row._replace(content=pair.content) if has_earlier_turns else row, [side[0]["content"] for side in sides]


def _write_lmflow(path: Path, rows: Rows) -> None:
    def scored(row: Result) -> Result:
        pairs = zip(row.pop("scores"), row.pop("responses"), strict=True)
        outputs = [{"score": score, "text": text} for score, text in pairs]
        return (row if "input" in row else {"input": ""}) | {"output": outputs}

    write_lmflow(path, "text_to_scored_textlist", map(scored, rows()))


def _write_selected(config: Config, path: Path, rows: Rows) -> None:
    kind, left_out = config.score.write, set[int]()

    def selected() -> Iterator[Result]:
        for number, row in enumerate(rows()):
            scored = [pair for pair in zip(row.pop("scores"), row.pop("responses"), strict=True) if pair[0] is not None]
            if kind == "pairs":  # an empty reply cannot be a side
                scored = [(score, text) for score, text in scored if text.strip()]
            is_chat, row[NUMBER] = row.pop(_IS_CHAT), number
            best, worst = (pick(scored, key=lambda pair: pair[0], default=None) for pick in (max, min))
            if best is None or worst is None or (kind == "pairs" and best[0] == worst[0]):
                left_out.add(number)
            elif kind == "best":
                yield row | {"response": best[1], "score": best[0]}
            else:
                sides = [[{"role": "assistant", "content": text}] if is_chat else text for _, text in (best, worst)]
                yield row | dict(zip(_PAIR, sides, strict=True)) | {"score_chosen": best[0], "score_rejected": worst[0]}

    write_rows(config, path, selected)
    if left_out:
        lacking = "two replies with different scores" if kind == "pairs" else "score"
        warn(f"{len(left_out)} rows are left out, for having no {lacking}.")


def _summarize(results: Iterable[Result]) -> None:
    counts: Counter[str] = Counter()
    best = 0.0

    def scores() -> Iterator[float]:
        nonlocal best
        for result in results:
            own = result["scores"]
            counts["unscored"] += own.count(None)
            if isinstance(finish := result.get("finish"), list):  # as `generate` writes it
                counts["cut_off"] += finish.count("length")
            if all(column(result, side) is not None for side in _PAIR) and len(own) == 2 and None not in own:
                counts.update(pairs=1, right=int(own[0] > own[1]), ties=int(own[0] == own[1]))
            if scored := [score for score in own if score is not None]:
                counts.update(rows=1, with_several=int(len(scored) > 1))
                best += max(scored)
            yield from scored

    try:
        log(f"Mean score: {statistics.fmean(scores()):.4f}")
    except statistics.StatisticsError:
        warn("nothing was scored.")
    if counts["with_several"]:
        log(f"Mean of each row's best: {best / counts['rows']:.4f}")
    if counts["unscored"]:
        warn(f"{counts['unscored']} responses are unscored, and have null.")
    if counts["cut_off"]:
        warn(f"{counts['cut_off']} of the responses had been cut off, and were scored as they stand.")
    if pairs := counts["pairs"]:
        accuracy = counts["right"] / pairs
        log(f"Preference accuracy: {accuracy:.4f} over {pairs} pairs; {counts['ties']} ties count as wrong")
