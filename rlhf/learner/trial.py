"""The trial at start-up, which keeps the packed pass and the chunked head only if they give what the model gives."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from rlhf.data.special_tokens import placeholder_ids
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import started_deepspeed
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, first_line
from rlhf.learner import attention
from rlhf.learner.layers import any_length_compiles_once
from rlhf.learner.packing import Pack, TrialSegments, shared_pack
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.sequence_parallel import own_part
from rlhf.models.layers import base_model, decoder_layers
from rlhf.models.vision import made_up_prompt, processor_of
from rlhf.types import Architecture, Model, Trajectory
from rlhf.utils.console import log
from rlhf.utils.transformers_compat import attention_implementation

_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)  # of a model that is run in a new way


@torch.no_grad()
@any_length_compiles_once()
def choose_pass_across_ranks(
    policy_model: PolicyModel, role: str, max_length: int, ranks: Ranks, engine: nn.Module | None = None
) -> None:
    """Turns on the fast paths that pass the trial. `engine` is the model's DeepSpeed engine, if it has one."""
    inner, run = base_model(policy_model.model), partial(compared_outputs, policy_model, engine or policy_model)
    texts = trial_trajectories(inner.config, max_length)
    trajectories = texts + _with_an_image(policy_model.model, texts[0].response_ids)

    def outputs() -> Tensor:
        return run(policy_model.pack(trajectories, groups.device()))

    def fault_on_any_rank(prepare: Callable[[], str | None]) -> str | None:
        try:
            fault, actual = prepare(), outputs()
            gap = (actual - expected).abs().mean()
            if not fault and not gap <= _max_gap(inner):  # NaN fails too
                fault = f"their outputs differ by {gap:.2g}"
        except _FAILURES as error:
            fault = first_line(error).removesuffix(".")
        return ranks.all_reduce_first(fault)

    def turn_on_packing() -> str | None:
        policy_model.use(packed=True)
        _set_attention(inner, attention.NAME)
        return _structural_fault(policy_model, texts, max_length, run)

    with _noting_two_way_attention(policy_model):
        expected = outputs()

    if policy_model.head is not None:
        policy_model.use(chunked_head=True)
        if fault := fault_on_any_rank(lambda: None):
            policy_model.use(chunked_head=False)
            log(f"The {role} makes all of a pass's logits at once, since its head cannot run in chunks: {fault}.")

    original_attention = attention_implementation(inner.config.get_text_config())
    if fault := fault_on_any_rank(turn_on_packing):
        policy_model.use(packed=False)
        _set_attention(inner, original_attention)
        log(
            f"The {role} takes the slower, padded pass, since the packed pass does not match the model's plain "
            f"forward pass: {fault}."
        )


@torch.no_grad()
@any_length_compiles_once()
def check_split_pass_across_ranks(
    policy_model: PolicyModel, role: str, max_length: int, mesh: Mesh, engine: nn.Module
) -> None:
    """Refuses sequence parallelism unless a pack that is split across the ranks gives what the whole pack gives."""
    inner, fault = base_model(policy_model.model), None
    if policy_model.fast_paths.packed:
        trajectories = trial_trajectories(inner.config, max_length)
        pack = policy_model.pack(trajectories, groups.device())
        with started_deepspeed():  # whose all-to-all a frozen model needs too
            part = own_part(pack, [0] * len(trajectories), mesh.sequence)
            expected, actual = (compared_outputs(policy_model, engine, own) for own in (pack, part))
        gap = (actual - expected).abs().mean() if mesh.sequence.rank == 0 else 0
        if not gap <= _max_gap(inner):
            fault = f"its outputs then change by {gap:.2g}, so something beside attention looks across tokens"
    else:
        fault = "it cannot take the packed pass"
    if fault := mesh.world.all_reduce_first(fault):
        raise UserError(f"The {role}'s sequences cannot be split, since {fault}. Set train.sequence_parallel=1.")


def _max_gap(model: Model) -> float:
    return 1e-4 if model.dtype == torch.float32 else 0.1


def compared_outputs(policy_model: PolicyModel, engine: nn.Module, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Returns a number for each action, by which two passes are compared: its log-probability, if the model has one.

    A critic gives a fixed projection of its hidden states, since a new value head is zero and would hide a difference.
    """
    if policy_model.has_logits:
        return engine(pack, temperature).logprobs
    hidden = engine(pack, temperature, without_head=True)
    direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return hidden.float() @ (direction / direction.norm()).to(hidden.device)


def _set_attention(model: Model, name: str) -> None:
    """A vision tower keeps its own."""
    is_plain = model.config.get_text_config() is model.config
    model.set_attn_implementation(name if is_plain else {"text_config": name})


def _with_an_image(model: Model, ids: list[int]) -> list[Trajectory]:
    processor = processor_of(model)
    if processor is None:
        return []
    prompt = made_up_prompt(processor)
    return [replace(prompt, response_ids=response, action_mask=[True] * len(response)) for response in (ids, ids[::-1])]


@contextmanager
def _noting_two_way_attention(policy_model: PolicyModel) -> Iterator[None]:
    """Notes the layers in which attention looks ahead.

    In some of Gemma's layers an image's tokens see its later tokens. Only the layer's mask says so.
    """
    found: set[object] = set()

    def note(layer: nn.Module, _args: object, options: dict[str, object]) -> None:
        mask = options.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4:
            is_visible = mask if mask.dtype == torch.bool else mask == 0
            if is_visible.triu(1).any():
                found.update(layer.modules())

    with ExitStack() as undo:
        for layer in decoder_layers(policy_model.model):
            undo.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield
    policy_model.use(two_way_modules=found)


def _structural_fault(
    policy_model: PolicyModel, trajectories: list[Trajectory], max_length: int, run: Callable[[Pack], Tensor]
) -> str | None:
    """Why the packed pass cannot be right for this model, if so. Unlike a comparison, this is exact in any dtype.

    The first prompt's embeddings are made NaN, and only what works by segment stops a NaN. If one comes out at any
    other token, something else carries information along the row, and so from one sample into its neighbour.
    """
    inner, pack = base_model(policy_model.model), shared_pack(trajectories, groups.device())
    assert pack.segments is not None
    segments, length = TrialSegments(*pack.segments), len(trajectories[0].prompt_ids)
    is_poisoned = (torch.arange(pack.input_ids.shape[1], device=groups.device()) < length)[:, None]

    def poison(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
        return embedded.masked_fill(is_poisoned, torch.nan)

    with inner.get_input_embeddings().register_forward_hook(poison):
        outputs = run(replace(pack, segments=segments))
    if not outputs[pack.sources >= length].isfinite().all():
        return "a sample reaches its neighbour through a layer that cannot be run by segment"
    if segments.unsupported:
        return f"packed attention does not support {', '.join(sorted(segments.unsupported))}"
    if limit := _limit_applied_by_mask(inner.config.get_text_config(), max_length, segments.has_window):
        return f"the model applies its {limit} only through the attention mask, which the packed pass leaves out"
    return None


def _limit_applied_by_mask(config: Architecture, max_length: int, attention_is_given_window: bool) -> str | None:
    """The name of a limit on attention that the run can reach, and that the attention function is never told of."""
    names = ["attention_chunk_size"]
    layer_types = getattr(config, "layer_types", None)
    may_slide = not layer_types or "sliding_attention" in layer_types
    if may_slide and not attention_is_given_window:
        names.append("sliding_window")
    for name in names:
        limit = getattr(config, name, None) or 0
        if 0 < limit < max_length:
            return name
    return None


def windows_of(config: Architecture) -> list[int]:
    """The model's limits on attention, in tokens. One that it lacks is 0."""
    return [getattr(config.get_text_config(), name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]


def trial_trajectories(config: Architecture, max_length: int) -> list[Trajectory]:
    """A group of two and a lone sample. The group goes past any attention window that the run can reach."""
    generator, text, placeholders = random.Random(0), config.get_text_config(), placeholder_ids(config)

    def tokens(count: int) -> list[int]:
        drawn = (generator.randrange(text.vocab_size) for _ in range(count))
        return [0 if token in placeholders else token for token in drawn]

    past_windows = [window + 16 for window in windows_of(config) if window < max_length]
    length = min(max([24, *past_windows]), max_length)
    response_length = min(8, length - 1)
    shared_prompt = tokens(length - response_length)
    pairs = [
        (shared_prompt, tokens(response_length)),
        (shared_prompt, tokens(response_length)),
        (tokens(1), tokens(response_length)),
    ]
    return [Trajectory(prompt, ids, [True] * len(ids), [], "length") for prompt, ids in pairs]
