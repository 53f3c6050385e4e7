"""Trainer: the life of a run around its steps, which is resuming, evaluating, saving and stopping."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self, cast

from rlhf.config.schema import Config
from rlhf.config.secrets import remember_secrets
from rlhf.console import noise_to, say, warn
from rlhf.dist import groups
from rlhf.dist.link import Link
from rlhf.dist.peers import ScriptRing
from rlhf.dist.rng import preserved_rng, rng_state, set_rng_state
from rlhf.dist.sides import join_side_on_all_ranks
from rlhf.dist.stop import TIME_LIMIT, Stopped, StopRequest, raise_on_all_ranks
from rlhf.dist.threads import one_thread_on_gpu
from rlhf.episodes.runner import NEARLY_ALL, closed_on_error
from rlhf.episodes.user_code import UserCode
from rlhf.errors import SyncError, UserError
from rlhf.hybrid.guard_state import GuardState
from rlhf.hybrid.state import HasTrainingState, TrainingState
from rlhf.launcher import HeapTrimmer
from rlhf.learner.state import adopt_edits
from rlhf.models.export import export_across_ranks, name_after_export, write_on_all_ranks
from rlhf.rollout import messages
from rlhf.rollout.dataset import steps_of
from rlhf.rollout.records import Record
from rlhf.rollout.replicas import Replicas
from rlhf.run import checkpoint
from rlhf.run.callbacks import Callbacks
from rlhf.run.example_inputs import ExampleInputs, read_examples_across_ranks
from rlhf.run.experiment import Experiment
from rlhf.run.generating import GeneratingSide
from rlhf.run.inputs import Inputs, read_inputs_across_ranks
from rlhf.run.objects import Objects, with_objects
from rlhf.run.parts import build_example_parts_on_all_ranks, build_parts_on_all_ranks
from rlhf.run.resume import latest_step, take_folder_across_ranks
from rlhf.run.saved_rollouts import sampled_under
from rlhf.run.step import train_step
from rlhf.track.clock import Clock, peak_memory_gb
from rlhf.track.tracker import Tracker
from rlhf.track.warnings import NO_CALLS, has_no_calls, why_nothing_was_learned
from rlhf.types import Metrics, Model, Tokenizer

RewardFunction = Callable[..., object]
# A run ends once it has gone without any reward for both this many steps and this many prompts.
_UNSCORED_STEPS, _UNSCORED_PROMPTS = 3, 8


class Trainer(HasTrainingState):
    """Trains as `config` says. Every other argument is optional, and takes the place of its keys.

    `reward` is a function, or a list of them. `model` is a path, a transformers model or a PEFT model; an object is
    trained in place. `tokenizer` may be a processor, and `peft_config` is peft's `LoraConfig`. `train_data` and
    `eval_data` are each a `datasets.Dataset` or a list of rows. `chooser` chooses prompts from past rewards.
    `environment` is an `Environment`, its class, or what TRL's `environment_factory` takes. `agent` is a function
    that calls the policy through an OpenAI-compatible endpoint. A callback has `on_step(trainer, metrics)` or
    `on_evaluation(trainer, metrics)`, is called on every training rank, and ends the run by returning True.
    If `output` holds this experiment, the trainer is built as it stood at the latest checkpoint.
    Public attributes: `config`, `model`, `tokenizer`, `output` (the run's folder), `step` (the last one done) and
    `trains`.
    Its methods are `fit`, also named `train`, and `close`, which all ranks call together; and `log`, for callbacks.
    Its other members may change between releases.
    """

    @ScriptRing.watching()
    def __init__(
        self,
        config: Config,
        reward: RewardFunction | Sequence[RewardFunction] | None = None,
        *,
        model: Model | str | None = None,
        tokenizer: Tokenizer | str | None = None,
        peft_config: object = None,
        train_data: object = None,
        eval_data: object = None,
        chooser: object = None,
        environment: object = None,
        agent: Callable[..., object] | None = None,
        callbacks: Sequence[object] = (),
    ) -> None:
        if not isinstance(config, Config):
            raise UserError(f"Trainer takes what load_config returns, not a {type(config).__name__}.")
        if config.ray.workers and config.ray.workers != groups.world_size():
            raise UserError("ray.workers is for the commands. A Trainer runs in the processes that make it.")
        config, objects = with_objects(config, model, tokenizer, peft_config, train_data, eval_data)
        for_sampling = {"reward": reward, "environment": environment, "agent": agent, "chooser": chooser}
        for name, given in for_sampling.items():
            if config.trains_on_examples and given is not None:
                raise UserError(f"{config.algo.name} samples nothing, and so takes no {name}.")
        remember_secrets(config.model_dump(mode="json"), config.variables)
        self.stop, self._callbacks = StopRequest(config.train.max_minutes), Callbacks(callbacks)
        # True only while `fit` runs our own code. At other times the user may change the weights unseen.
        self._sees_every_change = False
        self._has_fitted = False
        self._generating: GeneratingSide | None = None
        self._replicas: Replicas | None = None
        self._chooser_state: dict[str, object] = {}
        self.step = 0
        code = UserCode.of(config.env, environment, agent)

        ScriptRing.start_on_all_ranks(config.cluster)
        self._ranks, sides = join_side_on_all_ranks(config.rollout.dedicated_ranks, config.cluster)
        link = Link(sides, config.rollout.tensor_parallel, config.cluster.timeout) if sides else None
        if link and link.sides.is_generating:
            self._generating = side = GeneratingSide(config, objects, code, self.stop, self._ranks, link)
            self.config = config.model_copy(update={"output": str(side.output)})
            self.output, self.tokenizer, self.step = side.output, side.tokenizer, side.step
            self.model: Model = None
            return
        if link:
            self._replicas = Replicas(link, self._ranks, self.stop)
        with self._ending_the_generating_ranks_too():
            if config.trains_on_examples:
                self._build(config, objects, read_examples_across_ranks(config, objects, self._ranks))
                return
            inputs = read_inputs_across_ranks(config, _listed(reward), code, chooser, objects, self._ranks)
            with closed_on_error(inputs.episodes):
                self._build(config, objects, inputs)

    @property
    def trains(self) -> bool:
        """False on a rank that only generates, under rollout.dedicated_ranks. There, `model` is None."""
        return self._generating is None

    @ScriptRing.watching()
    def fit(self) -> Metrics:
        """Train up to step `train.steps` and write `final/`. Returns the last step's metrics.

        SIGTERM, Ctrl-C and `train.max_minutes` save the last whole step. The first two then raise as they usually do.
        """
        if self.trains and GuardState.of(self.model).enabled_predictor:
            raise UserError("fit cannot run inside infer_guard.")
        if self._has_fitted:  # an interrupted step may have left half a gradient behind
            raise UserError("fit can be called once. A new Trainer with the same output goes on from the checkpoint.")
        self._has_fitted = True
        if self._generating:
            try:
                return self._generating.serve()
            finally:
                self.step = self._generating.step
        with self._ending_the_generating_ranks_too():
            metrics = self._train()
        if self._replicas:
            self._replicas.end(messages.End(self.step, metrics))
        return metrics

    def train(self) -> Metrics:
        """`fit`, under the name that transformers and TRL have for it."""
        return self.fit()

    def log(self, metrics: Mapping[str, float]) -> None:
        """From a callback: adds these numbers to the step's metrics, in the run's folder and in wandb."""
        self._callbacks.log(metrics)

    def close(self) -> None:
        """Free the generation engines and the run's folder. The model and the process group stay."""
        if self._generating:
            self._generating.close()
            return
        if self._replicas:
            self._replicas.end(messages.End(self.step))
        for predictor in GuardState.of(self.model).predictors.values():
            predictor.close()
        if self.parts.task:
            self.parts.task.rewards.close()
        self._close_episodes()
        self._folder.unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def training_state(self) -> TrainingState:
        """What `infer_guard` is to send to the engine, and what it may offload."""
        if not self.trains:
            raise UserError(
                "This rank only generates for the run (rollout.dedicated_ranks), and holds no model for infer_guard. "
                "Enter the guard only where trainer.trains is true."
            )
        if self.config.algo.name == "reward_model":
            raise UserError("A reward model cannot generate, so infer_guard does not apply to it.")
        models = self.parts.models
        weights = models.policy.weights(version=self.step if self._sees_every_change else None)
        optimizers = [learner.engine.optimizer for learner in models.learners.values()]
        others: list[Model] = list(models.beside_the_policy)
        scores_inside_guard = self._sees_every_change and self.config.algo.refills
        if self.parts.task and not scores_inside_guard:
            others += [classifier.model for classifier in self.parts.task.rewards.classifiers]
        return TrainingState(weights, self.tokenizer, optimizers, others, self.config.data.chat_template_kwargs)

    def _build(self, config: Config, objects: Objects, inputs: Inputs | ExampleInputs) -> None:
        ranks, experiment = self._ranks, Experiment(config, inputs, objects)
        if isinstance(inputs, ExampleInputs):
            train = config.train.model_copy(update={"steps": steps_of(config, len(inputs.train))})
            as_it_applies = config = config.model_copy(update={"train": train})
        else:
            as_it_applies = config.model_copy(update={"reward": inputs.rewards.configs})
        self._folder, self._start = folder, start = take_folder_across_ranks(as_it_applies, experiment, ranks)
        train = config.train.model_copy(update={"steps": start.description["steps"]})
        self.config = config = config.model_copy(update={"output": str(folder.path), "train": train})
        self.output, self.tokenizer = folder.path, inputs.tokenizer
        self._sampled_under = sampled_under(config, inputs) if isinstance(inputs, Inputs) else {}

        with noise_to(folder.log), preserved_rng():
            if isinstance(inputs, ExampleInputs):
                self.parts = build_example_parts_on_all_ranks(config, objects, inputs, folder, start, self.stop, ranks)
            else:
                self.parts = build_parts_on_all_ranks(
                    self, config, objects, inputs, folder, start, self.stop, ranks, self._replicas
                )
            self.model, task = self.parts.predictor.model, self.parts.task
            if start.checkpoint and (resumed := start.progress):
                checkpoint.load_learners_on_all_ranks(start.checkpoint, resumed, self.parts.models, ranks)
                self.parts.objective.load_state(resumed.algorithm)
                if task and task.chooser and "chooser" in resumed.algorithm and ranks.rank == 0:
                    task.chooser.load_state(resumed.algorithm["chooser"])
                self.step = resumed.step
                say(f"Resuming from {start.checkpoint}")
        self._saved_step = self.step

    def _train(self) -> Metrics:
        try:
            self._reclaim_folder()
            with noise_to(self._folder.log), self.stop.listening(), one_thread_on_gpu():
                with Tracker(self.config, self._folder, self._start.wandb_id) as tracker:
                    self._fit_until_stopped(tracker)
                return self._ranks.broadcast_object(tracker.latest)
        finally:
            self._sees_every_change = False
            self.parts.source.close()
            self._close_episodes()
            self._folder.unlock()

    def _close_episodes(self) -> None:
        if self.parts.task and self.parts.task.episodes:
            self.parts.task.episodes.close()

    @contextmanager
    def _ending_the_generating_ranks_too(self) -> Iterator[None]:
        """They raise the same. After any other exception they may be out of reach, and the launcher ends them."""
        try:
            yield
        except (UserError, SyncError, KeyboardInterrupt, SystemExit) as error:
            if self._replicas:
                self._replicas.end(messages.End(self.step, error))
            raise

    def _loop(self, tracker: Tracker) -> None:
        parts, steps, save_every = self.parts, self.config.train.steps, self.config.checkpoint.every
        heap, is_last = HeapTrimmer(), False
        is_at_start, has_evaluated = self._ranks.broadcast_object(
            (not tracker.latest, tracker.has_evaluated(self.step))
        )
        if parts.evaluate and (is_at_start or self._evaluation_is_due()) and not has_evaluated:
            is_last = self._evaluate(tracker) and not is_at_start
        while self.step < steps and not is_last:
            self.stop.check_across_ranks(self._ranks)
            metrics, records = train_step(self.step + 1, parts.source, parts.objective, parts.models.learners)
            metrics["memory/peak_gb"] = self._ranks.all_reduce_objects(peak_memory_gb(), max)
            heap.after_step()
            self.step += 1
            self._note_state()
            self.stop.mid_update = False

            tracker.log_step(self.step, metrics, records)
            if metrics.get("env/failed"):
                self._stop_if_nearly_all_episodes_fail(tracker, records)
            if "reward/mean" in metrics and "reward/max" not in metrics:
                self._stop_if_nothing_is_scored(tracker, records)
            if metrics.get("response/turns_mean") == 0:
                self._stop_if_the_agent_makes_no_calls(tracker)
            is_last = self._call_callbacks("on_step", metrics, tracker) or self.step == steps
            if is_last or (save_every and self.step % save_every == 0):  # first, so that no evaluation can lose it
                self._save()
            if self._evaluation_is_due() or (is_last and parts.evaluate):
                is_last |= self._evaluate(tracker)
        self._save()
        self._stop_if_nothing_was_learned(tracker)
        write_on_all_ranks(self._ranks, self.output / "final", partial(export_across_ranks, self.model, self.tokenizer))
        name_after_export(self.model, self.output / "final")
        tracker.finished = True

    def _fit_until_stopped(self, tracker: Tracker) -> None:
        if resumed := self._start.progress:
            set_rng_state(resumed.rng[self._ranks.rank % len(resumed.rng)])
        self._note_state()
        self._sees_every_change = True
        self._adopt_edited_weights()
        if self.step < self.config.train.steps:
            checkpoint.check_saving_across_ranks(self._folder, self.parts.models, self.tokenizer, self._ranks)
        try:
            self._loop(tracker)
        except (Stopped, UserError) as error:
            if isinstance(error, UserError) and not error.is_raised_on_all_ranks:
                raise  # the other ranks may be elsewhere, and a save needs them all
            if not self.stop.mid_update:
                self._save()
                tracker.show_stopped(self.step, by_mistake=isinstance(error, UserError))
            if isinstance(error, UserError):
                raise
            if error.reason == signal.SIGINT:
                raise KeyboardInterrupt from None
            if error.reason != TIME_LIMIT:
                raise SystemExit(128 + error.reason) from None

    def _note_state(self) -> None:
        """As it is after a whole step. A run that is stopped during the next step saves this."""
        self._rng, task = rng_state(), self.parts.task
        if task and task.chooser:
            with raise_on_all_ranks(self._ranks):
                self._chooser_state = {"chooser": task.chooser.state()} if self._ranks.rank == 0 else {}

    def _reclaim_folder(self) -> None:
        with raise_on_all_ranks(self._ranks):
            if self._ranks.rank == 0:
                self._folder.lock()
                is_ours = self._folder.description()["experiment"] == self._start.description["experiment"]
                if not is_ours or latest_step(self._folder) not in (0, self.step):
                    raise UserError(f"output: another run has used '{self.output}' since this Trainer was made.")
                self._folder.rewind(self.step)

    def _adopt_edited_weights(self) -> None:
        """The user's code may have changed the weights. The next sync then sends every weight, and is probed."""
        policy = self.parts.models.policy
        adopt_edits(policy)
        self.parts.source.publish(policy.weights(version=self.step))

    def _stop_if_nearly_all_episodes_fail(self, tracker: Tracker, records: list[Record]) -> None:
        """Judged over whole steps, since the episodes that fail are often the first to end."""
        with raise_on_all_ranks(self._ranks):
            counts = [row.get("env/failed") or 0 for row in tracker.history[-_UNSCORED_STEPS:]]
            failed, total = sum(counts), len(counts) * len(records)
            has_enough_steps = len(counts) == _UNSCORED_STEPS or self.step == self.config.train.steps
            if records and has_enough_steps and failed >= NEARLY_ALL * total:
                example = next((record["failure"] for record in records if "failure" in record), "")
                raise UserError(f"{failed:.0f} of the last {total} episodes have failed, so the run stops. {example}")

    def _stop_if_nothing_is_scored(self, tracker: Tracker, records: list[Record]) -> None:
        with raise_on_all_ranks(self._ranks):
            unscored, total = tracker.steps_without_reward()
            is_long = unscored >= _UNSCORED_STEPS and unscored * self.config.rollout.prompts >= _UNSCORED_PROMPTS
            if records and (is_long or (unscored == total and self.step == self.config.train.steps)):
                failed = sorted({name for record in records for name in record.get("failed", ())})
                cause = f"'{failed[0]}' keeps failing" if failed else "every reward was None or NaN"
                span = f"{unscored} steps in a row" if unscored > 1 else "the only step"
                raise UserError(
                    f"No sample got a reward in {span}, so there is nothing to learn from: {cause}. "
                    f"See {self.output}/rollouts/step-{self.step}.jsonl"
                )

    def _stop_if_the_agent_makes_no_calls(self, tracker: Tracker) -> None:
        with raise_on_all_ranks(self._ranks):
            steps = tracker.history[-_UNSCORED_STEPS:]
            if len(steps) == _UNSCORED_STEPS and has_no_calls(steps):
                raise UserError(f"There was nothing to learn from in {len(steps)} steps in a row: {NO_CALLS}")

    def _stop_if_nothing_was_learned(self, tracker: Tracker) -> None:
        """Keeps the starting weights from being written to `final/` as a trained model."""
        with raise_on_all_ranks(self._ranks):
            if tracker.history and (found := why_nothing_was_learned(tracker.history, self.config)):
                cause, may_be_chance = found
                if not may_be_chance:
                    raise UserError(f"No step has updated the policy, so final/ is not written: {cause}")
                warn(f"no step has updated the policy, so final/ holds the starting weights: {cause}")

    def _call_callbacks(self, event: str, metrics: Metrics, tracker: Tracker) -> bool:
        """Returns whether one of them asks to end the run."""
        self._sees_every_change = False  # so that a guard in a callback sends the weights as they are then
        outcome = self._callbacks.call_on_all_ranks(event, self, metrics, self._ranks)
        self._sees_every_change = True
        tracker.add_metrics(self.step, outcome.logged, to_evaluation=event == "on_evaluation")
        if outcome.edited_weights:
            self._adopt_edited_weights()
        return outcome.ends_run

    def _evaluation_is_due(self) -> bool:
        every = self.config.eval.every
        is_at_an_end = self.step in (0, self.config.train.steps)
        return bool(self.parts.evaluate and (is_at_an_end or (every and self.step % every == 0)))

    def _evaluate(self, tracker: Tracker) -> bool:
        """Returns whether a callback asks to end the run."""
        tracker.show_evaluating()
        assert self.parts.evaluate
        clock = Clock()
        metrics, records = self.parts.evaluate(self.step)
        if self._ranks.broadcast_object(tracker.is_best(metrics)):
            self._save(prune=False)  # before the figure is logged: a kill between the two repeats the evaluation
        tracker.log_evaluation(self.step, metrics | clock.metrics("eval"), records)
        self._prune()
        return self._call_callbacks("on_evaluation", metrics, tracker)

    def _save(self, prune: bool = True) -> None:
        if self.step == self._saved_step:
            return
        parts = self.parts
        state = checkpoint.RunState(
            step=self.step,
            objective={**parts.objective.state(), **self._chooser_state},
            rng=self._rng,
            layout=parts.layout,
            wandb_id=self._start.wandb_id,
            rollouts=parts.source.state(),
            sampled_under=self._sampled_under,
        )
        checkpoint.save_checkpoint_on_all_ranks(self._folder, parts.models, self.tokenizer, state, self._ranks)
        self._saved_step = self.step
        if prune:
            self._prune()

    def _prune(self) -> None:
        if self._ranks.rank == 0:
            checkpoint.prune(self._folder, self.config.checkpoint)
            link = self.output / "best"
            if link.is_symlink() and self._folder.best_step() is None:  # an earlier release may have made it
                link.unlink()


def _listed(reward: RewardFunction | Sequence[RewardFunction] | None) -> list[RewardFunction]:
    if reward is None:
        return []
    return list(reward) if isinstance(reward, list | tuple) else [cast(RewardFunction, reward)]
