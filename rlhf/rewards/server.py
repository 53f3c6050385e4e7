"""A reward server, asked as OpenRLHF asks it."""

import asyncio
import json
from typing import Any

import httpx

MAX_REPLY_BYTES = 64 << 20
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 8


class ServerError(Exception):
    pass


async def ask_server(url: str, timeout: float, retries: int, request: dict[str, list[Any]]) -> dict[str, Any]:
    async with httpx.AsyncClient(timeout=None) as client:
        for attempt in range(retries + 1):
            await asyncio.sleep(min(_FIRST_WAIT_SECONDS * 2**attempt, _LONGEST_WAIT_SECONDS) if attempt else 0)
            try:
                async with asyncio.timeout(timeout):  # for the whole reply: httpx's own starts again with every byte
                    return _checked(await _post(client, url, request), len(request["query"]))
            except TimeoutError:
                fault = f"gave no whole reply within {timeout:g} s (reward.timeout)"
            except httpx.HTTPStatusError as error:
                status = error.response.status_code
                fault = f"answered {status} {error.response.reason_phrase}"
                if status < 500 and status not in (408, 429):  # asking again would not help
                    break
            except httpx.HTTPError as error:
                fault = f"could not be reached ({error or type(error).__name__})"
            except ServerError as error:
                fault = str(error)
    raise ServerError(f"{httpx.URL(url).copy_with(userinfo=b'', query=None)} {fault}, on try {attempt + 1}")


async def _post(client: httpx.AsyncClient, url: str, request: dict[str, list[Any]]) -> bytes:
    body, headers = bytearray(), {"content-type": "application/json"}
    async with client.stream("POST", url, content=json.dumps(request, default=str), headers=headers) as response:
        async for part in response.raise_for_status().aiter_bytes():
            body += part
            if len(body) > MAX_REPLY_BYTES:
                raise ServerError(f"sent more than the limit of {MAX_REPLY_BYTES} bytes")
    return bytes(body)


def _checked(body: bytes, count: int) -> dict[str, Any]:
    try:
        reply = json.loads(body)
        rewards = reply["rewards"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ServerError(f'sent {body[:60]!r}, which is not JSON with "rewards"') from None
    are_numbers = isinstance(rewards, list) and all(isinstance(r, int | float | None) for r in rewards)
    if not are_numbers or len(rewards) != count:
        raise ServerError(f"sent the rewards {rewards!r:.60}, which are not {count} numbers")
    return reply
