"""Running a job's chunks: in this process, over torchrun's ranks, or on Ray."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rlhf.batch.chunks import Result, Work, Worker
from rlhf.batch.served import BrokenWeights, Weights
from rlhf.console import say, terminal, warn
from rlhf.dist import groups
from rlhf.dist.driver import driver_fault

Done = tuple[Weights | None, list[Result] | BrokenWeights]


def run_work(work: Work, make_worker: Callable[[], Worker], rows: int) -> Iterator[Done]:
    """In input order, on rank 0. A model that proves broken gives its error once, and nothing more."""
    if not work.remaining:
        return
    if work.config.ray.workers:
        from rlhf.batch.on_ray import on_ray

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


def _on_ranks(work: Work, make_worker: Callable[[], Worker]) -> Generator[Done, None, None]:
    groups.initialize(work.config.cluster)
    if old_driver := driver_fault():
        warn(old_driver)
    size = work.config.rollout.tensor_parallel
    group, replicas, broken = groups.tensor_parallel_group(size), groups.world_size() // size, set()
    with groups.bind(group):
        worker = make_worker()
    for chunk in work.chunks(groups.device().type == "cuda", replicas):
        if chunk.weights in broken:
            continue
        own: list[Result] | BrokenWeights
        try:
            with groups.bind(group):
                own = worker(chunk.share(groups.rank() // size, replicas))
        except BrokenWeights as error:
            own = error
        if fault := groups.first_of_any(own if isinstance(own, BrokenWeights) else None):
            broken.add(chunk.weights)
            if groups.rank() == 0:
                yield chunk.weights, fault
            continue
        shares = groups.gather(own if groups.rank() % size == 0 else None)[::size]
        if groups.rank() == 0:
            yield chunk.weights, [shares[index % replicas][index // replicas] for index in range(len(chunk.items))]  # type: ignore[index]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    columns = TextColumn("rows"), BarColumn(bar_width=30), MofNCompleteColumn(), TimeRemainingColumn()
    is_live = terminal().is_terminal and groups.rank() == 0
    bar = Progress(*columns, console=terminal(), disable=not is_live, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=total)

    def advance(count: int) -> None:
        bar.advance(task, count)
        if count and not is_live:
            say(f"{bar.tasks[0].completed}/{total} rows")

    with bar if is_live else nullcontext():
        yield advance
