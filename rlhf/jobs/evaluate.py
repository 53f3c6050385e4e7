"""`rlhf evaluate`: a model, or each checkpoint of a run, on one task."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.config.datasets import training_paths
from rlhf.config.load import check_is_a_config
from rlhf.config.schema import Config
from rlhf.data.columns import column, first_column, parse_row
from rlhf.data.documents import COLOSSAL, colossal_document
from rlhf.data.folders import TEST, TRAIN, VALIDATION, datasets_with_splits
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.envs.episodes import Episodes, Surroundings
from rlhf.envs.spec import EnvSpec
from rlhf.errors import BrokenWeights, UserError, first_few
from rlhf.inference.text import sample_of
from rlhf.jobs.batch.chunks import Chunk, Item, Result, Work, items_of
from rlhf.jobs.batch.inputs import Prompter, job_identity, ranks_of_job, scan_input_across_ranks, with_chosen_split
from rlhf.jobs.batch.output import Claim, Lines, edited, log_path
from rlhf.jobs.batch.run import run_work
from rlhf.jobs.batch.run_settings import with_data_settings_of_run
from rlhf.jobs.batch.sampling import check_sampling, play_groups, sample_groups, warn_of_cut_off
from rlhf.jobs.batch.served import ServedModel
from rlhf.jobs.evals.show import show_results
from rlhf.jobs.evals.summary import summarize
from rlhf.jobs.evals.sweep import Checkpoint, find_checkpoints
from rlhf.jobs.evals.tasks import Question, Tasks
from rlhf.models.files import model_identity
from rlhf.models.load import load_model_config, resolve_dtype
from rlhf.rewards.combined import Rewards
from rlhf.tracking.folder import json_line, replace_text
from rlhf.tracking.services import check_services
from rlhf.types import Group, Request, Sampling
from rlhf.utils.console import log, noise_to, warn
from rlhf.utils.redact import without_known_secrets

_CATEGORIES = ("category", "subject", "data_source", "datasource")


def evaluate(config: Config) -> list[dict[str, Any]]:
    """Measures a model, or a run's checkpoints. Returns the lines of results.jsonl, with one for each checkpoint."""
    check_is_a_config(config, "evaluate")
    check_services(config)
    if not config.output:
        raise UserError("output is required: a folder for the results.")
    check_sampling(config)
    config = with_chosen_split(config, [TEST, VALIDATION], takes_episodes=config.task.kind == "generate")
    config = with_data_settings_of_run(config)
    if config.task.shots:
        datasets_with_splits("data.train", training_paths(config), [TRAIN])  # to name the examples' files
    folder, sweep = Path(str(config.output)).expanduser(), find_checkpoints(config)
    prompter = _prompter(config, sweep)
    evaluator = _EvaluateWorker(config, prompter, swaps=False)
    ranks = ranks_of_job(config)
    with closing(evaluator):
        found = scan_input_across_ranks(config, evaluator.check, ranks)
    prompter.fit_to_input_across_ranks(ranks)
    job = job_identity(
        "evaluate", config, found, ("seed", "model.", "data.", "rollout.", "task.", "env."), prompter.tokenizer
    )
    job["model.path"] = config.model.path
    job["the environment or agent"] = evaluator.episodes and [evaluator.episodes.identity, evaluator.episodes.uses]
    rows, claim, details, broken = found.rows, None, dict[Any, Lines](), []
    try:
        with raise_on_all_ranks(ranks):
            if ranks.rank == 0:
                claim = _claim(folder, sweep, job, config, evaluator.rewards)
                tests = partial(_tests_of_lines, config)
                details = {c.weights: Lines(folder / f"{c.name}.jsonl", rows, tests) for c in sweep}
        remaining = ranks.broadcast_object([(key, lines.done) for key, lines in details.items() if lines.done < rows])
        with noise_to(log_path(config)):
            make_worker = partial(_EvaluateWorker, config, prompter, len(sweep) > 1)
            for weights, results in run_work(Work(config, remaining, found.checksums), make_worker, rows):
                if not isinstance(results, BrokenWeights):
                    details[weights].append(without_known_secrets(results))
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
        raise UserError(f"{first_few(broken)} could not be evaluated. The results of the others are in {folder}")
    return ranks.broadcast_object(list(_earlier_results(folder / "results.jsonl")) if ranks.rank == 0 else [])


def _claim(folder: Path, sweep: Sequence[Checkpoint], job: dict[str, Any], config: Config, rewards: Rewards) -> Claim:
    def weights_of(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
        return {f"the weights of {c.name}": model_identity(c.weights.adapter or c.weights.path) for c in checkpoints}

    begun = [c for c in sweep if (folder / f"{c.name}.jsonl").exists()]
    is_used = bool(begun) or folder.is_file() or (folder / "results.jsonl").exists()
    claim = Claim(folder, folder / ".evaluate.job", job | weights_of(begun), config, is_used, rewards)
    claim.write(weights_of(c for c in sweep if c not in begun))  # one that was broken may have been mended
    return claim


def _tests_of_lines(config: Config) -> Iterator[Callable[[Result], bool]]:
    def is_detail_of(item: Item, detail: Result) -> bool:
        return str(detail.get("row")).rpartition(":")[2] == item.place.rpartition(":")[2]  # the file may have moved

    return (partial(is_detail_of, item) for item in items_of(config))


def _prompter(config: Config, sweep: Sequence[Checkpoint]) -> Prompter:
    """Makes the prompter of the first checkpoint that has a config. Its tokenizer may be beside it, or its base's."""
    base = sweep[0].weights
    for checkpoint in sweep:
        with suppress(UserError):
            load_model_config(
                "model.path", checkpoint.weights.path, config.model.trust_remote_code, checkpoint.weights.revision
            )
            base = checkpoint.weights
            break
    folders = [c.weights.adapter or c.weights.path for c in sweep]
    folders += [config.model.path, *map(str, sorted(Path(config.model.path).glob("*/")))]
    with_tokenizer = [folder for folder in folders if Path(folder, "tokenizer_config.json").exists()]
    model = config.model.model_copy(update={"path": base.path, "revision": base.revision})
    return Prompter(config.model_copy(update={"model": model}), config.rollout.max_tokens, with_tokenizer)


class _EvaluateWorker:
    def __init__(self, config: Config, prompter: Prompter, swaps: bool, replica: Ranks | None = None) -> None:
        """Makes the worker. With no `replica` it only checks rows, and loads no model."""
        self._config, self._prompter, self._replica = config, prompter, replica or ALONE
        self._grades = config.task.kind == "generate"
        # A judge grades each sample by itself, since the mean of ranks would be the same for every model.
        configs = [reward.model_copy(update={"compare": False}) for reward in config.reward if self._grades]
        self.rewards = Rewards(configs, (), config.model.trust_remote_code)
        self.rewards.refuse_self_judges()
        code, wanted = EnvSpec.of(config.env), self.rewards.wants_environments
        lengths = prompter.prompt_tokens, prompter.max_length
        surroundings = Surroundings(prompter.tokenizer, wanted, *lengths, prompter.reader, prompter.most_images)
        self.episodes = Episodes(config, code, surroundings) if code else None
        self._is_plain = code is None or code.needs_a_reward  # the rows need prompts, and the job needs a reward
        self._tasks = Tasks(config, prompter, self.rewards.needs_answers, needs_prompts=self._is_plain)
        self._model = ServedModel(config, prompter, swaps, self._replica)
        self._has_tried = self._is_worker = replica is not None
        if replica:
            for reward in self.rewards.with_models:
                reward.load(resolve_dtype(config.model.dtype))

    def close(self) -> None:
        self.rewards.close()
        if self.episodes:
            self.episodes.close()

    def check(self, items: list[Item]) -> None:
        for item in items:
            self._check(item)

    def _check(self, item: Item) -> None:
        self._category(item)
        question = self._tasks.question(item)
        self._check_rewards(item)
        if question:
            answered = len(question.prompt.ids) + (question.greedy_tokens or 0) if question.prompt else 0
            self._prompter.longest = max(
                self._prompter.longest, answered, *(len(text.ids) + 1 for text in question.scored)
            )
        if self.episodes:
            self.episodes.code.environment_for(item.place, item.row)
        if question and question.prompt and not self._has_tried:
            environments = self.episodes.try_on([question.prompt], has_no_others=False) if self.episodes else {}
            if self.episodes and self.episodes.code.environments and not environments:  # the next row is tried
                return
            encode = partial(self._prompter.tokenizer.encode, add_special_tokens=False)
            self.rewards.try_on(
                question.prompt, self._config.rollout.samples, encode, None, next(iter(environments.values()), None)
            )
            self._has_tried = True

    def _check_rewards(self, item: Item) -> None:
        if self._grades:
            row = parse_row(
                item.place, item.row, self._config.data, self.rewards.needs_answers, needs_prompt=self._is_plain
            )
            self.rewards.check([row], required=self._is_plain and COLOSSAL not in item.row)
            if not self._is_worker:
                self._prompter.name_unused_fields([row])

    def __call__(self, chunk: Chunk) -> list[Result]:
        assert chunk.weights
        self._model.load(chunk.weights)
        questions = {item.number: question for item in chunk.items if (question := self._tasks.question(item))}
        logprobs = iter(self._model.score([text for question in questions.values() for text in question.scored]))
        generated = self._answers(questions)
        if self._replica.rank > 0:  # the replica's first rank has the same, and does the rest
            return []
        for item in chunk.items:
            self._check_rewards(item)
        scored = self.rewards.score(list(generated.values()), None, self._config.seed)
        generated = dict(zip(generated, scored, strict=True))
        results = []
        for item in chunk.items:
            question, group = questions.get(item.number), generated.get(item.number)
            detail: Result = {"dropped": True}
            if question:
                detail = question.finish([next(logprobs) for _ in question.scored], group)
            if group and group.samples[0].rewards:
                detail["scores"] = [sample.reward for sample in group.samples]
            results.append({"row": item.place} | self._category(item) | detail)
        return results

    def _answers(self, questions: dict[int, Question]) -> dict[int, Group]:
        model, tokenizer = self._model, self._prompter.tokenizer
        prompts = {number: question.prompt for number, question in questions.items() if question.prompt}
        greedy = [number for number in prompts if questions[number].greedy_tokens]
        sampled = {number: prompt for number, prompt in prompts.items() if number not in greedy}
        if self.episodes:
            answers = play_groups(model, self.episodes, sampled, self._config)
        else:
            answers = sample_groups(model, tokenizer, sampled, self._config)
        requests = [
            Request(
                prompts[n].ids,
                Sampling(questions[n].greedy_tokens, 0, eos_ids=model.eos_ids),
                0,
                images=prompts[n].images,
            )
            for n in greedy
        ]
        for number, trajectory in zip(greedy, model.generate(requests), strict=True):
            answers[number] = Group(prompts[number], [sample_of(tokenizer, trajectory, number, ())])
        return answers

    def _category(self, item: Item) -> Result:
        key = self._config.task.category_key
        if key and column(item.row, key) is None:
            raise UserError(f"{item.place}: task.category_key is '{key}', which is not among {', '.join(item.row)}.")
        found = first_column(item.row.get(COLOSSAL, {}) | item.row, [key] if key else _CATEGORIES)
        return {} if found is None else {"category": str(found)}


def _earlier_results(path: Path) -> list[Result]:
    """Reads the results of checkpoints that this sweep may not cover."""
    try:
        results = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
        return [{"checkpoint": result["checkpoint"], "step": result["step"]} | result for result in results]
    except (ValueError, KeyError, TypeError):
        raise edited(path, "it does not hold one result on each line") from None


def _report(details: dict[Checkpoint, Lines], config: Config, folder: Path) -> None:
    results = [{"checkpoint": c.name, "step": c.step, **summarize(lines)} for c, lines in details.items()]
    path = folder / "results.jsonl"
    by_name = {result["checkpoint"]: result for result in (*_earlier_results(path), *results)}
    everything = sorted(by_name.values(), key=lambda result: result["step"] or 0)
    replace_text(path, "".join(map(json_line, everything)))
    if COLOSSAL in next(items_of(config)).row:
        for checkpoint, lines in details.items():
            document = colossal_document((item.row for item in items_of(config)), lines)
            replace_text(folder / f"{checkpoint.name}.json", json.dumps(document, ensure_ascii=False, indent=1))
    for name, why in (
        ("dropped", "rows are too long, and left out (data.max_prompt_tokens)"),
        ("unscored", "responses are unscored"),
    ):
        if count := max((result.get(name, 0) for result in results), default=0):
            warn(f"{count} {why}.")
    worst = max(results, key=lambda result: result.get("cut_off", 0), default={})
    warn_of_cut_off(worst.get("cut_off", 0), worst.get("responses", 0), config)
    if everything:
        show_results(everything, config, folder)
        log(f"The results are in {path}")
