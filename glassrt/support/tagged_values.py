"""What Python and libnvinfer tell each other. native/nvinfer/support/value.h is the other half.

A value is None, an integer, a float, bytes or a list. It is a letter and eight bytes, which for
the last two are the length of what follows. Text is sent as bytes.
"""

from __future__ import annotations

import io
import operator
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

_WORD, _FLOAT = struct.Struct("<cq"), struct.Struct("<cd")


def encoded(value: Any) -> bytes:
    return b"".join(_parts(value))


def decoded(data: bytes) -> Any:
    return read(io.BytesIO(data))


def read(file: IO[bytes]) -> Any:
    head = _exactly(file, _WORD.size)
    tag, word = _WORD.unpack(head)
    if tag == b"l":
        return [read(file) for _ in range(word)]
    if tag == b"b":
        return _exactly(file, word)
    return {b"n": None, b"i": word, b"f": _FLOAT.unpack(head)[1]}[tag]


def _exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise EOFError
    return data


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        value = os.fsencode(value)
    if value is None:
        yield _WORD.pack(b"n", 0)
    elif isinstance(value, float):
        yield _FLOAT.pack(b"f", value)
    elif isinstance(value, bytes):
        yield from (_WORD.pack(b"b", len(value)), value)
    elif isinstance(value, list | tuple):
        yield _WORD.pack(b"l", len(value))
        for item in value:
            yield from _parts(item)
    else:
        yield _WORD.pack(b"i", operator.index(value))
