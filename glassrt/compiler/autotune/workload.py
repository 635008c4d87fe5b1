"""What the autotuner needs from any source of candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glassrt.compiler.codegen.candidate import Candidate
from glassrt.plan.plan import Kernel, Trial
from glassrt.runner.runner import Runner


class Workload:
    """The candidates for one step, the data that they run on, and the check of their results."""

    point = "opt"
    candidates: Sequence[Candidate] = ()
    helpers: Sequence[Kernel] = ()  # that the check needs

    def identity(self) -> list[Any]:
        """Besides the device and the kernels, all that the trials depend on, as JSON-ready data."""
        raise NotImplementedError

    def run(self, runner: Runner, candidates: Sequence[Any]) -> list[Trial]:
        """A trial of each of the candidates that compiled."""
        raise NotImplementedError

    def worth_keeping(self, trials: Sequence[Trial]) -> bool:
        """False if the failures may be the machine's, such as a lack of memory."""
        raise NotImplementedError

    def from_cache(self, trial: Trial) -> Trial:
        return trial
