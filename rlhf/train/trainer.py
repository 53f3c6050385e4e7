"""Trainer: the public face of a training run. `build.py` builds the run, and `loop.py` drives it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self, cast

from peft import PeftModel

from rlhf.algorithms.user_functions import with_arguments_asked
from rlhf.config.load import check_is_a_config
from rlhf.config.schema import Config
from rlhf.config.secrets import remember_secrets
from rlhf.distributed import groups
from rlhf.distributed.channel import Channel
from rlhf.distributed.failure_monitor import ScriptFailureMonitor
from rlhf.distributed.rng import preserved_rng
from rlhf.distributed.roles import assign_roles_on_all_ranks
from rlhf.distributed.stop import StopRequest, raise_on_all_ranks
from rlhf.envs.by_set import closed_on_error
from rlhf.envs.spec import EnvSpec
from rlhf.errors import SyncError, UserError
from rlhf.inference.guard_state import GuardState
from rlhf.inference.training_state import HasTrainingState, TrainingState
from rlhf.models.export import check_is_new, publish_on_all_ranks
from rlhf.rollout import messages
from rlhf.rollout.replicas import Replicas
from rlhf.tracking.model_card import model_card
from rlhf.train.arguments import apply_arguments
from rlhf.train.build import build_run_on_all_ranks
from rlhf.train.callbacks import Callbacks
from rlhf.train.generating_rank import GeneratingRank
from rlhf.train.given_rows import read_given_rows_across_ranks
from rlhf.train.loop import train_on_all_ranks
from rlhf.train.rl_task import load_rl_task_across_ranks
from rlhf.train.run import TrainingRun
from rlhf.train.supervised_task import load_supervised_task_across_ranks
from rlhf.types import Metrics, Model, Tokenizer
from rlhf.utils.console import noise_to

RewardFunction = Callable[..., object] | str


class Trainer(HasTrainingState):
    """Trains as `config` says. Every other argument is optional, and takes the place of its keys.

    `reward` is a function or a grader's name, or a list of them.
    `model` is a path, a transformers model or a PEFT model; an object is
    trained in place. `tokenizer` may be a processor, and `peft_config` is peft's `LoraConfig`. `train_data` and
    `eval_data` are each a `datasets.Dataset` or a list of rows. `chooser` chooses prompts from past rewards.
    `environment` is an `Environment`, its class, or what TRL's `environment_factory` takes. `agent` is a function
    that calls the policy through an OpenAI-compatible endpoint. A callback has `on_step(trainer, metrics)` or
    `on_evaluation(trainer, metrics)`, is called on every training rank, and ends the run by returning True.
    If `output` holds this experiment, the trainer is built as it stood at the latest checkpoint.
    Public attributes: `config`, `model`, `tokenizer`, `output` (the run's folder), `step` (the last one done) and
    `trains`.
    Its methods are `fit`, also named `train`, `evaluate`, `save_model` and `close`, which all ranks call together; and
    `log`, for callbacks.
    Its other members may change between releases.
    """

    @ScriptFailureMonitor.watching()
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
        check_is_a_config(config, "Trainer")
        if config.ray.workers and config.ray.workers != groups.world_size():
            raise UserError("ray.workers is for the commands. A Trainer runs in the processes that make it.")
        config, given = apply_arguments(config, model, tokenizer, peft_config, train_data, eval_data)
        for_sampling = {"reward": reward, "environment": environment, "agent": agent, "chooser": chooser}
        for name, argument in for_sampling.items():
            if config.trains_on_examples and argument is not None:
                raise UserError(f"{config.algo.name} samples nothing, and so takes no {name}.")
        remember_secrets(config.model_dump(mode="json"), config.variables)
        config = with_arguments_asked(config)
        self._callbacks, self._has_fitted = Callbacks(callbacks), False
        stop, spec = StopRequest(config.train.max_minutes), EnvSpec.of(config.env, environment, agent)

        ScriptFailureMonitor.start_on_all_ranks(config.cluster)
        ranks, roles = assign_roles_on_all_ranks(config.rollout.dedicated_ranks, config.cluster)
        channel = Channel(roles, config.rollout.tensor_parallel, config.cluster.timeout) if roles else None
        self._replicas = Replicas(channel, ranks, stop) if channel and not channel.roles.is_generating else None
        self.run: TrainingRun | GeneratingRank  # this rank's part of the job
        with self._ending_the_generating_ranks_too():
            if channel and channel.roles.is_generating:
                self.run = GeneratingRank(config, given, spec, stop, ranks, channel)
            elif config.trains_on_examples:
                examples = load_supervised_task_across_ranks(config, given, ranks)
                self.run = build_run_on_all_ranks(config, given, examples, stop, ranks, None)
            else:
                task = load_rl_task_across_ranks(config, _listed(reward), spec, chooser, given, ranks)
                with closed_on_error(task.episodes):
                    self.run = build_run_on_all_ranks(config, given, task, stop, ranks, self._replicas)
        self.config, self.output = self.run.config, self.run.folder.path
        self.model: Model = self.run.models.policy.model if isinstance(self.run, TrainingRun) else None
        self.tokenizer = self.run.tokenizer

    @property
    def step(self) -> int:
        """The last step that is done."""
        return self.run.step

    @property
    def trains(self) -> bool:
        """False on a rank that only generates, under rollout.dedicated_ranks. There, `model` is None."""
        return isinstance(self.run, TrainingRun)

    @ScriptFailureMonitor.watching()
    def fit(self) -> Metrics:
        """Trains up to step `train.steps` and writes `final/`. Returns the last step's metrics.

        SIGTERM, Ctrl-C and `train.max_minutes` save the last whole step. The first two then raise as they usually do.
        """
        if self.trains and GuardState.of(self.model).enabled_predictor:
            raise UserError("fit cannot run inside infer_guard.")
        if self._has_fitted:  # an interrupted step may have left half a gradient behind
            raise UserError("fit can be called once. A new Trainer with the same output goes on from the checkpoint.")
        self._has_fitted = True
        if isinstance(self.run, GeneratingRank):
            return self.run.serve()
        with self._ending_the_generating_ranks_too():
            metrics = train_on_all_ranks(self.run, partial(self._callbacks.call_on_all_ranks, self, self.run))
        self._end_generating_ranks(metrics)
        return metrics

    def train(self) -> Metrics:
        """`fit`, under the name that transformers and TRL have for it."""
        return self.fit()

    @ScriptFailureMonitor.watching()
    def evaluate(self, rows: object = None) -> Metrics:
        """Returns the held-out metrics of the current weights, on `rows` or else on `eval_data`. Nothing is logged.

        `rows` is what `eval_data` takes. Under the name of one of the run's sets, they get its reward and environment.
        """
        if self.config.rollout.dedicated_ranks and not self._callbacks.are_running:
            raise UserError("Dedicated ranks generate only during fit, so call evaluate from a callback.")
        run = self._run_outside_the_guard("evaluate")
        if rows is None and not run.task.eval:
            raise UserError("evaluate needs rows, since the trainer has no eval_data and no data.eval.")
        with noise_to(run.folder.log), preserved_rng():
            sets = run.task.eval if rows is None else read_given_rows_across_ranks(run, rows)
            run.publish_edited_weights()
            return run.evaluate(sets, run.step)[0]

    @ScriptFailureMonitor.watching()
    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Writes the current weights to a new folder as `rlhf export` does: with any adapter merged, and a card."""
        if not self.trains:
            return
        run, path, card = self._run_outside_the_guard("save_model"), Path(folder).expanduser(), ""
        with raise_on_all_ranks(run.ranks):
            if run.ranks.rank == 0:
                check_is_new(path)
                card = model_card(path.name, run.folder, run.step, None, isinstance(self.model, PeftModel))
        publish_on_all_ranks(self.model, self.tokenizer, card, path, run.ranks)

    def _run_outside_the_guard(self, method: str) -> TrainingRun:
        assert isinstance(self.run, TrainingRun)
        if GuardState.of(self.model).enabled_predictor:
            raise UserError(f"{method} cannot run inside infer_guard.")
        return self.run

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds a callback's numbers to the step's metrics, in the run's folder and in its trackers."""
        self._callbacks.log(metrics)

    def close(self) -> None:
        """Frees the generation engines and the run's folder. The model and the process group stay."""
        if isinstance(self.run, GeneratingRank):
            self.run.close()
            return
        self._end_generating_ranks(None)
        for predictor in GuardState.of(self.model).predictors.values():
            predictor.close()
        self.run.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def training_state(self) -> TrainingState:
        """Returns what `infer_guard` is to send to the engine, and what it may offload."""
        if isinstance(self.run, GeneratingRank):
            raise UserError(
                "This rank only generates for the run (rollout.dedicated_ranks), and holds no model for infer_guard. "
                "Enter the guard only where trainer.trains is true."
            )
        if self.config.algo.name == "reward_model":
            raise UserError("A reward model cannot generate, so infer_guard does not apply to it.")
        # With no version, the engine loads every weight. Only the user enters this guard, and may have changed any.
        return self.run.models.training_state(self.config, self.run.reward_models, version=None)

    @contextmanager
    def _ending_the_generating_ranks_too(self) -> Iterator[None]:
        """Has the generating ranks raise what the block raises. After an unforeseen error, the launcher ends them."""
        try:
            yield
        except (UserError, SyncError, KeyboardInterrupt, SystemExit) as error:
            self._end_generating_ranks(error)
            raise

    def _end_generating_ranks(self, outcome: Metrics | BaseException | None) -> None:
        if self._replicas:
            self._replicas.end(messages.End(self.step if hasattr(self, "run") else 0, outcome))


def _listed(reward: RewardFunction | Sequence[RewardFunction] | None) -> list[RewardFunction]:
    if reward is None:
        return []
    return list(reward) if isinstance(reward, list | tuple) else [cast(RewardFunction, reward)]
