"""A debug run on the cpu target. NumPy needs no guards, so only plugins go to the worker."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from glassrt.compiler.fusion import Group
from glassrt.ir import Node
from glassrt.ir.ops.plugin import PluginCall
from glassrt.plan.plan import Plan, Runs
from glassrt.plan.signature import Sizes
from glassrt.plugins.cases import case_for, results_of
from glassrt.plugins.use import Use, step_of
from glassrt.runtime.program import RunSettings
from glassrt.support.errors import notice
from glassrt.targets.cpu import CpuExecutor, CpuProgram
from glassrt.tools.debugging.comparing import first_index, nans_in
from glassrt.tools.debugging.executor import DebugExecutor, Suspect
from glassrt.tools.debugging.findings import Finding, Kind, StepTensor

if TYPE_CHECKING:
    from glassrt.api.program_cache import ProgramCache


class CpuDebugger(DebugExecutor):
    def __init__(self, program: CpuProgram, programs: ProgramCache, settings: RunSettings) -> None:
        super().__init__(program.signature, programs, settings, None)
        self._program = program

    def run_steps(
        self, inputs: Sequence[np.ndarray], sizes: Sizes, folder: Path
    ) -> list[np.ndarray]:
        executor = _Watched(self._program, self, folder)
        results = executor.run(inputs, sizes)
        self.sizes = executor.result_sizes()
        return results


class _Watched(CpuExecutor):
    def __init__(self, program: CpuProgram, debugger: DebugExecutor, folder: Path) -> None:
        super().__init__(program, notices_overflow=True)
        self._debugger, self._folder = debugger, folder

    def run_node(self, node: Node, operands: list[np.ndarray], group: Group) -> list[np.ndarray]:
        results = None
        if isinstance(node.op, PluginCall):
            results = self._examine(self.use_at(node, operands), operands)
        results = results or super().run_node(node, operands, group)
        if not node.op.subgraphs() and any(nans_in(result).any() for result in results):
            self._debugger.saw_nan(_nan_in(node, operands, results))
        return results

    def _examine(self, use: Use, operands: list[np.ndarray]) -> list[np.ndarray] | None:
        """Every format that a GPU's build might take. The most precise gives the results."""
        results = None
        for plan in _plans_without_gpu(use, self.program.schedule.precision.mode):
            case = case_for(use, plan, operands, {}, self._folder)
            finding = self._debugger.examiner.examine(case)
            if finding and finding.kind == Kind.NAN:
                self._debugger.saw_nan(Suspect.of(finding, case))
            elif finding:
                self._debugger.fail(Suspect.of(finding, case))
            results = results or results_of(case, use)
        return results


def _plans_without_gpu(use: Use, precision: str) -> list[Plan]:
    if "launch" in use.plugin.functions:
        plans = [use.plan(format) for format in use.formats(precision)]
        if interpretable := [plan for plan in plans if step_of(plan).runs == Runs.TRITON]:
            return interpretable
    notice(f"{use.label}: its GPU code cannot be debugged without a GPU")
    if use.library_has(Runs.LIBRARY_HOST):
        return [use.plan(use.plugin.formats[0], Runs.LIBRARY_HOST)]
    return []


def _nan_in(node: Node, operands: list[np.ndarray], results: list[np.ndarray]) -> Suspect:
    roles = ["input"] * len(operands) + ["output"] * len(results)
    tensors = [
        StepTensor(number, f"{role} {number}", role, value.dtype, array.shape)
        for number, (role, value, array) in enumerate(
            zip(roles, node.inputs + node.outputs, operands + results)
        )
    ]
    number, nans = next((n, w) for n, x in enumerate(results) if (w := nans_in(x)).any())
    detail = f"it made {int(nans.sum())} NaN, first at {first_index(nans, nans.shape)}"
    nodes = list(node.origins or ())
    subject = f"{node.op.name} " + ", ".join(f'"{name}"' for name in nodes)
    return Suspect(Finding(Kind.NAN, detail, len(operands) + number), subject, nodes, tensors)
