"""A registered plugin. Its outputs and formats depend on the node, so each gets its own Plugin."""

from __future__ import annotations

import copy
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import PluginInfo, TensorAttribute
from glassrt.plugins import launches
from glassrt.plugins.attributes import Attribute
from glassrt.plugins.dims import as_size
from glassrt.plugins.errors import running_code_of
from glassrt.plugins.formats import Format
from glassrt.plugins.plugin import Plugin
from glassrt.support.errors import PluginError
from glassrt.trt.enums import DATA_TYPES, NUMPY_TYPES, DataType
from glassrt.trt.python_plugins.aot import launches_of
from glassrt.trt.python_plugins.combinations import AutoTuneCombination
from glassrt.trt.python_plugins.running import Impl
from glassrt.trt.python_plugins.signatures import (
    attributes_of,
    element_type,
    hints_of,
    parameters_of,
)
from glassrt.trt.python_plugins.tensors import SizeTensorDesc, TensorDesc, format_of

AOT = "aot"  # on a node, it chooses between `impl` and `aot_impl`
Attributes = Mapping[str, Any]


class Definition(Plugin):
    def __init__(self, namespace: str, name: str, rule: Callable[..., Any]) -> None:
        inputs, self.kinds = parameters_of(rule)
        super().__init__(
            name,
            inputs=inputs,
            outputs=["outputs"],
            attributes={AOT: Attribute(bool, None)} | attributes_of(rule, self.kinds),
            version="1",
            namespace=namespace,
        )
        self.file = rule.__code__.co_filename
        self.prefers_aot = True  # where the node does not say, and there are both
        self.theirs: dict[str, Callable[..., Any]] = {"register": rule}  # by decorator
        self.functions["enqueue"] = self._impl_at

    def preferring_jit(self) -> Definition:
        other = copy.copy(self)
        other.prefers_aot = False
        return other

    def count_outputs(self, inputs: Sequence[Any] | None, attributes: Attributes) -> int:
        """`inputs` are a network's tensors. Without them, the rule's annotation has to tell."""
        if inputs is None:
            returned = hints_of(self.theirs["register"]).get("return")
            return len(typing.get_args(returned)) or 1
        descs = [
            TensorDesc(
                [_unknown(i, axis) if n < 0 else n for axis, n in enumerate(x.shape)], x.dtype
            )
            for i, x in enumerate(inputs)
        ]
        defaults = {name: x.default for name, x in self.attributes.items()}
        return len(self._outputs(descs, defaults | dict(attributes))[0])

    def at_node(self, inputs: Sequence[Any], attributes: Attributes) -> Plugin:
        descs = list(map(_described, inputs))
        outputs, aliases = self._outputs(descs, attributes)
        plugin = Plugin(
            self.op_type,
            inputs=list(self.inputs),
            outputs=[f"outputs[{i}]" for i in range(len(outputs))],
            formats=self._formats(descs, outputs, aliases, attributes),
            attributes=self.attributes,
            version=self.version,
            namespace=self.namespace,
        )
        plugin.file, plugin.counted = self.file, _counted(outputs)
        plugin.output_types = [NUMPY_TYPES[y.dtype] for y in outputs]
        plugin.shapes(functools.partial(self._shapes, attributes))
        if self._is_aot(attributes):
            plugin.launch(functools.partial(self._launches, attributes))
        if "impl" in self.theirs:
            plugin.functions["enqueue"] = self._impl_at
        return plugin

    def _is_aot(self, attributes: Attributes) -> bool:
        asked = None if AOT in self.kinds else attributes[AOT]
        wanted = {None: ["impl", "aot_impl"], False: ["impl"], True: ["aot_impl"]}[asked]
        found = [role for role in wanted if role in self.theirs]
        if not found:
            raise PluginError(f"{self.namespace}::{self.op_type} has no {' or '.join(wanted)}")
        return found[-1 if self.prefers_aot else 0] == "aot_impl"

    def _keywords(self, role: str, attributes: Attributes, tactic: int = 0) -> dict[str, Any]:
        """Those that the function names, with arrays in the types of the rule's annotations."""
        values: dict[str, Any] = {"tactic": tactic}
        for name, kind in self.kinds.items():
            value = attributes[name]
            if isinstance(value, TensorAttribute):
                value = np.frombuffer(value.data, value.dtype).reshape(value.shape)
            is_array = isinstance(value, np.ndarray)
            values[name] = np.array(value, element_type(kind), ndmin=1) if is_array else value
        named = inspect.signature(self.theirs[role]).parameters
        return {name: value for name, value in values.items() if name in named}

    def _call(self, role: str, inputs: Sequence[TensorDesc], **keywords: Any) -> Any:
        function = self.theirs[role]
        what = f"the {role} function of {self.namespace}::{self.op_type}"
        with running_code_of(what, function.__code__.co_filename):
            return function(*inputs, **keywords)

    def _outputs(
        self, inputs: Sequence[TensorDesc], attributes: Attributes
    ) -> tuple[list[TensorDesc], dict[int, int]]:
        """And for each output that changes an input in place, that input's position."""
        given = [x.like() for x in inputs]
        returned = self._call("register", given, **self._keywords("register", attributes))
        outputs = list(returned) if isinstance(returned, list | tuple) else [returned]
        valid = (isinstance(y, TensorDesc) and isinstance(y.dtype, DataType) for y in outputs)
        if not outputs or not all(valid):
            raise PluginError(
                f"the register function must return TensorDescs, not {returned!r:.80}"
            )
        aliases = {
            i: given.index(y._aliased_to) for i, y in enumerate(outputs) if y._aliased_to in given
        }
        for i, position in aliases.items():
            y, x = outputs[i], inputs[position]
            if (y.dtype, y.shape_expr._dims) != (x.dtype, x.shape_expr._dims):
                raise PluginError(
                    f"output {i} is aliased, so it must keep its input's shape and type"
                )
        if len(set(aliases.values())) < len(aliases):
            raise PluginError("two outputs are aliased to the same input")
        return outputs, aliases

    def _shapes(self, attributes: Attributes, *inputs: launches.Tensor) -> list[list[Any]]:
        """With the upper bound of each size that the data decides."""
        outputs, _ = self._outputs(list(map(_described, inputs)), attributes)
        return [[as_size(sym.upper_bound(dim)) for dim in y.shape_expr._dims] for y in outputs]

    def _formats(
        self,
        inputs: list[TensorDesc],
        outputs: list[TensorDesc],
        aliases: Mapping[int, int],
        attributes: Attributes,
    ) -> list[str]:
        tensors = [*inputs, *outputs]
        if "autotune" not in self.theirs:
            return ["+".join(NUMPY_TYPES[x.dtype].name for x in tensors)]
        keywords = self._keywords("autotune", attributes)
        listed = self._call("autotune", inputs, outputs=tuple(outputs), **keywords)
        if not isinstance(listed, list | tuple) or not all(
            isinstance(x, AutoTuneCombination) for x in listed
        ):
            raise PluginError(f"autotune must return AutoTuneCombinations, not {listed!r:.80}")

        def serves(text: str) -> bool:
            format = Format.parse(text, len(tensors))
            entries = list(zip(format.types, format.layouts))
            counted = (format.layouts[len(inputs) + i] for i, _ in _counted(outputs))
            same = (entries[len(inputs) + i] == entries[at] for i, at in aliases.items())
            return all(same) and all(layout == "linear" for layout in counted)

        ranks = [x.ndim for x in tensors]
        formats = [text for each in listed for text in each._formats(ranks) if serves(text)]
        if not formats:
            raise PluginError(
                "autotune lists no combination that GlassRT can give: "
                "the layouts are LINEAR, HWC and DHWC, and the types have 8 bits or more, bar FP8"
            )
        return formats

    def _launches(self, attributes: Attributes, *tensors: launches.Tensor, tactic: int = 0) -> Any:
        count = len(self.inputs)
        inputs, outputs = list(tensors[:count]), tensors[count:]
        descs = list(map(_described, tensors))
        keywords = self._keywords("aot_impl", attributes, tactic)
        returned = self._call("aot_impl", descs[:count], outputs=tuple(descs[count:]), **keywords)
        declared, aliases = self._outputs(descs[:count], attributes)
        counted = {i for i, _ in _counted(declared)}
        return launches_of(returned, inputs, outputs, aliases, counted)

    def _impl_at(self, info: PluginInfo) -> Impl:
        if "impl" not in self.theirs:
            raise PluginError(f"this engine calls the impl of {self.namespace}::{self.op_type}")
        format, count = Format.parse(info.format, len(info.operands)), len(self.inputs)
        if list(self.inputs) != [x.name for x in info.operands if x.role == "input"] or (
            self.kinds.keys() - info.attributes.keys()
        ):
            raise PluginError(
                f"{self.namespace}::{self.op_type} has other inputs or attributes than when the "
                "engine was built; build the engine again"
            )
        operands = zip(info.operands[:count], format.types)
        descs = [TensorDesc(x.shape, DATA_TYPES[dtype]) for x, dtype in operands]
        outputs, aliases = self._outputs(descs, info.attributes)
        return Impl(
            self.theirs["impl"],
            list(self.inputs),
            self._keywords("impl", info.attributes, format.tactic),
            format.layouts,
            aliases,
            frozenset(i for i, _ in _counted(outputs)),
        )


def _described(tensor: launches.Tensor) -> TensorDesc:
    if tensor.dtype not in DATA_TYPES:
        raise PluginError(f'"{tensor.name}" is {tensor.dtype}, which TensorRT has no name for')
    return TensorDesc(tensor.dims, DATA_TYPES[tensor.dtype], format_of(tensor.layout, tensor.rank))


def _unknown(position: int, axis: int) -> sym.Dim:
    return sym.symbol(f"input_{position}_axis_{axis}", sym.Source.SHAPE, 0, None, 1)


def _counted(outputs: Sequence[TensorDesc]) -> dict[tuple[int, int], int]:
    holders = {y._dim: i for i, y in enumerate(outputs) if isinstance(y, SizeTensorDesc)}
    counted = {}
    for i, y in enumerate(outputs):
        for axis, size in enumerate(y.shape_expr):
            if size.is_size_tensor and size._dim not in holders:
                raise PluginError(
                    f"axis {axis} of output {i} must be just the expr() of a size tensor "
                    "that is an output too"
                )
            if size.is_size_tensor:
                counted[i, axis] = holders[size._dim]
    return counted
