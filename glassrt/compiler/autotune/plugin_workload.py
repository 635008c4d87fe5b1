"""Runs a plugin's formats on valid inputs, between guards, and holds them against its reference."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.compiler.autotune.workload import Workload
from glassrt.compiler.codegen.plugins.candidates import PluginCandidate, candidate_for, results_of
from glassrt.compiler.frontend.plugin_call import PluginInstance
from glassrt.plan.plan import Runs, Trial
from glassrt.plan.signature import Sizes
from glassrt.plugins.formats import Format
from glassrt.runner.case import Case, Contents, Outcome, Request
from glassrt.runner.comparing import differing, first_index
from glassrt.runner.findings import Finding, Kind, report
from glassrt.runner.runner import PYTHON_DEADLINE_FACTOR, Runner, chosen_deadline
from glassrt.support import dtypes
from glassrt.support.errors import PluginError

_TOLERANCE = {dtypes.FLOAT16: 2e-2, dtypes.BFLOAT16: 1e-1}
_FULL_PRECISION_TOLERANCE = 1e-3
_HOST_DEADLINE_FACTOR = 12  # a plain loop on the CPU is far slower than the kernel
# Once a plugin has hung, its other formats get this share of the deadline, if one already works.
_SECOND_HANG = 0.2


@dataclass
class PluginWorkload(Workload):
    """With no reference, the first format to pass sets the results that the others must give."""

    instance: PluginInstance
    arrays: list[np.ndarray]
    sizes: Sizes
    candidates: Sequence[PluginCandidate] = ()
    timed: bool = False
    has_hung: bool = False
    expected: list[np.ndarray] | None = None
    oracle: str = "the reference"

    @property
    def fixed(self) -> PluginInstance:
        return self.instance.at(self.arrays, self.instance.output_shapes(self.sizes))

    def identity(self) -> list[Any]:
        # A Python reference has no file to identify it by, so its results stand for it.
        data = hashlib.sha256()
        for array in (*self.arrays, *(self._by_reference() or ())):
            data.update(np.ravel(array).view(np.uint8).data)
        code = [
            (x.launches, x.buffers, x.info.attributes, x.info.library_digest)
            for x in self.candidates
        ]
        origins = [kernel.origins for x in self.candidates for kernel in x.kernels]
        settings = [self.timed, chosen_deadline(), self.instance.plugin.tolerance]
        return [data.hexdigest(), repr(code), origins, sorted(self.sizes.items()), settings]

    def run(self, runner: Runner, candidates: Sequence[PluginCandidate]) -> list[Trial]:
        trials: list[Trial] = []
        for candidate in candidates:
            hurried = self.has_hung and any(not trial.failure for trial in trials)
            deadline = chosen_deadline() * (_SECOND_HANG if hurried else 1)
            deadline *= PYTHON_DEADLINE_FACTOR if candidate.info.runs == Runs.PYTHON else 1
            outcome = self.check(runner, candidate, deadline)
            if finding := outcome.finding:
                self.has_hung |= finding.kind == Kind.HANG
                trials.append(Trial(self.point, candidate.label, None, str(finding)))
            else:
                time, why = outcome.microseconds, outcome.uncapturable
                trials.append(Trial(self.point, candidate.label, time, None, why))
        return trials

    def worth_keeping(self, trials: Sequence[Trial]) -> bool:
        # Nothing identifies all that Python code depends on.
        in_python = any(x.info.runs == Runs.PYTHON for x in self.candidates)
        return not in_python and all(kind_of(trial) != Kind.FAULT for trial in trials)

    def from_cache(self, trial: Trial) -> Trial:
        failure = trial.failure and f"{trial.failure} (remembered in the cache)"
        return dataclasses.replace(trial, failure=failure)

    def check(
        self, runner: Runner, candidate: PluginCandidate, deadline: float | None = None
    ) -> Outcome:
        expected, case = self.reference(runner), candidate.case(self.arrays, self.sizes)
        request = Request(True, guard_pages=True, replay=True, timed=self.timed, deadline=deadline)
        outcome = runner.run(case, request)
        # Random inputs may well give NaN. The reference says whether they should.
        if outcome.finding is None or outcome.finding.kind == Kind.NAN:
            outcome.finding = self._disagreement(case, outcome.results, candidate.tactic)
        if outcome.finding is None and expected is None:
            self.expected = self.instance.widened(results_of(case, outcome.results))
            self.oracle = candidate.label
        return outcome

    def report(
        self, runner: Runner, candidate: PluginCandidate, finding: Finding
    ) -> tuple[Case, list[str]]:
        """With the source line, which costs seconds on a GPU."""
        case = candidate.case(self.arrays, self.sizes)
        subject = f"{self.instance.label}, as {candidate.label}"
        return case, report(runner.locate(case, finding), subject, case.tensors)

    def reference(self, runner: Runner) -> list[np.ndarray] | None:
        if self._by_reference() is None and self.instance.library_has(Runs.LIBRARY_HOST):
            self.expected = self.expected or self.results(runner, Runs.LIBRARY_HOST)
        return self.expected

    def results(self, runner: Runner, code: PluginCandidate | Runs) -> list[np.ndarray]:
        """Of a format that has passed before, or of one of a library's host functions."""
        instance, request, subject = self.instance, Request(checks=True), self.instance.label
        if isinstance(code, Runs):
            subject += f", in the {code}"
            request = Request(checks=True, deadline=chosen_deadline() * _HOST_DEADLINE_FACTOR)
            code = candidate_for(instance, instance.plugin.formats[0], code)
        case = code.case(self.arrays, self.sizes)
        outcome = runner.run(case, request)
        if outcome.finding and outcome.finding.kind != Kind.NAN:
            raise PluginError("\n".join(report(outcome.finding, subject, case.tensors)))
        if code.info.runs == Runs.LIBRARY_SAMPLE:
            pairs = zip(case.tensors, self.arrays)
            return [t.view(outcome.results[t.buffer]).astype(x.dtype) for t, x in pairs]
        return instance.widened(results_of(case, outcome.results))

    def round_for(self, formats: Sequence[Format]) -> dict[Format, str]:
        """Rounds the inputs so that all formats get the same numbers. Returns those that cannot."""
        present = [i for i, tensor in enumerate(self.instance.inputs) if tensor is not None]
        unfit = {}
        for format in formats:
            pairs = list(zip(self.arrays, (format.types[i] for i in present)))
            with np.errstate(all="ignore"):
                rounded = [x.astype(dtype).astype(x.dtype) for x, dtype in pairs]
            for (x, dtype), new, tensor in zip(pairs, rounded, self.instance.given):
                lost = np.isfinite(x) & ~np.isfinite(new) if dtypes.is_float(dtype) else x != new
                if lost.any():
                    unfit[format] = (
                        f'its input "{tensor.name}" has {x[lost][0]:g}, which {dtype} cannot hold'
                    )
            if format not in unfit:
                self.arrays = rounded
        return unfit

    def _by_reference(self) -> list[np.ndarray] | None:
        if "reference" not in self.instance.plugin.functions:
            return None
        self.expected = self.expected or self.fixed.by_reference(self.arrays)
        return self.expected

    def _disagreement(self, case: Case, results: Contents, format: Format) -> Finding | None:
        tolerance = _TOLERANCE.get(format.narrowest_float, _FULL_PRECISION_TOLERANCE)  # type: ignore[arg-type]
        tolerance = max(tolerance, self.instance.plugin.tolerance)
        outputs = [tensor for tensor in case.tensors if tensor.role == "output"]
        for tensor, got, expected in zip(outputs, results_of(case, results), self.expected or ()):
            if (wrong := differing(got, expected, tolerance)).any():
                first = first_index(wrong, wrong.shape)
                ours, theirs = (float(array[tuple(first)]) for array in (got, expected))
                detail = (
                    f"it disagrees with {self.oracle} in {int(wrong.sum())} of the {wrong.size} "
                    f'elements of "{tensor.name}", first at {first}: {ours:.6g} for {theirs:.6g}'
                )
                return Finding(Kind.WRONG, detail, tensor.buffer)
        return None


def kind_of(trial: Trial) -> str:
    return (trial.failure or "").partition(": ")[0]
