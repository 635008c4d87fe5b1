"""Normalization. Half types are widened first, so that a result is rounded once."""

from __future__ import annotations

from collections.abc import Iterable

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError, UnsupportedError


def widened(x: Value) -> Value:
    return ops.cast(x, dtypes.compute_type(x.dtype))


def per_channel(parameter: Value, x: Value) -> Value:
    """A parameter of shape [C, ...], shaped to broadcast against x[N, C, ...]."""
    sizes = x.shape[1 : 1 + parameter.rank] or (1,)
    parameter = ops.relabel(parameter, sizes, "a parameter does not match the channels")
    return ops.reshape(parameter, sizes + (1,) * (x.rank - 1 - parameter.rank))


def affine(x: Value, scale: Value, bias: Value | None) -> Value:
    """The parameters broadcast to x, and never x to them."""
    result = x * ops.broadcast_to(ops.cast(scale, x.dtype), x.shape)
    return result if bias is None else result + ops.broadcast_to(ops.cast(bias, x.dtype), x.shape)


def moments(x: Value, axes: Iterable[int]) -> tuple[Value, Value]:
    axes = list(axes)
    mean = ops.reduce("mean", x, axes)
    centered = x - mean
    return mean, ops.reduce("mean", centered * centered, axes)


def inverse_root(x: Value) -> Value:
    return 1 / ops.pointwise("sqrt", x)


@onnx_op("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    site: Site,
) -> tuple[Value, ...]:
    wide = widened(x)
    scale, bias, center, spread = (ops.cast(p, wide.dtype) for p in (scale, bias, mean, variance))
    # Before opset 14, asking for the statistics is what selects training.
    if not (training_mode if site.opset >= 14 else any(site.node.output[1:])):
        gain = scale / ops.pointwise("sqrt", spread + epsilon)
        result = wide * per_channel(gain, x) + per_channel(bias - center * gain, x)
        return (ops.cast(result, x.dtype),)
    axes = [0, *range(2, x.rank)] if spatial else [0]
    result = affine(ops.normalize(wide, axes, epsilon), per_channel(scale, x), per_channel(bias, x))
    seen_mean, seen_variance = (ops.reshape(moment, mean.shape) for moment in moments(wide, axes))
    statistics = (
        center * momentum + seen_mean * (1 - momentum),
        spread * momentum + seen_variance * (1 - momentum),
        seen_mean,
        inverse_root(seen_variance + epsilon),  # "saved_var", as ONNX Runtime and cuDNN save it
    )
    return ops.cast(result, x.dtype), *(ops.cast(item, mean.dtype) for item in statistics)


@onnx_op("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    if x.rank < 3:
        raise ShapeError(f"{x} has no spatial axes")
    normal = ops.normalize(widened(x), range(2, x.rank), epsilon)
    return ops.cast(affine(normal, per_channel(scale, x), per_channel(bias, x)), x.dtype)


@onnx_op("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    site: Site,
) -> Value:
    if num_groups < 1:
        raise ShapeError(f"num_groups must be positive, not {num_groups}")
    pixels = channels_last(widened(x))
    area, width = sym.product(x.shape[2:]), sym.floordiv(x.shape[1], num_groups)
    ops.require_equal(width * num_groups, x.shape[1], "the groups do not divide the channels")
    groups = ops.reshape(pixels, (x.shape[0], area, num_groups, width))
    normal = ops.normalize(groups, [1, 3], epsilon)
    # Before opset 21, the parameters are per group.
    shape = (num_groups, width if site.opset >= 21 else 1)
    result = affine(normal, ops.reshape(scale, shape), ops.reshape(bias, shape))
    return channels_first(ops.cast(ops.reshape(result, pixels.shape), x.dtype))


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axes, wide = range(ops.positive_axis(axis, x.rank), x.rank), widened(x)
    result = ops.cast(affine(ops.normalize(wide, axes, epsilon), scale, bias), scale.dtype)
    mean, variance = moments(wide, axes)
    stash = numpy_dtype(stash_type)
    return result, ops.cast(mean, stash), ops.cast(inverse_root(variance + epsilon), stash)


@onnx_op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    """The second name, and the second output, are ONNX Runtime's."""
    axes, wide = range(ops.positive_axis(axis, x.rank), x.rank), widened(x)
    result = affine(ops.normalize(wide, axes, epsilon, center=False), scale, None)
    factor = inverse_root(ops.reduce("mean", wide * wide, axes) + epsilon)
    return ops.cast(result, scale.dtype), ops.cast(factor, numpy_dtype(stash_type))


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Value:
    wide = widened(x)
    mean, variance = moments(wide, (0, 2, 3) if axes is None else axes or range(x.rank))
    return ops.cast((wide - mean) / (ops.pointwise("sqrt", variance) + epsilon), x.dtype)


@onnx_op("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise UnsupportedError(f"p must be 1 or 2, not {p}")
    wide = widened(x)
    total = ops.reduce("sum", abs(wide) if p == 1 else wide * wide, [axis])
    norm = ops.pointwise("pow", total, 1 / p)
    return ops.cast(ops.where(ops.equal(norm, 0), 0, wide / norm), x.dtype)


@onnx_op("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ShapeError(f"size must be positive, not {size}")
    pixels = channels_last(widened(x))
    rows = ops.reshape(pixels, (sym.product(pixels.shape[:-1]), x.shape[1], 1))
    around = ops.windows(ops.pad_space(rows, [(size - 1) // 2], [size // 2]), [size], [1], [1])
    around = ops.move_axis(around, 2, 1)  # with channels innermost, the sum is unrolled
    energy = ops.reshape(ops.reduce("sum", around * around, [1]), pixels.shape)
    result = pixels * ops.pointwise("pow", energy * (alpha / size) + bias, -beta)
    return channels_first(ops.cast(result, x.dtype))
