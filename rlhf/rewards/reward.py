"""Reward: the base class of everything that scores samples."""

from collections.abc import Callable, Sequence
from typing import Literal

from rlhf.data.columns import Row
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.environments import Wanted
from rlhf.rewards.scores import Score, refuse_misspelt_parts

PendingScores = Callable[[], list[Score]]  # waits for the scores of a batch, and returns one for each sample


class Reward:
    """One term of the reward: a function, a built-in grader, a model, a judge or a server.

    A subclass implements `start`, and `combined.py` chooses it from the config.
    """

    name: str
    identity: str  # what a resumed run must find unchanged
    uses = ""  # the identity of what the reward depends on, such as local modules or a tokenizer
    needs_answers = False  # whether each row must have a gold answer
    needs_tokens = False  # whether each sample must have its token ids, and not only its text
    wants_environments: Wanted = "no"
    reads_any_column = False  # whether it is handed a row's other columns, as the user's own code is
    own_columns: tuple[str, ...] = ()  # or else those that it reads, beside the prompt and the answer
    checks_every_row = False  # whether `check` must see each row, and not only one of each shape
    is_sharded = False  # whether all ranks must score together, through `scores_across_ranks`
    # In a rollout, `start` is called as soon as groups of this many samples have ended. With None, it gets a step's.
    samples_per_start: int | None = None
    # Whether a call is expected to wait, as for a server. It is never timed, since no result may depend on the clock.
    is_slow: Literal["yes", "perhaps", "no"] = "no"

    def start(self, batch: RewardBatch) -> PendingScores:
        """Begins to score a batch in the background. Work for the trainer's own thread is left to the result."""
        raise NotImplementedError

    def scores_across_ranks(self, batch: RewardBatch) -> list[Score]:
        """Scores a batch with a model whose passes must start on all ranks or on none."""
        raise NotImplementedError

    def check(self, rows: Sequence[Row]) -> None:
        """Looks at rows before they are scored, and raises `UserError` for any that cannot be."""

    def try_on(self, batch: RewardBatch) -> list[Score]:
        """Raises, on a made-up batch, the errors that scoring would raise later. Returns any scores that it made."""
        scores = self.start(batch)()
        refuse_misspelt_parts(self.name, scores)
        return scores

    def close(self) -> None:
        """Cancels any work in progress, and ends any processes. The reward can still be used afterwards."""
