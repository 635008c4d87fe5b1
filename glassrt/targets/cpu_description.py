"""The cpu target's tensors and work, in the form in which a plan describes its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.ranges import subgraph_operands
from glassrt.compiler.fusion.work import work_of
from glassrt.ir import Value
from glassrt.plan.signature import Signature
from glassrt.plan.tensors import Entry, linked
from glassrt.plan.work import Work, describe_work
from glassrt.support import dtypes


def with_tensors(
    description: dict[str, Any], schedule: Schedule, signature: Signature
) -> dict[str, Any]:
    """Adds the table of tensors, and each step's work, inputs and outputs."""
    graph = schedule.graph
    entries: dict[Value, Entry] = {}
    for place, values, specs in (
        ("input", graph.inputs, signature.inputs),
        ("output", graph.outputs, signature.outputs),
    ):
        entries |= {x: _entry(x, schedule, place, spec.name) for x, spec in zip(values, specs)}

    accesses = []
    for step, (group, own, work, outer) in zip(description["steps"], _groups(schedule, {})):
        reads = [outer.get(x, x) for x in group.reads if x.scalar is None]
        for x in (*reads, *group.stores):
            place, stem = ("arena", "value") if x.array is None else ("weight", "weight")
            entries.setdefault(x, _entry(x, own, place, f"{stem} {len(entries)}"))
        accesses.append((reads, group.stores))
        step |= describe_work(work)
    return description | {"tensors": linked(entries, description["steps"], accesses)}


def _groups(
    schedule: Schedule, outer: dict[Value, Value]
) -> Iterator[tuple[Group, Schedule, Work, dict[Value, Value]]]:
    """In the order of the steps. `outer` has what a subgraph's inputs stand for."""
    for group, work in work_of(schedule).items():
        yield group, schedule, work, outer
        for inner in group.subschedules:
            given = (outer.get(x, x) for x in subgraph_operands(group.root))
            yield from _groups(inner, dict(zip(inner.graph.inputs, given)))


def _entry(value: Value, schedule: Schedule, place: str, name: str) -> Entry:
    """NumPy holds a half type's values as float32."""
    return {
        "name": name,
        "place": place,
        "dtype": schedule.storage(value).name,
        "shape": list(map(sym.hint, value.shape)),
        "bytes": sym.hint(value.size) * dtypes.compute_type(value.dtype).itemsize,
        "offset": None,
    }
