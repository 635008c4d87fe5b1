"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops import interpolation, resize_sizes
from glassrt.compiler.frontend.ops.convolution import channels_first, channels_last
from glassrt.compiler.frontend.ops.interpolation import as_index, clamp, column, floor, real
from glassrt.compiler.frontend.ops.resize_sizes import Stretch
from glassrt.compiler.frontend.registry import dims_of, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.ir.taps import linear_taps
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, ShapeError

_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_CENTERED, _CROP, "align_corners", "asymmetric", "tf_half_pixel_for_nn")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# Before opset 11, nearest rounds down when it enlarges and up when it shrinks.
_OLD_ROUNDING = "by direction"
_TIE = 1e-6  # a position this close to a half is one that float32 missed


@dataclass(frozen=True)
class Method:
    mode: str
    transform: str = "asymmetric"
    rounding: str = _OLD_ROUNDING
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False
    extrapolation: float = 0.0

    @property
    def repeats_pixels(self) -> bool:
        """Whether enlarging by a whole factor gives each pixel that many times."""
        if self.transform in _CENTERED:
            return self.mode == "nearest" and self.rounding.startswith("round")
        from_corner = self.transform in ("asymmetric", "tf_half_pixel_for_nn")
        return self.mode == "nearest" and from_corner and self.rounding in ("floor", _OLD_ROUNDING)


@onnx_op("Upsample", since=7)
@onnx_op("Resize", since=10)
def upsample(x: Value, scales: Value | list[float], *, mode: str = "nearest") -> Value:
    factors = scales if isinstance(scales, Value) else ops.constant(scales, dtypes.FLOAT32)
    require_known("mode", mode, ("nearest", "linear", "bilinear"))
    stretches = dict(enumerate(resize_sizes.from_scales(x.shape, factors)))
    return _resize(x, stretches, {}, Method(mode.removeprefix("bi")))


@onnx_op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    require_known("mode", mode, ("nearest", "linear", "cubic"))
    require_known("nearest_mode", nearest_mode, _ROUNDINGS)
    require_known("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS)
    chosen = [ops.positive_axis(axis, x.rank) for axis in axes or range(x.rank)]
    if len(set(chosen)) < len(chosen):
        raise ShapeError(f"axes {axes} repeat")
    old = [x.shape[axis] for axis in chosen]
    if sizes is not None and sizes.size != 0:
        if scales is not None:
            ops.require_equal(scales.size, 0, "only one of scales and sizes may be given")
        stretches = resize_sizes.from_sizes(old, dims_of(sizes), keep_aspect_ratio_policy)
    elif scales is not None:
        stretches = resize_sizes.from_scales(old, scales)
    else:
        raise ModelError("it needs scales or sizes")

    crops = {}
    if coordinate_transformation_mode == _CROP:
        if roi is None:
            raise ModelError(f"{_CROP} needs a roi")
        corners = ops.reshape(ops.cast(roi, dtypes.FLOAT32), (2, len(chosen)))
        crops = {axis: column(corners, i) for i, axis in enumerate(chosen)}
    method = Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        bool(antialias),
        cubic_coeff_a,
        bool(exclude_outside),
        extrapolation_value,
    )
    return _resize(x, dict(zip(chosen, stretches)), crops, method)


def _resize(
    x: Value, stretches: dict[int, Stretch], crops: dict[int, Value], method: Method
) -> Value:
    cropped = [a for a, crop in crops.items() if crop.array is None or list(crop.array) != [0, 1]]
    changing = [a for a, stretch in stretches.items() if stretch.whole_factor != 1 or a in cropped]
    if not changing:
        return x
    turned = x.rank > 2 and 1 not in changing and not interpolation.is_model_input(x)
    result = channels_last(x) if turned else x
    if method.mode != "nearest":
        result = ops.cast(result, interpolation.real_type(x.dtype))
    outside = []
    # Shrinking first leaves the other axes less to do.
    for axis in sorted(changing, key=lambda a: sym.hint(stretches[a].new - stretches[a].old) > 0):
        stretch, place = stretches[axis], axis - (turned and axis > 1)
        if method.repeats_pixels and stretch.whole_factor:
            result = _repeat(result, place, stretch.whole_factor)
            continue
        position = _positions(stretch, method.transform, crops.get(axis))
        result = _resample(result, place, position, stretch, method)
        if axis in cropped:
            outside.append(_along((position < 0) | (position > stretch.old - 1), place, x.rank))
    if outside:
        result = ops.where(functools.reduce(operator.or_, outside), method.extrapolation, result)
    if dtypes.is_integer(x.dtype) and method.mode != "nearest":
        if method.antialias or method.mode == "cubic":  # ONNX Runtime truncates plain linear
            result = ops.pointwise("round", result)
        result = clamp(result, int(dtypes.lowest(x.dtype)), int(dtypes.highest(x.dtype)))
    result = ops.cast(result, x.dtype)
    return channels_first(result) if turned else result


def _repeat(x: Value, axis: int, count: int) -> Value:
    spread = ops.unsqueeze(x, axis + 1)
    copies = ops.broadcast_to(spread, ops.with_dim(spread.shape, axis + 1, count))
    return ops.reshape(copies, ops.with_dim(x.shape, axis, x.shape[axis] * count))


def _along(x: Value, axis: int, rank: int) -> Value:
    return ops.reshape(x, (1,) * axis + x.shape + (1,) * (rank - axis - x.rank))


def _positions(stretch: Stretch, transform: str, crop: Value | None) -> Value:
    """Where each output pixel lies in the input. The order of operations decides ties."""
    pixel, scale = ops.cast(ops.iota(stretch.new), dtypes.FLOAT32), stretch.scale
    old, new = real(stretch.old), real(stretch.new)
    steps = real(sym.maximum(stretch.new - 1, 1))
    if crop is not None:
        start, end = column(crop, 0), column(crop, 1)
        spread = start * (old - 1) + pixel * (end - start) * (old - 1) / steps
        return ops.where(new > 1, spread, (start + end) * 0.5 * (old - 1))
    if transform == "align_corners":
        return pixel * (old - 1) / steps
    if transform == "asymmetric":
        return pixel / scale
    center = (pixel + 0.5) / scale
    if transform == "tf_half_pixel_for_nn":
        return center if scale.array is not None else ops.where(ops.equal(scale, 1), pixel, center)
    if transform == "pytorch_half_pixel":
        return ops.where(new > 1, center - 0.5, 0)
    if transform == "half_pixel_symmetric":
        shift = old / 2 * (1 - new / (scale * old))
        shift, pixel, scale = (ops.cast(x, dtypes.FLOAT64) for x in (shift, pixel, scale))
        return ops.cast(shift + (pixel + 0.5) / scale - 0.5, dtypes.FLOAT32)
    return center - 0.5


def _resample(x: Value, axis: int, position: Value, stretch: Stretch, method: Method) -> Value:
    def read(place: Value) -> Value:
        index = clamp(as_index(place), 0, stretch.old - 1)
        return ops.gather(x, index, axis=axis, strict=False)

    def kept(place: Value, weight: Value) -> Value:
        inside = (place >= 0) & (place < stretch.old)
        return ops.where(inside, weight, 0) if method.exclude_outside else weight

    if method.mode == "nearest":
        return read(_nearest(position, stretch.scale, method.rounding))
    position = ops.cast(position, x.dtype)
    if method.antialias:
        places, weights, real = _widened_taps(position, stretch, method)
        terms = read(places) * _along(weights, axis, x.rank + 1)
        terms = ops.where(_along(real, axis, x.rank + 1), terms, 0)
        return ops.reduce("sum", terms, [axis + 1], keep=False)
    if method.mode == "linear":
        inner = clamp(position, 0, stretch.old - 1)
        low, fraction = interpolation.whole_and_fraction(inner)
        # The last pixel is read twice, and a weight of 0 would turn an infinity into a NaN.
        taps = linear_taps(low, ops.where(low < stretch.old - 1, fraction, 0.5))
    else:
        taps = interpolation.cubic_taps(position, method.cubic_a)
        if method.exclude_outside:
            total = sum(kept(*tap) for tap in taps)
            taps = [(place, kept(place, weight) / total) for place, weight in taps]
    parts = (read(place) * _along(weight, axis, x.rank) for place, weight in taps)
    return functools.reduce(operator.add, parts)


def _nearest(position: Value, scale: Value, rounding: str) -> Value:
    low, high = floor(position), ops.pointwise("ceil", position)
    if rounding == _OLD_ROUNDING:
        return ops.where(scale < 1, high, low)
    if rounding == "round_prefer_floor":
        return ops.where(position - low > 0.5 + _TIE, high, low)
    if rounding == "round_prefer_ceil":
        return ops.where(position - low < 0.5 - _TIE, low, high)
    return low if rounding == "floor" else high


def _widened_taps(position: Value, stretch: Stretch, method: Method) -> tuple[Value, ...]:
    """Places, weights and which count, as [pixels, taps], under a filter that shrinking widens."""
    radius = 1 if method.mode == "linear" else 2
    reach: sym.Dim
    if stretch.scale.scalar:
        reach = math.ceil(radius / min(stretch.scale.scalar, 1))
    else:  # the scale is at least (new - 1/2) / old
        widest = sym.floordiv(2 * radius * stretch.old, sym.maximum(2 * stretch.new - 1, 1))
        reach = sym.maximum(widest + 1, radius)
    position = ops.unsqueeze(position, 1)
    places = floor(position) + ops.cast(ops.iota(2 * reach, 1, 2) + (1 - reach), position.dtype)
    offset = (places - position) * ops.cast(ops.minimum(stretch.scale, 1), position.dtype)
    if method.mode == "linear":
        weights = ops.maximum(1 - abs(offset), 0)
    else:
        weights = interpolation.cubic_weight(abs(offset), method.cubic_a)
    real = (offset > -radius) & (offset <= radius) & (places >= 0) & (places < stretch.old)
    if not method.exclude_outside:  # the weights of what lies beyond an edge go to its pixel
        for edge, beyond in ((0, places < 0), (stretch.old - 1, places >= stretch.old)):
            outer = ops.reduce("sum", ops.where(beyond, weights, 0), [1])
            weights += ops.where(ops.equal(places, edge), outer, 0)
    weights = ops.where(real, weights, 0)
    return places, weights / ops.reduce("sum", weights, [1]), real
