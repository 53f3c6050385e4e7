"""The reference model of a LoRA run, which is the policy under another adapter, so that no second model is held."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf.distributed.deepspeed_compat import gathered
from rlhf.learner.learner import Learner
from rlhf.learner.outputs import Outputs
from rlhf.types import Trajectory


@dataclass(frozen=True)
class AdapterOff:
    """The policy with its adapter switched off."""

    policy: Learner

    def forward(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        with self.policy.model.disable_adapter():
            return self.policy.forward(_as_a_reference_reads(trajectories), temperature)


class AdapterAsLoaded:
    """The policy with the adapter that the run started from, of which only the first values are held."""

    def __init__(self, policy: Learner) -> None:
        self._policy, self._parameters = policy, [parameter for _, parameter in policy.trained_parameters()]
        with gathered(self._parameters):
            self._other_values = [parameter.detach().clone() for parameter in self._parameters]

    def forward(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        self._swap()
        try:
            return self._policy.forward(_as_a_reference_reads(trajectories), temperature)
        finally:
            self._swap()

    def _swap(self) -> None:
        with gathered(self._parameters, write=True):
            for number, parameter in enumerate(self._parameters):
                current = parameter.detach().clone()
                parameter.data.copy_(self._other_values[number])
                self._other_values[number] = current


def _as_a_reference_reads(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Drops the sampler's routing, since a reference chooses its own experts, and its likeliest tokens."""
    return [replace(trajectory, experts=None, top_tokens=[]) for trajectory in trajectories]
