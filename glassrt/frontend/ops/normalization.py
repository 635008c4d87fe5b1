"""Normalization."""

from __future__ import annotations

from glassrt import dtypes
from glassrt.errors import UnsupportedError
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops


def per_channel(parameter: Value, x: Value) -> Value:
    """A parameter of shape [C, ...], shaped to broadcast against x[N, C, ...]."""
    return ops.reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


@onnx_op("BatchNormalization")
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
) -> Value:
    if training_mode:
        raise UnsupportedError("training_mode is not supported")
    wide = dtypes.compute_type(x.dtype)
    scale, bias, mean, variance = (ops.cast(p, wide) for p in (scale, bias, mean, variance))
    gain = scale / ops.pointwise("sqrt", variance + epsilon)
    result = ops.cast(x, wide) * per_channel(gain, x) + per_channel(bias - mean * gain, x)
    return ops.cast(result, x.dtype)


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
    axes = range(ops.positive_axis(axis, x.rank), x.rank)
    result = ops.normalize(x, axes, epsilon) * scale
    wide = ops.cast(x, dtypes.FLOAT32)
    mean = ops.reduce("mean", wide, axes)
    variance = ops.reduce("mean", (wide - mean) * (wide - mean), axes)
    inverse_deviation = 1 / ops.pointwise("sqrt", variance + epsilon)
    return result if bias is None else result + bias, mean, inverse_deviation
