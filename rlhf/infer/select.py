"""Choosing and starting an engine, and saying which."""

import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from rlhf.config.schema import EngineConfig
from rlhf.console import say
from rlhf.dist import groups, peers
from rlhf.errors import UserError, one_line
from rlhf.infer.engine import Engine, Needs
from rlhf.infer.hf import HfEngine
from rlhf.infer.vllm import VllmEngine
from rlhf.infer.vllm_options import architecture, check_user_options, import_vllm, is_native, vllm_arguments
from rlhf.models.lora import has_experts
from rlhf.models.weights import lora_layers
from rlhf.redact import redacted


def check_engine_settings(config: EngineConfig) -> None:
    """What can be known before a model loads."""
    groups.check_tensor_parallel(config.tensor_parallel)
    if config.engine == "hf" and config.tensor_parallel > 1:
        raise UserError("rollout.tensor_parallel above 1 needs vLLM, but rollout.engine is hf.")
    if config.vllm and config.engine == "deepspeed":
        raise UserError(f"rollout.vllm has options, but rollout.engine is {config.engine}.")
    if (needs := _needs_vllm(config)) and not find_spec("vllm"):
        raise UserError(f"{needs}, but vLLM is not installed. Install it, or set rollout.engine=hf.")
    if needs and config.vllm:
        check_user_options(config.vllm)


def start_engine(model: Any, tokenizer: Any, config: EngineConfig, needs: Needs, offloads: bool) -> Engine:
    check_engine_settings(config)
    if config.engine == "deepspeed" and not needs.is_alone:
        raise UserError("The deepspeed engine is for batch jobs. Use vllm or hf.")
    if config.engine in ("hf", "deepspeed"):
        say(f"Engine: {config.engine}, as asked.")
        return HfEngine(model, tokenizer)
    compiles = needs.compiles_on_cpu and "enforce_eager" not in config.vllm
    if compiles:
        say("Compiling vLLM's model for this long run. It takes minutes; rollout.vllm.enforce_eager=true skips it.")
    engine, obstacle = _try_vllm(model, tokenizer, config, needs, offloads)
    if compiles and obstacle:
        say(f"Trying vLLM uncompiled, since compiled, {obstacle}")
        engine, obstacle = _try_vllm(model, tokenizer, config, replace(needs, compiles_on_cpu=False), offloads)
    if engine:
        why = "as asked" if config.engine == "vllm" else "since it is installed and can run the model"
        route = "as a runtime adapter" if engine.adapter_rank else "merged into the weights"
        say(f"Engine: vllm, {why}." + (f" LoRA reaches it {route}." if lora_layers(model) else ""))
        return engine
    if demand := _needs_vllm(config):
        raise UserError(f"{demand}, but {obstacle} (rollout.engine=hf runs any transformers model.)")
    say(f"Engine: hf, since {obstacle}")
    return HfEngine(model, tokenizer)


def _try_vllm(
    model: Any, tokenizer: Any, config: EngineConfig, needs: Needs, offloads: bool
) -> tuple[VllmEngine | None, str | None]:
    """An engine on every rank, or on every rank the reason that there is none. A failure leaves no memory held."""
    engine, has_failed = None, False
    try:
        obstacle = _vllm_obstacle(model)
        if obstacle is None:
            VllmEngine.make_room(config.tensor_parallel, has_experts(model))
            arguments = vllm_arguments(model, config, needs, offloads)
            engine = VllmEngine(model, tokenizer, arguments, needs.tempered_logprobs)
    except UserError:
        raise
    except Exception as error:  # a model or device that vLLM cannot run fails in many ways
        print(redacted(traceback.format_exc()), file=sys.stderr)
        obstacle, has_failed = f"vLLM did not start: {one_line(error)}", True
    with peers.waiting_with(obstacle, seconds=45):  # the others may be stuck in vLLM's own collectives
        obstacle = groups.first_of_any(obstacle)
    if obstacle is None:
        return engine, None
    if engine:
        engine.close()
    elif has_failed:
        with suppress(ImportError):  # then it never held anything
            VllmEngine.free_closed()
    return None, obstacle


def _needs_vllm(config: EngineConfig) -> str | None:
    if config.engine != "auto":
        return "rollout.engine is vllm" if config.engine == "vllm" else None
    if config.tensor_parallel > 1:
        return "rollout.tensor_parallel needs vLLM"
    return "rollout.vllm has options for vLLM" if config.vllm else None


def _vllm_obstacle(model: Any) -> str | None:
    if not find_spec("vllm"):
        return "vLLM is not installed."
    vllm = import_vllm()
    from vllm.platforms import current_platform

    if current_platform.device_type != groups.device().type:
        return f"the installed vLLM is not a build for this device ({groups.device().type})."
    if architecture(model) not in vllm.ModelRegistry.get_supported_archs():
        return f"vLLM does not implement {architecture(model)}."
    if not is_native(architecture(model)):
        return f"vLLM runs {architecture(model)} only by rewriting transformers' own class, which would break it here."
    return None
