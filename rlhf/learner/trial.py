"""The trial at start-up, which keeps the packed pass and the chunked head only if they give what the model gives."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from rlhf.console import say
from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.errors import first_line
from rlhf.learner import attention
from rlhf.learner.interface import Outputs
from rlhf.learner.layers import any_length_compiles_once
from rlhf.learner.network import Network
from rlhf.learner.packing import Pack, TrialSegments, shared_pack
from rlhf.models.layers import base_model, decoder_layers
from rlhf.models.vision import made_up_prompt, processor_of
from rlhf.special_tokens import placeholder_ids
from rlhf.transformers_compat import attention_implementation
from rlhf.types import Architecture, Model, Trajectory

Run = Callable[[Pack, float], Outputs]
_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)  # of a model that is run in a new way


@torch.no_grad()
@any_length_compiles_once()
def choose_pass_across_ranks(
    network: Network, role: str, max_length: int, ranks: Ranks, run: Run | None = None
) -> None:
    """`run` is the network's DeepSpeed engine, if it has one."""
    inner, run = base_model(network.model), run or network
    texts = trial_trajectories(inner.config, max_length)
    trajectories = texts + _with_an_image(network.model, texts[0].response_ids)
    max_gap = 1e-4 if inner.dtype == torch.float32 else 0.1

    def outputs() -> Outputs:
        return run(network.pack(trajectories, groups.device()), 1.0)

    def fault_on_any_rank(prepare: Callable[[], str | None]) -> str | None:
        try:
            fault, actual = prepare(), outputs()
            gap = ((actual.logprobs - expected.logprobs).abs() + (actual.values - expected.values).abs()).mean()
            if not fault and not gap <= max_gap:  # NaN fails too
                fault = f"their outputs differ by {gap:.2g}"
        except _FAILURES as error:
            fault = first_line(error).removesuffix(".")
        return ranks.all_reduce_first(fault)

    def turn_on_packing() -> str | None:
        network.shares_prompts = True
        _set_attention(inner, attention.NAME)
        return _structural_fault(network, texts, max_length, run)

    with network.values_showing_hidden_states():
        with _noting_two_way_attention(network):
            expected = outputs()

        network.chunks_logits = network.head is not None
        if network.chunks_logits and (fault := fault_on_any_rank(lambda: None)):
            network.chunks_logits = False
            say(f"The {role} makes all of a pass's logits at once, since its head cannot run in chunks: {fault}.")

        original_attention = attention_implementation(inner.config.get_text_config())
        if fault := fault_on_any_rank(turn_on_packing):
            network.shares_prompts = False
            _set_attention(inner, original_attention)
            say(
                f"The {role} takes the slower, padded pass, since the packed pass does not match the model's plain "
                f"forward pass: {fault}."
            )


def _set_attention(model: Model, name: str) -> None:
    """A vision tower keeps its own."""
    is_plain = model.config.get_text_config() is model.config
    model.set_attn_implementation(name if is_plain else {"text_config": name})


def _with_an_image(model: Model, ids: list[int]) -> list[Trajectory]:
    processor = processor_of(model)
    if processor is None:
        return []
    prompt = made_up_prompt(processor)
    return [replace(prompt, response_ids=each, action_mask=[True] * len(each)) for each in (ids, ids[::-1])]


@contextmanager
def _noting_two_way_attention(network: Network) -> Iterator[None]:
    """In some of Gemma's layers an image's tokens see its later tokens. Only the layer's mask says so."""
    found: set[object] = set()

    def note(layer: nn.Module, _args: object, options: dict[str, object]) -> None:
        mask = options.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4:
            is_visible = mask if mask.dtype == torch.bool else mask == 0
            if is_visible.triu(1).any():
                found.update(layer.modules())

    with ExitStack() as undo:
        for layer in decoder_layers(network.model):
            undo.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield
    network.two_way_modules = found


def _structural_fault(network: Network, trajectories: list[Trajectory], max_length: int, run: Run) -> str | None:
    """Why the packed pass cannot be right for this model, if so. Unlike a comparison, this is exact in any dtype.

    The first prompt's embeddings are made NaN, and only what works by segment stops a NaN. If one comes out at any
    other token, something else carries information along the row, and so from one sample into its neighbour.
    """
    inner, pack = base_model(network.model), shared_pack(trajectories, groups.device())
    assert pack.segments is not None
    segments, length = TrialSegments(*pack.segments), len(trajectories[0].prompt_ids)
    is_poisoned = (torch.arange(pack.input_ids.shape[1], device=groups.device()) < length)[:, None]

    def poison(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
        return embedded.masked_fill(is_poisoned, torch.nan)

    with inner.get_input_embeddings().register_forward_hook(poison):
        outputs = run(replace(pack, segments=segments), 1.0)
    if not (outputs.logprobs + outputs.values)[pack.sources >= length].isfinite().all():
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


def trial_trajectories(config: Architecture, max_length: int) -> list[Trajectory]:
    """A group of two and a lone sample. The group goes past any attention window that the run can reach."""
    generator, text, placeholders = random.Random(0), config.get_text_config(), placeholder_ids(config)

    def tokens(count: int) -> list[int]:
        drawn = (generator.randrange(text.vocab_size) for _ in range(count))
        return [0 if token in placeholders else token for token in drawn]

    windows = [getattr(text, name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]
    past_windows = [window + 16 for window in windows if window < max_length]
    length = min(max([24, *past_windows]), max_length)
    response_length = min(8, length - 1)
    shared_prompt = tokens(length - response_length)
    pairs = [
        (shared_prompt, tokens(response_length)),
        (shared_prompt, tokens(response_length)),
        (tokens(1), tokens(response_length)),
    ]
    return [Trajectory(prompt, ids, [True] * len(ids), [], "length") for prompt, ids in pairs]
