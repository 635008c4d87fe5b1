"""Pooling, as reductions over sliding windows."""

from __future__ import annotations

from glassrt import dtypes
from glassrt.errors import UnsupportedError
from glassrt.frontend.ops.convolution import channels_first, channels_last, padding
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> Value:
    if ceil_mode:
        raise UnsupportedError("ceil_mode is not supported")
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = padding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    padded = ops.pad_space(channels_last(x), before, after, dtypes.lowest(x.dtype))
    patches = ops.windows(padded, kernel_shape, strides, dilations)
    return channels_first(ops.reduce("max", patches, range(1 + rank, 1 + 2 * rank), keep=False))


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.reduce("mean", x, range(2, x.rank))
