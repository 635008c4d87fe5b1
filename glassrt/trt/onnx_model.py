"""The ONNX model behind a network: what it says of its tensors, and a script's edits to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.inputs import Declared, declared_inputs
from glassrt.compiler.frontend.model_file import (
    graph_of,
    named_tensors,
    numpy_dtype,
    proto_of,
    read_model,
)
from glassrt.compiler.frontend.nodes import is_built_in
from glassrt.compiler.frontend.order import all_graphs, all_nodes, node_name
from glassrt.compiler.frontend.registry import (
    NEWEST_KNOWN_OPSET,
    SpecializationNeeded,
)
from glassrt.plan.options import BuildOptions
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.support.dtypes import FLOAT32, DType
from glassrt.support.errors import BuildError
from glassrt.trt.enums import NUMPY_TYPES, DataType

if TYPE_CHECKING:
    from glassrt.trt.layers.tensors import ITensor

Facts = tuple[DType, tuple[int, ...] | None]  # the type, and the shape if the rank is known


def read(model: Any, path: str | None = None) -> SourceModel:
    """`path` says where a model given as bytes keeps its external weights."""
    return read_model(model, Path(path).absolute().parent if path else None)


class OnnxModel:
    """Making one imports the model, so it raises whatever is wrong with it."""

    def __init__(self, source: SourceModel, plugins: list[Any]) -> None:
        self._source, self.plugins = source, plugins
        self._proto = proto_of(source)
        graph = self._proto.graph
        self.name: str = graph.name
        self.nodes: Sequence[onnx.NodeProto] = graph.node
        self.output_names = list(dict.fromkeys(info.name for info in graph.output))
        self.is_edited = False  # in a way that may change shapes or types
        inputs = declared_inputs(graph)
        self._facts = {declared.name: _facts(declared) for declared in inputs}
        self.dimension_names = {
            x.name: {axis: dim for axis, dim in enumerate(x.dims or ()) if isinstance(dim, str)}
            for x in inputs
        }
        self.input_names = list(self._facts)
        try:
            signature = import_model(source, BuildOptions(), None, PluginSet(plugins)).signature
        except SpecializationNeeded as needed:
            self.shape_inputs = set(needed.inputs)
            return
        self.shape_inputs = {value.input for value in signature.host_values}
        for spec in signature.outputs:
            shape = tuple(dim if isinstance(dim, int) else -1 for dim in spec.shape)
            self._facts.setdefault(spec.name, (spec.dtype, shape))

    @functools.cached_property
    def has_fp8_nodes(self) -> bool:
        """Whether the model itself quantizes to FP8."""
        fp8, nodes = onnx.TensorProto.FLOAT8E4M3FN, list(all_nodes(self._proto))
        typed = (a for node in nodes for a in node.attribute if a.name in ("to", "output_dtype"))
        types = {a.i for a in typed} | {t.data_type for _, t in named_tensors(self._proto)}
        kinds = {node.op_type for node in nodes}
        return "TRT_FP8DequantizeLinear" in kinds or (fp8 in types and "DequantizeLinear" in kinds)

    def facts(self, name: str) -> Facts:
        return self._facts.get(name) or self._inferred.get(name, (FLOAT32, None))

    @functools.cached_property
    def _inferred(self) -> dict[str, Facts]:
        try:
            graph = onnx.shape_inference.infer_shapes(self._proto, data_prop=True).graph
        except onnx.shape_inference.InferenceError:
            graph = self._proto.graph
        typed = (i for i in (*graph.value_info, *graph.output) if i.type.tensor_type.elem_type)
        weights = {t.name: (numpy_dtype(t.data_type), tuple(t.dims)) for t in graph.initializer}
        return {info.name: _facts(Declared.of(info)) for info in typed} | weights


def with_interface(
    source: SourceModel, inputs: Mapping[ITensor, str], outputs: Mapping[ITensor, str]
) -> SourceModel:
    """The model with these inputs and outputs. Each comes with the name that its nodes know."""
    proto = proto_of(source)
    graph = proto.graph
    taken = {*names_in(graph), *inputs.values()}
    listed = {tensor.name for tensor in (*inputs, *outputs)}
    if len(listed) < len({*inputs, *outputs}):
        raise BuildError("two of the network's inputs and outputs have the same name")

    # An edited tensor keeps its nodes, under a name of its own, and a Cast leads in or out.
    inner: dict[str, str] = {}
    known = {**outputs, **inputs}
    edited = [t for t in (*inputs, *outputs) if t.dtype != t._own_dtype or t.name != known[t]]
    for name in (tensor.name for tensor in edited if tensor.name in taken):
        inner[name] = name
        while inner[name] in taken | listed:
            inner[name] += "'"
        taken.add(inner[name])
    declared = {info.name: info for info in (*graph.output, *graph.input)}
    infos = {t: _info(t, declared.get(name)) for t, name in known.items()}
    stored = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    weights = [info for info in graph.input if info.name in stored]
    _rename(graph, inner)

    for tensor in dict.fromkeys(edited):
        name = inner.get(known[tensor], known[tensor])
        if tensor in inputs:
            own = _code(tensor._own_dtype)
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=own))
        elif tensor.dtype != tensor._own_dtype:
            wanted = _code(tensor.dtype)
            graph.node.append(onnx.helper.make_node("Cast", [name], [tensor.name], to=wanted))
        else:
            graph.node.append(onnx.helper.make_node("Identity", [name], [tensor.name]))
    del graph.input[:], graph.output[:]
    graph.input.extend([*(infos[tensor] for tensor in inputs), *weights])
    graph.output.extend(infos[tensor] for tensor in outputs)
    return SourceModel(proto.SerializeToString(), source.weights)


def _info(tensor: ITensor, declared: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto:
    """What the file declares holds, as far as the script has not changed it."""
    sizes = tensor._full_shape
    info = onnx.helper.make_tensor_value_info(tensor.name, _code(tensor.dtype), _open(sizes))
    kind = info.type.tensor_type
    old = declared.type.tensor_type if declared else None
    if old and not tensor._is_reshaped:
        kind.CopyFrom(old)
        if tensor.dtype != tensor._own_dtype:
            kind.elem_type = _code(tensor.dtype)
    elif old and len(old.shape.dim) == len(kind.shape.dim):  # a dynamic dim keeps its name
        for before, dim in zip(old.shape.dim, kind.shape.dim):
            if before.dim_param and not dim.HasField("dim_value"):
                dim.dim_param = before.dim_param
    for axis, dim in enumerate(kind.shape.dim):
        if not dim.HasField("dim_value") and (name := tensor._name_of_axis(axis)):
            dim.dim_param = name
    return info


def weights_by_layer(source: SourceModel) -> dict[str, tuple[str, list[str]]]:
    """Each node's operator and inputs, by the node's name."""
    return {node_name(node): (node.op_type, list(node.input)) for node in graph_of(source).node}


def knows_operator(name: str) -> bool:
    return any(is_built_in(domain, name, NEWEST_KNOWN_OPSET) for domain in ("", "com.microsoft"))


def _facts(declared: Declared) -> Facts:
    if declared.dims is None:
        return declared.dtype, None
    return declared.dtype, tuple(dim if isinstance(dim, int) else -1 for dim in declared.dims)


def _open(shape: Sequence[int] | None) -> list[int | None] | None:
    return None if shape is None else [size if size >= 0 else None for size in shape]


def _code(dtype: DataType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[dtype])


def names_in(outermost: onnx.GraphProto) -> Iterator[str]:
    for graph in all_graphs(outermost):
        yield from (item.name for item in (*graph.input, *graph.initializer))
        yield from (name for node in graph.node for name in node.output)


def _rename(outermost: onnx.GraphProto, new: Mapping[str, str]) -> None:
    for graph in all_graphs(outermost) if new else ():
        for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.name = new.get(item.name, item.name)
        for node in graph.node:
            if not node.name and not new.keys().isdisjoint(node.output):
                node.name = node_name(node)  # reports call it by its first output
            node.input[:] = [new.get(name, name) for name in node.input]
            node.output[:] = [new.get(name, name) for name in node.output]
