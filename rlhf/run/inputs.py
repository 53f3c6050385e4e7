"""Everything of a run that can be read and checked before a model's weights load."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.data.columns import Row, parse_row, raw_rows
from rlhf.data.folders import TEST, TRAIN, VALIDATION, chosen_sources
from rlhf.data.prompt_set import PromptSet, batches, build_prompts
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.engines.select import check_engine_settings
from rlhf.errors import UserError
from rlhf.learner.zero import user_config
from rlhf.models.load import context_length, load_causal_config, load_policy_tokenizer, load_tokenizer, resolve_dtype
from rlhf.models.lora import adapter_vocabulary, check_adapter
from rlhf.objectives.advantages import GroupAdvantage
from rlhf.objectives.losses import PolicyLoss
from rlhf.objectives.user_functions import group_advantage, policy_loss
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.episodes import Episodes
from rlhf.types import Architecture, Request, Sampling, Tokenizer

_MOST_TRIALS = 8  # of the rewards, on rows of different shapes


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    train: PromptSet
    eval: dict[str, PromptSet]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None
    group_advantage: GroupAdvantage | None  # None for those that go by the token
    loss: PolicyLoss
    prompt_tokens: int  # of the longest
    max_length: int  # of a prompt with its response
    prompt_limit: int  # in tokens


def read_inputs_across_ranks(
    config: Config, functions: Sequence[Callable[..., Any]], environment: Callable[[], Any] | None, ranks: Ranks
) -> Inputs:
    data, trust = config.data, config.model.trust_remote_code
    for message, is_wrong in {
        "model.path is required.": not config.model.path,
        "data.train is required.": not data.train,
        "training needs rollout.temperature above 0; eval.temperature may be 0.": config.rollout.temperature == 0,
        "rollout.engine=deepspeed is for batch jobs. Train with vllm or hf.": config.rollout.engine == "deepspeed",
        "model.dtype=float16 is for batch jobs. Train in bfloat16 or float32.": config.model.dtype == "float16",
    }.items():
        if is_wrong:
            raise UserError(message)
    has_environment = bool(environment or config.env.path or config.env.tools)
    rewards = Rewards(config.reward, functions, trust)
    advantage = None if config.algo.advantage in PER_TOKEN_ADVANTAGES else group_advantage(config.algo.advantage)
    loss = policy_loss(config.algo.loss)
    policy = load_causal_config("model.path", config.model.path, trust)
    tokenizer = load_policy_tokenizer(config, [config.model.path])
    context = _check_models(config, policy, tokenizer)
    check_engine_settings(config.rollout)
    user_config(config.train, resolve_dtype(config.model.dtype))

    new_tokens, limit = max(config.rollout.max_tokens, config.eval.max_tokens or 0), data.max_prompt_tokens
    if context is not None:
        if new_tokens >= context:
            raise UserError(f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {context}.")
        limit = min(limit, context - new_tokens)
    needs_reward = not (environment or config.env.path)
    vocabulary = (
        config.model.adapter and adapter_vocabulary(config.model.adapter)
    ) or policy.get_text_config().vocab_size
    sets: dict[str, PromptSet] = {}
    with raise_on_all_ranks(ranks):  # one rank reads for all
        if ranks.rank == 0:
            sets = _read_prompts(config, tokenizer, limit, rewards, needs_reward)
            _check_prompts(sets, vocabulary)
    sets = ranks.broadcast_object(sets)
    rewards.check(_shapes(sets), needs_reward)
    train = sets["data.train"]
    encode = partial(tokenizer.encode, add_special_tokens=False)
    examples = {shape: prompt for prompts in reversed(sets.values()) for shape, prompt in prompts.examples.items()}
    for prompt in [train[0], *(each for each in examples.values() if each.row != train[0].row)][:_MOST_TRIALS]:
        rewards.try_on(prompt, config.rollout.samples, encode, trainer_state(config, 0, len(train)))
    longest = max(prompts.longest for prompts in sets.values())
    episodes = None
    if has_environment:  # which may make its own prompts
        episodes, longest = Episodes(config, tokenizer, environment, limit), limit
        episodes.try_on(train[0], Request(train[0].ids, Sampling(new_tokens), seed=0))
    held_out = {name: sets[_eval_key(name)] for name in eval_sources(config)}
    return Inputs(tokenizer, train, held_out, rewards, episodes, advantage, loss, longest, longest + new_tokens, limit)


def eval_sources(config: Config) -> dict[str, tuple[str, ...]]:
    given = config.data.eval
    return given if isinstance(given, dict) else {"": given} if given else {}


def _eval_key(name: str) -> str:
    return f"data.eval.{name}" if name else "data.eval"


def _read_prompts(
    config: Config, tokenizer: Tokenizer, limit: int, rewards: Rewards, needs_reward: bool
) -> dict[str, PromptSet]:
    """By their keys in the config. The graders check each row's answer as it is read."""
    wanted = {"data.train": chosen_sources("data.train", config.data.train, [TRAIN])}
    for name, sources in eval_sources(config).items():
        wanted[_eval_key(name)] = chosen_sources(_eval_key(name), sources, [VALIDATION, TEST])
    sets, needs_answers = {}, rewards.needs_answers

    def check(rows: list[Row]) -> None:
        if needs_reward:
            rewards.choose_default(rows)
        rewards.check_answers(rows)

    for key, sources in wanted.items():
        rows = (parse_row(place, row, config.data, needs_answers) for place, row in raw_rows(sources, config.data))
        sets[key] = build_prompts(rows, tokenizer, config.data, limit, key, check)
    rewards.check(_shapes(sets), needs_reward)
    if rewards.needs_answers and not needs_answers and not needs_reward:
        # Beside an environment, only the last row can tell whether the data sources' graders apply.
        for batch in batches(itertools.chain(*sets.values())):
            rewards.check_answers([Row(prompt.row, prompt.content, prompt.columns, prompt.answer) for prompt in batch])
    return sets


def _shapes(sets: dict[str, PromptSet]) -> list[Row]:
    return [row for prompts in sets.values() for row in prompts.shapes.values()]


def _check_prompts(sets: dict[str, PromptSet], vocabulary: int) -> None:
    token, place = max(prompts.highest_token for prompts in sets.values())
    if token >= vocabulary:
        raise UserError(f"{place}: the model has no token {token}. Does model.tokenizer fit it?")
    held_out = [text for key, prompts in sets.items() if key != "data.train" for text in prompts.text_hashes]
    in_both = set(held_out).intersection(sets["data.train"].text_hashes)
    if leaked := sum(text in in_both for text in held_out):
        warn(f"{leaked} of the {len(held_out)} prompts of data.eval are in data.train too.")


def _check_models(config: Config, policy: Architecture, tokenizer: Tokenizer) -> int | None:
    """Returns the shortest context among the models that read the policy's tokens."""
    trust = config.model.trust_remote_code
    contexts = [context_length(policy), config.rollout.vllm.get("max_model_len")]
    if config.model.adapter:
        check_adapter(config.model.adapter, config.model.lora.alpha)
    for key, path in (("critic.path", config.critic.path), ("reference.path", config.reference.path)):
        if path and path != config.model.path:
            other = load_causal_config(key, path, trust)
            contexts.append(context_length(other))
            if other.get_text_config().vocab_size < policy.get_text_config().vocab_size:
                raise UserError(f"{key}: '{path}' has a smaller vocabulary than the policy, whose token ids it reads.")
            _check_same_tokens(key, path, tokenizer, trust)
    return min((context for context in contexts if isinstance(context, int) and context > 0), default=None)


def _check_same_tokens(key: str, path: str, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
    try:
        theirs = load_tokenizer(key, path, trust_remote_code).get_vocab()
    except UserError:
        return  # saved without a tokenizer: the size is all there is to go by
    if any(theirs.get(token) != index for token, index in tokenizer.get_vocab().items()):
        raise UserError(f"{key}: '{path}' has another tokenizer than the policy, whose token ids it reads.")
