"""An HTTP request's body on its way into the arena. No more of it than the limit is ever held."""

from __future__ import annotations

import asyncio
import zlib

import httptools

from glassrt.serving.frontend.service import NO_ROOM, Refusal
from glassrt.serving.protocol import JSON_LENGTH_HEADER
from glassrt.serving.shared_memory import ALIGNMENT, Arena, Block
from glassrt.serving.tensors import quoted

_JSON_LENGTH = JSON_LENGTH_HEADER.lower().encode()
_FIRST_CHUNKED_BYTES = 1 << 16


class Upload:
    """A body of a known length. The socket writes it straight into `room`."""

    def __init__(self, headers: dict[bytes, bytes], arena: Arena, limit: int) -> None:
        self._arena, self._limit = arena, limit
        self.block: Block | None = None
        self.room: memoryview | None = None
        self.refusal: tuple[int, str] | None = None
        self.complete = False
        self._waiter: asyncio.Future[None] | None = None
        self._start = self._end = 0
        try:
            self._read_headers(headers)
            self._prepare(headers)
        except Refusal as refusal:
            self.refusal = refusal.status, str(refusal)

    def feed(self, data: memoryview) -> int:
        """Copies what came along with the headers. Gives how much of that was the body's."""
        if self.room is None:
            return 0
        count = min(len(data), len(self.room))
        self.room[:count] = data[:count]
        self.filled(count)
        return count

    def filled(self, count: int) -> None:
        assert self.room is not None
        self.room = self.room[count:] or None
        if self.room is None:
            self.complete = True
            self._wake()

    async def content(self) -> memoryview:
        """As it was sent. Raises Refusal."""
        if not (self.complete or self.refusal):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.refusal:
            raise Refusal(*self.refusal)
        return self.block.view[self._start : self._end] if self.block else memoryview(b"")

    def decompressed(self, content: memoryview) -> bytes:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either format's header
        try:
            plain = stream.decompress(content, self._limit + 1)
        except zlib.error as error:
            raise Refusal(400, f"the body is not valid {self.encoding}: {error}") from None
        self._check_size(len(plain))
        if not stream.eof or stream.unused_data:
            raise Refusal(400, f"the body is not one whole {self.encoding} stream")
        return plain

    def close(self) -> None:
        if self.block:
            self.block.release()
        self.block = self.room = None

    def _read_headers(self, headers: dict[bytes, bytes]) -> None:
        length = headers.get(_JSON_LENGTH)
        if length is not None and not (length.isdigit() and len(length) < 20):
            given = quoted(length.decode("latin-1"))
            raise Refusal(400, f"{JSON_LENGTH_HEADER} must be a length, not {given}")
        self.json_length = None if length is None else int(length)
        # So that the tensors after the JSON are aligned, and can be used where they are.
        self._start = self._end = -(self.json_length or 0) % ALIGNMENT
        self.encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        if self.encoding not in ("identity", "gzip", "deflate"):
            given = quoted(self.encoding)
            raise Refusal(415, f"Content-Encoding must be gzip or deflate, not {given}")

    def _prepare(self, headers: dict[bytes, bytes]) -> None:
        length = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
        self._check_size(length)
        self.complete = not length
        if length:
            self._end += length
            self.block = self._take(self._end)
            self.room = self.block.view[self._start :]

    def _take(self, nbytes: int) -> Block:
        if block := self._arena.take(nbytes):
            return block
        raise Refusal(503, NO_ROOM)

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._limit:
            limit = f"this server's limit of {self._limit} bytes"
            raise Refusal(413, f"the body is larger than {limit}")

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class ChunkedUpload(Upload):
    """Its length is not known, so its block doubles as needed."""

    overran = False  # into a pipelined request, which the parser has then swallowed

    def feed(self, data: memoryview) -> int:
        if self.refusal:
            return len(data)
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.overran = True
            if not self.complete:
                self.refusal = 400, f"the body's chunks are malformed: {error}"
        try:
            self._append(b"".join(self._pieces))
            self._check_size(self._received - self._end - _FIRST_CHUNKED_BYTES)  # the framing
        except Refusal as refusal:
            self.refusal = refusal.status, str(refusal)
        self._pieces.clear()
        if self.complete or self.refusal:
            self._wake()
        return len(data)

    def on_message_begin(self) -> None:
        self.overran = self.complete

    def on_body(self, piece: bytes) -> None:
        if not self.complete:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.complete = True

    def _prepare(self, headers: dict[bytes, bytes]) -> None:
        if headers[b"transfer-encoding"].lower() != b"chunked":
            raise Refusal(400, "the only Transfer-Encoding that this server takes is chunked")
        self._received = 0
        self._pieces: list[bytes] = []
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def _append(self, data: bytes) -> None:
        end = self._end + len(data)
        self._check_size(end - self._start)
        if self.block is None or end > len(self.block.view):
            wanted = max(_FIRST_CHUNKED_BYTES, 2 * end)
            larger = self._take(min(wanted, self._start + self._limit))
            if self.block:
                larger.view[: self._end] = self.block.view[: self._end]
                self.block.release()
            self.block = larger
        self.block.view[self._end : end] = data
        self._end = end
