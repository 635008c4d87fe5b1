"""Bounds the elements that ranges of a kernel's tiles touch, by interval arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import Access, Slicing
from glassrt.symbolic import Atom, Dim, Source, Symbol
from glassrt.symbolic.expr import terms_of

Interval: TypeAlias = tuple[Any, Any]  # both ends included; numbers, or an array of them
_MOST_SLICES = 4096


def thin_slices(tiles: int) -> np.ndarray:
    """Cuts from the first tile to the end."""
    count = max(1, min(tiles, _MOST_SLICES))
    return np.arange(count + 1, dtype=np.int64) * tiles // count


def footprint(
    slicing: Slicing, access: Access, cuts: np.ndarray, sizes: Mapping[str, int], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For the tiles between each two cuts: the first element and the end, of `count` in all."""
    known: dict[Atom, Interval] = dict.fromkeys(
        sym.symbols_in(slicing.tile), (cuts[:-1], cuts[1:] - 1)
    )
    low, high = _hull(*(end for x in access.offsets for end in _bounds(x, known, sizes)))
    nothing = np.zeros(len(cuts) - 1, np.int64)
    return np.clip(low + nothing, 0, count), np.clip(high + 1 + nothing, 0, count)


def _hull(*ends: Any) -> Interval:
    return functools.reduce(np.minimum, ends), functools.reduce(np.maximum, ends)


def _bounds(dim: Dim, known: dict[Atom, Interval], sizes: Mapping[str, int]) -> Interval:
    low = high = 0
    for monomial, coefficient in terms_of(dim).items():
        term: Interval = coefficient, coefficient
        for atom in monomial:
            if atom not in known:
                known[atom] = _atom_bounds(atom, known, sizes)
            term = _hull(*(a * b for a in term for b in known[atom]))
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_bounds(atom: Atom, known: dict[Atom, Interval], sizes: Mapping[str, int]) -> Interval:
    if all(s.source not in (Source.INDEX, Source.DEVICE) for s in atom.symbols):
        return (atom.evaluate(sizes),) * 2
    if isinstance(atom, Symbol):
        assert atom.high is not None
        return atom.low or 0, _bounds(atom.high, known, sizes)[1]
    lows, highs = zip(*(_bounds(argument, known, sizes) for argument in atom.args))
    if atom.kind == "negative":
        return np.int64(highs[0] < 0), np.int64(lows[0] < 0)
    if atom.kind == "broadcast":
        return 0, _hull(*highs)[1]
    if atom.kind in ("min", "max"):
        end = atom.kind == "max"
        return _hull(*lows)[end], _hull(*highs)[end]
    least, most = np.maximum(lows[1], 1), np.maximum(highs[1], 1)
    quotient = _hull(*(x // d for x in (lows[0], highs[0]) for d in (least, most)))
    if atom.kind == "floordiv":
        return quotient
    wraps = (quotient[0] != quotient[1]) | (least != most)
    return np.where(wraps, 0, lows[0] % most), np.where(wraps, most - 1, highs[0] % most)
