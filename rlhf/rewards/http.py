"""JsonServer: requests to the server of a reward or of a judge, with their limits, retries and errors."""

import asyncio
import base64
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

import httpx

from rlhf.config.schema import RewardConfig
from rlhf.errors import UserError
from rlhf.rewards.calls import Outcome, is_transient_status
from rlhf.rewards.retries import with_retries
from rlhf.sandbox.background import BackgroundLoop
from rlhf.utils.redact import HIDDEN, redacted

MAX_REPLY_BYTES = 64 << 20
MAX_RETRY_AFTER_SECONDS = 900
_MAX_REASON_BYTES = 64 << 10  # read from a reply that is an error
_MAX_REASON_CHARS = 500  # quoted from it
_SHORTEST_SECRET = 4


class BadReply(Exception):
    """The message is the rest of a sentence that begins "The server ...". `body` is what the server said."""

    def __init__(self, fault: str, body: bytes = b"") -> None:
        super().__init__(fault)
        self.body = body


class _ErrorStatus(BadReply):
    """The server answered with a status other than 2xx."""

    def __init__(self, response: httpx.Response, body: bytes) -> None:
        super().__init__(f"answered {response.status_code} {response.reason_phrase}", body)
        self.response = response


class JsonServer:
    """A server that takes POSTs of JSON. Its `async` methods must run on `loop`."""

    def __init__(self, key: str, url: str, config: RewardConfig, usual_requests_at_once: int) -> None:
        """`key` is the config key that holds the URL."""
        self._url, self._config = url, config
        try:
            # For messages, so without the parts of the URL that may hold a secret.
            self.address = httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None)
        except httpx.InvalidURL:  # whose message may quote the password
            raise UserError(f"{key} is not a valid address. In a password, percent-encode / ? # and @.") from None
        self._headers = {"content-type": "application/json"}
        if config.api_key:
            self._headers["authorization"] = f"Bearer {config.api_key.strip()}"
        self._paused_until = 0.0  # set by a Retry-After header, and heeded by all requests
        self._tls = httpx.create_ssl_context()  # once, since reading the certificates is slow
        self._requests_at_once = config.workers or usual_requests_at_once
        self.loop, self._free_requests = BackgroundLoop(), asyncio.Semaphore(self._requests_at_once)

    def close(self) -> None:
        self.loop.close()
        self._free_requests = asyncio.Semaphore(self._requests_at_once)  # the old one is bound to the old loop

    async def ask(self, request: Mapping[str, object], parse: Callable[[bytes], object]) -> Outcome:
        """Returns what `parse` makes of the reply, or else why there is none. `parse` may raise `BadReply`."""
        async with self._free_requests, httpx.AsyncClient(timeout=None, verify=self._tls) as client:
            return await with_retries(partial(self._try, client, request, parse), self._config.retries)

    async def _try(
        self, client: httpx.AsyncClient, request: Mapping[str, object], parse: Callable[[bytes], object], attempt: int
    ) -> Outcome:
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        timeout, said, is_transient = self._config.timeout, b"", True
        try:
            return Outcome(parse(await _post(client, self._url, self._headers, request, timeout)))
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
        except BadReply as error:
            fault, said = str(error), error.body
        failure = f"failed: {self.address} {fault}, on try {attempt}."
        reason = _reason(said, httpx.URL(self._url))
        return Outcome(failure=f'{failure} It said: "{reason}"' if reason else failure, is_transient=is_transient)


def _retry_after(response: httpx.Response) -> float:
    """The seconds to wait, from a Retry-After header that holds a number or a date. With no such header, 0."""
    header = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


async def _post(
    client: httpx.AsyncClient, url: str, headers: dict[str, str], request: Mapping[str, object], timeout: float
) -> bytes:
    """The body of the reply. An error status is raised with as much of its body as arrives in time."""
    content = json.dumps(request, default=str)
    response, body = None, bytearray()
    try:
        # The timeout is for the whole reply, where httpx's would restart with every byte.
        async with asyncio.timeout(timeout), client.stream("POST", url, content=content, headers=headers) as response:
            async for part in response.aiter_bytes():
                body += part
                if len(body) > MAX_REPLY_BYTES and response.is_success:
                    raise BadReply(f"sent more than the limit of {MAX_REPLY_BYTES} bytes")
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
