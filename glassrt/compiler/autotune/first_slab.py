"""The part of a giant step that stands for it when it is timed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.ir import Value
from glassrt.plan.footprints import footprint, thin_slices


class FirstSlab(NamedTuple):
    tiles: int
    share: float  # of all the tiles
    # For each tensor, the elements that it may touch, and those that no later tile does.
    used: dict[Value, tuple[int, int]]


def first_slab(
    candidate: Candidate, outputs: Sequence[Value], sizes: Mapping[str, int], share: float
) -> FirstSlab:
    """At least that share, and enough to finish a part of the first output, which is checked."""
    assert candidate.tiles is not None
    values = candidate.buffers
    slicing = candidate.tiles.slicing(values.index)
    cuts = thin_slices(sym.evaluate(slicing.tiles, sizes))
    touched, finished = {}, {}
    for access in slicing.accesses:
        value = values[access.buffer]
        count = sym.evaluate(sym.upper_bound(value.size), sizes)
        starts, ends = footprint(slicing, access, cuts, sizes, count)
        touched[value] = np.maximum.accumulate(ends)
        later = np.minimum.accumulate([count, *starts[:0:-1]])[::-1]
        finished[value] = np.minimum(later, touched[value])
    last = int(np.argmax((cuts[1:] >= share * cuts[-1]) & (finished[outputs[0]] > 0)))
    used = {value: (int(touched[value][last]), int(finished[value][last])) for value in touched}
    return FirstSlab(int(cuts[last + 1]), float(cuts[last + 1] / cuts[-1]), used)
