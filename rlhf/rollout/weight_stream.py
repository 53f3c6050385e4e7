"""The policy's tensors on their way from the training ranks to the generating ranks, each with a checksum."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.channel import Channel
from rlhf.distributed.deepspeed_compat import full_shape
from rlhf.errors import UserError, first_few
from rlhf.models.checksum import checksum
from rlhf.models.weights import BUCKET_ELEMENTS, Weight, gather_weights, model_weights
from rlhf.types import Model


def tensors_as_held(model: Model, frozen_too: bool) -> list[Weight]:
    """Lists the tensors for ranks that keep a model like the trainer's.

    Tied tensors go once, under their first name.
    """
    first: dict[int, Weight] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if frozen_too or tensor.requires_grad:
            first.setdefault(id(tensor), Weight(name, [tensor]))
    return list(first.values())


def merged_tensors(model: Model) -> list[Weight]:
    """Lists the tensors for ranks that keep no weights, and so cannot merge an adapter themselves."""
    return [weight for weight in model_weights(model, merge=True) if not weight.tied]


def shapes_of(tensors: Sequence[Weight]) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tuple(full_shape(tensor.parts[0])) for tensor in tensors}


def check_shapes(tensors: Sequence[Weight], expected: Mapping[str, tuple[int, ...]]) -> None:
    """A broadcast that its receivers do not expect would hang."""
    if differing := sorted({name for name, _ in shapes_of(tensors).items() ^ expected.items()}):
        raise UserError(
            f"The policy differs from model.path, for which vLLM was started, in the shape or the tying of "
            f"{first_few(differing)}. Set rollout.engine=hf."
        )


def send_weights_across_ranks(tensors: Sequence[Weight], channel: Channel) -> None:
    """Gathers the tensors on all training ranks, a bucket at a time, and broadcasts them from the first."""
    checksums = []
    for _, whole in gather_weights(tensors):
        if channel.roles.rank == 0:
            channel.broadcast(whole.to(groups.device()).contiguous())
            checksums.append(checksum(whole))
    if checksums:
        channel.broadcast(torch.tensor(checksums, device=groups.device()))


class IncomingWeights(Mapping[int, Tensor]):
    """Stand-ins for a model's tensors, by their ids. They are received as they are asked for, a bucket ahead.

    With `in_place`, they are written into the model. Otherwise the model gives only their shapes.
    """

    def __init__(self, model: Model, dtypes: Mapping[str, torch.dtype], channel: Channel, in_place: bool) -> None:
        """`dtypes` are the sender's. DeepSpeed casts the tensors that transformers keeps in float32."""
        self._dtypes, self._channel, self._in_place = dtypes, channel, in_place
        named = model.state_dict(keep_vars=True)
        self._own = {id(tensor): tensor for tensor in named.values()}
        self._tied = {key for key, count in Counter(map(id, named.values())).items() if count > 1}
        self._to_come = {id(named[name]): name for name in dtypes}  # in the order of the broadcast
        self._arrived: dict[int, Tensor] = {}
        self._arrived_elements = 0
        self._checksums: dict[str, int] = {}
        self._damaged: list[str] = []

    def __getitem__(self, key: int) -> Tensor:
        # Running ahead frees the sender while the engine is still loading.
        while key in self._to_come or (self._to_come and self._arrived_elements < BUCKET_ELEMENTS):
            self._receive_next()
        if self._in_place:
            return self._own[key]
        if key in self._tied:  # it is asked for again, under its other name
            return self._arrived[key]
        self._arrived_elements -= self._arrived[key].numel()
        return self._arrived.pop(key)

    def __iter__(self) -> Iterator[int]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def receive_the_rest(self) -> list[str]:
        """Returns the names of any tensors whose checksums changed on the way.

        It must be called after a failure too, since the sender waits for every tensor to be taken.
        """
        while self._to_come:
            self._receive_next()
            self._arrived.clear()
        return self._damaged

    def _receive_next(self) -> None:
        key = next(iter(self._to_come))
        name, own, device = self._to_come.pop(key), self._own[key], groups.device()
        tensor = self._channel.broadcast(torch.empty(own.shape, dtype=self._dtypes[name], device=device))
        if self._in_place:
            # An unchanged frozen tensor stays mapped from its file, whose pages the ranks of a machine share.
            if own.requires_grad or not torch.equal(own, tensor.to(own)):
                own.data.copy_(tensor)
            tensor = own.to(tensor.dtype)
        else:
            self._arrived[key] = tensor
            self._arrived_elements += 0 if key in self._tied else tensor.numel()
        self._checksums[name] = checksum(tensor)
        if not self._to_come:
            sent = self._channel.broadcast(torch.zeros(len(self._checksums), dtype=torch.int64, device=device)).tolist()
            pairs = zip(self._checksums.items(), sent, strict=True)
            self._damaged = [name for (name, received), expected in pairs if received != expected]
