"""Lets a kernel take its tiles from the end, where that is what L2 still holds of its operand."""

from __future__ import annotations

import itertools

from glassrt import symbolic as sym
from glassrt.compiler.fusion import Kind, Schedule
from glassrt.ir.ops.linear import Contraction

_LEAST_BYTES = 24 << 20  # of a result whose start may have left L2 by the time its end is made
_PLAIN_KINDS = (Kind.POINTWISE, Kind.ROWS)


def alternate_directions(schedule: Schedule) -> Schedule:
    for before, group in itertools.pairwise(schedule.groups):
        handed = (x for x in before.stores if x in group.reads)
        large = sum(sym.hint(x.size) * schedule.storage(x).itemsize for x in handed) >= _LEAST_BYTES
        in_any_order = group.kind in _PLAIN_KINDS or isinstance(group.root.op, Contraction)
        group.backwards = large and in_any_order and not before.backwards
    return schedule
