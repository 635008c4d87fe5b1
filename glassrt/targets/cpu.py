"""The cpu target: the optimized graph in NumPy, rounded to 16 bits where a GPU would store."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.narrowing import Narrowings, narrowings_of
from glassrt.compiler.fusion.precision import matrix_operands
from glassrt.ir import Node, Role, Value
from glassrt.ir.apply import evaluate_op
from glassrt.ir.ops.control import If, While
from glassrt.ir.ops.effects import DefineDim
from glassrt.ir.ops.plugin import PluginCall
from glassrt.plan.precisions import Narrowing, overflows_fp16
from glassrt.plan.signature import Signature, Sizes
from glassrt.runtime.device import wall_times
from glassrt.runtime.executor import copy_results
from glassrt.runtime.program import OutOfRoom, Overflow, RunSettings
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError
from glassrt.targets.cpu_description import with_tensors

if TYPE_CHECKING:
    from glassrt.plugins.use import Use


# Sees each node with its operands and results.
Watcher: TypeAlias = Callable[[Node, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class CpuProgram:
    def __init__(self, schedule: Schedule, signature: Signature) -> None:
        self.schedule = schedule
        self.signature = signature
        self.constants: dict[Value, np.ndarray] = {}
        self.names: dict[Group, str] = {}
        self.last_reader: dict[Value, Group] = {}
        self._parents: dict[Group, str | None] = {}
        self._prepare(schedule, None, Counter())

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
        return with_tensors(description, self.schedule, self.signature)

    def _prepare(self, schedule: Schedule, parent: str | None, counts: Counter[str]) -> None:
        for group in schedule.groups:
            counts[group.title] += 1
            self.names[group] = f"{group.title} #{counts[group.title]}"
            self._parents[group] = parent
            for value in group.reads:
                if value.array is None:
                    self.last_reader[value] = group
                elif value not in self.constants:
                    self.constants[value] = _rounded(value.array, schedule.storage(value))
            for inner in group.subschedules:
                self._prepare(inner, self.names[group], counts)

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


class CpuExecutor:
    def __init__(
        self, program: CpuProgram, watch: Watcher | None = None, notices_overflow: bool = False
    ) -> None:
        self._watch = watch
        self._notices_overflow = notices_overflow
        self._narrowings: dict[Group, Narrowings] = {}
        self.program = program
        self.sizes: Sizes | None = None
        self._seconds: dict[Group, float] = {}

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        self.sizes = dict(sizes)
        try:
            results = self._run_graph(self.program.schedule, inputs)
            with np.errstate(over="ignore"):
                specs = self.program.signature.outputs
                return [np.array(x, spec.dtype, order="C") for x, spec in zip(results, specs)]
        except MemoryError as error:
            raise InputError(f"these inputs need more memory than there is: {error}") from None

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        return lambda stream: copy_results(self.run(inputs, sizes), outputs)

    def result_sizes(self) -> Sizes:
        if self.sizes is None:
            raise InputError("nothing has been run yet")
        return self.sizes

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

    def _run_graph(self, schedule: Schedule, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        stored = dict(zip(schedule.graph.inputs, inputs))
        for group in schedule.groups:
            start = time.perf_counter()
            stored.update(self.run_group(group, schedule, stored))
            for value in group.reads:
                if self.program.last_reader.get(value) is group:
                    del stored[value]
            self._seconds[group] = time.perf_counter() - start
        return [stored[value] for value in schedule.graph.outputs]

    def run_group(
        self, group: Group, schedule: Schedule, stored: dict[Value, np.ndarray]
    ) -> dict[Value, np.ndarray]:
        constants = self.program.constants
        known = {v: stored[v] if v.array is None else constants[v] for v in group.reads}
        last_use = {value: node for node in group.nodes for value in node.inputs}
        watched = self._watched_in(group, schedule)
        for node in group.nodes:
            operands = [known[value] for value in node.inputs]
            if node.op.role is Role.ANCHOR:
                dtype = schedule.precision.operand_type(node)
                for i, value in enumerate(node.inputs):
                    if value in matrix_operands(node) and schedule.storage(value) != dtype:
                        _require_fit(operands[i], watched.operands.get(value))
                        operands[i] = _rounded(operands[i], dtype)
            results = self.run_node(node, operands, group)
            if self._watch:
                self._watch(node, operands, results)
            known.update(zip(node.outputs, results))
            for value in node.inputs:
                if last_use[value] is node and value not in group.stores:
                    known.pop(value, None)
        for value, narrowing in watched.stores.items():
            _require_fit(known[value], narrowing)
        return {value: _rounded(known[value], schedule.storage(value)) for value in group.stores}

    def _watched_in(self, group: Group, schedule: Schedule) -> Narrowings:
        if self._notices_overflow and group not in self._narrowings:
            self._narrowings[group] = narrowings_of(group, schedule.precision)
        return self._narrowings.get(group) or Narrowings()

    def use_at(self, node: Node, operands: list[np.ndarray]) -> Use:
        """A plugin's node, with this run's sizes."""
        assert isinstance(node.op, PluginCall)
        sizes = self.result_sizes()
        shapes = [tuple(max(0, sym.evaluate(dim, sizes)) for dim in y.shape) for y in node.outputs]
        return node.op.use.at(operands, shapes)

    def run_node(self, node: Node, operands: list[np.ndarray], group: Group) -> list[np.ndarray]:
        op, sizes = node.op, self.result_sizes()
        if isinstance(op, PluginCall):
            from glassrt.plugins.on_host import compute

            choices, name = self.program.schedule.precision.choices, op.use.node
            watched = self._notices_overflow and choices.watches_overflow
            watched &= choices.override_for([name]) != "fp16"
            check = partial(_require_fit, narrowing=Narrowing(name, True)) if watched else None
            return compute(self.use_at(node, operands), operands, choices.default, check)
        if isinstance(op, If):
            return self._run_graph(group.subschedules[0 if operands[0] else 1], operands[1:])
        if isinstance(op, While):
            count, owned = len(op.body.outputs), len(op.types)
            carried, logs = operands[:count], [np.array(log) for log in operands[count:owned]]
            while carried[0]:
                carried = self._run_graph(group.subschedules[0], carried + logs + operands[owned:])
            return carried + logs
        if isinstance(op, DefineDim):
            sizes[op.symbol.key] = size = int(operands[0])
            if op.capacity and size > sizes[op.capacity.key]:
                raise OutOfRoom(op.capacity.key, size)
        if node.symbols:
            op = op.map_attributes(sym.Expr, lambda dim: sym.evaluate(dim, sizes))
        try:
            return evaluate_op(op, operands, [value.dtype for value in node.outputs])
        except InputError as error:
            raise InputError(f'node "{next(iter(node.origins or ()), "")}": {error}') from None


def _plugin_entry(node: Node, precision: str) -> dict[str, Any]:
    if not isinstance(node.op, PluginCall):
        return {}
    from glassrt.plugins.on_host import host_way

    plugin, runs = node.op.use.plugin, str(host_way(node.op.use, precision))
    facts = {"op_type": plugin.op_type, "runs": runs, "format": None, "file": plugin.file}
    unchecked = {"checked": False, "checked_on": None, "capturable": plugin.capturable}
    return {"kind": "plugin", "tactic": f"{runs}, unchecked", "plugin": facts | unchecked}


def _require_fit(array: np.ndarray, narrowing: Narrowing | None) -> None:
    if narrowing is not None and overflows_fp16(array).any():
        raise Overflow(narrowing)


def _rounded(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The values that `dtype` can hold, in the type that NumPy computes with."""
    if dtype not in dtypes.HALVES:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype).astype(np.float32)
