"""Runs requests on an engine, so that a bad one costs the others nothing but time."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassrt.api.context import Context
from glassrt.api.engine import Engine
from glassrt.serving.batching import Arrays, BatchRule
from glassrt.serving.sequences import Sequences, Step, TooManySequences
from glassrt.serving.settings import Settings
from glassrt.support.errors import (
    DeviceError,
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


@dataclass(frozen=True)
class Reply:
    """An answer, as a front end gets it."""

    outputs: Arrays
    waited: float
    run: Run | None = None
    replica: int = 0


DIED = Failure(503, "the replica died before it answered, and is being replaced")


def queue_is_full(model: str) -> Failure:
    return Failure(503, f'the queue of model "{model}" is full')


def gpu_failed(fault: str) -> Failure:
    return Failure(500, f"the GPU failed, and the replica is being replaced: {fault}")


class Runner:
    """For one thread."""

    def __init__(
        self, engine: Engine, rule: BatchRule | None, settings: Settings | None = None
    ) -> None:
        settings = settings or Settings()
        self.context = engine.context()
        self._rule, self._has_inputs = rule, bool(engine.inputs)
        limits = settings.max_sequences, settings.sequence_timeout
        self._sequences = Sequences(engine, self.context, *limits)
        # After a CUDA fault, every later call in the process fails too.
        self.fault: str | None = None
        self.busy_since: float | None = None

    def run(self, requests: Sequence[Arrays]) -> list[Answer | Failure]:
        groups = self._rule.groups(requests) if self._rule else [[n] for n in range(len(requests))]
        results: dict[int, Answer | Failure] = {}
        for group in groups:
            results.update(zip(group, self.run_group([requests[n] for n in group])))
        return [results[n] for n in range(len(requests))]

    def run_group(self, group: Sequence[Arrays]) -> Sequence[Answer | Failure]:
        """Requests that may share a run."""
        if self.fault:
            return [Failure(503, f"the replica is being replaced, after {self.fault}")] * len(group)
        try:
            return self._run_together(self.context, group)
        except Exception as error:
            failure = self.judge(error)
        if len(group) == 1 or self.fault:
            return [failure] * len(group)
        half = len(group) // 2
        return [*self.run_group(group[:half]), *self.run_group(group[half:])]

    def run_step(self, inputs: Arrays, step: Step, arrived: float) -> Answer | Failure:
        try:
            with self._sequences.context_for(step, arrived) as context:
                if self._has_inputs and not inputs:
                    return Answer({}, time.monotonic(), None)
                return self._run_together(context, [inputs])[0]
        except TooManySequences as error:
            return Failure(503, str(error))
        except InputError as error:
            return Failure(400, str(error).replace("call reset_state()", "start a new sequence"))
        except Exception as error:
            return self.judge(error)

    def expire_sequences(self, now: float) -> None:
        self._sequences.expire(now)

    def answers(self, group: Sequence[Arrays], outputs: Arrays, started: float) -> list[Answer]:
        """Of a run that has just ended."""
        rule, seconds = self._rule, time.monotonic() - started
        run = Run(len(group), sum(map(rule.rows, group)) if rule else None, seconds)
        pieces = rule.split(outputs, group) if rule and len(group) > 1 else [outputs]
        return [Answer(own, started, None if n else run) for n, own in enumerate(pieces)]

    def judge(self, error: Exception) -> Failure:
        if isinstance(error, InputError):
            return Failure(400, str(error))
        if isinstance(error, DeviceError) and not isinstance(error, _HARMLESS):
            self.fault = self.fault or str(error)
            return gpu_failed(self.fault)
        kind = "out of memory" if isinstance(error, MemoryError) else "the run failed"
        return Failure(500, f"{kind}: {str(error) or type(error).__name__}")

    def _run_together(self, context: Context, group: Sequence[Arrays]) -> list[Answer]:
        inputs = self._rule.join(group) if self._rule and len(group) > 1 else group[0]
        # A tensor in a body starts wherever the one before it ends.
        aligned = {name: x if x.flags.aligned else np.array(x) for name, x in inputs.items()}
        self.busy_since = started = time.monotonic()
        try:
            outputs = context.run(aligned)
        finally:
            self.busy_since = None
        return self.answers(group, outputs, started)
