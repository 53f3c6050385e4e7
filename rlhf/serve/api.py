"""Api: Tinker's calls. Each checks its request and queues its jobs. A slow one returns a future to poll."""

import asyncio
import math
import os
import secrets
from contextlib import suppress
from datetime import UTC, datetime

from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from rlhf.errors import UserError
from rlhf.models.multi_lora import LoraSettings
from rlhf.serve import jobs, wire
from rlhf.serve.scheduler import Scheduler
from rlhf.serve.sessions import Reply, SamplerRecord, Sessions, Start
from rlhf.serve.store import SAMPLER, TRAINING, SavedState, StatePath, Store
from rlhf.utils.seeds import derive_seed

MAX_METADATA_CHARACTERS = 65_536
_TTL_SECONDS = range(3600, 10 * 366 * 86400)  # as in Tinker
_SAMPLER_SECONDS = 30  # after which a sampler is given out before it is ready, since the SDK would stop waiting
Future = types.UntypedAPIFuture


class Api:
    def __init__(
        self, scheduler: Scheduler, sessions: Sessions, store: Store, limits: wire.ModelLimits, tokenizer: str
    ) -> None:
        self._scheduler, self.sessions, self._store = scheduler, sessions, store
        self._limits, self._tokenizer = limits, tokenizer

    # Training

    def create_model(self, request: types.CreateModelRequest) -> Future:
        client = _client_name(request.session_id, request.model_seq_id)

        async def start() -> Reply:
            self._check_model(request.base_model, request.optimizer_config)
            lora, seed = wire.lora_settings(request.lora_config), request.lora_config and request.lora_config.seed
            seed = secrets.randbits(63) if seed is None else derive_seed(str(seed))
            await self.sessions.add_client(jobs.CreateClient(client, lora, seed, _metadata(request.user_metadata)))
            return types.CreateModelResponse(model_id=client)

        return Future(request_id=self.sessions.once(client, start), model_id=client)

    def load_weights(self, request: types.LoadWeightsRequest) -> Future:
        client = _client_name(request.session_id, request.model_seq_id)

        async def start() -> Reply:
            self._check_model(request.base_model, request.optimizer_config)
            state = self._store.describe_for_loading(StatePath.parse(request.path))
            if request.optimizer and state.path.kind != TRAINING:
                raise UserError(f"{state.path} has no optimizer's state. Only save_state saves one.")
            metadata = _metadata(request.user_metadata)
            await self.sessions.add_client(
                jobs.CreateClient(client, state.lora, 0, metadata, state.path, request.optimizer)
            )
            return types.LoadWeightsResponse(path=request.path, model_id=client)

        return Future(request_id=self.sessions.once(client, start), model_id=client)

    def get_info(self, request: types.GetInfoRequest) -> types.GetInfoResponse:
        model, rank = self._store.base_model, self.sessions.client(request.model_id).lora.rank
        data = types.ModelData(model_name=model, tokenizer_id=self._tokenizer)
        return types.GetInfoResponse(
            model_data=data, model_id=request.model_id, is_lora=True, lora_rank=rank, model_name=model
        )

    def forward_backward(self, request: proto.ForwardBackwardRequest) -> Future:
        async def start() -> Reply:
            result = await self._scheduler.submit(request.model_id, wire.training_pass(request, self._limits))
            return wire.pass_output(result.logprobs, result.loss)

        return self._in_turn(request.model_id, request.seq_id, start)

    def optim_step(self, request: types.OptimStepRequest) -> Future:
        async def start() -> Reply:
            job = jobs.OptimStep(request.model_id, wire.optimizer_settings(request.optim_params))
            return types.OptimStepResponse(metrics=await self._scheduler.submit(job.client, job))

        return self._in_turn(request.model_id, request.seq_id, start)

    def save_weights(self, request: types.SaveWeightsRequest) -> Future:
        async def start() -> Reply:
            return types.SaveWeightsResponse(path=await self._save(request, TRAINING, request.overwrite))

        return self._in_turn(request.model_id, request.seq_id, start)

    def save_weights_for_sampler(self, request: types.SaveWeightsForSamplerRequest) -> Future:
        async def start() -> Reply:
            if request.kind != "snapshot":
                raise UserError("This server's sampling clients are snapshots. Leave `kind` at its default.")
            if request.path is not None:
                return types.SaveWeightsForSamplerResponseInternal(path=await self._save(request, SAMPLER, False))
            client = request.model_id
            sampler = _sampler_name(client.partition(":")[0], request.sampling_session_seq_id)
            record = SamplerRecord(self.sessions.client(client).lora.rank)
            await self.sessions.add_sampler(jobs.CreateSampler(sampler, client), record)
            return types.SaveWeightsForSamplerResponseInternal(sampling_session_id=sampler)

        return self._in_turn(request.model_id, request.seq_id, start)

    def save_weights_external(self, request: types.SaveWeightsExternalRequest) -> Future:
        async def start() -> Reply:
            raise UserError("This server uploads nothing. save_state writes a PEFT adapter's folder in its output.")

        return self._in_turn(request.model_id, request.seq_id, start)

    async def _save(
        self, request: types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest, kind: str, overwrite: bool
    ) -> str:
        path = StatePath(request.model_id, kind, str(request.seq_id) if request.path is None else request.path)
        if request.ttl_seconds is not None and request.ttl_seconds not in _TTL_SECONDS:
            raise UserError("ttl_seconds must be from an hour to ten years, or None to keep the checkpoint.")
        job = jobs.Save(request.model_id, path, overwrite, request.ttl_seconds, _metadata(request.user_metadata))
        await self._scheduler.submit(job.client, job)
        return str(path)

    def _in_turn(self, client: str, number: int | None, start: Start) -> Future:
        return Future(request_id=self.sessions.once_in_turn(client, number, start), model_id=client)

    # Sampling

    async def create_sampling_session(self, request: types.CreateSamplingSessionRequest) -> Reply:
        sampler = _sampler_name(request.session_id, request.sampling_session_seq_id)
        reply = types.CreateSamplingSessionResponse(sampling_session_id=sampler)

        async def start() -> Reply:
            self._check_model(request.base_model)
            path = None if request.model_path is None else StatePath.parse(request.model_path)
            record = SamplerRecord(self._store.describe_for_loading(path).lora.rank if path else 1, path)
            await self.sessions.add_sampler(jobs.CreateSampler(sampler, path), record)
            return reply

        with suppress(TimeoutError):
            task = self.sessions.results[self.sessions.once(sampler, start)]
            await asyncio.wait_for(asyncio.shield(task), _SAMPLER_SECONDS)
        return reply

    def get_sampler(self, sampler: str) -> types.GetSamplerResponse:
        path = self.sessions.sampler(sampler).path
        return types.GetSamplerResponse(
            sampler_id=sampler, base_model=self._store.base_model, model_path=str(path) if path else None
        )

    def sample(self, request: types.SampleRequest) -> Future:
        sampler = request.sampling_session_id
        if sampler is None or request.seq_id is None:
            raise UserError("A sample needs a sampling_session_id and a seq_id. Upgrade the SDK.")
        if not 1 <= request.num_samples <= wire.MAX_SAMPLES:
            raise UserError(f"num_samples must be from 1 to {wire.MAX_SAMPLES}.")

        async def start() -> Reply:
            rank, requests = self.sessions.sampler(sampler).rank, wire.sample_requests(request, self._limits)
            prompt = requests[0].prompt_ids
            scores = await self._prompt_logprobs(sampler, prompt, request) if request.prompt_logprobs else []
            return wire.sample_response(
                await self._scheduler.submit(sampler, jobs.Sample(sampler, requests, rank)), scores
            )

        request_id = self.sessions.once(f"{sampler}/{request.seq_id}", start)
        ids = [f"{request_id}/{index}" for index in range(request.num_samples)]
        return Future(request_id=request_id, sample_sequence_ids=ids)

    async def _prompt_logprobs(self, sampler: str, prompt: list[int], request: types.SampleRequest) -> list[float]:
        """The learner scores the prompt. A token that is not scored, as the first never is, has NaN."""
        wanted = len(prompt) - 1 if request.prompt_logprobs_last_n is None else request.prompt_logprobs_last_n
        if not 0 <= wanted < len(prompt):
            raise UserError(f"prompt_logprobs_last_n must be from 1 to {len(prompt) - 1} for this prompt.")
        scores = []
        if wanted:
            result = await self._scheduler.submit(
                sampler, jobs.Pass(sampler, [jobs.Datum(prompt[:-1], prompt[1:], {})])
            )
            scores = result.logprobs[0][-wanted:].tolist()
        return [math.nan] * (len(prompt) - wanted) + scores

    # What is saved

    def capabilities(self) -> types.GetServerCapabilitiesResponse:
        model = types.SupportedModel(
            model_name=self._store.base_model, max_context_length=self._limits.context, trainable=True, sampleable=True
        )
        return types.GetServerCapabilitiesResponse(supported_models=[model])

    def weights_info(self, path: str) -> types.WeightsInfoResponse:
        _, lora, facts = self._store.describe(StatePath.parse(path))
        return types.WeightsInfoResponse(
            base_model=facts["base_model"],
            is_lora=True,
            lora_rank=lora.rank,
            train_unembed=lora.head,
            train_mlp=lora.mlp,
            train_attn=lora.attention,
        )

    def checkpoints(self, run: str) -> types.CheckpointsListResponse:
        self.training_run(run)
        return types.CheckpointsListResponse(checkpoints=list(map(_checkpoint, self._store.states(run))))

    def all_checkpoints(self, offset: int, limit: int) -> types.CheckpointsListResponse:
        states = self._store.states()[::-1]
        cursor = types.Cursor(offset=offset, limit=limit, total_count=len(states))
        page = list(map(_checkpoint, states[offset : offset + limit]))
        return types.CheckpointsListResponse(checkpoints=page, cursor=cursor)

    async def delete_checkpoint(self, run: str, kind: str, name: str) -> None:
        await self._scheduler.submit(run, jobs.Delete(StatePath(run, kind, name)))

    def training_run(self, run: str) -> types.TrainingRun:
        if found := self._training_runs(run):
            return found[0]
        raise UserError(f"The server has no training run {run!r:.80}, and no checkpoint of one.")

    def training_runs(self, offset: int, limit: int) -> types.TrainingRunsResponse:
        runs = self._training_runs(None)
        cursor = types.Cursor(offset=offset, limit=limit, total_count=len(runs))
        return types.TrainingRunsResponse(training_runs=runs[offset : offset + limit], cursor=cursor)

    def _training_runs(self, name: str | None) -> list[types.TrainingRun]:
        """The runs that are live or have saved a state, the latest first. With a `name`, only that run."""

        def described(run: str, lora: LoraSettings, model: str, time: datetime, metadata: jobs.Metadata) -> None:
            last = {state.path.kind: _checkpoint(state) for state in states if state.path.run == run}
            runs[run] = types.TrainingRun(
                training_run_id=run,
                base_model=model,
                model_owner="",
                is_lora=True,
                lora_rank=lora.rank,
                last_request_time=time,
                last_checkpoint=last.get(TRAINING),
                last_sampler_checkpoint=last.get(SAMPLER),
                user_metadata=metadata,
            )

        states, runs = self._store.states(name), dict[str, types.TrainingRun]()
        for run, (_, lora, facts) in {state.path.run: state for state in states}.items():
            described(run, lora, facts["base_model"], datetime.fromisoformat(facts["time"]), facts["run_metadata"])
        for session in self.sessions.live.values():
            for run, client in session.clients.items():
                if name in (None, run):
                    described(run, client.lora, self._store.base_model, datetime.now(UTC), client.metadata)
        return sorted(runs.values(), key=lambda run: run.last_request_time, reverse=True)

    def _check_model(self, model: str | None, optimizer: types.OptimizerConfig | None = None) -> None:
        served = self._store.base_model
        if model not in (None, served) and not (os.path.isabs(served) and _leads_to(model, served)):
            raise UserError(f"This server has the model '{served}', and not {model!r:.200}.")
        if optimizer and optimizer.type != "adamw":
            raise UserError(f"This server's only optimizer is AdamW, and not {optimizer.type!r:.40}.")


def _leads_to(path: str | None, folder: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path or "", folder)
    return False


def _client_name(session: str, number: int) -> str:
    return f"{session}:train:{number}"  # the SDK expects this form


def _sampler_name(session: str, number: int | None) -> str:
    return f"{session}:sample:{number}"


def _metadata(given: dict[str, object] | dict[str, str] | None) -> jobs.Metadata:
    if len(str(given)) > MAX_METADATA_CHARACTERS:
        raise UserError(f"user_metadata is over the limit of {MAX_METADATA_CHARACTERS} characters.")
    return None if given is None else {name: str(value) for name, value in given.items()}


def _checkpoint(state: SavedState) -> types.Checkpoint:
    return types.Checkpoint(
        checkpoint_id=f"{state.path.kind}/{state.path.name}",
        checkpoint_type="training" if state.path.kind == TRAINING else "sampler",
        tinker_path=str(state.path),
        **{name: state.facts[name] for name in ("time", "size_bytes", "user_metadata", "expires_at", "base_model")},
    )
