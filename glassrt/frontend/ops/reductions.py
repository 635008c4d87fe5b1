"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from glassrt import dtypes
from glassrt import symbolic as sym
from glassrt.frontend.registry import onnx_op, static_ints
from glassrt.ir import Value, ops

Reducer = Callable[[Value, list[int]], Value]


def reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Register a function that reduces over given axes and keeps them."""

    def register(reducer: Reducer) -> Reducer:
        @onnx_op(name)
        def convert(
            x: Value,
            axes: Value | Sequence[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            chosen = [] if axes is None else static_ints(axes)
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(x.rank))
            result = reducer(x, chosen)
            return result if keepdims else ops.squeeze(result, *chosen)

        return reducer

    return register


reduction("ReduceSum")(lambda x, axes: ops.reduce("sum", x, axes))
reduction("ReduceProd")(lambda x, axes: ops.reduce("prod", x, axes))
reduction("ReduceMax")(lambda x, axes: ops.reduce("max", x, axes))
reduction("ReduceMin")(lambda x, axes: ops.reduce("min", x, axes))


@reduction("ReduceMean")
def mean(x: Value, axes: list[int]) -> Value:
    if dtypes.is_float(x.dtype):
        return ops.reduce("mean", x, axes)
    return ops.reduce("sum", x, axes) / sym.product(x.shape[axis] for axis in axes)


@onnx_op("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = ops.positive_axis(static_ints(axis)[0], x.rank)
    size = x.shape[along]
    if reverse:
        x = ops.slice_axis(x, along, size - 1, size, -1)
    if exclusive:
        zeros = (0,) * x.rank
        x = ops.pad(x, ops.with_dim(zeros, along, 1), ops.with_dim(zeros, along, -1))
    x = ops.scan("sum", x, along)
    return ops.slice_axis(x, along, size - 1, size, -1) if reverse else x
