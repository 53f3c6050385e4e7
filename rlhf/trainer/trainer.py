"""The training loop."""

import itertools
import math
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from rlhf.config.schema import Config, EngineConfig
from rlhf.config.secrets import remember_secrets
from rlhf.console import noise_to, say, warn
from rlhf.dist import groups
from rlhf.dist.driver import driver_fault
from rlhf.dist.rng import preserved_rng, rng_state, set_rng_state
from rlhf.dist.stop import TIME_LIMIT, Stop, Stopped, agreed
from rlhf.dist.threads import one_thread_on_gpu
from rlhf.errors import UserError
from rlhf.hybrid.guard import infer_guard
from rlhf.hybrid.predictor import Predictor
from rlhf.hybrid.state import Attachment, TrainingState
from rlhf.infer.engine import Needs, sampling_of
from rlhf.launcher import HeapTrimmer
from rlhf.models.export import model_writer, write_whole
from rlhf.models.load import resolve_dtype
from rlhf.plan.choose import Plan, advice, make_plan, settings, this_machine
from rlhf.plan.compiling import should_compile_cpu_engine, should_compile_pass
from rlhf.plan.shapes import Workload, workload_of
from rlhf.rollout.records import Record, gather_records, summarize_for_all_ranks
from rlhf.special_tokens import eos_ids
from rlhf.track.clock import Clock, peak_memory_gb
from rlhf.track.tracker import Tracker
from rlhf.train.learner import Setting
from rlhf.train.state import adopt_edits
from rlhf.train.zero import check_config
from rlhf.trainer import checkpoint, evaluation
from rlhf.trainer.algorithm import Algorithm
from rlhf.trainer.callbacks import Callbacks
from rlhf.trainer.experiment import Experiment
from rlhf.trainer.inputs import read_inputs
from rlhf.trainer.models import build_models, load_policy
from rlhf.trainer.resume import latest_step, take_folder
from rlhf.trainer.sampler import Sampler
from rlhf.types import Metrics

RewardFunction = Callable[..., Any]
_UNSCORED_STEPS, _UNSCORED_PROMPTS = 3, 8  # so many in a row, of both, end a run


class Trainer:
    """Trains as `config` says. `reward` is a function, or a list of them, to use in place of the config's.

    `environment` makes an `Environment` for each episode. A callback has `on_step(trainer, metrics)` or
    `on_evaluation(trainer, metrics)`, is called on every rank, and ends the run by returning True.
    If `output` holds this experiment, the trainer is built as it stood at the latest checkpoint.
    Public attributes: `config`, `model`, `tokenizer`, `output` (the run's folder) and `step` (the last one done).
    """

    def __init__(
        self,
        config: Config,
        reward: RewardFunction | Sequence[RewardFunction] | None = None,
        *,
        environment: Callable[[], Any] | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        if not isinstance(config, Config):
            raise UserError(f"Trainer takes what load_config returns, not a {type(config).__name__}.")
        if config.ray.workers and config.ray.workers != groups.world_size():
            raise UserError("ray.workers is for the commands. A Trainer runs in the processes that make it.")
        remember_secrets(config.model_dump(mode="json"), config._variables)
        self._stop, self._callbacks = Stop(config.train.max_minutes), Callbacks(callbacks)
        functions = [] if reward is None else reward if isinstance(reward, list | tuple) else [reward]
        groups.initialize(config.cluster)
        self._inputs = read_inputs(config, functions, environment)  # type: ignore[arg-type]
        written = config.model_copy(update={"reward": self._inputs.rewards.configs})
        self._folder, self._start = take_folder(written, Experiment(config, self._inputs))
        self.config = config.model_copy(update={"output": str(self._folder.path)})
        self.output, self.tokenizer, self.step = self._folder.path, self._inputs.tokenizer, 0
        # Set only while `fit` runs. At other times the user may change the weights, so every guard sends them.
        self._version: int | None = None
        self._versions = itertools.count()
        self._has_fitted, self._heap = False, HeapTrimmer()
        with noise_to(self._folder.log), preserved_rng():
            self._build()
            if self._start.checkpoint and self._start.progress:
                checkpoint.load_learners(self._start.checkpoint, self._start.progress, self._models)
                self._algorithm.load_state(self._start.progress.algorithm)
                self.step = self._start.progress.step
                say(f"Resuming from {self._start.checkpoint}")
        self._saved_step = self.step

    def _build(self) -> None:
        config, inputs = self.config, self._inputs
        dtype = resolve_dtype(config.model.dtype)
        if fault := driver_fault():
            warn(fault)
        work = workload_of(config, dtype, inputs.prompt_tokens)
        plan = self._plan(work)
        self._layout = layout = plan.layout
        compiles, temperature = should_compile_pass(work, plan.machine), config.rollout.temperature
        setting = Setting(config.train, layout, dtype, inputs.max_length, self._stop, compiles, temperature)
        if config.train.deepspeed:
            check_config(setting.deepspeed())
        say(f"Loading {config.model.path} in {str(dtype).removeprefix('torch.')}. Libraries log to {self._folder.log}")
        self.model = load_policy(config, setting)
        self._sampling = sampling_of(config.rollout, eos_ids(self.model, self.tokenizer))
        engine_options = config.rollout.model_dump(include=set(EngineConfig.model_fields))
        predictor = Predictor(self.model, self.tokenizer, **engine_options)
        Attachment.of(self.model).predictors[id(self.model)], self._switch = predictor, predictor._switch
        self._switch.needs = Needs(
            length=inputs.max_length,
            tempered_logprobs=self._sampling.is_plain_softmax,
            layout=layout,
            samples=work.groups_a_replica(groups.world_size()) * config.rollout.samples,
            may_stay_awake=plan.engine_stays_awake,
            compiles_on_cpu=should_compile_cpu_engine(work, plan.machine),
        )
        self._switch.between_tokens = self._stop.check
        self._switch.start()  # before DeepSpeed, while the device is still empty
        self._models = build_models(config, self.model, setting)
        for classifier in inputs.rewards.classifiers:
            classifier.load(dtype)
        self._algorithm = Algorithm(config, inputs, self._models, self._sampling, self._switch.gap_limit)
        self._sampler = Sampler(config, inputs, self._sampling, self._switch, partial(infer_guard, self), self._stop)

    def _plan(self, work: Workload) -> Plan:
        earlier = self._start.progress.layout_for(groups.world_size()) if self._start.progress else None
        plan = make_plan(work, this_machine(), earlier)
        say(f"Memory: about {plan.device_bytes / 1e9:.1f} GB a rank, with {' '.join(settings(plan.layout))}")
        if groups.rank() == 0:
            self._folder.note(memory={name: phase.device_gb for name, phase in plan.phases.items()})
        if not plan.fits:
            warn(f"this run is not expected to fit: {advice(work, plan)}")
        return plan

    def fit(self) -> Metrics:
        """Train up to step `train.steps` and write `final/`. Returns the last step's metrics.

        SIGTERM, Ctrl-C and `train.max_minutes` save the last whole step. The first two then raise as they usually do.
        """
        if Attachment.of(self.model).active:
            raise UserError("fit cannot run inside infer_guard.")
        if self._has_fitted:  # an interrupted step may have left half a gradient behind
            raise UserError("fit can be called once. A new Trainer with the same output goes on from the checkpoint.")
        self._has_fitted = True
        try:
            self._reclaim_folder()
            with noise_to(self._folder.log), self._stop.listening(), one_thread_on_gpu():
                with Tracker(self.config, self._folder, self._start.wandb_id) as tracker:
                    self._fit(tracker)
                return groups.of_first_rank(tracker.latest)
        finally:
            self._version = None
            self._folder.unlock()

    def _reclaim_folder(self) -> None:
        with agreed():
            if groups.rank() == 0:
                self._folder.lock()
                is_ours = self._folder.description()["experiment"] == self._start.description["experiment"]
                if not is_ours or latest_step(self._folder) not in (0, self.step):
                    raise UserError(f"output: another run has used '{self.output}' since this Trainer was made.")
                self._folder.rewind(self.step)

    def _fit(self, tracker: Tracker) -> None:
        if progress := self._start.progress:
            set_rng_state(progress.rng[groups.rank() % len(progress.rng)])
        self._rng = rng_state()  # as it was after the last whole step
        self._take_edited_weights()
        if self.step < self.config.train.steps:
            checkpoint.check_saving(self._folder, self._models, self.tokenizer)
        try:
            self._loop(tracker)
        except (Stopped, UserError) as error:
            if isinstance(error, UserError) and not error.is_agreed:
                raise  # the other ranks may be elsewhere
            if not self._stop.mid_update:
                self._save()
                tracker.show_stopped(self.step, by_mistake=isinstance(error, UserError))
            if isinstance(error, UserError):
                raise
            if error.reason != TIME_LIMIT:
                raise KeyboardInterrupt if error.reason == signal.SIGINT else SystemExit(128 + error.reason) from None

    def _take_edited_weights(self) -> None:
        """After the user's code has had them. The next sync is whole, and probed."""
        adopt_edits(self._models.policy)
        self._version, self._switch.version = next(self._versions), None

    def _loop(self, tracker: Tracker) -> None:
        steps, every, is_last = self.config.train.steps, self.config.checkpoint.every, False
        if self._evaluation_is_due() and not groups.of_first_rank(tracker.has_evaluated(self.step)):
            is_last = self._evaluate(tracker) and self.step > 0
        while self.step < steps and not is_last:
            metrics, records = self._train_step(self.step + 1)
            self.step, self._rng, self._stop.mid_update = self.step + 1, rng_state(), False
            tracker.log_step(self.step, metrics, records)
            if "reward/max" not in metrics:
                self._stop_if_nothing_is_scored(tracker, records)
            is_last = self._tell_callbacks("on_step", metrics) or self.step == steps
            if is_last or (every and self.step % every == 0):  # first, so that no evaluation can lose it
                self._save()
            if self._evaluation_is_due() or (is_last and self._inputs.eval):
                is_last |= self._evaluate(tracker)
        self._save()
        write_whole(self.output / "final", model_writer(self.model, self.tokenizer))
        tracker.finished = True

    def _train_step(self, step: int) -> tuple[Metrics, list[Record]]:
        clock = Clock()
        self._stop.check()
        batch, of_first_draw = self._sampler.for_step(step, self._version, clock)
        with clock.phase("train"):
            batch = self._algorithm.balanced(batch, step)
            metrics = self._algorithm.learn(batch, step)
            self._version = next(self._versions)
        records = gather_records(batch)
        metrics = summarize_for_all_ranks(records) | of_first_draw | metrics
        metrics["memory/peak_gb"] = groups.combine(peak_memory_gb(), max)
        self._algorithm.adapt_kl_coef(metrics.get("kl/ref", math.nan))
        self._heap.after_step()
        return metrics | clock.metrics("step"), records

    def _stop_if_nothing_is_scored(self, tracker: Tracker, records: list[Record]) -> None:
        with agreed():
            unscored, total = tracker.steps_without_reward()
            is_long = unscored >= _UNSCORED_STEPS and unscored * self.config.rollout.prompts >= _UNSCORED_PROMPTS
            if records and (is_long or (unscored == total and self.step == self.config.train.steps)):
                failed = sorted({name for record in records for name in record.get("failed", ())})
                cause = f"'{failed[0]}' keeps failing" if failed else "every reward was None or NaN"
                raise UserError(
                    f"No sample got a reward in {unscored} step{'s' * (unscored > 1)} in a row, so there is nothing to "
                    f"learn from: {cause}. See {self.output}/rollouts/step-{self.step}.jsonl"
                )

    def _tell_callbacks(self, event: str, metrics: Metrics) -> bool:
        version, self._version = self._version, None  # so that a guard in a callback sends what the weights are then
        outcome = self._callbacks.tell(event, self, metrics)
        self._version = version
        if outcome.edited_weights:
            self._take_edited_weights()
        return outcome.ends_run

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval.every
        is_at_an_end = self.step in (0, self.config.train.steps)
        return bool(self._inputs.eval and (is_at_an_end or (every and self.step % every == 0)))

    def _evaluate(self, tracker: Tracker) -> bool:
        """Returns whether a callback asks to end the run."""
        tracker.show_evaluating()
        clock, has_kl = Clock(), self.step > 0 or self.config.reference.path is not None
        batches = self._sampler.held_out(self.step)
        metrics, records = evaluation.measure(batches, self._models, self._sampler.eval_sampling, has_kl)
        if groups.of_first_rank(tracker.is_best(metrics["eval/reward"])):
            self._save(prune=False)  # before the figure is logged: a kill between the two repeats the evaluation
        tracker.log_evaluation(self.step, metrics | clock.metrics("eval"), records)
        self._prune()
        return self._tell_callbacks("on_evaluation", metrics)

    def _save(self, prune: bool = True) -> None:
        if self.step > self._saved_step:
            progress = {"step": self.step, "algorithm": self._algorithm.state(), "wandb_id": self._start.wandb_id}
            checkpoint.save_checkpoint(self._folder, self._models, self.tokenizer, self._layout, self._rng, **progress)
            self._saved_step = self.step
            if prune:
                self._prune()

    def _prune(self) -> None:
        if groups.rank() == 0:
            checkpoint.prune(self._folder, self.config.checkpoint)

    def _training_state(self) -> TrainingState:
        models = self._models
        optimizers = [learner.engine.optimizer for learner in models.learners.values()]
        others = [part.network for part in (models.critic, models.reference) if part and part is not models.policy]
        scores_inside_guard = self._version is not None and self.config.algo.refills
        if not scores_inside_guard:
            others += [classifier.model for classifier in self._inputs.rewards.classifiers]
        template_kwargs = self.config.data.chat_template_kwargs
        return TrainingState(self.model, self.tokenizer, optimizers, others, self._version, template_kwargs)

    def close(self) -> None:
        """Free the generation engines and the run's folder. The model and the process group stay."""
        for predictor in Attachment.of(self.model).predictors.values():
            predictor.close()
        self._inputs.rewards.close()
        self._folder.unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
