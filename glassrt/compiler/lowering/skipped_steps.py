"""Lets the products after a short step do its work, so that it needs no launch.

That step is a norm, a depthwise convolution or a pooling. Each
product gets a first variant that reads the step's own operands. The step gets one with no launches,
whose guard is all of theirs together.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from glassrt.compiler.codegen.template import Template
from glassrt.compiler.fusion import Group
from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate, lone_norm
from glassrt.compiler.templates.normed_tiles import NormedTilesTemplate
from glassrt.compiler.templates.windowed_operand import WindowedOperandTemplate, has_small_windows
from glassrt.plan.plan import Place, Step, Trial, Variant, walk
from glassrt.symbolic import Dim

SKIPPED_LABEL = "done by the matmuls that read it"
_POINTS: dict[type, str] = {
    NormedOperandTemplate: "few rows",
    NormedTilesTemplate: "with the norm",
    WindowedOperandTemplate: "with the windows",
}


@dataclass(eq=False)
class SkippableStep:
    first: OpenStep
    readers: dict[OpenStep, OpenStep]  # each product, and the same step with the first inlined
    stores_result: bool  # whether the one product does, for the later steps that read it

    @property
    def point(self) -> str:
        """Under which the trials of the products are listed."""
        return _POINTS[type(next(iter(self.readers.values())).template)]

    @property
    def has_few_rows(self) -> bool:
        """Then it nearly always pays, and so needs no timings."""
        return self.point == _POINTS[NormedOperandTemplate]

    def skip_under(self, guard: Sequence[Dim]) -> None:
        first = self.first.step
        first.variants.insert(0, Variant(list(dict.fromkeys(guard)), SKIPPED_LABEL, []))
        for reader in self.readers:  # so that the arena keeps them
            reader.step.reads += [n for n in first.reads if n not in reader.step.reads]
            reader.step.writes += first.writes if self.stores_result else []


def skippable_steps(builder: PlanBuilder) -> Iterator[SkippableStep]:
    """A step may come several times, with its best way first."""
    plan = builder.plan
    # The steps that reset the status have to run as they are.
    free = {id(x.step): x for x in builder.open_steps if not builder.duty_of(x.template.group)}
    readers_of = defaultdict(list)
    for step in walk(plan.steps):
        for number in set(step.reads):
            readers_of[number].append(step)

    for block in (plan.steps, *(block for step in walk(plan.steps) for block in step.blocks)):
        for position, step in enumerate(block):
            first = free.get(id(step))
            if first is None or not _may_be_skipped(first.template):
                continue
            result = step.writes[0]
            if plan.buffers[result].place is Place.ARENA:
                yield from _ways_to_skip(first, readers_of[result], block[position:], free)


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


def _may_be_skipped(template: Template) -> bool:
    return lone_norm(template.group) is not None or has_small_windows(template)


def _ways_to_skip(
    first: OpenStep, readers: Sequence[Step], steps: Sequence[Step], free: Mapping[int, OpenStep]
) -> Iterator[SkippableStep]:
    """`steps` are those from `first` on."""
    ways: list[tuple[Sequence[Step], Callable[[Template, Group], Template | None]]]
    if has_small_windows(first.template):
        ways = [(readers, WindowedOperandTemplate.of)]
    else:
        tiles = functools.partial(NormedTilesTemplate.serving, keeps_result=len(readers) > 1)
        ways = [(readers, NormedOperandTemplate.of), (readers[:1], tiles)]
    for takers, inline in ways:
        found = {}
        for reader in filter(None, (free.get(id(step)) for step in takers)):
            if template := inline(reader.template, first.template.group):
                found[reader] = OpenStep(reader.step, template)
        if found and len(found) == len(takers) and _lasts_for(takers, steps):
            yield SkippableStep(first, found, stores_result=len(takers) < len(readers))
