"""Splitting a job into ranks that only train and ranks that only generate.

DeepSpeed and vLLM both take torch's default process group for their world. So each role gets a default group of its
own, and the two talk through a `Channel`, whose groups torch does not know of.
"""

from dataclasses import dataclass

import torch.distributed as td

from rlhf.config.schema import ClusterConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError
from rlhf.utils.console import counted
from rlhf.utils.torch_compat import default_store


@dataclass(frozen=True)
class Roles:
    """Ranks are counted over the whole job here. The training ranks come first."""

    rank: int
    training: range
    generating: range
    store: td.Store  # the whole job's

    @property
    def is_generating(self) -> bool:
        return self.rank in self.generating


_split: list[Roles] = []  # empty until this process's job has been split


def check_split(ranks: int, dedicated_ranks: int) -> None:
    if dedicated_ranks >= ranks:
        raise UserError(
            f"rollout.dedicated_ranks={dedicated_ranks} leaves no rank to train, since the job has "
            f"{counted(ranks, 'rank')}. Start at least {dedicated_ranks + 1}, as with torchrun --nproc-per-node "
            f"{dedicated_ranks + 1}, or lower rollout.dedicated_ranks."
        )


def assign_roles_on_all_ranks(dedicated_ranks: int, cluster: ClusterConfig) -> tuple[Ranks, Roles | None]:
    """Returns the ranks that have this rank's role. With no dedicated ranks, those are the whole job, with no roles."""
    if _split:
        if dedicated_ranks != len(_split[0].generating):
            raise _cannot_split_again(dedicated_ranks)
        return groups.initialize(cluster), _split[0]
    check_split(groups.world_size(), dedicated_ranks)
    world = groups.initialize(cluster)
    if not dedicated_ranks:
        return world, None
    if groups.libraries_have_joined():
        raise _cannot_split_again(dedicated_ranks)

    first_generating = world.size - dedicated_ranks
    roles = Roles(world.rank, range(first_generating), range(first_generating, world.size), default_store())
    own = roles.generating if roles.is_generating else roles.training
    world.barrier()
    groups.replace_world(td.PrefixStore(f"side-{own.start}", roles.store), own.index(roles.rank), len(own))
    _split.append(roles)
    return groups.initialize(cluster), roles


def _cannot_split_again(dedicated_ranks: int) -> UserError:
    return UserError(
        f"rollout.dedicated_ranks={dedicated_ranks} needs other process groups than those that DeepSpeed or vLLM "
        "already use in this process. Run this config in new processes."
    )
