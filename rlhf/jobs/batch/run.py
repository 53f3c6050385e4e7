"""Running a job's chunks: in this process, over torchrun's ranks, or on Ray."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rlhf.distributed import groups
from rlhf.distributed.driver import driver_fault
from rlhf.distributed.public import public_collectives_span
from rlhf.distributed.ranks import Ranks
from rlhf.errors import BrokenWeights
from rlhf.jobs.batch.chunks import Result, Work, Worker
from rlhf.types import ModelFiles
from rlhf.utils.console import log, terminal, warn

Done = tuple[ModelFiles | None, list[Result] | BrokenWeights]


def run_work(work: Work, make_worker: Callable[[Ranks], Worker], rows: int) -> Iterator[Done]:
    """Yields the results in input order, on rank 0.

    A model that proves broken gives its error once, and nothing more.
    """
    if not work.remaining:
        return
    if work.config.ray.workers:
        from rlhf.jobs.batch.on_ray import on_ray

        stream = on_ray(work, make_worker)
    else:
        stream = _on_ranks(work, make_worker)
    broken = set()
    with closing(stream), _progress(sum(rows - done for _, done in work.remaining)) as advance:
        for weights, results in stream:
            if weights in broken:
                continue
            if isinstance(results, BrokenWeights):
                broken.add(weights)
            yield weights, results
            advance(0 if isinstance(results, BrokenWeights) else len(results))


def _on_ranks(work: Work, make_worker: Callable[[Ranks], Worker]) -> Generator[Done, None, None]:
    world = groups.initialize(work.config.cluster)
    if old_driver := driver_fault():
        warn(old_driver)
    replica = groups.split_into_replicas(world, work.config.rollout.tensor_parallel)
    with public_collectives_span(replica):  # a reward function may use them
        worker = make_worker(replica)
    with closing(worker):
        yield from _chunks_across_ranks(work, worker, world, replica)


def _chunks_across_ranks(work: Work, worker: Worker, world: Ranks, replica: Ranks) -> Iterator[Done]:
    replica_count, broken = world.size // replica.size, set()
    for chunk in work.chunks(groups.device().type == "cuda", replica_count):
        if chunk.weights in broken:
            continue
        own: list[Result] = []
        own_fault = None
        try:
            with public_collectives_span(replica):
                own = worker(chunk.share(world.rank // replica.size, replica_count))
        except BrokenWeights as error:
            own_fault = error
        if fault := world.all_reduce_first(own_fault):
            broken.add(chunk.weights)
            if world.rank == 0:
                yield chunk.weights, fault
            continue
        by_replica = world.gather(own if replica.rank == 0 else [])[:: replica.size]
        if world.rank == 0:
            in_order = [by_replica[index % replica_count][index // replica_count] for index in range(len(chunk.items))]
            yield chunk.weights, in_order


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    columns = TextColumn("rows"), BarColumn(bar_width=30), MofNCompleteColumn(), TimeRemainingColumn()
    is_live = terminal().is_terminal and groups.rank() == 0
    bar = Progress(*columns, console=terminal(), disable=not is_live, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=total)

    def advance(count: int) -> None:
        bar.advance(task, count)
        if count and not is_live:
            log(f"{bar.tasks[0].completed}/{total} rows")

    with bar if is_live else nullcontext():
        yield advance
