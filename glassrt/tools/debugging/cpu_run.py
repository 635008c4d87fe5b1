"""A debug run on the cpu target. NumPy needs no guards, so only plugins go to the worker."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glassrt.compiler.codegen.plugins.candidates import (
    PluginCandidate,
    candidate_for,
    interpretable,
    results_of,
)
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance
from glassrt.compiler.fusion import Group
from glassrt.compiler.target import Build
from glassrt.ir import Node
from glassrt.plan.plan import Runs
from glassrt.plan.signature import Sizes
from glassrt.runner.comparing import first_index, nans_in
from glassrt.runner.findings import Finding, Kind, StepTensor
from glassrt.runtime.program import RunSettings
from glassrt.support.errors import notice
from glassrt.targets.cpu import CpuExecutor
from glassrt.tools.debugging.executor import DebugExecutor, Suspect


class CpuDebugger(DebugExecutor):
    def __init__(self, program: PreparedSchedule, build: Build, settings: RunSettings) -> None:
        super().__init__(program.signature, build, settings, None)
        self._program = program

    def run_steps(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        executor = _Watched(self._program, self)
        results = executor.run(inputs, sizes)
        self.sizes = executor.result_sizes()
        return results


class _Watched(CpuExecutor):
    def __init__(self, program: PreparedSchedule, debugger: DebugExecutor) -> None:
        super().__init__(program, debugger.settings)
        self._debugger = debugger

    def run_node(self, node: Node, operands: list[np.ndarray], group: Group) -> list[np.ndarray]:
        results = None
        if isinstance(node.op, PluginCall):
            results = self._run_guarded(self.instance_at(node.op, operands), operands)
        results = results or super().run_node(node, operands, group)
        if not node.op.subgraphs() and any(nans_in(result).any() for result in results):
            self._debugger.saw_nan(_nan_in(node, operands, results))
        return results

    def _run_guarded(
        self, instance: PluginInstance, operands: list[np.ndarray]
    ) -> list[np.ndarray] | None:
        """Every format that a GPU's build might take. The most precise gives the results."""
        results = None
        for candidate in _candidates_without_gpu(instance, self.program.schedule.precision.mode):
            case = candidate.case(operands, {})
            found = self._debugger.run_case(case)
            results = results or instance.widened(results_of(case, found))
        return results


def _candidates_without_gpu(instance: PluginInstance, precision: str) -> list[PluginCandidate]:
    launches = instance.plugin.functions.keys() & {"launch", "enqueue"}
    if launches and (candidates := interpretable(instance, instance.formats(precision))):
        return candidates
    notice(f"{instance.label}: its GPU code cannot be debugged without a GPU")
    if instance.library_has(Runs.LIBRARY_HOST):
        return [candidate_for(instance, instance.plugin.formats[0], Runs.LIBRARY_HOST)]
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
