"""Rewards: the terms of a run's reward, weighted and summed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from rlhf.config.load import validate
from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.data.text import check_characters
from rlhf.distributed.rng import preserved_rng
from rlhf.errors import UserError
from rlhf.rewards.calls import Function
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.code import CodeReward
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.environments import Wanted
from rlhf.rewards.functions import FunctionReward, GraderReward
from rlhf.rewards.graders import GRADERS
from rlhf.rewards.local_judge import LocalJudge, SelfJudge
from rlhf.rewards.placing import placed
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score, check_size, warn_of_failures
from rlhf.rewards.server import ServerReward
from rlhf.rewards.server_judge import ServerJudge
from rlhf.types import Group, Prompt, Sample, Trajectory
from rlhf.utils.console import warn

# The run's metrics under reward/ have these names, so no term may take one.
_RESERVED_NAMES = ("mean", "std", "min", "max", "unscored", "flat_groups", "source", "environment")


class Rewards:
    """The terms of a run's reward, which scores groups by their weighted sum.

    If `functions` or graders' names are given, they take the place of the configs' `fn`, `model` and `url`. The other
    keys still apply.
    """

    def __init__(
        self, configs: Sequence[RewardConfig], functions: Sequence[Function | str] = (), trust_remote_code: bool = False
    ) -> None:
        for function in functions:
            if not (callable(function) or (function and isinstance(function, str))):
                raise UserError(f"reward must be a function, a grader's name or a list of them, not {function!r:.60}.")
        if len(configs) > 1 and not functions and not all(config.has_source for config in configs):
            raise UserError("Each reward needs one of reward.fn, reward.model, reward.url and reward.judge.")
        self.terms: dict[str, tuple[Reward, RewardConfig]] = {}  # by the name in the metrics
        self.given_configs, self.has_given_functions = tuple(configs), bool(functions)
        if functions:
            for function, config in zip(functions, _configs_for_functions(configs, len(functions)), strict=True):
                if isinstance(function, str):
                    config = _config_for_name(function, config, configs)
                    self._add(_make_reward(config, trust_remote_code), config)
                else:
                    self._add(FunctionReward(function, config), config)
            self.configs = tuple(config for _, config in self.terms.values())
        else:
            self.configs = tuple(configs)
            for config in self.configs:
                if config.has_source:
                    self._add(_make_reward(config, trust_remote_code), config)

    def _add(self, reward: Reward, config: RewardConfig) -> str:
        name, number = reward.name, 1
        while name in self.terms or name in _RESERVED_NAMES:
            number += 1
            name = f"{reward.name}_{number}"
        self.terms[name] = reward, config
        return name

    def applies(self, name: str, group: Group) -> bool:
        """Whether the term of this name scores the group."""
        return True

    @property
    def weights(self) -> dict[str, float]:
        return {name: config.weight for name, (_, config) in self.terms.items()}

    @property
    def with_models(self) -> list[ClassifierReward | LocalJudge]:
        """The terms that have a model of their own to load."""
        return [reward for reward, _ in self.terms.values() if isinstance(reward, ClassifierReward | LocalJudge)]

    @property
    def self_judges(self) -> list[SelfJudge]:
        return [reward for reward, _ in self.terms.values() if isinstance(reward, SelfJudge)]

    def identity(self) -> dict[str, list[object]]:
        """What a resumed run or job must find unchanged, with an entry for each term in each list.

        It may hold secrets, so pass it through `comparable` before it is saved.
        """
        pairs = self.terms.values()
        return {
            "reward": [f"{config.weight:g} x {reward.identity}" for reward, config in pairs],
            "reward.kwargs": [config.kwargs for _, config in pairs],
            "reward.url": [config.url for _, config in pairs],
            "what the rewards use": [reward.uses for reward, _ in pairs],
        }

    @property
    def needs_answers(self) -> bool:
        return any(reward.needs_answers for reward, _ in self.terms.values())

    @property
    def reads_any_column(self) -> bool:
        """Whether a term is handed a row's other columns, as the user's own functions and servers are."""
        return any(reward.reads_any_column for reward, _ in self.terms.values())

    @property
    def own_columns(self) -> set[str]:
        return {name for reward, _ in self.terms.values() for name in reward.own_columns}

    @property
    def needs_tokens(self) -> bool:
        return any(reward.needs_tokens for reward, _ in self.terms.values())

    @property
    def wants_environments(self) -> Wanted:
        wanted = {reward.wants_environments for reward, _ in self.terms.values()}
        return "yes" if "yes" in wanted else "perhaps" if "perhaps" in wanted else "no"

    def choose_default(self, rows: Sequence[Row]) -> None:
        """Chooses reward.fn=auto if no reward was given, and every row has an answer and names its data set."""
        if not self.terms and rows and all(row.source and row.answer is not None for row in rows):
            config = self.configs[0] if self.configs else RewardConfig()
            config = config.model_copy(update={"fn": "auto"})
            self._add(GraderReward(config), config)

    def check(self, rows: Sequence[Row], required: bool = True) -> None:
        """Shows the terms at least one row of each shape, before scoring. With `required`, a term must exist."""
        self.choose_default(rows)
        if not self.terms and required:
            raise UserError("There is no reward. Set reward.fn, reward.model, reward.url or reward.judge.")
        for reward, _ in self.terms.values():
            reward.check(rows)

    def check_answers(self, rows: Sequence[Row]) -> None:
        """Refuses a row that a built-in grader or a judge cannot use. Unlike `check`, this must see every row."""
        for reward, _ in self.terms.values():
            if reward.checks_every_row:
                reward.check(rows)

    def try_on(
        self,
        prompt: Prompt,
        samples: int,
        encode: Callable[[str], list[int]],
        state: object,
        environment: object = None,
    ) -> None:
        """Tries each term on a made-up group of `samples` responses, so that a mistake shows before a model loads."""
        text = "The answer is 1." if prompt.answer is None else str(prompt.answer)
        check_characters(prompt.row, "the answer", text)
        ids = encode(text) or [0]
        trial = []
        for index in range(samples):
            trajectory = Trajectory(prompt.ids, ids, action_mask=[True] * len(ids), logprobs=[], finish="eos")
            trial.append(Sample(trajectory, index, text, environment=environment))
        try:
            with preserved_rng():
                for name, (reward, config) in self.terms.items():
                    if (batch := self._batch_for(name, [Group(prompt, trial)], state)).samples:
                        warn_of_failures(name, reward.try_on(batch), [prompt.row] * samples, config.on_error)
        except UserError as error:
            raise UserError(f"{error} (This was a trial, on the response {text!r:.40}.)") from None

    def run_sharded_models_across_ranks(self, groups: Sequence[Group], seed: int) -> dict[str, PendingScores]:
        """Runs the reward models of which each rank holds a part. A rank with no groups must call this too."""
        return {
            name: reward.scores_across_ranks(self._batch_for(name, groups, seed=seed)).copy
            for name, (reward, _) in self.terms.items()
            if reward.is_sharded
        }

    def score(
        self,
        groups: Sequence[Group],
        state: object = None,
        seed: int = 0,
        started: Mapping[str, PendingScores] | None = None,
    ) -> list[Group]:
        """Returns new groups, whose samples have their rewards. `state` is TRL's `trainer_state`.

        `started` has the terms that are at work on these groups already.
        """
        batches = {name: self._batch_for(name, groups, state, seed) for name in self.terms}
        batches, started = {name: batch for name, batch in batches.items() if batch.samples}, started or {}
        if not batches:
            return list(groups)
        try:
            pending = {name: started.get(name) or self.terms[name][0].start(batch) for name, batch in batches.items()}
            scores = {name: wait() for name, wait in pending.items()}
        except BaseException:
            self.close()  # which cancels the calls that are still running
            raise
        for name, batch in batches.items():
            warn_of_failures(name, scores[name], [prompt.row for prompt in batch.prompts], self.terms[name][1].on_error)
        remaining = {name: iter(of_term) for name, of_term in scores.items()}
        return [self._scored_group(group, remaining) for group in groups]

    def _batch_for(self, name: str, groups: Sequence[Group], state: object = None, seed: int = 0) -> RewardBatch:
        return RewardBatch.of([group for group in groups if self.applies(name, group)], state, seed)

    def _scored_group(self, group: Group, remaining: Mapping[str, Iterator[Score]]) -> Group:
        """Takes the group's scores from those that remain of each term."""
        names, samples = [name for name in remaining if self.applies(name, group)], []
        for sample in group.samples:
            if not sample.failure:
                sample = self._with_scores(sample, {name: next(remaining[name]) for name in names}, group.prompt.row)
            samples.append(sample)
        lowest = min((sample.reward for sample in samples if sample.reward is not None), default=None)
        gives_lowest = {name for name in names if self.terms[name][1].on_error == "lowest"}
        for index, sample in enumerate(samples):
            if gives_lowest.intersection(sample.failed):
                samples[index] = replace(sample, reward=lowest, placed_rewards=())
        return Group(group.prompt, samples)

    def _with_scores(self, sample: Sample, scores: Mapping[str, Score], place: str) -> Sample:
        """The sample with the weighted sum of `scores` as its reward.

        As in TRL, a term that gives None is left out of the sum. If all do, or any fails, the sample is unscored.
        """
        reward = sample.reward  # the environment's reward, if there is one
        weights = {name: self.terms[name][1].weight for name in scores}
        for name, score in scores.items():
            if score.value is not None:
                reward = (reward or 0.0) + weights[name] * score.value
        failed = tuple(name for name, score in scores.items() if score.failure)
        if failed:  # the sum of the other terms would count the failure as a 0
            reward = None
        check_size("The weighted sum of the rewards", reward or 0.0, place)
        rewards = {**sample.rewards, **{name: score.value for name, score in scores.items()}}
        extras = {f"{name}/{key}": value for name, score in scores.items() for key, value in score.extras.items()}
        placed_rewards = list(sample.placed_rewards)
        for name, weight in weights.items():
            if scores[name].parts and sample.trajectory.prompt_ids:  # the score command needs only their sum
                own = placed(scores[name].parts, sample, f"Reward '{name}', on {place},")
                placed_rewards += [(action, weight * value) for action, value in own]
        return replace(
            sample,
            reward=reward,
            rewards=rewards,
            placed_rewards=placed_rewards,
            extras={**sample.extras, **extras},
            metrics={key: value for score in scores.values() for key, value in score.metrics.items()},
            failed=failed,
            environment=None,
        )

    def refuse_self_judges(self) -> None:
        """For a batch job, which has no starting model."""
        if self.self_judges:
            raise UserError("reward.judge=self is for training. Set it to the path of the model that is to judge.")

    def close(self) -> None:
        for reward, _ in self.terms.values():
            reward.close()


class RewardsBySet(Rewards):
    """The rewards of a run with named sets. Each term scores only the groups of the sets that have it."""

    def __init__(self, top_level: Rewards, by_set: Mapping[str, Rewards]) -> None:
        """`by_set` goes by the sets' keys in the config. Sets with equal rewards have one object."""
        self.terms, self.configs = {}, top_level.configs
        self.given_configs, self.has_given_functions = top_level.given_configs, top_level.has_given_functions
        self._sets_of_term: dict[str, list[str]] = {}
        for rewards in dict.fromkeys(by_set.values()):
            for reward, config in rewards.terms.values():
                self._sets_of_term[self._add(reward, config)] = [key for key in by_set if by_set[key] is rewards]

    def applies(self, name: str, group: Group) -> bool:
        return group.prompt.dataset in self._sets_of_term[name]

    def identity(self) -> dict[str, list[object]]:
        return super().identity() | {"the sets of each reward": list(self._sets_of_term.values())}


def _configs_for_functions(configs: Sequence[RewardConfig], count: int) -> tuple[RewardConfig, ...]:
    """A config for each of `count` functions. A single config serves them all, and `count` configs pair up in order."""
    options = [config.without_source() for config in configs] or [RewardConfig()]
    if len(options) == count:
        return tuple(options)
    if len(options) == 1:
        return tuple(options * count)
    mismatch = f"the config lists {len(options)} rewards, and Trainer was given {count}"
    if not any(config.has_source for config in configs):
        raise UserError(f"reward: {mismatch}. List one reward for each function, or a single one for all of them.")
    warn(f"{mismatch} in their place, so only the reward keys that they all share apply.")
    values = [option.model_dump() for option in options]
    shared = {key: value for key, value in values[0].items() if all(other[key] == value for other in values)}
    return (RewardConfig(**shared),) * count


def _config_for_name(name: str, options: RewardConfig, configs: Sequence[RewardConfig]) -> RewardConfig:
    pattern = next((config.pattern for config in configs if config.fn == name), None)
    return validate(RewardConfig, options.keys_not_at_default() | {"fn": name, "pattern": pattern})


def _make_reward(config: RewardConfig, trust_remote_code: bool) -> Reward:
    if config.judge == "self":
        return SelfJudge(config)
    if config.judge:
        return ServerJudge(config) if config.judge_is_a_server else LocalJudge(config, trust_remote_code)
    if config.fn == "code":
        return CodeReward(config)
    if config.model:
        return ClassifierReward(config, trust_remote_code)
    if config.url:
        return ServerReward(config)
    if config.fn in GRADERS:
        return GraderReward(config)
    return FunctionReward(str(config.fn), config)
