"""Lets the products after a short step do its work, so that it needs no launch.

That step is a norm of few rows, or a depthwise convolution or a pooling of a small image. Each
product gets a first variant that reads the step's own operands. The step gets one with no launches,
whose guard is all of theirs together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from glassrt.compiler.codegen.template import size_at
from glassrt.compiler.lowering.choice import Choice
from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate, lone_norm
from glassrt.compiler.templates.windowed_operand import (
    WINDOWS_LABEL,
    WindowedOperandTemplate,
    has_small_windows,
)
from glassrt.plan.plan import Place, Step, Trial, Variant, blocks_of, walk
from glassrt.plan.signature import Sizes
from glassrt.symbolic import Dim

SKIPPED_LABEL = "done by the matmuls that read it"


@dataclass(eq=False)
class SkippableStep(ABC):
    point: ClassVar[str]  # of its readers' trials
    label: ClassVar[str] = ""  # after their tactics
    needs_times: ClassVar[bool]  # or else it is skipped unless times speak against that
    first: OpenStep
    readers: dict[OpenStep, OpenStep]  # each product, and the same step with the first inlined

    @abstractmethod
    def is_worth_trying(self, reader: OpenStep, plain: Choice, timed: bool) -> bool:
        """Unless it is `timed`, the reader's plain choice has its winner."""

    def limits(self, reader: OpenStep, sizes: Sizes) -> list[Dim]:
        """The guard on a variant that was chosen at these sizes, besides its kernel's own."""
        return []

    def skip_under(self, guard: Sequence[Dim]) -> None:
        first = self.first.step
        first.variants.insert(0, Variant(list(dict.fromkeys(guard)), SKIPPED_LABEL, []))
        for reader in self.readers:  # so that the arena keeps them
            reader.step.reads += [n for n in first.reads if n not in reader.step.reads]


class _Norm(SkippableStep):
    point, needs_times = "few rows", False

    def is_worth_trying(self, reader: OpenStep, plain: Choice, timed: bool) -> bool:
        template, winner = self.readers[reader].template, plain.winner
        assert isinstance(template, NormedOperandTemplate)
        takes = timed or (winner is not None and template.takes(winner.tactic, plain.sizes))
        return takes and bool(template.tactics(plain.sizes))


class _Windows(SkippableStep):
    point, label, needs_times = "with the windows", WINDOWS_LABEL, True

    def is_worth_trying(self, reader: OpenStep, plain: Choice, timed: bool) -> bool:
        """Only Hopper's short matmul shares the windows' work among enough blocks."""
        return timed and any(x.tactics(plain.sizes) for x in self.readers[reader].sources)

    def limits(self, reader: OpenStep, sizes: Sizes) -> list[Dim]:
        """The timings say nothing about much larger images."""
        work = reader.template.work()
        return [2 * size_at(work, sizes) - work]


def skippable_steps(builder: PlanBuilder) -> Iterator[SkippableStep]:
    plan = builder.plan
    # The steps that reset the status have to run as they are.
    free = {id(x.step): x for x in builder.open_steps if not builder.duty_of(x.template.group)}
    readers_of = defaultdict(list)
    for step in walk(plan.steps):
        for number in set(step.reads):
            readers_of[number].append(step)

    for block in blocks_of(plan):
        for position, step in enumerate(block):
            first = free.get(id(step))
            if first is None:
                continue
            if lone_norm(first.template.group) is None and not has_small_windows(first.template):
                continue
            result = step.writes[0]
            readers = readers_of[result]
            if plan.buffers[result].place is Place.ARENA and _lasts_for(readers, block[position:]):
                yield from filter(None, [_inlined(first, readers, free)])


def best_time(trials: Sequence[Trial]) -> float | None:
    return min((trial.microseconds for trial in trials if trial.microseconds), default=None)


def _lasts_for(readers: Sequence[Step], steps: Sequence[Step]) -> bool:
    """Whether what the first step reads is unchanged until those readers have all run."""
    first, *later = steps
    waiting = set(map(id, readers))
    for step in later:
        if any(not set(inner.writes).isdisjoint(first.reads) for inner in walk([step])):
            return False
        waiting.discard(id(step))
        if not waiting:
            return True
    return False


def _inlined(
    first: OpenStep, readers: Sequence[Step], free: Mapping[int, OpenStep]
) -> SkippableStep | None:
    """If every reader can do its work."""
    found, windows = {}, has_small_windows(first.template)
    kind = WindowedOperandTemplate if windows else NormedOperandTemplate
    for reader in (free.get(id(step)) for step in readers):
        template = reader and kind.of(reader.template, first.template.group)
        if not (reader and template):
            return None
        found[reader] = OpenStep(reader.step, template)
    return (_Windows if windows else _Norm)(first, found) if found else None
