"""On-policy distillation (Agarwal et al. 2023): the reverse KL to a teacher, at each token of the student's samples.

The KL is over the whole vocabulary. The teacher's logits would be too large to keep, so a sample carries the teacher's
hidden states, and the student's pass applies both heads a chunk at a time. `ppo_loss.py` adds the term to the loss,
which is how it combines with any reward. Alone, it is the same step with no advantages.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlhf.learner.runner import ModelRunner
from rlhf.types import Sample, trajectories_of


def with_teacher_across_ranks(samples: Sequence[Sample], teacher: ModelRunner) -> list[Sample]:
    """Returns the samples with the teacher's hidden states on each trajectory."""
    states = iter(teacher.hidden_states(trajectories_of(samples)))
    taught = []
    for sample in samples:
        own = [replace(trajectory, teacher_states=next(states)) for trajectory in sample.trajectories]
        taught.append(replace(sample, forks=tuple(own[:-1]), trajectory=own[-1]) if own else sample)
    return taught
