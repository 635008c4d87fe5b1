"""The HTTP endpoints."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import re
from typing import Any
from urllib.parse import unquote

import httptools

from glassrt.serving import metrics, protocol
from glassrt.serving.frontend.bodies import Upload
from glassrt.serving.frontend.connection import Request, Response
from glassrt.serving.frontend.service import Backend, Refusal, Service
from glassrt.serving.protocol import JSON_LENGTH_HEADER, Body, InferRequest
from glassrt.serving.shared_memory import Block
from glassrt.serving.tensors import quoted

_GET = ("GET", "HEAD")
# For each path, its methods and the name of what answers it.
ROUTES = {
    "/v2": (_GET, "server_metadata"),
    "/v2/health/live": (_GET, "live"),
    "/v2/health/ready": (_GET, "ready"),
    "/v2/repository/index": ((*_GET, "POST"), "index"),
    "/metrics": (_GET, "metrics"),
} | {
    model + rest: route
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    for rest, route in {
        "/infer": (("POST",), "infer"),
        "": (_GET, "model_metadata"),
        "/ready": (_GET, "model_ready"),
        "/config": (_GET, "model_configuration"),
    }.items()
}
_PATTERNS = {re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path) + "/?": ROUTES[path] for path in ROUTES}
_QUICK_JSON_BYTES = 1 << 18  # more is parsed in a thread, so that other requests go on


class Endpoints:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def handle(self, request: Request) -> Response:
        try:
            path, methods, action, name, version = _route(request.target)
            if request.method not in methods:
                await self._skip(request.upload)
                status, allow = (405, f"Allow: {', '.join(methods)}\r\n") if methods else (404, "")
                return Response.error(status, f"there is no {request.method} {quoted(path)}", allow)
            if action == "infer":
                return await self._infer(self._service.find(name, version), request.upload)
            await self._skip(request.upload)
            about = [self._service.find(name, version)] if name else []
            return getattr(self, f"_{action}")(*about)
        except Refusal as refusal:
            return Response.error(refusal.status, str(refusal))
        except Exception as error:
            return Response.error(500, f"the server failed: {error!r}")

    async def _skip(self, upload: Upload) -> None:
        """A body that nothing needs. Once it has arrived, the connection can be used again."""
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(self._service.settings.timeout):
                await upload.content()

    def _server_metadata(self) -> Response:
        return _json(self._service.metadata())

    def _live(self) -> Response:
        return _json({"live": True})

    def _ready(self) -> Response:
        ready = self._service.ready
        return _json({"ready": ready}, 200 if ready else 503)

    def _index(self) -> Response:
        return _json(self._service.index())

    def _metrics(self) -> Response:
        return Response(200, [metrics.page(self._service.backends)], metrics.CONTENT_TYPE)

    def _model_metadata(self, one: Backend) -> Response:
        return _json(one.model.metadata())

    def _model_configuration(self, one: Backend) -> Response:
        return _json(one.model.configuration(self._service.settings.sequence_timeout))

    def _model_ready(self, one: Backend) -> Response:
        ready = one.ready
        return _json({"name": one.model.name, "ready": ready}, 200 if ready else 503)

    async def _infer(self, one: Backend, upload: Upload) -> Response:
        def decode(content: bytes | memoryview) -> InferRequest:
            if upload.encoding != "identity":
                content = upload.decompressed(memoryview(content))
            return protocol.read_request(Body(content, upload.json_length), *one.model.specs)

        async def read() -> tuple[InferRequest, Block | None]:
            content = await upload.content()
            text = len(content) if upload.json_length is None else upload.json_length
            if upload.encoding == "identity" and text <= _QUICK_JSON_BYTES:
                return decode(content), upload.block
            return await asyncio.to_thread(decode, content), upload.block

        body = await self._service.infer(one, read, protocol.write_response)
        pieces = [bytes(body.content)]
        if body.json_length is None:
            return Response(200, pieces)
        header = f"{JSON_LENGTH_HEADER}: {body.json_length}\r\n"
        return Response(200, pieces, "application/octet-stream", header)


@functools.lru_cache(64)
def _route(target: bytes) -> tuple[str, tuple[str, ...], str, str, str | None]:
    """The path, its methods, its action, and its model's name and version."""
    try:
        path = unquote(httptools.parse_url(target).path or b"/")
    except httptools.HttpParserInvalidURLError:
        raise Refusal(400, f"{quoted(target.decode('latin-1'))} is not a valid URL") from None
    for pattern, (methods, action) in _PATTERNS.items():
        if found := re.fullmatch(pattern, path):
            named = found.groupdict()
            return path, methods, action, named.get("name", ""), named.get("version")
    return path, (), "", "", None


def _json(content: Any, status: int = 200) -> Response:
    return Response(status, [json.dumps(content).encode()])
