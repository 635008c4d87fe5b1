"""HTTP/1.1 connections, with llhttp as the parser.

An ASGI server would copy each body several times before we saw it, and has no limit on how long
or how slow the headers are.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import httptools

from glassrt.serving.frontend.bodies import ChunkedUpload, Upload
from glassrt.serving.settings import Settings
from glassrt.serving.shared_memory import Arena

IDLE_SECONDS = 75  # longer than load balancers keep their connections
_LARGEST_HEAD = 1 << 16
_END_OF_HEAD = b"\r\n\r\n"
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n" for s in HTTPStatus}


class Response(NamedTuple):
    status: int
    pieces: Sequence[bytes]
    content_type: str = "application/json"
    headers: str = ""  # whole lines

    @classmethod
    def error(cls, status: int, message: str, headers: str = "") -> Response:
        headers += "Retry-After: 1\r\n" if status == 503 else ""
        return cls(status, [json.dumps({"error": message}).encode()], headers=headers)


class Request:
    """The parser calls the methods."""

    method: str
    upload: Upload
    keep_alive = False

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[bytes, bytes] = {}

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.strip()


Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class Connections:
    """What the connections of one event loop share."""

    def __init__(self, handle: Handler, arena: Arena, settings: Settings) -> None:
        self.handle, self.arena, self.settings = handle, arena, settings
        self.open: set[Connection] = set()
        self.draining = False
        self.scratch = bytearray(_LARGEST_HEAD)  # each read is dealt with before the next

    def new(self) -> Connection:
        return Connection(self)

    async def enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.settings.timeout / 4))
            now = time.monotonic()
            for connection in [one for one in self.open if one.deadline < now]:
                connection.expire()

    async def drain(self) -> None:
        self.draining = True
        while self.open:
            for connection in list(self.open):
                connection.close_if_idle()
            await asyncio.sleep(0.02)


class Connection(asyncio.BufferedProtocol):
    """It answers one request at a time, and reads the next only once that answer has left."""

    _transport: asyncio.Transport

    def __init__(self, shared: Connections) -> None:
        self._shared, self._timeout = shared, shared.settings.timeout
        self._scratch = memoryview(shared.scratch)
        self.deadline = time.monotonic() + IDLE_SECONDS
        self._unread = bytearray()
        self._upload: Upload | None = None  # of the request that is being answered
        self._task: asyncio.Task[None] | None = None
        self._writing = self._discarding = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._shared.open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.open.discard(self)
        if self._task:
            self._task.cancel()
        self._end_request()

    def get_buffer(self, hint: int) -> memoryview:
        return (self._upload and self._upload.room) or self._scratch

    def buffer_updated(self, count: int) -> None:
        upload = self._upload
        if self._discarding:
            self.deadline = time.monotonic() + IDLE_SECONDS
        elif upload and upload.refusal:
            return
        elif upload and upload.room:
            upload.filled(count)
        elif upload and not upload.complete:
            upload.feed(self._scratch[:count])
        elif upload or self._writing:
            self._unread += self._scratch[:count]
            if len(self._unread) > _LARGEST_HEAD:
                self._transport.pause_reading()
        elif self._unread:
            self._unread += self._scratch[:count]
            self._begin(self._unread, len(self._unread))
        else:
            self.deadline = time.monotonic() + self._timeout
            self._begin(self._shared.scratch, count)

    def pause_writing(self) -> None:
        self._writing = True

    def resume_writing(self) -> None:
        self._writing = False
        if not (self._upload or self._discarding or self._transport.is_closing()):
            self._next()

    def expire(self) -> None:
        if self._unread and not (self._writing or self._discarding):
            self._refuse(408, f"the headers did not arrive within {self._timeout:g} s")
        else:
            self._transport.abort()

    def close_if_idle(self) -> None:
        if not self._upload:
            self._transport.close()

    def _begin(self, data: bytearray, size: int) -> None:
        """Starts on the request in `data`, if all of its headers are there."""
        start = 0
        while start < size and data[start] in b"\r\n":
            start += 1
        found = data.find(_END_OF_HEAD, start, min(size, _LARGEST_HEAD))
        end = size if found < 0 else found + len(_END_OF_HEAD)
        request, view = Request(), memoryview(data)
        parser = httptools.HttpRequestParser(request)
        try:
            with contextlib.suppress(httptools.HttpParserUpgrade):  # we stay with HTTP/1.1
                parser.feed_data(view[start:end])
        except httptools.HttpParserError as error:
            return self._refuse(400, f"the request is not valid HTTP/1.1: {error}")
        if found < 0:
            if size >= _LARGEST_HEAD:
                return self._refuse(431, f"the headers are longer than {_LARGEST_HEAD} bytes")
            self._unread = data[start:size]
            return None

        headers, shared = request.headers, self._shared
        request.method = parser.get_method().decode()
        closes = b"close" in headers.get(b"connection", b"").lower()
        request.keep_alive = parser.get_http_version() == "1.1" and not closes
        kind = ChunkedUpload if b"transfer-encoding" in headers else Upload
        self._upload = request.upload = kind(headers, shared.arena, shared.settings.max_body_bytes)
        end += request.upload.feed(view[end:size])
        self._unread = data[end:size]
        if b"expect" in headers and not (request.upload.complete or request.upload.refusal):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.deadline = math.inf  # the handler has its own
        self._task = asyncio.create_task(self._answer(request))
        return None

    async def _answer(self, request: Request) -> None:
        upload = request.upload
        response = await self._shared.handle(request)
        overran = isinstance(upload, ChunkedUpload) and upload.overran
        in_step = upload.complete and not (upload.refusal or overran)
        stays = in_step and request.keep_alive and not self._shared.draining
        self._end_request()
        self._write(response, stays, with_body=request.method != "HEAD")
        if not in_step:
            self._discard_the_rest()
        elif not stays:
            self._transport.close()
        elif not self._writing:
            self._next()

    def _next(self) -> None:
        self.deadline = time.monotonic() + (self._timeout if self._unread else IDLE_SECONDS)
        if self._unread:
            self._transport.resume_reading()
            self._begin(self._unread, len(self._unread))

    def _end_request(self) -> None:
        if self._upload:
            self._upload.close()
        self._upload = self._task = None

    def _write(self, response: Response, stays: bool, with_body: bool = True) -> None:
        self.deadline = time.monotonic() + self._timeout  # for the client to take it
        if self._transport.is_closing():
            return
        length = sum(map(len, response.pieces))
        closing = "" if stays else "Connection: close\r\n"
        head = (
            f"{_STATUS_LINES[response.status]}Content-Type: {response.content_type}\r\n"
            f"Content-Length: {length}\r\n{response.headers}{closing}\r\n"
        )
        self._transport.writelines([head.encode(), *(response.pieces if with_body else ())])

    def _refuse(self, status: int, message: str) -> None:
        self._write(Response.error(status, message), stays=False)
        self._discard_the_rest()

    def _discard_the_rest(self) -> None:
        """Closing now would reset a client that is still sending, before it has read the answer."""
        self._discarding, self._unread = True, bytearray()
        if not self._writing:
            self.deadline = time.monotonic() + IDLE_SECONDS
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._transport.write_eof()
