"""The channels between the training ranks and the generating ranks."""

import itertools
import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as td
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.roles import Roles
from rlhf.errors import LostRank
from rlhf.utils.torch_compat import standalone_group

_FOR_EVER = timedelta(days=365)  # a listener may hear nothing for a whole run
_GOODBYE_SECONDS = 5
_channel_numbers = itertools.count()


class Channel:
    """Objects go between each training rank and the first rank of each replica, in the order in which they are sent.

    Tensors are broadcast from rank 0 to every generating rank. All ranks of the job make their channels together.
    """

    def __init__(self, roles: Roles, replica_size: int, timeout_seconds: float) -> None:
        self.roles = roles
        self.leaders = roles.generating[::replica_size]  # the first rank of each replica
        self.timeout_seconds = timeout_seconds
        store, timeout = (
            td.PrefixStore(f"link-{next(_channel_numbers)}", roles.store),
            timedelta(seconds=timeout_seconds),
        )
        self._objects = standalone_group(td.PrefixStore("objects", store), roles.rank, roles.generating.stop, timeout)

        members = [0, *roles.generating]
        if roles.rank in members:
            own_store, own_rank = td.PrefixStore("tensors", store), members.index(roles.rank)
            self._tensors = standalone_group(own_store, own_rank, len(members), timeout, groups.device().type)

        self._peers: Sequence[int] = self.leaders
        if roles.is_generating:
            self._peers = roles.training if roles.rank in self.leaders else ()
        self.on_arrival: Callable[[object], None] = lambda message: None  # sees each message before `receive` does
        # A send lasts until it is received, so a thread always listens to each peer.
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._listeners = [threading.Thread(target=self._listen, args=[peer], daemon=True) for peer in self._peers]
        for listener in self._listeners:
            listener.start()

    def send(self, peer: int, message: object) -> None:
        payload = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with _reaching(f"rank {peer}"):
            self._objects.send([torch.tensor([len(payload)], device="cpu")], peer, 0).wait()
            self._objects.send([payload], peer, 0).wait()

    def receive(self, seconds: float) -> list[object]:
        """Returns all that has arrived. If nothing has, this waits up to `seconds` for the next message."""
        messages = []
        with suppress(queue.Empty):
            messages.append(self._inbox.get(timeout=seconds))
            while True:
                messages.append(self._inbox.get_nowait())
        for message in messages:
            if isinstance(message, Exception):
                raise message
        return messages

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0 sends `tensor`, and each generating rank receives into its own."""
        with _reaching("a rank in the broadcast of the weights"):
            self._tensors.broadcast([tensor]).wait()
        return tensor

    def close(self) -> None:
        """Says goodbye to each peer, and waits a moment for theirs. The link then sends nothing more."""
        peers, self._peers = self._peers, ()
        for peer in peers:
            with suppress(RuntimeError):  # that rank is gone already
                self._objects.send([torch.tensor([0], device="cpu")], peer, 0).wait()
        for listener in self._listeners:
            listener.join(_GOODBYE_SECONDS)

    def _listen(self, peer: int) -> None:
        try:
            while size := int(self._received(torch.tensor([0], device="cpu"), peer)):
                payload = self._received(torch.empty(size, dtype=torch.uint8, device="cpu"), peer)
                message = pickle.loads(payload.numpy().tobytes())
                self.on_arrival(message)
                self._inbox.put(message)
        except Exception as error:  # it would otherwise end this thread alone, and leave the rank waiting
            self._inbox.put(error)

    def _received(self, tensor: Tensor, peer: int) -> Tensor:
        with _reaching(f"rank {peer}"):
            self._objects.recv([tensor], peer, 0).wait(_FOR_EVER)
        return tensor


@contextmanager
def _reaching(which: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "Connection" in str(error):  # gloo's words: it was closed, or reset, by the peer
            raise LostRank(which) from error
        raise
