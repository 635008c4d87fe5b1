"""A debug run of a plan. This process keeps the tensors and follows the control flow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from glassrt.compiler.target import Build
from glassrt.plan import recipes
from glassrt.plan.generator import RUNS
from glassrt.plan.plan import CopyStep, IfStep, KernelStep, LoopStep, Place, Runs, Step
from glassrt.plan.signature import Sizes
from glassrt.runner.bench import Bench
from glassrt.runner.case import STATE_BUFFER, Case, Contents
from glassrt.runner.fenced import fenced_memory
from glassrt.runner.guards import Guards
from glassrt.runtime.executor import sizes_in_state
from glassrt.runtime.program import PlanProgram, RunSettings
from glassrt.runtime.state import HostState, resized
from glassrt.tools.debugging.executor import DebugExecutor


class PlanDebugger(DebugExecutor):
    def __init__(self, program: PlanProgram, build: Build, settings: RunSettings) -> None:
        super().__init__(program.signature, build, settings, program.gpu_number())
        self._plan = program.plan

    def run_steps(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        plan = self._plan
        self._contents: Contents = {}
        self._launch_sizes = sizes
        outputs, memory = {}, self.settings.state
        slots, kept = plan.signature.state.slots(sizes), {}
        for number, buffer in enumerate(plan.buffers):
            if buffer.place is Place.INPUT:
                spec = plan.signature.inputs[buffer.position]
                shape = spec.stored(spec.largest_shape_at(sizes))
                self._contents[number] = np.ravel(resized(inputs[buffer.position], shape))
            elif buffer.place is Place.KEPT and isinstance(memory, HostState):
                kept[number] = memory.arrays(slots)[buffer.position]
                self._contents[number] = kept[number].flatten()
            elif buffer.place is Place.OUTPUT:
                outputs[buffer.position] = number
            elif buffer.place is Place.GENERATOR:
                self._contents[number] = self.settings.generator.words.copy()
        self.settings.generator.words[RUNS] += plan.signature.is_random
        self._contents[STATE_BUFFER] = np.zeros(plan.state_words, np.int64)
        self._run_block(plan.steps)
        self.sizes = sizes_in_state(plan, sizes, self._contents[STATE_BUFFER])
        for number, array in kept.items():
            array[...] = self._contents[number].reshape(array.shape)
        shapes = [spec.stored(spec.shape_at(self.sizes)) for spec in self.signature.outputs]
        return [
            self._contents[outputs[position]][: math.prod(shape)].reshape(shape)
            for position, shape in enumerate(shapes)
        ]

    def _run_block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, IfStep):
                self._run_block(step.then_steps if self._holds(step.condition) else step.else_steps)
            elif isinstance(step, LoopStep):
                while self._holds(step.condition):
                    self._run_block(step.body)
            elif isinstance(step, CopyStep):
                self._contents[step.writes[0]] = self._contents[step.reads[0]]
            else:
                self._run_step(step)
            for number in step.frees:
                self._contents.pop(number, None)

    def _holds(self, condition: int) -> bool:
        return bool(self._contents[condition][0])

    def _run_step(self, step: KernelStep) -> None:
        plan, plugins = self._plan, self.build.target.plugins
        if not (step.plugin or step.variant_for(self._launch_sizes).launches):
            return  # later steps do its work
        case = Case.of(plan, step, self._launch_sizes)
        for tensor in case.tensors:
            buffer = plan.buffers[tensor.buffer]
            if buffer.place is Place.WEIGHT:
                weight = recipes.pack(plan.weights[buffer.position], self.build.source.weights)
                case.contents[tensor.buffer] = np.ravel(weight)
            elif tensor.role in ("input", "updated", "state") and tensor.buffer in self._contents:
                case.contents[tensor.buffer] = self._contents[tensor.buffer]
        if step.plugin and step.plugin.runs == Runs.REFERENCE:
            # It is Python, which only this process has.
            bench = Bench(self.build.target.emulator())
            guards = Guards(bench, case, fenced_memory(None))
            bench.load(plugins.host_code(step, Runs.REFERENCE))
            self._contents |= self.accept(case, guards.check(None))
        else:
            if step.plugin and step.plugin.runs == Runs.PYTHON:
                case.python = plugins.python_code(step.plugin)
            elif step.plugin and step.host_calls:
                case.library = plugins.library_of(step.plugin)
            self._contents |= self.run_case(case)
        sizes_in_state(plan, self._launch_sizes, self._contents[STATE_BUFFER])
