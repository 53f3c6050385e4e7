"""Tinker's messages: checking those of a request, and making those of a result."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy
import torch
from tinker import types
from tinker.proto import tinker_public_pb2 as proto
from torch import Tensor

from rlhf.errors import UserError, first_few
from rlhf.inference.vllm_options import LORA_RANKS
from rlhf.learner.optimizers import OptimizerSettings
from rlhf.models.multi_lora import LoraSettings
from rlhf.serve import jobs
from rlhf.serve.losses import LOSSES, loss_named
from rlhf.types import Request, Sampling, Trajectory
from rlhf.utils.seeds import derive_seed

MAX_RANK = max(LORA_RANKS)
MAX_DATA = 65_536  # in one request
MAX_SAMPLES = 1024
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
_LEAST_TEMPERATURE = 0.01  # vLLM would raise a lower one to this
_DTYPES = {proto.DTYPE_FLOAT32: numpy.float32, proto.DTYPE_INT64: numpy.int64, proto.DTYPE_INT32: numpy.int32}
_UNSERVED_OPTIONS = ("topk_prompt_logprobs", "topk_sample_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k")


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context: int
    eos_ids: tuple[int, ...]

    def checked(self, tokens: Sequence[int], what: str) -> list[int]:
        if not 0 < len(tokens) <= self.context:
            raise UserError(f"{what} has {len(tokens)} tokens, and must have from 1 to {self.context} (serve.context).")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary:
            raise UserError(f"{what} has a token outside the model's vocabulary of {self.vocabulary}.")
        return list(tokens)


def lora_settings(config: types.LoraConfig | None) -> LoraSettings:
    if config is None:
        raise UserError("This server trains only LoRA adapters. Use create_lora_training_client.")
    if not 1 <= config.rank <= MAX_RANK:
        raise UserError(f"The rank must be from 1 to {MAX_RANK}.")
    return LoraSettings(config.rank, config.train_attn, config.train_mlp, config.train_unembed)


def optimizer_settings(params: object) -> OptimizerSettings:
    if not isinstance(params, types.AdamParams):
        raise UserError("This server's only optimizer is AdamW. Pass AdamParams.")
    for name, value in params.model_dump().items():
        limit = 1 if name.startswith("beta") else math.inf
        if not 0 <= value < limit or (name == "eps" and value == 0):
            raise UserError(f"AdamParams cannot have {name}={value}.")
    betas = params.beta1, params.beta2
    return OptimizerSettings(params.learning_rate, betas, params.eps, params.weight_decay, params.grad_clip_norm)


def training_pass(request: proto.ForwardBackwardRequest, limits: ModelLimits) -> jobs.Pass:
    if request.head_losses:
        raise UserError("This server has no output heads but the language model's, so it takes no head_losses.")
    if not 0 < len(request.data) <= MAX_DATA:
        raise UserError(f"A request must have from 1 to {MAX_DATA} data, and this one has {len(request.data)}.")
    config: dict[str, float | str] = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        config[name] = value.text if value.HasField("text") else value.number
    loss = loss_named(request.loss_fn, config)
    data = [_datum(datum, f"data[{index}]", loss.name, limits) for index, datum in enumerate(request.data)]
    return jobs.Pass(request.model_id, data, loss, backward=not request.forward_only)


def _datum(datum: proto.Datum, place: str, loss: str, limits: ModelLimits) -> jobs.Datum:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise UserError(f"{place} has an image or a sound, and this server reads only text.")
    text = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    tokens = limits.checked(_array(text, numpy.int32, place).tolist(), f"{place}.model_input")
    needed = ("target_tokens", *LOSSES[loss].inputs)
    if set(datum.loss_fn_inputs) != set(needed):
        given = first_few(sorted(datum.loss_fn_inputs), 6) or "nothing"
        raise UserError(f"{place}.loss_fn_inputs has {given:.200}, but {loss} takes {', '.join(needed)}.")
    inputs = {name: _vector(datum.loss_fn_inputs[name], len(tokens), f"{place}'s {name}") for name in needed}
    targets = inputs.pop("target_tokens")
    if targets.dtype.kind != "i":
        raise UserError(f"{place}'s target_tokens must be integers.")
    if "sequence_ratio_mask" in inputs and not inputs["sequence_ratio_mask"].any():
        raise UserError(f"{place}'s sequence_ratio_mask marks no token.")
    tensors = {name: torch.from_numpy(values.astype(numpy.float32)) for name, values in inputs.items()}
    return jobs.Datum(tokens, limits.checked(targets.tolist(), f"{place}'s target_tokens"), tensors)


def _vector(tensor: proto.Tensor, length: int, what: str) -> numpy.ndarray:
    if len(tensor.shape) > 1 or tensor.HasField("sparse_csr") or tensor.dtype not in _DTYPES:
        raise UserError(f"{what} must have one dimension, and be float32 or int64. Top-k targets are not served.")
    values = _array(tensor.dense, _DTYPES[tensor.dtype], what)
    if len(values) != length:
        raise UserError(f"{what} has {len(values)} values, but model_input has {length} tokens.")
    if not numpy.isfinite(values).all():
        raise UserError(f"{what} has a value that is not finite.")
    return values


def _array(data: bytes, dtype: type, what: str) -> numpy.ndarray:
    if len(data) % numpy.dtype(dtype).itemsize:
        raise UserError(f"{what} has a number that is cut short.")
    return numpy.frombuffer(data, dtype)


def sample_requests(request: types.SampleRequest, limits: ModelLimits) -> list[Request]:
    if unserved := [name for name in _UNSERVED_OPTIONS if getattr(request, name)]:
        raise UserError(f"This server does not compute {unserved[0]}.")
    if not all(isinstance(chunk, types.EncodedTextChunk) for chunk in request.prompt.chunks):
        raise UserError("The prompt has an image or a sound, and this server reads only text.")
    prompt = limits.checked(request.prompt.to_ints(), "The prompt")
    sampling, seed = _sampling(request.sampling_params, len(prompt), limits), request.sampling_params.seed
    if seed is None:
        seed = secrets.randbits(63)
    return [Request(prompt, sampling, derive_seed(seed, index), logprobs=True) for index in range(request.num_samples)]


def _sampling(params: types.SamplingParams, prompt_length: int, limits: ModelLimits) -> Sampling:
    room = limits.context - prompt_length
    max_tokens = room if params.max_tokens is None else params.max_tokens
    if not 1 <= max_tokens <= room:
        raise UserError(
            f"max_tokens must be at least 1, and fit with the prompt's {prompt_length} tokens in the context of "
            f"{limits.context} (serve.context). It is {params.max_tokens}."
        )
    if params.temperature != 0 and not _LEAST_TEMPERATURE <= params.temperature <= 100:
        raise UserError(f"temperature must be from {_LEAST_TEMPERATURE} to 100, or 0 for greedy decoding.")
    if not 0 < params.top_p <= 1 or params.top_k < -1:
        raise UserError("top_p must be above 0 and at most 1, and top_k must be positive, or -1 for no limit.")
    stops = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
    strings = tuple(stop for stop in stops if isinstance(stop, str))
    if len(stops) > MAX_STOPS or not all(0 < len(string) <= MAX_STOP_LENGTH for string in strings):
        raise UserError(
            f"stop takes up to {MAX_STOPS} tokens, or as many strings of 1 to {MAX_STOP_LENGTH} characters."
        )
    ends = {stop for stop in stops if isinstance(stop, int)}
    if not all(0 <= token < limits.vocabulary for token in ends):
        raise UserError(f"stop has a token outside the model's vocabulary of {limits.vocabulary}.")
    if stops or params.stop is None:  # an empty list turns the model's own end tokens off too
        ends |= set(limits.eos_ids)
    top_k = params.top_k if 0 < params.top_k < limits.vocabulary else 0
    return Sampling(
        max_tokens,
        params.temperature,
        params.top_p,
        top_k,
        stop=strings,
        eos_ids=tuple(sorted(ends)),
        renormalizes=True,
    )


def pass_output(logprobs: Sequence[Tensor], loss: float) -> proto.ForwardBackwardOutput:
    offsets = numpy.array([0, *accumulate(own.nbytes for own in logprobs)], numpy.int64)
    data = torch.cat(list(logprobs)).numpy().tobytes()
    field = proto.BatchedTensor(data=data, offsets=offsets.tobytes(), dtype=proto.DTYPE_FLOAT32)
    record = proto.ArrayRecord(num_datums=len(logprobs), fields={"logprobs": field})
    return proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics={"loss:sum": loss}
    )


def sample_response(trajectories: Sequence[Trajectory], prompt_logprobs: Sequence[float]) -> proto.SampleResponse:
    sequences = [
        proto.SampledSequence(
            stop_reason=proto.STOP_REASON_LENGTH if trajectory.finish == "length" else proto.STOP_REASON_STOP,
            tokens=numpy.array(trajectory.response_ids, numpy.int32).tobytes(),
            logprobs=numpy.array(trajectory.logprobs, numpy.float32).tobytes(),
        )
        for trajectory in trajectories
    ]
    return proto.SampleResponse(
        sequences=sequences, prompt_logprobs=numpy.array(prompt_logprobs, numpy.float32).tobytes()
    )
