"""Values in 8 bits: rounding to them, scaling them back, and their exact products."""

from __future__ import annotations

import dataclasses
import functools
import operator
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply, constant
from glassrt.ir.graph import Node, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.assemble import pad_space
from glassrt.ir.ops.bits import bitcast
from glassrt.ir.ops.elementwise import Pointwise, cast, where
from glassrt.ir.ops.linear import Conv, matmul
from glassrt.ir.ops.reductions import reduce
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Shape
from glassrt.symbolic.indexing import Index, project

LARGEST = {dtypes.INT8: 127.0, dtypes.FLOAT8: 448.0}


@dataclass(frozen=True)
class Scaling(Pointwise):
    """Of x, with a float32 scale and zero point.

    Kernels load these even where they are single numbers, so that equal layers share a kernel.
    """

    def _operand(self, reader: Reader, node: Node, index: Index, position: int) -> Element:
        return reader.read(node.inputs[position], project(index, node.inputs[position].shape))

    def _shape(self, *operands: Value) -> Shape:
        return views.broadcast_shapes(*(x.shape for x in operands))


@dataclass(frozen=True)
class Quantize(Scaling):
    """x / scale, rounded to even, plus zero, saturating. A NaN gives the lowest integer."""

    dtype: DType
    # Faster, but not as ONNX does: the scale comes inverted, there is no zero, and a NaN gives 0.
    inverse: bool = False

    def infer(self, *operands: Value) -> TensorType:
        return TensorType(self.dtype, self._shape(*operands))

    def evaluate(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        steps = x * scale if self.inverse else x / scale
        if self.dtype == dtypes.FLOAT8:
            return np.clip(steps, -LARGEST[self.dtype], LARGEST[self.dtype]).astype(self.dtype)
        limits = np.iinfo(self.dtype)
        if self.inverse:
            steps = np.where(np.isnan(steps), 0, steps)
        return np.minimum(np.fmax(np.rint(steps) + zero, limits.min), limits.max).astype(self.dtype)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        x, scale = (self._operand(reader, node, index, position) for position in range(2))
        steps = reader.call("mul" if self.inverse else "div", dtypes.FLOAT32, x, scale)
        if self.dtype == dtypes.FLOAT8:
            return reader.call("to_float8", self.dtype, steps)
        if self.inverse and self.dtype == dtypes.INT8:
            return reader.call("round_to_int8", self.dtype, steps)
        ends = (dtypes.lowest(self.dtype), dtypes.highest(self.dtype))
        limits = [reader.literal(end, dtypes.FLOAT32) for end in ends]
        if node.inputs[2].scalar == 0:
            return reader.call("round_clamped", self.dtype, steps, *limits)
        zero = self._operand(reader, node, index, 2)
        limits = [reader.call("sub", dtypes.FLOAT32, limit, zero) for limit in limits]
        return reader.call("round_clamped_plus", self.dtype, steps, *limits, zero)


@dataclass(frozen=True)
class Dequantize(Scaling):
    """(x - zero) * scale in float32, of 8-bit values or of their sums of products."""

    def infer(self, *operands: Value) -> TensorType:
        return TensorType(dtypes.FLOAT32, self._shape(*operands))

    def evaluate(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return (x.astype(np.float32) - zero) * scale

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        x, scale = (self._operand(reader, node, index, position) for position in range(2))
        if x.dtype == dtypes.FLOAT8:
            steps = reader.call("from_float8", dtypes.FLOAT32, x)
        else:
            steps = reader.call("convert", dtypes.FLOAT32, x)
        if node.inputs[2].scalar != 0:
            steps = reader.call("sub", dtypes.FLOAT32, steps, self._operand(reader, node, index, 2))
        return reader.call("mul", dtypes.FLOAT32, steps, scale)


@dataclass(frozen=True)
class DequantizeWeights(Dequantize):
    """Left unfolded until a pass has seen whether tensor cores can take the 8-bit values."""

    foldable = False


@dataclass(frozen=True)
class DequantizeInLoads(Scaling):
    """Dequantize for a cache. It is never stored: each reader takes the bytes, and scales them."""

    dtype: DType

    @property
    def name(self) -> str:
        return "dequantize"

    def infer(self, *operands: Value) -> TensorType:
        return TensorType(self.dtype, self._shape(*operands))

    def evaluate(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return Dequantize().evaluate(x, scale, zero).astype(self.dtype)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        return reader.call("cast", self.dtype, Dequantize().element(reader, node, index))


def scaled(op: Scaling, x: Value, scale: Value, zero: Value | None = None) -> Value:
    return apply(op, *views.align(x, scale, constant(0, dtypes.FLOAT32) if zero is None else zero))


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    return scaled(Dequantize(), x, scale, zero)


def holds_8_bits(value: Value) -> bool:
    """Whether this is an 8-bit tensor, scaled back."""
    return isinstance(value.op, Dequantize) and value.inputs[0].dtype.itemsize == 1


def integer_matmul(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """(a - a_zero) @ (b - b_zero) in int32. The zero points are by row, and by column."""
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    # The corrections come first, so that the product's kernel can apply them.
    corrections = []
    if not _is_zero(b_zero):
        corrections.append(_sum(a, [-1]) * b_zero)
    if not _is_zero(a_zero):
        corrections.append(reduce("sum", cast(b, dtypes.INT32) - b_zero, [-2]) * a_zero)
    return functools.reduce(operator.sub, corrections, matmul(a, b, widening=True))


def integer_conv(op: Conv, x: Value, x_zero: Value, w: Value, w_zero: Value) -> Value:
    """The convolution of x - x_zero with w - w_zero, in int32. Only w_zero may be a vector."""
    (x, x_zero), (w, w_zero) = _signed(x, x_zero), _signed(w, w_zero)
    if not _is_zero(x_zero) and set(op.before + op.after) != {0}:
        x = _padded_with(x_zero, x, op)
        none = (0,) * len(op.before)
        op = dataclasses.replace(op, before=none, after=none)
    corrections = []
    if not _is_zero(w_zero):
        sums = apply(op, x, views.full((op.groups, *w.shape[1:]), 1, dtypes.INT8))
        each = (*sums.shape, sym.floordiv(w.shape[0], op.groups))
        spread = views.broadcast_to(views.unsqueeze(sums, sums.rank), each)
        corrections.append(views.reshape(spread, (*sums.shape[:-1], w.shape[0])) * w_zero)
    if not _is_zero(x_zero):
        totals = views.reshape(_sum(w, range(1, w.rank)), w.shape[:1])
        corrections.append((totals - w_zero * sym.product(w.shape[1:])) * x_zero)
    return functools.reduce(operator.sub, corrections, apply(op, x, w))


def _signed(x: Value, zero: Value) -> tuple[Value, Value]:
    """Tensor cores are given int8, so a uint8 tensor and its zero point both lose 128."""
    zero = cast(zero, dtypes.INT32)
    return (x, zero) if x.dtype == dtypes.INT8 else (bitcast(x ^ 128, dtypes.INT8), zero - 128)


def _is_zero(x: Value) -> bool:
    return x.array is not None and not x.array.any()


def _sum(x: Value, axes: range | list[int]) -> Value:
    return reduce("sum", cast(x, dtypes.INT32), axes)


def _padded_with(zero: Value, x: Value, op: Conv) -> Value:
    if zero.scalar is not None:
        return pad_space(x, op.before, op.after, zero.scalar)
    inside = pad_space(views.full((1, *x.shape[1:-1], 1), True, dtypes.BOOL), op.before, op.after)
    return where(inside, pad_space(x, op.before, op.after), cast(zero, dtypes.INT8))
