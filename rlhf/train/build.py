"""Building a run, in the order that memory needs: the plan, the policy, the engine, then DeepSpeed."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from textwrap import indent

from rlhf.algorithms.dpo import Dpo
from rlhf.algorithms.kto import Kto
from rlhf.algorithms.policy_gradient import PolicyGradient
from rlhf.algorithms.reward_model import BradleyTerry
from rlhf.algorithms.sft import Sft
from rlhf.algorithms.supervised import Supervised
from rlhf.checkpoint import migrations
from rlhf.checkpoint.experiment import Experiment
from rlhf.checkpoint.resume import ResumePoint, take_folder_across_ranks
from rlhf.checkpoint.saved_rollouts import read_rollouts, sampled_under
from rlhf.checkpoint.store import Progress, load_learners_on_all_ranks
from rlhf.config.schema import Config, EngineConfig
from rlhf.data import reward_text
from rlhf.data.preview import previews
from rlhf.data.special_tokens import also_end_at, eos_ids, listed_ends, stop_ids
from rlhf.distributed.driver import driver_fault
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.distributed.stop import StopRequest
from rlhf.errors import UserError
from rlhf.inference.guard_state import GuardState
from rlhf.inference.interface import EnginePlan
from rlhf.inference.predictor import Predictor
from rlhf.inference.select import sharing_obstacle
from rlhf.learner.runner import LearnerSettings
from rlhf.learner.zero import check_config, user_config
from rlhf.models.layers import base_model
from rlhf.models.load import resolve_dtype
from rlhf.planner.advice import advice
from rlhf.planner.choose import Plan, machine_across_ranks, make_plan, plan_generation, settings
from rlhf.planner.compiling import should_compile_cpu_engine, should_compile_pass
from rlhf.planner.shapes import Workload, workload_of
from rlhf.rollout import messages
from rlhf.rollout.colocated import ColocatedWorker
from rlhf.rollout.dataset import ExampleLoader, steps_of
from rlhf.rollout.dedicated import DedicatedWorker
from rlhf.rollout.interface import RolloutWorker
from rlhf.rollout.prompt_sampler import PromptSampler
from rlhf.rollout.replicas import Replicas
from rlhf.rollout.sampling import RolloutSettings, training_sampling
from rlhf.rollout.scoring import GroupScorer
from rlhf.tracking.folder import RunFolder
from rlhf.train.arguments import GivenModel
from rlhf.train.evaluation import evaluate_examples_across_ranks, evaluate_samples_across_ranks
from rlhf.train.models import build_models, load_policy_for_learner, load_reward_model
from rlhf.train.rl_task import RLTask
from rlhf.train.run import TrainingRun
from rlhf.train.supervised_task import SupervisedTask
from rlhf.train.updater import Updater
from rlhf.types import Model, Tokenizer
from rlhf.utils.console import counted, log, noise_to, warn
from rlhf.utils.redact import redacted


def build_run_on_all_ranks(
    config: Config,
    given: GivenModel,
    task: RLTask | SupervisedTask,
    stop: StopRequest,
    ranks: Ranks,
    replicas: Replicas | None,
) -> TrainingRun:
    """Takes the run's folder, and builds the run as it stood at its latest checkpoint there, if it has one.

    `ranks` are the training ranks. `replicas` is None unless other ranks generate.
    """
    experiment = Experiment(config, task, given)
    as_it_applies = _with_steps(config, steps_of(config, len(task.train)))
    if isinstance(task, RLTask):
        as_it_applies = as_it_applies.model_copy(update={"reward": task.rewards.configs})
    folder, start = take_folder_across_ranks(as_it_applies, experiment, ranks)
    if isinstance(task, RLTask) and ranks.rank == 0:  # config.yaml cannot name a function that `Trainer` was given
        folder.note(reward_weights=task.rewards.weights)
    config = _with_steps(config, start.description["steps"]).model_copy(update={"output": str(folder.path)})
    with noise_to(folder.log), preserved_rng():
        if isinstance(task, RLTask):
            run = _build_rl_run(config, given, task, folder, start, stop, ranks, replicas)
        else:
            run = _build_supervised_run(config, given, task, folder, start, stop, ranks)
        _resume(run)
    return run


def _with_steps(config: Config, steps: int) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})


def _resume(run: TrainingRun) -> None:
    checkpoint, progress = run.start.checkpoint, run.start.progress
    if checkpoint and progress:
        load_learners_on_all_ranks(checkpoint, progress, run.models.learners, run.ranks)
        for role in run.models.learners:
            run.updater.skips_in_a_row[role] = progress.algorithm["skips_in_a_row"].get(role, 0)
        run.algorithm.load_state(progress.algorithm)
        if run.chooser and "chooser" in progress.algorithm and run.ranks.rank == 0:
            run.chooser.load_state(progress.algorithm["chooser"])
        run.step = progress.step
        log(f"Resuming from {checkpoint}")


def _build_rl_run(
    config: Config,
    given: GivenModel,
    task: RLTask,
    folder: RunFolder,
    start: ResumePoint,
    stop: StopRequest,
    ranks: Ranks,
    replicas: Replicas | None,
) -> TrainingRun:
    if task.train.dataset_keys[0] not in task.episodes:  # they make their own prompts
        _show_rows(config, task, folder, start, ranks)
    work = _rl_workload(config, given, task)
    plan = _plan_across_ranks(work, folder, start.progress, ranks)
    engine_plan = _engine_plan(work, plan)
    if staleness := config.rollout.max_staleness:
        log(f"Asynchronous rollouts: a trained token may be {counted(staleness, 'step')} old.")
    if replicas:
        log(f"Ranks: {ranks.size} to train, and {config.rollout.dedicated_ranks} to generate.")
        wanted = task.rewards.wants_environments
        replicas.order_all(messages.Setup(folder.path, start.steps_done, engine_plan, task.prompt_limit, wanted))

    # The policy, and its engine. One with its own weights starts before DeepSpeed, while the device is still empty.
    learner_settings = _learner_settings(config, work, plan, folder, stop, ranks)
    model = load_policy_for_learner(config, given, learner_settings, task.processor)
    if task.episodes or any(isinstance(row.content, list) for row in task.train.shapes.values()):
        _note_ends(model, task.tokenizer, eos_ids(model, task.tokenizer))
    sampling = training_sampling(config, stop_ids(model, task.tokenizer))
    engine_options = config.rollout.model_dump(include=set(EngineConfig.model_fields))
    if replicas:  # an engine starts here only if the user's own code enters a guard
        engine_options["tensor_parallel"] = 1
    predictor = GuardState.of(model).predictors[id(model)] = Predictor(model, task.tokenizer, **engine_options)
    if engine_plan.shares_weights and (obstacle := sharing_obstacle(model, predictor.config)):
        work = replace(work, sharing_obstacle=obstacle)
        engine_plan = _engine_plan(work, plan_generation(work, plan.memory, plan.machine))
        log(f"vLLM keeps a copy of the weights, since {obstacle}.")
    if not replicas and not engine_plan.shares_weights:
        predictor.start_on_all_ranks(engine_plan, stop.check_across_ranks, ranks)

    # The learners and the algorithm.
    pools = migrations.value_head_pools(config, start.checkpoint)
    models = build_models(config, given, model, task.tokenizer, learner_settings, pools)
    for reward in task.rewards.with_models:
        load_reward_model(reward, learner_settings)
    for judge in task.rewards.self_judges:
        assert models.starting_policy
        judge.use(models.starting_policy, ranks)
    if engine_plan.shares_weights:  # only now has ZeRO put the weights where they stay
        on_device = models.training_state(config, task.reward_models, version=None)
        predictor.start_on_all_ranks(engine_plan, stop.check_across_ranks, ranks, on_device)
    algorithm = PolicyGradient(
        config,
        group_advantage=task.group_advantage,
        surrogate=task.loss,
        reward_weights=task.rewards.weights,
        engine_applies_temperature=sampling.is_reproducible,
        policy=models.policy,
        critic=models.critic,
        reference=models.reference,
        teacher=models.teacher,
        ranks=ranks,
    )

    # The rollout worker.
    prompts = PromptSampler(config, task.train, task.chooser, start.data_start)
    scorer = GroupScorer(config, task.rewards, len(task.train), stop, ranks)
    saved = read_rollouts(start.checkpoint if ranks.rank == 0 else None, start.steps_done, sampled_under(config, task))
    policy = models.policy
    rollout: RolloutWorker
    if replicas:
        weights = policy.weights(version=start.steps_done)
        rollout = DedicatedWorker(prompts, scorer, replicas, policy, weights, task.tokenizer, saved, ranks)
    else:
        # Under dynamic sampling the rewards run inside the guard, so it must leave their models on the device.
        training = models.training_state(config, [] if config.algo.refills else task.reward_models, start.steps_done)
        how = RolloutSettings(config.rollout.samples, sampling, True, task.episodes, stop)
        rollout = ColocatedWorker(prompts, how, scorer, training, predictor, policy, saved, ranks)

    evaluate = partial(evaluate_samples_across_ranks, config, rollout, models, sampling, ranks)
    updater = Updater(config, models.learners, stop)
    return TrainingRun(
        config, task, folder, start, ranks, stop, models, updater, predictor, rollout, algorithm, evaluate
    )


def _rl_workload(config: Config, given: GivenModel, task: RLTask) -> Workload:
    dtype, architecture = resolve_dtype(config.model.dtype), given.model and given.architecture(config)
    work = workload_of(config, dtype, task.prompt_tokens, architecture=architecture)
    if config.algo.replay_experts is True and not work.has_experts:
        raise UserError(
            "algo.replay_experts is set, but the model is not a mixture of experts that transformers stacks in one "
            "tensor. Remove the key."
        )
    has_agent = any(episodes.code.has_agent for episodes in task.episodes.values())  # perhaps not from the config
    return replace(work, has_agent=has_agent, images=task.most_images)


def _build_supervised_run(
    config: Config,
    given: GivenModel,
    task: SupervisedTask,
    folder: RunFolder,
    start: ResumePoint,
    stop: StopRequest,
    ranks: Ranks,
) -> TrainingRun:
    """Builds a run of sft, reward-model or dpo. No engine starts, unless the user's own code enters a guard."""
    dtype, train = resolve_dtype(config.model.dtype), task.train
    _show_rows(config, task, folder, start, ranks)
    length = min(2 * task.max_length, task.limit) if config.algo.loss == "kto" else task.max_length  # see kto.py
    work = workload_of(config, dtype, length, architecture=given.model and given.architecture(config))
    work = replace(work, images=task.most_images, mean_example_tokens=train.tokens / len(train))
    plan = _plan_across_ranks(work, folder, start.progress, ranks)
    learner_settings = _learner_settings(config, work, plan, folder, stop, ranks)
    model = load_policy_for_learner(config, given, learner_settings, task.processor)
    if config.algo.name == "reward_model":
        _note_how_it_reads(model, task)
    else:
        _note_ends(model, task.tokenizer, train.other_end_ids)
    predictor = GuardState.of(model).predictors[id(model)] = Predictor(model, task.tokenizer)

    models = build_models(config, given, model, task.tokenizer, learner_settings)
    algorithm: Supervised
    if models.reference and config.algo.loss == "kto":
        algorithm = Kto(config.algo, models.policy, models.reference, task.limit, ranks)
    elif config.algo.name == "dpo":
        algorithm = Dpo(config.algo, models.reference, ranks)
    else:
        algorithm = BradleyTerry(ranks) if config.algo.name == "reward_model" else Sft(ranks)
    loader = ExampleLoader(config, train, ranks, start.data_start)
    evaluate = partial(evaluate_examples_across_ranks, loader, algorithm, models.policy)
    updater = Updater(config, models.learners, stop)
    return TrainingRun(
        config, task, folder, start, ranks, stop, models, updater, predictor, loader, algorithm, evaluate
    )


def _show_rows(
    config: Config, task: RLTask | SupervisedTask, folder: RunFolder, start: ResumePoint, ranks: Ranks
) -> None:
    if ranks.rank == 0:
        rows = previews(task.train, task.tokenizer, is_scored=config.algo.name == "reward_model")
        folder.note(previews=[row | {"text": redacted(row["text"])} for row in rows])
        if start.steps_done == start.data_start:
            log(f"{rows[0]['row']}, as the model reads it. What is in «» is trained.\n{indent(rows[0]['text'], '  ')}")


def _note_ends(model: Model, tokenizer: Tokenizer, ends: Collection[int]) -> None:
    """Adds a template's end tokens to the model's, so that the saved model stops where it was trained to."""
    listed = listed_ends(model, tokenizer)
    if new_ends := set(ends) - set(listed):
        log(f"The model will also stop at {tokenizer.decode(sorted(new_ends))}, which ends a reply.")
        also_end_at(model, {*listed, *new_ends})


def _note_how_it_reads(model: Model, task: SupervisedTask) -> None:
    """Notes in a reward model's config how it reads a text. transformers needs the padding to find the last token."""
    architecture, tokenizer = base_model(model).config, task.tokenizer
    setattr(architecture, reward_text.CONFIG_KEY, task.reward_input._asdict())
    tokenizer.pad_token_id = architecture.get_text_config().pad_token_id = reward_text.padding_id(tokenizer)


def _learner_settings(
    config: Config, work: Workload, plan: Plan, folder: RunFolder, stop: StopRequest, ranks: Ranks
) -> LearnerSettings:
    learner_settings = LearnerSettings(
        mesh=Mesh.of(ranks, plan.memory),
        memory=plan.memory,
        dtype=work.dtype,
        max_length=work.max_length,
        temperature=config.rollout.temperature,
        compiles=should_compile_pass(work, plan.machine),
        optimizer=config.train.optimizer,
        seed=config.seed,
        user_deepspeed=user_config(config.train, work.dtype),
        stop=stop,
    )
    if config.train.deepspeed:
        check_config(learner_settings.deepspeed_config())
    log(f"Loading {config.model.path} in {str(work.dtype).removeprefix('torch.')}. Libraries log to {folder.log}")
    return learner_settings


def _engine_plan(work: Workload, plan: Plan) -> EnginePlan:
    rollout = work.config.rollout
    return EnginePlan(
        length=work.max_length,
        tempered_logprobs=training_sampling(work.config, eos_ids=()).is_reproducible,
        memory=plan.memory,
        samples=work.groups_per_replica(plan.machine.ranks) * rollout.samples,
        may_stay_awake=plan.engine_stays_awake or rollout.dedicated_ranks > 0,
        compiles_on_cpu=should_compile_cpu_engine(work, plan.machine),
        images=work.images,
        records_experts=work.has_experts and work.config.algo.replay_experts,
        records_mask=work.config.replays_mask,
        records_top=training_sampling(work.config, eos_ids=()).records_top,
        shares_weights=plan.memory.shares_weights,
    )


def _plan_across_ranks(work: Workload, folder: RunFolder, resumed: Progress | None, ranks: Ranks) -> Plan:
    if fault := driver_fault():
        warn(fault)
    earlier_memory = resumed.memory_plan_for(ranks.size) if resumed else None
    plan = make_plan(work, machine_across_ranks(ranks), earlier_memory)
    chosen = " ".join(settings(plan.memory, generates=not work.config.trains_on_examples))
    log(f"Memory: about {plan.device_bytes / 1e9:.1f} GB a rank, with {chosen}")
    if ranks.rank == 0:
        folder.note(memory={name: phase.device_gb for name, phase in plan.phases.items()}, has_experts=work.has_experts)
    if not plan.fits:
        warn(f"this run is not expected to fit: {advice(work, plan)}")
    return plan
