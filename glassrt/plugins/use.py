"""A plugin at one node: its tensors and attributes there, and a one-step plan for each format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import ops
from glassrt.ir.scope import new_scope
from glassrt.plan.plan import (
    Buffer,
    Operand,
    Place,
    Plan,
    PluginStep,
    Runs,
    TensorAttribute,
    memory_order,
)
from glassrt.plan.precisions import HALF_TYPES
from glassrt.plan.signature import Signature
from glassrt.plugins import abi, patterns
from glassrt.plugins.attributes import REQUIRED
from glassrt.plugins.dims import as_dim, as_size
from glassrt.plugins.errors import PluginError, running_code_of
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor, Workspace
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tracing import trace
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import GlassError, ModelError, ShapeError, UnsupportedError
from glassrt.symbolic import Shape


@dataclass(eq=False)
class Use:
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
    def library(self) -> abi.Library | None:
        return abi.open_library(self.plugin.library) if self.plugin.library else None

    def library_has(self, runs: Runs) -> bool:
        return self.library is not None and self.library.has(runs)

    def infer(self, names: Sequence[str], declared: Mapping[str, DType]) -> None:
        """Sets the outputs. `declared` has the types that the model gives for any of the names."""
        shapes = self._output_shapes()
        types = self._output_types()
        for name, dtype, shape in zip(names, types, shapes):
            if any(isinstance(dim, int) and dim < 0 for dim in shape):
                raise ShapeError(f'its output "{name}" would have the shape {list(shape)}')
            self.outputs.append(Tensor(name, declared.get(name, dtype), shape))

    def at(self, arrays: Sequence[np.ndarray], shapes: Sequence[Shape]) -> Use:
        """The same node with fixed sizes: for these inputs, and these shapes of its outputs."""
        remaining = iter(arrays)

        def fixed(tensor: Tensor) -> Tensor:
            array = next(remaining)
            known = None if tensor.known is None else tuple(array.ravel().tolist())
            return Tensor(tensor.name, tensor.dtype, array.shape, known=known)

        return dataclasses.replace(
            self,
            inputs=[tensor and fixed(tensor) for tensor in self.inputs],
            outputs=[Tensor(x.name, x.dtype, shape) for x, shape in zip(self.outputs, shapes)],
        )

    def require_valid_shapes(self) -> None:
        """For fixed sizes. Raises ShapeError if the plugin's shape rule refuses them."""
        self._output_shapes()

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

    def plan(self, format: Format, runs: Runs | None = None) -> Plan:
        """One step, with a buffer for each operand: the plugin's GPU code, unless `runs` says."""
        plugin = self.plugin
        attributes = {name: _plain(value) for name, value in self.attributes.items()}
        matched_by = {"plugin_version": plugin.version, "plugin_namespace": plugin.namespace}
        attributes |= {name: text for name, text in matched_by.items() if text is not None}
        step = PluginStep(
            name=plugin.op_type,
            nodes=[self.node],
            op_type=plugin.op_type,
            domain=self.domain,
            runs=str(runs or Runs.LIBRARY),
            format=str(format),
            file=plugin.file,
            operands=[],
            attributes=attributes,
        )
        plan = Plan(0, Signature([], []), steps=[step])
        tensors = self.tensors(format)
        names = [*plugin.inputs, *plugin.outputs]
        numbers: dict[Tensor, int] = {}
        for name, own, tensor in zip(names, [*self.inputs, *self.outputs], tensors):
            role = "input" if name in plugin.inputs else "output"
            if own is None or tensor is None:
                step.operands.append(Operand(name, role, "", None))
            else:
                numbers[tensor] = _add_operand(plan, step, tensor, role, own.name)
        if runs is Runs.LIBRARY_SAMPLE:
            step.writes += step.reads
        if runs is None and "launch" in plugin.functions:
            self._trace(plan, step, tensors, numbers)
        elif runs is not Runs.REFERENCE:
            self._call_library(plan, step)
        return plan

    def _call_library(self, plan: Plan, step: PluginStep) -> None:
        if self.library is None:
            raise PluginError(
                f"{self.label}: the plugin has neither a launch function nor a library"
            )
        self.library.host_code(step.runs)
        step.library_digest, step.capturable = self.library.digest, self.plugin.capturable
        (nbytes,) = self.plugin.workspace.shape(self._bindings())
        if nbytes != 0:
            _add_operand(plan, step, Workspace(as_size(nbytes), "uint8"), "workspace", "")

    def _trace(
        self, plan: Plan, step: PluginStep, tensors: list[Tensor | None], numbers: dict[Tensor, int]
    ) -> None:
        def buffer_of(tensor: Tensor) -> int:
            if tensor not in numbers:
                if not isinstance(tensor, Workspace):
                    raise PluginError(f'"{tensor.name}" is neither an operand nor a Workspace')
                numbers[tensor] = _add_operand(plan, step, tensor, "workspace", "")
            return numbers[tensor]

        try:
            with new_scope() as scope:
                returned = self.plugin.call("launch", tensors, self.attributes)
            if scope.requirements:
                raise PluginError("require_equal belongs in the plugin's shapes function")
            with running_code_of("its launch function", self.plugin.file):
                for launch in returned if isinstance(returned, list | tuple) else [returned]:
                    kernel, traced = trace(launch, len(plan.kernels), buffer_of, self.plugin.file)
                    plan.kernels.append(kernel)
                    step.launches.append(traced)
        except GlassError as error:
            raise PluginError(f"{self.label}, as {step.format}: {error}") from error.__cause__
        all_triton = all(getattr(kernel, "language", "") == "triton" for kernel in plan.kernels)
        step.runs = str(Runs.TRITON if all_triton else Runs.CUDA)

    def _bindings(self) -> patterns.Bindings:
        described = [
            (name, pattern, tensor.dims)
            for (name, pattern), tensor in zip(self.plugin.inputs.items(), self.inputs)
            if pattern and tensor
        ]
        return patterns.bind(described, self.attributes, ops.require_equal)

    def _output_shapes(self) -> list[Shape]:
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


def step_of(plan: Plan) -> PluginStep:
    (step,) = plan.steps
    assert isinstance(step, PluginStep)
    return step


def _add_operand(plan: Plan, step: PluginStep, tensor: Tensor, role: str, model_name: str) -> int:
    number = len(plan.buffers)
    stored = tuple(tensor.dims[axis] for axis in memory_order(tensor.layout, tensor.rank))
    plan.buffers.append(Buffer(Place.ARENA, tensor.dtype, sym.product(stored), shape=stored))
    known = tensor.known is not None
    step.operands.append(
        Operand(tensor.name, role, model_name, number, tensor.dims, tensor.layout, known)
    )
    (step.reads if role == "input" else step.writes).append(number)
    return number


def _by_precision(format: Format) -> int:
    return -sum(dtype.itemsize for dtype in format.types if dtypes.is_float(dtype))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return TensorAttribute(value.dtype, value.shape, value.tobytes())
    return value
