"""`rlhf evaluate`: a model, or each checkpoint of a run, on one task."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.batch.chunks import Chunk, Item, Result, Work, items_of
from rlhf.batch.inputs import Prompter, job_identity, scan_input
from rlhf.batch.output import Claim, Lines, log_path
from rlhf.batch.run import run_work
from rlhf.batch.sampling import check_sampling, sample_groups
from rlhf.batch.served import BrokenWeights, ServedModel
from rlhf.config.schema import Config
from rlhf.console import noise_to, say, warn
from rlhf.data.columns import column, parse_row
from rlhf.data.documents import COLOSSAL
from rlhf.dist import groups
from rlhf.dist.stop import agreed
from rlhf.errors import UserError, some
from rlhf.evals.show import show_results
from rlhf.evals.summary import summarize
from rlhf.evals.sweep import Checkpoint, find_checkpoints
from rlhf.evals.tasks import Tasks
from rlhf.infer.engine import sample_of
from rlhf.models.load import load_model_config, model_identity, resolve_dtype
from rlhf.rewards.combined import Rewards
from rlhf.track.folder import json_line, replace_text
from rlhf.types import Group, Request, Sampling

_CATEGORIES = ("category", "subject", "data_source", "datasource")
_COLOSSAL_KEYS = ("logits_over_choices", "loss_over_choices", "loss", "loss_sum", "token_num", "byte_num")


def evaluate(config: Config) -> None:
    if not config.output:
        raise UserError("output is required: a folder for the results.")
    check_sampling(config)
    folder, sweep = Path(config.output).expanduser(), find_checkpoints(config)
    prompter = _prompter(config, sweep)
    evaluator = _Evaluator(config, prompter, swaps=False)
    rows, identity = scan_input(config, evaluator.check)
    evaluator.rewards.close()
    job = job_identity("evaluate", config, identity, ("seed", "model.", "data.", "rollout.", "task."))
    job |= {"reward": evaluator.rewards.identities, "model.path": config.model.path}
    claim, details = None, dict[Any, Lines]()
    with agreed():
        if groups.rank() == 0:
            job |= {f"the weights of {c.name}": model_identity(c.weights.adapter or c.weights.path) for c in sweep}
            fresh = {
                key: job.pop(key)
                for c in sweep
                if not (folder / f"{c.name}.jsonl").exists() and (key := f"the weights of {c.name}")
            }
            is_used = folder.is_file() or any(
                (folder / f"{name}.jsonl").exists() for name in ("results", *(c.name for c in sweep))
            )
            claim = Claim(folder, folder / ".evaluate.job", job, config, is_used)
            claim.add(fresh)  # one that was broken may have been mended
            details = {c.weights: Lines(folder / f"{c.name}.jsonl") for c in sweep}
    remaining = groups.all_gather([(weights, lines.done) for weights, lines in details.items() if lines.done < rows])[0]
    broken = []
    try:
        with noise_to(log_path(config)):
            make_worker = partial(_Evaluator, config, prompter, swaps=len(sweep) > 1, loads=True)
            for weights, results in run_work(Work(config, remaining), make_worker, rows):
                if not isinstance(results, BrokenWeights):
                    details[weights].append(results)
                elif len(sweep) == 1:
                    raise results
                else:
                    broken.append(next(c.name for c in sweep if c.weights == weights))
                    warn(f"{broken[-1]} is skipped: {results}")
            if claim:
                whole = {c: details[c.weights] for c in sweep if c.name not in broken}
                _report(whole, config, folder)
    finally:
        if claim:
            claim.release()
    if broken:
        raise UserError(f"{some(broken)} could not be evaluated. The results of the others are in {folder}")


def _prompter(config: Config, sweep: Sequence[Checkpoint]) -> Prompter:
    """From the first checkpoint that has a config. Its tokenizer may be beside it, or its base's."""
    path = sweep[0].weights.path
    for checkpoint in sweep:
        with suppress(UserError):
            load_model_config("model.path", checkpoint.weights.path, config.model.trust_remote_code)
            path = checkpoint.weights.path
            break
    folders = [c.weights.adapter or c.weights.path for c in sweep] + [
        config.model.path,
        *map(str, sorted(Path(config.model.path).glob("*/"))),
    ]
    return Prompter(
        config, path, config.rollout.max_tokens, [f for f in folders if Path(f, "tokenizer_config.json").exists()]
    )


class _Evaluator:
    def __init__(self, config: Config, prompter: Prompter, swaps: bool, loads: bool = False) -> None:
        self._config, self._prompter = config, prompter
        self._grades = config.task.kind == "generate"
        self.rewards = Rewards(config.reward if self._grades else (), (), config.model.trust_remote_code)
        self._tasks = Tasks(config, prompter, self.rewards.needs_answers)
        self._model = ServedModel(config, prompter.tokenizer, prompter.max_length, swaps)
        self._has_tried = loads
        for classifier in self.rewards.classifiers if loads else ():
            classifier.load(resolve_dtype(config.model.dtype))

    def check(self, item: Item) -> None:
        self._category(item)
        question = self._tasks.question(item)
        self._check_rewards(item)
        if question and question.prompt and not self._has_tried:
            encode = partial(self._prompter.tokenizer.encode, add_special_tokens=False)
            self.rewards.try_on(question.prompt, self._config.rollout.samples, encode, None)
            self._has_tried = True

    def _check_rewards(self, item: Item) -> None:
        if self._grades:
            self.rewards.check(
                [parse_row(item.place, item.row, self._config.data, self.rewards.needs_answers)],
                COLOSSAL not in item.row,
            )

    def __call__(self, chunk: Chunk) -> list[Result]:
        assert chunk.weights
        model, tokenizer = self._model, self._prompter.tokenizer
        model.load(chunk.weights)
        questions = {item.number: question for item in chunk.items if (question := self._tasks.question(item))}
        logprobs = iter(model.score([text for question in questions.values() for text in question.scored]))
        generated = sample_groups(
            model,
            tokenizer,
            {n: q.prompt for n, q in questions.items() if q.prompt and not q.greedy_tokens},
            self._config,
        )
        greedy = {
            n: (q.prompt, Sampling(q.greedy_tokens, 0, eos_ids=model.eos_ids))
            for n, q in questions.items()
            if q.prompt and q.greedy_tokens
        }
        answers = model.generate([Request(prompt.ids, sampling, 0) for prompt, sampling in greedy.values()])
        generated |= {
            n: Group(greedy[n][0], [sample_of(tokenizer, answer, n, ())])
            for n, answer in zip(greedy, answers, strict=True)
        }
        if groups.bound_rank() > 0:  # the replica's first rank has the same, and does the rest
            return []
        for item in chunk.items:
            self._check_rewards(item)
        self.rewards.score(list(generated.values()), None, self._config.seed)
        results = []
        for item in chunk.items:
            question, group = questions.get(item.number), generated.get(item.number)
            detail: Result = (
                question.finish([next(logprobs) for _ in question.scored], group) if question else {"dropped": True}
            )
            if group and group.samples[0].rewards:
                detail["scores"] = [sample.reward for sample in group.samples]
            results.append({"row": item.place} | self._category(item) | detail)
        return results

    def _category(self, item: Item) -> Result:
        key = self._config.task.category_key
        if key and column(item.row, key) is None:
            raise UserError(f"{item.place}: task.category_key is '{key}', which is not among {', '.join(item.row)}.")
        found = (column(item.row.get(COLOSSAL, {}) | item.row, name) for name in ([key] if key else _CATEGORIES))
        return next(({"category": str(value)} for value in found if value is not None), {})


def _report(details: dict[Checkpoint, Lines], config: Config, folder: Path) -> None:
    results = [{"checkpoint": c.name, "step": c.step, **summarize(lines)} for c, lines in details.items()]
    path = folder / "results.jsonl"
    earlier = (
        [result for result in Lines(path) if result["checkpoint"] not in {c.name for c in details}]
        if path.exists()
        else []
    )
    everything = sorted([*earlier, *results], key=lambda result: result["step"] or 0)
    replace_text(path, "".join(map(json_line, everything)))
    if COLOSSAL in next(items_of(config)).row:
        for checkpoint, lines in details.items():
            replace_text(
                folder / f"{checkpoint.name}.json",
                json.dumps(_colossal(items_of(config), lines), ensure_ascii=False, indent=1),
            )
    for name, why in (
        ("dropped", "rows are too long, and left out (data.max_prompt_tokens)"),
        ("unscored", "responses are unscored"),
    ):
        if count := max((result.get(name, 0) for result in results), default=0):
            warn(f"{count} {why}.")
    if everything:
        show_results(everything, config, folder)
        say(f"The results are in {path}")


def _colossal(items: Iterable[Item], details: Iterable[Result]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for item, detail in zip(items, details, strict=True):
        if around := item.row.pop(COLOSSAL, None):
            sample = item.row | {key: detail[key] for key in _COLOSSAL_KEYS if key in detail}
            if "output" in detail:
                sample["output"] = (
                    [*sample["output"], detail["output"]]
                    if isinstance(sample.get("output"), list)
                    else detail["output"]
                )
            part = document.setdefault(around["split"], {}).setdefault(
                around["category"], {"inference_kwargs": around["settings"], "data": []}
            )
            part["data"].append(sample)
    return document
