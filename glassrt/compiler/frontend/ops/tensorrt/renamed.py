"""Plugins that are plain ONNX operators under another name."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops import (
    activations,
    arithmetic,
    indexing,
    normalization,
    resize,
    shaping,
)
from glassrt.compiler.frontend.ops.tensorrt.declaring import built_in, require_floats
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError


@built_in("Clip_TRT")
def clip(x: Value, *, clipMin: float | None = None, clipMax: float | None = None) -> Value:
    """As in the original, a NaN gives the lower bound."""
    raised = x if clipMin is None else ops.where(x > clipMin, x, clipMin)
    return arithmetic.clip(raised, None, clipMax)


@built_in("LReLU_TRT")
def leaky_relu(x: Value, *, negSlope: float) -> Value:
    require_floats(x=x)
    return activations.leaky_relu(x, alpha=negSlope)


@built_in("ScatterND", versions=("1", "2"))
def scatter_nd(x: Value, indices: Value, updates: Value) -> Value:
    return indexing.scatter_nd(x, indices, updates)


@built_in("InstanceNormalization_TRT", versions=("1", "2", "3"))
def instance_normalization(
    x: Value,
    *,
    scales: list[float],
    bias: list[float],
    epsilon: float = 0.0,
    relu: int = 0,
    alpha: float = 0.0,
) -> Value:
    require_floats(x=x)
    wide = normalization.widened(x)
    scale, shift = (ops.constant(numbers, wide.dtype) for numbers in (scales, bias))
    result = normalization.instance_normalization(wide, scale, shift, epsilon=epsilon)
    return ops.cast(activations.leaky_relu(result, alpha=alpha) if relu else result, x.dtype)


@built_in("Normalize_TRT")
def normalize(
    x: Value,
    *,
    weights: list[float],
    nbWeights: int = 1,
    acrossSpatial: int = 0,
    channelShared: int = 0,
    eps: float = 0.0,
) -> Value:
    """`nbWeights` counts arrays of weights, of which there is always one."""
    require_floats(x=x)
    _require_image(x)
    wide = normalization.widened(x)
    squares = ops.reduce("sum", wide * wide, (1, 2, 3) if acrossSpatial else (1,))
    gain = ops.constant(weights[0] if channelShared else weights, wide.dtype)
    gain = gain if channelShared else normalization.per_channel(gain, x)
    return ops.cast(wide / ops.pointwise("sqrt", squares + eps) * gain, x.dtype)


@built_in("Reorg_TRT", versions=("1", "2"))
def reorg(x: Value, *, stride: int) -> Value:
    """Darknet's: it takes the image for one with fewer channels and more pixels."""
    _require_image(x)
    if stride < 1:
        raise ModelError(f"stride must be at least 1, not {stride}")
    batch, channels, height, width = x.shape
    for size, divisor in ((channels, stride**2), (height, stride), (width, stride)):
        ops.require_equal(sym.modulo(size, divisor), 0, f"{size} is no multiple of {divisor}")
    spread = (batch, sym.floordiv(channels, stride**2), height * stride, width * stride)
    stacked = shaping.space_to_depth(ops.reshape(x, spread), blocksize=stride)
    smaller = (sym.floordiv(size, stride) for size in (height, width))
    return ops.reshape(stacked, (batch, channels * stride**2, *smaller))


@built_in("FlattenConcat_TRT")
def flatten_concat(first: Value, *others: Value, axis: int = 1, ignoreBatch: int = 0) -> Value:
    """`ignoreBatch` promised the original that all images hold the same."""
    if not 1 <= axis < first.rank or None in others:
        raise ShapeError(f"axis {axis} is not one of an image's axes, or an input is missing")
    rows = [
        ops.reshape(x, (x.shape[0], sym.product(x.shape[1:axis]), sym.product(x.shape[axis:])))
        for x in (first, *others)
    ]
    joined = ops.concat(rows, 2)
    total = sym.product(joined.shape[1:])
    return ops.reshape(joined, ops.with_dim((joined.shape[0], 1, 1, 1), min(axis, 3), total))


@built_in("ResizeNearest_TRT")
def resize_nearest(x: Value, *, scale: float) -> Value:
    _require_image(x)
    scales = ops.constant([1.0, 1.0, scale, scale], dtypes.FLOAT32)
    return resize.resize(
        x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@built_in("SpecialSlice_TRT")
def special_slice(detections: Value) -> Value:
    ops.require_le(4, detections.shape[-1], "a detection starts with four coordinates")
    return ops.slice_axis(detections, -1, 0, 4)


def _require_image(x: Value) -> None:
    if x.rank != 4:
        raise ShapeError(f"{x} is not [N, channels, height, width]")
