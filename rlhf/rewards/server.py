"""Rewards from an HTTP server that speaks OpenRLHF's protocol."""

import asyncio
import itertools
import json
from collections.abc import Iterator
from functools import partial

from rlhf.config.schema import RewardConfig
from rlhf.rewards.calls import to_builtins
from rlhf.rewards.conventions import RewardBatch, openrlhf_lists
from rlhf.rewards.http import BadReply, JsonServer
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score, failed_scores, scores_of_batch
from rlhf.utils.console import warn

_REQUESTS_AT_A_TIME = 4  # unless reward.workers is set


class _OneRewardForMany(Exception):
    """The server answered several queries with a single number, so it has to be sent one query at a time."""


class ServerReward(Reward):
    """A reward server. A request is sent as soon as reward.batch_size samples have ended."""

    identity = "a server"
    reads_any_column = True

    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name or "server"
        self._config = config
        self.samples_per_start = self._batch_size = config.batch_size
        self.is_slow = "yes"
        self._server = JsonServer("reward.url", str(config.url), config, _REQUESTS_AT_A_TIME)

    def start(self, batch: RewardBatch) -> PendingScores:
        return self._server.loop.submit(self._score_all(batch)).result

    def close(self) -> None:
        self._server.close()

    async def _score_all(self, batch: RewardBatch) -> list[Score]:
        tasks = [asyncio.create_task(self._score(part)) for part in _split_into_requests(batch, self._batch_size)]
        try:
            return [score for scores in await asyncio.gather(*tasks) for score in scores]
        except _OneRewardForMany:
            if self._batch_size > 1:
                address = self._server.address
                warn(f"{address} gave one reward for several queries, so it is now asked for one at a time.")
            self._batch_size = 1
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return await self._score_all(batch)

    async def _score(self, batch: RewardBatch) -> list[Score]:
        outcome = await self._server.ask(openrlhf_lists(batch), partial(_parse_reply, count=len(batch.samples)))
        places = [prompt.row for prompt in batch.prompts]
        if outcome.failure:
            return failed_scores(self.name, outcome.failure, places, self._config.on_error)
        return scores_of_batch(self.name, outcome, places)


def _split_into_requests(batch: RewardBatch, size: int) -> Iterator[RewardBatch]:
    """Batches of at most `size` samples. A prompt's samples stay together where they fit."""
    parts: list[list[int]] = [[]]
    for _, members in itertools.groupby(range(len(batch.samples)), key=lambda index: id(batch.prompts[index])):
        group = list(members)
        for first in range(0, len(group), size):
            piece = group[first : first + size]
            if len(parts[-1]) + len(piece) > size:
                parts.append([])
            parts[-1] += piece
    return (RewardBatch([batch.prompts[i] for i in part], [batch.samples[i] for i in part]) for part in parts)


def _parse_reply(body: bytes, count: int) -> object:
    """The server's reply, with a list of `count` rewards under "rewards"."""
    try:
        reply = json.loads(body)
        rewards = reply["rewards"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadReply('sent a reply that is not JSON with "rewards"', body) from None
    if isinstance(rewards, int | float):
        if count > 1:
            raise _OneRewardForMany
        rewards = [rewards]
    are_numbers = isinstance(rewards, list) and all(isinstance(reward, int | float | None) for reward in rewards)
    if not are_numbers or len(rewards) != count:
        expected = "1 number" if count == 1 else f"{count} numbers"
        raise BadReply(f"sent rewards that are not {expected}", body)
    return to_builtins(reply | {"rewards": rewards})
