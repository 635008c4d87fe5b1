"""Moving between flat offsets and per-axis indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from glassrt.symbolic.algebra import divide, exact_quotient, recombine
from glassrt.symbolic.expr import Dim

Index: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True)
class Within:
    """The condition low <= position < high."""

    position: Dim
    low: Dim
    high: Dim


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, size in zip(index, shape):
        flat = recombine(flat * size + position)
    return flat


def unravel(flat: Dim, shape: Sequence[Dim]) -> Index:
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        flat, index[axis] = divide(flat, shape[axis])
    if axes:
        index[axes[0]] = flat
    return tuple(index)


def reindex(index: Index, old: Sequence[Dim], new: Sequence[Dim]) -> Index:
    """The same element's index after a reshape. Axes that the reshape leaves alone stay simple."""
    result: Index = ()
    for before, after in matching_runs(old, new):
        result += unravel(ravel(index[before], old[before]), new[after])
    return result + (0,) * (len(new) - len(result))


def matching_runs(old: Sequence[Dim], new: Sequence[Dim]) -> Iterator[tuple[slice, slice]]:
    """Runs of axes that hold the same elements in two shapes. Axes left at the end have size 1."""
    i = j = 0
    while i < len(old) and j < len(new):
        i_end, j_end, left, right = i + 1, j + 1, old[i], new[j]
        while left != right and (i_end < len(old) or j_end < len(new)):
            if j_end == len(new) or (i_end < len(old) and exact_quotient(left, right) is None):
                left, i_end = left * old[i_end], i_end + 1
            else:
                right, j_end = right * new[j_end], j_end + 1
        yield slice(i, i_end), slice(j, j_end)
        i, j = i_end, j_end


def project(index: Index, shape: Sequence[Dim]) -> Index:
    """The index into an operand of the same rank whose axes of size 1 are broadcast."""
    return tuple(0 if size == 1 else position for position, size in zip(index, shape))
