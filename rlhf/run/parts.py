"""Building the parts of a run, in the order that memory needs: the plan, the policy, the engine, then DeepSpeed."""

from dataclasses import dataclass, replace

from rlhf.config.schema import Config, EngineConfig
from rlhf.console import counted, say, warn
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
from rlhf.models.load import resolve_dtype
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.plan.choose import Plan, advice, machine_across_ranks, make_plan, settings
from rlhf.plan.compiling import should_compile_cpu_engine, should_compile_pass
from rlhf.plan.shapes import Workload, workload_of
from rlhf.rollout import messages
from rlhf.rollout.asynchronous import AsyncColocatedSource
from rlhf.rollout.colocated import ColocatedSource
from rlhf.rollout.dedicated import DedicatedSource
from rlhf.rollout.interface import Source
from rlhf.rollout.replicas import Replicas
from rlhf.rollout.task import Task, training_sampling
from rlhf.run.checkpoint import Progress
from rlhf.run.inputs import Inputs
from rlhf.run.models import Models, build_models, load_policy_for_learner
from rlhf.run.resume import Start
from rlhf.run.saved_rollouts import read_rollouts, sampled_under
from rlhf.special_tokens import stop_ids
from rlhf.track.folder import RunFolder
from rlhf.types import Layout, Sampling


@dataclass(frozen=True)
class Parts:
    source: Source
    objective: PolicyGradient
    models: Models
    predictor: Predictor  # the one that `infer_guard` gives for the policy
    task: Task
    sampling: Sampling
    layout: Layout


def build_parts_on_all_ranks(
    trainer: HasTrainingState,
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    start: Start,
    stop: StopRequest,
    ranks: Ranks,
    replicas: Replicas | None,
) -> Parts:
    """`ranks` are the training ranks. `replicas` is None unless other ranks generate for them."""
    dtype = resolve_dtype(config.model.dtype)
    if fault := driver_fault():
        warn(fault)
    has_agent = inputs.episodes is not None and inputs.episodes.code.agent is not None  # perhaps not from the config
    work = replace(workload_of(config, dtype, inputs.prompt_tokens), has_agent=has_agent, images=inputs.most_images)
    if config.algo.replay_experts and not work.has_experts:
        raise UserError(
            "algo.replay_experts is set, but the model is not a mixture of stacked experts. Remove the key."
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

    learner_settings = LearnerSettings(
        train=config.train,
        layout=plan.layout,
        dtype=dtype,
        max_length=inputs.max_length,
        temperature=config.rollout.temperature,
        compiles=should_compile_pass(work, plan.machine),
        ranks=ranks,
        stop=stop,
    )
    if config.train.deepspeed:
        check_config(learner_settings.deepspeed_config())
    say(f"Loading {config.model.path} in {str(dtype).removeprefix('torch.')}. Libraries log to {folder.log}")
    model = load_policy_for_learner(config, learner_settings, inputs.processor)
    sampling = training_sampling(config, stop_ids(model, inputs.tokenizer))

    engine_options = config.rollout.model_dump(include=set(EngineConfig.model_fields))
    if replicas:  # an engine starts here only if the user's own code enters a guard
        engine_options["tensor_parallel"] = 1
    predictor = Predictor(model, inputs.tokenizer, **engine_options)
    GuardState.of(model).predictors[id(model)] = predictor
    if not replicas:  # before DeepSpeed, while the device is still empty
        predictor.start_on_all_ranks(engine_plan, stop.check_across_ranks, ranks)

    models = build_models(config, model, learner_settings)
    for classifier in inputs.rewards.classifiers:
        classifier.load(dtype)
    objective = PolicyGradient(
        config,
        group_advantage=inputs.group_advantage,
        surrogate=inputs.loss,
        engine_applies_temperature=sampling.is_reproducible,
        policy=models.policy,
        critic=models.critic,
        reference=models.reference,
        ranks=ranks,
    )

    task = Task(config, inputs.train, inputs.eval, inputs.rewards, inputs.episodes, stop)
    checkpoint = start.checkpoint if ranks.rank == 0 else None
    saved = read_rollouts(checkpoint, start.steps_done, sampled_under(config, inputs))
    source: Source
    if replicas:
        weights = models.policy.weights(version=start.steps_done)
        source = DedicatedSource(task, replicas, models.policy, weights, inputs.tokenizer, ranks, saved)
    elif config.rollout.max_staleness:
        source = AsyncColocatedSource(trainer, task, sampling, ranks, predictor, models.policy, saved)
    else:
        source = ColocatedSource(trainer, task, sampling, ranks)
    return Parts(source, objective, models, predictor, task, sampling, plan.layout)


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
        records_experts=work.config.algo.replay_experts,
        records_mask=work.config.algo.replay_mask,
    )


def _plan_across_ranks(work: Workload, folder: RunFolder, resumed: Progress | None, ranks: Ranks) -> Plan:
    earlier_layout = resumed.layout_for(ranks.size) if resumed else None
    plan = make_plan(work, machine_across_ranks(ranks), earlier_layout)
    say(f"Memory: about {plan.device_bytes / 1e9:.1f} GB a rank, with {' '.join(settings(plan.layout))}")
    if ranks.rank == 0:
        folder.note(memory={name: phase.device_gb for name, phase in plan.phases.items()}, has_experts=work.has_experts)
    if not plan.fits:
        warn(f"this run is not expected to fit: {advice(work, plan)}")
    return plan
