"""The HTTP endpoints. Bodies go to replicas as they are, so decoding scales with replicas too."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from glassrt.serving import metrics
from glassrt.serving.bodies import read_body
from glassrt.serving.deployment import Deployed
from glassrt.serving.protocol import JSON_LENGTH_HEADER, VERSION
from glassrt.serving.replica import Reply
from glassrt.serving.settings import Settings
from glassrt.serving.tensors import quoted
from glassrt.version import __version__

_CLIENT_LEFT = 499  # nginx's code; it appears only in the metrics


class Endpoints:
    def __init__(self, models: Sequence[Deployed], settings: Settings) -> None:
        self._models = {one.model.name: one for one in models}
        self._settings = settings
        self._metrics = metrics.Metrics(models)

    def application(self) -> Starlette:
        routes = [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["GET", "POST"]),
            Route("/metrics", self._metrics_page),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/config", self._model_configuration),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refuse, 500: _fail})

    async def _server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return _json({"name": "glassrt", "version": __version__, "extensions": extensions})

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = all(one.ready for one in self._models.values())
        return _json({"ready": ready}, 200 if ready else 503)

    async def _index(self, request: Request) -> Response:
        states = {n: "READY" if one.ready else "UNAVAILABLE" for n, one in self._models.items()}
        return _json([{"name": n, "version": VERSION, "state": s} for n, s in states.items()])

    async def _metrics_page(self, request: Request) -> Response:
        return Response(self._metrics.page(), media_type=metrics.CONTENT_TYPE)

    async def _model_metadata(self, request: Request) -> Response:
        return _json(self._find(request).model.metadata())

    async def _model_configuration(self, request: Request) -> Response:
        return _json(self._find(request).model.configuration())

    async def _model_ready(self, request: Request) -> Response:
        one = self._find(request)
        return _json({"name": one.model.name, "ready": one.ready}, 200 if one.ready else 503)

    async def _infer(self, request: Request) -> Response:
        one, started = self._find(request), time.monotonic()
        with self._metrics.in_flight.labels(one.model.name).track_inprogress():
            reply = await self._reply(one, request)
        self._metrics.record(one.model.name, reply, time.monotonic() - started)
        if reply.status == 500:
            message = json.loads(reply.body.content)["error"]
            print(f"error: {one.model.name}: {message!r}", file=sys.stderr)
        if reply.body.json_length is None:
            headers = {"Retry-After": "1"} if reply.status == 503 else {}
            return Response(reply.body.content, reply.status, headers, "application/json")
        headers = {JSON_LENGTH_HEADER: str(reply.body.json_length)}
        return Response(reply.body.content, reply.status, headers, "application/octet-stream")

    async def _reply(self, one: Deployed, request: Request) -> Reply:
        body, timeout = None, self._settings.timeout
        try:
            async with asyncio.timeout(timeout):
                body = await read_body(request, self._settings.max_body_bytes)
                return await _while_connected(request, one.infer(body))
        except HTTPException as refusal:
            return Reply.error(refusal.status_code, refusal.detail)
        except ClientDisconnect:
            return Reply.error(_CLIENT_LEFT, "the client disconnected")
        except TimeoutError:
            if body is None:
                return Reply.error(408, f"the body did not arrive within {timeout:g} s")
            return Reply.error(504, f"no replica answered within {timeout:g} s")

    def _find(self, request: Request) -> Deployed:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._models:
            raise HTTPException(404, f"unknown model {quoted(name)}; there are {[*self._models]}")
        if version != VERSION:
            raise HTTPException(404, f'model "{name}" has version {VERSION}, not {quoted(version)}')
        return self._models[name]


async def _while_connected(request: Request, work: Any) -> Reply:
    """A client that gives up frees its place in the queue."""
    answer, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        if answer.cancelled():
            return Reply.error(503, "Ray cancelled the request")
        return answer.result()
    finally:
        answer.cancel()
        leaving.cancel()


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def _refuse(request: Request, error: Any) -> Response:
    message = error.detail
    if message in ("Not Found", "Method Not Allowed"):  # the router's own
        message = f"there is no {request.method} {quoted(request.url.path)}"
    return _json({"error": message}, error.status_code, error.headers)


async def _fail(request: Request, error: Exception) -> Response:
    return _json({"error": f"the server failed: {error!r}"}, 500)
