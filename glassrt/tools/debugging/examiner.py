"""Has a worker examine steps, and makes a finding of it when the worker hangs or dies."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import Any

from glassrt.compiler.autotune.process import Worker, WorkerFailure, WorkerHang
from glassrt.plan.plan import PluginStep
from glassrt.support.errors import BuildError, DeviceError
from glassrt.tools.debugging import sanitizer
from glassrt.tools.debugging.case import Case
from glassrt.tools.debugging.findings import Finding, Kind
from glassrt.tools.debugging.writing_line import line_that_writes

_DEADLINE = 10.0
_PATIENCE = 300.0  # for our own code: starting, loading and copying
_INTERPRETER_GRACE = 20.0  # the worker notices a hang there itself, and knows the line
_GENERATED_PROGRAM_FACTOR = 60  # one persistent program may do a whole matmul
_MEMORY_KINDS = (Kind.READ, Kind.WRITE, Kind.ACCESS, Kind.FAULT)


def chosen_deadline() -> float:
    text = os.environ.get("GLASSRT_DEADLINE", "").strip()
    try:
        seconds = float(text or _DEADLINE)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise BuildError(f"GLASSRT_DEADLINE must be a number of seconds, not {text!r}")
    return seconds


class Examiner:
    def __init__(self, gpu: int | None) -> None:
        """With no GPU, kernels are interpreted, and libraries' host functions are called."""
        self.gpu = gpu
        self._worker = Worker("glassrt.tools.debugging.worker", {"TRITON_INTERPRET": "0"})

    def close(self) -> None:
        self._worker.stop()

    def examine(
        self, case: Case, fenced: bool = True, deadline: float | None = None
    ) -> Finding | None:
        """The step's results are left aside in the case's store, if it got that far."""
        seconds = deadline or chosen_deadline()
        interpreted = self.gpu is None and not case.library
        if interpreted and not isinstance(case.step, PluginStep):
            seconds *= _GENERATED_PROGRAM_FACTOR
        request = {"action": "examine", "fenced": fenced, "deadline": seconds}
        return self._ask(
            case,
            request,
            seconds + _INTERPRETER_GRACE * interpreted,
            lambda reply: reply and Finding.from_json(reply),
        )

    def rehearse(self, case: Case, timed: bool) -> dict[str, Any] | Finding:
        """`uncapturable`, a reason or None, and `microseconds`."""
        outcome = self._ask(case, {"action": "rehearse", "timed": timed}, chosen_deadline(), dict)
        if isinstance(outcome, dict) and outcome["uncapturable"]:
            self._worker.stop()  # the library may be left with an error that it has not collected
        return outcome

    def locate(self, case: Case, finding: Finding) -> Finding:
        """Adds the source line. On a GPU that takes another run, under compute-sanitizer."""
        if finding.line is None and self.gpu is not None and finding.kind in _MEMORY_KINDS:
            finding = sanitizer.locate(case, self.gpu, finding)
        if finding.line is None and finding.kind not in (Kind.READ, Kind.ACCESS, Kind.FAULT):
            finding.line = line_that_writes(case, finding.buffer)
        return finding

    def _ask(
        self, case: Case, request: dict[str, Any], deadline: float, read: Callable[[Any], Any]
    ) -> Any:
        stage: dict[str, Any] = {}

        def on_note(note: dict[str, Any]) -> float:
            stage.update(note)
            return deadline if note["running"] else max(deadline, _PATIENCE)

        try:
            if not self._worker.running:
                self._worker.ask({"action": "start", "gpu": self.gpu}, _PATIENCE)
            return read(self._worker.ask(request | {"case": case.as_json()}, _PATIENCE, on_note))
        except WorkerFailure as failure:
            self._worker.stop()  # a fault spoils the whole CUDA context
            cause = re.sub(r"^(DeviceError|LibraryError|InputError): ", "", str(failure))
            if not stage:
                raise DeviceError(
                    f'step "{case.step.name}" could not be examined: {cause}'
                ) from None
            if isinstance(failure, WorkerHang):
                return Finding(Kind.HANG, f"it {cause}")
            return _fault(case, stage["exposed"], cause)
        except BaseException:
            self._worker.stop()  # or its answer would be taken for that of the next request
            raise


def _fault(case: Case, exposed: list[Any] | None, cause: str) -> Finding:
    if exposed is None:
        return Finding(Kind.FAULT, cause.replace("crashed with status -11", "segmentation fault"))
    tensor, side = case.tensor(exposed[0]), exposed[1]
    # A write near a tensor would have shown in the run before.
    kind, verb = (Kind.READ, "read") if tensor.role == "input" else (Kind.ACCESS, "touched")
    detail = f'it {verb} "{tensor.name}", which has {math.prod(tensor.shape)} elements, {side}'
    return Finding(kind, detail, tensor.buffer)
