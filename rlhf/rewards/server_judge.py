"""A judge behind an OpenAI-compatible server."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rlhf.config.schema import RewardConfig
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.final_answer import without_reasoning
from rlhf.rewards.http import BadReply, JsonServer
from rlhf.rewards.judge import Judge, shuffled_order
from rlhf.rewards.reward import PendingScores
from rlhf.rewards.scores import Score, failed_scores, redacted_extras
from rlhf.types import Group, Prompt, Sample

_REQUESTS_AT_A_TIME = 64  # unless reward.workers is set
_BEST = 10
_MAX_VERDICT_CHARS = 100_000
_GRADE = (
    f"Give the response a score from 0 (worst) to {_BEST} (best). "
    'Answer with one JSON object, which has a short "reason" and then the "score".'
)
_COMPARE = (
    f"Compare the {{count}} responses, and give each a score from 0 (worst) to {_BEST} (best). A better response must "
    'score higher. Answer with one JSON object, which has a short "reason" and then "scores", a list of {count} '
    "numbers in the order of the responses."
)


class Verdict(NamedTuple):
    scores: list[float]  # from 0 to 1, in the order in which the judge saw the responses
    reason: str


class ServerJudge(Judge):
    """Starts on each group as the group ends. A verdict that cannot be read is asked for again, and then a failure."""

    samples_per_start = 1
    is_slow = "yes"

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config, config.judge_model or "a server")
        base = urlsplit(str(config.judge))
        path = base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._server = JsonServer("reward.judge", base._replace(path=path).geturl(), config, _REQUESTS_AT_A_TIME)

    def start(self, batch: RewardBatch) -> PendingScores:
        return self._server.loop.submit(self._score_all(batch)).result

    def close(self) -> None:
        self._server.close()

    async def _score_all(self, batch: RewardBatch) -> list[Score]:
        calls = []
        for group in batch.groups():
            if self.compares(group):
                calls.append(self._compare(group, shuffled_order(group, batch.seed)))
            else:
                calls += [self._ask(group.prompt, [sample], _GRADE) for sample in group.samples]
        return [score for scores in await asyncio.gather(*calls) for score in scores]

    async def _compare(self, group: Group, order: Sequence[int]) -> list[Score]:
        """A sample's reward is the share of the others that it beats, where a tie counts half."""
        shown = await self._ask(group.prompt, [group.samples[i] for i in order], _COMPARE.format(count=len(order)))
        values = [score.value for score in shown if score.value is not None]
        scores = {}
        for place, (index, score) in enumerate(zip(order, shown, strict=True), start=1):
            if score.value is not None:
                wins = sum(value < score.value for value in values) + (values.count(score.value) - 1) / 2
                reason = f"As response {place}: {score.extras['reason']}"
                score = Score(wins / (len(values) - 1), {"score": score.value, "reason": reason})
            scores[index] = score
        return [scores[index] for index in sorted(scores)]

    async def _ask(self, prompt: Prompt, samples: Sequence[Sample], request: str) -> list[Score]:
        config = self.config
        body: dict[str, object] = {"messages": [{"role": "user", "content": self.question(prompt, samples, request)}]}
        if config.judge_model:
            body["model"] = config.judge_model
        outcome = await self._server.ask(config.kwargs | body, partial(read_verdict, count=len(samples)))
        if outcome.failure:
            return failed_scores(self.name, outcome.failure, [prompt.row] * len(samples), config.on_error)
        assert isinstance(outcome.value, Verdict)
        return [Score(value, redacted_extras({"reason": outcome.value.reason})) for value in outcome.value.scores]


def read_verdict(body: bytes, count: int) -> Verdict:
    """Reads a chat completion. It must hold one verdict, since a second may be quoted from the response."""
    try:
        choice = json.loads(body)["choices"][0]
        text = without_reasoning(choice["message"]["content"] or "")[-_MAX_VERDICT_CHARS:]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadReply("sent a reply that is not a chat completion", body) from None
    key, said = "score" if count == 1 else "scores", text.encode(errors="replace")
    if choice.get("finish_reason") == "length":
        raise BadReply("gave a verdict that was cut off", said)
    verdicts = [found for found in _objects_in(text) if key in found]
    if not verdicts or any(verdict[key] != verdicts[0][key] for verdict in verdicts):
        raise BadReply(f'gave no single verdict in JSON with "{key}"', said)
    scores = [verdicts[0][key]] if count == 1 else verdicts[0][key]
    is_whole = isinstance(scores, list) and len(scores) == count
    if not is_whole or not all(type(score) in (int, float) and 0 <= score <= _BEST for score in scores):
        raise BadReply(f"gave a verdict without a number from 0 to {_BEST} for each response", said)
    reason = str(verdicts[0].get("reason", "")).encode(errors="replace").decode()
    return Verdict([score / _BEST for score in scores], reason)


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    """Yields the JSON objects that stand in a text, but not those inside them."""
    decoder, end = json.JSONDecoder(strict=False), 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
            yield found
        except (ValueError, RecursionError):
            end = start + 1
