"""Gives each stored value a buffer and each group a step. Kernels are chosen afterwards."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.plugins.candidates import PluginCandidate
from glassrt.compiler.codegen.template import CandidateSource, Template
from glassrt.compiler.codegen.writer import Duty, Incidental, Scratch
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance
from glassrt.compiler.fusion import Group, Schedule
from glassrt.compiler.fusion.work import work_of
from glassrt.compiler.templates import template_for
from glassrt.compiler.templates.sources import sources_for
from glassrt.ir import Node, Value
from glassrt.ir.apply import Constant
from glassrt.ir.ops.control import If, While
from glassrt.ir.ops.effects import DefineDim
from glassrt.ir.ops.external import Watch
from glassrt.ir.ops.loops import WriteRow
from glassrt.ir.ops.state import Commit, OpenState, buffer_of
from glassrt.plan import recipes
from glassrt.plan.plan import (
    COUNTER_SLOTS,
    Buffer,
    CopyStep,
    Fault,
    IfStep,
    KernelStep,
    Launch,
    LoopStep,
    Place,
    Plan,
    Step,
    Variant,
)
from glassrt.plan.precisions import Narrowing
from glassrt.plan.signature import Signature
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Symbol


@dataclass(eq=False)
class OpenStep:
    """A step that still needs its variants."""

    step: KernelStep
    template: Template

    @cached_property
    def sources(self) -> list[CandidateSource]:
        return sources_for(self.template)


class PlanBuilder:
    def __init__(
        self,
        schedule: Schedule,
        signature: Signature,
        hardware: Hardware,
        formats: Mapping[PluginInstance, PluginCandidate],
    ) -> None:
        self._formats = formats
        self.schedule = schedule
        self.hardware = hardware
        self.plan = Plan(hardware.architecture, schedule.settled(signature))
        self.open_steps: list[OpenStep] = []
        self._buffers: dict[Value, int] = {}
        self._weights: dict[tuple[Value, DType], int] = {}
        self._faults: dict[tuple[Node, str], int] = {}
        self._leading_groups: list[Group] = []
        self._kernels: dict[str, int] = {}
        self._names: Counter[str] = Counter()
        self._state = self._new_buffer(Buffer(Place.STATE, dtypes.INT64, 1))
        self._shared = {
            "state": self._state,
            "counters": self._new_buffer(Buffer(Place.COUNTERS, dtypes.INT32, COUNTER_SLOTS)),
            "alarm": self._new_buffer(Buffer(Place.ALARM, dtypes.INT32, 1)),
        }

        graph, given = schedule.graph, len(signature.inputs)
        places = {Place.INPUT: graph.inputs[:given], Place.KEPT: graph.inputs[given:]}
        for place, values in (places | {Place.OUTPUT: graph.outputs}).items():
            for position, value in enumerate(values):
                buffer = Buffer(
                    place,
                    schedule.storage(value),
                    sym.upper_bound(value.size),
                    position,
                    shape=value.shape,
                )
                self._buffers[value] = self._new_buffer(buffer)
        self.plan.steps = self._steps(schedule)

    def stored_values(self) -> list[tuple[Value, int]]:
        """With the numbers of their buffers."""
        return [*self._buffers.items(), *((x, n) for (x, _), n in self._weights.items())]

    def word_of(self, symbol: Symbol) -> int:
        if symbol.expr not in self.plan.device_dims:
            self.plan.device_dims.append(symbol.expr)
            self.plan.buffers[self._state].count = self.plan.state_words
        return 1 + self.plan.device_dims.index(symbol.expr)

    def fault_number(self, node: Node, message: str) -> int:
        if isinstance(node.op, Watch):
            return self.overflow_number(node.output, Narrowing(node.op.source, operands=False))
        if (node, message) not in self._faults:
            self._faults[node, message] = len(self.plan.faults)
            fault = Fault(f'node "{next(iter(node.origins or ()), "")}": {message}')
            if isinstance(node.op, DefineDim) and node.op.capacity:
                fault = Fault(fault.message, node.op.capacity.expr, node.op.symbol.expr)
            self.plan.faults.append(fault)
        return self._faults[node, message]

    def overflow_number(self, value: Value, narrowing: Narrowing) -> int:
        key = value.node, str(narrowing)
        if key not in self._faults:
            self._faults[key] = len(self.plan.faults)
            self.plan.faults.append(Fault(str(narrowing), narrowing=narrowing))
        return self._faults[key]

    def let_steps_reset_status(self) -> list[OpenStep]:
        """Where that spares each run a node that does. Gives the steps whose kernels it changes."""
        plan, leading = self.plan, self.open_steps[:2]
        are_first = [id(x.step) for x in leading] == list(map(id, plan.steps[:2]))
        if not plan.faults or plan.stops_at_fault or len(leading) < 2 or not are_first:
            return []
        plan.resets_status = True
        plan.buffers[self._state].count = plan.state_words
        self._leading_groups = [step.template.group for step in leading]
        return leading

    def duty_of(self, group: Group) -> Duty | None:
        return dict(zip(self._leading_groups, Duty)).get(group)

    def add_variant(self, open_step: OpenStep, candidate: Candidate, guard: list[Dim]) -> None:
        step, storage = open_step.step, open_step.template.precision.storage
        buffers = [
            self._scratch(x, step) if isinstance(x, Scratch) else self._buffer(x, storage(x))
            for x in candidate.buffers
        ]
        tiles = candidate.tiles
        slicing = tiles.slicing(lambda x: self._buffer(x, storage(x))) if tiles else None
        step.variants.append(
            Variant(guard, candidate.label, self._launches(candidate, buffers), slicing)
        )

    def _launches(self, candidate: Candidate, buffers: list[int]) -> list[Launch]:
        kernels = []
        for kernel in candidate.kernels:
            identity = repr(dataclasses.replace(kernel, cubin=b""))
            kernels.append(self._kernels.setdefault(identity, len(self.plan.kernels)))
            if kernels[-1] == len(self.plan.kernels):
                self.plan.kernels.append(kernel)
        launches = [launch.renumbered(kernels, buffers) for launch in candidate.launches]
        for launch in launches:
            launch.arguments = [
                int(x) if isinstance(x, Incidental) else x for x in launch.arguments
            ]
        return launches

    def _new_buffer(self, buffer: Buffer) -> int:
        self.plan.buffers.append(buffer)
        return len(self.plan.buffers) - 1

    def _scratch(self, scratch: Scratch, step: KernelStep) -> int:
        if scratch.kind == "generator":
            return self._new_buffer(Buffer(Place.GENERATOR, scratch.dtype, scratch.count))
        if scratch.kind != "workspace":
            return self._shared[scratch.kind]
        step.writes.append(self._new_buffer(Buffer(Place.ARENA, scratch.dtype, scratch.count)))
        return step.writes[-1]

    def _buffer(self, value: Value, dtype: DType) -> int:
        if isinstance(value.op, Constant):
            return self._weight(value, value.op, dtype)
        value = buffer_of(value)
        if value not in self._buffers:
            buffer = Buffer(Place.ARENA, dtype, sym.upper_bound(value.size), shape=value.shape)
            if isinstance(value.op, DefineDim):
                buffer = Buffer(Place.STATE, dtype, 1, self.word_of(value.op.symbol))
            if isinstance(value.op, OpenState):
                symbol = value.op.defined[value.node.outputs.index(value)]
                buffer = Buffer(Place.STATE, dtype, 1, self.word_of(symbol))
            self._buffers[value] = self._new_buffer(buffer)
        return self._buffers[value]

    def _weight(self, value: Value, constant: Constant, dtype: DType) -> int:
        if (value, dtype) not in self._weights:
            recipe = constant.recipe or recipes.literal(constant.array)
            if dtype != value.dtype:
                recipe = recipes.Recipe("cast", dtype, {}, (recipe,))
            buffer = Buffer(
                Place.WEIGHT, dtype, value.size, len(self.plan.weights), shape=value.shape
            )
            self.plan.weights.append(recipe)
            self._weights[value, dtype] = self._new_buffer(buffer)
        return self._weights[value, dtype]

    def _steps(self, schedule: Schedule) -> list[Step]:
        steps = [self._step(group, schedule) for group in schedule.groups]
        for step, work in zip(steps, work_of(schedule).values()):
            step.work = work
        return steps

    def _step(self, group: Group, schedule: Schedule) -> Step:
        def buffers(values: Any) -> list[int]:
            return [self._buffer(value, schedule.storage(value)) for value in values]

        node = group.root
        # These results take over their operands' buffers, which are copies made for them.
        owned = len(node.outputs) if isinstance(node.op, While) else int(node.op.in_place)
        self._buffers.update(zip(node.outputs, buffers(node.inputs[:owned])))
        reads = buffers(value for value in group.reads if value.scalar is None)
        common: dict[str, Any] = {
            "name": self._name(group.title),
            "nodes": group.origins,
            "reads": reads,
            "writes": buffers(group.stores),
        }
        if isinstance(node.op, PluginCall):
            step = KernelStep(
                name=common["name"], reads=buffers(node.inputs), writes=buffers(node.outputs)
            )
            return self._with_plugin(step, self._formats[node.op.instance])
        if isinstance(node.op, WriteRow):
            common["writes"] += buffers(node.inputs[:1])
        if isinstance(node.op, If):
            condition, *captured = buffers(node.inputs)
            results = buffers(node.outputs)
            then_steps, else_steps = (
                self._inline(s, captured, results) for s in group.subschedules
            )
            return IfStep(
                **common, condition=condition, then_steps=then_steps, else_steps=else_steps
            )
        if isinstance(node.op, While):
            body = self._loop_body(group.subschedules[0], buffers(node.inputs))
            return LoopStep(**common, condition=self._buffers[node.output], body=body)
        step = KernelStep(**common, stopped=list(dict.fromkeys(group.stopped)))
        step.commits = isinstance(node.op, Commit)
        self.open_steps.append(
            OpenStep(step, template_for(group, schedule.precision, self.hardware))
        )
        return step

    def _with_plugin(self, step: KernelStep, candidate: PluginCandidate) -> KernelStep:
        buffers = step.reads + step.writes
        if any(self.plan.buffers[n].dtype != x.dtype for n, x in zip(buffers, candidate.buffers)):
            raise AssertionError(f"an operand of {step.name} is not stored as its format says")
        buffers += [
            self._scratch(Scratch("workspace", x.dtype, sym.product(x.dims)), step)
            for x in candidate.buffers[len(buffers) :]
        ]
        operands = [
            x if x.buffer is None else dataclasses.replace(x, buffer=buffers[x.buffer])
            for x in candidate.info.operands
        ]
        step.nodes, step.trials = [candidate.instance.node], candidate.trials
        step.plugin = dataclasses.replace(candidate.info, operands=operands)
        step.variants = [Variant([], candidate.label, self._launches(candidate, buffers))]
        return step

    def _inline(self, schedule: Schedule, inputs: list[int], outputs: list[int]) -> list[Step]:
        self._buffers.update(zip(schedule.graph.inputs, inputs))
        self._buffers.update(zip(schedule.graph.outputs, outputs))
        return self._steps(schedule)

    def _loop_body(self, schedule: Schedule, inputs: list[int]) -> list[Step]:
        """A next value is written aside and copied if the body still needs the current one."""
        graph, groups = schedule.graph, list(enumerate(schedule.groups))
        last_read = {value: moment for moment, group in groups for value in group.reads}
        written = {value: moment for moment, group in groups for value in group.stores}
        aside = []
        for current, following, buffer in zip(graph.inputs, graph.outputs, inputs):
            if last_read.get(current, -1) < written[following]:
                self._buffers[following] = buffer
            else:
                aside.append((following, buffer))
        steps = self._inline(schedule, inputs, [])
        for value, buffer in aside:
            name = self._name("carry")
            steps.append(CopyStep(name=name, reads=[self._buffers[value]], writes=[buffer]))
        return steps

    def _name(self, title: str) -> str:
        self._names[title] += 1
        return f"{title} #{self._names[title]}"
