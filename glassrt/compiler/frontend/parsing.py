"""Bytes to a ModelProto. A file that is no model is refused before most of it is read."""

from __future__ import annotations

import mmap
import os
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from glassrt.compiler.frontend.limits import TOO_DEEP
from glassrt.container.foreign_files import what_else_it_is
from glassrt.support.errors import ModelError

_LARGEST_FILE = (2 << 30) - 1  # protobuf's limit
_DEEPEST_MESSAGE = 100  # likewise
_HEAD_BYTES = 1 << 20


def parse_file(file: BinaryIO, label: str) -> onnx.ModelProto:
    """Mapped, the file is read only as far as protobuf gets in it."""
    if not os.fstat(file.fileno()).st_size:  # a pipe, a device or an empty file
        head = file.read(_HEAD_BYTES)
        _check_start(head, label)
        return parse(head + file.read(_LARGEST_FILE), label)
    mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with mapped, memoryview(mapped) as data:
        return parse(data, label)


def parse(data: bytes | memoryview, label: str) -> onnx.ModelProto:
    _check_start(bytes(data[:_HEAD_BYTES]), label)
    if len(data) > _LARGEST_FILE:
        raise ModelError(
            f"{label} is not an ONNX model: it has 2 GiB or more, which protobuf does not allow. "
            "A large model keeps its weights as external data"
        )
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"in {label}, {TOO_DEEP}") from None
        raise _unreadable(label, f"its {len(data):,} bytes do not parse") from None


def _check_start(head: bytes, label: str) -> None:
    if what := what_else_it_is(head):
        raise ModelError(f"{label} is not an ONNX model: it is {what}")
    if head and head[0] < 8:  # fields are numbered from 1
        raise _unreadable(label, "it does not parse")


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


def _unreadable(label: str, why: str) -> ModelError:
    return ModelError(f"{label} is truncated or not an ONNX model: {why}")
