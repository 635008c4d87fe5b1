"""Resize's output sizes, rounded as float32 arithmetic rounds them in other runtimes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.interpolation import as_index, column, measured_dim, real
from glassrt.compiler.frontend.registry import require_known
from glassrt.ir import Value, ops
from glassrt.ir.graph import on_device
from glassrt.ir.number_limits import assume_not
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.symbolic import Dim

_MANTISSA_BITS = 24
_ONE = 1 << 80  # of a scale in fixed point: fine enough that rounding twice does not show


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    old: Dim
    new: Dim
    scale: Value  # a float32 scalar

    @property
    def whole_factor(self) -> int | None:
        scale = self.scale.scalar
        whole = scale and scale.is_integer() and self.new == self.old * int(scale)
        return int(scale) if whole else None


def from_scales(sizes: Sequence[Dim], scales: Value) -> list[Stretch]:
    scales = ops.relabel(ops.cast(scales, dtypes.FLOAT32), [len(sizes)], "one scale for each axis")
    return [_scaled(size, column(scales, i)) for i, size in enumerate(sizes)]


def from_sizes(sizes: Sequence[Dim], targets: Sequence[Dim], policy: str) -> list[Stretch]:
    if len(sizes) != len(targets):
        raise ShapeError(f"{len(targets)} sizes were given for {len(sizes)} axes")
    for old, new in zip(sizes, targets):
        ops.require_le(0, new, "a size is negative")
        ops.require_le(sym.minimum(new, 1), old, "an empty axis cannot grow")
    if policy == "stretch":
        return [Stretch(old, new, _ratio(new, old)) for old, new in zip(sizes, targets)]
    require_known("keep_aspect_ratio_policy", policy, ("not_larger", "not_smaller"))
    top, bottom = targets[0], sizes[0]
    for old, new in zip(sizes[1:], targets[1:]):
        mine, best = new * bottom, top * old
        wins = sym.less(mine, best) if policy == "not_larger" else sym.less(best, mine)
        top, bottom = sym.select(wins, new, top), sym.select(wins, old, bottom)
    scale = _ratio(top, bottom)
    return [Stretch(old, _rounded(old, top, bottom), scale) for old in sizes]


def _ratio(top: Dim, bottom: Dim) -> Value:
    whole = 1 if top == bottom else sym.exact_quotient(top, bottom)
    return real(top) / real(bottom) if whole is None else real(whole)


def _rounded(size: Dim, top: Dim, bottom: Dim) -> Dim:
    """round(float32(top / bottom) * size). A tie in exact arithmetic may go either way."""
    if size == bottom:
        return top
    if on_device(size, top, bottom):
        product = real(top) / real(sym.maximum(bottom, 1)) * real(size)
        return ops.as_dim(as_index(product + 0.5), sym.floordiv(top * size, bottom) + 2)
    scale = _as_float(sym.floordiv(_as_float(top) * _ONE, _as_float(bottom)))
    return sym.maximum(sym.floordiv(_as_float(scale * _as_float(size)) + _ONE // 2, _ONE), 0)


def _as_float(dim: Dim) -> Dim:
    return sym.round_to_bits(dim, _MANTISSA_BITS)


def _scaled(size: Dim, scale: Value) -> Stretch:
    number = scale.scalar
    ratio = None if scale.symbolic is None else scale.symbolic.item()
    if number is None and ratio is not None:
        whole = sym.exact_quotient(ratio.top, ratio.bottom)
        top, bottom = (ratio.top, ratio.bottom) if whole is None else (whole, 1)
        if isinstance(top, int) and isinstance(bottom, int):
            number = float(np.float32(top / bottom))
    if number is not None:
        if not 0 < number < math.inf:
            raise ShapeError(f"scales must be positive, not {number}")
        return Stretch(size, _floored_product(size, number), ops.constant(number, dtypes.FLOAT32))
    new = as_index(scale * real(size))
    if ratio is not None:
        bound = sym.floordiv(size * ratio.top, ratio.bottom) + 1
        return Stretch(size, ops.as_dim(ops.maximum(new, 0), bound), scale)
    ops.check((scale > 0) & (scale < math.inf), "scales must be positive")
    return Stretch(size, measured_dim(new, sym.hint(size)), scale)


def _floored_product(size: Dim, scale: float) -> Dim:
    """floor(float32(size * scale)), in integers. 10 * 0.7 is 7, although float32's 0.7 is less."""
    if isinstance(size, int):
        return int(np.float32(scale) * np.float32(size))
    exact = Fraction(scale)
    simple = exact.limit_denominator(16)
    plain = sym.floordiv(size * simple.numerator, simple.denominator)
    if simple == exact:
        odd = exact.numerator // (exact.numerator & -exact.numerator)
        if on_device(size) or _stays_below(size, (1 << _MANTISSA_BITS) // odd):
            return plain
    # So near a simple fraction, rounding never shows in results below half a million.
    elif -(2.0**-24) <= (simple - exact) / exact <= 2.0**-25 and _stays_below(plain, 500_000):
        return plain
    if not on_device(size):
        return sym.floordiv(_as_float(_as_float(size) * exact.numerator), exact.denominator)
    # Rounding adds up to half a unit in the last place, which doubles with each bit of the product.
    half_unit: Dim = 0
    for extra_bits in range(exact.denominator.bit_length() - 1):
        threshold = -(-(1 << (_MANTISSA_BITS + extra_bits)) // exact.numerator)
        half_unit += sym.less(threshold - 1, size) * (1 << max(extra_bits - 1, 0))
    return sym.floordiv(size * exact.numerator + half_unit, exact.denominator)


def _stays_below(size: Dim, limit: int) -> bool:
    high = sym.span(size)[1]
    if high < math.inf:
        return high <= limit
    return assume_not(sym.less(limit, size), "a size is so large that float32 rounds it")
