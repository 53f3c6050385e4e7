"""Convolutions and recurrences by segment: a tree's root starts from nothing, and any other from its prefix's end.

transformers' hybrids do all their mixing along the row in a few functions, which have the same names in every family.
While a layer runs on a packed row, those are wrapped. They are still what computes, with whichever kernel is installed.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from rlhf.learner.packing import Segments, TrialSegments, path_to, sent_to, spans_of
from rlhf.models.layers import decoder_layers, each_within
from rlhf.types import Model

_CONVOLUTION = "causal_conv1d_fn"
_MAX_PADDING_SHARE = 0.25  # of a segment that is batched with a longer one


class _Scan(NamedTuple):
    """How a recurrence is called. When asked to, it returns its last state beside its outputs."""

    per_token: tuple[int | str, ...]  # the arguments of the shape (rows, tokens, ...), by position or by name
    takes_state: str
    returns_state: str
    always_returns_pair: bool


_SCANS = {
    "torch_chunk_gated_delta_rule": _Scan((0, 1, 2, "g", "beta"), "initial_state", "output_final_state", True),
    "mamba2_chunk_scan": _Scan((0, 1, 3, 4), "initial_states", "return_final_states", False),
}


def is_recurrent(model: Model) -> bool:
    return any(_functions_of(layer) for layer in decoder_layers(model))


def by_segment(model: Model, segments: Segments) -> AbstractContextManager[None]:
    return each_within({layer: partial(_wrapped, layer, segments) for layer in decoder_layers(model)})


def _functions_of(layer: nn.Module) -> list[tuple[ModuleType, str]]:
    source = sys.modules[type(layer).__module__]
    return [(source, name) for name in (_CONVOLUTION, *_SCANS) if hasattr(source, name)]


@contextmanager
def _wrapped(layer: nn.Module, segments: Segments) -> Iterator[None]:
    with ExitStack() as undo:
        for source, name in _functions_of(layer):
            wrapper = _convolve if name == _CONVOLUTION else partial(_scan, _SCANS[name])
            undo.enter_context(patch.object(source, name, partial(wrapper, getattr(source, name), segments)))
        yield


@torch.compiler.disable  # what it does follows the segments, which differ in every pass
def _convolve(
    convolve: Callable[..., Tensor], row_segments: Segments, inputs: Tensor, weight: Tensor, *args: Any, **options: Any
) -> Tensor:
    """`inputs` is (1, channels, tokens). One call serves all segments, each with the tokens before it put in front."""
    options.pop("segments", None)
    with_history, own = _history_order(row_segments, weight.shape[-1] - 1, inputs.device)
    by_token = nn.functional.pad(_past_trial(inputs, row_segments)[0].T, (0, 0, 0, 1))  # the last is a token of zeros
    outputs = convolve(by_token.index_select(0, with_history).T[None], weight, *args, **options)
    outputs = outputs[0].T.index_select(0, own).T[None]
    if isinstance(
        row_segments, TrialSegments
    ):  # the NaN stays in its segment, to show a recurrence that we do not know
        return outputs.masked_fill(inputs.isnan(), torch.nan)
    return outputs


@lru_cache(maxsize=2)  # every layer of a pass asks for the same
def _history_order(segments: Segments, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row's places, with the `reach` that come before each segment in its tree; and where the row is in that."""
    spans = [range(span.start, span.stop) for span in spans_of(segments)]
    order: list[int] = []
    own: list[int] = []
    for index, span in enumerate(spans):
        history = [spans[-1].stop] * reach
        for ancestor in path_to(segments, index)[:-1]:
            history += spans[ancestor][-reach:]
        order += history[len(history) - reach :]
        own += range(len(order), len(order) + len(span))
        order += span
    return sent_to(device, torch.tensor(order)), sent_to(device, torch.tensor(own))


@torch.compiler.disable
def _scan(
    signature: _Scan, scan: Callable[..., tuple[Tensor, Tensor]], row_segments: Segments, *args: Any, **options: Any
) -> object:
    options.pop("segments", None)
    arguments: dict[int | str, Any] = dict([*enumerate(args), *options.items()])
    lengths = [segment.length for segment in row_segments]
    pieces = {key: _past_trial(arguments[key], row_segments)[0].split(lengths) for key in signature.per_token}
    outputs: dict[int, Tensor] = {}
    last_states: dict[int, Tensor] = {}
    for batch in _batches(row_segments):
        given = arguments | {signature.returns_state: True}
        for key, of_segments in pieces.items():  # padding follows the real tokens, so it cannot reach them
            given[key] = nn.utils.rnn.pad_sequence([of_segments[index] for index in batch], batch_first=True)
        prefixes = [prefix for index in batch if (prefix := row_segments[index].prefix) is not None]
        given[signature.takes_state] = torch.stack([last_states[prefix] for prefix in prefixes]) if prefixes else None
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        output, state = scan(*(given[position] for position in range(len(args))), **named)
        for index, own_output, own_state in zip(batch, output, state, strict=True):
            outputs[index], last_states[index] = own_output[: lengths[index]], own_state
    joined = torch.cat([outputs[index] for index in range(len(lengths))])[None]
    return (joined, None) if signature.always_returns_pair else joined


@lru_cache(maxsize=2)
def _batches(segments: Segments) -> list[list[int]]:
    """The segments that run together, parents first. Padding would spoil a last state, so a parent gets none."""
    parents = {segment.prefix for segment in segments}
    by_depth: dict[tuple[int, bool], list[int]] = {}
    for index, _ in enumerate(segments):
        by_depth.setdefault((len(path_to(segments, index)), index in parents), []).append(index)
    batches: list[list[int]] = []
    for (_, are_parents), members in sorted(by_depth.items()):
        batches += _of_like_length(segments, members, 0 if are_parents else _MAX_PADDING_SHARE)
    return batches


def _of_like_length(segments: Segments, members: Sequence[int], padding_share: float) -> list[list[int]]:
    batches: list[list[int]] = []
    for index in sorted(members, key=lambda index: -segments[index].length):
        if batches and segments[index].length >= (1 - padding_share) * segments[batches[-1][0]].length:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _past_trial(tensor: Tensor, segments: Segments) -> Tensor:
    """The trial's NaN must not pass from a prompt to its responses."""
    return tensor.nan_to_num() if isinstance(segments, TrialSegments) else tensor
