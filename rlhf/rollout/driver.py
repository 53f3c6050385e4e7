"""The lockstep driver, which moves one replica's episodes forward a token of the engine at a time."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, cast

from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.envs.episodes import Episodes
from rlhf.errors import UserError
from rlhf.inference.interface import Engine, Finished
from rlhf.inference.requests import check_length
from rlhf.inference.text import decode_after
from rlhf.rollout.runners import EpisodeKey, Events, RequestKey, Runners
from rlhf.types import Prompt, Request, Sample, Tokenizer, Trajectory
from rlhf.utils.seeds import derive_seed

_IDLE_SECONDS = 0.05


class EngineHost(Protocol):
    """What holds a running engine: a `Predictor` beside a trainer, or an `EngineOwner` on a generating rank."""

    @property
    def engine(self) -> Engine: ...

    @property
    def replica(self) -> Ranks: ...

    @property
    def tokenizer(self) -> Tokenizer: ...


class EpisodeDriver:
    """Each episode waits either for the engine or for the user's code.

    The ranks of a replica must submit the same requests between the same two tokens, so they make the same calls here.
    """

    def __init__(self, host: EngineHost, episodes: Mapping[str, Episodes]) -> None:
        self._host = host
        # The user's code answers when it will. So only the first rank runs it, and tells the others what to submit.
        self._episode_ranks = host.replica if episodes else ALONE
        self._runner = Runners(episodes, host.tokenizer)
        self._requests: dict[RequestKey, Request] = {}  # that have not ended
        self._unsubmitted: set[RequestKey] = set()
        self.paused_tokens: dict[RequestKey, Trajectory] = {}  # for each request, its tokens up to the last pause

    @property
    def request_count(self) -> int:
        return len(self._requests)

    @property
    def is_idle(self) -> bool:
        """Whether nothing can happen until an environment answers. Ask after `step_episodes_across_replica`."""
        return not self._requests

    def start(self, key: EpisodeKey, prompt: Prompt, request: Request, sampled: Trajectory | None = None) -> None:
        """Starts an episode. With `sampled`, a single turn goes on from those tokens."""
        if self._episode_ranks.rank == 0:
            self._runner.start(key, prompt, request)
        if sampled:
            self.paused_tokens[RequestKey(key)] = sampled

    def step_episodes_across_replica(self) -> dict[EpisodeKey, Sample]:
        """Takes the episodes' new requests, and returns the episodes that have ended."""
        events: Events | UserError
        try:
            events = self._runner.events()
        except UserError as error:
            events = error
        events = self._episode_ranks.broadcast_object(events)
        if isinstance(events, UserError):
            raise events
        self._requests |= events.requests
        self._unsubmitted.update(events.requests)
        return dict(sorted(events.ended.items()))

    def step_engine(self) -> list[EpisodeKey]:
        """Returns the episodes whose requests have ended."""
        engine = self._host.engine
        for key in sorted(self._unsubmitted):
            request = _rest_of(self._requests[key], self.paused_tokens.get(key))
            check_length(engine, request)
            engine.submit(key, request)
        self._unsubmitted.clear()
        finished = _by_key(engine.advance() if self._requests else [])
        for key, trajectory in finished.items():
            self._end_request(key, trajectory)
        return [key.episode for key in finished]

    def wait_for_an_environment(self) -> None:
        """Waits only for a moment, so that the caller can still look for a reason to stop."""
        if self._episode_ranks.rank == 0:
            self._runner.wait_for_events(_IDLE_SECONDS)

    def pause(self) -> list[EpisodeKey]:
        """Empties the engine, and returns the episodes that had tokens in it. `step_engine` goes on from them."""
        has_submitted = len(self._unsubmitted) < len(self._requests)
        paused = _by_key(self._host.engine.pause() if has_submitted else [])
        for key, trajectory in paused.items():
            self.paused_tokens[key] = _joined(self.paused_tokens.get(key), trajectory)
        self._unsubmitted = set(self._requests)
        return [key.episode for key in paused]

    def cancel(self) -> None:
        self._runner.cancel()

    def _end_request(self, key: RequestKey, trajectory: Trajectory) -> None:
        stop = self._requests.pop(key).sampling.stop
        if earlier := self.paused_tokens.pop(key, None):
            trajectory = _cut_at_stop_string(_joined(earlier, trajectory), stop, self._host.tokenizer)
        if self._episode_ranks.rank == 0:
            self._runner.answer(key, trajectory)


def _by_key(finished: Finished) -> dict[RequestKey, Trajectory]:
    return {cast(RequestKey, key): trajectory for key, trajectory in finished}


def _rest_of(request: Request, sampled: Trajectory | None) -> Request:
    if sampled is None:
        return request
    count = len(sampled.response_ids)
    return replace(
        request,
        prompt_ids=request.prompt_ids + sampled.response_ids,
        sampling=replace(request.sampling, max_tokens=request.sampling.max_tokens - count),
        seed=derive_seed(request.seed, "after", count),  # the same seed would repeat the first tokens' random numbers
    )


def _joined(earlier: Trajectory | None, later: Trajectory) -> Trajectory:
    return earlier.followed_by(later) if earlier else later


def _cut_at_stop_string(trajectory: Trajectory, stop: tuple[str, ...], tokenizer: Tokenizer) -> Trajectory:
    """The engine misses a stop string that begins before a pause and ends after it."""
    ids = trajectory.response_ids

    def has_stopped(length: int) -> bool:
        text = decode_after(tokenizer, trajectory.prompt_ids, ids[:length])
        return any(string in text for string in stop)

    if not stop or not has_stopped(len(ids)):
        return trajectory
    length = bisect_left(range(len(ids) + 1), True, key=has_stopped)
    if length == len(ids) and trajectory.finish == "eos":
        return trajectory
    return trajectory.first_tokens(length, "stop")
