"""Evaluates a schedule in NumPy, rounded to 16 bits where a GPU would store."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.plugins.candidates import candidate_for, host_way, results_of
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.narrowing import Narrowings, narrowings_of
from glassrt.compiler.fusion.precision import matrix_operands
from glassrt.ir import Node, Role, Value
from glassrt.ir.folding import evaluate_op
from glassrt.ir.ops.control import If, While
from glassrt.ir.ops.effects import DefineDim
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.random import NextRun
from glassrt.ir.ops.state import Commit, OpenState
from glassrt.plan.generator import RUNS
from glassrt.plan.lazy_array import converted
from glassrt.plan.plan import Runs
from glassrt.plan.precisions import Narrowing, overflows_fp16
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.state import DOES_NOT_FIT
from glassrt.runner.bench import Bench
from glassrt.runtime.device import Device
from glassrt.runtime.generator import Generator
from glassrt.runtime.program import OutOfRoom, Overflow
from glassrt.runtime.state import corner
from glassrt.support import dtypes, progress, scratch
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError

_MOST_UNPACKED_BYTES = 2 << 30

# Sees each node with its operands and results.
Watcher: TypeAlias = Callable[[Node, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class PreparedSchedule:
    def __init__(
        self, schedule: Schedule, signature: Signature, emulator: type[Device] = Device
    ) -> None:
        """Only a plugin with no reference function needs the emulator."""
        self.emulator = emulator
        self.schedule = schedule
        self.signature = schedule.settled(signature)
        self.constants: dict[Value, np.ndarray] = {}
        self.unpacked: dict[Node, np.ndarray] = {}
        self.names: dict[Group, str] = {}
        self.last_reader: dict[Value, Group] = {}
        self.parents: dict[Group, str | None] = {}
        with progress.counting_bytes("Packing weights"):
            self._prepare(schedule, None, Counter())

    def unpack(self, node: Node, operands: list[np.ndarray]) -> np.ndarray:
        """NumPy takes longer to unpack weights than to multiply by them, so the first are kept."""
        if (weights := self.unpacked.get(node)) is None:
            (weights,) = evaluate_op(node.op, operands, [node.output.dtype])
            if sum(x.nbytes for x in [weights, *self.unpacked.values()]) <= _MOST_UNPACKED_BYTES:
                weights = self.unpacked[node] = scratch.kept(weights)
        return weights

    def _prepare(self, schedule: Schedule, parent: str | None, counts: Counter[str]) -> None:
        for group in schedule.groups:
            counts[group.title] += 1
            self.names[group] = f"{group.title} #{counts[group.title]}"
            self.parents[group] = parent
            for value in group.reads:
                if value.array is None:
                    self.last_reader[value] = group
                elif value not in self.constants:
                    self.constants[value] = _rounded_weight(value.array, schedule.storage(value))
            for inner in group.subschedules:
                self._prepare(inner, self.names[group], counts)


class Evaluator:
    def __init__(
        self,
        program: PreparedSchedule,
        watch: Watcher | None = None,
        notices_overflow: bool = False,
        generator: Generator | None = None,
    ) -> None:
        """With no generator, every run draws what the first does after the seed 0."""
        self._generator = generator
        self._watch = watch
        self._notices_overflow = notices_overflow
        self._narrowings: dict[Group, Narrowings] = {}
        self.program = program
        self.sizes: Sizes | None = None
        self._seconds: dict[Group, float] = {}
        self._new_state: list[tuple[np.ndarray, np.ndarray]] = []
        self.commits = True

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        """`inputs` end with the state, if there is any. It changes only if the run succeeds."""
        self.sizes, self._new_state = dict(sizes), []
        try:
            results = self._run_graph(self.program.schedule, inputs)
            with np.errstate(over="ignore"):
                specs = self.program.signature.outputs
                results = [np.array(x, spec.dtype, order="C") for x, spec in zip(results, specs)]
        except MemoryError as error:
            raise InputError(f"these inputs need more memory than there is: {error}") from None
        for new, kept in self._new_state if self.commits else ():
            corner(kept, new.shape)[...] = new
        return results

    def result_sizes(self) -> Sizes:
        if self.sizes is None:
            raise InputError("nothing has been run yet")
        return self.sizes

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
                for i, value in enumerate(node.inputs):
                    dtype = schedule.precision.multiplied_as(node, value)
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

    def instance_at(self, op: PluginCall, operands: list[np.ndarray]) -> PluginInstance:
        """With this run's sizes."""
        return op.instance.at(operands, op.instance.output_shapes(self.result_sizes()))

    def _run_plugin(self, op: PluginCall, operands: list[np.ndarray]) -> list[np.ndarray]:
        instance, choices = self.instance_at(op, operands), self.program.schedule.precision.choices
        runs = host_way(instance, choices.default)
        if runs is Runs.REFERENCE:
            return instance.by_reference(operands)
        if runs is Runs.TRITON:
            candidate = candidate_for(instance, instance.formats(choices.default)[0])
        elif runs is Runs.PYTHON:
            candidate = candidate_for(instance, instance.formats(choices.default)[0], runs)
        else:
            candidate = candidate_for(instance, instance.plugin.formats[0], runs)
        watched = self._notices_overflow and choices.watches_overflow
        if watched and choices.override_for([instance.node]) != "fp16":
            for tensor, array in zip(candidate.buffers, operands):
                if tensor.dtype == dtypes.FLOAT16:
                    _require_fit(array, Narrowing(instance.node, True))
        bench, case = Bench(self.program.emulator()), candidate.case(operands, {})
        bench.place_apart(case)
        bench.load()
        bench.run()
        return results_of(case, bench.download(case.tensors[len(operands) :]))

    def run_node(self, node: Node, operands: list[np.ndarray], group: Group) -> list[np.ndarray]:
        op, sizes = node.op, self.result_sizes()
        if isinstance(op, PluginCall):
            return self._run_plugin(op, operands)
        if packed_behind(node.output):
            return [self.program.unpack(node, operands)]
        if isinstance(op, NextRun):
            state = (self._generator or Generator(0)).words
            words = state.copy()
            state[RUNS] += 1
            return [words]
        if isinstance(op, OpenState):
            sizes |= {symbol.key: int(x) for symbol, x in zip(op.lengths, operands)}
            if not all(sym.evaluate(holds, sizes) for holds in op.holds):
                raise InputError(DOES_NOT_FIT)
            return [*operands, np.array(1)]
        if isinstance(op, Commit):
            new = [np.array(x) for x in operands[: len(node.outputs)]]  # not views of the state
            self._new_state += (x for x in zip(new, operands[len(new) :]) if x[0].size)
            return new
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


def _require_fit(array: np.ndarray, narrowing: Narrowing | None) -> None:
    if narrowing is not None and overflows_fp16(array).any():
        raise Overflow(narrowing)


def _rounded_weight(array: np.ndarray, dtype: DType) -> np.ndarray:
    """A large result lies in a mapped file."""
    if dtype in dtypes.HALVES:
        array = converted(converted(array, dtype), dtypes.FLOAT32)
    return np.asarray(array)


def _rounded(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The values that `dtype` can hold, in the type that NumPy computes with."""
    if dtype not in dtypes.HALVES:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype).astype(np.float32)
