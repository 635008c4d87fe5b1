"""Describes the tensors in memory: which steps write and read each, and where it lies."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.plan.account import Account
from glassrt.plan.plan import Place, Plan, walk
from glassrt.plan.recipes import Recipe
from glassrt.plan.signature import Sizes

Entry = dict[str, Any]
Access = tuple[Sequence[Hashable], Sequence[Hashable]]  # what a step reads, and what it writes


def link(entries: dict[Any, Entry], steps: list[Entry], accesses: Iterable[Access]) -> None:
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


def add_origins(entries: dict[int, Entry], account: Account | None) -> None:
    for entry in entries.values():
        entry |= {"node": None, "packing": None}
    for record in account.buffers if account else ():
        if record.buffer in entries:
            entries[record.buffer] |= {"node": record.node, "packing": record.packing}


def sources_of(recipe: Recipe | None) -> list[str]:
    """The model's weights that it is made from."""
    names: dict[str, None] = {}
    seen, pending = set(), [recipe] if recipe else []
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            pending += part.operands[::-1]
            if part.action == "weight":
                names[part.settings["name"]] = None
    return list(names)


def describe_tensors(plan: Plan, sizes: Sizes, described_steps: list[Entry]) -> dict[int, Entry]:
    """By buffer."""
    steps, offsets = list(walk(plan.steps)), plan.arena_layout(sizes)[0]
    entries: dict[int, Entry] = {}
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
                "scratch": buffer.place is Place.ARENA and buffer.shape is None,
                "sources": sources_of(
                    plan.weights[buffer.position] if buffer.place is Place.WEIGHT else None
                ),
            }
    for position, step in enumerate(steps):
        # An If or a Loop frees after all the steps inside it.
        for number in entries.keys() & step.frees:
            entries[number]["freed_after"] = position + len(list(walk([step]))) - 1
    link(entries, described_steps, ((step.reads, step.writes) for step in steps))
    add_origins(entries, plan.account)
    return entries
