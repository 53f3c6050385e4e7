"""Rewards from an HTTP server that speaks OpenRLHF's protocol."""

import asyncio
import itertools
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache

import httpx

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.errors import UserError
from rlhf.rewards.calls import Outcome, plain
from rlhf.rewards.conventions import RewardBatch, openrlhf_lists
from rlhf.rewards.scores import Score, failed_scores, scores_of_batch
from rlhf.rewards.source import RewardSource

MAX_REPLY_BYTES = 64 << 20
MAX_RETRY_AFTER_SECONDS = 900
_BACKOFF_SECONDS = 0.25  # doubled before each retry
_MAX_BACKOFF_SECONDS = 8
_REQUESTS_AT_A_TIME = 4  # unless reward.workers is set


class _BadReply(Exception):
    """The message is the rest of a sentence that begins "The server ..."."""


class _OneRewardForMany(Exception):
    """The server answered several queries with a single number, so it has to be sent one query at a time."""


class ServerReward(RewardSource):
    identity = "a server"
    runs_in_other_processes = True

    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name or "server"
        self._config = config
        self._batch_size = config.batch_size
        try:
            # For messages, so without the parts of the URL that may hold a secret.
            self._address = httpx.URL(str(config.url)).copy_with(userinfo=b"", query=None, fragment=None)
        except httpx.InvalidURL:  # whose message may quote the password
            raise UserError("reward.url is not a valid address. In a password, percent-encode / ? # and @.") from None
        self._paused_until = 0.0  # set by a Retry-After header, and heeded by all requests
        self._running: Future[list[Score]] | None = None

    def __call__(self, batch: RewardBatch) -> list[Score]:
        self._running = asyncio.run_coroutine_threadsafe(self._score_all(batch), _background_loop())
        try:
            return self._running.result()
        finally:
            self.close()

    def close(self) -> None:
        if self._running:
            self._running.cancel()

    async def _score_all(self, batch: RewardBatch) -> list[Score]:
        slots = asyncio.Semaphore(self._config.workers or _REQUESTS_AT_A_TIME)
        parts = _split_into_requests(batch, self._batch_size)
        async with httpx.AsyncClient(timeout=None) as client:
            tasks = [asyncio.create_task(self._score(client, slots, part)) for part in parts]
            try:
                return [score for scores in await asyncio.gather(*tasks) for score in scores]
            except _OneRewardForMany:
                warn(f"{self._address} gave one reward for several queries, so it is now asked for one at a time.")
                self._batch_size = 1
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        return await self._score_all(batch)

    async def _score(self, client: httpx.AsyncClient, slots: asyncio.Semaphore, batch: RewardBatch) -> list[Score]:
        async with slots:
            outcome = await self._ask_with_retries(client, openrlhf_lists(batch))
        places = [prompt.row for prompt in batch.prompts]
        if outcome.failure:
            return failed_scores(self.name, outcome.failure, places, self._config.on_error)
        return scores_of_batch(self.name, outcome, places)

    async def _ask_with_retries(self, client: httpx.AsyncClient, request: dict[str, list[object]]) -> Outcome:
        timeout = self._config.timeout
        for attempt in range(self._config.retries + 1):
            backoff = min(_BACKOFF_SECONDS * 2**attempt, _MAX_BACKOFF_SECONDS) if attempt else 0
            await asyncio.sleep(backoff)
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(timeout):  # for the whole reply: httpx's timeout restarts with every byte
                    body = await _post(client, str(self._config.url), request)
                return Outcome(plain(_parse_reply(body, len(request["query"]))))
            except TimeoutError:
                fault = f"gave no whole reply within {timeout:g} s (reward.timeout)"
            except httpx.HTTPStatusError as error:
                status, wait = error.response.status_code, _retry_after(error.response)
                fault = f"answered {status} {error.response.reason_phrase}"
                if status < 500 and status not in (408, 429):  # asking again would not help
                    break
                if wait > MAX_RETRY_AFTER_SECONDS:
                    fault += f" and asks for a wait of {wait:.0f} s, over the limit of {MAX_RETRY_AFTER_SECONDS} s"
                    break
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
            except httpx.HTTPError as error:
                fault = f"could not be reached ({str(error) or type(error).__name__})"
            except _BadReply as error:
                fault = str(error)
        return Outcome(failure=f"failed: {self._address} {fault}, on try {attempt + 1}.")


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """An event loop in a separate thread, since in a notebook a loop is already running in the main thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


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


def _retry_after(response: httpx.Response) -> float:
    """The seconds to wait, from a Retry-After header that holds a number or a date. With no such header, 0."""
    header = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


async def _post(client: httpx.AsyncClient, url: str, request: dict[str, list[object]]) -> bytes:
    headers = {"content-type": "application/json"}
    body = bytearray()
    async with client.stream("POST", url, content=json.dumps(request, default=str), headers=headers) as response:
        async for part in response.raise_for_status().aiter_bytes():
            body += part
            if len(body) > MAX_REPLY_BYTES:
                raise _BadReply(f"sent more than the limit of {MAX_REPLY_BYTES} bytes")
    return bytes(body)


def _parse_reply(body: bytes, count: int) -> dict[str, object]:
    """The server's reply, with a list of `count` rewards under "rewards"."""
    try:
        reply = json.loads(body)
        rewards = reply["rewards"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _BadReply('sent a reply that is not JSON with "rewards"') from None
    if isinstance(rewards, int | float):
        if count > 1:
            raise _OneRewardForMany
        rewards = [rewards]
    are_numbers = isinstance(rewards, list) and all(isinstance(reward, int | float | None) for reward in rewards)
    if not are_numbers or len(rewards) != count:
        expected = "1 number" if count == 1 else f"{count} numbers"
        raise _BadReply(f"sent the rewards {rewards!r:.60}, which are not {expected}")
    return reply | {"rewards": rewards}
