"""Gives each step its guarded variants: the best kernel for small, typical and large sizes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import WIDE_LABEL, Candidate
from glassrt.compiler.codegen.generate import generate
from glassrt.compiler.codegen.template import Tactic, size_at
from glassrt.compiler.codegen.writer import Incidental
from glassrt.compiler.lowering.choice import Choice, Choose, Expect
from glassrt.compiler.lowering.skipped_steps import SkippableStep, best_time, skippable_steps
from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.compiler.lowering.tuning_points import are_valid, points_for, tuning_points
from glassrt.compiler.templates.libraries.source import LibraryTactic
from glassrt.compiler.templates.sources import libraries_for, with_tactics_of
from glassrt.ir import Value
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import KernelLaunch, KernelStep, Plan, walk
from glassrt.plan.signature import Sizes
from glassrt.runtime.libraries.calls import is_installed

# Without a memory limit, steps whose tensors cannot have this many elements are never streamed.
_LARGE_TENSOR = 1 << 26
# With fewer multiply-adds, a step is too short for a library on any card.
_LEAST_FOR_LIBRARIES = 1 << 28
# Finding the choices of so many steps takes about as long as compiling one choice's first round.
_STEPS_FOR_EACH_HEAD_START = 10


Entries: TypeAlias = dict[OpenStep, list[Choice]]  # each step's choices, by rising work


def choose_variants(
    builder: PlanBuilder, choose: Choose, options: BuildOptions, expect: Expect | None
) -> None:
    variants = _Variants(builder, options, expect)
    points = tuning_points(builder)
    entries = {step: variants.choices_for(step, points) for step in builder.open_steps}
    # Only writing the kernels shows whether any can report a fault.
    changed = builder.let_steps_reset_status()
    variants.drop_choices_of(changed)
    for step, choices in entries.items():
        if any(choice.step in changed for choice in choices):
            entries[step] = variants.choices_for(step, points)
    for choice in itertools.chain(*entries.values()):
        choice.uses += 1
    # Where they do not depend on the others' winners, all choices are searched together.
    skippable = {
        x: variants.choices_with(x, entries, bool(expect)) for x in skippable_steps(builder)
    }
    choose(variants.take_new_choices())

    fallbacks, defers_wide = {}, _defers_wide_kernels(builder.plan, options)
    for step, choices in entries.items():
        last = choices[-1].winner
        if last is None or (defers_wide and last.only_size_guarded):
            continue
        if last.guard or not last.tactic.portable:
            fallbacks[step] = variants.fallbacks_for(step, choices[-1])
    skippable = {x: own or variants.choices_with(x, entries) for x, own in skippable.items()}
    choose(variants.take_new_choices())

    for step, choices in entries.items():
        step.step.trials = [trial for choice in choices for trial in choice.trials]
        variants.add_variants(step, choices, fallbacks.get(step, []))
    for first, inlined in skippable.items():
        variants.skip_if_faster(first, inlined, entries)
    if defers_wide:
        _turn_guards_into_limits(builder.plan, [step.step for step in entries])


def _defers_wide_kernels(plan: Plan, options: BuildOptions) -> bool:
    """Whether kernels for tensors beyond 32-bit indices wait until a run needs them.

    No profile can bound a capacity, so every step behind one would be compiled twice.
    """
    has_plugins = any(isinstance(step, KernelStep) and step.plugin for step in walk(plan.steps))
    return bool(plan.signature.capacities) and not (
        options.state or options.memory_limit or has_plugins
    )


def _turn_guards_into_limits(plan: Plan, steps: Sequence[KernelStep]) -> None:
    limits = [dim for step in steps for dim in step.variants[-1].guard]
    plan.signature = replace(plan.signature, index_limits=list(dict.fromkeys(limits)))
    for step in steps:
        step.variants[-1].guard = []


class _Variants:
    def __init__(self, builder: PlanBuilder, options: BuildOptions, expect: Expect | None) -> None:
        self.builder = builder
        self._expect = expect
        self.options = options
        self._choices: dict[Hashable, Choice] = {}
        self._fallbacks: dict[Choice, list[Choice]] = {}
        self._new: list[Choice] = []
        self._written: defaultdict[OpenStep, dict[tuple[Tactic, bool], Candidate]] = defaultdict(
            dict
        )

    def take_new_choices(self) -> list[Choice]:
        new, self._new = self._new, []
        return new

    def drop_choices_of(self, steps: Sequence[OpenStep]) -> None:
        self._choices = {key: c for key, c in self._choices.items() if c.step not in steps}
        self._new = [choice for choice in self._new if choice.step not in steps]
        for step in steps:
            self._written[step].clear()

    def choices_for(self, step: OpenStep, points: dict[str, Sizes]) -> list[Choice]:
        return [self._choice(step, *point) for point in points_for(step.template, points).items()]

    def choices_with(
        self, skippable: SkippableStep, entries: Entries, timing: bool = False
    ) -> dict[OpenStep, Choice]:
        """For its readers with it inlined, at their least sizes; or none, if one has none."""
        plain, found = {reader: entries[reader][0] for reader in skippable.readers}, {}
        for reader, choice in plain.items():
            timed = (timing and choice.is_searched) or best_time(choice.trials) is not None
            if not skippable.is_worth_trying(reader, choice, timed):
                return {}
        for reader, inlined in skippable.readers.items():
            found[reader] = self._choice(inlined, skippable.point, plain[reader].sizes)
            found[reader].uses += 1
            found[reader].replaces = plain[reader]
        return found

    def skip_if_faster(
        self, skippable: SkippableStep, inlined: dict[OpenStep, Choice], entries: Entries
    ) -> None:
        """Several programs repeat the step's work, which a large product may not repay."""
        for reader, choice in inlined.items():
            reader.step.trials += choice.trials
        apart = [best_time(entries[step][0].trials) or 0 for step in (skippable.first, *inlined)]
        together = [best_time(choice.trials) or 0 for choice in inlined.values()]
        if not inlined or (all(apart) and sum(together) > sum(apart)):
            return
        if skippable.needs_times and not all(apart + together):
            return
        readers = skippable.readers
        winners = {x: self._own_winner(readers[x], choice) for x, choice in inlined.items()}
        # A streamed step takes a variant that can run in slabs, which must not be a plain one.
        if any(step.step.variants[-1].slicing and not x.tiles for step, x in winners.items()):
            return
        for reader, candidate in winners.items():
            guard = [*candidate.guard, *skippable.limits(reader, inlined[reader].sizes)]
            self.builder.add_variant(readers[reader], candidate, guard)
            variants = reader.step.variants
            variants.insert(0, variants.pop())
            variants[0].tactic += skippable.label
        skippable.skip_under([dim for x in winners for dim in x.step.variants[0].guard])

    def fallbacks_for(self, step: OpenStep, last: Choice) -> list[Choice]:
        """Triton kernels, for streaming and for whatever the tuned variants' guards leave over."""
        assert last.winner is not None
        guarded: set[Hashable] = set()

        def narrow(tactic: Tactic) -> Candidate | None:
            candidate = self._generate(step, tactic, wide=False)
            return candidate if candidate.only_size_guarded else None

        def unguarded(tactic: Tactic) -> Candidate | None:
            if tactic.family in guarded:
                return None
            options = (self._generate(step, tactic, wide) for wide in (False, True))
            if (candidate := next((c for c in options if not c.guard), None)) is None:
                guarded.add(tactic.family)
            return candidate

        if last not in self._fallbacks:
            times = {t.tactic.removesuffix(WIDE_LABEL): t.microseconds for t in last.trials}
            timed = sorted(last.tactics, key=lambda tactic: times.get(str(tactic)) or math.inf)
            tactics = [tactic for tactic in (last.winner.tactic, *timed) if tactic.portable]
            makers = [unguarded]
            # Ordinary sizes fail a guard on a remainder, and should not pay for 64-bit indices.
            if any(_has_remainder(dim) for dim in last.winner.guard):
                first = next(filter(None, map(narrow, tactics)), None)
                makers = [narrow, unguarded] if first and first.guard else makers
            self._fallbacks[last] = [
                Choice(step, last.plan, last.point, last.sizes, tactics, make, timed=False)
                for make in makers
            ]
            for choice in self._fallbacks[last]:
                self._add(choice, choice)
        return self._fallbacks[last]

    def add_variants(self, step: OpenStep, choices: list[Choice], fallbacks: list[Choice]) -> None:
        work = step.template.work()
        for call in (choice.call for choice in choices if choice.call):
            candidate = self._own_copy(step, call)
            self.builder.add_variant(step, candidate, candidate.guard)
        for choice, following in itertools.zip_longest(choices, choices[1:]):
            candidate = self._own_winner(step, choice)
            guard = list(candidate.guard)
            if following is not None:
                if following.winner and following.winner.label == candidate.label:
                    continue
                middle = math.isqrt(size_at(work, choice.sizes) * size_at(work, following.sizes))
                guard.append(middle - work)
            self.builder.add_variant(step, candidate, guard)
        for candidate in (self._own_winner(step, fallback) for fallback in fallbacks):
            self.builder.add_variant(step, candidate, candidate.guard)

    def _own_winner(self, step: OpenStep, choice: Choice) -> Candidate:
        assert choice.winner is not None
        return choice.winner if choice.step is step else self._own_copy(step, choice.winner)

    def _own_copy(self, step: OpenStep, winner: Candidate) -> Candidate:
        """With this step's tensors as its arguments."""
        candidate = self._generate(step, winner.tactic, winner.wide)
        if [k.source for k in candidate.kernels] != [k.source for k in winner.kernels]:
            raise AssertionError(f"{step.step.name} shares a choice but not its kernel")
        candidate.kernels = winner.kernels
        return candidate

    def _generate(self, step: OpenStep, tactic: Tactic, wide: bool) -> Candidate:
        """A step's sample is often its witness too, and then its fallback."""
        if (tactic, wide) not in self._written[step]:
            self._written[step][tactic, wide] = self._write(step, tactic, wide)
        return self._written[step][tactic, wide]

    def _write(self, step: OpenStep, tactic: Tactic, wide: bool) -> Candidate:
        template, options = step.template, self.options
        if isinstance(tactic, LibraryTactic):
            library = next(
                x for x in libraries_for(template) if isinstance(tactic.call, x.call_type)
            )
            return library.candidate(tactic, self.builder)
        if not tactic.portable:
            source = next(x for x in step.sources if isinstance(tactic, x.tactic_type))
            return source.candidate(tactic, self.builder)
        tensors = (x for x in template.group.reads + template.group.stores if x.array is None)
        large = any(sym.span(x.size)[1] >= _LARGE_TENSOR for x in tensors)
        sliced = template.can_be_sliced and (large or options.memory_limit is not None)
        return generate(template, tactic, self.builder, wide or options.force_64bit_indices, sliced)

    def _choice(self, step: OpenStep, point: str, sizes: Sizes) -> Choice:
        def make(tactic: Tactic) -> Candidate | None:
            widths = (False, True) if tactic.portable else (False,)
            options = (self._generate(step, tactic, wide) for wide in widths)
            return next(
                (c for c in options if all(sym.evaluate(g, sizes) >= 0 for g in c.guard)), None
            )

        tactics = step.template.tactics(sizes)
        sample = self._generate(step, step.template.sample_of(tactics), wide=False)
        calls: list[LibraryTactic] = []
        # The other sources have 32-bit indices, and cannot run in slabs.
        if not self.options.force_64bit_indices and self.options.memory_limit is None:
            tactics = with_tactics_of(step.sources, tactics, sizes)
            calls = self._library_tactics(step, sizes) if point == "opt" else []
        key = (point, *_extents(sample, step), *tactics, *calls)
        if key not in self._choices:
            valid = are_valid(self.builder.plan, sizes)
            self._add(
                key, Choice(step, self.builder.plan, point, sizes, tactics, make, timed=valid)
            )
            self._choices[key].calls = lambda: [
                candidate
                for tactic in calls
                if is_installed(tactic.call.library) and (candidate := make(tactic))
            ]
            self._give_head_start(self._choices[key])
        return self._choices[key]

    def _give_head_start(self, choice: Choice) -> None:
        """Not to the first two steps, whose kernels change if they come to reset the status."""
        steps = self.builder.open_steps
        is_early = len(self._choices) * _STEPS_FOR_EACH_HEAD_START <= len(steps)
        if self._expect and is_early and choice.step not in steps[:2]:
            self._expect(choice)

    def _library_tactics(self, step: OpenStep, sizes: Sizes) -> list[LibraryTactic]:
        """None inside an If or a Loop, whose conditions the host would then have to read."""
        allowed = self.options.tactic_sources if self.builder.hardware.libraries else ()
        sources = [x for x in libraries_for(step.template) if x.call_type.library in allowed]
        plan, work = self.builder.plan, step.step.work
        if not (sources and work and work.multiply_adds >= _LEAST_FOR_LIBRARIES):
            return []
        if not any(step.step is outer for outer in plan.steps) or not are_valid(plan, sizes):
            return []
        return [tactic for source in sources for tactic in source.tactics(sizes)]

    def _add(self, key: Hashable, choice: Choice) -> None:
        self._choices[key] = choice
        self._new.append(choice)


def _has_remainder(dim: sym.Dim) -> bool:
    return isinstance(dim, sym.Expr) and any(atom.kind == "mod" for atom in dim.atoms)


def _extents(candidate: Candidate, step: OpenStep) -> list[Hashable]:
    """All that a candidate's code and its time depend on."""
    extents: list[Hashable] = [step.template.group.shape]
    extents += [x.shape for x in candidate.buffers if isinstance(x, Value)]
    extents += [(kernel.source, *kernel.parameters) for kernel in candidate.kernels]
    for launch in candidate.launches:
        extents += [x for x in launch.arguments if not isinstance(x, Incidental)]
        extents += launch.grid if isinstance(launch, KernelLaunch) else [launch.code]
    return extents
