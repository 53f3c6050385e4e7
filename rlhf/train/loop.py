"""TrainingLoop: the life of a run around its steps, which is evaluating, saving and stopping."""

import signal
from collections.abc import Callable
from functools import partial

from rlhf.checkpoint import store
from rlhf.checkpoint.resume import latest_step
from rlhf.checkpoint.saved_rollouts import sampled_under
from rlhf.distributed.rng import rng_state, set_rng_state
from rlhf.distributed.stop import TIME_LIMIT, Stopped, raise_on_all_ranks
from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.errors import UserError
from rlhf.models.export import export_across_ranks, name_after_export, write_on_all_ranks
from rlhf.tracking.clock import Clock, peak_memory_gb
from rlhf.tracking.samples import write_samples_across_ranks
from rlhf.tracking.tracker import Tracker
from rlhf.train import health
from rlhf.train.callbacks import Outcome
from rlhf.train.rl_task import RLTask
from rlhf.train.run import TrainingRun
from rlhf.train.step import train_step
from rlhf.types import Metrics
from rlhf.utils.console import noise_to
from rlhf.utils.launcher import HeapTrimmer

CallCallbacks = Callable[[str, Metrics], Outcome]  # takes the name of the callbacks' method


def train_on_all_ranks(run: TrainingRun, call_callbacks: CallCallbacks) -> Metrics:
    """Trains up to the run's last step, or until it is stopped. Returns the last step's metrics."""
    try:
        _reclaim_folder(run)
        with noise_to(run.folder.log), run.stop.listening(), one_thread_on_gpu():
            with Tracker(run.config, run.folder, run.start.wandb_id) as tracker:
                TrainingLoop(run, tracker, call_callbacks).run_until_stopped()
            return run.ranks.broadcast_object(tracker.latest)
    finally:
        run.release()


class TrainingLoop:
    def __init__(self, run: TrainingRun, tracker: Tracker, call_callbacks: CallCallbacks) -> None:
        self._run, self._config, self._ranks = run, run.config, run.ranks
        self._tracker, self._call_callbacks = tracker, call_callbacks
        self._saved_step = run.step
        if resumed := run.start.progress:
            set_rng_state(resumed.rng[run.ranks.rank % len(resumed.rng)])
        self._note_state()

    def run_until_stopped(self) -> None:
        """Runs the steps. A signal, the time limit or a mistake that all ranks know of saves the last whole step."""
        run = self._run
        self._run.publish_edited_weights()  # the user may have changed them since the run was built
        if run.step < self._config.train.steps:
            store.check_saving_across_ranks(run.folder, run.models.learners, self._ranks)
        try:
            self._run_steps()
        except (Stopped, UserError) as error:
            if isinstance(error, UserError) and not error.is_raised_on_all_ranks:
                raise  # the other ranks may be elsewhere, and a save needs them all
            if not run.stop.mid_update:
                self._save()
                self._tracker.show_stopped(run.step, by_mistake=isinstance(error, UserError))
            if isinstance(error, UserError):
                raise
            if error.reason == signal.SIGINT:
                raise KeyboardInterrupt from None
            if error.reason != TIME_LIMIT:
                raise SystemExit(128 + error.reason) from None

    def _run_steps(self) -> None:
        run, tracker, ranks = self._run, self._tracker, self._ranks
        steps, save_every = self._config.train.steps, self._config.checkpoint.every
        heap, is_last = HeapTrimmer(), False
        is_at_start, has_evaluated = ranks.broadcast_object((not tracker.latest, tracker.has_evaluated(run.step)))
        if run.task.eval and (is_at_start or self._evaluation_is_due()) and not has_evaluated:
            is_last = self._evaluate() and not is_at_start

        while run.step < steps and not is_last:
            run.stop.check_across_ranks(ranks)
            metrics, records = train_step(run.step + 1, run.rollout, run.algorithm, run.updater)
            metrics["memory/peak_gb"] = ranks.all_reduce_max(peak_memory_gb())
            heap.after_step()
            run.step += 1
            self._note_state()
            run.stop.mid_update = False

            write_samples_across_ranks(run.folder.path / f"rollouts/step-{run.step}.jsonl", records, ranks)
            own_records = [records[index] for index in sorted(records)]
            tracker.log_step(run.step, metrics, own_records)
            health.check_step_across_ranks(run, tracker, metrics, own_records)
            is_last = self._notify("on_step", metrics) or run.step == steps
            if is_last or (save_every and run.step % save_every == 0):  # first, so that no evaluation can lose it
                self._save()
            if self._evaluation_is_due() or (is_last and run.task.eval):
                is_last |= self._evaluate()

        self._save()
        health.check_something_was_learned_across_ranks(run, tracker)
        policy, final = run.models.policy, run.folder.path / "final"
        write_on_all_ranks(ranks, final, partial(export_across_ranks, policy.model, policy.tokenizer))
        name_after_export(policy.model, final)
        if ranks.rank == 0:
            run.folder.note(final_step=run.step)
        tracker.finished = True

    def _note_state(self) -> None:
        """Notes the random state and the chooser's after a whole step, for a stop during the next one to save."""
        self._rng = rng_state()
        self._chooser_state: dict[str, object] = {}
        if chooser := self._run.chooser:
            with raise_on_all_ranks(self._ranks):
                self._chooser_state = {"chooser": chooser.state()} if self._ranks.rank == 0 else {}

    def _notify(self, event: str, metrics: Metrics) -> bool:
        """Calls the callbacks, and returns whether one of them asks to end the run."""
        outcome = self._call_callbacks(event, metrics)
        self._tracker.add_metrics(self._run.step, outcome.logged, to_evaluation=event == "on_evaluation")
        if outcome.edited_weights:
            self._run.publish_edited_weights()
        return outcome.ends_run

    def _evaluation_is_due(self) -> bool:
        step, every = self._run.step, self._config.eval.every
        is_at_an_end = step in (0, self._config.train.steps)
        return bool(self._run.task.eval and (is_at_an_end or (every and step % every == 0)))

    def _evaluate(self) -> bool:
        """Evaluates the policy, and returns whether a callback asks to end the run."""
        run, tracker = self._run, self._tracker
        tracker.show_evaluating()
        clock = Clock()
        metrics, records = run.evaluate(run.task.eval, run.step)
        with raise_on_all_ranks(self._ranks):
            is_best = self._ranks.rank == 0 and tracker.is_best(metrics)
        if self._ranks.broadcast_object(is_best):
            self._save(prune=False)  # before the figure is logged: a kill between the two repeats the evaluation
        tracker.log_evaluation(run.step, metrics | clock.metrics("eval"), records)
        self._prune()
        return self._notify("on_evaluation", metrics)

    def _save(self, prune: bool = True) -> None:
        run = self._run
        if run.step == self._saved_step:
            return
        state = store.RunState(
            step=run.step,
            algorithm={**run.algorithm.state(), **self._chooser_state, "skips_in_a_row": run.updater.skips_in_a_row},
            rng=self._rng,
            wandb_id=run.start.wandb_id,
            rollouts=run.rollout.state(),
            sampled_under=sampled_under(run.config, run.task) if isinstance(run.task, RLTask) else {},
        )
        store.save_checkpoint_on_all_ranks(run.folder, run.models.learners, state, self._ranks)
        self._saved_step = run.step
        if prune:
            self._prune()

    def _prune(self) -> None:
        if self._ranks.rank == 0:
            store.prune(self._run.folder, self._config.checkpoint)


def _reclaim_folder(run: TrainingRun) -> None:
    """Locks the folder again, and cuts its logs back to the step from which the run goes on."""
    folder = run.folder
    with raise_on_all_ranks(run.ranks):
        if run.ranks.rank == 0:
            folder.lock()
            is_ours = folder.description()["experiment"] == run.start.description["experiment"]
            if not is_ours or latest_step(folder) not in (0, run.step):
                raise UserError(f"output: another run has used '{folder.path}' since this Trainer was made.")
            folder.rewind(run.step)
