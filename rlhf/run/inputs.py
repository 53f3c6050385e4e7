"""Everything of a run that can be read and checked before a model's weights load."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.data.columns import Row, parse_row, raw_rows
from rlhf.data.folders import TEST, TRAIN, VALIDATION, chosen_sources
from rlhf.data.images import ImageReader
from rlhf.data.prompt_set import PromptSet, batches, build_prompts
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.engines.select import check_engine_settings
from rlhf.episodes.runner import Episodes, closed_on_error
from rlhf.episodes.user_code import UserCode
from rlhf.errors import UserError
from rlhf.learner.zero import user_config
from rlhf.models.load import context_length, load_causal_config, load_policy_tokenizer, load_tokenizer, resolve_dtype
from rlhf.models.lora import adapter_vocabulary, check_adapter
from rlhf.models.vision import load_processor, reads_images
from rlhf.objectives.advantages import GroupAdvantage
from rlhf.objectives.losses import PolicyLoss
from rlhf.objectives.user_functions import group_advantage, policy_loss
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.types import Architecture, Processor, Tokenizer

_MOST_TRIALS = 8  # of the rewards, on rows of different shapes


@dataclass(frozen=True)
class Inputs:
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


def read_inputs_across_ranks(
    config: Config,
    functions: Sequence[Callable[..., object]],
    code: UserCode | None,
    ranks: Ranks,
) -> Inputs:
    _check_training_keys(config)
    trust = config.model.trust_remote_code
    rewards = Rewards(config.reward, functions, trust)
    advantage = None if config.algo.advantage in PER_TOKEN_ADVANTAGES else group_advantage(config.algo.advantage)
    loss = policy_loss(config.algo.loss)
    policy = load_causal_config("model.path", config.model.path, trust)
    tokenizer = load_policy_tokenizer(config, [config.model.path])
    context = _check_models(config, policy, tokenizer)
    check_engine_settings(config.rollout, config.rollout.dedicated_ranks or ranks.size)
    user_config(config.train, resolve_dtype(config.model.dtype))

    new_tokens = max(config.rollout.max_tokens, config.eval.max_tokens or 0)
    limit = _prompt_limit(config, new_tokens, context)
    needs_reward = code is None or code.needs_a_reward
    vocabulary = _vocabulary_size(config, policy)
    reader = None if code else image_reader(config, policy)
    sets: dict[str, PromptSet] = {}
    with raise_on_all_ranks(ranks):  # one rank reads for all
        if ranks.rank == 0:
            sets = _read_prompts(config, tokenizer, limit, rewards, code, reader)
            _check_prompts(sets, vocabulary)
    sets = ranks.broadcast_object(sets)
    most_images = max(prompts.most_images for prompts in sets.values())
    processor = checked_processor(config, reader, most_images)
    rewards.check(_shapes(sets), needs_reward)
    wanted = rewards.wants_environments
    episodes = Episodes(config, code, tokenizer, wanted, limit, limit + new_tokens) if code else None
    with closed_on_error(episodes):
        _try_rewards(config, rewards, sets, tokenizer, episodes)
    generates_here = not config.rollout.dedicated_ranks and ranks.rank % config.rollout.tensor_parallel == 0
    if episodes and not generates_here:
        episodes.close()

    train = sets["data.train"]
    longest = limit if episodes else max(prompts.longest for prompts in sets.values())  # they make their own prompts
    held_out = {name: sets[_eval_key(name)] for name in eval_sources(config)}
    return Inputs(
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
    )


def image_reader(config: Config, policy: Architecture) -> ImageReader | None:
    """Images that have no file of their own are stored beside the run's folder, where all nodes can see them."""
    if not (config.data.images and reads_images(policy)):
        return None
    store = (Path(config.output).expanduser().parent if config.output else Path("runs")) / ".images"
    return ImageReader(partial(load_processor, config.model, config.model.path), config.data, store)


def checked_processor(config: Config, reader: ImageReader | None, most_images: int) -> Processor | None:
    """None for a run without images."""
    if reader is None or not most_images:
        for key in ("train_vision", "processor_kwargs"):
            if getattr(config.model, key):
                raise UserError(f"model.{key} is set, but no image reaches the model. Remove the key.")
        return None
    for key, path in (("critic.path", config.critic.path), ("reference.path", config.reference.path)):
        if path and not reads_images(load_causal_config(key, path, config.model.trust_remote_code)):
            raise UserError(f"{key}: '{path}' does not read images, and the data has some.")
    return reader.processor


def _check_training_keys(config: Config) -> None:
    """The config itself allows these values, since a batch job may have them."""
    if not config.model.path:
        raise UserError("model.path is required. Set it to a model's folder or its id on the hub.")
    if not config.data.train:
        raise UserError("data.train is required. Set it to a file or folder of prompts, or a data set's id on the hub.")
    if config.rollout.temperature == 0:
        raise UserError("training needs rollout.temperature above 0; eval.temperature may be 0.")
    if config.rollout.engine == "deepspeed":
        raise UserError("rollout.engine=deepspeed is for batch jobs. Train with vllm or hf.")
    if config.model.dtype == "float16":
        raise UserError("model.dtype=float16 is for batch jobs. Train in bfloat16 or float32.")


def _prompt_limit(config: Config, new_tokens: int, context: int | None) -> int:
    if context is None:
        return config.data.max_prompt_tokens
    if new_tokens >= context:
        raise UserError(
            f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {context}. "
            "Lower rollout.max_tokens and eval.max_tokens."
        )
    return min(config.data.max_prompt_tokens, context - new_tokens)


def _vocabulary_size(config: Config, policy: Architecture) -> int:
    """An adapter may bring embeddings for more tokens than its base model has."""
    of_adapter = adapter_vocabulary(config.model.adapter) if config.model.adapter else None
    return of_adapter or policy.get_text_config().vocab_size


def _try_rewards(
    config: Config, rewards: Rewards, sets: dict[str, PromptSet], tokenizer: Tokenizer, episodes: Episodes | None
) -> None:
    """On the first prompt, and on one prompt of each other shape."""
    train = sets["data.train"]
    examples = {shape: prompt for prompts in reversed(sets.values()) for shape, prompt in prompts.examples.items()}
    others = [prompt for prompt in examples.values() if prompt.row != train[0].row]
    encode = partial(tokenizer.encode, add_special_tokens=False)
    environments = episodes.try_on(itertools.chain(*sets.values())) if episodes else {}
    for prompt in [train[0], *others][:_MOST_TRIALS]:
        environment = environments.get(episodes.code.environment_for(prompt.row, prompt.columns)) if episodes else None
        rewards.try_on(prompt, config.rollout.samples, encode, trainer_state(config, 0, len(train)), environment)


def eval_sources(config: Config) -> dict[str, tuple[str, ...]]:
    given = config.data.eval
    if isinstance(given, dict):
        return given
    return {"": given} if given else {}


def _eval_key(name: str) -> str:
    return f"data.eval.{name}" if name else "data.eval"


def _read_prompts(
    config: Config,
    tokenizer: Tokenizer,
    limit: int,
    rewards: Rewards,
    code: UserCode | None,
    reader: ImageReader | None,
) -> dict[str, PromptSet]:
    """By their keys in the config. The graders check each row's answer as it is read."""
    wanted = {"data.train": chosen_sources("data.train", config.data.train, [TRAIN])}
    for name, sources in eval_sources(config).items():
        wanted[_eval_key(name)] = chosen_sources(_eval_key(name), sources, [VALIDATION, TEST])
    sets, needs_answers, needs_reward = {}, rewards.needs_answers, code is None or code.needs_a_reward

    needs_prompts = needs_reward  # what can give the reward can also make the prompt

    def check(rows: list[Row]) -> None:
        if needs_reward:
            rewards.choose_default(rows)
        rewards.check_answers(rows)
        if code:
            for row in rows:
                code.environment_for(row.place, row.columns)

    for key, sources in wanted.items():
        rows = (
            parse_row(place, row, config.data, needs_answers, needs_prompt=needs_prompts)
            for place, row in raw_rows(sources, config.data)
        )
        sets[key] = build_prompts(rows, tokenizer, config.data, limit, key, check, reader)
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
