"""What rank 0 knows of the clients: their sessions, the order of their requests, and the results that they poll for."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from google.protobuf.message import Message
from pydantic import BaseModel

from rlhf.errors import UserError
from rlhf.models.multi_lora import LoraSettings
from rlhf.serve import jobs
from rlhf.serve.scheduler import Scheduler
from rlhf.serve.store import StatePath

MAX_SESSIONS = 1024
MAX_TRAINING_CLIENTS = 64
MAX_SAMPLERS = 128  # of a session. Past it, the one that has been unused for longest is freed.
RESULT_SECONDS = 600  # for which a result can be fetched again
GAP_SECONDS = 30  # for which a training client's request waits for an earlier one that has not arrived

Reply: TypeAlias = BaseModel | Message
Start = Callable[[], Awaitable[Reply]]  # submits a request's jobs at once, and returns what to await for its reply


@dataclass
class ClientRecord:
    lora: LoraSettings
    metadata: jobs.Metadata
    next_number: int = 1  # the SDK numbers a training client's requests
    early: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # that wait for their turn, by number


@dataclass(frozen=True)
class SamplerRecord:
    rank: int  # of its adapter, or 1 for the base model
    path: StatePath | None = None


@dataclass
class Session:
    last_heard: float = field(default_factory=time.monotonic)
    clients: dict[str, ClientRecord] = field(default_factory=dict)
    samplers: dict[str, SamplerRecord] = field(default_factory=dict)  # the most recently used last


class Sessions:
    """The name of a training client or a sampler begins with that of its session, and a colon."""

    def __init__(self, scheduler: Scheduler, timeout: float) -> None:
        self._scheduler, self._timeout = scheduler, timeout
        self.live: dict[str, Session] = {}
        self.results: dict[str, asyncio.Task[Reply]] = {}  # by the request's id
        self.unfinished = 0

    def create(self) -> str:
        if len(self.live) >= MAX_SESSIONS:
            raise UserError(f"The server has {MAX_SESSIONS} sessions, which is its limit. Close some.")
        name = secrets.token_hex(8)
        self.live[name] = Session()
        return name

    def of(self, name: str) -> Session:
        """The session of this name, or that owns this client or sampler. It has now been heard from."""
        session = self.live.get(name.partition(":")[0])
        if session is None:
            raise UserError(
                "This session has ended: it was closed, it was silent for longer than serve.session_timeout, or the "
                "server was started again. Make a new ServiceClient, and load a saved state."
            )
        session.last_heard = time.monotonic()
        return session

    def client(self, name: str) -> ClientRecord:
        if name not in self.of(name).clients:
            raise UserError(f"The server has no training client {name!r:.80}.")
        return self.of(name).clients[name]

    def sampler(self, name: str) -> SamplerRecord:
        samplers = self.of(name).samplers
        if name not in samplers:
            raise UserError(
                f"The server has no sampling client {name!r:.80}. A session keeps the {MAX_SAMPLERS} that it used "
                "last. To keep weights for longer, call save_weights_for_sampler."
            )
        samplers[name] = samplers.pop(name)
        return samplers[name]

    async def add_client(self, job: jobs.CreateClient) -> None:
        if sum(len(session.clients) for session in self.live.values()) >= MAX_TRAINING_CLIENTS:
            raise UserError(f"The server has {MAX_TRAINING_CLIENTS} training clients, which is its limit. Close some.")
        clients = self.of(job.client).clients
        if job.client in clients:
            raise UserError("This session has a training client of that number already.")
        clients[job.client] = ClientRecord(job.lora, job.metadata)
        try:
            await self._scheduler.submit(job.client, job)
        except UserError:
            del clients[job.client]
            raise

    def add_sampler(self, job: jobs.CreateSampler, record: SamplerRecord) -> "asyncio.Future[None]":
        samplers = self.of(job.sampler).samplers
        if job.sampler in samplers:
            raise UserError("This session has a sampling client of that number already.")
        samplers[job.sampler] = record
        if len(samplers) > MAX_SAMPLERS:
            oldest = next(iter(samplers))
            del samplers[oldest]
            self._scheduler.submit(oldest, jobs.Free([oldest]))
        return self._scheduler.submit(job.source if isinstance(job.source, str) else job.sampler, job)

    def end(self, name: str) -> None:
        """Frees a session's clients and samplers, each after the jobs that it has already queued."""
        if session := self.live.pop(name, None):
            for sampler in session.samplers:
                self._scheduler.submit(sampler, jobs.Free([sampler]))
            for client in session.clients:  # whose last jobs may yet make samplers
                self._scheduler.submit(client, jobs.Free([client, *session.samplers]))

    def end_silent(self) -> None:
        for name, session in list(self.live.items()):
            if time.monotonic() - session.last_heard > self._timeout:
                self.end(name)

    def once(self, request_id: str, start: Start) -> str:
        """Starts a request unless it is a repeat, as the SDK sends after a lost reply."""
        if request_id not in self.results:
            self.results[request_id] = asyncio.create_task(_reply_of(start))
            self.results[request_id].add_done_callback(lambda task: self._note_end(request_id, task))
            self.unfinished += 1
        return request_id

    def once_in_turn(self, client: str, number: int | None, start: Start) -> str:
        """Starts a training client's request after those with lower numbers, whether they succeeded or not."""

        async def in_turn() -> Reply:
            record = self.client(client)
            if number is None or number < record.next_number:
                raise UserError(f"Request {number} of this client has no number, or came after its turn had passed.")
            if number > record.next_number:
                record.early[number] = asyncio.get_running_loop().create_future()
                while not record.early[number].done():
                    await asyncio.wait([record.early[number]], timeout=GAP_SECONDS)
                    if number == min(record.early):  # the SDK gives a number to a request that it then fails to send
                        break
                del record.early[number]
            record.next_number = number + 1
            if following := record.early.get(number + 1):
                following.set_result(None)  # it goes on only once this request's jobs are queued
            return await start()

        return self.once(f"{client}/{number}", in_turn)

    def _note_end(self, request_id: str, task: "asyncio.Task[Any]") -> None:
        self.unfinished -= 1
        if not task.cancelled():
            task.exception()  # or asyncio would log an error that no client fetched
        asyncio.get_running_loop().call_later(RESULT_SECONDS, self.results.pop, request_id)


async def _reply_of(start: Start) -> Reply:
    return await start()
