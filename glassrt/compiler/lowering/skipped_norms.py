"""Lets the matmuls after a norm do its work when they have few rows, so that it needs no launch.

Each of them gets a first variant that reads the norm's own operands. The norm's step gets one with
no launches, whose guard is all of theirs together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.compiler.templates.normed_operand import NormedOperandTemplate, lone_norm
from glassrt.plan.plan import Place, Step, Trial, Variant, walk
from glassrt.symbolic import Dim

SKIPPED_LABEL = "done by the matmuls that read it"


@dataclass(eq=False)
class SkippableNorm:
    norm: OpenStep
    readers: dict[OpenStep, OpenStep]  # each matmul, and the same step with the norm inlined

    def skip_under(self, guard: Sequence[Dim]) -> None:
        norm = self.norm.step
        norm.variants.insert(0, Variant(list(dict.fromkeys(guard)), SKIPPED_LABEL, []))
        for reader in self.readers:  # so that the arena keeps them
            reader.step.reads += [n for n in norm.reads if n not in reader.step.reads]


def skippable_norms(builder: PlanBuilder) -> Iterator[SkippableNorm]:
    plan = builder.plan
    # The steps that reset the status have to run as they are.
    free = {id(x.step): x for x in builder.open_steps if not builder.duty_of(x.template.group)}
    readers_of = defaultdict(list)
    for step in walk(plan.steps):
        for number in set(step.reads):
            readers_of[number].append(step)

    for block in (plan.steps, *(block for step in walk(plan.steps) for block in step.blocks)):
        for position, step in enumerate(block):
            norm = free.get(id(step))
            if norm is None or lone_norm(norm.template.group) is None:
                continue
            result = step.writes[0]
            readers = readers_of[result]
            if plan.buffers[result].place is Place.ARENA and _lasts_for(readers, block[position:]):
                inlined = _with_norm(norm, readers, free)
                if inlined:
                    yield SkippableNorm(norm, inlined)


def best_time(trials: Sequence[Trial]) -> float | None:
    return min((trial.microseconds for trial in trials if trial.microseconds), default=None)


def _lasts_for(readers: Sequence[Step], steps: Sequence[Step]) -> bool:
    """Whether what the first step reads is unchanged until those readers have all run."""
    norm, *later = steps
    waiting = set(map(id, readers))
    for step in later:
        if any(not set(inner.writes).isdisjoint(norm.reads) for inner in walk([step])):
            return False
        waiting.discard(id(step))
        if not waiting:
            return True
    return False


def _with_norm(
    norm: OpenStep, readers: Sequence[Step], free: Mapping[int, OpenStep]
) -> dict[OpenStep, OpenStep]:
    """Empty unless every reader can."""
    found = {}
    for reader in (free.get(id(step)) for step in readers):
        template = reader and NormedOperandTemplate.of(reader.template, norm.template.group)
        if not (reader and template):
            return {}
        found[reader] = OpenStep(reader.step, template)
    return found
