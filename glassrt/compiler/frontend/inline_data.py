"""Leaves the weights that lie inside a model where they are, while protobuf reads the rest.

Protobuf copies all that it parses. So each large tensor's bytes are first swapped for a token.
"""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from glassrt.support.files import read_chunks

_SMALLEST_LEFT = 4096  # bytes
_TOKEN_BYTES = 16
_DEEPEST_MESSAGE = 100  # protobuf's limit
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA = 2, 4, 9  # TensorProto's fields
# For each kind of message, the fields that lead to the tensors of `named_tensors`.
_WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


class RawData(NamedTuple):
    length: int
    chunks: Callable[[], Iterable[bytes]]


class _Field(NamedTuple):
    number: int
    start: int
    body: int  # where a sized field's content starts; for any other, its end
    end: int
    value: int  # of a varint


class InlineData:
    def __init__(self) -> None:
        self._left: dict[bytes, RawData] = {}

    def of(self, tensor: onnx.TensorProto) -> RawData | None:
        """None if the tensor has its elements in one of the typed fields."""
        if not tensor.HasField("raw_data"):
            return None
        data = tensor.raw_data
        left = len(data) == _TOKEN_BYTES and self._left.get(data)
        return left or RawData(len(data), lambda: [tensor.raw_data])

    def token_for(self, data: RawData) -> bytes:
        token = secrets.token_bytes(_TOKEN_BYTES)  # random, so that no model can hold it
        self._left[token] = data
        return token

    def stripped(self, file: BinaryIO, size: int) -> bytes:
        """The model in the file, which has to stay open until its weights are read."""
        return self._stripped(file, "model", 0, size, 0)

    def _stripped(self, file: BinaryIO, kind: str, start: int, end: int, depth: int) -> bytes:
        ways = _WAYS_TO_TENSORS[kind] if depth < _DEEPEST_MESSAGE else {}
        if kind == "tensor":
            fields: Iterable[_Field] = filter(None, [_data_field(file, start, end)])
        else:
            fields = (field for field in _fields(file, start, end) if field.number in ways)
        parts: list[bytes] = []
        done = start
        for field in fields:
            if (length := field.end - field.body) < _SMALLEST_LEFT:
                continue
            if kind == "tensor":
                chunks = functools.partial(read_chunks, file, field.body, length)
                number, body = _RAW_DATA, self.token_for(RawData(length, chunks))
            else:
                number = field.number
                body = self._stripped(file, ways[number], field.body, field.end, depth + 1)
            parts += read_chunks(file, done, field.start - done)
            parts += [_encoded(number << 3 | _SIZED), _encoded(len(body)), body]
            done = field.end
        return b"".join([*parts, *read_chunks(file, done, end - done)])


def _data_field(file: BinaryIO, start: int, end: int) -> _Field | None:
    """The one field with all of a tensor's bytes. Packed floats are just as raw data has them."""
    found, data_type = None, 0
    for field in _fields(file, start, end):
        if field.number in (_FLOAT_DATA, _RAW_DATA):
            if found:
                return None
            found = field
        elif field.number == _DATA_TYPE:
            data_type = field.value
    is_raw = found and (found.number == _RAW_DATA or data_type == onnx.TensorProto.FLOAT)
    return found if is_raw else None


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        if number and wire_type in (3, 4):  # a group, which ONNX has not: protobuf gets the rest
            return
        if not number or wire_type not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError("a field has no valid tag")
        value = 0 if wire_type in _FIXED_BYTES else _varint(file)
        body = file.tell() + _FIXED_BYTES.get(wire_type, 0)
        field = _Field(number, start, body, body + (value if wire_type == _SIZED else 0), value)
        if field.end > end:
            raise DecodeError("a field reaches beyond its message")
        yield field
        start = field.end


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        for byte in file.read(1):
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
    raise DecodeError("a number has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
