"""What the operators that read between pixels share."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.ir import Value, ops, taps
from glassrt.ir.ops.effects import define_dim, new_device_dim
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.ops.views import Input
from glassrt.ir.scope import current_scope
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Source

# A whole-numbered position, still as a float, and its weight.
Tap = tuple[Value, Value]


def real_type(dtype: DType) -> DType:
    """The type that positions and weighted sums are computed in."""
    return dtypes.FLOAT64 if dtype == dtypes.FLOAT64 else dtypes.FLOAT32


def real(dim: Dim, dtype: DType = dtypes.FLOAT32) -> Value:
    return ops.cast(ops.dims_tensor([dim], ()), dtype)


def floor(x: Value) -> Value:
    return ops.pointwise("floor", x)


def as_index(position: Value) -> Value:
    return ops.cast(position, dtypes.INT64)


def clamp(x: Value, low: Value | Dim, high: Value | Dim) -> Value:
    return ops.minimum(ops.maximum(x, low), high)  # type: ignore[arg-type]


def column(x: Value, position: int, axis: int = -1) -> Value:
    return ops.squeeze(ops.slice_axis(x, axis, position, 1), axis)


def is_model_input(x: Value) -> bool:
    """Such data lies channels first, whereas most of what a model computes lies channels last."""
    return isinstance((x.inputs[0] if isinstance(x.op, Cast) else x).op, Input)


def whole_and_fraction(position: Value) -> tuple[Value, Value]:
    low = floor(position)
    return low, position - low


def cubic_taps(position: Value, a: float) -> list[Tap]:
    return taps.cubic_taps(*whole_and_fraction(position), a)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' kernel."""
    tail = taps.cubic_tail(ops.minimum(distance, 2), a)
    return ops.where(distance <= 1, taps.cubic_peak(distance, a), tail)


def measured_dim(size: Value, typical: int) -> Dim:
    """A count that data decides and nothing bounds. Room for it starts at `typical`."""
    size = ops.maximum(size, 0)
    if size.symbolic is not None:
        return ops.as_dim(size)
    room = sym.symbol(current_scope().fresh_name("room"), Source.CAPACITY, hint=max(typical, 1))
    dim = new_device_dim(room)
    define_dim(dim, size)
    return dim
