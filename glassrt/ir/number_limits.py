"""Makes dims, which are unbounded, behave as the elements of a tensor: they wrap, and round.

An input's data can be anything, so its formulas wrap and round explicitly. Sizes hardly ever reach
a type's limit and are worth keeping simple, so they are only required to stay inside it. Inputs
that break such a requirement are imported again with their exact shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import from_sizes, on_device
from glassrt.ir.scope import current_scope
from glassrt.plan.signature import Requirement
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Source
from glassrt.symbolic.expr import Span

_ORDINARY_SIZE = 1 << 20  # an overflow at sizes below this is intended
_LARGEST_SIZE = 1 << 36  # no GPU holds a longer axis
_ASSUMED = "unlike what the engine assumed"


class NotSymbolicError(Exception):
    """The result has no exact form as a dim."""


def is_data(*dims: Dim) -> bool:
    return any(s.source is Source.VALUE for s in sym.symbols_in(*dims))


def wrapped(dim: Dim, dtype: DType) -> Dim:
    """The result of integer arithmetic in a signed type."""
    bits = 8 * dtype.itemsize
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    dim = sym.unwrapped(dim, bits)
    if not _is_ordinary(dim, limits):
        return _on_host(partial(sym.wrap, bits=bits), dim)
    require_inside(dim, limits)
    return dim


def exact_limits(dtype: DType) -> tuple[int, int]:
    """Between these, a floating-point type holds every integer."""
    end = 2 << np.finfo(dtype).nmant
    return -end, end


def rounded(dim: Dim, dtype: DType) -> Dim | None:
    """An integer as a floating-point type holds it; None if it is taken to be exact."""
    if _is_ordinary(dim, exact_limits(dtype)):
        return None
    return _on_host(partial(sym.round_to_bits, bits=np.finfo(dtype).nmant + 1), dim)


def require_inside(dim: Dim, limits: tuple[int, int]) -> None:
    if _inside(_span_with_sizes(dim, _LARGEST_SIZE), limits):
        return
    low, high = sym.lower_bound(dim), sym.upper_bound(dim)
    if any(s.source is not Source.SHAPE for s in sym.symbols_in(low, high)):
        if _inside(_span_with_volume(dim, _LARGEST_SIZE), limits):
            return
        raise NotSymbolicError
    outside = sym.less(low, limits[0]) + sym.less(limits[1], high)
    if not assume_not(outside, "arithmetic on sizes does not fit its type"):
        raise NotSymbolicError


def assume_not(condition: Dim, what: str) -> bool:
    """Sends inputs that meet it to an exact import. False if they are typical, or data decides."""
    if not from_sizes(condition) or sym.hint(condition):
        return False
    if condition != 0:
        scope = current_scope()
        problem = f"{scope.label}: {what}, {_ASSUMED}"
        scope.root.requirements.append(Requirement(condition, 0, problem))
    return True


def is_assumption(requirement: Requirement) -> bool:
    return requirement.message.endswith(_ASSUMED)


def _on_host(fit: Callable[[Dim], Dim], dim: Dim) -> Dim:
    if on_device(dim):  # a kernel does it anyway, by computing in the real type
        raise NotSymbolicError
    return fit(dim)


def _is_ordinary(dim: Dim, limits: Span) -> bool:
    return _inside(sym.span(dim), limits) or _inside(_span_with_volume(dim, _ORDINARY_SIZE), limits)


def _inside(span: Span, limits: Span) -> bool:
    return limits[0] <= span[0] and span[1] <= limits[1]


def _span_with_volume(dim: Dim, volume: int) -> Span:
    """If the sizes multiply to at most about `volume`."""
    return _span_with_sizes(dim, int(volume ** (1 / max(1, len(sym.symbols_in(dim))))))


def _span_with_sizes(dim: Dim, largest: int) -> Span:
    def limited(symbol: sym.Symbol) -> Dim:
        if symbol.source is Source.VALUE:
            return sym.symbol(symbol.name, Source.SHAPE, -(1 << 63), (1 << 63) - 1)
        low, high = symbol.span
        low = max(low, -largest)
        return sym.symbol(symbol.name, Source.SHAPE, int(low), int(max(low, min(high, largest))))

    return sym.span(sym.substitute(dim, {s: limited(s) for s in sym.symbols_in(dim)}))
