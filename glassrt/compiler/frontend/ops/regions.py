"""Pooling over regions of interest. Taps lie on the axes [region, row, column, down, across]."""

from __future__ import annotations

import math

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last
from glassrt.compiler.frontend.ops.interpolation import as_index, clamp, column, floor, measured_dim
from glassrt.compiler.frontend.registry import Site, onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError, UnsupportedError
from glassrt.symbolic import Dim

_AXES = 5
_TAP_AXES = (3, 4)
_TYPICAL_SAMPLES = 4


@onnx_op("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    site: Site,
) -> Value:
    default = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    transform, mode = coordinate_transformation_mode or default, mode.lower()
    if transform not in ("half_pixel", "output_half_pixel") or mode not in ("avg", "max"):
        raise UnsupportedError(f"unknown mode {mode!r} or transformation {transform!r}")
    wide = dtypes.compute_type(x.dtype)
    boxes = _boxes(x, ops.cast(rois, wide), 4) * spatial_scale - 0.5 * (transform == "half_pixel")
    images = ops.relabel(batch_indices, boxes.shape[:1], "one batch index for each region")

    indices, weights, in_use, counted, counts = [], [], [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        size, start = x.shape[2 + axis], column(boxes, 1 - axis)
        extent = column(boxes, 3 - axis) - start
        step = (extent if transform == "half_pixel" else ops.maximum(extent, 1)) / bins
        count, most = _sample_count(step, sampling_ratio)
        tap = ops.iota(2 * most, 3 + axis, _AXES)  # two for each sample
        sample, upper = ops.cast(tap / 2, wide), tap % 2
        corner = start + ops.cast(ops.iota(bins, 1 + axis, _AXES), wide) * step
        position = corner + (sample + 0.5) * step / ops.maximum(count, 1)
        inner = clamp(position, 0, size - 1)
        fraction = inner - floor(inner)
        in_use.append(sample < count)
        counted.append(in_use[-1] & (position >= -1) & (position <= size))
        weights.append(ops.where(upper > 0, fraction, 1 - fraction))
        indices.append(clamp(as_index(inner) + upper, 0, size - 1))
        counts.append(ops.maximum(count, 0))

    pixels = _read(ops.cast(x, wide), images, indices)
    terms = pixels * ops.unsqueeze(weights[0], -1) * ops.unsqueeze(weights[1], -1)
    terms = ops.where(ops.unsqueeze(counted[0] & counted[1], -1), terms, 0)
    samples = ops.unsqueeze(counts[0] * counts[1], -1)
    if mode == "avg":
        pooled = ops.reduce("sum", terms, _TAP_AXES) / ops.maximum(samples, 1)
    else:  # the standard takes the largest weighted corner, not the largest sample
        terms = ops.where(ops.unsqueeze(in_use[0] & in_use[1], -1), terms, -math.inf)
        pooled = ops.where(samples > 0, ops.reduce("max", terms, _TAP_AXES), 0)
    return channels_first(ops.cast(ops.squeeze(pooled, *_TAP_AXES), x.dtype))


@onnx_op("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ShapeError(f"pooled_shape must be two positive numbers, not {pooled_shape}")
    boxes = _boxes(x, ops.cast(rois, dtypes.FLOAT32), 5)
    scaled = boxes * spatial_scale
    corners = ops.where(scaled < 0, -floor(0.5 - scaled), floor(scaled + 0.5))
    indices, filled = [], []
    for axis, bins in enumerate(pooled_shape):
        size, start = x.shape[2 + axis], column(corners, 2 - axis)
        step = ops.maximum(column(corners, 4 - axis) - start + 1, 1) / bins
        cell = ops.cast(ops.iota(bins, 1 + axis, _AXES), dtypes.FLOAT32)
        first = clamp(as_index(floor(cell * step) + start), 0, size)
        end = clamp(as_index(ops.pointwise("ceil", (cell + 1) * step) + start), 0, size)
        widest = ops.maximum(ops.reduce("max", end - first, range(_AXES)), 1)
        tap = ops.iota(ops.as_dim(widest, sym.maximum(size, 1), low=1), 3 + axis, _AXES)
        # A narrower bin repeats its last pixel.
        indices.append(ops.maximum(ops.minimum(first + tap, end - 1), 0))
        filled.append(first < end)
    pooled = ops.reduce("max", _read(x, as_index(column(boxes, 0)), indices), _TAP_AXES)
    pooled = ops.where(ops.unsqueeze(filled[0] & filled[1], -1), pooled, 0)
    return channels_first(ops.squeeze(pooled, *_TAP_AXES))


def _boxes(x: Value, rois: Value, width: int) -> Value:
    if x.rank != 4 or rois.rank != 2:
        raise ShapeError(f"the image must have 4 axes and the regions 2, not {x} and {rois}")
    rois = ops.relabel(rois, (rois.shape[0], width), f"a region is {width} numbers")
    return ops.unsqueeze(rois, *range(1, _AXES))


def _sample_count(step: Value, sampling_ratio: int) -> tuple[Value, Dim]:
    """How many samples each region takes across a bin, and the most that any does."""
    if sampling_ratio > 0:
        return ops.full((1,) * _AXES, sampling_ratio, step.dtype), sampling_ratio
    count = ops.pointwise("ceil", step)
    most = ops.maximum(ops.reduce("max", as_index(count), range(_AXES)), 1)
    return count, measured_dim(most, _TYPICAL_SAMPLES)


def _read(x: Value, images: Value, indices: list[Value]) -> Value:
    ops.check((images >= 0) & (images < x.shape[0]), "a batch index is out of range")
    images = ops.reshape(as_index(images), (images.shape[0], *[1] * (_AXES - 1)))
    return ops.gather(channels_last(x), images, *indices, strict=False)
