"""Gathering and scattering."""

from __future__ import annotations

from glassrt.frontend.registry import onnx_op, static_size
from glassrt.ir import Value, ops


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis=axis)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, indices, axis)


def coordinates(indices: Value) -> list[Value]:
    """The last axis of an index tensor, as one tensor for each coordinate."""
    count = static_size(indices.shape[-1])
    return [ops.squeeze(ops.slice_axis(indices, -1, i, 1), -1) for i in range(count)]


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [ops.iota(indices.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)]
    return ops.gather(x, *batch, *coordinates(indices))
