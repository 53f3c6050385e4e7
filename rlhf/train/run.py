"""TrainingRun: all that a run holds on a training rank, as it stands between two steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlhf.algorithms.interface import Algorithm
from rlhf.checkpoint.resume import ResumePoint
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import StopRequest
from rlhf.inference.predictor import Predictor
from rlhf.learner.state import adopt_edits
from rlhf.rollout.chooser import Chooser
from rlhf.rollout.interface import BatchLoader
from rlhf.rollout.records import Record
from rlhf.tracking.folder import RunFolder
from rlhf.train.models import Models
from rlhf.train.rl_task import RLTask
from rlhf.train.supervised_task import SupervisedTask
from rlhf.train.updater import Updater
from rlhf.types import Metrics, Model, Tokenizer


@dataclass
class TrainingRun:
    """A run's task, models, rollout worker and algorithm. `build.py` makes it, and `loop.py` drives it."""

    config: Config
    task: RLTask | SupervisedTask
    folder: RunFolder
    start: ResumePoint
    ranks: Ranks  # those that train
    stop: StopRequest
    models: Models
    updater: Updater
    predictor: Predictor  # the one that `infer_guard` gives for the policy
    rollout: BatchLoader
    algorithm: Algorithm
    # From held-out sets by name, such as the task's, and the steps done: the metrics, and a record of each sample.
    evaluate: Callable[[Mapping[str, Any], int], tuple[Metrics, list[Record]]]
    step: int = 0  # the last one done

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer

    @property
    def chooser(self) -> Chooser | None:
        return self.task.chooser if isinstance(self.task, RLTask) else None

    @property
    def reward_models(self) -> list[Model]:
        return self.task.reward_models if isinstance(self.task, RLTask) else []

    def publish_edited_weights(self) -> None:
        """Takes over the user's changes to the weights. The next sync then sends every weight, and is probed."""
        adopt_edits(self.models.policy)
        self.rollout.publish(self.models.policy.weights(version=self.step))

    def release(self) -> None:
        """Ends the processes that run the user's code, and unlocks the run's folder."""
        self.rollout.close()
        if isinstance(self.task, RLTask):
            self.task.episodes.close()
        self.folder.unlock()
