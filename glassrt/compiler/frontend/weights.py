"""Lists a model's weights by their ONNX names, and makes a model with other ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from glassrt.compiler.frontend.model_file import named_tensors, proto_of, tensor_data
from glassrt.compiler.frontend.order import all_nodes
from glassrt.plan.source import SourceModel
from glassrt.runtime.host_arrays import as_host_array
from glassrt.support import dtypes, scratch
from glassrt.support.errors import InputError, ModelError
from glassrt.support.slabs import any_in


def weights_of(source: SourceModel) -> dict[str, np.ndarray]:
    """Read-only arrays: the initializers, and the larger tensors of Constant nodes."""
    proto = proto_of(source)
    arrays = {name: np.asarray(array).view() for name, _, array in _weights(proto, source)}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def with_weights(source: SourceModel, given: Mapping[str, Any]) -> SourceModel:
    proto = proto_of(source)
    found = list(_weights(proto, source))
    unknown = sorted(map(str, given.keys() - {name for name, _, _ in found}))
    if unknown:
        raise InputError(f"the model has no weights named {unknown}; see engine.weights")
    large = dict(source.weights)
    for name, tensor, old in found:
        if name not in given:
            continue
        new = _replacement(name, old, given[name])
        if name in large:
            large[name] = new
        else:
            tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    return SourceModel(proto.SerializeToString(), large)


def with_weights_of(source: SourceModel, other: SourceModel) -> SourceModel:
    """The two may differ only in the values of tensors, and in labels such as node names."""
    ours, theirs = proto_of(source), proto_of(other)
    for kind, mine, others in zip(("opset", "tensor", "node"), _outline(ours), _outline(theirs)):
        for key in sorted(mine.keys() | others.keys()):
            if mine.get(key) != others.get(key):
                raise ModelError(
                    f'the new weights come from a different model: its {kind} "{key}" differs. '
                    "Build it, or give the weights that apply as a dict"
                )
    known = {name: array for name, _, array in _weights(ours, source)}
    for name, _, array in _weights(theirs, other):
        _require_numbers(name, array, known.get(name, array))
    # Precisions and ranges are kept by node name.
    names = {tuple(node.output): node.name for node in all_nodes(ours)}
    if [node.name for node in all_nodes(ours)] != [node.name for node in all_nodes(theirs)]:
        for node in all_nodes(theirs):
            node.name = names[tuple(node.output)]
    return SourceModel(theirs.SerializeToString(), other.weights)


def _weights(
    proto: onnx.ModelProto, source: SourceModel
) -> Iterator[tuple[str, onnx.TensorProto, np.ndarray]]:
    computed = {name for node in all_nodes(proto) for name in node.output}
    for name, tensor in named_tensors(proto):
        array, stored_as = tensor_data(tensor, source)
        if stored_as or name not in computed:
            yield stored_as or name, tensor, array


def _replacement(name: str, old: np.ndarray, given: Any) -> np.ndarray:
    new = as_host_array(given, name, old.dtype, "weight")
    if new.shape != old.shape:
        raise InputError(f'weight "{name}" has shape {list(old.shape)}, not {list(new.shape)}')
    _require_numbers(name, new, old)
    return scratch.kept(new)


def _require_numbers(name: str, new: np.ndarray, old: np.ndarray) -> None:
    if dtypes.is_float(new.dtype) and any_in(new, np.isnan) and not any_in(old, np.isnan):
        raise InputError(f'the new values of weight "{name}" include NaN')


def _outline(proto: onnx.ModelProto) -> list[dict[str, Any]]:
    def settings(node: onnx.NodeProto) -> dict[str, bytes]:
        plain = (a for a in node.attribute if not a.HasField("t") and not a.HasField("g"))
        return {attribute.name: attribute.SerializeToString() for attribute in plain}

    return [
        {opset.domain or "ai.onnx": opset.version for opset in proto.opset_import},
        {name: (tensor.data_type, list(tensor.dims)) for name, tensor in named_tensors(proto)},
        {
            ", ".join(node.output): (node.op_type, list(node.input), settings(node))
            for node in all_nodes(proto)
        },
    ]
