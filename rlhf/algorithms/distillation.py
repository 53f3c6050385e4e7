"""On-policy distillation (Agarwal et al. 2023): the reverse KL to a teacher, at each token of the student's samples.

The KL is over the whole vocabulary. The teacher's logits would be too large to keep, so a sample carries the teacher's
hidden states, and the student's pass applies both heads a chunk at a time. `ppo_loss.py` adds the term to the loss,
which is how it combines with any reward. Alone, it is the same step with no advantages.

In self-distillation (Shenfeld et al. 2026) the teacher is the policy itself, whose prompt has a hint from the row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rlhf.data.hints import Hints
from rlhf.learner.outputs import Outputs
from rlhf.learner.runner import ModelRunner
from rlhf.types import Group, Sample, Trajectory, samples_of, trajectories_of


@dataclass(frozen=True)
class Teacher:
    """A model that reads the student's samples. All training ranks call each method together."""

    model: ModelRunner
    hints: Hints | None = None

    def with_states_across_ranks(self, groups: Sequence[Group]) -> list[Sample]:
        """Returns the groups' samples with the teacher's hidden states on each trajectory."""
        states = iter(self.model.hidden_states(self._as_it_reads(groups)))
        taught = []
        for sample in samples_of(groups):
            own = [replace(trajectory, teacher_states=next(states)) for trajectory in sample.trajectories]
            taught.append(replace(sample, forks=tuple(own[:-1]), trajectory=own[-1]) if own else sample)
        return taught

    def logprobs_across_ranks(self, groups: Sequence[Group], temperature: float) -> list[Tensor]:
        outputs = Outputs.joined(self.model.forward(self._as_it_reads(groups), temperature))
        return [of_sample.logprobs for of_sample in outputs.split(samples_of(groups))]

    def _as_it_reads(self, groups: Sequence[Group]) -> list[Trajectory]:
        """A teacher chooses its own experts."""
        trajectories = []
        for group in groups:
            hinted = self.hints.prompt_ids(group.prompt) if self.hints else None
            for trajectory in trajectories_of(group.samples):
                trajectories.append(replace(trajectory, prompt_ids=hinted or trajectory.prompt_ids, experts=None))
        return trajectories
