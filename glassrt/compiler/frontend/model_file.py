"""Reads an ONNX model, and separates its weights from its graph."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from glassrt.compiler.frontend import external_data, limits, parsing
from glassrt.compiler.frontend.inline_data import InlineData, RawData
from glassrt.compiler.frontend.narrow_types import bit_width
from glassrt.plan import bit_packing
from glassrt.plan.source import SourceModel
from glassrt.support import progress, scratch
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.support.files import cause_of, explaining, require_unchanged, version_of

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | SourceModel"

_WEIGHT_KEY = "glassrt.weight"
_LARGEST_INLINE_TENSOR = 64


def read_model(model: ModelLike, folder: Path | None = None) -> SourceModel:
    """`folder` has the external data of a model that is not given as a path."""
    if isinstance(model, SourceModel):
        return model
    inline, label = InlineData(), "the model"
    if isinstance(model, onnx.ModelProto):
        limits.check_nesting(model)
        return _separated(parsing.copy_of(model, inline), inline, label, folder)
    if isinstance(model, bytes | bytearray | memoryview):
        proto = parsing.parse_file(io.BytesIO(bytes(model)), label, inline)
        return _separated(proto, inline, label, folder)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or onnx.ModelProto, not {type(model).__name__}")
    label, folder = str(model), Path(model).absolute().parent
    try:
        with open(model, "rb") as file:
            version = version_of(os.fstat(file.fileno()))
            source = _separated(parsing.parse_file(file, label, inline), inline, label, folder)
            require_unchanged(file, version)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {cause_of(error)}") from None
    return source


def _separated(
    proto: onnx.ModelProto, inline: InlineData, label: str, folder: Path | None
) -> SourceModel:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph outputs"
        raise ModelError(f"{label} is truncated or not an ONNX model: it has no {missing}")
    parsing.repair_text(proto)
    weights = _take_weights(proto, inline, folder)
    return SourceModel(proto.SerializeToString(), weights)


def add_weights(source: SourceModel, arrays: Mapping[str, np.ndarray]) -> SourceModel:
    """Makes weights of the inputs with these names. The arrays are not copied."""
    proto, weights = proto_of(source), dict(source.weights)
    for name, array in arrays.items():
        if array.size > _LARGEST_INLINE_TENSOR:
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = proto.graph.initializer.add(name=name, dims=array.shape, data_type=code)
            _replace_with_reference(tensor, name)
            weights[name] = array
        else:
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
    inputs = [info for info in proto.graph.input if info.name not in arrays]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    return SourceModel(proto.SerializeToString(), weights)


def data_files(path: Path) -> set[Path]:
    """Where a model says that its external data is. None of it is read."""
    with explaining(f"cannot read {path}", ModelError), path.open("rb") as file:
        proto = parsing.parse_file(file, str(path), InlineData())
    parsing.repair_text(proto)
    tensors = (tensor for _, tensor in named_tensors(proto))
    return {path.parent / place for place in map(external_data.location_of, tensors) if place}


def proto_of(source: SourceModel) -> onnx.ModelProto:
    return parsing.parse(source.graph, "the engine's model")


def named_tensors(proto: onnx.ModelProto) -> list[tuple[str, onnx.TensorProto]]:
    """Every initializer and tensor attribute, also of subgraphs and functions."""
    functions = (node for function in proto.functions for node in function.node)
    return [*_graph_tensors(proto.graph), *_node_tensors(functions)]


def graph_of(source: SourceModel) -> onnx.GraphProto:
    return proto_of(source).graph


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
            array, dtype = source.weights[entry.value], numpy_dtype(tensor.data_type)
            if (array.dtype, list(array.shape)) != (dtype, list(tensor.dims)):
                raise ModelError(
                    f'the weight "{entry.value}" is {array.dtype}{list(array.shape)}, '
                    f"but the model has it as {dtype}{list(tensor.dims)}"
                )
            return array, entry.value
    _check_header(tensor, tensor.name, None)
    return _decode(tensor, tensor.name), None


def _take_weights(
    proto: onnx.ModelProto, inline: InlineData, folder: Path | None
) -> dict[str, np.ndarray]:
    tensors = named_tensors(proto)
    # All at first, so that a mistake in the last is not found after reading gigabytes.
    extents = [_check_header(tensor, name, folder) for name, tensor in tensors]
    external_data.check_overlap(filter(None, extents))
    taken: dict[str, tuple[onnx.TensorProto, Hashable]] = {}
    raw: dict[Hashable, RawData] = {}  # tensors may share an extent
    for (name, tensor), extent in zip(tensors, extents):
        data = RawData(extent.length, partial(extent.chunks, name)) if extent else inline.of(tensor)
        if extent or math.prod(tensor.dims) > _LARGEST_INLINE_TENSOR:
            while name in taken:  # subgraphs may reuse names
                name += "'"
            taken[name] = tensor, extent or name
            if data:
                raw.setdefault(extent or name, data)
        elif data:
            tensor.raw_data = b"".join(data.chunks())  # in place of a token, if it has one
    copies, weights = _copied(raw), {}
    for name, (tensor, key) in taken.items():
        array = _decode(tensor, name, copies.get(key))
        weights[name] = array if key in copies else scratch.kept(array)
        _replace_with_reference(tensor, name)
    return weights


def _copied(raw: Mapping[Hashable, RawData]) -> dict[Hashable, np.ndarray]:
    """Aligned, and out of reach of whatever happens to the model's files later."""
    *starts, end = scratch.aligned_offsets(data.length for data in raw.values())
    room = scratch.Scratch(end)
    with progress.counting_bytes("Reading weights", end):
        for offset, data in zip(starts, raw.values()):
            for chunk in data.chunks():
                room.write(offset, chunk)
                offset += len(chunk)
                progress.advance(len(chunk))
    whole = room.finish()
    return {key: whole[at : at + data.length] for at, (key, data) in zip(starts, raw.items())}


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
            if attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)


def _check_header(
    tensor: onnx.TensorProto, name: str, folder: Path | None
) -> external_data.Extent | None:
    """Returns where the data lies, if that is in another file."""
    limits.check_shape(name, tensor.dims)
    if any(size < 0 for size in tensor.dims):
        raise ModelError(f'tensor "{name}" has a negative size: {list(tensor.dims)}')
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    return external_data.locate(tensor, name, numpy_dtype(tensor.data_type), folder)


def _decode(tensor: onnx.TensorProto, name: str, data: np.ndarray | None = None) -> np.ndarray:
    """From the tensor's own fields, unless its bytes are given."""
    dtype = numpy_dtype(tensor.data_type)
    try:
        if data is None:
            return numpy_helper.to_array(tensor)
        if data.size == bit_packing.packed_size(dtype, tensor.dims) and bit_width(dtype) != 6:
            return bit_packing.from_bytes(data, dtype, tuple(tensor.dims))
        fields = {"dims": tensor.dims, "data_type": tensor.data_type, "raw_data": data.tobytes()}
        return numpy_helper.to_array(onnx.TensorProto(**fields))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f'the data of tensor "{name}" does not fit {dtype}{list(tensor.dims)}: {error}'
        ) from None


def _replace_with_reference(tensor: onnx.TensorProto, key: str) -> None:
    bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    bare.external_data.add(key=_WEIGHT_KEY, value=key)
    tensor.CopyFrom(bare)
