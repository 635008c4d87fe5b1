"""Describes the cpu target's steps and tensors, in the form that a plan's have."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.plugins.candidates import host_way
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.frontend.plugin_call import PluginCall
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.ranges import subgraph_operands
from glassrt.compiler.fusion.work import work_of
from glassrt.compiler.lowering.account import History, account_for
from glassrt.ir import Node, Value
from glassrt.ir.apply import Constant
from glassrt.ir.ops.control import If, While
from glassrt.ir.ops.state import buffer_of
from glassrt.plan.signature import Signature
from glassrt.plan.work import Work
from glassrt.support import dtypes
from glassrt.tools.describe.nodes import describe_nodes
from glassrt.tools.describe.plans import BRANCHES
from glassrt.tools.describe.tensors import Entry, add_origins, link, sources_of

_KINDS: dict[type, str] = {If: "if", While: "loop"}


def describe_cpu(program: PreparedSchedule, history: History) -> dict[str, Any]:
    branches = {
        child: branch
        for group in program.names
        if isinstance(group.root.op, If)
        for branch, inner in zip(BRANCHES, group.subschedules)
        for child in inner.groups
    }
    steps: list[dict[str, Any]] = [
        {
            "name": name,
            "kind": _KINDS.get(type(group.root.op), "numpy"),
            "nodes": group.origins,
            "tactic": "numpy",
            "place": "host",
            "inside": program.parents[group],
            "branch": branches.get(group),
            "writes": [str(value) for value in group.stores],
            "fusion_stopped": list(dict.fromkeys(group.stopped)),
        }
        | _plugin_entry(group.root, program.schedule.precision.mode)
        for group, name in program.names.items()
    ]
    latest: dict[tuple[str | None, str | None], list[str]] = {}
    for step in steps:
        block = step["inside"], step["branch"]
        step["waits"], latest[block] = latest.get(block, []), [step["name"]]
    weight_bytes = sum(array.nbytes for array in program.constants.values())
    description = {"weight_bytes": weight_bytes, "steps": steps, "kernels": []}
    whole = _with_tensors(description, program.schedule, program.signature, history)
    return {"arena_bytes": _peak_bytes(whole["tensors"], len(steps))} | whole


def _peak_bytes(tensors: list[Entry], steps: int) -> int:
    """The most that the values between steps take at once, at the typical sizes."""
    changes = [0] * (steps + 1)
    for tensor in tensors:
        if tensor["place"] == "arena":
            changes[tensor["alive"][0]] += tensor["bytes"]
            changes[tensor["alive"][1] + 1] -= tensor["bytes"]
    return max(itertools.accumulate(changes))


def _plugin_entry(node: Node, precision: str) -> dict[str, Any]:
    if not isinstance(node.op, PluginCall):
        return {}
    plugin, runs = node.op.instance.plugin, str(host_way(node.op.instance, precision))
    facts = {"op_type": plugin.op_type, "runs": runs, "format": None, "file": plugin.file}
    unchecked = {"checked": False, "checked_on": None, "capturable": plugin.capturable}
    return {"kind": "plugin", "tactic": f"{runs}, unchecked", "plugin": facts | unchecked}


def _with_tensors(
    description: dict[str, Any], schedule: Schedule, signature: Signature, history: History
) -> dict[str, Any]:
    """Adds the tables of tensors and nodes, and each step's work, inputs and outputs."""
    graph = schedule.graph
    entries: dict[Value, Entry] = {}
    for place, values, specs in (
        ("input", graph.inputs, signature.inputs),
        ("output", graph.outputs, signature.outputs),
    ):
        entries |= {x: _entry(x, schedule, place, spec.name) for x, spec in zip(values, specs)}
    for slot, x in enumerate(graph.inputs[len(signature.inputs) :]):
        entries[x] = _entry(x, schedule, "kept", signature.state.name_of(slot))

    accesses = []
    for step, (group, own, work, outer) in zip(description["steps"], _groups(schedule, {})):
        reads = [buffer_of(outer.get(x, x)) for x in group.reads if x.scalar is None]
        stores = list(map(buffer_of, group.stores))
        for x in (*reads, *stores):
            place, stem = ("arena", "value") if x.array is None else ("weight", "weight")
            entries.setdefault(x, _entry(x, own, place, f"{stem} {len(entries)}"))
        accesses.append((reads, stores))
        step |= dataclasses.asdict(work)
    link(entries, description["steps"], accesses)
    numbered = dict(enumerate(entries.values()))
    account = account_for(history, schedule, zip(entries, numbered))
    add_origins(numbered, account)
    nodes = describe_nodes(account, description["steps"], numbered)
    return description | {"tensors": list(entries.values()), "nodes": nodes}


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
        "scratch": False,
        "sources": sources_of(value.op.recipe if isinstance(value.op, Constant) else None),
    }
