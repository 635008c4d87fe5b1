"""Bytes to a ModelProto. A file that is no model is refused before most of it is read."""

from __future__ import annotations

import io
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from glassrt.compiler.frontend.limits import TOO_DEEP
from glassrt.container.foreign_files import what_else_it_is
from glassrt.support.errors import ModelError

_LARGEST_FILE = (2 << 30) - 1  # protobuf's limit
_DEEPEST_MESSAGE = 100  # likewise
_HEAD_BYTES = 1 << 20
_FIELDS_CHECKED = 1000
_VARINT, _WITH_LENGTH = 0, 2  # protobuf's wire types, of which a ModelProto's fields have these


def parse_file(file: BinaryIO, label: str) -> onnx.ModelProto:
    head = file.read(_HEAD_BYTES)
    if what := what_else_it_is(head):
        raise ModelError(f"{label} is not an ONNX model: it is {what}")
    if head and head[0] < 8:  # fields are numbered from 1
        raise _unreadable(label, "it does not parse")
    if not file.seekable():
        file = io.BytesIO(head + file.read(_LARGEST_FILE))
    size = file.seek(0, io.SEEK_END)
    if size > _LARGEST_FILE:
        raise ModelError(
            f"{label} is not an ONNX model: it has 2 GiB or more, which protobuf does not allow. "
            "A large model keeps its weights as external data"
        )
    _check_lengths(file, size, label)
    file.seek(0)
    return parse(file.read(size), label)


def parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"in {label}, {TOO_DEEP}") from None
        raise _unreadable(label, "it does not parse") from None


def repair_text(message: Message, depth: int = 0) -> None:
    """Protobuf gives bytes for text that is not UTF-8, such as names in a Windows code page."""
    if depth > _DEEPEST_MESSAGE:
        raise ModelError(f"the model's messages are nested more than {_DEEPEST_MESSAGE} deep")
    if isinstance(message, onnx.TensorProto):  # listing all its fields would copy its data
        described = message.DESCRIPTOR.fields_by_name
        fields = [(described[name], getattr(message, name)) for name in ("name", "external_data")]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                repair_text(child, depth + 1)
        elif field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        elif isinstance(value, bytes):
            setattr(message, field.name, _text(value))
        elif any(isinstance(item, bytes) for item in value):
            value[:] = [_text(item) for item in value]


def _text(value: str | bytes) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _check_lengths(file: BinaryIO, size: int, label: str) -> None:
    """Hops over the outermost fields, which finds a download that was cut short."""
    end = 0
    for _ in range(_FIELDS_CHECKED):
        file.seek(end)
        wire_type, number = _varint(file) & 7, _varint(file)
        if end == size or wire_type not in (_VARINT, _WITH_LENGTH):
            return
        end = file.tell() + number * (wire_type == _WITH_LENGTH)
        if end > size:
            raise _unreadable(label, f"it has {size:,} bytes, and should have at least {end:,}")


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number


def _unreadable(label: str, why: str) -> ModelError:
    return ModelError(f"{label} is truncated or not an ONNX model: {why}")
