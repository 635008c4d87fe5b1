"""The process in which a step is examined. If it hangs or faults, only this process is lost."""

from __future__ import annotations

import json
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

from glassrt.compiler.autotune.process import follow_parent, serve, tell
from glassrt.plan.lines import source_line
from glassrt.plan.plan import KernelStep, PluginStep, walk
from glassrt.runtime.program import new_device
from glassrt.support.errors import DeviceError
from glassrt.tools.debugging.case import Case, Store
from glassrt.tools.debugging.fenced import fenced_memory
from glassrt.tools.debugging.findings import Finding, Kind
from glassrt.tools.debugging.probe import Probe, out_of_bounds


class _TooLong(Exception):
    """Raised inside an interpreted program, so that its traceback has the line."""


class Bench:
    def __init__(self) -> None:
        self._store: Store | None = None
        self._functions: dict[int, Any] = {}

    def handle(self, request: dict[str, Any]) -> Any:
        return getattr(self, request.pop("action"))(**request)

    def start(self, gpu: int | None) -> None:
        self._gpu, self.device = gpu, new_device(gpu)
        self._memory, self._fence = fenced_memory(gpu), fenced_memory(gpu)

    def examine(self, case: dict[str, Any], fenced: bool, deadline: float) -> dict[str, Any] | None:
        probe = self.probe(**case)
        probe.place_between_margins(self._memory)
        if self._gpu is None and not case["library"]:
            finding = self._interpret(probe, deadline)
        else:
            finding = probe.examine(self._fence if fenced else None)
        return finding.as_json() if finding else None

    def rehearse(self, case: dict[str, Any], timed: bool) -> dict[str, Any]:
        probe = self.probe(**case)
        probe.place_between_margins(self._memory)
        return probe.rehearse(timed)

    def probe(self, folder: str, step: str, sizes: dict[str, int], library: str | None) -> Probe:
        if self._store is None or self._store.folder != Path(folder):
            for function in self._functions.values():
                self.device.unload(function)
            self._store, self._functions = Store.open(Path(folder)), {}
        plan = self._store.plan
        found = next(s for s in walk(plan.steps) if s.name == step)
        assert isinstance(found, KernelStep | PluginStep)
        launches = found.launches if isinstance(found, PluginStep) else [found.variant_for(sizes)]
        for number in {launch.kernel for launch in launches} - self._functions.keys():
            self._functions[number] = self.device.load(plan.kernels[number])
        host_code = {}
        if library and isinstance(found, PluginStep):
            from glassrt.plugins.abi import open_library

            host_code[step] = open_library(Path(library)).host_code(found.runs)
        functions = [self._functions.get(number) for number in range(len(plan.kernels))]
        return Probe(Case(self._store, found, sizes), self.device, functions, host_code)

    def _interpret(self, probe: Probe, deadline: float) -> Finding | None:
        """The interpreter is slow, so here the deadline is for each program of the grid."""
        from glassrt.targets.interpreter import EmulatedFault

        last_told = time.monotonic()

        def around_program(running: bool) -> None:
            nonlocal last_told
            signal.setitimer(signal.ITIMER_REAL, deadline * running)
            if time.monotonic() - last_told > 0.5:
                last_told = time.monotonic()
                tell({"running": True, "exposed": None})

        def interrupt(*arguments: object) -> None:
            raise _TooLong

        signal.signal(signal.SIGALRM, interrupt)
        for function in self._functions.values():
            function.around_program = around_program
        try:
            return probe.examine(None)
        except EmulatedFault as fault:
            finding = _finding_of(fault, probe, deadline)
            finding.line = source_line(fault.kernel, fault.line) if fault.line else None
            return finding
        except _TooLong:
            return Finding(Kind.HANG, f"it did not finish within {deadline:g} s")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _finding_of(fault: Any, probe: Probe, deadline: float) -> Finding:
    if isinstance(fault.__cause__, _TooLong):
        return Finding(Kind.HANG, f"it did not finish within {deadline:g} s")
    for tensor in probe.case.tensors:
        if probe.addresses[tensor.buffer] == fault.address:
            return out_of_bounds(tensor, fault.verb, fault.element)
    return Finding(
        Kind.FAULT,
        f"the interpreter raised {fault.__cause__!r}" if fault.__cause__ else fault.cause,
    )


def _run_once(request_file: Path) -> None:
    """Under compute-sanitizer. The addresses tell the parent which tensor a report is about."""
    request = json.loads(request_file.read_text())
    follow_parent(request["parent"])
    bench = Bench()
    bench.start(request["gpu"])
    probe = bench.probe(**request["case"])
    probe.place_apart()
    Path(request["addresses"]).write_text(json.dumps(probe.addresses))
    try:
        probe.run()
    except DeviceError:
        sys.exit(1)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Triton would import it if it could
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashing is part of its job
    if sys.argv[1] == "once":
        _run_once(Path(sys.argv[2]))
    else:
        serve(Bench().handle)
