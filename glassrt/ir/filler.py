"""Which of a convolution's weights are filler: zeros that only give them a regular shape.

Zero times an infinity or a NaN is a NaN, so filler must stay out of any sum that meets one. Each
class is one way of rearranging weights, seen as a matrix of filters by terms. It traces a weight
back to where it was before, for numbers that are arrays, dims or values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from glassrt.symbolic import Dim, Shape

Divide: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]  # as divmod
Limit: TypeAlias = tuple[Any, Dim]  # a number, and what it is below for a real weight


@dataclass(frozen=True)
class Rearrangement:
    def traced(self, filter_: Any, term: Any, divide: Divide) -> tuple[Any, list[Limit]]:
        """The term that a weight was before, if it is within the limits."""
        raise NotImplementedError

    def map_sizes(self, change: Callable[[Any], Any]) -> Self:
        fields = {
            name: tuple(map(change, size)) if isinstance(size, tuple) else change(size)
            for name, size in vars(self).items()
        }
        return dataclasses.replace(self, **fields)


@dataclass(frozen=True)
class Phases(Rearrangement):
    """A transposed convolution's weights, as [groups, *strides, filters] by [*taps, channels]."""

    strides: tuple[int, ...]
    gaps: tuple[int, ...]  # between the real taps
    reaches: Shape
    taps: Shape
    filters: Dim
    channels: Dim

    @property
    def has_filler(self) -> bool:
        room = tuple(count * stride for count, stride in zip(self.taps, self.strides))
        return room != self.reaches or set(self.gaps) != {1}

    def traced(self, filter_: Any, term: Any, divide: Divide) -> tuple[Any, list[Limit]]:
        phases, taps = divide(filter_, self.filters)[0], divide(term, self.channels)[0]
        limits: list[Limit] = []
        axes = zip(self.strides, self.gaps, self.reaches, self.taps)
        for stride, gap, reach, count in reversed(list(axes)):
            (phases, phase), (taps, tap) = divide(phases, stride), divide(taps, count)
            place = (-tap + (count - 1)) * stride + phase
            if reach != count * stride:
                limits.append((place, reach))
            if gap > 1:
                limits.append((divide(place, gap)[1], 1))
        return term, limits


@dataclass(frozen=True)
class MergedGroups(Rearrangement):
    """`factor` groups, each of so many filters and channels, along a diagonal."""

    factor: int
    filters: Dim
    channels: Dim

    def traced(self, filter_: Any, term: Any, divide: Divide) -> tuple[Any, list[Limit]]:
        blocks, channel = divide(term, self.channels)
        tap, block = divide(blocks, self.factor)
        distance = divide(filter_, self.filters)[0] + self.factor - block
        return tap * self.channels + channel, [(divide(distance, self.factor)[1], 1)]


@dataclass(frozen=True)
class PaddedRows(Rearrangement):
    """Each row of taps has grown. Its new channels meet only zeros, and so need no limit."""

    width: Dim
    channels: Dim
    padded_width: Dim
    padded_channels: Dim

    def traced(self, filter_: Any, term: Any, divide: Divide) -> tuple[Any, list[Limit]]:
        taps, channel = divide(term, self.padded_channels)
        row, tap = divide(taps, self.padded_width)
        limits = [(tap, self.width)] if self.width != self.padded_width else []
        return (row * self.width + tap) * self.channels + channel, limits


def limits_of_real_weights(
    steps: Sequence[Rearrangement], filter_: Any, term: Any, divide: Divide
) -> list[Limit]:
    limits = []
    for step in reversed(steps):
        term, more = step.traced(filter_, term, divide)
        limits += more
    return limits
