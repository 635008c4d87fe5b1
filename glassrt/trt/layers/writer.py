"""Writes one layer's ONNX nodes. Each is imported at once, so its shape can guide the next."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import numpy_helper

from glassrt import symbolic as sym
from glassrt.compiler.frontend.nodes import NodeImporter, NodeSite
from glassrt.compiler.frontend.order import runnable_order
from glassrt.ir import Value, ops, small_tensors
from glassrt.ir.ops.effects import new_device_dim
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.trt.enums import NUMPY_TYPES, DataType, NetworkDefinitionCreationFlag
from glassrt.trt.layers.attributes import FlatWeights
from glassrt.trt.layers.base import ILayer, require

if TYPE_CHECKING:
    from glassrt.trt.layers.tensors import ITensor

OPSET = 24
BOUNDARY = "boundary"  # the name of what a loop or a conditional hands to one of its layers
Size = Any  # an int, or an Operand of one int64


@dataclass
class Written:
    """A layer's nodes, with names that are its own."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: dict[str, ITensor] = field(default_factory=dict)
    weights: dict[str, FlatWeights] = field(default_factory=dict)  # by role, and no longer flat
    outputs: list[str] = field(default_factory=list)


def _operator(op_type: str, reflected: bool = False) -> Callable[[Operand, Any], Operand]:
    def apply(x: Operand, other: Any) -> Operand:
        y = other if isinstance(other, Operand) else x.writer.constant(other, x.dtype)
        return x.writer.op(op_type, *((y, x) if reflected else (x, y)))

    return apply


class Operand:
    """A tensor among the nodes. Operators write nodes, and a number takes the tensor's type."""

    def __init__(self, writer: Writer, name: str, value: Value) -> None:
        self.writer, self.name, self.value = writer, name, value
        self.dtype, self.rank, self.is_float = value.dtype, value.rank, dtypes.is_float(value.dtype)
        self.shape = [size if isinstance(size, int) else -1 for size in value.shape]

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __mod__, __and__ = _operator("Div"), _operator("Mod"), _operator("And")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    equals, at_least, at_most = _operator("Equal"), _operator("Max"), _operator("Min")

    def size(self, axis: int) -> Size:
        if self.shape[axis] >= 0:
            return self.shape[axis]
        return self.writer.op("Shape", self, start=axis % self.rank, end=axis % self.rank + 1)

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def elements(self) -> list[Size]:
        """Of a shape tensor. Those that are known are ints."""
        is_vector = self.rank <= 1 and -1 not in self.shape and dtypes.is_integer(self.dtype)
        require(is_vector, f"{self} is not a vector of integers with a fixed length")
        flat = self.cast(dtypes.INT64).reshape([int(np.prod(self.shape))])
        known = [None] * flat.shape[0] if flat.value.symbolic is None else flat.value.symbolic
        return [
            item if isinstance(item, int) else self.writer.op("Slice", flat, [i], [i + 1])
            for i, item in enumerate(known)
        ]

    def as_sizes(self) -> list[Size]:
        """The elements, as one tensor's sizes. If data decides several, they share their room."""
        elements = self.elements()
        if self.value.symbolic is not None:
            return elements
        return self.writer.op("ConstantOfShape", elements).sizes()

    def constant_elements(self, what: str) -> list[int]:
        elements = self.elements()
        require(all(isinstance(item, int) for item in elements), f"its {what} must be constant")
        return elements

    def cast(self, dtype: DType | DataType) -> Operand:
        dtype = NUMPY_TYPES[dtype] if isinstance(dtype, DataType) else dtype
        return self if dtype == self.dtype else self.writer.op("Cast", self, to=code_of(dtype))

    def reshape(self, sizes: Sequence[Size]) -> Operand:
        if list(sizes) == self.shape and -1 not in self.shape:
            return self
        return self.writer.op("Reshape", self, sizes, allowzero=1)

    def expand(self, sizes: Sequence[Size]) -> Operand:
        return self.writer.op("Expand", self, sizes)

    def unsqueeze(self, *axes: int) -> Operand:
        return self.writer.op("Unsqueeze", self, axes) if axes else self

    def squeeze(self, *axes: int) -> Operand:
        return self.writer.op("Squeeze", self, axes) if axes else self

    def transpose(self, order: Sequence[int]) -> Operand:
        unmoved = list(order) == list(range(self.rank))
        return self if unmoved else self.writer.op("Transpose", self, perm=list(order))

    def move(self, axis: int, place: int) -> Operand:
        order = list(range(self.rank))
        moved = order.pop(axis)
        order.insert(place % self.rank, moved)
        return self.transpose(order)

    def take(self, indices: Any, axis: int = 0) -> Operand:
        return self.writer.op("Gather", self, indices, axis=axis)

    def along(self, axis: int, rank: int) -> Operand:
        """A vector, shaped to broadcast along one axis."""
        return self.unsqueeze(*(other for other in range(rank) if other != axis))


class Writer:
    """`batch` is the number of leading axes that the script does not count: 1 if it is implicit."""

    def __init__(self, importer: NodeImporter, layer: ILayer) -> None:
        self._importer, self._layer = importer, layer
        self._values: ChainMap[str, Any] = ChainMap()
        self._written = Written()
        self.batch = layer._network._batch_axes

    def run(self) -> tuple[Written, list[Value]]:
        written, inputs = self._written, list[Operand | None]()
        for index, tensor in enumerate(self._layer._operands):
            if tensor is not None:
                written.inputs[f"input{index}"] = tensor
            inputs.append(self._named(f"input{index}", tensor._value) if tensor else None)
        results = self._layer._write(self, *inputs)
        for result in [results] if isinstance(results, Operand) else results:
            is_given = result.name in (*written.inputs, BOUNDARY)
            written.outputs.append((self.op("Identity", result) if is_given else result).name)
        written.nodes = runnable_order(written.nodes, written.outputs)
        read = {name for node in written.nodes for name in node.input}.union(written.outputs)
        written.inputs = {name: x for name, x in written.inputs.items() if name in read}
        written.weights = {name: x for name, x in written.weights.items() if name in read}
        return written, [self._values[name] for name in written.outputs]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Operand:
        """An input may also be None, an int64 as an int, or a sequence of sizes."""
        return self.node(op_type, inputs, attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Iterable[Any],
        attributes: dict[str, Any],
        count: int = 1,
        domain: str = "",
    ) -> list[Operand]:
        node = onnx.NodeProto(op_type=op_type, domain=domain)
        node.input.extend("" if x is None else self._operand(x).name for x in inputs)
        while node.input and not node.input[-1]:
            node.input.pop()
        node.output.extend(f"{op_type.lower()}{len(self._values) + i}" for i in range(count))
        node.attribute.extend(_attribute(*entry) for entry in attributes.items())
        node.name = self._layer.name
        NodeSite(self._importer, node, self._values, {"": OPSET}, node.name).convert()
        node.ClearField("name")
        self._written.nodes.append(node)
        return [Operand(self, name, self._values[name]) for name in node.output]

    def constant(self, data: Any, dtype: DType = dtypes.INT64) -> Operand:
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(dtype)
        result = self._named(f"constant{len(self._values)}", ops.constant(array))
        value = numpy_helper.from_array(array)
        self._written.nodes.append(
            onnx.helper.make_node("Constant", [], [result.name], value=value)
        )
        return result

    def vector(self, sizes: Sequence[Size]) -> Operand:
        if not any(isinstance(size, Operand) for size in sizes):
            return self.constant(sizes)
        pieces = [size if isinstance(size, Operand) else [size] for size in sizes]
        return self.op("Concat", *pieces, axis=0)

    def arange(self, size: Size) -> Operand:
        return self.op("Range", 0, self.vector([size]).reshape([]), 1)

    def weights(self, attribute: str, role: str, shape: Sequence[int]) -> Operand | None:
        """The layer's weights of that name, or None if they are empty."""
        given = self._layer._attributes[attribute]
        if not given.array.size and role != "CONSTANT":
            return None
        fits = -1 not in shape and given.array.size == np.prod(shape)
        problem = f"{attribute} has {given.array.size} values, but its shape must be {list(shape)}"
        require(fits, problem)
        array = given.array.reshape(shape)
        self._written.weights[role] = given._replace(array=array)
        return self._named(role, stand_in(array))

    def boundary(self, dtype: DType, shape: Sequence[sym.Dim | None]) -> Operand:
        """What the layer's loop or conditional hands to it. None is a size that a run decides."""
        dims = [new_device_dim(None) if size is None else size for size in shape]
        return self._named(BOUNDARY, ops.placeholder(dtype, dims))

    def axis(self, axis: int, rank: int) -> int:
        """An axis as the script counts it, among all `rank` axes."""
        seen = rank - self.batch
        require(-seen <= axis < seen, f"it has no axis {axis}, as the rank is {seen}")
        return axis % seen + self.batch

    def axes(self, mask: int, rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in range(mask.bit_length()) if mask >> axis & 1]

    def same_type(self, *operands: Operand) -> list[Operand]:
        """A weakly typed network widens floats to floats, and integers to integers."""
        types = {x.dtype for x in operands}
        if len(types) == 1:
            return list(operands)
        strong = self._layer._network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        floats = all(x.is_float for x in operands)
        require(
            not strong and (floats or types == {dtypes.INT32, dtypes.INT64}),
            f"its inputs differ in type: {', '.join(map(str, operands))}",
        )
        return [x.cast(dtypes.FLOAT32 if floats else dtypes.INT64) for x in operands]

    def same_rank(self, *operands: Operand) -> None:
        if len({x.rank for x in operands}) > 1:
            require(False, f"its inputs differ in rank: {', '.join(map(str, operands))}")

    def _operand(self, x: Any) -> Operand:
        if isinstance(x, Operand):
            return x
        return self.constant(x) if isinstance(x, int) else self.vector(x)

    def _named(self, name: str, value: Value) -> Operand:
        require(isinstance(value, Value), "its inputs must be tensors")
        self._values[name] = value
        return Operand(self, name, value)


def stand_in(weights: np.ndarray) -> Value:
    """Only small weights can decide a shape, and folding the others would take time."""
    if weights.size <= small_tensors.MAX_ELEMENTS:
        return ops.constant(weights)
    return ops.placeholder(weights.dtype, weights.shape)


def code_of(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.dtype):
        value = code_of(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif isinstance(value, list | tuple) and not value:
        return onnx.helper.make_attribute(name, [], attr_type=onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, value)
