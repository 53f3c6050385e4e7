"""`rlhf plan`: the memory of each phase, and the settings that fit."""

import math
from dataclasses import replace

import torch

from rlhf.config.schema import Config
from rlhf.console import say
from rlhf.dist.ranks import ALONE
from rlhf.errors import UserError
from rlhf.models.load import context_length, load_causal_config, resolve_dtype
from rlhf.plan.choose import Plan, advice, machine_across_ranks, make_plan, settings
from rlhf.plan.estimate import GB, Machine, Parts
from rlhf.plan.shapes import Workload, workload_of


def plan_for(
    config: Config, gpus: int | None, gpu_memory: float | None, host_memory: float | None
) -> tuple[Workload, Plan]:
    """Memory is in GB, for each rank. With no GPUs named, the plan is for this machine."""
    if not config.model.path:
        raise UserError("model.path is required.")
    machine, dtype = machine_across_ranks(ALONE), resolve_dtype(config.model.dtype)
    if gpu_memory:
        machine = Machine("cuda", gpus or 1, gpu_memory * GB, math.inf)
        dtype = torch.bfloat16 if config.model.dtype == "auto" else dtype
    elif gpus and machine.kind == "cpu":
        raise UserError("--gpus needs --gpu-memory, in GB, since this machine has no GPU to go by.")
    elif gpus:
        machine = replace(machine, ranks=gpus, host_bytes=machine.host_bytes / min(gpus, torch.cuda.device_count()))
    if host_memory:
        on_cpu = {"device_bytes": host_memory * GB} if machine.kind == "cpu" else {}
        machine = replace(machine, host_bytes=host_memory * GB, **on_cpu)  # type: ignore[arg-type]
    if machine.ranks % config.rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel={config.rollout.tensor_parallel} must divide --gpus, {machine.ranks}."
        )
    context = context_length(load_causal_config("model.path", config.model.path, config.model.trust_remote_code))
    prompt_tokens = max(min(config.data.max_prompt_tokens, (context or 1 << 30) - config.rollout.max_tokens), 1)
    work = workload_of(config, dtype, prompt_tokens, assume_vllm=bool(gpu_memory))
    return work, make_plan(work, machine)


def show_plan(work: Workload, plan: Plan) -> None:
    machine, rollout = plan.machine, work.config.rollout
    say(
        f"{work.config.model.path}: {work.policy.parameters / 1e6:,.0f}M parameters, {work.policy.trained / 1e6:,.0f}M "
        f"trained, in {str(work.dtype).removeprefix('torch.')}, generating on {'vllm' if work.uses_vllm else 'hf'}"
    )
    say(f"{machine.ranks} x {'GPU' if machine.kind == 'cuda' else 'CPU'} with {machine.device_bytes / GB:.1f} GB")
    say(
        f"A step: {rollout.prompts} prompts of up to {work.prompt_tokens} tokens, "
        f"{rollout.samples} x {rollout.max_tokens} new ones each\n"
    )
    say(f"{'GB a rank':<10}{'device':>8}{'host':>8}  on the device")
    for name, phase in plan.phases.items():
        host = f"{phase.host_bytes / GB:.1f}" if phase.host else "-"
        say(f"{name:<10}{phase.device_bytes / GB:>8.1f}{host:>8}  {_listed(phase.device)}")
    say(f"\nOffloaded while generating: {', '.join(plan.layout.offloaded) or 'nothing'}")
    if machine.kind == "cuda" and work.uses_vllm:
        say(f"While training, vLLM {'stays awake' if plan.engine_stays_awake else 'sleeps'}.")
    say(f"It fits with: {' '.join(settings(plan.layout))}" if plan.fits else f"It does not fit: {advice(work, plan)}")


def _listed(parts: Parts) -> str:
    return ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items() if size >= 0.05 * GB)
