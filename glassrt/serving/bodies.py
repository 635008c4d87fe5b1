"""Reads a request's body, and never holds more of it than the limit."""

from __future__ import annotations

import asyncio
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import Request

from glassrt.serving.protocol import JSON_LENGTH_HEADER, Body
from glassrt.serving.tensors import quoted


async def read_body(request: Request, limit: int) -> Body:
    """Raises HTTPException."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    length = request.headers.get(JSON_LENGTH_HEADER)
    if length is not None and not (length.isascii() and length.isdigit() and len(length) < 20):
        raise HTTPException(400, f"{JSON_LENGTH_HEADER} must be a length, not {quoted(length)}")
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(
            415, f"Content-Encoding must be gzip or deflate, not {quoted(encoding)}"
        )

    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
        chunks.append(chunk)
    content = b"".join(chunks)
    if encoding != "identity":
        content = await asyncio.to_thread(_decompressed, content, encoding, limit)
    return Body(content, None if length is None else int(length))


def _decompressed(content: bytes, encoding: str, limit: int) -> bytes:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either format's header
    try:
        content = stream.decompress(content, limit + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
    if len(content) > limit:
        raise _too_large(limit)
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"the body is not one whole {encoding} stream")
    return content


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"the body is larger than this server's limit of {limit} bytes")
