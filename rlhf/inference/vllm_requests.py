"""Translating requests into vLLM's sampling parameters, and vLLM's outputs into trajectories."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy

from rlhf.inference.vllm_compat import Sampled, import_vllm
from rlhf.types import Finish, Request, Trajectory

if TYPE_CHECKING:
    from vllm import CompletionOutput, SamplingParams
    from vllm.config import ModelConfig


def sampling_parameters(request: Request, model_config: "ModelConfig") -> "SamplingParams":
    vllm, sampling = import_vllm(), request.sampling
    return vllm.SamplingParams(
        **_temperature_and_top_k(sampling.temperature, sampling.top_k, model_config),
        max_tokens=sampling.max_tokens,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
        seed=request.seed,
        stop=list(sampling.stop),
        ignore_eos=True,  # only the request's eos_ids end a response, and not the tokenizer's
        stop_token_ids=list(sampling.eos_ids),
        detokenize=bool(sampling.stop),
        skip_special_tokens=False,
        logprobs=sampling.records_top if request.logprobs else None,
        flat_logprobs=True,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
    )


def scoring_parameters(model_config: "ModelConfig") -> "SamplingParams":
    """Parameters that ask for the log-probability of each token of the prompt."""
    greedy = _temperature_and_top_k(0.0, 0, model_config)
    return import_vllm().SamplingParams(**greedy, max_tokens=1, prompt_logprobs=0, detokenize=False)


def _temperature_and_top_k(temperature: float, top_k: int, model_config: "ModelConfig") -> dict[str, Any]:
    """The same sampling, in terms that the engine accepts. One that returns sampling masks refuses a 0 for either."""
    if not model_config.return_sampling_mask:
        return {"temperature": temperature, "top_k": top_k}
    if temperature == 0:
        return {"temperature": 1.0, "top_k": 1}
    return {"temperature": temperature, "top_k": top_k or model_config.get_vocab_size()}


def finished_trajectory(request: Request, completion: "CompletionOutput", version: int | None) -> Trajectory:
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request early, with the finish reason '{completion.finish_reason}'.")
    ids = list(completion.token_ids)
    finish: Finish = "eos" if ids[-1] in request.sampling.eos_ids else completion.finish_reason
    masks: Sequence[Sequence[int]] = completion.sampling_mask.token_ids if completion.sampling_mask else ()
    return trajectory_of(request, Sampled(ids, completion.logprobs, completion.routed_experts, masks), finish, version)


def trajectory_of(request: Request, sampled: Sampled, finish: Finish, version: int | None) -> Trajectory:
    count, flat, width = len(sampled.ids), sampled.logprobs, 1 + request.sampling.records_top
    trajectory = Trajectory(
        request.prompt_ids,
        sampled.ids,
        [True] * count,
        flat.logprobs[::width] if flat else [],
        finish,
        [version] * count,
        images=request.images,
    )
    assert sampled.experts is not None or request.sampling.records_experts is not True
    if request.sampling.records_experts and sampled.experts is not None:
        trajectory = replace(trajectory, experts=sampled.experts.astype(numpy.int16))
    if flat and request.sampling.records_top:
        top = numpy.array([flat.token_ids, flat.logprobs], numpy.float32).reshape(2, count, width)[:, :, 1:]
        trajectory = replace(trajectory, top_tokens=list(top.swapaxes(0, 1)))
    if request.sampling.records_mask:
        assert len(sampled.masks) == count
        trajectory = replace(trajectory, sampling_masks=[numpy.array(mask, numpy.int32) for mask in sampled.masks])
    return trajectory
