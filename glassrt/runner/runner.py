"""Has the worker run cases, and makes a finding of it when the worker hangs or dies."""

from __future__ import annotations

import dataclasses
import os
import re
import threading

from glassrt.plan.plan import Runs
from glassrt.runner import sanitizer
from glassrt.runner.case import Case, Outcome, Request
from glassrt.runner.findings import Finding, Kind
from glassrt.runner.process import Worker, WorkerFailure, WorkerHang
from glassrt.runner.writing_line import line_that_writes
from glassrt.runtime.device import Device
from glassrt.support.errors import BuildError, DeviceError

WORKER = "glassrt.runner.worker"
DEADLINE = 10.0
PYTHON_DEADLINE_FACTOR = 6  # a plugin's first call may import packages and compile kernels
_PATIENCE = 300.0  # for our own code: starting, loading and copying
_INTERPRETER_GRACE = 20.0  # the worker notices a hang there itself, and knows the line
_GENERATED_PROGRAM_FACTOR = 60  # one persistent program may do a whole matmul
_MEMORY_KINDS = (Kind.READ, Kind.WRITE, Kind.ACCESS, Kind.FAULT)


class NotRun(DeviceError):
    """A case's tensors could not be had. That says nothing about its step."""


def chosen_deadline() -> float:
    text = os.environ.get("GLASSRT_DEADLINE", "").strip()
    try:
        seconds = float(text or DEADLINE)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise BuildError(f"GLASSRT_DEADLINE must be a number of seconds, not {text!r}")
    return seconds


class Runner:
    def __init__(self, gpu: int | None, emulator: type[Device]) -> None:
        """The emulator runs host functions, and with no GPU it interprets kernels too."""
        self.gpu, self._emulator = gpu, emulator
        self._worker = Worker(WORKER, {"TRITON_INTERPRET": "0"})
        self._starting = False
        self.cancelled = threading.Event()  # ends a request that another thread waits for

    def close(self) -> None:
        """Ends the worker. The next run starts another."""
        self._starting = False
        self._worker.stop()

    def prepare(self) -> None:
        """Lets the worker start, which takes a second, while the caller does something else."""
        if not self._worker.running:
            self._worker.send(("start", self.gpu, self._emulator))
            self._starting = True

    def run(self, case: Case, request: Request) -> Outcome:
        step = case.step
        on_host = any(x.code in (Runs.LIBRARY_HOST, Runs.LIBRARY_SAMPLE) for x in step.host_calls)
        gpu = None if on_host else self.gpu
        interpreted = gpu is None and not on_host and not case.python
        factor = _GENERATED_PROGRAM_FACTOR if interpreted and not step.plugin else 1
        factor = PYTHON_DEADLINE_FACTOR if case.python else factor
        seconds = request.deadline or factor * chosen_deadline()
        request = dataclasses.replace(
            request, deadline=seconds, replay=request.replay and gpu is not None
        )
        exposed: list[tuple[int, str] | None] = []

        def on_note(note: tuple[int, tuple[int, str] | None]) -> float:
            runs, exposed[:] = note[0], [note[1]]
            grace = _INTERPRETER_GRACE if interpreted else 0
            return runs * seconds + grace if runs else max(seconds, _PATIENCE)

        self._start()
        try:
            outcome = self._worker.ask(
                ("run", gpu, case, request), _PATIENCE, on_note, self.cancelled, case.dump
            )
        except WorkerFailure as failure:
            self.close()  # a fault spoils the whole CUDA context
            cause = re.sub(r"^(DeviceError|LibraryError|InputError): ", "", str(failure))
            if not exposed:
                raise NotRun(f'step "{step.name}" could not be run alone: {cause}') from None
            if isinstance(failure, WorkerHang):
                return Outcome(Finding(Kind.HANG, f"it {cause}"))
            return Outcome(_fault(case, exposed[0], cause))
        if outcome.uncapturable:
            self.close()  # the library may be left with an error that it has not collected
        return outcome

    def race(self, cases: list[Case], bursts: list[float]) -> list[float]:
        """The sustained times of cases that have passed, and that took `bursts` then."""
        self._start()
        try:
            return self._worker.ask(
                ("race", self.gpu, cases, bursts),
                _PATIENCE,
                lambda note: note[0] * chosen_deadline() or _PATIENCE,
                dump=cases[0].dump,
            )
        except WorkerFailure as failure:
            self.close()
            raise NotRun(f'step "{cases[0].step.name}" failed under load: {failure}') from None

    def locate(self, case: Case, finding: Finding) -> Finding:
        """Adds the source line. On a GPU that takes another run, under compute-sanitizer."""
        on_gpu = self.gpu is not None and all(x.code == Runs.LIBRARY for x in case.step.host_calls)
        if finding.line is None and on_gpu and finding.kind in _MEMORY_KINDS:
            assert self.gpu is not None
            finding = sanitizer.locate(case, self.gpu, finding)
        if finding.line is None and finding.kind not in (Kind.READ, Kind.ACCESS, Kind.FAULT):
            finding.line = line_that_writes(case, finding.buffer)
        return finding

    def _start(self) -> None:
        self.prepare()
        if self._starting:
            self._starting = False
            try:
                self._worker.answer(_PATIENCE, cancel=self.cancelled)
            except WorkerFailure as failure:
                self.close()
                raise DeviceError(
                    f"the worker that runs steps could not start: {failure}"
                ) from None


def _fault(case: Case, exposed: tuple[int, str] | None, cause: str) -> Finding:
    if exposed is None:
        return Finding(Kind.FAULT, cause.replace("crashed with status -11", "segmentation fault"))
    tensor, side = case.tensor(exposed[0]), exposed[1]
    # A write near a tensor would have shown in the run before.
    kind, verb = (Kind.READ, "read") if tensor.role == "input" else (Kind.ACCESS, "touched")
    detail = f'it {verb} "{tensor.name}", which has {tensor.size} elements, {side}'
    return Finding(kind, detail, tensor.buffer)
