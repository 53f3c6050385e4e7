"""What to suggest in place of an unknown key: our name for another library's key, or the key that was misspelt.

A name that merely looks alike often means something else, so nothing is suggested for likeness alone.
"""

import re
from collections.abc import Collection

from rlhf.config.methods import counterpart, uses
from rlhf.config.presets import ON_EXAMPLES

# The names in transformers, TRL and the like, which have no sections.
_FLAT_NAMES = {
    "output": "output_dir",
    "resume": "resume_from_checkpoint",
    "model.path": "model_name_or_path model_name pretrain",
    "model.revision": "model_revision",
    "model.tokenizer": "tokenizer_name tokenizer_path",
    "model.dtype": "dtype torch_dtype bf16",
    "model.float32_head": "cast_lm_head_to_fp32",
    "model.lora.rank": "lora_r lora_rank use_peft peft_config",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "lora_target_modules target_modules",
    "reference.path": "ref_model",
    "teacher.path": "teacher_model teacher_model_name_or_path",
    "data.train": "train_dataset dataset_name dataset train_file train_files",
    "data.eval": "eval_dataset test val valid validation val_files",
    "data.chat": "apply_chat_template",
    "data.chat_template": "chat_template_path",
    "data.epochs": "epochs num_train_epochs num_epochs total_epochs",
    "data.max_prompt_tokens": "max_prompt_length",
    "data.max_tokens": "max_length max_seq_length cutoff_len",
    "data.shuffle": "shuffle_dataset",
    "reward.fn": "reward_funcs",
    "reward.model": "reward_model_name_or_path reward_model_path",
    "reward.weight": "reward_weights",
    "rollout.prompts": "batch_size train_batch_size rollout_batch_size",
    "rollout.samples": "n num_generations n_samples_per_prompt group_size",
    "rollout.max_tokens": "max_new_tokens max_completion_length max_response_length response_length",
    "rollout.engine": "use_vllm",
    "rollout.tensor_parallel": "vllm_tensor_parallel_size tensor_parallel_size",
    "rollout.vllm.gpu_memory_utilization": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "env.path": "environment_factory",
    "env.max_turns": "max_tool_calling_iterations",
    "algo.advantage": "scale_rewards adv_estimator",
    "algo.aggregation": "loss_type",
    "algo.loss": "importance_sampling_level",
    "algo.kl_coef": "beta kl init_kl_coef",
    "algo.clip": "epsilon cliprange clip_range clip_low",
    "algo.clip_high": "epsilon_high",
    "algo.lam": "lambda gae_lambda",
    "algo.value_clip": "cliprange_value",
    "algo.value_coef": "vf_coef",
    "algo.mask_truncated": "mask_truncated_completions",
    "algo.importance_cap": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max",
    "train.lr": "lr learning_rate",
    "train.steps": "steps max_steps num_steps total_steps",
    "train.epochs": "num_iterations ppo_epochs num_ppo_epochs",
    "train.minibatches": "num_mini_batches",
    "train.schedule": "lr_scheduler_type",
    "train.warmup": "warmup_steps",
    "train.betas": "adam_beta1 adam_beta2",
    "train.eps": "adam_epsilon",
    "train.optimizer": "optim",
    "train.compile": "torch_compile",
    "train.deepspeed": "deepspeed",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.best_metric": "metric_for_best_model",
    "algo.simpo_margin": "simpo_gamma",
    "eval.every": "eval_steps test_freq",
    "eval.samples": "num_generations_eval",
    "log.to": "report_to",
    "wandb.name": "run_name",
}
# The names in verl, without the leading `actor_rollout_ref.`, and in OpenRLHF.
_DOTTED_NAMES = {
    "output": "trainer.default_local_dir",
    "resume": "trainer.resume_mode trainer.resume_from_path",
    "seed": "data.seed",
    "model.path": "model.path actor.model_name_or_path",
    "model.trust_remote_code": "model.trust_remote_code data.trust_remote_code",
    "model.adapter": "model.lora_adapter_path",
    "model.dtype": "rollout.dtype",
    "model.lora.rank": "model.lora_rank model.lora.rank ds.lora.rank",
    "model.lora.alpha": "model.lora_alpha model.lora.alpha ds.lora.alpha",
    "model.lora.targets": "model.target_modules",
    "critic.path": "critic.model.path critic.model_name_or_path",
    "critic.lr": "critic.optim.lr critic.adam.lr",
    "critic.warmup": "trainer.critic_warmup",
    "reference.path": "ref.path ref.model.path",
    "data.train": "data.prompt_dataset",
    "data.prompt_key": "data.input_key",
    "data.answer_key": "data.label_key",
    "data.chat_template": "model.custom_chat_template",
    "data.chat_template_kwargs": "data.apply_chat_template_kwargs",
    "data.max_prompt_tokens": "rollout.prompt_length",
    "data.overlong": "data.truncation data.filter_overlong_prompts",
    "reward.fn": "reward.custom_reward_function.path reward.custom_reward_function.name "
    "custom_reward_function.path custom_reward_function.name",
    "reward.model": "reward.reward_model.model_path reward_model.model.path reward.model_name_or_path",
    "reward.url": "reward.remote_url",
    "rollout.samples": "rollout.n",
    "rollout.max_tokens": "rollout.response_length",
    "rollout.temperature": "rollout.temperature",
    "rollout.top_p": "rollout.top_p",
    "rollout.top_k": "rollout.top_k",
    "rollout.engine": "rollout.name",
    "rollout.tensor_parallel": "rollout.tensor_model_parallel_size vllm.tensor_parallel_size",
    "rollout.vllm.gpu_memory_utilization": "rollout.gpu_memory_utilization vllm.gpu_memory_utilization",
    "rollout.vllm.enforce_eager": "rollout.enforce_eager",
    "train.sequence_parallel": "actor.ulysses_sequence_parallel_size",
    "train.expert_parallel": "actor.megatron.expert_model_parallel_size",
    "env.max_turns": "rollout.multi_turn.max_assistant_turns",
    "algo.advantage": "algorithm.adv_estimator algorithm.norm_adv_by_std_in_grpo algo.advantage.estimator",
    "algo.loss": "actor.policy_loss.loss_mode",
    "algo.aggregation": "actor.loss_agg_mode",
    "algo.kl_coef": "actor.kl_loss_coef algorithm.kl_ctrl.kl_coef algo.kl.init_coef",
    "algo.kl_in": "actor.use_kl_loss algorithm.use_kl_in_reward",
    "algo.kl_estimator": "actor.kl_loss_type algorithm.kl_penalty",
    "algo.kl_target": "algorithm.kl_ctrl.target_kl",
    "algo.kl_horizon": "algorithm.kl_ctrl.horizon",
    "algo.clip": "actor.clip_ratio actor.clip_ratio_low actor.eps_clip_low_high",
    "algo.clip_high": "actor.clip_ratio_high",
    "algo.dual_clip": "actor.clip_ratio_c",
    "algo.entropy_coef": "actor.entropy_coeff",
    "algo.gamma": "algorithm.gamma",
    "algo.lam": "algorithm.lam",
    "algo.value_clip": "critic.cliprange_value",
    "algo.refills": "algorithm.filter_groups.enable algorithm.filter_groups.max_num_gen_batches",
    "train.steps": "trainer.total_training_steps",
    "train.lr": "actor.optim.lr actor.adam.lr optim.lr",
    "train.warmup": "actor.optim.lr_warmup_steps",
    "train.schedule": "actor.optim.lr_scheduler_type actor.optim.warmup_style",
    "train.min_lr_ratio": "actor.optim.min_lr_ratio",
    "train.weight_decay": "actor.optim.weight_decay",
    "train.betas": "actor.optim.betas",
    "train.max_grad_norm": "actor.grad_clip actor.optim.clip_grad",
    "train.epochs": "actor.ppo_epochs train.max_epochs",
    "train.micro_batch_tokens": "actor.ppo_max_token_len_per_gpu train.max_tokens_per_gpu",
    "train.gradient_checkpointing": "model.enable_gradient_checkpointing",
    "train.offload_optimizer": "actor.fsdp_config.optimizer_offload",
    "train.compile": "actor.use_torch_compile",
    "checkpoint.keep": "trainer.max_actor_ckpt_to_keep",
    "eval.samples": "rollout.val_kwargs.n",
    "eval.temperature": "rollout.val_kwargs.temperature",
    "log.to": "trainer.logger",
    "wandb.project": "trainer.project_name",
    "wandb.name": "trainer.experiment_name",
}
_OURS = {
    name: ours for table in (_FLAT_NAMES, _DOTTED_NAMES) for ours, names in table.items() for name in names.split()
}
# Names for which no key takes the same value.
_ADVICE = {
    "load_in_4bit load_in_8bit quantization_config": "For QLoRA, set model.quantize=nf4 and model.lora.rank.",
    "lora_dropout": "Dropout is always off.",
    "packing padding_free": "Rows are always packed, wherever the model allows it.",
    "gradient_accumulation_steps": "There is no accumulation to set: {batch} counts a whole step, over all ranks.",
    "per_device_train_batch_size micro_batch_size actor.ppo_micro_batch_size_per_gpu": (
        "No key is per device: {batch} counts a whole step, and train.micro_batch_tokens the tokens of one pass."
    ),
    "generation_batch_size": "A step has rollout.prompts x rollout.samples samples.",
    "steps_per_generation actor.ppo_mini_batch_size": "train.minibatches is the number of minibatches in a step.",
    "reward_funcs": "Name each as reward.fn=file.py:name or package.module:name, such as trl.rewards:accuracy_reward.",
    "warmup_ratio actor.optim.lr_warmup_steps_ratio": "train.warmup is a number of steps, and not a share of them.",
    "trainer.n_gpus_per_node trainer.nnodes": "The ranks are set by torchrun, or by ray.workers.",
}
_ADVICE_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
# A key under one of these is about the run as a whole. Under `critic` or `eval`, the same name means something else.
_GENERAL_SECTIONS = ("", "trainer", "train", "training", "model", "data", "rollout", "algo", "algorithm", "checkpoint")
_SHORTEST_WITH_A_TYPO, _SHORTEST_WITH_TWO = 3, 8  # letters of a word
_SHORTEST_DISTINCTIVE = 6
_NO_HINT = " --help lists the keys."


def is_known_elsewhere(key: str) -> bool:
    """Whether `key` is another library's name for a whole setting, even if that is a mapping."""
    return key in _OURS or key in _ADVICE_BY_NAME


def our_name_for(name: str) -> str:
    return _OURS[name]


def advice_on(name: str, method: str) -> str:
    """What to do in place of another library's key, if there is anything to say."""
    return _ADVICE_BY_NAME.get(name, "").format(
        batch="train.batch_size" if method in ON_EXAMPLES else "rollout.prompts"
    )


def hint(unknown_key: str, keys: Collection[str], method: str) -> str:
    """A sentence on what to write in place of `unknown_key`, among `keys`, for the training method."""
    name = unknown_key.removeprefix("actor_rollout_ref.")
    section, _, last_part = name.rpartition(".")
    misspelt = [key for key in keys if _is_misspelling(unknown_key, key)]
    if last_part in _OURS:  # train.beta is TRL's beta, and not train.betas
        misspelt = [key for key in misspelt if key.endswith(f".{last_part}")]
    if misspelt and name not in _OURS:
        return _did_you_mean(misspelt)
    is_general = section in _GENERAL_SECTIONS
    for theirs in (name, last_part) if is_general else (name,):
        if theirs in _OURS:
            return _translation(_OURS[theirs], keys, method)
        if theirs in _ADVICE_BY_NAME:
            return f" {advice_on(theirs, method)}"
    if (in_its_section := f"{section}.{_OURS.get(last_part, '').rpartition('.')[2]}") in keys:
        return _did_you_mean([in_its_section])  # such as critic.lr for critic.learning_rate
    if is_general and name == unknown_key:
        return _in_another_section(last_part, [key for key in keys if uses(method, key)])
    return _NO_HINT


def _in_another_section(name: str, keys: Collection[str]) -> str:
    """Finds a key of this name in another section.

    Only a distinctive name means the same in any section. `path` and `mode` do not.
    """
    found = [key for key in keys if key == name or _is_misspelling(name, key.rpartition(".")[2])]
    is_distinctive = "_" in name or len(name) >= _SHORTEST_DISTINCTIVE or name in keys
    return _did_you_mean(found) if found and is_distinctive else _NO_HINT


def _translation(ours: str, keys: Collection[str], method: str) -> str:
    if (bare := ours.rpartition(".")[2]) in keys:  # the keys are those of one section
        return _did_you_mean([bare])
    if method == "dpo" and ours == "algo.aggregation":  # TRL's loss_type means one thing for GRPO, another for DPO
        ours = "algo.loss"
    if ours == "data.max_tokens" and not uses(method, ours):
        return " Prompts are limited by data.max_prompt_tokens, and responses by rollout.max_tokens."
    meant = counterpart(method, ours)
    return _did_you_mean([meant]) if meant else f" It stands for {ours}, which {method} does not use."


def _did_you_mean(keys: Collection[str]) -> str:
    return " Did you mean " + " or ".join(f"'{key}'" for key in keys) + "?"


def _is_misspelling(typed: str, key: str) -> bool:
    """Whether the two have the same words, but for a slip in each. `min_tokens` is no misspelling of `max_tokens`."""
    typed_words, words = re.split(r"[._-]", typed.lower()), re.split(r"[._]", key)
    if "".join(typed_words) == "".join(words):
        return True
    return len(typed_words) == len(words) and all(
        _is_within(one, other, slips=(len(other) >= _SHORTEST_WITH_A_TYPO) + (len(other) >= _SHORTEST_WITH_TWO))
        for one, other in zip(typed_words, words, strict=True)
    )


def _is_within(one: str, other: str, slips: int) -> bool:
    """Whether so many slips turn one word into the other. A slip adds, drops, changes or swaps letters."""
    if one == other or not slips:
        return one == other
    if one[:1] == other[:1]:
        return _is_within(one[1:], other[1:], slips)
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, slips - 1) for rest in rests)
