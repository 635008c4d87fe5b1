"""Triton's sequence extension: each sequence id has a context, which keeps the engine's state."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from glassrt.api.context import Context
from glassrt.api.engine import Engine
from glassrt.serving.tensors import quoted
from glassrt.support.errors import GlassError, InputError

_MOST_SPARE_CONTEXTS = 4  # they keep their CUDA graphs, but also their memory


class Step(NamedTuple):
    """A request's place in its sequence."""

    id: int | str
    start: bool
    end: bool


class TooManySequences(GlassError):
    pass


class Sequences:
    """For one thread."""

    def __init__(self, engine: Engine, first: Context, most: int, idle_seconds: float) -> None:
        """The contexts run one at a time, so they all share the arena of `first`."""
        self._engine, self._first = engine, first
        self._most, self._idle_seconds = most, idle_seconds
        self._open: dict[int | str, tuple[Context, float]] = {}  # the longest idle first
        self._spare: list[Context] = []

    @contextlib.contextmanager
    def context_for(self, step: Step, arrived: float) -> Iterator[Context]:
        """If the block fails, the step neither starts nor ends its sequence."""
        self.expire(arrived)  # waiting in the queue is not being idle
        old = self._open[step.id][0] if step.id in self._open else None
        if old is None and not step.start:
            raise InputError(
                f"sequence {quoted(step.id)} is not open: it was never started with "
                f"sequence_start, has ended, was idle for {self._idle_seconds:g} s, or was lost "
                "with its replica"
            )
        if old is None and len(self._open) >= self._most and not step.end:
            raise TooManySequences(f"{self._most} sequences are open, which is --max-sequences")
        context = self._fresh() if step.start or old is None else old
        kept = old
        try:
            yield context
            kept = None if step.end else context
        finally:
            self._open.pop(step.id, None)
            if kept is not None:
                self._open[step.id] = kept, time.monotonic()
            for unused in {old, context} - {kept}:
                self._retire(unused)

    def expire(self, now: float) -> None:
        while self._open:
            name, (context, used) = next(iter(self._open.items()))
            if now - used <= self._idle_seconds:
                return
            del self._open[name]
            self._retire(context)

    def _fresh(self) -> Context:
        if not self._spare:
            return self._engine.context(share_arena_with=self._first)
        context = self._spare.pop()
        context.reset_state()
        return context

    def _retire(self, context: Context | None) -> None:
        if context is None:
            return
        if len(self._spare) < _MOST_SPARE_CONTEXTS:
            self._spare.append(context)
        else:
            context.close()
