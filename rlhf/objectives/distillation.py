"""On-policy distillation (Agarwal et al. 2023): the reverse KL to a teacher, at each token of the student's samples.

The KL is over the whole vocabulary. The teacher's logits would be too large to keep, so a sample carries the teacher's
hidden states, and the student's pass applies both heads a chunk at a time. `ppo_loss.py` adds the term to the loss,
which is how it combines with any reward. Alone, it is the same step with no advantages.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlhf.learner.interface import Scorer
from rlhf.types import Sample, trajectories_of


def with_teacher_across_ranks(samples: Sequence[Sample], teacher: Scorer) -> list[Sample]:
    """`teacher` gives its hidden states as its values."""
    outputs = iter(teacher.score(trajectories_of(samples), 1.0))
    taught = []
    for sample in samples:
        own = [replace(each, teacher_states=next(outputs).values) for each in sample.trajectories]
        taught.append(replace(sample, forks=tuple(own[:-1]), trajectory=own[-1]) if own else sample)
    return taught
