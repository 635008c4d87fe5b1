"""The cpu target: the compiler's evaluator as a program, which describes itself as a plan does."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.plugins.candidates import host_way
from glassrt.compiler.evaluator import Evaluator, PreparedSchedule
from glassrt.compiler.frontend.plugin_call import PluginCall
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.ranges import subgraph_operands
from glassrt.compiler.fusion.work import work_of
from glassrt.ir import Node, Value
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.tensors import Entry, linked
from glassrt.plan.work import Work, describe_work
from glassrt.runtime.device import wall_times
from glassrt.runtime.executor import copy_results
from glassrt.runtime.program import RunSettings
from glassrt.support import dtypes


class CpuProgram(PreparedSchedule):
    def executor(self, settings: RunSettings) -> CpuExecutor:
        return CpuExecutor(self, notices_overflow=True)

    def close(self) -> None:
        self.constants.clear()

    def describe(self) -> dict[str, Any]:
        steps = [
            {
                "name": name,
                "kind": "numpy",
                "nodes": group.origins,
                "tactic": "numpy",
                "place": "host",
                "inside": self._parents[group],
                "writes": [str(value) for value in group.stores],
                "fusion_stopped": list(dict.fromkeys(group.stopped)),
            }
            | _plugin_entry(group.root, self.schedule.precision.mode)
            for group, name in self.names.items()
        ]
        weight_bytes = sum(array.nbytes for array in self.constants.values())
        description = {
            "arena_bytes": self._peak_bytes(),
            "weight_bytes": weight_bytes,
            "steps": steps,
            "kernels": [],
        }
        return _with_tensors(description, self.schedule, self.signature)

    def _peak_bytes(self) -> int:
        """The most that the values between steps take at once, at the typical sizes."""
        live: dict[Value, int] = {}
        peak = 0
        for group in self.schedule.groups:
            for value in set(group.stores) & self.last_reader.keys():
                live[value] = sym.hint(value.size) * dtypes.compute_type(value.dtype).itemsize
            peak = max(peak, sum(live.values()))
            live = {value: n for value, n in live.items() if self.last_reader[value] is not group}
        return peak


class CpuExecutor(Evaluator):
    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        return lambda stream: copy_results(self.run(inputs, sizes), outputs)

    def time(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> list[float]:
        return wall_times(lambda: self.run(inputs, sizes), runs)

    def time_steps(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> dict[str, float]:
        times = defaultdict(list)
        for _ in range(runs):
            self.run(inputs, sizes)
            for group in self.program.schedule.groups:
                times[self.program.names[group]].append(self._seconds[group] * 1e6)
        return {name: statistics.median(values) for name, values in times.items()}

    def close(self) -> None:
        pass


def _plugin_entry(node: Node, precision: str) -> dict[str, Any]:
    if not isinstance(node.op, PluginCall):
        return {}
    plugin, runs = node.op.instance.plugin, str(host_way(node.op.instance, precision))
    facts = {"op_type": plugin.op_type, "runs": runs, "format": None, "file": plugin.file}
    unchecked = {"checked": False, "checked_on": None, "capturable": plugin.capturable}
    return {"kind": "plugin", "tactic": f"{runs}, unchecked", "plugin": facts | unchecked}


def _with_tensors(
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
