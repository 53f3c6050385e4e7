"""The check of a sync when a step's samples are stale, and so cannot show whether the engine's weights are right.

Each engine and the trainer score the same few texts at the same version. They are samples of the policy, since on any
other text the rounding of bfloat16 grows as the policy sharpens.
"""

import statistics
from collections.abc import Mapping, Sequence

import torch

from rlhf.distributed.ranks import Ranks
from rlhf.inference.interface import Engine, ScoreRequest
from rlhf.inference.predictor import Predictor
from rlhf.inference.probe import check_mismatch, probe_ids
from rlhf.learner.outputs import LogprobModel
from rlhf.types import Group, Images, Model, Tokenizer, Trajectory, trajectories_of

_WANTED_ACTIONS = 64
_MIN_ACTIONS = 16  # with fewer, one token's rounding could pass the limit, which is for a mean
_USUAL_TOKENS, _MAX_TOKENS = 256, 2048  # with the prompts. A probe grows past the first only to reach _MIN_ACTIONS.


class ColocatedProbe:
    """The check on ranks that both generate and train. The engine scores inside the guard, and the trainer after it."""

    def __init__(
        self, predictor: Predictor, policy: LogprobModel, temperature: float, gap: float, ranks: Ranks
    ) -> None:
        self._predictor, self._policy, self._temperature, self._ranks = predictor, policy, temperature, ranks
        self.gap = gap  # at the latest sync
        self._texts: list[Trajectory] = []  # from a step's sync until its check
        self._engine_logprobs: list[float] = []
        self._limit = 0.0

    def ask_engine_across_ranks(self, groups: Sequence[Group]) -> None:
        """Has each engine score some of these samples. The rounds of a step share one sync, and so one probe."""
        if not self._texts:
            engine, model, tokenizer = self._predictor.engine, self._predictor.model, self._predictor.tokenizer
            fixed = fixed_probe(model, tokenizer, engine.max_length)
            self._texts = choose_across_ranks(groups, fixed, engine.max_length, self._ranks)
            self._engine_logprobs, self._limit = engine_logprobs(engine, self._texts), engine.max_logprob_gap

    def check_across_ranks(self, version: int) -> None:
        """Raises `SyncError` if any engine disagrees with the trainer. A step with no sync has nothing to check."""
        texts, self._texts = self._texts, []
        if texts:
            own = trainer_logprobs_across_ranks(self._policy, texts, self._temperature)
            trainer_logprobs = self._ranks.broadcast_object(own)  # so that all ranks reach one verdict
            ranks, size = self._ranks, self._predictor.replica.size
            gap = _mismatch(self._engine_logprobs, trainer_logprobs)
            if failed := ranks.all_reduce_first(None if gap <= self._limit else (gap, ranks.rank // size)):
                _check(failed[0], self._limit, failed[1] if ranks.size > size else None, version)
            self.gap = ranks.all_reduce_sums({"gap": gap})["gap"] / ranks.size


def choose_across_ranks(
    groups: Sequence[Group], fixed: list[Trajectory], max_length: int | None, ranks: Ranks
) -> list[Trajectory]:
    """Samples of the first rank that has any, and `fixed` too if those have too few actions."""
    probe = ranks.all_reduce_first(_first_actions(groups, max_length)) or []
    return probe if sum(text.action_count for text in probe) >= _MIN_ACTIONS else probe + fixed


def _first_actions(groups: Sequence[Group], max_length: int | None) -> list[Trajectory]:
    """Returns the first actions of the samples that have the shortest prompts."""
    trajectories = trajectories_of(sample for group in groups for sample in group.samples)
    probe, actions, tokens = [], 0, 0
    for trajectory in sorted(trajectories, key=lambda trajectory: len(trajectory.prompt_ids)):
        if actions >= _WANTED_ACTIONS or tokens >= (_USUAL_TOKENS if actions >= _MIN_ACTIONS else _MAX_TOKENS):
            break
        length = min([*trajectory.action_mask, False].index(False), _WANTED_ACTIONS)  # of its first turn
        if max_length:
            length = min(length, max_length - len(trajectory.prompt_ids) - 1)  # to score a text, vLLM samples a token
        if length > 0:
            probe.append(_scored_text(trajectory.prompt_ids, trajectory.response_ids[:length], trajectory.images))
            actions += length
            tokens += len(trajectory.prompt_ids) + length
    return probe


def fixed_probe(model: Model, tokenizer: Tokenizer, max_length: int | None) -> list[Trajectory]:
    ids = probe_ids(model, tokenizer, max_length)
    return [_scored_text(ids[:1], ids[1:])]


def _scored_text(prompt_ids: list[int], scored_ids: list[int], images: Images | None = None) -> Trajectory:
    return Trajectory(prompt_ids, scored_ids, [True] * len(scored_ids), [], "length", images=images)


def engine_logprobs(engine: Engine, probe: Sequence[Trajectory]) -> list[float]:
    texts = [ScoreRequest(text.prompt_ids + text.response_ids, len(text.prompt_ids), text.images) for text in probe]
    return [logprob for of_text in engine.score(texts) for logprob in of_text]


def trainer_logprobs_across_ranks(policy: LogprobModel, probe: Sequence[Trajectory], temperature: float) -> list[float]:
    """Scores the probe at temperature 1, as the engine does.

    The pass is given the run's own, for which it was compiled.
    """
    return torch.cat([outputs.raw_logprobs for outputs in policy.forward(probe, temperature)]).tolist()


def checked_mismatch(
    of_replicas: Mapping[int, list[float]], trainer_logprobs: list[float], limit: float, version: int
) -> float:
    """The mean gap. Raises `SyncError` if any one replica's is over the limit."""
    gaps = {replica: _mismatch(logprobs, trainer_logprobs) for replica, logprobs in sorted(of_replicas.items())}
    for replica, gap in gaps.items():
        _check(gap, limit, replica if len(gaps) > 1 else None, version)
    return statistics.fmean(gaps.values())


def _mismatch(engine_logprobs: list[float], trainer_logprobs: list[float]) -> float:
    return statistics.fmean(abs(ours - theirs) for ours, theirs in zip(trainer_logprobs, engine_logprobs, strict=True))


def _check(gap: float, limit: float, replica: int | None, version: int) -> None:
    which = "" if replica is None else f" on replica {replica}"
    check_mismatch(gap, limit, f"on the probe{which}, with the weights after step {version}")
