"""`rlhf plan`: the memory of each phase, and the settings that fit."""

import math
from dataclasses import replace

import torch

from rlhf.algorithms.user_functions import with_arguments_asked
from rlhf.config.schema import USUAL_PROMPT_TOKENS, Config
from rlhf.distributed.ranks import ALONE
from rlhf.errors import UserError
from rlhf.models.load import context_length, length_limit, load_causal_config, resolve_dtype
from rlhf.planner.advice import advice
from rlhf.planner.choose import Plan, machine_across_ranks, make_plan, settings
from rlhf.planner.estimate import GB, Machine, Parts
from rlhf.planner.shapes import Workload, workload_of
from rlhf.utils.console import counted, log


def plan_for(
    config: Config, gpus: int | None, gpu_memory: float | None, host_memory: float | None
) -> tuple[Workload, Plan]:
    """Plans for the hardware that the flags describe, or else for this machine. Memory is in GB for each rank."""
    if not config.model.path:
        raise UserError("model.path is required. Set it to the hub id or folder of the model to plan for.")
    config = with_arguments_asked(config)
    machine = _machine(gpus, gpu_memory, host_memory)
    dtype = resolve_dtype(config.model.dtype)
    if gpu_memory and config.model.dtype == "auto":  # the GPU that is described need not be on this machine
        dtype = torch.bfloat16
    if dedicated := config.rollout.dedicated_ranks:
        ranks = gpus or dedicated + 1
        if ranks <= dedicated:
            raise UserError(
                f"rollout.dedicated_ranks={dedicated} leaves none of --gpus {ranks} to train. "
                "Raise --gpus, or lower rollout.dedicated_ranks."
            )
        machine = replace(machine, ranks=ranks - dedicated)
        if machine.kind == "cpu" and not host_memory:
            machine = replace(machine, device_bytes=machine.device_bytes / ranks, host_bytes=machine.host_bytes / ranks)
    elif machine.ranks % config.rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel={config.rollout.tensor_parallel} must divide --gpus, which is {machine.ranks}."
        )
    prompt_tokens = config.data.max_prompt_tokens or USUAL_PROMPT_TOKENS
    model = config.model
    context = context_length(load_causal_config("model.path", model.path, model.trust_remote_code, model.revision))
    if config.trains_on_examples:
        prompt_tokens = length_limit(config.data.max_tokens or 2 * USUAL_PROMPT_TOKENS, context)
    elif context:
        prompt_tokens = max(min(prompt_tokens, context - config.rollout.max_tokens), 1)
    work = workload_of(config, dtype, prompt_tokens, assume_vllm=bool(gpu_memory))
    return work, make_plan(work, machine)


def _machine(gpus: int | None, gpu_memory: float | None, host_memory: float | None) -> Machine:
    machine = machine_across_ranks(ALONE)
    if gpu_memory:
        machine = Machine("cuda", gpus or 1, gpu_memory * GB, math.inf)
    elif gpus and machine.kind == "cpu":
        raise UserError("--gpus needs --gpu-memory, in GB, since this machine has no GPU to go by.")
    elif gpus:
        machine = replace(machine, ranks=gpus, host_bytes=machine.host_bytes / min(gpus, torch.cuda.device_count()))
    if host_memory:
        machine = replace(machine, host_bytes=host_memory * GB)
        if machine.kind == "cpu":  # the device is the host
            machine = replace(machine, device_bytes=host_memory * GB)
    return machine


def show_plan(work: Workload, plan: Plan) -> None:
    machine, rollout, generates = plan.machine, work.config.rollout, not work.config.trains_on_examples
    engine = f", generating on {'vllm' if work.uses_vllm else 'hf'}" if generates else ""
    base = " on a base in 4 bits" if work.policy.quantized else ""
    log(
        f"{work.config.model.path}: {work.policy.parameters / 1e6:,.0f}M parameters, {work.policy.trained / 1e6:,.0f}M "
        f"trained, in {str(work.dtype).removeprefix('torch.')}{base}{engine}"
    )
    ranks = machine.ranks + rollout.dedicated_ranks
    split = f": {machine.ranks} to train, and {rollout.dedicated_ranks} to generate" if rollout.dedicated_ranks else ""
    log(f"{ranks} x {'GPU' if machine.kind == 'cuda' else 'CPU'} with {machine.device_bytes / GB:.1f} GB{split}")
    if rollout.max_staleness:
        log(f"In flight: up to {counted(rollout.prompts * (1 + rollout.max_staleness), 'prompt')}")
    if generates:
        log(
            f"A step: {counted(rollout.prompts, 'prompt')} of up to {counted(work.prompt_tokens, 'token')}, "
            f"each with {counted(rollout.samples, 'response')} of up to {counted(rollout.max_tokens, 'token')}\n"
        )
    else:
        log(f"A step: {counted(rollout.prompts, 'example')} of up to {counted(work.max_length, 'token')}\n")
    log(f"{'GB a rank':<10}{'device':>8}{'host':>8}  on the device")
    for name, phase in plan.phases.items():
        host = f"{phase.host_bytes / GB:.1f}" if phase.host else "-"
        log(f"{name:<10}{phase.device_bytes / GB:>8.1f}{host:>8}  {_listed(phase.device)}")
    if rollout.dedicated_ranks:
        log("\nThe generate phase is a generating rank's, and the others are a training rank's.")
    elif generates:
        log(f"\nOffloaded while generating: {', '.join(plan.memory.offloaded) or 'nothing'}")
        if work.uses_vllm and not plan.memory.shares_weights and work.sharing_obstacle:
            log(f"vLLM keeps a copy of the weights, since {work.sharing_obstacle}.")
        if machine.kind == "cuda" and work.uses_vllm:
            log(f"While training, vLLM {'stays awake' if plan.engine_stays_awake else 'sleeps'}.")
    if plan.fits:
        log(f"It fits with: {' '.join(settings(plan.memory, generates))}")
    else:
        log(f"It does not fit: {advice(work, plan)}")


def _listed(parts: Parts) -> str:
    """The parts that would not round to 0.0 GB, with their sizes."""
    return ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items() if size >= 0.05 * GB)
