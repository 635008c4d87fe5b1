"""Runs one format of a plugin in the worker, and holds it against the reference."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import Plan, Runs
from glassrt.plan.signature import Sizes
from glassrt.plugins.cases import case_for, results_of, stored_results
from glassrt.plugins.errors import PluginError
from glassrt.plugins.formats import Format
from glassrt.plugins.on_host import by_reference
from glassrt.plugins.use import Use, step_of
from glassrt.support import dtypes
from glassrt.support.files import scratch_folder
from glassrt.tools.debugging.case import Case
from glassrt.tools.debugging.comparing import differing, first_index
from glassrt.tools.debugging.examiner import Examiner, chosen_deadline
from glassrt.tools.debugging.findings import Finding, Kind, report

_TOLERANCE = {dtypes.FLOAT16: 2e-2, dtypes.BFLOAT16: 1e-1}
_FULL_PRECISION_TOLERANCE = 1e-3
_HOST_DEADLINE_FACTOR = 12  # a plain loop on the CPU is far slower than the kernel


@dataclass
class Workload:
    """A node, with inputs that are valid for it."""

    use: Use
    arrays: list[np.ndarray]
    sizes: Sizes
    expected: list[np.ndarray] | None = None
    oracle: str = "the reference"

    @property
    def fixed(self) -> Use:
        shapes = [
            tuple(max(0, sym.evaluate(d, self.sizes)) for d in x.dims) for x in self.use.outputs
        ]
        return self.use.at(self.arrays, shapes)


@dataclass
class Verdict:
    failure: str | None = None
    kind: str | None = None
    details: list[str] = field(default_factory=list)  # the failure's whole report
    microseconds: float | None = None
    uncapturable: str | None = None


class Vetter:
    def __init__(self, gpu: int | None) -> None:
        self._host = Examiner(None)
        self._device = self._host if gpu is None else Examiner(gpu)
        self._cleanup = contextlib.ExitStack()
        self._folder = self._cleanup.enter_context(scratch_folder("glassrt-plugins"))

    def close(self) -> None:
        self._device.close()
        self._host.close()
        self._cleanup.close()

    def vet(
        self,
        workload: Workload,
        format: Format,
        plan: Plan,
        timed: bool = False,
        locate: bool = False,
        deadline: float | None = None,
        on_failure: Callable[[Case, list[str]], list[str]] | None = None,
    ) -> Verdict:
        """With no reference, the first format to pass sets the results that others must give."""
        self.work_out_expected(workload)
        on_host = step_of(plan).runs == Runs.LIBRARY_HOST
        examiner = self._host if on_host else self._device
        case = self._case(workload.use, plan, workload)
        try:
            finding = examiner.examine(case, deadline=deadline)
            # Random inputs may well give NaN. The reference says whether they should.
            if finding is None or finding.kind == Kind.NAN:
                finding = _disagreement(case, workload, format)
            if finding is None and examiner.gpu is not None:
                outcome = examiner.rehearse(case, timed)
                finding = outcome if isinstance(outcome, Finding) else None
            else:
                outcome = {}
            if finding is not None:
                finding = examiner.locate(case, finding) if locate else finding
                details = report(finding, f"{workload.use.label}, as {format}", case.tensors)
                details += on_failure(case, details) if on_failure else []
                return Verdict(str(finding), str(finding.kind), details)
            if workload.expected is None:
                workload.expected, workload.oracle = results_of(case, workload.use), str(format)
            assert isinstance(outcome, dict)
            return Verdict(**outcome)
        finally:
            shutil.rmtree(case.store.folder)

    def work_out_expected(self, workload: Workload) -> None:
        use = workload.use
        if workload.expected is not None:
            return
        if "reference" in use.plugin.functions:
            workload.expected = by_reference(workload.fixed, workload.arrays)
        elif use.library_has(Runs.LIBRARY_HOST):
            workload.expected = results_of(self._on_host(workload, Runs.LIBRARY_HOST), use)

    def run(self, workload: Workload, plan: Plan) -> list[np.ndarray]:
        """The results of a format that has passed before."""
        case = self._case(workload.use, plan, workload)
        finding = self._device.examine(case, fenced=False)
        if finding and finding.kind != Kind.NAN:
            raise PluginError("\n".join(report(finding, workload.use.label, case.tensors)))
        return results_of(case, workload.use)

    def sample_by_library(self, workload: Workload) -> list[np.ndarray]:
        return stored_results(self._on_host(workload, Runs.LIBRARY_SAMPLE), "input")

    def _on_host(self, workload: Workload, runs: Runs) -> Case:
        use = workload.use
        plan = use.plan(use.plugin.formats[0], runs)
        if runs is Runs.LIBRARY_SAMPLE:
            # It leaves the outputs alone, so they are not held to be whole.
            step_of(plan).reads = list(step_of(plan).writes)
        case = self._case(use, plan, workload)
        for tensor in case.tensors:
            if tensor.role == "updated" and not case.store.path(tensor.buffer).exists():
                case.store.put(tensor.buffer, np.zeros(tensor.shape, tensor.dtype))
        finding = self._host.examine(case, False, chosen_deadline() * _HOST_DEADLINE_FACTOR)
        if finding and finding.kind != Kind.NAN:
            raise PluginError(
                "\n".join(report(finding, f"{use.label}, in the {runs}", case.tensors))
            )
        return case

    def _case(self, use: Use, plan: Plan, workload: Workload) -> Case:
        return case_for(use, plan, workload.arrays, workload.sizes, self._folder)


def digest_of(arrays: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ravel(array).view(np.uint8).data)
    return digest.hexdigest()


def _disagreement(case: Case, workload: Workload, format: Format) -> Finding | None:
    tolerance = _TOLERANCE.get(format.narrowest_float, _FULL_PRECISION_TOLERANCE)  # type: ignore[arg-type]
    tolerance = max(tolerance, workload.use.plugin.tolerance)
    outputs = [tensor for tensor in case.tensors if tensor.role == "output"]
    for tensor, got, expected in zip(outputs, stored_results(case), workload.expected or ()):
        if (wrong := differing(got, expected, tolerance)).any():
            first = first_index(wrong, wrong.shape)
            ours, theirs = (float(array[tuple(first)]) for array in (got, expected))
            detail = (
                f"it disagrees with {workload.oracle} in {int(wrong.sum())} of the {wrong.size} "
                f'elements of "{tensor.name}", first at {first}: {ours:.6g} for {theirs:.6g}'
            )
            return Finding(Kind.WRONG, detail, tensor.buffer)
    return None
