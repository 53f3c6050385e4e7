"""The training loop."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from transformers import TrainerState

from rlhf.config.schema import Config, EngineConfig
from rlhf.console import noise_to, say
from rlhf.data.prompts import prompts_for_step
from rlhf.dist import groups
from rlhf.dist.rng import preserved_rng
from rlhf.errors import SyncError, UserError
from rlhf.hybrid.guard import infer_guard
from rlhf.hybrid.predictor import Predictor
from rlhf.hybrid.state import Attachment, TrainingState
from rlhf.hybrid.switch import Switch
from rlhf.infer.engine import sampling_of
from rlhf.models.export import export
from rlhf.models.load import eos_ids, resolve_dtype
from rlhf.rollout.collect import collect
from rlhf.rollout.records import Record, gather_records, summarize
from rlhf.seeds import derive_seed
from rlhf.track.clock import Clock, peak_memory_gb
from rlhf.track.folder import RunFolder
from rlhf.track.tracker import Tracker
from rlhf.trainer import evaluation
from rlhf.trainer.algorithm import Algorithm
from rlhf.trainer.inputs import read_inputs
from rlhf.trainer.models import build_models, load_policy
from rlhf.types import Metrics

RewardFunction = Callable[..., Any]


class Trainer:
    """PPO or GRPO, as `config` says. `reward` is a function, or a list of them, to use in place of the config's.

    Public attributes: `config`, `model`, `tokenizer`, `output` (the run's folder) and `step` (the last one done).
    """

    def __init__(self, config: Config, reward: RewardFunction | Sequence[RewardFunction] | None = None) -> None:
        if not isinstance(config, Config):
            raise UserError(f"Trainer takes what load_config returns, not a {type(config).__name__}.")
        sources = config.reward if reward is None else reward if isinstance(reward, list | tuple) else [reward]
        self._inputs = read_inputs(config, sources)  # type: ignore[arg-type]
        groups.initialize()
        self._folder = RunFolder(config if reward is None else config.model_copy(update={"reward": ()}))
        self.config = config.model_copy(update={"output": str(self._folder.path)})
        self.output, self.tokenizer, self.step = self._folder.path, self._inputs.tokenizer, 0
        # Set only while `fit` runs. At other times the user may change the weights, so every guard sends them.
        self._version: int | None = None
        self._has_fitted = False
        self._versions = itertools.count()
        with noise_to(self._folder.log), preserved_rng():
            torch.manual_seed(config.seed)
            self._build()

    def _build(self) -> None:
        config, inputs = self.config, self._inputs
        dtype = resolve_dtype(config.model.dtype)
        say(f"Loading {config.model.path} in {str(dtype).removeprefix('torch.')}. Libraries log to {self._folder.log}")
        self.model = load_policy(config, dtype)
        self._sampling = sampling_of(config.rollout, eos_ids(self.model, self.tokenizer))
        engine = EngineConfig(**config.rollout.model_dump(include=set(EngineConfig.model_fields)))
        self._switch = Switch(self.model, self.tokenizer, engine, inputs.max_length, self._sampling.is_plain_softmax)
        self._switch.start(self._switch.offloads())  # before DeepSpeed, while the device is still empty
        predictor = Attachment.of(self.model).predictors[id(self.model)] = Predictor(self.model, self.tokenizer)
        predictor._switch = self._switch
        self._models = build_models(config, self.model, dtype, inputs.max_length)
        for classifier in inputs.rewards.classifiers:
            classifier.load(dtype)
        self._algorithm = Algorithm(config, self._models, self._sampling, self._switch.gap_limit)

    def fit(self) -> Metrics:
        """Train for `train.steps` steps and write `final/`. Returns the last step's metrics."""
        config = self.config
        if Attachment.of(self.model).active:
            raise UserError("fit cannot run inside infer_guard.")
        if self._has_fitted:  # an interrupted step may have left half a gradient behind
            raise UserError("fit can be called once. Make a new Trainer, with model.path set to a saved model.")
        self._folder.check_unused()
        self._has_fitted = True
        with noise_to(self._folder.log), Tracker(config, self._folder) as tracker:
            try:
                self._version = next(self._versions)
                self._switch.version = None  # so the first sync is whole, and probed
                metrics = self._loop(tracker)
            finally:
                self._version = None
        return {"step": self.step, **metrics}

    def _loop(self, tracker: Tracker) -> Metrics:
        steps, every = self.config.train.steps, self.config.eval.every
        if self._inputs.eval:
            self._evaluate(tracker)
        for step in range(1, steps + 1):
            metrics, records = self._train_step(step)
            self.step = step
            try:
                if step == steps:  # first, so that a failing evaluation cannot lose it
                    export(self.model, self.tokenizer, self.output / "final")
                if self._inputs.eval and (step == steps or (every and step % every == 0)):
                    metrics |= self._evaluate(tracker)
            finally:
                tracker.log_step(step, metrics, records)
        return metrics

    def _train_step(self, step: int) -> tuple[Metrics, list[Record]]:
        config, clock = self.config, Clock()
        order_seed = config.seed if config.data.shuffle else None
        prompts = prompts_for_step(self._inputs.train, step, config.rollout.prompts, order_seed)
        with clock.phase("switch"), infer_guard(self), clock.phase("generate"):
            seed = derive_seed(config.seed, step)
            batch = collect(self._switch, prompts, config.rollout.samples, self._sampling, seed, logprobs=True)
        if any(sample.trajectory.version != self._version for group in batch for sample in group.samples):
            raise SyncError(f"The samples of step {step} came from stale weights: the predictor was left enabled.")
        with clock.phase("reward"):
            self._inputs.rewards.score(batch, self._reward_state())
        with clock.phase("train"):
            metrics = self._algorithm.learn(batch, step)
            self._version = next(self._versions)
        records = gather_records(batch)
        metrics = summarize(records) | metrics | {"memory/peak_gb": max(groups.all_gather(peak_memory_gb()))}
        self._algorithm.adapt_kl_coef(metrics.get("kl/ref", math.nan))
        return metrics | clock.metrics("step"), records

    def _evaluate(self, tracker: Tracker) -> Metrics:
        tracker.show_evaluating()
        clock, sampling = Clock(), evaluation.eval_sampling(self._sampling, self.config)
        with infer_guard(self):
            batches = evaluation.generate(self._switch, self._inputs.eval, sampling, self.config)
        for batch in batches.values():
            self._inputs.rewards.score(batch, self._reward_state())
        differs_from_reference = self.step > 0 or self.config.reference.path is not None
        metrics, records = evaluation.measure(batches, self._models, sampling, with_kl=differs_from_reference)
        metrics |= clock.metrics("eval")
        tracker.log_evaluation(self.step, metrics, records)
        return metrics

    def _reward_state(self) -> TrainerState:
        seen = self.step * self.config.rollout.prompts
        return TrainerState(
            global_step=self.step, max_steps=self.config.train.steps, epoch=seen / len(self._inputs.train)
        )

    def _training_state(self) -> TrainingState:
        models = self._models
        optimizers = [learner.engine.optimizer for learner in (models.policy, models.critic) if learner]
        others = [part.network for part in (models.critic, models.reference) if part and part is not models.policy]
        others += [classifier.model for classifier in self._inputs.rewards.classifiers]
        template_kwargs = self.config.data.chat_template_kwargs
        return TrainingState(self.model, self.tokenizer, optimizers, others, self._version, template_kwargs)

    def close(self) -> None:
        """Free the generation engines. The model and the process group stay."""
        for predictor in Attachment.of(self.model).predictors.values():
            predictor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
