"""The process in which steps run. If one hangs or faults, only this process is lost."""

from __future__ import annotations

import functools
import pickle
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

from glassrt.plan.lines import source_line
from glassrt.runner.bench import Bench, watched
from glassrt.runner.case import Case, Outcome, Request
from glassrt.runner.fenced import Fenced, fenced_memory
from glassrt.runner.findings import Finding, Kind, out_of_bounds
from glassrt.runner.guards import Guards
from glassrt.runner.process import follow_parent, serve, tell
from glassrt.runner.race import race
from glassrt.runtime.device import Device, EmulatedFault, wall_times
from glassrt.runtime.libraries.calls import LibraryRefusal
from glassrt.support.errors import DeviceError


class _TooLong(Exception):
    """Raised inside an interpreted program, so that its traceback has the line."""


class _Server:
    def start(self, gpu: int | None, emulator: type[Device]) -> None:
        self._benches: dict[int | None, Bench] = {None: Bench(emulator())}
        if gpu is not None:
            self._benches[gpu] = _bench_on(gpu)

    def race(self, gpu: int | None, cases: list[Case], bursts: list[float]) -> list[float]:
        return race(self._benches[gpu], cases, bursts)

    def run(self, gpu: int | None, case: Case, request: Request) -> Outcome:
        bench, guards, fence = self._benches[gpu], None, None
        interpreted = gpu is None and not case.library and not case.python
        if case.python:
            case.python.load()
        if request.checks:
            guards = Guards(bench, case, _fenced(gpu)[0])
            fence = _fenced(gpu)[1] if request.guard_pages and not interpreted else None
        else:
            bench.place_apart(case)
        with watched(runs=0):  # from here on, a failure is the step's
            try:
                bench.load()
            except LibraryRefusal as refusal:  # which leaves this process fit for the next case
                return Outcome(Finding(Kind.FAULT, str(refusal)))
        if not interpreted:
            return _carry_out(request, bench, guards, fence)
        assert request.deadline is not None
        hang = Finding(Kind.HANG, f"it did not finish within {request.deadline:g} s")
        _limit_each_program(bench, request.deadline)
        try:
            return _carry_out(request, bench, guards, fence)
        except _TooLong:
            return Outcome(hang)
        except EmulatedFault as fault:
            finding = hang if isinstance(fault.__cause__, _TooLong) else _finding_of(fault, bench)
            finding.line = source_line(fault.kernel, fault.line) if fault.line else None
            return Outcome(finding)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _carry_out(
    request: Request, bench: Bench, guards: Guards | None, fence: Fenced | None
) -> Outcome:
    outcome = Outcome()
    if guards:
        outcome = guards.check(fence)
    else:
        bench.run()
    if outcome.finding and outcome.finding.kind != Kind.NAN:
        return outcome
    outcome.digests = [bench.digest(buffer, *how) for buffer, how in request.digests.items()]
    if guards and request.replay:
        # After a capture that fails, a library may not run again.
        with watched():
            commands = bench.commands(bench.addresses, capturable=False)
            (alone,) = wall_times(lambda: bench.device.execute(commands), 1)
        outcome.uncapturable = guards.why_not_capturable()
    if request.timed:
        outcome.microseconds = round(alone, 2) if outcome.uncapturable else bench.time()
    return outcome


@functools.cache
def _fenced(gpu: int | None) -> tuple[Fenced, Fenced]:
    """For all of a step's tensors, and for the one that lies against a guard page."""
    return fenced_memory(gpu), fenced_memory(gpu)


def _bench_on(gpu: int) -> Bench:
    from glassrt.runtime.cuda.device import CudaDevice

    return Bench(CudaDevice(gpu))


def _limit_each_program(bench: Bench, deadline: float) -> None:
    """The interpreter is slow, so there the deadline is for each program of the grid."""
    last_told = time.monotonic()

    def around_program(running: bool) -> None:
        nonlocal last_told
        signal.setitimer(signal.ITIMER_REAL, deadline if running else 0)
        if time.monotonic() - last_told > 0.5:
            last_told = time.monotonic()
            tell((1, None))

    def interrupt(*arguments: object) -> None:
        raise _TooLong

    signal.signal(signal.SIGALRM, interrupt)
    for function in bench.functions:
        function.around_program = around_program


def _finding_of(fault: EmulatedFault, bench: Bench) -> Finding:
    for tensor in bench.case.tensors:
        if bench.addresses[tensor.buffer] == fault.address:
            return out_of_bounds(tensor, fault.verb, fault.element)
    cause = f"the interpreter raised {fault.__cause__!r}" if fault.__cause__ else fault.cause
    return Finding(Kind.FAULT, cause)


def _run_once(folder: Path) -> None:
    """Under compute-sanitizer. The addresses tell the parent which tensor a report is about."""
    parent, gpu, case = pickle.loads((folder / "request").read_bytes())
    follow_parent(parent)
    bench = _bench_on(gpu)
    bench.place_apart(case)
    bench.load()
    (folder / "addresses").write_bytes(pickle.dumps(bench.addresses))
    try:
        bench.run()
    except DeviceError:
        sys.exit(1)


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Triton would import it if it could
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashing is part of its job
    if sys.argv[1] == "once":
        _run_once(Path(sys.argv[2]))
    else:
        server: Any = _Server()
        serve(lambda request: getattr(server, request[0])(*request[1:]))


if __name__ == "__main__":
    main()
