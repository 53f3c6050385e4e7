"""Choosing and starting an engine, and saying which."""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from rlhf.config.schema import EngineConfig
from rlhf.distributed import failure_monitor, groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, one_line
from rlhf.inference.deepspeed import DeepSpeedEngine
from rlhf.inference.hf import HfEngine
from rlhf.inference.interface import Engine, EnginePlan, Offload
from rlhf.inference.shared_weights import CannotShare, SharedWeights, why_not_shared
from rlhf.inference.vllm import VllmEngine
from rlhf.inference.vllm_compat import (
    architecture,
    built_for_device,
    has_v2_runner,
    import_vllm,
    is_native,
    with_slots_on_the_head,
)
from rlhf.inference.vllm_options import adapter_slot_rank, check_user_options, has_adapter_slots, vllm_arguments
from rlhf.models.experts import has_experts
from rlhf.models.weights import lora_layers
from rlhf.types import Model, Tokenizer
from rlhf.utils.console import log
from rlhf.utils.redact import redacted

_WAIT_FOR_OTHER_STARTS_SECONDS = 45


class _Obstacle(NamedTuple):
    """Why vLLM is not running."""

    reason: str
    allows_hf: bool = True  # false for a fault that the user can mend, and that must not become a slow run
    has_started: bool = False  # it began to start, and failed


def check_engine_settings(config: EngineConfig, rank_count: int | None = None) -> None:
    """Refuses the mistakes that can be found before a model loads. By default, all ranks are taken to generate."""
    groups.check_tensor_parallel(config.tensor_parallel, rank_count or groups.world_size())
    if config.engine == "hf" and config.tensor_parallel > 1:
        raise UserError(
            "rollout.tensor_parallel above 1 needs vLLM, but rollout.engine is hf. "
            "Set rollout.engine=vllm, or rollout.tensor_parallel=1."
        )
    if config.vllm and config.engine == "deepspeed":
        raise UserError(
            "rollout.vllm has options, but rollout.engine is deepspeed. Remove them, or set rollout.engine=vllm."
        )
    requirement = _why_vllm_is_required(config)
    if requirement is None:
        return
    if not find_spec("vllm"):
        raise UserError(f"{requirement}, but vLLM is not installed. Install it, or set rollout.engine=hf.")
    if config.vllm:
        check_user_options(config.vllm)


def start_engine_on_all_ranks(
    model: Model,
    tokenizer: Tokenizer,
    config: EngineConfig,
    plan: EnginePlan,
    offloads_model: bool,
    make_room: Offload,
    ranks: Ranks,
    replica: Ranks,
) -> Engine:
    """The engine that `config` names. With "auto", that is vLLM, or hf for a model that vLLM lacks."""
    if config.engine == "deepspeed" and not plan.is_batch_job:
        raise UserError("The deepspeed engine is for batch jobs only. Set rollout.engine to vllm or hf.")
    if config.engine == "deepspeed":
        log("Engine: deepspeed, as asked.")
        return DeepSpeedEngine(model, tokenizer, config, replica)
    if config.engine == "hf":
        log("Engine: hf, as asked.")
        return HfEngine(model, tokenizer, config)

    def start_vllm(plan: EnginePlan) -> VllmEngine:
        VllmEngine.close_conflicting(config.tensor_parallel, has_experts(model))
        arguments = vllm_arguments(model, config, plan, offloads_model, ranks)
        shared = _shared_weights(model, config) if plan.shares_weights else None
        with with_slots_on_the_head(model) if plan.adapter_slots else nullcontext():
            return VllmEngine(model, tokenizer, config, arguments, make_room, ranks, replica, shared)

    if plan.records_experts == "auto" and _runs_without_recording(model, plan):
        log("The experts' routing is not replayed: vLLM records it only on a GPU. rollout.engine=hf records it here.")
        plan = replace(plan, records_experts=False)
    compiles = plan.compiles_on_cpu and "enforce_eager" not in config.vllm
    if compiles:
        log("Compiling vLLM's model for this long run. It takes minutes; rollout.vllm.enforce_eager=true skips it.")
    engine, obstacle = _try_vllm_on_all_ranks(model, plan, start_vllm, ranks)
    if plan.shares_weights and obstacle and obstacle.has_started:
        if config.share_weights is True:
            raise UserError(f"rollout.share_weights is true, but {obstacle.reason} Set it to auto, for a copy.")
        log(f"Trying vLLM with a copy of the weights, since {obstacle.reason}")
        plan = replace(plan, shares_weights=False)
        engine, obstacle = _try_vllm_on_all_ranks(model, plan, start_vllm, ranks)
    if compiles and obstacle:
        log(f"Trying vLLM uncompiled, since the compiled start failed: {obstacle.reason}")
        uncompiled = replace(plan, compiles_on_cpu=False)
        engine, obstacle = _try_vllm_on_all_ranks(model, uncompiled, start_vllm, ranks)
    if obstacle and obstacle.has_started and plan.records_experts == "auto":  # it records only from some of its kernels
        log(f"Trying vLLM without the record of the experts' routing, which is then not replayed: {obstacle.reason}")
        engine, obstacle = _try_vllm_on_all_ranks(model, replace(plan, records_experts=False), start_vllm, ranks)
    if engine:
        _announce_vllm(engine, model, config)
        return engine
    assert obstacle
    if requirement := _why_vllm_is_required(config):
        raise UserError(f"{requirement}, but {obstacle.reason} (rollout.engine=hf runs any transformers model.)")
    if not obstacle.allows_hf:
        raise UserError(f"{obstacle.reason} (rollout.engine=hf runs without vLLM, but many times more slowly.)")
    log(f"Engine: hf, since {obstacle.reason}")
    return HfEngine(model, tokenizer, config)


def sharing_obstacle(model: Model, config: EngineConfig) -> str | None:
    """Why vLLM cannot read this model's own tensors, as a clause, if that is known without starting it."""
    if reason := why_not_shared(model, config):
        return reason
    if reason := _vllm_obstacle(model, EnginePlan()):
        return reason.removesuffix(".")
    if not is_native(architecture(model)):
        return f"vLLM has no {architecture(model)} of its own"
    if lora_layers(model) and not adapter_slot_rank(model):
        return "this adapter has to be merged into the engine's weights"
    return None


def _shared_weights(model: Model, config: EngineConfig) -> SharedWeights:
    if reason := sharing_obstacle(model, config):
        raise CannotShare(reason)
    return SharedWeights(model)


def _announce_vllm(engine: VllmEngine, model: Model, config: EngineConfig) -> None:
    why = "as asked" if config.engine == "vllm" else "since it is installed and can run the model"
    message = f"Engine: vllm, {why}."
    if engine.shared:
        message += " It reads the trainer's own weights."
    if lora_layers(model):
        route = "as a runtime adapter" if engine.adapter_rank else "merged into the weights"
        message += f" LoRA reaches it {route}."
    log(message)


def _try_vllm_on_all_ranks(
    model: Model, plan: EnginePlan, start: Callable[[EnginePlan], VllmEngine], ranks: Ranks
) -> tuple[VllmEngine | None, _Obstacle | None]:
    """Every rank gets an engine, or every rank gets the reason why there is none. A failure leaves no memory held."""
    engine, obstacle, has_failed = None, None, False
    try:
        if reason := _vllm_obstacle(model, plan):
            obstacle = _Obstacle(reason)
        else:
            engine = start(plan)
    except UserError:
        raise
    except CannotShare as error:
        obstacle, has_failed = _Obstacle(f"{error}.", has_started=True), True
    except Exception as error:  # a model or device that vLLM cannot run fails in many ways
        print(redacted(traceback.format_exc()), file=sys.stderr)
        # vLLM's build for CPUs lacks the kernels of many models, and shows that only by failing.
        lacks_model = isinstance(error, NotImplementedError) or groups.device().type == "cpu"
        obstacle, has_failed = _Obstacle(f"vLLM did not start: {one_line(error)}", lacks_model, has_started=True), True
    # The other ranks may be stuck in vLLM's collectives, waiting for this one.
    with failure_monitor.waiting_with(obstacle.reason if obstacle else None, seconds=_WAIT_FOR_OTHER_STARTS_SECONDS):
        obstacle = ranks.all_reduce_first(obstacle)
    if obstacle is None:
        return engine, None
    if engine:
        engine.close()
    elif has_failed:
        with suppress(ImportError):  # a vLLM that cannot be imported holds no memory
            VllmEngine.free_closed()
    return None, obstacle


def _why_vllm_is_required(config: EngineConfig) -> str | None:
    """The setting that rules out a fall back to the hf engine, if there is one."""
    if config.engine == "vllm":
        return "rollout.engine is vllm"
    if config.engine != "auto":
        return None
    if config.tensor_parallel > 1:
        return "rollout.tensor_parallel needs vLLM"
    if config.vllm:
        return "rollout.vllm has options for vLLM"
    return None


def _runs_without_recording(model: Model, plan: EnginePlan) -> bool:
    with suppress(Exception):  # the start meets the same fault, and reports it
        return not _vllm_obstacle(model, plan) and not has_v2_runner()
    return False


def _vllm_obstacle(model: Model, plan: EnginePlan) -> str | None:
    """Why vLLM cannot run this model, as far as that is known without starting it."""
    if not find_spec("vllm"):
        return "vLLM is not installed."
    vllm = import_vllm()
    if built_for_device() != groups.device().type:
        return f"the installed vLLM is not a build for this device ({groups.device().type})."
    name = architecture(model)
    if name not in vllm.ModelRegistry.get_supported_archs():
        return f"vLLM does not implement {name}."
    is_native(name)  # which imports its class, and so shows a missing dependency
    if plan.adapter_slots and not has_adapter_slots(model):
        return f"vLLM cannot run several adapters on a {name} in this dtype."
    if plan.records_experts is True and not has_v2_runner():
        return "vLLM records what algo.replay_experts replays only with its V2 model runner, which needs a GPU."
    return None
