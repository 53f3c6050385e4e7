"""RLTask: everything of an RL run that can be read and checked before a model's weights load."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf.algorithms.advantages import GroupAdvantage
from rlhf.algorithms.losses import PolicyLoss
from rlhf.algorithms.user_functions import UserLoss, group_advantage, policy_loss
from rlhf.config.datasets import DataSet, all_sets, held_out_sets, naming_the_set, training_sets
from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.config.schema import USUAL_PROMPT_TOKENS, Config
from rlhf.data.hints import Hints
from rlhf.data.images import ImageReader
from rlhf.data.prompt_set import PromptSet
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.envs.by_set import EpisodesBySet, closed_on_error, specs_of_sets
from rlhf.envs.episodes import Surroundings
from rlhf.envs.spec import EnvSpec
from rlhf.errors import UserError
from rlhf.inference.select import check_engine_settings
from rlhf.learner.zero import user_config
from rlhf.models.load import context_length, length_limit, resolve_dtype
from rlhf.rewards.combined import Rewards, RewardsBySet
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.chooser import Chooser
from rlhf.train.arguments import GivenModel
from rlhf.train.preflight import (
    check_models,
    check_tokens,
    check_training_keys,
    checked_processor,
    image_reader,
)
from rlhf.train.prompt_reader import PromptReader
from rlhf.types import Group, Model, Processor, Prompt, Tokenizer
from rlhf.utils.console import log

_MOST_TRIALS = 8  # of the rewards, on rows of different shapes


@dataclass(frozen=True)
class RLTask:
    """The prompts, rewards, environments and loss of an RL run, once they have been checked."""

    tokenizer: Tokenizer
    train: PromptSet
    eval: dict[str, PromptSet]  # a single set has the empty name
    rewards: Rewards
    episodes: EpisodesBySet
    group_advantage: GroupAdvantage | None  # None where each token has its own advantage, as in PPO
    loss: PolicyLoss | UserLoss | None
    prompt_tokens: int  # of the longest prompt
    max_length: int  # of a prompt with its response
    prompt_limit: int  # the most tokens that a prompt may have
    processor: Processor | None  # None unless the data has images
    most_images: int  # in one prompt
    chooser: Chooser | None
    read_held_out: Callable[[DataSet], PromptSet]  # for `Trainer.evaluate`

    @property
    def reward_models(self) -> list[Model]:
        return [reward.model for reward in self.rewards.with_models]


def load_rl_task_across_ranks(
    config: Config,
    functions: Sequence[Callable[..., object] | str],
    code: EnvSpec | None,
    chooser: object,
    given: GivenModel,
    ranks: Ranks,
) -> RLTask:
    policy = given.architecture(config)
    check_training_keys(config)
    top_level = Rewards(config.reward, functions, config.model.trust_remote_code)
    rewards_of_sets = _rewards_of_sets(config, top_level)
    advantage = None if config.algo.advantage in PER_TOKEN_ADVANTAGES else group_advantage(config.algo.advantage)
    loss, hook = policy_loss(config.algo.loss), _chooser(config, chooser)
    tokenizer = given.load_tokenizer(config)
    context = check_models(config, policy, tokenizer)
    check_engine_settings(config.rollout, config.rollout.dedicated_ranks or ranks.size)
    user_config(config.train, resolve_dtype(config.model.dtype))

    # The prompts.
    new_tokens = max(config.rollout.max_tokens, config.eval.max_tokens or 0)
    limit, reader = _prompt_limit(config, new_tokens, context), image_reader(config, policy, given)
    prompt_reader = PromptReader(config, rewards_of_sets, specs_of_sets(config, code))
    sets: dict[str, PromptSet] = {}
    hinted = 0
    with raise_on_all_ranks(ranks):  # one rank reads for all
        if ranks.rank == 0:
            sets = prompt_reader.read(tokenizer, limit, reader)
            check_tokens(max(prompts.highest_token for prompts in sets.values()), config, policy)
            hinted = _longest_with_hint(config, sets, tokenizer, limit, bool(prompt_reader.specs))
            if hook:
                hook.start(sets["data.train"])
    sets, hinted = ranks.broadcast_object((sets, hinted))
    most_images = max(_most_images_of_episodes(config, reader), *(prompts.most_images for prompts in sets.values()))
    processor = checked_processor(config, reader, most_images)

    # The rewards and the episodes.
    prompt_reader.check_rewards(sets)
    is_same_for_all = all(rewards is top_level for rewards in rewards_of_sets.values())
    rewards = top_level if is_same_for_all else RewardsBySet(top_level, rewards_of_sets)
    for judge in rewards.self_judges:
        judge.read_with(tokenizer, context_length(policy))
    if config.algo.name == "distill" and rewards.terms:
        log("distill only measures the reward. To learn from it too, run grpo with teacher.path and algo.distill_coef.")
    longest = max(hinted, *(prompts.longest for prompts in sets.values()))
    if prompt_reader.specs:  # episodes make their own prompts, whose lengths can only be guessed
        longest = limit = limit if config.data.max_prompt_tokens else min(limit, max(2 * longest, USUAL_PROMPT_TOKENS))
    surroundings = Surroundings(tokenizer, rewards.wants_environments, limit, limit + new_tokens, reader, most_images)
    episodes = EpisodesBySet(config, code, surroundings)
    with closed_on_error(episodes):
        _try_rewards(config, rewards, sets, tokenizer, episodes)
    if config.rollout.dedicated_ranks or ranks.rank % config.rollout.tensor_parallel:  # another rank plays them
        episodes.close()

    held_out = {dataset.name: sets[dataset.key] for dataset in held_out_sets(config)}
    return RLTask(
        tokenizer,
        sets["data.train"],
        held_out,
        rewards,
        episodes,
        advantage,
        loss,
        longest,
        longest + new_tokens,
        limit,
        processor,
        most_images,
        hook,
        partial(prompt_reader.read_held_out, tokenizer=tokenizer, limit=limit, reader=reader if processor else None),
    )


def _longest_with_hint(
    config: Config, sets: dict[str, PromptSet], tokenizer: Tokenizer, limit: int, has_episodes: bool
) -> int:
    if not config.teacher.hint:
        return 0
    if has_episodes:
        raise UserError("teacher.hint is for prompts of one turn, since an environment or an agent makes its own.")
    hints = Hints(config.teacher.hint, tokenizer, config.data.chat_template_kwargs)
    return hints.longest(itertools.chain(*sets.values()), limit)


def _rewards_of_sets(config: Config, top_level: Rewards) -> dict[str, Rewards]:
    """Returns each set's rewards, by its key. Sets with equal rewards share them, and so their models and workers."""
    by_set: dict[str, Rewards] = {}
    for dataset in all_sets(config):
        equal = [of for of in by_set.values() if of is not top_level and of.given_configs == dataset.reward != ()]
        if not dataset.has_own_reward:
            by_set[dataset.key] = top_level
        else:
            with naming_the_set(dataset.key):
                by_set[dataset.key] = equal[0] if equal else Rewards(dataset.reward, (), config.model.trust_remote_code)
    if top_level.has_given_functions and top_level not in by_set.values():
        raise UserError("Trainer was given a reward, but every set of data.train has its own. Remove one or the other.")
    return by_set


def _chooser(config: Config, given: object) -> Chooser | None:
    if given is None and not config.data.chooser:
        return None
    in_conflict: dict[str, object] = {f"{dataset.key}.weight": dataset.weight for dataset in training_sets(config)}
    in_conflict |= {"data.weights": config.data.weights, "rollout.extra_prompts": config.rollout.extra_prompts}
    for key, value in in_conflict.items():
        if value:
            raise UserError(f"A chooser chooses every prompt, so remove {key}.")
    return Chooser(config.data.chooser if given is None else given)


def _most_images_of_episodes(config: Config, reader: ImageReader | None) -> int:
    most = max(dataset.env.max_images for dataset in all_sets(config))
    if most and reader is None:
        raise UserError("env.max_images needs a vision-language model, and data.images=true. Remove the key.")
    return most


def _prompt_limit(config: Config, new_tokens: int, context: int | None) -> int:
    if context and new_tokens >= context:
        raise UserError(
            f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {context}. "
            "Lower rollout.max_tokens and eval.max_tokens."
        )
    return length_limit(config.data.max_prompt_tokens, context and context - new_tokens)


def _try_rewards(
    config: Config, rewards: Rewards, sets: dict[str, PromptSet], tokenizer: Tokenizer, episodes: EpisodesBySet
) -> None:
    """Tries each set's environment, and its rewards on the first prompt of each shape."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    state = trainer_state(config, 0, len(sets["data.train"]))
    environments = {}
    for of_set in dict.fromkeys(episodes.values()):
        prompts = (prompt for prompt in itertools.chain(*sets.values()) if episodes.get(prompt.dataset) is of_set)
        environments[of_set] = of_set.try_on(prompts)
    trials: dict[object, dict[object, Prompt]] = defaultdict(dict)  # by the rewards that apply, and then by shape
    for of_key in sets.values():
        for (_, shape), index in of_key.examples.items():
            terms = tuple(name for name in rewards.terms if rewards.applies(name, Group(of_key[index], [])))
            trials[terms].setdefault(shape, of_key[index])
    for by_shape in trials.values():
        for prompt in list(by_shape.values())[:_MOST_TRIALS]:
            environment = None
            if own := episodes.get(prompt.dataset):
                environment = environments[own].get(own.code.environment_for(prompt.row, prompt.columns))
            rewards.try_on(prompt, config.rollout.samples, encode, state, environment)
