"""`rlhf serve`: starts the model, the engine and the HTTP server, and then runs rounds of jobs until it is stopped.

Rank 0 answers the clients on a thread of its own. Its main thread takes each round from there, and sends it to the
other ranks.
"""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn

from rlhf.config.schema import Config, EngineConfig, ServeConfig
from rlhf.data.special_tokens import eos_ids
from rlhf.distributed import groups
from rlhf.distributed.driver import driver_fault
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import Stopped, StopRequest, raise_on_all_ranks
from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.errors import UserError
from rlhf.inference.select import check_engine_settings
from rlhf.inference.vllm_options import DEFAULT_MAX_LENGTH
from rlhf.learner.multi_lora import MultiLoraLearner
from rlhf.learner.runner import LearnerSettings
from rlhf.models.load import (
    context_length,
    load_causal_config,
    load_model,
    load_policy_tokenizer,
    policy_class,
    resolve_dtype,
)
from rlhf.serve.api import Api
from rlhf.serve.clients import Snapshots
from rlhf.serve.http import application
from rlhf.serve.jobs import Round
from rlhf.serve.sampler import Sampler
from rlhf.serve.scheduler import FIRST_SLOT_RANK, Scheduler
from rlhf.serve.sessions import Sessions
from rlhf.serve.store import Store
from rlhf.serve.wire import ModelLimits
from rlhf.serve.worker import Results, Worker
from rlhf.tracking.folder import lock_file
from rlhf.types import Architecture, MemoryPlan
from rlhf.utils.console import log, noise_to, terminal, warn

_KEEP_ALIVE_SECONDS = 3600  # a connection that closes just as it is reused would cost the client a retry
_SECONDS_BETWEEN_EXPIRIES = 600
_SECONDS_TO_STOP = 5
_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 16384}  # enough to keep the device busy, so more would only take memory

NextRound = Callable[[Results], Round]


def serve(config: Config) -> None:
    ranks, output = groups.initialize(config.cluster), Path(config.output or "runs/serve").expanduser()
    stop = StopRequest()
    with ExitStack() as stack:
        architecture, context = _check(config)
        with raise_on_all_ranks(ranks):
            if ranks.rank == 0:
                listening = stack.enter_context(_listening_socket(config.serve))
                if (output / "run.json").exists():
                    raise UserError(f"output: '{output}' holds a training run. Choose another folder.")
                stack.enter_context(lock_file(output / ".lock", output))
        stack.enter_context(noise_to(output / "logs" / f"rank-{ranks.rank}.log"))
        log(f"Loading {config.model.path}. Libraries log to {output / 'logs'}")
        tokenizer = load_policy_tokenizer(config, [config.model.path])
        learner = _load_learner(config, architecture, context, stop, ranks)
        engine = EngineConfig(**config.rollout.model_dump(include=set(EngineConfig.model_fields)))
        sampler = Sampler(learner, tokenizer, engine, config.serve.adapter_slots, ranks)
        sampler.make_slots(FIRST_SLOT_RANK)
        store, snapshots = Store(output, config.model), Snapshots(output / ".snapshots" / str(ranks.rank))
        stack.callback(snapshots.clear)
        worker = Worker(learner, sampler, store, snapshots, ranks)

        stack.enter_context(stop.listening())
        next_round = None
        if ranks.rank == 0:
            store.recover()
            limits = ModelLimits(architecture.get_text_config().vocab_size, context, eos_ids(learner.model, tokenizer))
            next_round = stack.enter_context(_serving(config, store, limits, listening))
        with suppress(Stopped), one_thread_on_gpu():
            _run_rounds(worker, next_round, stop, ranks)
        log("Stopped. What the clients saved is kept.")


def _run_rounds(worker: Worker, next_round: NextRound | None, stop: StopRequest, ranks: Ranks) -> None:
    results: Results = {}
    while True:
        order = ranks.broadcast_object(next_round(results) if next_round else None)
        assert order is not None
        stop.check_across_ranks(ranks)
        results = worker.run(order)


def _check(config: Config) -> tuple[Architecture, int]:
    """Refuses what can be seen to be wrong before the model loads. Returns its config, and the context to serve."""
    model, asked = config.model, config.serve.context
    if not model.path:
        raise UserError("model.path is required. Set it to the hub id or folder of the model to serve.")
    if model.dtype == "float16":
        raise UserError("model.dtype=float16 is for batch jobs only. Serve the model in bfloat16 or float32.")
    if config.rollout.engine == "deepspeed":
        raise UserError("The deepspeed engine is for batch jobs only. Set rollout.engine to vllm or hf.")
    if "max_model_len" in config.rollout.vllm:
        raise UserError("rollout.vllm.max_model_len follows from serve.context. Set that in its place.")
    check_engine_settings(config.rollout)
    architecture = load_causal_config("model.path", model.path, model.trust_remote_code, model.revision)
    longest = context_length(architecture)
    if asked and longest and asked > longest:
        raise UserError(f"serve.context is {asked}, but the model's context is {longest} tokens.")
    if fault := driver_fault():
        warn(fault)
    return architecture, asked or min(DEFAULT_MAX_LENGTH, longest or DEFAULT_MAX_LENGTH)


def _listening_socket(config: ServeConfig) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        if not config.host:  # to a socket, that means every address
            raise OSError("the host is empty")
        listening = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise UserError(
            f"Cannot listen on '{config.host}', port {config.port}: {error}. Change serve.host or serve.port."
        ) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def _load_learner(
    config: Config, architecture: Architecture, context: int, stop: StopRequest, ranks: Ranks
) -> MultiLoraLearner:
    keys, train, dtype = config.model, config.train, resolve_dtype(config.model.dtype)
    model = load_model(
        policy_class(architecture), "model.path", keys.path, dtype, keys.trust_remote_code, revision=keys.revision
    )
    # A pass that runs out of memory takes smaller micro-batches by itself, and then recomputes its activations.
    tokens = train.micro_batch_tokens
    if tokens == "auto":
        tokens = _MICRO_BATCH_TOKENS[groups.device().type]
    memory = MemoryPlan(0, tokens, gradient_checkpointing=train.gradient_checkpointing is True)
    mesh = Mesh.of(ranks, memory)
    settings = LearnerSettings(mesh, memory, dtype, context, 1.0, compiles=False, optimizer="adamw", stop=stop)
    return MultiLoraLearner(model, settings)


@contextmanager
def _serving(config: Config, store: Store, limits: ModelLimits, listening: socket.socket) -> Iterator[NextRound]:
    """Answers the clients on another thread, and yields the function that waits for the next round."""
    key = config.serve.api_key or f"tml-{secrets.token_urlsafe(24)}"
    scheduler = Scheduler()
    sessions = Sessions(scheduler, config.serve.session_timeout)
    api = Api(scheduler, sessions, store, limits, config.model.tokenizer or store.base_model)
    options = uvicorn.Config(
        application(api, key),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server, loop = uvicorn.Server(options), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listening])], daemon=True)
    thread.start()
    next_expiry = 0.0

    async def next_round(results: Results) -> Round:
        sessions.end_silent()
        return await scheduler.next_round(results)

    def wait_for_round(results: Results) -> Round:
        nonlocal next_expiry
        if time.monotonic() > next_expiry:
            store.delete_expired()
            next_expiry = time.monotonic() + _SECONDS_BETWEEN_EXPIRIES
        return asyncio.run_coroutine_threadsafe(next_round(results), loop).result()

    host, port = listening.getsockname()[:2]
    log(f"Serving {store.base_model}, with a context of {limits.context} tokens. In a client's shell, set:")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    shown_key = "" if config.serve.api_key else f" TINKER_API_KEY={key}"
    print(f"export TINKER_BASE_URL={url}{shown_key}", file=terminal().file, flush=True)  # `log` would hide the key
    try:
        yield wait_for_round
    finally:
        server.should_exit = server.force_exit = True  # without waiting for the clients' polls
        thread.join(_SECONDS_TO_STOP)  # it closes the socket, which must still be open
