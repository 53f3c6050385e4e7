"""Worker: runs the server's rounds of jobs, on every rank alike."""

from functools import partial
from pathlib import Path

import torch

from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError
from rlhf.learner.multi_lora import MultiLoraLearner
from rlhf.models.export import write_on_all_ranks
from rlhf.models.multi_lora import new_adapter
from rlhf.serve import jobs
from rlhf.serve.clients import Snapshots, TrainingClient
from rlhf.serve.passes import PassResult, run_passes_across_ranks
from rlhf.serve.sampler import Sampler
from rlhf.serve.store import TRAINING, StatePath, Store
from rlhf.tracking.folder import writing
from rlhf.types import Adapter

Results = dict[int, object]  # by the jobs' numbers. A job that has failed has a UserError.


class Worker:
    def __init__(
        self, learner: MultiLoraLearner, sampler: Sampler, store: Store, snapshots: Snapshots, ranks: Ranks
    ) -> None:
        self._learner, self._sampler, self._ranks = learner, sampler, ranks
        self._store, self._snapshots = store, snapshots
        self._clients: dict[str, TrainingClient] = {}

    def run(self, order: jobs.Round) -> Results:
        """Returns the results of the jobs that have ended. Only rank 0's are whole."""
        self._sampler.make_slots(order.slot_rank)
        results: Results = {number: self._run_job(job) for number, job in order.jobs.items()}

        adapters = {}
        for number, owner in _owners(order).items():
            try:
                client = self._clients.get(owner)
                adapters[number] = client.adapter if client else self._snapshots.adapter_of(owner)
            except UserError as error:
                results[number] = error
        if passes := {number: job for number, job in order.passes.items() if number in adapters}:
            for number, result in run_passes_across_ranks(self._learner, passes, adapters, self._ranks).items():
                if isinstance(result, PassResult) and result.gradient is not None:
                    self._clients[passes[number].owner].add_gradient(result.gradient)
                    result = result._replace(gradient=None)
                results[number] = result
        for number, job in order.samples.items():
            if number in adapters:
                self._sampler.submit(number, job.requests, adapters[number])
        if order.advances:
            results |= self._sampler.advance()
        return results

    def _run_job(self, job: jobs.Job) -> object:
        """A job that fails on one rank has failed on all, and leaves nothing behind."""
        result, fault = None, None
        try:
            result = self._apply(job)
        except UserError as error:
            fault = UserError(*error.args)  # without the traceback, which holds the job's tensors
        except torch.OutOfMemoryError:
            if not isinstance(job, jobs.CreateClient | jobs.CreateSampler):
                raise
            fault = UserError("The server has no memory for another adapter. Close a client, or lower the rank.")
        if fault := self._ranks.all_reduce_first(fault):
            if isinstance(job, jobs.CreateClient | jobs.CreateSampler):
                self._free(job.client if isinstance(job, jobs.CreateClient) else job.sampler)
            return fault
        return result

    def _apply(self, job: jobs.Job) -> object:
        match job:
            case jobs.CreateClient():
                self._clients[job.client] = self._new_client(job)
            case jobs.OptimStep():
                return self._client(job.client).optim_step(job.settings)
            case jobs.CreateSampler():
                self._snapshots.take(job.sampler, self._adapter_at(job.source))
            case jobs.Save() if self._ranks.rank == 0:
                self._save(job)
            case jobs.Delete() if self._ranks.rank == 0:
                with writing(self._store.folder(job.path)):
                    self._store.delete(job.path)
            case jobs.Free():
                for owner in job.owners:
                    self._free(owner)
                torch.cuda.empty_cache()
        return None

    def _client(self, name: str) -> TrainingClient:
        if name not in self._clients:
            raise UserError("This training client could not be made, or has been freed.")
        return self._clients[name]

    def _free(self, owner: str) -> None:
        self._clients.pop(owner, None)
        self._snapshots.free(owner)

    def _new_client(self, job: jobs.CreateClient) -> TrainingClient:
        adapter = self._adapter_at(job.state, job.client) or new_adapter(
            self._learner.model, job.client, job.lora, job.seed
        )
        client = TrainingClient(adapter, job.lora, job.metadata)
        if job.state and job.with_optimizer:
            updates = self._store.describe(job.state).facts["updates"]
            client.load_moments(partial(self._store.read, job.state, adapter), updates)
        return client

    def _adapter_at(self, source: str | StatePath | None, name: str = "") -> Adapter | None:
        """A training client's live adapter, or a saved one under a new name."""
        if not isinstance(source, StatePath):
            return None if source is None else self._client(source).adapter
        adapter = new_adapter(self._learner.model, name, self._store.describe_for_loading(source).lora, seed=0)
        adapter.weights.copy_(self._store.read(source, adapter))
        return adapter

    def _save(self, job: jobs.Save) -> None:
        client, folder = self._client(job.client), self._store.folder(job.path)
        if folder.exists() and not job.overwrite:
            advice = ", or pass overwrite=True" if job.path.kind == TRAINING else ""
            raise UserError(f"There is a checkpoint at {job.path} already. Choose another name{advice}.")

        def write(unfinished: Path) -> None:
            moments = client.moments() if job.path.kind == TRAINING else {}
            facts = {"updates": client.updates, "user_metadata": job.metadata, "run_metadata": client.metadata}
            self._store.write(unfinished, client.adapter, client.lora, moments, job.ttl_seconds, **facts)

        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
        write_on_all_ranks(ALONE, folder, write)


def _owners(order: jobs.Round) -> dict[int, str]:
    of_passes = {number: job.owner for number, job in order.passes.items()}
    return of_passes | {number: job.sampler for number, job in order.samples.items()}
