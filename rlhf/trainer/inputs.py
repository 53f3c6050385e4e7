"""Everything of a run that can be read and checked before a model's weights load."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config, RewardConfig
from rlhf.console import warn
from rlhf.data.columns import load_rows
from rlhf.data.prompts import build_prompts
from rlhf.errors import UserError, nearest_path
from rlhf.infer.select import check_engine_settings
from rlhf.models.load import context_length, load_causal_config, load_tokenizer
from rlhf.models.lora import check_adapter_folder
from rlhf.rewards.combined import Rewards, needs_answers
from rlhf.types import Prompt


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    train: list[Prompt]
    eval: dict[str, list[Prompt]]  # a single set has the empty name
    rewards: Rewards
    max_length: int  # of a prompt with its response


def read_inputs(config: Config, reward: Sequence[RewardConfig | Callable[..., Any]]) -> Inputs:
    data, trust = config.data, config.model.trust_remote_code
    eval_sources = data.eval if isinstance(data.eval, dict) else {"": data.eval} if data.eval else {}
    train_rows = load_rows(data.train, data, needs_answers(reward))
    eval_rows = {name: load_rows(sources, data, needs_answers(reward)) for name, sources in eval_sources.items()}
    rewards = Rewards(reward, train_rows + [row for rows in eval_rows.values() for row in rows], trust)
    policy = load_causal_config("model.path", config.model.path, trust)
    context = _check_models(config, policy)
    check_engine_settings(config.rollout)
    tokenizer = _load_policy_tokenizer(config)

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
    longest = max(len(prompt.ids) for prompt in train + all_held_out)
    return Inputs(tokenizer, train, held_out, rewards, longest + new_tokens)


def _check_models(config: Config, policy: Any) -> int | None:
    """Returns the shortest context among the models that read the policy's tokens."""
    trust = config.model.trust_remote_code
    contexts = [context_length(policy), config.rollout.vllm.get("max_model_len")]
    if config.model.adapter:
        check_adapter_folder(config.model.adapter)
    for key, path in (("critic.path", config.critic.path), ("reference.path", config.reference.path)):
        if path and path != config.model.path:
            other = load_causal_config(key, path, trust)
            contexts.append(context_length(other))
            if other.get_text_config().vocab_size < policy.get_text_config().vocab_size:
                raise UserError(f"{key}: '{path}' has a smaller vocabulary than the policy, whose token ids it reads.")
            _check_same_tokens(key, path, config)
    return min((context for context in contexts if isinstance(context, int) and context > 0), default=None)


def _check_same_tokens(key: str, path: str, config: Config) -> None:
    try:
        theirs = load_tokenizer(key, path, config.model.trust_remote_code).get_vocab()
    except UserError:
        return  # saved without a tokenizer: the size is all there is to go by
    if any(theirs.get(token) != index for token, index in _load_policy_tokenizer(config).get_vocab().items()):
        raise UserError(f"{key}: '{path}' has another tokenizer than the policy, whose token ids it reads.")


def _load_policy_tokenizer(config: Config) -> Any:
    model, template = config.model, config.data.chat_template
    key, path = ("model.tokenizer", model.tokenizer) if model.tokenizer else ("model.path", model.path)
    tokenizer = load_tokenizer(key, path, model.trust_remote_code)
    if template and os.path.isfile(template):
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
    elif template and "{" in template:
        tokenizer.chat_template = template
    elif template:
        raise UserError(f"data.chat_template: '{template}' is neither a file nor a template.{nearest_path(template)}")
    return tokenizer
