"""Fourier transforms, as matrix products. The last axis holds a real part, or both parts."""

from __future__ import annotations

import math

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import column
from glassrt.compiler.frontend.ops.normalization import widened
from glassrt.compiler.frontend.registry import Site, dims_of, onnx_op, static_ints, static_size
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim

# A longer transform is split in two, since its matrix grows with the square of the length.
_LONGEST_DIRECT = 1024


@onnx_op("DFT", since=17)
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    site: Site,
) -> Value:
    default = -2 if site.opset >= 20 else 1
    along = ops.positive_axis(default if axis is None else static_ints(axis)[0], x.rank)
    if along == x.rank - 1:
        raise ShapeError("the last axis holds the parts of a number, and cannot be transformed")
    signal = ops.move_axis(widened(x), along, -2)
    given, to_real = signal.shape[-2], bool(inverse and onesided)
    length = 2 * (given - 1) if to_real else given
    if dft_length is not None:
        (length,) = dims_of(dft_length, low=1)
    ops.require_le(1, length, "the transform is empty")
    half = sym.floordiv(length, 2) + 1
    signal = ops.slice_axis(signal, -2, 0, sym.minimum(given, half if to_real else length))
    if to_real:  # each bin stands for its mirror image too, unless it is its own
        bins = ops.iota(signal.shape[-2], 0, 2)
        signal = ops.where(ops.equal(bins, 0) | ops.equal(bins * 2, length), signal, signal * 2)
    count = half if onesided and not inverse else length
    result = _transform(signal, length, count, sign=1 if inverse else -1, parts=1 if to_real else 2)
    if inverse:
        result /= length
    return ops.cast(ops.move_axis(result, -2, along), x.dtype)


@onnx_op("STFT", since=17)
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    samples = widened(ops.unsqueeze(signal, 2) if signal.rank == 2 else signal)
    if samples.rank != 3:
        raise ShapeError(f"the signal {signal} is not [batch, length, 1 or 2]")
    (step,) = dims_of(frame_step, low=1)
    length = samples.shape[1] if window is None else window.size
    if frame_length is not None:
        (stated,) = dims_of(frame_length, low=1)
        problem = "the window is not as long as a frame"
        length = stated if window is None else ops.require_equal(length, stated, problem)
    ops.require_le(1, sym.minimum(step, length), "frames need a positive step and length")
    ops.require_le(length, samples.shape[1], "the signal is shorter than a frame")
    if isinstance(step, int):
        frames = ops.windows(samples, [length], [step], [1])
    else:
        starts = ops.iota(sym.floordiv(samples.shape[1] - length, step) + 1, 0, 2) * step
        frames = ops.gather(samples, starts + ops.iota(length), axis=1, strict=False)
    if window is not None:
        frames *= ops.reshape(widened(window), (length, 1))
    count = sym.floordiv(length, 2) + 1 if onesided else length
    bins = _transform(frames, length, count, sign=-1)
    # At a power of two, ONNX Runtime gives the standard's exact 0. Elsewhere it gives noise.
    if isinstance(length, int) and length.bit_count() > 1:
        bins = _off_the_real_axis(bins)
    return ops.cast(bins, signal.dtype)


def _off_the_real_axis(bins: Value) -> Value:
    """Makes an imaginary part of 0, as a real signal's first bin has, the least positive number.

    Exporters write a phase with `imaginary > 0` and a quotient. At 0 that gives -pi for a negative
    bin and NaN for an empty one, where the model was trained with pi and a finite angle.
    """
    imaginary = ops.constant([False, True])
    return ops.where(imaginary & ops.equal(bins, 0), float(np.finfo(bins.dtype).tiny), bins)


def _transform(x: Value, length: Dim, count: Dim, sign: int, parts: int = 2) -> Value:
    """The first `count` bins of x[..., samples, 1 or 2], continued with zeros to `length`."""
    *lead, samples, _ = x.shape
    given_parts = static_size(x.shape[-1])
    if given_parts not in (1, 2):
        raise ShapeError(f"the last axis must hold 1 or 2 parts, not {given_parts}")
    if isinstance(length, int) and length > _LONGEST_DIRECT:
        largest = min(math.isqrt(length), 1 << 20)  # or a huge prime would take minutes
        factor = next(f for f in range(largest, 0, -1) if length % f == 0)
        if factor > 1:
            whole = _split_transform(x, factor, length // factor, sign)
            return ops.slice_axis(ops.slice_axis(whole, -2, 0, count), -1, 0, parts)
    cos, sin = _twiddles(count, samples, length, sign, x.dtype)
    # [bin, its part, sample, the sample's part]
    rows = [ops.stack(row[:given_parts], -1) for row in ([cos, -sin], [sin, cos])[:parts]]
    matrix = ops.reshape(ops.stack(rows, 1), (count * parts, samples * given_parts))
    flat = ops.reshape(x, (*lead, samples * given_parts))
    product = ops.matmul(flat, ops.transpose(matrix, (1, 0)), exact=True)
    return ops.reshape(product, (*lead, count, parts))


def _split_transform(x: Value, rows: int, columns: int, sign: int) -> Value:
    """One step of Cooley and Tukey's: transform the columns, turn, and transform the rows."""
    *lead, samples, parts = x.shape
    length, zeros = rows * columns, (0,) * x.rank
    x = ops.pad(x, zeros, (*zeros[2:], length - samples, 0))
    table = ops.move_axis(ops.reshape(x, (*lead, rows, columns, parts)), -3, -2)
    table = ops.move_axis(_transform(table, rows, rows, sign), -3, -2)
    cos, sin = _twiddles(rows, columns, length, sign, x.dtype)
    a, b = column(table, 0), column(table, 1)
    table = _transform(
        ops.stack([a * cos - b * sin, a * sin + b * cos], -1), columns, columns, sign
    )
    return ops.reshape(ops.move_axis(table, -3, -2), (*lead, length, 2))


def _twiddles(rows: Dim, columns: Dim, length: Dim, sign: int, dtype: DType) -> tuple[Value, Value]:
    """Whole turns are taken off in integers: a float32 angle of many turns has few digits left."""
    steps = (ops.iota(rows, 0, 2) * ops.iota(columns, 1, 2)) % length
    steps = ops.where(steps * 2 > length, steps - length, steps)
    wide = dtype if steps.array is None else dtypes.FLOAT64
    angle = ops.cast(steps, wide) / length * (sign * 2 * math.pi)
    sin = ops.where(ops.equal(steps * 2, length), 0, ops.pointwise("sin", angle))
    return ops.cast(ops.pointwise("cos", angle), dtype), ops.cast(sin, dtype)
