"""Describes the tensors in memory: which steps write and read each, and where it lies."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.plan.plan import Place, Plan, walk
from glassrt.plan.signature import Sizes

Entry = dict[str, Any]
Access = tuple[Sequence[Hashable], Sequence[Hashable]]  # what a step reads, and what it writes


def linked(
    entries: dict[Any, Entry], steps: list[Entry], accesses: Iterable[Access]
) -> list[Entry]:
    """Tells each tensor its steps, by position, and gives each step its inputs and outputs."""
    for entry in entries.values():
        entry |= {"read_by": [], "written_by": []}
    for position, (step, access) in enumerate(zip(steps, accesses, strict=True)):
        for keys, verb, side in zip(access, ("read_by", "written_by"), ("inputs", "outputs")):
            touched = [entries[key] for key in dict.fromkeys(keys) if key in entries]
            for entry in touched:
                entry[verb].append(position)
            step[side] = [
                {key: entry[key] for key in ("name", "dtype", "shape")}
                for entry in touched
                if entry["place"] != Place.WEIGHT
            ]
    for entry in entries.values():
        if entry["place"] == Place.ARENA:
            uses = entry["read_by"] + entry["written_by"]
            entry["alive"] = [min(uses, default=0), max([*uses, entry.pop("freed_after", 0)])]
    return list(entries.values())


def describe_tensors(plan: Plan, sizes: Sizes, described_steps: list[Entry]) -> list[Entry]:
    steps, offsets = list(walk(plan.steps)), plan.arena_layout(sizes)[0]
    entries = {}
    hidden = Place.ARENA, Place.COUNTERS, Place.ALARM, Place.GENERATOR
    for number, buffer in enumerate(plan.buffers):
        if number in offsets or buffer.place not in hidden:
            shape = (buffer.count,) if buffer.shape is None else buffer.shape
            entries[number] = {
                "name": plan.buffer_name(number),
                "place": buffer.place.value,
                "dtype": buffer.dtype.name,
                "shape": [sym.evaluate(sym.upper_bound(dim), sizes) for dim in shape],
                "bytes": buffer.nbytes(sizes),
                "offset": offsets.get(number),
            }
    for position, step in enumerate(steps):
        # An If or a Loop frees after all the steps inside it.
        for number in entries.keys() & step.frees:
            entries[number]["freed_after"] = position + len(list(walk([step]))) - 1
    return linked(entries, described_steps, ((step.reads, step.writes) for step in steps))
