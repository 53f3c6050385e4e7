"""Everything of a run that can be read and checked before a model's weights load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState

from rlhf.algo.losses import PolicyLoss
from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.data.columns import load_rows
from rlhf.data.prompts import build_prompts
from rlhf.errors import UserError
from rlhf.infer.select import check_engine_settings
from rlhf.models.load import context_length, load_causal_config, load_policy_tokenizer, load_tokenizer, resolve_dtype
from rlhf.models.lora import check_adapter
from rlhf.rewards.combined import Rewards
from rlhf.rollout.episodes import Episodes
from rlhf.train.zero import user_config
from rlhf.trainer.objective import policy_loss
from rlhf.trainer.targets import GroupAdvantage, group_advantage
from rlhf.types import Prompt, Request, Sampling


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    train: list[Prompt]
    eval: dict[str, list[Prompt]]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None
    group_advantage: GroupAdvantage | None  # None for those that go by the token
    loss: PolicyLoss
    prompt_tokens: int  # of the longest
    max_length: int  # of a prompt with its response


def read_inputs(
    config: Config, functions: Sequence[Callable[..., Any]], environment: Callable[[], Any] | None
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
    eval_sources = data.eval if isinstance(data.eval, dict) else {"": data.eval} if data.eval else {}
    has_environment = bool(environment or config.env.path or config.env.tools)
    rewards = Rewards(config.reward, functions, trust)
    train_rows = load_rows(data.train, data, rewards.needs_answers)
    eval_rows = {name: load_rows(sources, data, rewards.needs_answers) for name, sources in eval_sources.items()}
    all_rows = train_rows + [row for rows in eval_rows.values() for row in rows]
    rewards.check(all_rows, required=not (environment or config.env.path))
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
    train = build_prompts(train_rows, tokenizer, data, limit, "data.train")
    held_out = {
        name: build_prompts(rows, tokenizer, data, limit, f"data.eval.{name}".rstrip("."))
        for name, rows in eval_rows.items()
    }
    all_held_out = [prompt for prompts in held_out.values() for prompt in prompts]
    for prompt in train + all_held_out:
        if max(prompt.ids) >= policy.get_text_config().vocab_size:
            raise UserError(f"{prompt.row}: the model has no token {max(prompt.ids)}. Does model.tokenizer fit it?")
    trained_on = {prompt.text for prompt in train}
    if leaked := sum(prompt.text in trained_on for prompt in all_held_out):
        warn(f"{leaked} of the {len(all_held_out)} prompts of data.eval are in data.train too.")
    encode = partial(tokenizer.encode, add_special_tokens=False)
    rewards.try_on(train[0], config.rollout.samples, encode, trainer_state(config, 0, len(train)))
    longest = max(len(prompt.ids) for prompt in train + all_held_out)
    episodes = None
    if has_environment:  # which may make its own prompts
        episodes, longest = Episodes(config, tokenizer, environment, limit), limit
        episodes.try_on(train[0], Request(train[0].ids, Sampling(new_tokens), seed=0))
    return Inputs(tokenizer, train, held_out, rewards, episodes, advantage, loss, longest, longest + new_tokens)


def trainer_state(config: Config, step: int, prompts: int) -> Any:
    """What TRL gives a reward function. As a namespace, so that a worker need not import transformers to read it."""
    epoch = step * config.rollout.prompts / prompts
    return SimpleNamespace(**vars(TrainerState(global_step=step, max_steps=config.train.steps, epoch=epoch)))


def _check_models(config: Config, policy: Any, tokenizer: Any) -> int | None:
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


def _check_same_tokens(key: str, path: str, tokenizer: Any, trust_remote_code: bool) -> None:
    try:
        theirs = load_tokenizer(key, path, trust_remote_code).get_vocab()
    except UserError:
        return  # saved without a tokenizer: the size is all there is to go by
    if any(theirs.get(token) != index for token, index in tokenizer.get_vocab().items()):
        raise UserError(f"{key}: '{path}' has another tokenizer than the policy, whose token ids it reads.")
