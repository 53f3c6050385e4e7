"""The heads, which turn hidden states into log-probabilities and values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rlhf.learner.layers import compiled_function, recomputed
from rlhf.learner.packing import Penalty, sent_to
from rlhf.models.float32_head import float32_logits, float32_product
from rlhf.types import Architecture

CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 28}  # the logits that one product with the head makes
BLOCK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 25}  # the logits in one softmax; on CPU, as many as stay in the cache
_TERM_ELEMENTS = 1 << 25  # the elements of the head's gradient that are added to at a time
_LATEST_STATE_SCALE = 1 / 8  # beside the mean. It is far noisier, so under Adam it must learn more slowly.
_NEVER = -1e30  # a logit of probability 0. With minus infinity, the entropy would be NaN.


def chunk_logits(device_type: str, saves_memory: bool) -> int:
    return CHUNK_LOGITS[device_type] // (4 if saves_memory else 1)


def token_statistics(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probabilities and the entropy, both at `temperature`, and the log-probabilities at 1.

    `logits` is (tokens, vocabulary). Each result is (tokens,), in float32.
    """
    logits = logits.float()
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    p = logprobs.exp()
    # Neither form makes another tensor of the logits' size, and only the first can be differentiated.
    entropy = -(torch.einsum("tv,tv->t", p, logprobs) if logprobs.requires_grad else p.mul_(logprobs).sum(-1))
    with torch.no_grad():
        raw = chosen.clone() if temperature == 1 else logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
    return chosen, entropy, raw


def full_statistics(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    kept: Sequence[Tensor] | None,
    teacher_logits: Tensor | None,
    penalty: Penalty | None = None,
    top_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`token_statistics`, after any `penalty` and over any `kept` tokens, and then two more results.

    Those are the reverse KL to a teacher, and the log-probabilities of `top_ids`, which is (tokens, k).
    """
    chosen, entropy, raw = token_statistics(logits, targets, temperature)
    teacher_kl = torch.zeros_like(raw)
    if teacher_logits is not None:
        size = min(logits.shape[1], teacher_logits.shape[1])  # heads are padded beyond the tokenizer, each in its way
        own, teachers = (
            (tensor[:, :size].float() / temperature).log_softmax(-1) for tensor in (logits, teacher_logits)
        )
        teacher_kl = (own.exp() * (own - teachers)).sum(-1)
    if penalty:
        logits = logits.float()
        penalised = torch.where(logits > 0, logits / penalty.factor, logits * penalty.factor)
        logits = torch.where(_marked(logits, penalty.seen), penalised, logits)
    if kept is not None:
        logits = logits.float().masked_fill(~_marked(logits, kept), _NEVER)
    if penalty or kept is not None:
        chosen, entropy, _ = token_statistics(logits, targets, temperature)
    top = raw.new_empty(len(raw), 0)
    if top_ids is not None:
        top = (logits.float() / temperature).log_softmax(-1).gather(1, top_ids)
    return chosen, entropy, raw, teacher_kl, top


def _marked(logits: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """A mask of the logits' shape, which is true at each row's `tokens`."""
    rows = torch.arange(len(tokens)).repeat_interleave(torch.tensor([len(ids) for ids in tokens]))
    mask = torch.zeros_like(logits, dtype=torch.bool)
    mask[sent_to(logits.device, rows), sent_to(logits.device, torch.cat(list(tokens)))] = True
    return mask


class _Softmax(NamedTuple):
    """What is done to the logits before the softmax: they are scaled, soft-capped, and divided by the temperature."""

    temperature: float
    scale: float
    cap: float | None


class ChunkedHead(nn.Module):
    """`token_statistics` of the model's head, a chunk of the logits at a time.

    This is a separate module that shares the head's parameters, so that ZeRO-3 gathers them once for all chunks.
    """

    def __init__(self, head: nn.Linear, config: Architecture, in_float32: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self.scale = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self._product = float32_logits if in_float32 else linear
        self.saves_memory = False  # by smaller chunks

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        compiled: bool = False,
        kept: Sequence[Tensor] | None = None,
        teacher_logits: Callable[[slice], Tensor] | None = None,
        penalty: Penalty | None = None,
        top_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Gives the `full_statistics`. `teacher_logits` gives the teacher's for some of the rows."""
        softmax = _Softmax(temperature, self.scale, self.cap)
        size = chunk_logits(hidden.device.type, self.saves_memory) // len(self.weight)
        if kept is None and teacher_logits is None and penalty is None and top_ids is None:
            settings = _chunks_of(len(hidden), size), self._product, softmax, compiled
            statistics = _Chunked.apply(hidden, self.weight, self.bias, None, None, targets, *settings)
            zeros = torch.zeros_like(targets, dtype=torch.float32)
            return *statistics, zeros, zeros.new_empty(len(zeros), 0)

        def of_chunk(own: Tensor, rows: slice) -> tuple[Tensor, ...]:
            teachers = teacher_logits(rows) if teacher_logits else None
            own_penalty = penalty and Penalty(penalty.factor, penalty.seen[rows])
            top = None if top_ids is None else top_ids[rows]
            return full_statistics(
                self.logits(own), targets[rows], temperature, kept and kept[rows], teachers, own_penalty, top
            )

        # Autograd keeps several float32 copies of a chunk's logits, so these chunks are smaller.
        chunks = _chunks_of(len(hidden), size // 8)
        parts = [recomputed(of_chunk)(hidden[rows], rows) for rows in chunks]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def adapted_logprobs(self, hidden: Tensor, targets: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
        """The targets' log-probabilities at temperature 1, with any LoRA update `down @ up.T` added to the logits."""
        chunks = _chunks_of(len(hidden), chunk_logits(hidden.device.type, self.saves_memory) // len(self.weight))
        settings = chunks, self._product, _Softmax(1.0, self.scale, self.cap), False
        return _Chunked.apply(hidden, self.weight, self.bias, down, up, targets, *settings)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._product(hidden, self.weight, self.bias).float() * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


class _Chunked(torch.autograd.Function):
    """Keeps only the last chunk's logits for the backward pass, which computes the other chunks again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        targets: Tensor,
        chunks: list[slice],
        product: Callable[[Tensor, Tensor, Tensor | None], Tensor],
        softmax: _Softmax,
        compiled: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        parts = []
        for rows in chunks:
            logits = _with_update(product(hidden[rows], weight, bias), down, up, rows)
            if _runs_compiled(compiled, logits):
                parts.append(compiled_function(_statistics)(logits, softmax, *_copies([targets[rows]])))
            else:
                parts += [_statistics(logits[block], softmax, targets[rows][block]) for block in _blocks(logits)]
        logprobs, entropy, raw = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, down, up, targets, entropy, logits)
        ctx.settings = chunks, product, softmax, compiled
        ctx.mark_non_differentiable(raw)
        ctx.set_materialize_grads(False)
        return logprobs, entropy, raw

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, down, up, targets, entropy, last_logits = ctx.saved_tensors
        grad = torch.zeros_like(entropy) if grad is None else grad
        chunks, product, softmax, compiled = ctx.settings
        grad_hidden = torch.empty_like(hidden)
        grad_weight = grad_bias = grad_up = None
        grad_down = None if down is None else torch.empty_like(down)
        for rows in chunks:
            is_kept = rows == chunks[-1]
            logits = last_logits if is_kept else _with_update(product(hidden[rows], weight, bias), down, up, rows)
            per_row = [None if tensor is None else tensor[rows] for tensor in (targets, entropy, grad, grad_entropy)]
            if _runs_compiled(compiled, logits):
                logits = compiled_function(_gradient)(logits, softmax, *_copies(per_row))
            else:
                for block in _blocks(logits):  # each block of logits is overwritten by its gradient
                    in_block: list[Any] = [None if tensor is None else tensor[block] for tensor in per_row]
                    logits[block] = _gradient(logits[block], softmax, *in_block)
            grad_logits = logits.to(weight.dtype)
            grad_hidden[rows] = grad_logits @ weight
            # The chunks add up in float32: in bfloat16 each would be rounded to 8 bits of the sum so far.
            if ctx.needs_input_grad[1]:
                grad_weight = _add_product(grad_weight, grad_logits.T, hidden[rows])
            if ctx.needs_input_grad[2]:
                grad_bias = grad_logits.sum(0, dtype=torch.float32) + (0 if grad_bias is None else grad_bias)
            if grad_down is not None:
                grad_down[rows] = grad_logits @ up
                grad_up = _add_product(grad_up, grad_logits.T, down[rows])
        # Autograd rounds each once, to its dtype.
        return grad_hidden, grad_weight, grad_bias, grad_down, grad_up, None, None, None, None, None


def _with_update(logits: Tensor, down: Tensor | None, up: Tensor | None, rows: slice) -> Tensor:
    return logits if down is None or up is None else logits.addmm_(down[rows], up.T)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, added in float32."""
    product = torch.mm if left.is_cpu else float32_product  # a CPU is quick only in the inputs' dtype
    if total is None:
        return product(left, right)
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    total = total.float()
    for rows in _chunks_of(len(total), _TERM_ELEMENTS // total.shape[1]):  # a whole product would double the memory
        total[rows] += product(left[rows], right)
    return total


def _statistics(logits: Tensor, softmax: _Softmax, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return token_statistics(_scaled_and_capped(logits, softmax), targets, softmax.temperature)


def _gradient(
    logits: Tensor,
    softmax: _Softmax,
    targets: Tensor,
    entropy: Tensor,
    grad_logprob: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    """d log p(target) / d logits = one_hot(target) - p, and d entropy / d logits = -p (log p + entropy)."""
    capped = _scaled_and_capped(logits, softmax)
    factor = softmax.scale / softmax.temperature
    p = (capped if softmax.temperature == 1 else capped / softmax.temperature).softmax(-1)
    grad_logprob = factor * grad_logprob[:, None]
    entropy_term = None
    if grad_entropy is not None:
        entropy_term = torch.xlogy(p, p).addcmul_(p, entropy[:, None]).mul_(-factor * grad_entropy[:, None])
    if torch.compiler.is_compiling():  # a scatter would end the fused kernel
        is_target = torch.arange(p.shape[1], device=p.device) == targets[:, None]
        gradient = (is_target.float() - p) * grad_logprob
    else:
        gradient = p.mul_(-grad_logprob).scatter_add_(1, targets[:, None], grad_logprob)
    if entropy_term is not None:
        gradient += entropy_term
    if softmax.cap:
        gradient *= 1 - (capped / softmax.cap) ** 2
    return gradient.to(logits.dtype)


def _scaled_and_capped(logits: Tensor, softmax: _Softmax) -> Tensor:
    logits = logits.float() if softmax.scale == 1 else logits.float() * softmax.scale
    return (logits / softmax.cap).tanh_().mul_(softmax.cap) if softmax.cap else logits


def _chunks_of(rows: int, size: int) -> list[slice]:
    """The short chunk comes first, so that the last, whose logits the backward pass reuses, is a full one."""
    size = max(size, 1)
    return [slice(max(end - size, 0), end) for end in range(rows, 0, -size)][::-1]


def _blocks(logits: Tensor) -> list[slice]:
    """Blocks bound the size of the logits' float32 copies. A compiled function makes no copy, so it needs no blocks."""
    size = max(BLOCK_LOGITS[logits.device.type] // logits.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _runs_compiled(compiled: bool, logits: Tensor) -> bool:
    return compiled and len(logits) > 1  # a single row would be compiled anew


def _copies(tensors: list[Tensor | None]) -> list[Tensor | None]:
    """Copies tensors for a compiled function, which would be compiled again for each offset of a view."""
    return [None if tensor is None else tensor.clone() for tensor in tensors]


class ValueHead(nn.Module):
    """A linear value function. It starts at zero, and gives float32 whatever the trunk's precision.

    A hidden state is mostly about the next token, so on a trunk that the critic does not train, the mean of the
    response's states so far says much more of the reward. With `pools`, the head reads that mean too.
    """

    def __init__(self, width: int, pools: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))
        self.pooled_weight = nn.Parameter(torch.zeros(1, width)) if pools else None

    def forward(
        self, hidden: Tensor, lengths: list[int], to_owners: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`lengths` are the numbers of actions of the trajectories that lie end to end. `to_owners` is the pack's."""
        weights = [weight[0].float() for weight in (self.weight, self.pooled_weight) if weight is not None]
        hidden = hidden.float()
        projections = torch.stack([hidden @ weight for weight in weights], dim=1)
        values, *pooled = (to_owners(projections) if to_owners else projections).unbind(1)
        if pooled and lengths:
            means = [own.cumsum(0) / torch.ones_like(own).cumsum(0) for own in pooled[0].split(lengths)]
            values = torch.cat(means) + _LATEST_STATE_SCALE * values
        return values + self.bias.float()
