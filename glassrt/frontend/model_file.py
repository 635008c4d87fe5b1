"""Reads an ONNX model, and separates its weights from its graph."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from glassrt import dtypes
from glassrt.dtypes import DType
from glassrt.errors import ModelError, UnsupportedError
from glassrt.plan.foreign_files import TENSORRT_ADVICE, is_tensorrt_engine
from glassrt.plan.source import SourceModel

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | SourceModel"

_WEIGHT_KEY = "glassrt.weight"
_LARGEST_INLINE_TENSOR = 64
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or a GlassRT engine",
    b"\x80\x02": "a Python pickle, such as a PyTorch checkpoint; export it to ONNX",
    b"<": "an HTML or XML page; the download may have failed",
}


def read_model(model: ModelLike) -> SourceModel:
    if isinstance(model, SourceModel):
        return model
    folder = None
    if isinstance(model, onnx.ModelProto):
        label, proto = "the model", onnx.ModelProto()
        proto.CopyFrom(model)
    elif isinstance(model, bytes | bytearray | memoryview):
        label, proto = "the model", _parse(bytes(model), "the model")
    elif isinstance(model, str | os.PathLike):
        label, folder = str(model), Path(model).absolute().parent
        try:
            proto = _parse(Path(model).read_bytes(), label)
        except OSError as error:
            raise ModelError(f"cannot read {label}: {error.strerror}") from None
    else:
        raise ModelError(f"a model is a path, bytes or onnx.ModelProto, not {type(model).__name__}")
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph outputs"
        raise ModelError(f"{label} is truncated or not an ONNX model: it has no {missing}")
    _repair_text(proto)

    weights: dict[str, np.ndarray] = {}
    for name, tensor in named_tensors(proto):
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if external or math.prod(tensor.dims) > _LARGEST_INLINE_TENSOR:
            while name in weights:  # subgraphs may reuse names
                name += "'"
            weights[name] = _decode(tensor, name, folder)
            _replace_with_reference(tensor, name)
    return SourceModel(proto.SerializeToString(), weights)


def named_tensors(proto: onnx.ModelProto) -> list[tuple[str, onnx.TensorProto]]:
    """Every initializer and tensor attribute, also of subgraphs and functions."""
    functions = (node for function in proto.functions for node in function.node)
    return [*_graph_tensors(proto.graph), *_node_tensors(functions)]


def graph_of(source: SourceModel) -> onnx.GraphProto:
    return onnx.load_model_from_string(source.graph).graph


def numpy_dtype(code: int) -> DType:
    refused = {onnx.TensorProto.STRING, onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128}
    if code in refused:
        name = onnx.TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"{name} tensors are not supported")
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"unknown element type {code}") from None


def tensor_data(tensor: onnx.TensorProto, source: SourceModel) -> tuple[np.ndarray, str | None]:
    """The array, and its name if it is one of the model's weights."""
    for entry in tensor.external_data:
        if entry.key == _WEIGHT_KEY:
            if entry.value not in source.weights:
                raise ModelError(f'the weight "{entry.value}" is missing')
            return source.weights[entry.value], entry.value
    return _decode(tensor, tensor.name, None), None


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if is_tensorrt_engine(data):
        raise ModelError(f"{label} is not an ONNX model: it is {TENSORRT_ADVICE}")
    for magic, what in _NOT_MODELS.items():
        if data[:64].lstrip(b"\xef\xbb\xbf \r\n").startswith(magic):
            raise ModelError(f"{label} is not an ONNX model: it is {what}")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError(f"{label} is truncated or not an ONNX model: it does not parse") from None


def _repair_text(message: Message) -> None:
    """Protobuf gives bytes for text that is not UTF-8, such as names in a Windows code page."""
    if isinstance(message, onnx.TensorProto):  # listing all its fields would copy its data
        fields = [(message.DESCRIPTOR.fields_by_name["name"], message.name)]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                _repair_text(child)
        elif field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        elif isinstance(value, bytes):
            setattr(message, field.name, _text(value))
        elif any(isinstance(item, bytes) for item in value):
            value[:] = [_text(item) for item in value]


def _text(value: str | bytes) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values.name, tensor) for tensor in (sparse.values, sparse.indices))
    yield from _node_tensors(iter(graph.node))


def _node_tensors(nodes: Iterator[onnx.NodeProto]) -> Iterator[tuple[str, onnx.TensorProto]]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield next(iter(node.output), node.name), attribute.t
            elif attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)


def _decode(tensor: onnx.TensorProto, name: str, folder: Path | None) -> np.ndarray:
    dtype = numpy_dtype(tensor.data_type)
    if any(size < 0 for size in tensor.dims):
        raise ModelError(f'tensor "{name}" has a negative size: {list(tensor.dims)}')
    try:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _read_external(tensor, name, folder, math.prod(tensor.dims) * dtype.itemsize)
        if not dtypes.is_narrow(dtype):
            return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError) as error:
        raise ModelError(
            f'the data of tensor "{name}" does not fit {dtype}{list(tensor.dims)}: {error}'
        ) from None


def _read_external(tensor: onnx.TensorProto, name: str, folder: Path | None, most: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "").replace("\\", "/")
    if folder is None:
        raise ModelError(f'"{name}" is stored in the file {location!r}; give the model as a path')
    path = (folder / location).resolve()
    if not any(path.is_relative_to(root) for root in _trusted_folders(folder)):
        raise ModelError(f'"{name}" is stored in {location!r}, outside the model\'s folder')
    try:
        if not path.is_file():
            raise ModelError(f'"{name}" is stored in {folder / location}, which does not exist')
        offset = int(entries.get("offset", 0))
        available = max(0, path.stat().st_size - offset)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(min(int(entries.get("length", most)), most, available))
    except OSError as error:
        raise ModelError(f'cannot read "{name}" from {path}: {error.strerror}') from None


def _trusted_folders(folder: Path) -> list[Path]:
    """Hugging Face's cache makes each file of a snapshot a link into a sibling, `blobs`."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder.resolve(), *(parent.parent.resolve() / "blobs" for parent in snapshots[:1])]


def _replace_with_reference(tensor: onnx.TensorProto, key: str) -> None:
    bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    bare.external_data.add(key=_WEIGHT_KEY, value=key)
    tensor.CopyFrom(bare)
