"""`rlhf translate`: our config for the arguments of a verl or TRL script.

A key is carried over only if it means the same here. Their defaults are filled in where ours differ.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf

from rlhf.config.hints import advice_on, our_name_for
from rlhf.config.load import load_config
from rlhf.config.methods import counterpart
from rlhf.errors import UserError

Keys = dict[str, Any]  # by dotted name

# Their keys whose values carry over as they are, to the key that `hints.py` names.
_SAME = """
    output_dir model_name_or_path model_revision chat_template_path cast_lm_head_to_fp32 dataset_name shuffle_dataset
    num_train_epochs max_prompt_length max_length reward_model_name_or_path num_generations max_completion_length
    vllm_tensor_parallel_size beta epsilon epsilon_high mask_truncated_completions learning_rate num_iterations
    adam_epsilon torch_compile deepspeed save_total_limit num_generations_eval run_name simpo_gamma
    teacher_model_name_or_path
    trainer.default_local_dir data.seed model.path model.trust_remote_code data.trust_remote_code
    model.lora_adapter_path model.lora_rank model.lora_alpha model.target_modules critic.model.path critic.optim.lr
    trainer.critic_warmup rollout.n rollout.temperature rollout.top_p rollout.top_k rollout.tensor_model_parallel_size
    rollout.enforce_eager rollout.multi_turn.max_assistant_turns actor.clip_ratio actor.clip_ratio_low
    actor.clip_ratio_high actor.clip_ratio_c actor.entropy_coeff algorithm.gamma algorithm.lam critic.cliprange_value
    actor.optim.lr actor.optim.min_lr_ratio actor.optim.weight_decay actor.optim.betas actor.grad_clip
    actor.optim.clip_grad actor.ppo_epochs model.enable_gradient_checkpointing rollout.val_kwargs.n
    rollout.val_kwargs.temperature trainer.project_name trainer.experiment_name reward.reward_model.model_path
""".split()  # noqa: SIM905
_RENAMED = {
    **{name: f"rollout.{name}" for name in ("temperature", "top_p", "top_k", "repetition_penalty")},
    **{name: f"train.{name}" for name in ("weight_decay", "max_grad_norm", "gradient_checkpointing")},
    "seed": "seed",
    "trust_remote_code": "model.trust_remote_code",
    "data.train_files": "data.train",
    "data.val_files": "data.eval",
    "data.prompt_key": "data.prompt_key",
    "data.shuffle": "data.shuffle",
    "data.max_prompt_length": "data.max_prompt_tokens",
    "data.max_response_length": "rollout.max_tokens",
    "data.train_batch_size": "rollout.prompts",
    "trainer.total_epochs": "data.epochs",
}
_SCHEDULES = {name: {"train.schedule": name} for name in ("constant", "linear", "cosine")}
_DTYPES = {name: {"model.dtype": name} for name in ("auto", "bfloat16", "float32")}
_ADAMW: Keys = {"train.optimizer": "adamw"}
# Their keys that choose among names, with our keys for each value that we have.
_CHOICES: dict[str, dict[Any, Keys]] = {
    "algorithm.adv_estimator": {
        "gae": {"algo.name": "ppo"},
        "grpo": {"algo.name": "grpo"},
        "gdpo": {"algo.name": "grpo", "algo.advantage": "gdpo"},
        "rloo": {"algo.name": "grpo", "algo.advantage": "leave_one_out"},
        "reinforce_plus_plus": {"algo.name": "reinforce_pp"},
    },
    "algorithm.norm_adv_by_std_in_grpo": {True: {}, False: {"algo.advantage": "centered"}},
    "actor.policy_loss.loss_mode": {
        "vanilla": {},
        "gspo": {"algo.loss": "gspo", "algo.aggregation": "sequence", "algo.dual_clip": None},
        "sapo": {"algo.loss": "sapo", "algo.aggregation": "sequence"},
        "dppo_tv": {"algo.loss": "dppo"},
    },
    "actor.loss_agg_mode": {
        "token-mean": {"algo.aggregation": "token"},
        "seq-mean-token-mean": {"algo.aggregation": "sequence"},
        "seq-mean-token-sum-norm": {"algo.aggregation": "constant"},
    },
    "data.truncation": {"left": {"data.overlong": "truncate"}, "error": {}},
    "data.filter_overlong_prompts": {True: {}},  # dropping them is our default
    "rollout.name": {"vllm": {"rollout.engine": "vllm"}, "hf": {"rollout.engine": "hf"}},
    "actor.optim.lr_scheduler_type": _SCHEDULES,
    "actor.optim.warmup_style": _SCHEDULES,
    "lr_scheduler_type": {**_SCHEDULES, "constant_with_warmup": _SCHEDULES["constant"]},
    "loss_type": {
        "dapo": {},
        "grpo": {"algo.aggregation": "sequence"},
        "dr_grpo": {"algo.aggregation": "constant"},
        "sapo": {"algo.loss": "sapo", "algo.aggregation": "sequence"},
        **{name: {"algo.loss": name} for name in ("sigmoid", "ipo", "simpo")},
    },
    "scale_rewards": {"group": {}, True: {}, **{off: {"algo.advantage": "centered"} for off in ("none", False)}},
    "importance_sampling_level": {"token": {}, "sequence": {"algo.loss": "gspo"}},
    "multi_objective_aggregation": {"sum_then_normalize": {}, "normalize_then_sum": {"algo.advantage": "gdpo"}},
    "optim": {"adamw_torch": _ADAMW, "adamw_torch_fused": _ADAMW}
    | {name: {"train.optimizer": "adamw_8bit"} for name in ("adamw_8bit", "adamw_bnb_8bit")},
    "dtype": _DTYPES,
    "torch_dtype": _DTYPES,
    "bf16": {True: _DTYPES["bfloat16"], False: _DTYPES["float32"]},
    "use_vllm": {True: {"rollout.engine": "vllm"}, False: {"rollout.engine": "hf"}},
    "load_in_4bit": {True: {"model.quantize": "nf4"}, False: {}},
}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_VERLS_DEFAULTS: Keys = {
    **{"algorithm.adv_estimator": "gae", "algorithm.lam": 1.0, "critic.cliprange_value": 0.5, "rollout.n": 1},
    **{"data.train_batch_size": 1024, "data.max_prompt_length": 512, "data.max_response_length": 512},
    **{"actor.optim.lr": 1e-6, "actor.optim.weight_decay": 0.01, "trainer.total_epochs": 30},
}
TRLS_DEFAULTS: Keys = {"lr_scheduler_type": "linear", "num_train_epochs": 3}
TRLS_DEFAULTS_BY_METHOD: dict[str, Keys] = {
    "grpo": {"learning_rate": 1e-6, "num_generations": 8, "max_completion_length": 512},
    "sft": {"learning_rate": 2e-5, "max_length": 1024},
    "dpo": {"learning_rate": 1e-6, "max_length": 1024},
    "reward": {"learning_rate": 1e-4, "max_length": 1024},
}
_TRLS_METHOD = re.compile(r"(?:^|[/_.])(grpo|sft|dpo|reward)(?:$|[_.])")


class Translation(NamedTuple):
    config: dict[str, Any]  # nested, as in a YAML file
    left_out: dict[str, str]  # their keys that are not carried over, each with any advice
    missing: str | None  # why the config does not load as it is


def translate(words: Sequence[str]) -> Translation:
    try:
        return _translated(*_parsed(words))
    except (TypeError, ZeroDivisionError):
        raise UserError(
            "A batch size or a count of steps is not a number above 0. Expand any shell variables."
        ) from None


def _translated(given: Keys, others: Sequence[str]) -> Translation:
    if not given:
        raise UserError("translate needs a script's arguments: verl's key=value words, or TRL's --key value.")
    is_verl = any("." in key for key in given)
    theirs = {key.removeprefix("actor_rollout_ref."): value for key, value in given.items()}
    if is_verl:
        theirs = _VERLS_DEFAULTS | theirs
        ours = _of_verl(theirs.pop, theirs)
    else:
        method = next((found[1] for word in others if (found := _TRLS_METHOD.search(word))), None)
        if method is None:
            raise UserError(
                "Name TRL's method before its arguments, as in `rlhf translate grpo --learning_rate 1e-6`. "
                f"The methods that can be translated are {', '.join(TRLS_DEFAULTS_BY_METHOD)}."
            )
        theirs = TRLS_DEFAULTS | TRLS_DEFAULTS_BY_METHOD[method] | theirs
        ours = _of_trl(theirs.pop, theirs, method)
    if "train.steps" in ours:  # in both, a count of steps overrides the epochs
        theirs = {key: value for key, value in theirs.items() if not key.endswith(("total_epochs", "num_train_epochs"))}

    left_out = {}
    for name, value in theirs.items():
        keys = _keys_for(name, value)
        method = (keys or {}).get("algo.name") or ours.get("algo.name", "ppo")
        used = {counterpart(method, key): own for key, own in (keys or {}).items()}
        if keys is None or None in used:
            left_out[name] = advice_on(name, method) or _values_of(name)
        else:
            ours |= {str(key): own for key, own in used.items()}
    if ours.get("algo.name") != "ppo":  # verl has these keys for every method
        ours = {key: value for key, value in ours.items() if not key.startswith(("critic.", "algo.lam", "algo.value"))}
    typed = {key.removeprefix("actor_rollout_ref."): key for key in given}
    return _checked(ours, {typed[name]: advice for name, advice in left_out.items() if name in typed})


def _values_of(name: str) -> str:
    return f"Its values that carry over are {', '.join(map(str, _CHOICES[name]))}." if name in _CHOICES else ""


def _keys_for(name: str, value: object) -> Keys | None:
    if name in _CHOICES:
        return _CHOICES[name].get(value) if isinstance(value, str | bool) else None
    if name in _RENAMED or name in _SAME:
        return {_RENAMED.get(name) or our_name_for(name): value}
    return None


def _of_verl(take: Callable[..., Any], theirs: Keys) -> Keys:
    """Takes out of `theirs` the keys that mean something only together."""
    ours: Keys = {
        "algo.name": _CHOICES["algorithm.adv_estimator"]
        .get(theirs["algorithm.adv_estimator"], {})
        .get("algo.name", "ppo")
    }
    if theirs["data.train_batch_size"] % theirs.get("actor.ppo_mini_batch_size", 256) == 0:
        ours["train.minibatches"] = theirs["data.train_batch_size"] // take("actor.ppo_mini_batch_size", 256)
    in_loss = take("actor.use_kl_loss", False), take("actor.kl_loss_coef", 0.001), "actor.kl_loss_type", "low_var_kl"
    in_reward = (
        theirs.get("algorithm.use_kl_in_reward"),
        take("algorithm.kl_ctrl.kl_coef", 0.001),
        "algorithm.kl_penalty",
        "kl",
    )
    if not (in_loss[0] and in_reward[0]):  # we have one KL term, so a second is left to be named
        take("algorithm.use_kl_in_reward", None)
    for place, (is_used, coefficient, key, default) in (("reward", in_reward), ("loss", in_loss)):
        estimator = _ESTIMATORS.get(theirs.get(key, default))
        if estimator or not is_used:
            take(key, None)
        if is_used:
            ours |= {"algo.kl_in": place, "algo.kl_coef": coefficient, "algo.kl_estimator": estimator or "k3"}
    for prefix in ("", "reward."):
        if path := take(f"{prefix}custom_reward_function.path", None):
            ours["reward.fn"] = f"{path}:{take(f'{prefix}custom_reward_function.name', 'compute_score')}"
    if take("algorithm.filter_groups.enable", False):
        ours["algo.refills"] = max(take("algorithm.filter_groups.max_num_gen_batches", 0) - 1, 0) or 3
    counts = {"trainer.total_training_steps": "train.steps", "actor.optim.lr_warmup_steps": "train.warmup"}
    counts |= {"trainer.save_freq": "checkpoint.every", "trainer.test_freq": "eval.every"}
    ours |= {key: count for name, key in counts.items() if (count := take(name, None) or 0) > 0}  # -1 turns one off
    return ours | _trackers("trainer.logger", theirs)


def _of_trl(take: Callable[..., Any], theirs: Keys, method: str) -> Keys:
    """Takes out of `theirs` the keys that mean something only together."""
    ours: Keys = {"algo.name": "reward_model" if method == "reward" else method}
    devices = take("num_processes", None) or take("nproc_per_node", 1)
    per_pass, accumulation = take("per_device_train_batch_size", 8) * devices, take("gradient_accumulation_steps", 1)
    updates = 1  # in one of our steps. TRL's steps are updates.
    if method == "grpo":
        samples = take("generation_batch_size", None) or per_pass * take("steps_per_generation", accumulation)
        minibatches = max(samples // (per_pass * accumulation), 1)
        ours |= {"rollout.prompts": samples // theirs["num_generations"], "train.minibatches": minibatches}
        ours["algo.dual_clip"], updates = take("delta", None), minibatches * theirs.get("num_iterations", 1)
    else:
        ours |= {"train.batch_size": per_pass * accumulation, "data.overlong": "truncate"}
    counts = {"max_steps": "train.steps", "warmup_steps": "train.warmup"}
    for name, key in (counts | {"save_steps": "checkpoint.every", "eval_steps": "eval.every"}).items():
        if not 0 < theirs.get(name, 0) < 1 and (count := take(name, 0)) > 0:  # a fraction is a share of the run
            ours[key] = max(int(count) // updates, 1)
    if take("use_peft", False):
        ours |= {"model.lora.rank": take("lora_r", 16), "model.lora.alpha": take("lora_alpha", 32)}
        ours |= {"model.lora.targets": targets} if (targets := take("lora_target_modules", None)) else {}
    if "adam_beta1" in theirs or "adam_beta2" in theirs:
        ours["train.betas"] = [take("adam_beta1", 0.9), take("adam_beta2", 0.999)]
    if "dataset_name" in theirs:
        subset, split = take("dataset_config", None), take("dataset_train_split", None)
        if theirs.get("eval_strategy", "no") not in ("no", False):
            held_out = f"@{take('dataset_test_split', 'test')}"
            ours["data.eval"] = theirs["dataset_name"] + (f":{subset}" if subset else "") + held_out
        theirs["dataset_name"] += (f":{subset}" if subset else "") + (f"@{split}" if split else "")
    if "data.eval" not in ours:  # TRL evaluates only with an eval_strategy
        ours.pop("eval.every", None)
    elif "eval.every" in ours:
        del theirs["eval_strategy"]
    return ours | _trackers("report_to", theirs)


def _trackers(name: str, theirs: Keys) -> Keys:
    given = theirs.get(name, "?")
    names = [
        tracker for tracker in (given if isinstance(given, list) else [given]) if tracker not in ("console", "none")
    ]
    if not set(names) <= {"wandb", "tensorboard", "mlflow"}:
        return {}
    del theirs[name]
    return {"log.to": names}


def _parsed(words: Sequence[str]) -> tuple[Keys, list[str]]:
    """Returns the keys with their values, and the other words, such as the launcher's and the script's names."""
    values: dict[str, list[str]] = {}
    others, flag = [], None
    for word in words:
        if re.match(r"(--|\+*)[A-Za-z_][\w.-]*=", word):
            key, _, value = word.lstrip("+-").partition("=")
            values[key.replace("-", "_")], flag = [value], None
        elif word.startswith("--"):
            flag = word[2:].replace("-", "_")
            values[flag] = []
        elif flag and not word.endswith(".py"):
            values[flag].append(word)
        else:
            others.append(word)
            flag = None
    parsed = {key: [_value(key, text) for text in texts] or [True] for key, texts in values.items()}
    return {key: own[0] if len(own) == 1 else own for key, own in parsed.items()}, others


def _value(key: str, text: str) -> object:
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{key}: cannot read the value {text!r:.60}.") from None


def _checked(ours: Keys, left_out: dict[str, str]) -> Translation:
    nested = OmegaConf.create()
    for key in sorted(ours):
        OmegaConf.update(nested, key, ours[key])
    config: Any = OmegaConf.to_container(nested)
    try:
        load_config(config)
    except UserError as error:
        return Translation(config, left_out, str(error))
    return Translation(config, left_out, None)


def as_text(translation: Translation) -> str:
    """A YAML file, which ends in a comment on each key that was left out."""
    lines = [f"{key} is not carried over. {advice}".strip() for key, advice in translation.left_out.items()]
    if translation.missing:
        lines.append(f"Before this config loads, mend this: {translation.missing}")
    return OmegaConf.to_yaml(translation.config) + "".join(f"# {' '.join(line.split())}\n" for line in lines)
