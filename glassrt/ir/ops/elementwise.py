"""Ops that read their operands at their own index. Operands have one rank; axes of 1 broadcast."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import small_tensors
from glassrt.ir.apply import Constant, apply, constant, dims_tensor
from glassrt.ir.functions import FUNCTIONS
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.views import Broadcast, Iota, Reshape, align, broadcast_to
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Shape
from glassrt.symbolic.indexing import Index, project


@dataclass(frozen=True)
class Pointwise(Op):
    role = Role.POINTWISE

    def permuted(self, perm: tuple[int, ...]) -> Op | None:
        return self

    def simplify(self, *inputs: Value) -> Value | None:
        """Compute before broadcasting, on fewer elements."""
        narrow = [_unbroadcast(value) for value in inputs]
        if all(a is b for a, b in zip(narrow, inputs)):
            return None
        return broadcast_to(apply(self, *narrow), _common_shape(inputs))


@dataclass(frozen=True)
class Elementwise(Pointwise):
    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: Value) -> TensorType:
        types = {value.dtype for value in (inputs[1:] if self.function == "where" else inputs)}
        if len(types) > 1 or (self.function == "where" and inputs[0].dtype != dtypes.BOOL):
            raise ShapeError(f"{self.function} cannot mix the types of {list(inputs)}")
        dtype = dtypes.BOOL if FUNCTIONS[self.function].predicate else inputs[-1].dtype
        return TensorType(dtype, _common_shape(inputs))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.function].numpy(*arrays)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        operands = [reader.read(value, project(index, value.shape)) for value in node.inputs]
        return reader.call(self.function, node.output.dtype, *operands)

    def symbolic(self, *inputs: Value) -> np.ndarray | None:
        rule = small_tensors.rule_for(self.function, inputs[-1].dtype)
        return small_tensors.map_elements(rule, *(v.symbolic for v in inputs)) if rule else None

    def simplify(self, *inputs: Value) -> Value | None:
        if all(value.array is not None for value in inputs):
            return None
        simpler = _identity(self.function, *inputs)
        if simpler is not None:
            return broadcast_to(simpler, _common_shape(inputs))
        # With constants second, patterns need to look at one order only.
        if self.function in _COMMUTATIVE and inputs[0].array is not None:
            return apply(self, *inputs[::-1])
        narrow = [_without_repeats(value) for value in inputs]
        if any(a is not b for a, b in zip(narrow, inputs)):
            return broadcast_to(apply(self, *narrow), _common_shape(inputs))
        return super().simplify(*inputs)


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def infer(self, x: Value) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        return reader.call("cast", self.dtype, reader.read(node.inputs[0], index))

    def symbolic(self, x: Value) -> np.ndarray | None:
        convert = partial(small_tensors.convert, source=x.dtype, target=self.dtype)
        return small_tensors.map_elements(convert, x.symbolic)

    def simplify(self, x: Value) -> Value | None:
        return x if x.dtype == self.dtype else super().simplify(x)


@dataclass(frozen=True)
class Copy(Op):
    """Its result always gets a buffer of its own, in row-major order."""

    role = Role.POINTWISE
    foldable = False

    def infer(self, x: Value) -> TensorType:
        return x.type

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        return reader.read(node.inputs[0], index)


COMPARISONS = ("less", "less_equal", "equal")
Operand = Value | float | int | sym.Expr | np.ndarray


def pointwise(function: str, *operands: Any) -> Value:
    """Apply one of FUNCTIONS with NumPy's broadcasting. Numbers take the type of the values."""
    typed = operands[1:] if function == "where" else operands
    dtype = next((x.dtype for x in typed if isinstance(x, Value)), None)
    values = [_as_value(x, dtype) for x in operands]
    if function in COMPARISONS and dtype in dtypes.HALVES and all(x.scalar != 0 for x in values):
        # Halves are rounded only when stored, which may happen to one side and not the other.
        values = [cast(cast(x, dtypes.FLOAT32), x.dtype) for x in values]
    return apply(Elementwise(function), *align(*values))


def cast(x: Value, dtype: DType) -> Value:
    return apply(Cast(np.dtype(dtype)), x)


def copy(x: Value) -> Value:
    return apply(Copy(), x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return pointwise("where", condition, if_true, if_false)


def equal(a: Operand, b: Operand) -> Value:
    return pointwise("equal", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return pointwise("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return pointwise("maximum", a, b)


def is_function(value: Value, *functions: str) -> bool:
    return isinstance(value.op, Elementwise) and value.op.function in functions


def before_float_casts(value: Value) -> Value:
    while isinstance(value.op, Cast) and all(
        dtypes.is_float(x.dtype) for x in (value, *value.inputs)
    ):
        value = value.inputs[0]
    return value


def unwidened(value: Value) -> Value:
    """The half-precision value behind a cast to float32, or else the value itself."""
    widens = value.op == Cast(dtypes.FLOAT32) and value.inputs[0].dtype in dtypes.HALVES
    return value.inputs[0] if widens else value


_COMMUTATIVE = ("add", "mul", "and", "or", "minimum", "maximum", "equal")


def _as_value(operand: Any, dtype: DType | None) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, sym.Expr):
        return cast(dims_tensor([operand], ()), dtype or dtypes.INT64)
    return constant(operand, dtype)


def _common_shape(inputs: tuple[Value, ...]) -> Shape:
    shape = []
    for sizes in zip(*(value.shape for value in inputs), strict=True):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise ShapeError(f"shapes {list(inputs)} were not aligned")
        shape.append(distinct.pop() if distinct else 1)
    return tuple(shape)


def _unbroadcast(x: Value) -> Value:
    if isinstance(x.op, Broadcast) and all(
        old == 1 or old == new for old, new in zip(x.inputs[0].shape, x.shape)
    ):
        return x.inputs[0]
    return x


def _without_repeats(x: Value) -> Value:
    """A folded constant, such as a mask, cut to size 1 on each axis that it does not vary along."""
    if not isinstance(x.op, Constant) or x.op.recipe is not None or x.op.array.size <= 1:
        return x
    array = x.op.array
    for axis in range(array.ndim):
        first = array.take([0], axis)
        may_repeat = array.shape[axis] > 1 and first.tobytes() == array.take([-1], axis).tobytes()
        if may_repeat and np.broadcast_to(first, array.shape).tobytes() == array.tobytes():
            array = first
    return x if array is x.op.array else constant(array)


def _counts_up(x: Value) -> bool:
    return isinstance((x.inputs[0] if isinstance(x.op, Reshape) else x).op, Iota)


def _is_unsigned(x: Value, depth: int = 8) -> bool:
    """Whether its sign bit is surely clear, as that of a variance is."""
    if x.scalar is not None:
        return math.copysign(1, x.scalar) > 0
    if is_function(x, "mul") and unwidened(x.inputs[0]) is unwidened(x.inputs[1]):
        return dtypes.is_float(x.dtype)
    keeps_sign = x.op.name in ("add", "mul", "div", "cast", "reshape", "reduce_sum", "reduce_mean")
    if depth == 0 or not keeps_sign or not dtypes.is_float(x.dtype):
        return False
    return all(_is_unsigned(operand, depth - 1) for operand in x.inputs)


def _may_be_negative_zero(x: Value) -> bool:
    """Sums of products start from 0, so scaled scores need no mask of zeros."""
    while dtypes.is_float(x.dtype) and x.op.role is not Role.ANCHOR:
        scaled = is_function(x, "mul", "div") and (x.inputs[1].scalar or 0) > 0
        if not (scaled or isinstance(x.op, Cast) or x.op.role is Role.VIEW):
            return True
        x = x.inputs[0]
    return False


def _identity(function: str, a: Value, *others: Value) -> Value | None:
    if function == "where" and a.scalar is not None:
        return others[0] if a.scalar else others[1]
    if function == "not" and is_function(a, "not"):
        return a.inputs[0]
    if len(others) != 1:
        return None
    number = others[0].scalar
    if function == "less_equal" and a.scalar == 0 and _counts_up(others[0]):
        return constant(True)  # how PyTorch spells a mask that hides nothing
    if number is None:
        return None
    if function in ("add", "sub") and number == 0:
        clears_sign = (math.copysign(1, number) > 0) == (function == "add")  # -0 + 0 is 0
        return None if clears_sign and _may_be_negative_zero(a) else a
    if function in ("mul", "div", "pow") and number == 1:
        return a
    if a.dtype == dtypes.BOOL and function in ("and", "or"):
        return a if number == (function == "and") else others[0]
    if function == "pow" and number in (2, 3):
        return a * a if number == 2 else a * a * a
    if function == "pow" and number in (0.5, -0.5) and dtypes.is_float(a.dtype):
        # Unlike a square root, a power treats -inf and -0 as it does inf and 0.
        base = a if _is_unsigned(a) else where(equal(a, -math.inf), math.inf, a + 0)
        return pointwise("sqrt", base) if number > 0 else 1 / pointwise("sqrt", base)
    if function == "div" and dtypes.is_float(a.dtype) and number in (2, 4, 8, 16, 32, 64, 128, 256):
        return a * (1 / number)
    return None
