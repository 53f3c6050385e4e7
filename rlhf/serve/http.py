"""The server's routes, and what every request goes through: the key, the limit of size, and its errors' form.

The SDK sends a request again on a status of 408, 409, 429 or 5xx, so an error that will not pass has none of those.
"""

import asyncio
import inspect
import secrets
import traceback
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from rlhf.errors import UserError, one_line
from rlhf.serve.api import Api
from rlhf.serve.wire import MAX_DATA
from rlhf.utils.console import log

MAX_REQUEST_BYTES = 64 * 2**20
MAX_UNFINISHED = 16_384  # requests. Past it, the SDK is told to wait and send again.
POLL_SECONDS = 30  # the SDK gives a poll 45
# So that a call is one request, which succeeds or fails as a whole, unless it has more than 4 million tokens or so.
_CLIENT_CONFIG = {
    "fwdbwd_max_chunk_len": MAX_DATA,
    "fwdbwd_max_chunk_bytes_count": 48_000_000,
    "parallel_fwdbwd_chunks": False,
    "sample_enable_stuck_detection": False,  # a long wait behind other clients is no fault
}


class _Page(BaseModel):
    offset: int = Field(0, ge=0)
    limit: int = Field(100, ge=0)


class _WeightsInfoRequest(BaseModel):
    tinker_path: str


def application(api: Api, key: str) -> Starlette:
    sessions = api.sessions

    def heartbeat(request: types.SessionHeartbeatRequest) -> types.SessionHeartbeatResponse:
        try:
            sessions.of(request.session_id)
        except UserError as error:
            raise HTTPException(410, str(error)) from None  # at which the SDK stops sending them
        return types.SessionHeartbeatResponse()

    async def retrieve(request: types.FutureRetrieveRequest) -> object:
        task = sessions.results.get(request.request_id)
        if task is None:
            raise HTTPException(404, "The server knows no such request. It may have been started again since.")
        await asyncio.wait([task], timeout=POLL_SECONDS)
        if not task.done():
            return JSONResponse({"type": "try_again", "request_id": request.request_id, "queue_state": "active"}, 408)
        if error := task.exception():
            return {"error": _message_of(error), "category": "user" if isinstance(error, UserError) else "server"}
        return task.result()

    def queueing(handler: Callable[[Any], object]) -> Callable[[Any], object]:
        def unless_busy(request: object) -> object:
            if sessions.unfinished >= MAX_UNFINISHED:
                raise HTTPException(429, f"The server has {MAX_UNFINISHED} unfinished requests, which is its limit.")
            return handler(request)

        return unless_busy

    def route(method: str, path: str, handler: Callable[..., object], takes: Any = None) -> Route:
        """The handler is given the request as the type that it `takes`, if any, or else the parts of the path."""

        async def endpoint(request: Request) -> Response:
            try:
                _check_key(request, key)
                result = handler(await _parsed(request, takes)) if takes else handler(**request.path_params)
                return _response(await result if inspect.isawaitable(result) else result)
            except HTTPException as error:
                return JSONResponse({"detail": error.detail}, error.status_code)
            except Exception as error:
                return JSONResponse({"detail": _message_of(error)}, 400)

        return Route(path if path.startswith("/") else f"/api/v1/{path}", endpoint, methods=method.split())

    def not_served(path: str) -> None:
        raise HTTPException(404, f"This server does not serve {path!r:.100}. docs/serving.md lists what it does.")

    routes = [
        route("POST", "client/config", lambda: _CLIENT_CONFIG),
        route("POST", "client/dynamic_config", dict),
        route("POST", "telemetry", lambda: {"status": "accepted"}),  # and dropped
        route("GET", "healthz", lambda: {"status": "ok"}),
        route("GET", "get_server_capabilities", api.capabilities),
        route("POST", "create_session", lambda: types.CreateSessionResponse(session_id=sessions.create())),
        route("POST", "session_heartbeat", heartbeat, types.SessionHeartbeatRequest),
        route("POST", "sessions/{name}/finish", sessions.end),
        route("POST", "retrieve_future", retrieve, types.FutureRetrieveRequest),
        route("POST", "create_model", queueing(api.create_model), types.CreateModelRequest),
        route("POST", "load_weights", queueing(api.load_weights), types.LoadWeightsRequest),
        route("POST", "get_info", api.get_info, types.GetInfoRequest),
        route("POST", "forward_backward", queueing(api.forward_backward), proto.ForwardBackwardRequest),
        route("POST", "optim_step", queueing(api.optim_step), types.OptimStepRequest),
        route("POST", "save_weights", queueing(api.save_weights), types.SaveWeightsRequest),
        route(
            "POST",
            "save_weights_for_sampler",
            queueing(api.save_weights_for_sampler),
            types.SaveWeightsForSamplerRequest,
        ),
        route("POST", "save_weights_external", queueing(api.save_weights_external), types.SaveWeightsExternalRequest),
        route("POST", "create_sampling_session", api.create_sampling_session, types.CreateSamplingSessionRequest),
        route("GET", "samplers/{sampler}", api.get_sampler),
        route("POST", "asample", queueing(api.sample), types.SampleRequest),
        route("POST", "weights_info", lambda request: api.weights_info(request.tinker_path), _WeightsInfoRequest),
        route("GET", "checkpoints", lambda page: api.all_checkpoints(page.offset, page.limit), _Page),
        route("GET", "training_runs", lambda page: api.training_runs(page.offset, page.limit), _Page),
        route("GET", "training_runs/{run}", api.training_run),
        route("GET", "training_runs/{run}/checkpoints", api.checkpoints),
        route("DELETE", "training_runs/{run}/checkpoints/{kind}/{name}", api.delete_checkpoint),
        route("GET POST PUT PATCH DELETE", "/{path:path}", not_served),
    ]
    return Starlette(routes=routes)


def _check_key(request: Request, key: str) -> None:
    if not secrets.compare_digest(request.headers.get("x-api-key", "").encode(), key.encode()):
        raise HTTPException(401, "The API key is not this server's. Set TINKER_API_KEY to the one that it printed.")


async def _parsed(request: Request, kind: Any) -> object:
    try:
        if request.method == "GET":
            return kind.model_validate(dict(request.query_params))
        body = await _body_of(request)
        return kind.FromString(body) if issubclass(kind, Message) else kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"The request is malformed at {first['loc']!s:.200}: {first['msg']}.") from None
    except (DecodeError, ClientDisconnect):
        raise UserError("The request is cut short, or is not the protobuf of tinker 0.43. Upgrade the SDK.") from None


async def _body_of(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        body += chunk
        if max(len(body), declared) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"The request is over the limit of {MAX_REQUEST_BYTES} bytes.")
    return bytes(body)


def _response(result: object) -> Response:
    if isinstance(result, Message):
        return Response(result.SerializeToString(), media_type="application/x-protobuf")
    if isinstance(result, BaseModel):
        return Response(result.model_dump_json(), media_type="application/json")
    return result if isinstance(result, Response) else JSONResponse(result)


def _message_of(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error).encode(errors="replace").decode()
    log("".join(traceback.format_exception(error)))
    return f"The server failed on this request: {one_line(error)}"
