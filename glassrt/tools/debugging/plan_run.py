"""A debug run of a plan. This process keeps the tensors and follows the control flow."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from glassrt.plan import recipes
from glassrt.plan.plan import CopyStep, IfStep, KernelStep, LoopStep, Place, PluginStep, Runs, Step
from glassrt.plan.signature import Sizes
from glassrt.runtime.executor import sizes_in_state
from glassrt.runtime.program import PlanProgram, RunSettings, new_device
from glassrt.tools.debugging.case import STATE_BUFFER, Case, Store
from glassrt.tools.debugging.executor import DebugExecutor, Suspect
from glassrt.tools.debugging.fenced import fenced_memory
from glassrt.tools.debugging.findings import Finding, Kind
from glassrt.tools.debugging.probe import Probe

if TYPE_CHECKING:
    from glassrt.api.program_cache import ProgramCache


class PlanDebugger(DebugExecutor):
    def __init__(self, program: PlanProgram, programs: ProgramCache, settings: RunSettings) -> None:
        super().__init__(program.signature, programs, settings, program.gpu_number())
        self._plan = program.plan

    def run_steps(
        self, inputs: Sequence[np.ndarray], sizes: Sizes, folder: Path
    ) -> list[np.ndarray]:
        plan = self._plan
        self._store, self._launch_sizes = Store.create(folder, plan), sizes
        outputs = {}
        for number, buffer in enumerate(plan.buffers):
            if buffer.place is Place.INPUT:
                self._store.put(number, inputs[buffer.position])
            elif buffer.place is Place.OUTPUT:
                outputs[buffer.position] = number
            elif buffer.place in (Place.COUNTERS, Place.ALARM) or number == STATE_BUFFER:
                self._store.put(number, np.zeros(buffer.nbytes(sizes), np.uint8))
        self._run_block(plan.steps)
        self.sizes = sizes_in_state(plan, sizes, self._store.get(STATE_BUFFER))
        shapes = [spec.stored(spec.shape_at(self.sizes)) for spec in self.signature.outputs]
        return [
            self._store.get(outputs[position])[: math.prod(shape)].reshape(shape)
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
                shutil.copyfile(self._store.path(step.reads[0]), self._store.path(step.writes[0]))
            else:
                self._examine(step)
            for number in step.frees:
                self._store.path(number).unlink(missing_ok=True)

    def _holds(self, condition: int) -> bool:
        return bool(self._store.get(condition)[0])

    def _examine(self, step: KernelStep | PluginStep) -> None:
        case, plugins = Case(self._store, step, self._launch_sizes), self.programs.target.plugins
        weights = [
            t.buffer for t in case.tensors if self._plan.buffers[t.buffer].place is Place.WEIGHT
        ]
        for number in weights:
            recipe = self._plan.weights[self._plan.buffers[number].position]
            self._store.put(number, recipes.pack(recipe, self.programs.source.weights))
        for tensor in case.tensors:  # a loop's log is handed on before anything has written it
            if tensor.role in ("input", "updated") and not self._store.path(tensor.buffer).exists():
                self._store.put(tensor.buffer, np.zeros(case.nbytes(tensor), np.uint8))

        if isinstance(step, PluginStep) and step.runs == Runs.REFERENCE:
            finding = self._run_reference(case, step)
        else:
            if isinstance(step, PluginStep) and step.needs_host_code:
                case.library = str(plugins.library_of(step))
            finding = self.examiner.examine(case)
        if finding and finding.kind == Kind.NAN:
            self.saw_nan(Suspect.of(finding, case))
        elif finding:
            self.fail(Suspect.of(finding, case))
        case.accept_results()
        for number in weights:
            self._store.path(number).unlink()
        sizes_in_state(self._plan, self._launch_sizes, self._store.get(STATE_BUFFER))

    def _run_reference(self, case: Case, step: PluginStep) -> Finding | None:
        """It is Python, which only this process has."""
        code = {step.name: self.programs.target.plugins.host_code(step)}
        probe = Probe(case, new_device(None), [], code)
        probe.place_between_margins(fenced_memory(None))
        return probe.examine(None)
