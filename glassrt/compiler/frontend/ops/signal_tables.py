"""Window functions and mel filter banks. Their inputs are usually constants, so they fold."""

from __future__ import annotations

import math

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.ops.generators import length_of
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes


def _cosine_sum(size: Value, periodic: int, output_datatype: int, *weights: float) -> Value:
    """`weights` belong to 0, 1, 2... periods across the window."""
    length = length_of(size)
    period = length if periodic else length - 1
    angles = ops.cast(ops.iota(length), dtypes.FLOAT64) * (2 * math.pi) / period
    total = ops.constant(weights[0], dtypes.FLOAT64)
    for periods, weight in enumerate(weights[1:], 1):
        total = total + ops.pointwise("cos", angles * periods) * weight
    return ops.cast(total, numpy_dtype(output_datatype))


@onnx_op("HannWindow")
def hann(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(size, periodic, output_datatype, 0.5, -0.5)


@onnx_op("BlackmanWindow")
def blackman(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@onnx_op("HammingWindow")
def optimal_hamming(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(size, periodic, output_datatype, 25 / 46, -21 / 46)


@onnx_op("HammingWindow", since=29)
def hamming(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    return _cosine_sum(size, periodic, output_datatype, alpha, -beta)


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lowest_hertz: Value,
    highest_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    def real(x: Value) -> Value:
        return ops.cast(x, dtypes.FLOAT64)

    bands, length = length_of(mel_bins), length_of(dft_length)
    rate, *limits = (real(ops.reshape(x, ())) for x in (sample_rate, lowest_hertz, highest_hertz))
    # Mels, but for a factor that cancels.
    low, high = (ops.pointwise("log1p", hertz / 700) for hertz in limits)

    def corner(offset: int) -> Value:
        mels = real(ops.iota(bands, 1, 2) + offset) * ((high - low) / (bands + 2)) + low
        return ops.pointwise("floor", ops.pointwise("expm1", mels) * 700 * (length + 1) / rate)

    left, peak, right = map(corner, range(3))
    bins = real(ops.iota(sym.floordiv(length, 2) + 1, 0, 2))
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0))
    inside = (bins >= left) & (bins <= right)
    return ops.cast(ops.where(inside, weights, 0), numpy_dtype(output_datatype))
