"""Runs requests on an engine, so that a bad one costs the others nothing but time."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from glassrt.api.engine import Engine
from glassrt.serving.batching import Arrays, BatchRule
from glassrt.support.errors import (
    DeviceError,
    GlassError,
    InputError,
    LibraryError,
    OutOfMemoryError,
)

# The GPU is still usable after these. If a library has spoiled it, the next run shows that.
_HARMLESS = (OutOfMemoryError, LibraryError)


@dataclass(frozen=True)
class Run:
    """One run of the engine that succeeded."""

    requests: int
    rows: int | None  # if the model has a batch
    seconds: float


@dataclass(frozen=True)
class Answer:
    outputs: Arrays
    started: float  # by time.monotonic
    run: Run | None  # only in the first answer of each run


@dataclass(frozen=True)
class Failure:
    status: int
    message: str


class Runner:
    """For one thread."""

    def __init__(self, engine: Engine, rule: BatchRule | None) -> None:
        self._context = engine.context()
        self._rule = rule
        # After a CUDA fault, every later call in the process fails too.
        self.fault: str | None = None
        self.busy_since: float | None = None

    def run(self, requests: Sequence[Arrays]) -> list[Answer | Failure]:
        groups = self._rule.groups(requests) if self._rule else [[n] for n in range(len(requests))]
        results: dict[int, Answer | Failure] = {}
        for group in groups:
            results.update(zip(group, self._run_group([requests[n] for n in group])))
        return [results[n] for n in range(len(requests))]

    def _run_group(self, group: Sequence[Arrays]) -> Sequence[Answer | Failure]:
        if self.fault:
            return [Failure(503, f"the replica is being replaced, after {self.fault}")] * len(group)
        try:
            return self._run_together(group)
        except (GlassError, MemoryError, ValueError) as error:
            failure = self._judge(error)
        if len(group) == 1 or self.fault:
            return [failure] * len(group)
        half = len(group) // 2
        return [*self._run_group(group[:half]), *self._run_group(group[half:])]

    def _run_together(self, group: Sequence[Arrays]) -> list[Answer]:
        rule = self._rule
        inputs = rule.join(group) if rule and len(group) > 1 else group[0]
        self.busy_since = started = time.monotonic()
        try:
            outputs = self._context.run(inputs)
        finally:
            self.busy_since = None
        run = Run(len(group), rule.rows(inputs) if rule else None, time.monotonic() - started)
        pieces = rule.split(outputs, group) if rule and len(group) > 1 else [outputs]
        return [Answer(own, started, None if n else run) for n, own in enumerate(pieces)]

    def _judge(self, error: Exception) -> Failure:
        if isinstance(error, InputError):
            return Failure(400, str(error))
        if isinstance(error, DeviceError) and not isinstance(error, _HARMLESS):
            self.fault = str(error)
            return Failure(500, f"the GPU failed, and the replica is being replaced: {error}")
        kind = "out of memory" if isinstance(error, MemoryError) else "the run failed"
        return Failure(500, f"{kind}: {error}")
