"""Bytes to a ModelProto. A file that is no model is refused before most of it is read."""

from __future__ import annotations

import io
import math
import os
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from glassrt.compiler.frontend.inline_data import InlineData
from glassrt.compiler.frontend.limits import TOO_DEEP
from glassrt.container.foreign_files import what_else_it_is
from glassrt.support.errors import ModelError

_LARGEST_FILE = (2 << 30) - 1  # protobuf's limit
_DEEPEST_MESSAGE = 100  # likewise
_HEAD_BYTES = 1 << 20
_SMALLEST_NOT_COPIED = 1024  # elements


def parse_file(file: BinaryIO, label: str, inline: InlineData) -> onnx.ModelProto:
    """Its larger weights stay in the file, and `inline` learns where."""
    head = file.read(_HEAD_BYTES)
    _check_start(head, label)
    size = file.seek(0, os.SEEK_END) if file.seekable() else 0
    if size < len(head):  # a pipe or a device
        file = io.BytesIO(head + file.read(_LARGEST_FILE))
        size = file.seek(0, os.SEEK_END)
    if size > _LARGEST_FILE:
        raise ModelError(
            f"{label} is not an ONNX model: it has 2 GiB or more, which protobuf does not allow. "
            "A large model keeps its weights as external data"
        )
    try:
        return onnx.ModelProto.FromString(inline.stripped(file, size))
    except DecodeError as error:
        raise _undecodable(error, label, size) from None


def parse(data: bytes, label: str) -> onnx.ModelProto:
    _check_start(data[:_HEAD_BYTES], label)
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise _undecodable(error, label, len(data)) from None


def copy_of(model: onnx.ModelProto, inline: InlineData) -> onnx.ModelProto:
    """Its initializers' bytes stay in the original, and `inline` learns where."""
    proto = onnx.ModelProto()
    _copy_fields(model, proto, "graph")
    _copy_fields(model.graph, proto.graph, "initializer")
    for tensor in model.graph.initializer:
        copy = proto.graph.initializer.add()
        # As floats, since the shape is not checked yet, and may multiply out to millions of digits.
        is_large = math.prod(map(float, tensor.dims)) >= _SMALLEST_NOT_COPIED
        if is_large and tensor.data_location != tensor.EXTERNAL and (data := inline.of(tensor)):
            copy.name, copy.data_type = _text(tensor.name), tensor.data_type
            copy.dims.extend(tensor.dims)
            copy.raw_data = inline.token_for(data)
        else:
            copy.CopyFrom(tensor)
    return proto


def _copy_fields(source: Message, target: Message, left_out: str) -> None:
    for field, value in source.ListFields():
        if field.name == left_out:
            continue
        if isinstance(value, Message):
            getattr(target, field.name).CopyFrom(value)
        elif field.type == field.TYPE_MESSAGE:
            for item in value:
                getattr(target, field.name).add().CopyFrom(item)
        else:  # a model and a graph have only single numbers and texts besides
            setattr(target, field.name, value if isinstance(value, int) else _text(value))


def _undecodable(error: DecodeError, label: str, size: int) -> ModelError:
    if "depth" in str(error).lower():
        return ModelError(f"in {label}, {TOO_DEEP}")
    return _unreadable(label, f"its {size:,} bytes do not parse")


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
