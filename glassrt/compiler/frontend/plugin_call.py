"""A plugin at one node: its tensors and attributes there, and the formats that fit them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import Graph, Node, ops
from glassrt.ir.ops.external import ExternalCall
from glassrt.plan.precisions import HALF_TYPES
from glassrt.plan.signature import Sizes
from glassrt.plugins import patterns
from glassrt.plugins.attributes import REQUIRED
from glassrt.plugins.dims import as_dim
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor
from glassrt.plugins.plugin import Plugin
from glassrt.runtime.library import Library, open_library
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, PluginError, ShapeError, UnsupportedError
from glassrt.symbolic import Shape


@dataclass(eq=False)
class PluginInstance:
    plugin: Plugin
    node: str
    attributes: dict[str, Any]
    inputs: list[Tensor | None]  # as the model has them, and under its names
    outputs: list[Tensor] = field(default_factory=list)
    domain: str = ""
    pinned: Format | None = None

    @property
    def label(self) -> str:
        return f'{self.plugin.op_type} "{self.node}"'

    @property
    def given(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def library(self) -> Library | None:
        return open_library(self.plugin.library) if self.plugin.library else None

    def library_has(self, runs: str) -> bool:
        return self.library is not None and self.library.has(runs)

    def infer(self, names: Sequence[str], declared: Mapping[str, DType]) -> None:
        """Sets the outputs. `declared` has the types that the model gives for any of the names."""
        shapes = self._inferred_shapes()
        types = self._output_types()
        for name, dtype, shape in zip(names, types, shapes):
            if any(isinstance(dim, int) and dim < 0 for dim in shape):
                raise ShapeError(f'its output "{name}" would have the shape {list(shape)}')
            self.outputs.append(Tensor(name, declared.get(name, dtype), shape))

    def output_shapes(self, sizes: Sizes) -> list[Shape]:
        return [shape_at(tensor, sizes) for tensor in self.outputs]

    def at(self, arrays: Sequence[np.ndarray], shapes: Sequence[Shape]) -> PluginInstance:
        """The same node with fixed sizes: for these inputs, and these shapes of its outputs."""

        def fixed(tensor: Tensor, array: Any) -> Tensor:
            known = None if tensor.known is None else tuple(array.ravel().tolist())
            return Tensor(tensor.name, tensor.dtype, array.shape, known=known)

        inputs = [x and fixed(x, array) for x, array in zip(self.inputs, self.spread(arrays))]
        outputs = [Tensor(x.name, x.dtype, shape) for x, shape in zip(self.outputs, shapes)]
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)

    def require_valid_shapes(self) -> None:
        """For fixed sizes. Raises ShapeError if the plugin's shape rule refuses them."""
        self._inferred_shapes()

    def formats(self, precision: str) -> list[Format]:
        """Those that may serve here, the most precise first."""
        if self.pinned:
            return [self.pinned]
        reasons = {format: self._why_not(format, precision) for format in self.plugin.formats}
        usable = [format for format, reason in reasons.items() if reason is None]
        if not usable:
            lines = [f"  {format}: {reason}" for format, reason in reasons.items()]
            raise PluginError(
                "\n".join([f"{self.label}: none of the plugin's formats fits", *lines])
            )
        return sorted(usable, key=_by_precision)

    def narrows_to_fp16(self, format: Format) -> bool:
        pairs = zip([*self.inputs, *self.outputs], format.types)
        return any(x and x.dtype.itemsize > 2 and dtype == dtypes.FLOAT16 for x, dtype in pairs)

    def formats_at_any_precision(self) -> list[Format]:
        fit = (f for f in self.plugin.formats if any(not self._why_not(f, p) for p in HALF_TYPES))
        return [self.pinned] if self.pinned else sorted(fit, key=_by_precision)

    def tensors(self, format: Format) -> list[Tensor | None]:
        """The inputs and then the outputs, as the plugin gets them in this format."""
        names = [*self.plugin.inputs, *self.plugin.outputs]
        entries = zip(names, [*self.inputs, *self.outputs], format.types, format.layouts)
        return [
            x and Tensor(name, dtype, x.dims, layout, x.known) for name, x, dtype, layout in entries
        ]

    def by_reference(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For fixed sizes. Half types go in and come out as float32."""
        if not any(tensor.size for tensor in self.outputs):
            return [np.zeros(sym.fixed(tensor.dims), tensor.dtype) for tensor in self.outputs]
        operands = [x.astype(dtypes.compute_type(x.dtype), copy=False).view() for x in arrays]
        for operand in operands:
            operand.flags.writeable = False
        with np.errstate(all="ignore"):
            returned = self.plugin.call("reference", self.spread(operands), self.attributes)
            results = returned if isinstance(returned, list | tuple) else [returned]
            shapes = [None if x is None else np.shape(x) for x in results]
            if shapes != [tensor.dims for tensor in self.outputs]:
                raise PluginError(
                    f"{self.label}: the reference gave the shapes {shapes}, and the shape rule "
                    f"{[tensor.dims for tensor in self.outputs]}"
                )
            return self.widened(results)

    def spread(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """With None for each input that the node leaves out."""
        remaining = iter(arrays)
        return [next(remaining) if tensor else None for tensor in self.inputs]

    def widened(self, results: Sequence[Any]) -> list[np.ndarray]:
        """In the types that NumPy computes with."""
        pairs = zip(results, self.outputs)
        return [np.asarray(x).astype(dtypes.compute_type(tensor.dtype)) for x, tensor in pairs]

    def workspace_bytes(self) -> sym.Dim:
        """Of a library."""
        return self.plugin.workspace.shape(self._bindings())[0]

    def _bindings(self) -> patterns.Bindings:
        described = [
            (name, pattern, tensor.dims)
            for (name, pattern), tensor in zip(self.plugin.inputs.items(), self.inputs)
            if pattern and tensor
        ]
        return patterns.bind(described, self.attributes, ops.require_equal)

    def _inferred_shapes(self) -> list[Shape]:
        plugin, bindings = self.plugin, self._bindings()
        if "shapes" not in plugin.functions:
            if None in plugin.outputs.values():
                raise PluginError(
                    "the plugin gives its outputs no shapes, and has no shapes function"
                )
            return [pattern.shape(bindings) for pattern in plugin.outputs.values() if pattern]
        inputs = [x and dataclasses.replace(x, name=n) for n, x in zip(plugin.inputs, self.inputs)]
        shapes = plugin.call("shapes", inputs, self.attributes)
        nested = isinstance(shapes, Sequence) and shapes and isinstance(shapes[0], Sequence)
        shapes = shapes if nested else [shapes]
        if len(shapes) != len(plugin.outputs) or not all(isinstance(s, Sequence) for s in shapes):
            raise PluginError(
                f"the plugin's shapes function must return a shape for each of "
                f"{list(plugin.outputs)}, not {shapes!r:.80}"
            )
        return [tuple(map(as_dim, shape)) for shape in shapes]

    def _output_types(self) -> list[DType]:
        """Those of the format that takes the node's own floats; else floats follow its first."""
        if self.plugin.output_types:
            return self.plugin.output_types
        formats = [self.pinned] if self.pinned else self.plugin.formats
        floats = {i: x.dtype for i, x in enumerate(self.inputs) if x and dtypes.is_float(x.dtype)}
        for format in formats:
            if floats and all(format.types[i] == dtype for i, dtype in floats.items()):
                return list(format.types[len(self.inputs) :])
        own = next(iter(floats.values()), dtypes.FLOAT32)
        return [own if dtypes.is_float(t) else t for t in formats[0].types[len(self.inputs) :]]

    def _why_not(self, format: Format, precision: str) -> str | None:
        for own, tensor in zip([*self.inputs, *self.outputs], self.tensors(format)):
            if own is None or tensor is None:
                continue
            if tensor.layout == "channels_last" and tensor.rank < 3:
                return f'"{tensor.name}" has too few axes for channels_last'
            if own.dtype == tensor.dtype:
                continue
            if (
                dtypes.is_float(own.dtype) != dtypes.is_float(tensor.dtype)
                or dtypes.is_narrow(own.dtype)
                or tensor.dtype == dtypes.BOOL
            ):
                return f'"{tensor.name}" is {own.dtype} in the model'
            loses = dtypes.is_float(own.dtype) and tensor.dtype.itemsize <= own.dtype.itemsize
            if loses and tensor.dtype != HALF_TYPES.get(precision):
                return f'"{tensor.name}" is {own.dtype}, and the precision is {precision}'
        return None


def node_attributes(plugin: Plugin, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of the plugin, with the node's value or else the default."""
    if unknown := [name for name in given if name not in plugin.attributes]:
        raise UnsupportedError(
            f"its attributes {unknown} are not among the plugin's, {list(plugin.attributes)}"
        )
    values = {}
    for name, attribute in plugin.attributes.items():
        if name not in given and attribute.default is REQUIRED:
            raise ModelError(
                f'it lacks the attribute "{name}", which the plugin has no default for'
            )
        values[name] = attribute.convert(name, given[name]) if name in given else attribute.default
    return values


@dataclass(frozen=True, eq=False)
class PluginCall(ExternalCall):
    """Its operands are the model's until a format is chosen, and then that format's."""

    instance: PluginInstance
    watched: bool = False  # whether a wider format takes over if an FP16 result overflows

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return self.instance.plugin.op_type


def plugin_nodes(graph: Graph) -> dict[PluginInstance, Node]:
    return {node.op.instance: node for node in graph.all_nodes() if isinstance(node.op, PluginCall)}


def shape_at(tensor: Tensor, sizes: Sizes) -> tuple[int, ...]:
    return tuple(max(0, sym.evaluate(dim, sizes)) for dim in tensor.dims)


def _by_precision(format: Format) -> int:
    return -sum(dtype.itemsize for dtype in format.types if dtypes.is_float(dtype))
