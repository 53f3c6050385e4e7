"""Rewards from an HTTP server that speaks OpenRLHF's protocol."""

import asyncio
import base64
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

import httpx

from rlhf.config.schema import RewardConfig
from rlhf.errors import UserError
from rlhf.rewards.calls import Outcome, is_transient_status, to_builtins
from rlhf.rewards.conventions import RewardBatch, openrlhf_lists
from rlhf.rewards.retries import with_retries
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score, failed_scores, scores_of_batch
from rlhf.sandbox.background import BackgroundLoop
from rlhf.utils.console import warn
from rlhf.utils.redact import HIDDEN, redacted

MAX_REPLY_BYTES = 64 << 20
MAX_RETRY_AFTER_SECONDS = 900
_MAX_REASON_BYTES = 64 << 10  # read from a reply that is an error
_MAX_REASON_CHARS = 500  # quoted from it
_SHORTEST_SECRET = 4
_REQUESTS_AT_A_TIME = 4  # unless reward.workers is set


class _BadReply(Exception):
    """The message is the rest of a sentence that begins "The server ...". `body` is what the server said."""

    def __init__(self, fault: str, body: bytes = b"") -> None:
        super().__init__(fault)
        self.body = body


class _ErrorStatus(_BadReply):
    """The server answered with a status other than 2xx."""

    def __init__(self, response: httpx.Response, body: bytes) -> None:
        super().__init__(f"answered {response.status_code} {response.reason_phrase}", body)
        self.response = response


class _OneRewardForMany(Exception):
    """The server answered several queries with a single number, so it has to be sent one query at a time."""


class ServerReward(Reward):
    """A reward server. A request is sent as soon as reward.batch_size samples have ended."""

    identity = "a server"

    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name or "server"
        self._config = config
        self.samples_per_start = self._batch_size = config.batch_size
        self.is_slow = "yes"
        try:
            # For messages, so without the parts of the URL that may hold a secret.
            self._address = httpx.URL(str(config.url)).copy_with(userinfo=b"", query=None, fragment=None)
        except httpx.InvalidURL:  # whose message may quote the password
            raise UserError("reward.url is not a valid address. In a password, percent-encode / ? # and @.") from None
        self._paused_until = 0.0  # set by a Retry-After header, and heeded by all requests
        self._tls = httpx.create_ssl_context()  # once, since reading the certificates is slow
        self._loop, self._free_requests = BackgroundLoop(), asyncio.Semaphore(config.workers or _REQUESTS_AT_A_TIME)

    def start(self, batch: RewardBatch) -> PendingScores:
        return self._loop.submit(self._score_all(batch)).result

    def close(self) -> None:
        self._loop.close()
        self._free_requests = asyncio.Semaphore(self._config.workers or _REQUESTS_AT_A_TIME)  # for the next loop

    async def _score_all(self, batch: RewardBatch) -> list[Score]:
        parts = _split_into_requests(batch, self._batch_size)
        async with httpx.AsyncClient(timeout=None, verify=self._tls) as client:
            tasks = [asyncio.create_task(self._score(client, part)) for part in parts]
            try:
                return [score for scores in await asyncio.gather(*tasks) for score in scores]
            except _OneRewardForMany:
                if self._batch_size > 1:
                    warn(f"{self._address} gave one reward for several queries, so it is now asked for one at a time.")
                self._batch_size = 1
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        return await self._score_all(batch)

    async def _score(self, client: httpx.AsyncClient, batch: RewardBatch) -> list[Score]:
        async with self._free_requests:
            outcome = await with_retries(partial(self._ask, client, openrlhf_lists(batch)), self._config.retries)
        places = [prompt.row for prompt in batch.prompts]
        if outcome.failure:
            return failed_scores(self.name, outcome.failure, places, self._config.on_error)
        return scores_of_batch(self.name, outcome, places)

    async def _ask(self, client: httpx.AsyncClient, request: dict[str, list[object]], attempt: int) -> Outcome:
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        timeout, said, is_transient = self._config.timeout, b"", True
        try:
            body = await _post(client, str(self._config.url), request, timeout)
            return Outcome(to_builtins(_parse_reply(body, len(request["query"]))))
        except TimeoutError:
            fault = f"gave no whole reply within {timeout:g} s (reward.timeout)"
        except _ErrorStatus as error:
            fault, said, wait = str(error), error.body, _retry_after(error.response)
            if not is_transient_status(error.response.status_code):
                is_transient = False
            elif wait > MAX_RETRY_AFTER_SECONDS:
                fault += f" and asks for a wait of {wait:.0f} s, over the limit of {MAX_RETRY_AFTER_SECONDS} s"
                is_transient = False
            else:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
        except httpx.HTTPError as error:
            fault = f"could not be reached ({str(error) or type(error).__name__})"
        except _BadReply as error:
            fault, said = str(error), error.body
        failure = f"failed: {self._address} {fault}, on try {attempt}."
        reason = _reason(said, httpx.URL(str(self._config.url)))
        return Outcome(failure=f'{failure} It said: "{reason}"' if reason else failure, is_transient=is_transient)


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


async def _post(client: httpx.AsyncClient, url: str, request: dict[str, list[object]], timeout: float) -> bytes:
    """The body of the reply. An error status is raised with as much of its body as arrives in time."""
    content, headers = json.dumps(request, default=str), {"content-type": "application/json"}
    response, body = None, bytearray()
    try:
        # The timeout is for the whole reply, where httpx's would restart with every byte.
        async with asyncio.timeout(timeout), client.stream("POST", url, content=content, headers=headers) as response:
            async for part in response.aiter_bytes():
                body += part
                if len(body) > MAX_REPLY_BYTES and response.is_success:
                    raise _BadReply(f"sent more than the limit of {MAX_REPLY_BYTES} bytes")
                if len(body) > _MAX_REASON_BYTES and not response.is_success:
                    break
    except (TimeoutError, httpx.HTTPError):
        if response is None or response.is_success:
            raise
    assert response is not None
    if not response.is_success:
        raise _ErrorStatus(response, bytes(body))
    return bytes(body)


def _reason(body: bytes, url: httpx.URL) -> str:
    """The start of what a server said, on one line. It may echo the request, so the URL's credentials are hidden."""
    text = body[:_MAX_REASON_BYTES].decode(errors="replace")
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(text), ensure_ascii=False)  # an escaped secret would not be recognised
    basic_auth = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
    parameters = [value for _, value in url.params.multi_items()]
    for secret in (basic_auth, url.query.decode(), url.password or url.username, *parameters):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = "".join(char if char.isprintable() else " " for char in redacted(text))
    text = " ".join(text.split())
    return text if len(text) <= _MAX_REASON_CHARS else f"{text[:_MAX_REASON_CHARS]}..."


def _parse_reply(body: bytes, count: int) -> dict[str, object]:
    """The server's reply, with a list of `count` rewards under "rewards"."""
    try:
        reply = json.loads(body)
        rewards = reply["rewards"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _BadReply('sent a reply that is not JSON with "rewards"', body) from None
    if isinstance(rewards, int | float):
        if count > 1:
            raise _OneRewardForMany
        rewards = [rewards]
    are_numbers = isinstance(rewards, list) and all(isinstance(reward, int | float | None) for reward in rewards)
    if not are_numbers or len(rewards) != count:
        expected = "1 number" if count == 1 else f"{count} numbers"
        raise _BadReply(f"sent rewards that are not {expected}", body)
    return reply | {"rewards": rewards}
