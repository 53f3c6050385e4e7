"""Building the parts of a run, in the order that memory needs: the plan, the policy, the engine, then DeepSpeed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from textwrap import indent

from rlhf.config.schema import Config, EngineConfig
from rlhf.console import counted, say, warn
from rlhf.data import reward_text
from rlhf.data.preview import previews
from rlhf.dist.driver import driver_fault
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import StopRequest
from rlhf.engines.interface import EnginePlan
from rlhf.errors import UserError
from rlhf.hybrid.guard_state import GuardState
from rlhf.hybrid.predictor import Predictor
from rlhf.hybrid.state import HasTrainingState
from rlhf.learner.deepspeed import LearnerSettings
from rlhf.learner.zero import check_config
from rlhf.models.layers import base_model
from rlhf.models.load import resolve_dtype
from rlhf.objectives.dpo import Dpo
from rlhf.objectives.interface import Objective
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.objectives.reward_model import BradleyTerry
from rlhf.objectives.sft import Sft
from rlhf.objectives.supervised import Supervised
from rlhf.plan.choose import Plan, advice, machine_across_ranks, make_plan, settings
from rlhf.plan.compiling import should_compile_cpu_engine, should_compile_pass
from rlhf.plan.shapes import Workload, workload_of
from rlhf.redact import redacted
from rlhf.rollout import messages
from rlhf.rollout.asynchronous import AsyncColocatedSource
from rlhf.rollout.colocated import ColocatedSource
from rlhf.rollout.dataset import DatasetSource
from rlhf.rollout.dedicated import DedicatedSource
from rlhf.rollout.interface import SamplingSource, Source
from rlhf.rollout.records import Record
from rlhf.rollout.replicas import Replicas
from rlhf.rollout.task import Task, training_sampling
from rlhf.run.checkpoint import Progress
from rlhf.run.evaluation import evaluate_examples_across_ranks, evaluate_samples_across_ranks
from rlhf.run.example_inputs import ExampleInputs
from rlhf.run.inputs import Inputs
from rlhf.run.models import Models, build_models, load_policy_for_learner, load_reward_model
from rlhf.run.objects import Objects
from rlhf.run.resume import Start
from rlhf.run.saved_rollouts import read_rollouts, sampled_under
from rlhf.special_tokens import also_end_at, eos_ids, listed_ends, stop_ids
from rlhf.track.folder import RunFolder
from rlhf.types import Layout, Metrics, Model, Sampling, Tokenizer


@dataclass(frozen=True)
class Parts:
    source: Source
    objective: Objective
    models: Models
    predictor: Predictor  # the one that `infer_guard` gives for the policy
    layout: Layout
    # From the steps done, the metrics and records on the held-out data. None if there is none.
    evaluate: Callable[[int], tuple[Metrics, list[Record]]] | None
    task: Task | None = None  # for a method that samples
    sampling: Sampling | None = None


def build_example_parts_on_all_ranks(
    config: Config,
    objects: Objects,
    inputs: ExampleInputs,
    folder: RunFolder,
    start: Start,
    stop: StopRequest,
    ranks: Ranks,
) -> Parts:
    """For sft, reward-model and dpo. No engine starts, unless the user's own code enters a guard."""
    dtype, train = resolve_dtype(config.model.dtype), inputs.train
    _show_rows(config, inputs, folder, start, ranks)
    work = workload_of(config, dtype, inputs.max_length, architecture=objects.model and objects.architecture(config))
    work = replace(work, images=inputs.most_images, mean_example_tokens=train.tokens / len(train))
    plan = _plan_across_ranks(work, folder, start.progress, ranks)
    learner_settings = _learner_settings(config, work, plan, folder, stop, ranks)
    model = load_policy_for_learner(config, objects, learner_settings, inputs.processor)
    if config.algo.name == "reward_model":
        _note_how_it_reads(model, inputs)
    else:
        _note_ends(model, inputs.tokenizer, train.other_end_ids)
    predictor = GuardState.of(model).predictors[id(model)] = Predictor(model, inputs.tokenizer)

    models = build_models(config, objects, model, learner_settings)
    objective: Supervised
    if models.reference:
        objective = Dpo(config.algo, models.reference, ranks)
    else:
        objective = BradleyTerry(ranks) if config.algo.name == "reward_model" else Sft(ranks)
    source = DatasetSource(config, train, ranks, start.data_start)
    evaluate = partial(evaluate_examples_across_ranks, inputs.eval, source, objective, models.policy)
    return Parts(source, objective, models, predictor, plan.layout, evaluate if inputs.eval else None)


def _show_rows(config: Config, inputs: Inputs | ExampleInputs, folder: RunFolder, start: Start, ranks: Ranks) -> None:
    if ranks.rank == 0:
        rows = previews(inputs.train, inputs.tokenizer, is_scored=config.algo.name == "reward_model")
        folder.note(previews=[row | {"text": redacted(row["text"])} for row in rows])
        if start.steps_done == start.data_start:
            say(f"{rows[0]['row']}, as the model reads it. What is in «» is trained.\n{indent(rows[0]['text'], '  ')}")


def _note_ends(model: Model, tokenizer: Tokenizer, ends: Collection[int]) -> None:
    """So that the saved model stops where it was trained to."""
    listed = listed_ends(model, tokenizer)
    if new_ends := set(ends) - set(listed):
        say(f"The model will also stop at {tokenizer.decode(sorted(new_ends))}, which ends a reply.")
        also_end_at(model, {*listed, *new_ends})


def _note_how_it_reads(model: Model, inputs: ExampleInputs) -> None:
    """In its config, for reward.model and for transformers, which finds the last token by the padding."""
    architecture, tokenizer = base_model(model).config, inputs.tokenizer
    setattr(architecture, reward_text.CONFIG_KEY, inputs.reward_input._asdict())
    tokenizer.pad_token_id = architecture.get_text_config().pad_token_id = reward_text.padding_id(tokenizer)


def build_parts_on_all_ranks(
    trainer: HasTrainingState,
    config: Config,
    objects: Objects,
    inputs: Inputs,
    folder: RunFolder,
    start: Start,
    stop: StopRequest,
    ranks: Ranks,
    replicas: Replicas | None,
) -> Parts:
    """For the methods that sample. `ranks` are the training ranks. `replicas` is None unless other ranks generate."""
    dtype = resolve_dtype(config.model.dtype)
    if not inputs.episodes:  # they make their own prompts
        _show_rows(config, inputs, folder, start, ranks)
    has_agent = inputs.episodes is not None and inputs.episodes.code.agent is not None  # perhaps not from the config
    work = workload_of(config, dtype, inputs.prompt_tokens, architecture=objects.model and objects.architecture(config))
    work = replace(work, has_agent=has_agent, images=inputs.most_images)
    if config.algo.replay_experts is True and not work.has_experts:
        raise UserError(
            "algo.replay_experts is set, but the model is not a mixture of experts that transformers stacks in one "
            "tensor. Remove the key."
        )
    plan = _plan_across_ranks(work, folder, start.progress, ranks)
    engine_plan = _engine_plan(work, plan)
    if staleness := config.rollout.max_staleness:
        say(f"Asynchronous rollouts: a trained token may be {counted(staleness, 'step')} old.")
    if replicas:
        say(f"Ranks: {ranks.size} to train, and {config.rollout.dedicated_ranks} to generate.")
        replicas.order_all(
            messages.Setup(
                folder.path, start.steps_done, engine_plan, inputs.prompt_limit, inputs.rewards.wants_environments
            )
        )

    learner_settings = _learner_settings(config, work, plan, folder, stop, ranks)
    model = load_policy_for_learner(config, objects, learner_settings, inputs.processor)
    if inputs.episodes or any(isinstance(row.content, list) for row in inputs.train.shapes.values()):
        _note_ends(model, inputs.tokenizer, eos_ids(model, inputs.tokenizer))
    sampling = training_sampling(config, stop_ids(model, inputs.tokenizer))

    engine_options = config.rollout.model_dump(include=set(EngineConfig.model_fields))
    if replicas:  # an engine starts here only if the user's own code enters a guard
        engine_options["tensor_parallel"] = 1
    predictor = Predictor(model, inputs.tokenizer, **engine_options)
    GuardState.of(model).predictors[id(model)] = predictor
    if not replicas:  # before DeepSpeed, while the device is still empty
        predictor.start_on_all_ranks(engine_plan, stop.check_across_ranks, ranks)

    models = build_models(config, objects, model, learner_settings)
    for classifier in inputs.rewards.classifiers:
        load_reward_model(classifier, learner_settings)
    objective = PolicyGradient(
        config,
        group_advantage=inputs.group_advantage,
        surrogate=inputs.loss,
        engine_applies_temperature=sampling.is_reproducible,
        policy=models.policy,
        critic=models.critic,
        reference=models.reference,
        teacher=models.teacher,
        ranks=ranks,
    )

    task = Task(
        config, inputs.train, inputs.eval, inputs.rewards, inputs.episodes, stop, inputs.chooser, start.data_start
    )
    checkpoint = start.checkpoint if ranks.rank == 0 else None
    saved = read_rollouts(checkpoint, start.steps_done, sampled_under(config, inputs))
    source: SamplingSource
    if replicas:
        weights = models.policy.weights(version=start.steps_done)
        source = DedicatedSource(task, replicas, models.policy, weights, inputs.tokenizer, ranks, saved)
    elif config.rollout.max_staleness:
        source = AsyncColocatedSource(trainer, task, sampling, ranks, predictor, models.policy, saved)
    else:
        source = ColocatedSource(trainer, task, sampling, ranks)
    evaluate = partial(evaluate_samples_across_ranks, config, source, models, sampling, ranks)
    return Parts(source, objective, models, predictor, plan.layout, evaluate if inputs.eval else None, task, sampling)


def _learner_settings(
    config: Config, work: Workload, plan: Plan, folder: RunFolder, stop: StopRequest, ranks: Ranks
) -> LearnerSettings:
    learner_settings = LearnerSettings(
        train=config.train,
        layout=plan.layout,
        dtype=work.dtype,
        max_length=work.max_length,
        temperature=config.rollout.temperature,
        compiles=should_compile_pass(work, plan.machine),
        ranks=ranks,
        stop=stop,
    )
    if config.train.deepspeed:
        check_config(learner_settings.deepspeed_config())
    say(f"Loading {config.model.path} in {str(work.dtype).removeprefix('torch.')}. Libraries log to {folder.log}")
    return learner_settings


def _engine_plan(work: Workload, plan: Plan) -> EnginePlan:
    rollout = work.config.rollout
    return EnginePlan(
        length=work.max_length,
        tempered_logprobs=training_sampling(work.config, eos_ids=()).is_reproducible,
        layout=plan.layout,
        samples=work.groups_per_replica(plan.machine.ranks) * rollout.samples,
        may_stay_awake=plan.engine_stays_awake or rollout.dedicated_ranks > 0,
        compiles_on_cpu=should_compile_cpu_engine(work, plan.machine),
        images=work.images,
        records_experts=work.has_experts and work.config.algo.replay_experts,
        records_mask=work.config.replays_mask,
    )


def _plan_across_ranks(work: Workload, folder: RunFolder, resumed: Progress | None, ranks: Ranks) -> Plan:
    if fault := driver_fault():
        warn(fault)
    earlier_layout = resumed.layout_for(ranks.size) if resumed else None
    plan = make_plan(work, machine_across_ranks(ranks), earlier_layout)
    chosen = " ".join(settings(plan.layout, generates=not work.config.trains_on_examples))
    say(f"Memory: about {plan.device_bytes / 1e9:.1f} GB a rank, with {chosen}")
    if ranks.rank == 0:
        folder.note(memory={name: phase.device_gb for name, phase in plan.phases.items()}, has_experts=work.has_experts)
    if not plan.fits:
        warn(f"this run is not expected to fit: {advice(work, plan)}")
    return plan
