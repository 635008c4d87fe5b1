"""Imports the nodes that plugins take."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend import tensorrt_plugins
from glassrt.compiler.frontend.order import domain_of
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance, node_attributes
from glassrt.compiler.frontend.registry import find_converter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import TensorType, on_device
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor
from glassrt.plugins.loading import PluginSet
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tensorrt import Creator
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, UnsupportedError, notice

FORMAT_ATTRIBUTE = "plugin_format"  # on a node, it names the one format to use
PORTING_GUIDE = '"TensorRT\'s C++ plugins" in docs/plugins.md'
_NAMESPACE = "plugin_namespace"
_MATCHING = {"plugin_version": "1", _NAMESPACE: ""}
_DECIDED_BY_DATA = "a plugin cannot take a tensor whose size the data decides"


def plugin_for(plugins: PluginSet, node: onnx.NodeProto) -> Plugin | None:
    if not plugins.plugins:
        return None
    texts = {a.name: a.s.decode(errors="replace") for a in node.attribute if a.name in _MATCHING}
    if node.op_type == tensorrt_plugins.WRAPPER:
        held = {a.name: a.s.decode(errors="replace") for a in node.attribute if a.name != "data"}
        found = plugins.find(held.get("name", ""), held.get("version"), held.get("namespace"))
        if isinstance(found, Creator):
            return found
    named = (fallback | texts for fallback in (_MATCHING, _MATCHING | {_NAMESPACE: node.domain}))
    return next(filter(None, (plugins.find(node.op_type, *x.values()) for x in named)), None)


def is_custom(node: onnx.NodeProto) -> bool:
    """Whether it is neither ONNX's nor ONNX Runtime's."""
    return node.domain != "com.microsoft" and not onnx.defs.has(node.op_type, domain_of(node))


def explain_tensorrt_libraries(
    plugins: PluginSet, custom: Iterable[onnx.NodeProto], unsupported: bool
) -> list[str]:
    """Lines for the error if there are `unsupported` operators. Else there is a notice."""
    if not plugins.tensorrt_libraries:
        return []
    files = ", ".join(map(str, plugins.tensorrt_libraries))
    start = f"{files}: built for TensorRT's C++ ABI, which GlassRT cannot load"
    if unsupported:
        return [f"{start}. Compile it with GlassRT's headers: see {PORTING_GUIDE}."]
    ours = [
        n.op_type
        for n in custom
        if not plugin_for(plugins, n) and find_converter(n.domain, n.op_type, 1 << 30)
    ]
    names = ", ".join(dict.fromkeys(ours))
    end = (
        f"GlassRT has {names} built in, and uses its own" if ours else "The model does not need it"
    )
    notice(f"{start}. {end}")
    return []


def import_plugin_node(
    plugin: Plugin,
    node: onnx.NodeProto,
    name: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    declared: Mapping[str, DType],
) -> tuple[Value, ...]:
    given = {key: _plain(value) for key, value in attributes.items()}
    pinned = given.pop(FORMAT_ATTRIBUTE, None)
    if isinstance(plugin, Creator):
        count = max((i + 1 for i, x in enumerate(inputs) if x is not None), default=0)
        tensors = _tensors(list(map(str, range(count))), set(), node, inputs)
        values = tensorrt_plugins.attributes_for(plugin, node, given)
        present = list(filter(None, tensors))
        plugin = tensorrt_plugins.NodePlugin(plugin, name, present, node.output, values)
    else:
        values = _declared_attributes(plugin, node, given)
        tensors = _tensors(list(plugin.inputs), plugin.optional, node, inputs)
        plugin = plugin.at_node(tensors, values)
    instance = PluginInstance(plugin, name, values, tensors, domain=node.domain)
    if pinned is not None:
        instance.pinned = Format.parse(pinned, len(plugin.inputs) + len(plugin.outputs))
        if instance.pinned not in plugin.formats:
            raise ModelError(
                f"its {FORMAT_ATTRIBUTE}, {pinned}, is not one of the plugin's formats"
            )
    names = [*node.output, *[""] * len(plugin.outputs)]
    instance.infer([output or own for output, own in zip(names, plugin.outputs)], declared)
    dims = [dim for tensor in [*instance.given, *instance.outputs] for dim in tensor.dims]
    if on_device(*dims):
        raise UnsupportedError(_DECIDED_BY_DATA)
    # An input's elements are read on the host only if a shape needs them.
    instance.inputs = [
        x and _without_unread_elements(x, sym.symbols_in(*dims)) for x in instance.inputs
    ]
    types = tuple(TensorType(tensor.dtype, tensor.dims) for tensor in instance.outputs)
    results = apply_many(PluginCall(types, instance), *(x for x in inputs if x is not None))
    return _cut_to_size(results, plugin.counted)


def _cut_to_size(
    results: Sequence[Value], counted: Mapping[tuple[int, int], int]
) -> tuple[Value, ...]:
    """An output with a size that the data decides lies densely at the start of its room."""
    shapes = [list(y.shape) for y in results]
    sizes: dict[int, sym.Dim] = {}
    for (output, axis), holder in counted.items():
        if holder not in sizes:
            bound, count = shapes[output][axis], ops.cast(results[holder], dtypes.INT64)
            fits = (count >= 0) & (count <= ops.dims_tensor([bound], ()))
            ops.check(fits, "the plugin gave a size outside its bounds")
            sizes[holder] = ops.as_dim(ops.where(fits, count, 0), bound)
        shapes[output][axis] = sizes[holder]

    def cut(y: Value, shape: list[sym.Dim]) -> Value:
        if tuple(shape[1:]) == y.shape[1:]:
            return y if tuple(shape) == y.shape else ops.slice_axis(y, 0, 0, shape[0])
        return ops.reshape(
            ops.slice_axis(ops.reshape(y, [y.size]), 0, 0, sym.product(shape)), shape
        )

    return tuple(map(cut, results, shapes))


def _declared_attributes(
    plugin: Plugin, node: onnx.NodeProto, given: dict[str, Any]
) -> dict[str, Any]:
    given = {key: x for key, x in given.items() if key not in _MATCHING or key in plugin.attributes}
    raw = {key for key, attribute in plugin.attributes.items() if attribute.kind is bytes}
    given |= {a.name: a.s for a in node.attribute if a.name in raw and a.type == a.STRING}
    return node_attributes(plugin, given)


def _tensors(
    names: list[str], optional: set[str], node: onnx.NodeProto, inputs: Sequence[Any]
) -> list[Tensor | None]:
    if any(x is not None for x in inputs[len(names) :]):
        raise ModelError(f"it has {len(inputs)} inputs, and the plugin takes {names}")
    tensors: list[Tensor | None] = []
    for position, name in enumerate(names):
        x = inputs[position] if position < len(inputs) else None
        if x is None and name not in optional:
            raise ModelError(f'it lacks the input "{name}"; the plugin takes {names}')
        if x is not None and not isinstance(x, Value):
            raise UnsupportedError(f'its input "{name}" is not a tensor')
        if x is None:
            tensors.append(None)
        else:
            tensors.append(Tensor(node.input[position], x.dtype, x.shape, known=_elements(x)))
    if on_device(*(dim for x in tensors if x for dim in x.dims)):
        raise UnsupportedError(_DECIDED_BY_DATA)
    return tensors


def _elements(x: Value) -> sym.Shape | None:
    if x.symbolic is None or not dtypes.is_integer(x.dtype):
        return None
    return tuple(dim if isinstance(dim, sym.Expr) else int(dim) for dim in x.symbolic.flat)


def _without_unread_elements(tensor: Tensor, read: frozenset[sym.Symbol]) -> Tensor:
    symbols = sym.symbols_in(*(tensor.known or ()))
    unread = any(s.source is not sym.Source.SHAPE for s in symbols - read)
    return dataclasses.replace(tensor, known=None) if unread else tensor


def _plain(attribute: Any) -> Any:
    return np.asarray(attribute.array) if isinstance(attribute, Value) else attribute
