"""What debug runs on every target share: host arrays in and out, and the reporting."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from glassrt.compiler.target import Build
from glassrt.plan.axis_order import as_in_model
from glassrt.plan.signature import Signature, Sizes
from glassrt.runner.case import Case, Contents, Outcome, Request
from glassrt.runner.comparing import nans_in
from glassrt.runner.findings import DebugError, Finding, Kind, StepTensor, report
from glassrt.runner.runner import Runner
from glassrt.runtime.executor import copy_results
from glassrt.runtime.program import RunSettings
from glassrt.support.errors import GlassError, InputError, notice


@dataclass
class Suspect:
    """A step with a finding."""

    finding: Finding
    subject: str
    nodes: list[str]
    tensors: Sequence[StepTensor]
    case: Case | None = None  # of a plugin's step

    @classmethod
    def of(cls, finding: Finding, case: Case) -> Suspect:
        step = case.step
        if step.plugin:
            subject = f'{step.plugin.op_type} "{step.nodes[0]}", as {step.plugin.format}'
            return cls(finding, subject, step.nodes, case.tensors, case)
        nodes = ", ".join(f'"{node}"' for node in step.nodes)
        subject = f'step "{step.name}" (nodes {nodes})' if nodes else f'step "{step.name}"'
        return cls(finding, subject, step.nodes, case.tensors)


class DebugExecutor:
    def __init__(
        self, signature: Signature, build: Build, settings: RunSettings, gpu: int | None
    ) -> None:
        self.signature, self.build, self.settings = signature, build, settings
        self.runner = Runner(gpu, build.target.emulator)
        weakref.finalize(self, self.runner.close)
        self.sizes: Sizes | None = None
        self._inputs: list[np.ndarray] = []
        self._first_nan: Suspect | None = None
        self._given_nan = False

    def close(self) -> None:
        self.runner.close()

    def run_steps(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        """Sets `sizes` too. Calls `fail` or `saw_nan` with what it finds."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        if all(isinstance(array, np.ndarray) for array in inputs):
            return self._run_on_host_arrays(inputs, sizes)
        from glassrt.tools.debugging import gpu_arrays

        gpu = self.build.target.device
        results = self._run_on_host_arrays(gpu_arrays.download(inputs, gpu), sizes)
        return gpu_arrays.upload(results, gpu)

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        if self.runner.gpu is None:
            return lambda stream: copy_results(self.run(inputs, sizes), outputs)
        from glassrt.tools.debugging import gpu_arrays

        gpu = self.build.target.device

        def launch(stream: int) -> None:
            gpu_arrays.refuse_capture(stream, gpu)
            results = self._run_on_host_arrays(gpu_arrays.download(inputs, gpu), sizes)
            gpu_arrays.upload_into(outputs, results, gpu)

        return launch

    def result_sizes(self) -> Sizes:
        if self.sizes is None:
            raise InputError("nothing has been run yet")
        return self.sizes

    def time(self, *arguments: Any) -> Any:
        raise GlassError("a debug context cannot be timed")

    time_steps = time

    def run_case(self, case: Case) -> Contents:
        return self.accept(case, self.runner.run(case, Request(checks=True, guard_pages=True)))

    def accept(self, case: Case, outcome: Outcome) -> Contents:
        if outcome.finding:
            react = self.saw_nan if outcome.finding.kind == Kind.NAN else self.fail
            react(Suspect.of(outcome.finding, case))
        return outcome.results

    def saw_nan(self, suspect: Suspect) -> None:
        """Models may make NaN and mask it later, so a run goes on unless a plugin made it."""
        if self._given_nan or self._first_nan:
            return
        if suspect.case:
            self.fail(suspect)
        self._first_nan = suspect

    def fail(self, suspect: Suspect) -> NoReturn:
        from glassrt.tools.debugging import reproducer

        closing = []
        if suspect.case:
            suspect.finding = self.runner.locate(suspect.case, suspect.finding)
        if self._first_nan not in (None, suspect):
            assert self._first_nan is not None
            closing.append(f"Before that, the first NaN was made in {self._first_nan.subject}.")
        try:
            if suspect.case:
                small = reproducer.of_plugin(suspect.case)
            else:
                small, suspect = self._isolated(suspect)
                small.weight_precision = self.build.options.precisions.weights
            lines = report(suspect.finding, suspect.subject, suspect.tensors)
            target, precision = self.build.target, self.build.options.precision_as_given
            name = "cuda" if target.architecture else target.name
            folder, told = reproducer.write(
                small, lines, name, precision, self.settings.reproducer_dir
            )
            closing += told
        except (OSError, ImportError) as error:
            folder = None
            closing.append(f"No reproducer could be written: {error}")
        node = next(iter(suspect.nodes), "")
        raise DebugError.of(
            suspect.finding, node, suspect.subject, suspect.tensors, folder, closing
        )

    def _isolated(self, suspect: Suspect) -> tuple[Any, Suspect]:
        from glassrt.tools.debugging.isolating import isolate

        inputs = {
            spec.name: as_in_model(spec, x) for spec, x in zip(self.signature.inputs, self._inputs)
        }
        if (memory := self.settings.state) is not None:
            inputs |= memory.contents(self.signature.state, self._state_slots)
        small, culprit = isolate(self.build, inputs, suspect.nodes, suspect.finding)
        if culprit is None:
            return small, suspect
        fused = f" (in {suspect.subject})" if suspect.nodes[1:] else ""
        return small, dataclasses.replace(culprit, subject=culprit.subject + fused)

    def _run_on_host_arrays(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        self._inputs, self._first_nan = list(inputs), None
        self._state_slots = self.signature.state.slots(sizes)
        given = [spec.name for spec, x in zip(self.signature.inputs, inputs) if nans_in(x).any()]
        self._given_nan = bool(given)
        if given:
            notice(f'the first NaN is in the input "{given[0]}", so no step is blamed for one')
        results = self.run_steps(inputs, sizes)
        if (first := self._first_nan) is not None:
            if any(nans_in(result).any() for result in results):
                self.fail(first)
            notice(
                f"{first.subject} made the first NaN, which reaches no output: "
                f"{first.finding.detail}"
            )
        return results
