"""The cpu target: the compiler's evaluator as a program."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from glassrt.compiler.evaluator import Evaluator, PreparedSchedule
from glassrt.compiler.fusion import Schedule
from glassrt.compiler.lowering.account import History
from glassrt.plan.signature import Signature, Sizes
from glassrt.runtime.device import Device, wall_times
from glassrt.runtime.executor import copy_results
from glassrt.runtime.program import RunSettings
from glassrt.runtime.state import HostState


class CpuProgram(PreparedSchedule):
    def __init__(
        self, schedule: Schedule, signature: Signature, emulator: type[Device], history: History
    ) -> None:
        super().__init__(schedule, signature, emulator)
        self.history = history

    def executor(self, settings: RunSettings) -> CpuExecutor:
        return CpuExecutor(self, settings)

    def close(self) -> None:
        self.constants.clear()
        self.unpacked.clear()


class CpuExecutor(Evaluator):
    def __init__(self, program: PreparedSchedule, settings: RunSettings) -> None:
        super().__init__(program, notices_overflow=True, generator=settings.generator)
        self._kept = settings.state

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        if isinstance(self._kept, HostState):
            self.commits = self._kept.commits
            inputs = [*inputs, *self._kept.arrays(self.program.signature.state.slots(sizes))]
        return super().run(inputs, sizes)

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        return lambda stream: copy_results(self.run(inputs, sizes), outputs)

    def time(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> list[float]:
        return wall_times(lambda: self.run(inputs, sizes), runs)

    def time_steps(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> dict[str, float]:
        times = defaultdict(list)
        for _ in range(runs):
            self.run(inputs, sizes)
            for group in self.program.schedule.groups:
                times[self.program.names[group]].append(self._seconds[group] * 1e6)
        return {name: statistics.median(values) for name, values in times.items()}

    def close(self) -> None:
        self._kept = None
