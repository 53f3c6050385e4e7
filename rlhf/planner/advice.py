"""Advice for a run that does not fit. Each change is planned before it is suggested."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from rlhf.config.schema import Config
from rlhf.errors import UserError
from rlhf.inference.vllm_options import SMALL_ENGINE_TOKENS
from rlhf.planner.choose import USABLE_FRACTION, Plan, make_plan, settings
from rlhf.planner.estimate import GB, Machine
from rlhf.planner.shapes import Workload

_ADVISED_RANK = 16
_SHORTEST = 128  # the fewest tokens that are worth advising
_WORTH_SAYING = 0.95  # a change that does not fit alone must lower the need to this share of it


def advice(work: Workload, plan: Plan) -> str:
    """Why `plan` does not fit, and what would."""
    why, work = _why_it_does_not_fit(plan), _with_auto_memory(work)
    unconstrained = make_plan(work, plan.machine)
    if unconstrained.fits:
        return f"{why}. This would fit: {' '.join(settings(unconstrained.memory, not work.config.trains_on_examples))}"
    plans = {}
    for change, changed, machine in _changes(work, plan.machine):
        with suppress(UserError):  # it goes against another setting
            plans[change] = make_plan(changed, machine)
    if enough := [change for change, other in plans.items() if other.fits]:
        return f"{why}. It would fit with {', or with '.join(enough)}."
    helpful = [
        f"{change} (to {other.device_bytes / GB:.1f} GB)"
        for change, other in plans.items()
        if other.device_bytes <= _WORTH_SAYING * unconstrained.device_bytes
    ]
    lowered = f" No one change is enough, but the need falls with {'; '.join(helpful)}." if helpful else ""
    return f"{why}.{lowered} Try a smaller model."


def _why_it_does_not_fit(plan: Plan) -> str:
    name, worst = max(plan.phases.items(), key=lambda item: item[1].device_bytes)
    usable = USABLE_FRACTION * plan.machine.device_bytes
    if worst.device_bytes <= usable:
        needed, present = plan.host_bytes / GB, plan.machine.host_bytes / GB
        return f"the run needs {needed:.1f} GB of host memory a rank, and has {present:.1f} GB"
    largest = sorted(worst.device.items(), key=lambda item: -item[1])[:3]
    listed = ", ".join(f"{part} {size / GB:.1f}" for part, size in largest)
    return (
        f"the {name} phase needs {worst.device_bytes / GB:.1f} GB a rank ({listed}), and may use {usable / GB:.1f} GB"
    )


def _with_auto_memory(work: Workload) -> Workload:
    keys = ("zero_stage", "micro_batch_tokens", "gradient_checkpointing", "offload_activations", "offload_optimizer")
    config = _with_keys(work.config, "train", **dict.fromkeys((*keys, "sequence_parallel"), "auto"))
    return replace(work, config=_with_keys(config, "rollout", offload="auto", share_weights="auto"))


def _with_keys(config: Config, section: str, **keys: object) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=keys)})


def _changes(work: Workload, machine: Machine) -> Iterator[tuple[str, Workload, Machine]]:
    """Each change that may save memory: its words, and the workload and the machine that it gives."""
    config, rollout = work.config, work.config.rollout
    if machine.kind == "cuda":
        yield f"{2 * machine.ranks} GPUs to train on", work, replace(machine, ranks=2 * machine.ranks)
    if work.policy.experts and config.train.expert_parallel == 1:
        changed = replace(work, config=_with_keys(config, "train", expert_parallel="auto"))
        yield "train.expert_parallel=auto", changed, machine
    lora, with_lora = "", work
    if not work.policy.is_adapter:
        lora, reference = f"model.lora.rank={_ADVISED_RANK} ", work.reference if config.reference.path else None
        with_lora = replace(work, policy=work.policy.with_adapter(_ADVISED_RANK), reference=reference)
        yield lora.strip(), with_lora, machine
    if not work.policy.quantized:
        yield f"{lora}model.quantize=nf4", replace(with_lora, policy=with_lora.policy.in_4_bits()), machine
    if config.train.optimizer != "adamw_8bit" and not work.policy.is_adapter:
        changed = replace(work, config=_with_keys(config, "train", optimizer="adamw_8bit"))
        yield "train.optimizer=adamw_8bit", changed, machine
    wider = 2 * rollout.tensor_parallel
    if work.uses_vllm and (rollout.dedicated_ranks or machine.ranks) % wider == 0:
        changed = replace(work, config=_with_keys(config, "rollout", tensor_parallel=wider), sharing_obstacle="TP")
        yield f"rollout.tensor_parallel={wider}", changed, machine
    if work.reference and not config.trains_on_examples:
        yield "algo.kl_coef=0, which needs no reference", replace(work, reference=None), machine
    if work.critic:
        yield "critic.path=null", replace(work, critic=None), machine
    if work.dtype == torch.float32:
        yield "model.dtype=bfloat16", replace(work, dtype=torch.bfloat16), machine
    halvings = [rollout.max_tokens >> times for times in range(1, 7) if rollout.max_tokens >> times >= _SHORTEST]
    if halvings:
        fitting = (tokens for tokens in halvings if make_plan(_with_length(work, tokens), machine).fits)
        tokens, section = next(fitting, halvings[0]), "data" if config.trains_on_examples else "rollout"
        yield f"{section}.max_tokens={tokens}", _with_length(work, tokens), machine


def _with_length(work: Workload, tokens: int) -> Workload:
    length = work.prompt_tokens + tokens
    return replace(
        work,
        config=_with_keys(work.config, "rollout", max_tokens=tokens),
        max_length=length,
        small_engine_length=min(work.small_engine_length, max(length, SMALL_ENGINE_TOKENS)),
    )
