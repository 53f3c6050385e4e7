"""The server that agents call. It listens on loopback, and each episode has a key of its own.

It speaks OpenAI's Chat Completions and Responses, and Anthropic's Messages. The last two are translated to the first.
"""

import asyncio
import json
import os
import resource
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.request import getproxies_environment

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rlhf.envs import anthropic_format, responses_format
from rlhf.envs.openai_format import (
    MODEL_NAME,
    ChatRequest,
    Completion,
    RequestError,
    events_of,
    parse_request,
    response_of,
)

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 32 * 2**20  # several images, or millions of tokens
_KEEP_ALIVE_SECONDS = 3600  # a connection that closes just as it is reused would cost the client a retry
Complete = Callable[[ChatRequest], Awaitable[Completion]]


class _Episode(NamedTuple):
    complete: Complete
    past_responses: dict[str, list[responses_format.Item]]  # the whole conversation up to each, by its id


def prepare_process_for_agents() -> None:
    """Sets up the environment variables that agents' clients need. A worker inherits them, so this comes first."""
    if getproxies_environment():  # or a client would send its calls, and its key, to the proxy
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if exempt != "*" and HOST not in exempt.split(","):
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{HOST}".lstrip(",")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each episode holds sockets, and the usual limit is 1,024 files
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class Endpoint:
    """Serves on the running event loop, from its construction until `stop`."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}  # by their keys
        posts = {"chat/completions": self._chat_completions, "responses": self._responses, "messages": self._messages}
        posts["v1/messages"] = self._messages  # Anthropic's client adds /v1 to a base URL that has it already
        routes = [Route(f"/v1/{path}", serve, methods=["POST"]) for path, serve in posts.items()]
        routes.append(Route("/v1/models", self._models))
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys((RequestError, HTTPException), _error_response))
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        listening = socket.create_server((HOST, 0), backlog=config.backlog)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{HOST}:{listening.getsockname()[1]}/v1"
        self._server = uvicorn.Server(config)
        self._serving = asyncio.ensure_future(self._server.serve([listening]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving

    @contextmanager
    def key_for(self, complete: Complete) -> Iterator[str]:
        """The key is valid only inside the block."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._episodes[key] = _Episode(complete, {})
        try:
            yield key
        finally:
            del self._episodes[key]

    def _episode_of(self, request: Request) -> _Episode:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._episodes:
            key = request.headers.get("x-api-key", "")
        if key not in self._episodes:
            raise RequestError("The API key is not that of a running episode.", 401, "invalid_api_key")
        return self._episodes[key]

    async def _models(self, request: Request) -> Response:
        self._episode_of(request)
        return _json(
            {"object": "list", "data": [{"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "rlhf"}]}
        )

    async def _chat_completions(self, request: Request) -> Response:
        asked = parse_request(ChatRequest, await self._body_of(request))
        response = response_of(await self._complete(request, asked), asked.model)
        with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        return _stream(events_of(response, with_usage)) if asked.stream else _json(response)

    async def _responses(self, request: Request) -> Response:
        given = parse_request(responses_format.ResponsesRequest, await self._body_of(request))
        past_responses = self._episode_of(request).past_responses
        items = given.items_after(past_responses)
        response = responses_format.response_of(await self._complete(request, given.as_chat(items)), given)
        past_responses[response["id"]] = items + responses_format.items_of(response)
        return _stream(responses_format.events_of(response)) if given.stream else _json(response)

    async def _messages(self, request: Request) -> Response:
        given = parse_request(anthropic_format.MessagesRequest, await self._body_of(request))
        message = anthropic_format.message_of(await self._complete(request, given.as_chat()), given.model)
        return _stream(anthropic_format.events_of(message)) if given.stream else _json(message)

    async def _body_of(self, request: Request) -> bytes:
        self._episode_of(request)  # so that nothing is read without a key
        return await _body_of(request)

    async def _complete(self, request: Request, asked: ChatRequest) -> Completion:
        return await _unless_disconnected(request, self._episode_of(request).complete(asked))


async def _unless_disconnected(request: Request, completing: Awaitable[Completion]) -> Completion:
    """A client that has timed out, or whose task was cancelled, closes its connection."""
    completion, disconnection = asyncio.ensure_future(completing), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([completion, disconnection], return_when=asyncio.FIRST_COMPLETED)
        if not completion.done():
            raise RequestError("The client has closed the connection.")
        return completion.result()
    finally:
        completion.cancel()
        disconnection.cancel()


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise RequestError(
                    f"The request is over the limit of {MAX_REQUEST_BYTES} bytes.", 413, "request_too_large"
                )
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "Only POST /v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models are served"
        error = RequestError(f"{served}, and not {request.method} {request.url.path:.80}.", error.status_code)
    assert isinstance(error, RequestError)
    return _json(error.body, error.status)


def _stream(events: Iterator[str]) -> Response:
    return Response("".join(events), media_type="text/event-stream")


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
