"""The `trainer_state` that TRL gives a reward function."""

from types import SimpleNamespace

from transformers import TrainerState

from rlhf.config.schema import Config


def trainer_state(config: Config, steps_done: int, prompt_count: int) -> SimpleNamespace:
    """A `TrainerState`'s fields in a namespace, so that a worker need not import transformers to read them."""
    epoch = steps_done * config.rollout.prompts / prompt_count
    return SimpleNamespace(**vars(TrainerState(global_step=steps_done, max_steps=config.train.steps, epoch=epoch)))
