"""RLTask: everything of an RL run that can be read and checked before a model's weights load."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf.algorithms.advantages import GroupAdvantage
from rlhf.algorithms.losses import PolicyLoss
from rlhf.algorithms.user_functions import group_advantage, policy_loss
from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.config.schema import USUAL_PROMPT_TOKENS, Config
from rlhf.data.columns import Row, parse_row, raw_rows
from rlhf.data.images import ImageReader
from rlhf.data.order import dataset_names
from rlhf.data.prompt_set import PromptSet, batches, build_prompts
from rlhf.data.unused_columns import name_unused_fields
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.envs.episodes import Episodes, closed_on_error
from rlhf.envs.spec import EnvSpec
from rlhf.errors import UserError
from rlhf.inference.select import check_engine_settings
from rlhf.learner.zero import user_config
from rlhf.models.load import length_limit, resolve_dtype
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.chooser import Chooser
from rlhf.train.arguments import GivenModel
from rlhf.train.preflight import (
    check_mixture,
    check_models,
    check_tokens,
    check_training_keys,
    checked_processor,
    datasets_by_key,
    eval_datasets,
    eval_key,
    image_reader,
)
from rlhf.types import Model, Processor, Tokenizer
from rlhf.utils.console import log, warn

_MOST_TRIALS = 8  # of the rewards, on rows of different shapes


@dataclass(frozen=True)
class RLTask:
    """The prompts, rewards, environments and loss of an RL run, once they have been checked."""

    tokenizer: Tokenizer
    train: PromptSet
    eval: dict[str, PromptSet]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None
    group_advantage: GroupAdvantage | None  # None where each token has its own advantage, as in PPO
    loss: PolicyLoss
    prompt_tokens: int  # of the longest prompt
    max_length: int  # of a prompt with its response
    prompt_limit: int  # the most tokens that a prompt may have
    processor: Processor | None  # None unless the data has images
    most_images: int  # in one prompt
    chooser: Chooser | None

    @property
    def reward_models(self) -> list[Model]:
        return [classifier.model for classifier in self.rewards.classifiers]


def load_rl_task_across_ranks(
    config: Config,
    functions: Sequence[Callable[..., object]],
    code: EnvSpec | None,
    chooser: object,
    given: GivenModel,
    ranks: Ranks,
) -> RLTask:
    policy = given.architecture(config)
    check_training_keys(config)
    trust = config.model.trust_remote_code
    rewards = Rewards(config.reward, functions, trust)
    advantage = None if config.algo.advantage in PER_TOKEN_ADVANTAGES else group_advantage(config.algo.advantage)
    loss = policy_loss(config.algo.loss)
    if chooser is not None and (config.data.weights or config.rollout.extra_prompts):
        other = "data.weights" if config.data.weights else "rollout.extra_prompts"
        raise UserError(f"A chooser chooses every prompt, so remove {other}.")
    hook = (
        None
        if chooser is None and not config.data.chooser
        else Chooser(config.data.chooser if chooser is None else chooser)
    )
    tokenizer = given.load_tokenizer(config)
    context = check_models(config, policy, tokenizer)
    check_engine_settings(config.rollout, config.rollout.dedicated_ranks or ranks.size)
    user_config(config.train, resolve_dtype(config.model.dtype))

    new_tokens = max(config.rollout.max_tokens, config.eval.max_tokens or 0)
    limit = _prompt_limit(config, new_tokens, context)
    needs_reward = _needs_reward(config, code)
    reader = None if code else image_reader(config, policy, given)
    sets: dict[str, PromptSet] = {}
    with raise_on_all_ranks(ranks):  # one rank reads for all
        if ranks.rank == 0:
            sets = _read_prompts(config, tokenizer, limit, rewards, code, reader)
            check_mixture(config, sets["data.train"].dataset_sizes)
            check_tokens(max(prompts.highest_token for prompts in sets.values()), config, policy)
            _warn_of_overlap(sets)
            if hook:
                hook.start(sets["data.train"])
    sets = ranks.broadcast_object(sets)
    most_images = max(prompts.most_images for prompts in sets.values())
    processor = checked_processor(config, reader, most_images)
    rewards.check(_shapes(sets), needs_reward)
    if config.algo.name == "distill" and rewards.identity()["reward"]:
        log("distill only measures the reward. To learn from it too, run grpo with teacher.path and algo.distill_coef.")
    wanted, longest = rewards.wants_environments, max(prompts.longest for prompts in sets.values())
    if code:  # it makes its own prompts, whose lengths can only be guessed
        longest = limit = limit if config.data.max_prompt_tokens else min(limit, max(2 * longest, USUAL_PROMPT_TOKENS))
    episodes = Episodes(config, code, tokenizer, wanted, limit, limit + new_tokens) if code else None
    with closed_on_error(episodes):
        _try_rewards(config, rewards, sets, tokenizer, episodes)
    generates_here = not config.rollout.dedicated_ranks and ranks.rank % config.rollout.tensor_parallel == 0
    if episodes and not generates_here:
        episodes.close()

    train = sets["data.train"]
    held_out = {name: sets[eval_key(name)] for name in eval_datasets(config)}
    return RLTask(
        tokenizer,
        train,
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
    )


def _needs_reward(config: Config, code: EnvSpec | None) -> bool:
    return config.algo.advantage != "none" and (code is None or code.needs_a_reward)


def _prompt_limit(config: Config, new_tokens: int, context: int | None) -> int:
    if context and new_tokens >= context:
        raise UserError(
            f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {context}. "
            "Lower rollout.max_tokens and eval.max_tokens."
        )
    return length_limit(config.data.max_prompt_tokens, context and context - new_tokens)


def _try_rewards(
    config: Config, rewards: Rewards, sets: dict[str, PromptSet], tokenizer: Tokenizer, episodes: Episodes | None
) -> None:
    """Tries the rewards on the first prompt, and on one prompt of each other shape."""
    train = sets["data.train"]
    examples = {shape: prompt for prompts in reversed(sets.values()) for shape, prompt in prompts.examples.items()}
    others = [prompt for prompt in examples.values() if prompt.row != train[0].row]
    encode = partial(tokenizer.encode, add_special_tokens=False)
    environments = episodes.try_on(itertools.chain(*sets.values())) if episodes else {}
    for prompt in [train[0], *others][:_MOST_TRIALS]:
        environment = environments.get(episodes.code.environment_for(prompt.row, prompt.columns)) if episodes else None
        rewards.try_on(prompt, config.rollout.samples, encode, trainer_state(config, 0, len(train)), environment)


def _read_prompts(
    config: Config,
    tokenizer: Tokenizer,
    limit: int,
    rewards: Rewards,
    code: EnvSpec | None,
    reader: ImageReader | None,
) -> dict[str, PromptSet]:
    """Reads the prompt sets, by their keys in the config. The graders check each row's answer as it is read."""
    sets, needs_answers, needs_reward = {}, rewards.needs_answers, _needs_reward(config, code)
    needs_prompts = code is None or code.needs_a_reward  # what can give the reward can also make the prompt

    def check(rows: list[Row]) -> None:
        if needs_reward:
            rewards.choose_default(rows)
        rewards.check_answers(rows)
        if code:
            for row in rows:
                code.environment_for(row.place, row.columns)

    for key, sources in datasets_by_key(config).items():
        rows = (
            parse_row(place, row, config.data, needs_answers, needs_prompt=needs_prompts)._replace(origin=number)
            for number, source in enumerate(sources)
            for place, row in raw_rows([source], config.data)
        )
        sets[key] = build_prompts(rows, tokenizer, config.data, limit, key, check, reader)
        sets[key].dataset_names = dataset_names(sources)
    rewards.check(_shapes(sets), needs_reward)
    hands_on_columns = code is not None or rewards.reads_any_column or bool(config.data.chooser)
    name_unused_fields(_shapes(sets), tokenizer, config.data, reader is not None, hands_on_columns)
    if rewards.needs_answers and not needs_answers and not needs_reward:
        # Beside an environment, only the last row can tell whether the data sources' graders apply.
        for batch in batches(itertools.chain(*sets.values())):
            rewards.check_answers([Row(prompt.row, prompt.content, prompt.columns, prompt.answer) for prompt in batch])
    return sets


def _shapes(sets: dict[str, PromptSet]) -> list[Row]:
    return [row for prompts in sets.values() for row in prompts.shapes.values()]


def _warn_of_overlap(sets: dict[str, PromptSet]) -> None:
    held_out = [text for key, prompts in sets.items() if key != "data.train" for text in prompts.text_hashes]
    in_both = set(held_out).intersection(sets["data.train"].text_hashes)
    if leaked := sum(text in in_both for text in held_out):
        warn(f"{leaked} of the {len(held_out)} prompts of data.eval are in data.train too.")
