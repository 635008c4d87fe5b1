"""Gathering and scattering."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.registry import onnx_op, require_known, static_size
from glassrt.ir import Value, ops
from glassrt.ir.ops.compaction import selection_behind
from glassrt.ir.ops.views import Transpose
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError

_FOLDS = {"none": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis=axis)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if indices.rank != x.rank:
        raise ShapeError("the data and the indices differ in rank")
    return ops.take_along_axis(x, indices, axis)


def coordinates(indices: Value) -> list[Value]:
    """The last axis of an index tensor, as one tensor for each coordinate."""
    count = static_size(indices.shape[-1])
    if indices.op == Transpose((1, 0)):  # NonZero's rows, which slices give back as they were made
        return [column(indices.inputs[0], i, 0) for i in range(count)]
    return [column(indices, i) for i in range(count)]


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ShapeError(f"batch_dims is out of range: {batch_dims}")
    for own, given in zip(x.shape[:batch_dims], indices.shape):
        ops.require_equal(own, given, "the data and the indices differ in a batch dim")
    batch = [ops.iota(indices.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)]
    positions = batch + coordinates(indices)
    indexed, inner = x.shape[: len(positions)], x.shape[len(positions) :]
    if len(positions) <= x.rank and (flat := selection_behind(positions, indexed)) is not None:
        return ops.gather(ops.reshape(x, (flat.inputs[0].size, *inner)), flat, strict=False)
    return ops.gather(x, *positions)


def _scattered(x: Value, updates: Value, positions: Sequence[Value], reduction: str) -> Value:
    require_known("reduction", reduction, [*_FOLDS, "mean"])
    if reduction == "mean":
        return _scattered_mean(x, updates, positions)
    return ops.scatter_in_order(x, updates, *positions, function=_FOLDS[reduction])


def _scattered_mean(x: Value, updates: Value, positions: Sequence[Value]) -> Value:
    """Of each element and its updates. Integers round down, and their sums do not overflow."""
    if x.dtype == dtypes.BOOL or x.dtype != updates.dtype:
        raise ShapeError(f"cannot average {x} with {updates}")
    is_float = dtypes.is_float(x.dtype)
    wide = dtypes.FLOAT64 if is_float else x.dtype if x.dtype.itemsize == 8 else dtypes.INT64

    def total(part: Callable[[Value], Value]) -> Value:
        own, new = (part(ops.cast(value, wide)) for value in (x, updates))
        return ops.scatter_in_order(own, new, *positions, function="add")

    indexed = x.shape[: len(positions)]
    ones, one = ops.full(indexed, 1, wide), ops.constant(1, wide)
    counts = ops.scatter_in_order(ones, one, *positions, function="add")
    counts = ops.unsqueeze(counts, *range(len(indexed), x.rank))
    if is_float:
        return ops.cast(total(lambda value: value) / counts, x.dtype)
    # Long division, with two digits of 32 bits.
    high, low = total(lambda value: value >> 32), total(lambda value: value & ((1 << 32) - 1))
    rest = high % counts
    return ops.cast((((high - rest) / counts) << 32) + ((rest << 32) + low) / counts, x.dtype)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    positions = coordinates(indices)
    shape = indices.shape[:-1] + x.shape[len(positions) :]
    updates = ops.relabel(updates, shape, "the updates do not fit the indices")
    if positions:
        return _scattered(x, updates, positions, reduction)
    everything = ops.full(indices.shape[:-1], 0, dtypes.INT64)
    return ops.squeeze(_scattered(ops.unsqueeze(x, 0), updates, [everything], reduction), 0)


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if indices.rank != x.rank:
        raise ShapeError("the data and the indices differ in rank")
    updates = ops.relabel(updates, indices.shape, "the updates do not fit the indices")
    positions = [ops.iota(size, other, x.rank) for other, size in enumerate(indices.shape)]
    positions[ops.positive_axis(axis, x.rank)] = indices
    return _scattered(x, updates, positions, reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    require_known("mode", mode, ("linear", "circular"))
    axis = ops.positive_axis(axis, cache.rank)
    if axis == 0:
        raise ShapeError("the sequence axis cannot be the batch axis")
    room, length = cache.shape[axis], update.shape[axis]
    problem = "the update does not fit the cache"
    ops.require_le(length, room, problem)
    starts = ops.constant(0) if write_indices is None else write_indices
    ops.require_equal(starts.size, 1 if write_indices is None else cache.shape[0], problem)
    if mode == "linear" and write_indices is not None:
        ops.check((starts >= 0) & (starts <= room - length), problem)
    return ops.insert(cache, update, starts, axis, wraps=mode == "circular")
