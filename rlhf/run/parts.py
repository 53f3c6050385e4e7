"""Building the parts of a run, in the order that memory needs: the plan, the policy, the engine, then DeepSpeed."""

from dataclasses import dataclass

from rlhf.config.schema import Config, EngineConfig
from rlhf.console import say, warn
from rlhf.dist.driver import driver_fault
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import StopRequest
from rlhf.engines.interface import EnginePlan
from rlhf.engines.requests import sampling_of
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
from rlhf.rollout.colocated import ColocatedSource, Task
from rlhf.rollout.interface import Source
from rlhf.run.checkpoint import Progress
from rlhf.run.inputs import Inputs
from rlhf.run.models import Models, build_models, load_policy
from rlhf.special_tokens import eos_ids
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
    stop: StopRequest


def build_parts_on_all_ranks(
    trainer: HasTrainingState,
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    resumed: Progress | None,
    stop: StopRequest,
    ranks: Ranks,
) -> Parts:
    dtype = resolve_dtype(config.model.dtype)
    if fault := driver_fault():
        warn(fault)
    work = workload_of(config, dtype, inputs.prompt_tokens)
    plan = _plan_across_ranks(work, folder, resumed, ranks)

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
    model = load_policy(config, learner_settings)
    sampling = sampling_of(config.rollout, eos_ids(model, inputs.tokenizer))

    # The engine starts before DeepSpeed, while the device is still empty.
    predictor = Predictor(model, inputs.tokenizer, **config.rollout.model_dump(include=set(EngineConfig.model_fields)))
    GuardState.of(model).predictors[id(model)] = predictor
    engine_plan = EnginePlan(
        length=inputs.max_length,
        tempered_logprobs=sampling.is_plain_softmax,
        layout=plan.layout,
        samples=work.groups_per_replica(ranks.size) * config.rollout.samples,
        may_stay_awake=plan.engine_stays_awake,
        compiles_on_cpu=should_compile_cpu_engine(work, plan.machine),
    )
    predictor.start_on_all_ranks(engine_plan, stop.check_across_ranks, ranks)

    models = build_models(config, model, learner_settings)
    for classifier in inputs.rewards.classifiers:
        classifier.load(dtype)
    objective = PolicyGradient(
        config,
        group_advantage=inputs.group_advantage,
        surrogate=inputs.loss,
        engine_applies_temperature=sampling.is_plain_softmax,
        policy=models.policy,
        critic=models.critic,
        reference=models.reference,
        ranks=ranks,
    )
    task = Task(inputs.train, inputs.eval, inputs.rewards, inputs.episodes)
    source = ColocatedSource(trainer, config, task, sampling, stop, ranks)
    return Parts(source, objective, models, predictor, task, sampling, plan.layout, stop)


def _plan_across_ranks(work: Workload, folder: RunFolder, resumed: Progress | None, ranks: Ranks) -> Plan:
    earlier_layout = resumed.layout_for(ranks.size) if resumed else None
    plan = make_plan(work, machine_across_ranks(ranks), earlier_layout)
    say(f"Memory: about {plan.device_bytes / 1e9:.1f} GB a rank, with {' '.join(settings(plan.layout))}")
    if ranks.rank == 0:
        folder.note(memory={name: phase.device_gb for name, phase in plan.phases.items()})
    if not plan.fits:
        warn(f"this run is not expected to fit: {advice(work, plan)}")
    return plan
