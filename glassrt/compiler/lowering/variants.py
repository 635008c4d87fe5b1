"""Gives each step its guarded variants: the best kernel for small, typical and large sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import WIDE_LABEL, Candidate
from glassrt.compiler.codegen.generate import generate
from glassrt.compiler.codegen.template import Tactic, size_at
from glassrt.compiler.codegen.writer import FaultStatus
from glassrt.compiler.lowering.skipped_norms import SkippableNorm, best_time, skippable_norms
from glassrt.compiler.lowering.steps import OpenStep, PlanBuilder
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.compiler.templates.libraries.source import LibraryTactic
from glassrt.compiler.templates.normed_operand import NORMED_LABEL, NormedOperandTemplate
from glassrt.compiler.templates.sources import libraries_for, with_tactics_of
from glassrt.ir import Value
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import KernelLaunch, KernelStep, Plan, Trial, walk
from glassrt.plan.signature import Signature, Sizes
from glassrt.runtime.libraries.calls import is_installed

# A point nearer than this to the typical one, in work, gets no variant of its own.
_DISTINCT_WORK = 1.5
# Without a memory limit, steps whose tensors cannot have this many elements are never streamed.
_LARGE_TENSOR = 1 << 26
# With fewer multiply-adds, a step is too short for a library on any card.
_LEAST_FOR_LIBRARIES = 1 << 28
_NORMED_POINT = "few rows"


@dataclass(eq=False)
class Choice:
    """The choice of a candidate for one step at one set of sizes. Equal steps share it."""

    step: OpenStep
    plan: Plan
    point: str
    sizes: Sizes
    tactics: list[Tactic]
    make: Callable[[Tactic], Candidate | None]  # None if the tactic cannot serve here
    timed: bool = True
    uses: int = 0  # how many steps share it
    winner: Candidate | None = None
    trials: list[Trial] = field(default_factory=list)
    # Calls of libraries. One that wins goes before `winner`, which runs where it cannot.
    calls: Callable[[], list[Candidate]] = list
    call: Candidate | None = None

    def candidates(self, count: int, skip: int = 0) -> list[Candidate]:
        return list(
            itertools.islice(filter(None, map(self.make, self.tactics)), skip, skip + count)
        )


# Sets the winner of each.
Choose: TypeAlias = Callable[[Sequence[Choice]], None]
Entries: TypeAlias = dict[OpenStep, list[Choice]]  # each step's choices, by rising work


def preferring_choices_of(previous: Plan, choose: Choose) -> Choose:
    """Puts the tactic that the same step had before first, and keeps the trials behind it."""
    steps = {step.name: step for step in walk(previous.steps) if isinstance(step, KernelStep)}
    steps = {name: step for name, step in steps.items() if not step.plugin}

    def prefer(choices: Sequence[Choice]) -> None:
        for choice in choices:
            if old := steps.get(choice.step.step.name):
                if (best := old.variant_for(choice.sizes)).calls_host:
                    choice.call = next((x for x in choice.calls() if x.label == best.tactic), None)
                normed = isinstance(choice.step.template, NormedOperandTemplate)
                kept = [x for x in old.variants if x.launches and not x.calls_host]
                kept = [x for x in kept if normed or NORMED_LABEL not in x.tactic]
                own = replace(old, variants=kept)
                label = own.variant_for(choice.sizes).tactic.removesuffix(WIDE_LABEL)
                choice.tactics.sort(key=lambda tactic: str(tactic) != label)
                choice.trials = [trial for trial in old.trials if trial.point == choice.point]
        choose(choices)

    return prefer


def choose_variants(builder: PlanBuilder, choose: Choose, options: BuildOptions) -> None:
    variants = _Variants(builder, options)
    points = _tuning_points(builder.plan.signature)
    for step in builder.open_steps:
        if isinstance(step.template, AttentionTemplate):  # a decoder, whatever its profile says
            points["low"] |= {x.key: 1 for x in step.template.tokens if x.high is None}
    entries = {step: variants.choices_for(step, points) for step in builder.open_steps}
    # Only writing the kernels shows whether any can report a fault.
    changed = builder.let_steps_reset_status()
    variants.drop_choices_of(changed)
    for step, choices in entries.items():
        if any(choice.step in changed for choice in choices):
            entries[step] = variants.choices_for(step, points)
    for choice in itertools.chain(*entries.values()):
        choice.uses += 1
    choose(variants.take_new_choices())

    fallbacks, defers_wide = {}, _defers_wide_kernels(builder.plan, options)
    for step, choices in entries.items():
        last = choices[-1].winner
        if last is None or (defers_wide and last.only_size_guarded):
            continue
        if last.guard or not last.tactic.portable:
            fallbacks[step] = variants.fallback_for(step, choices[-1])
    norms = {norm: variants.choices_with(norm, entries) for norm in skippable_norms(builder)}
    choose(variants.take_new_choices())

    for step, choices in entries.items():
        step.step.trials = [trial for choice in choices for trial in choice.trials]
        variants.add_variants(step, choices, fallbacks.get(step))
    for norm, normed in norms.items():
        variants.skip_if_faster(norm, normed, entries)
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


def _tuning_points(signature: Signature) -> dict[str, Sizes]:
    typical = signature.typical_sizes()
    low, high = dict(typical), dict(typical)
    for symbol in signature.shape_symbols:
        if isinstance(symbol.high, int):
            low[symbol.key], high[symbol.key] = (
                max(symbol.low or 0, min(1, symbol.hint)),
                symbol.high,
            )
    for symbol in sym.symbols_in(*(length.after for length in signature.state.lengths)):
        if symbol in signature.shape_symbols and symbol.high is None:  # one token at a time
            low[symbol.key] = 1
    return {"low": low, "opt": typical, "high": high}


class _Variants:
    def __init__(self, builder: PlanBuilder, options: BuildOptions) -> None:
        self.builder = builder
        self.options = options
        self._choices: dict[Hashable, Choice] = {}
        self._new: list[Choice] = []

    def take_new_choices(self) -> list[Choice]:
        new, self._new = self._new, []
        return new

    def drop_choices_of(self, steps: Sequence[OpenStep]) -> None:
        self._choices = {key: c for key, c in self._choices.items() if c.step not in steps}
        self._new = [choice for choice in self._new if choice.step not in steps]

    def choices_for(self, step: OpenStep, points: dict[str, Sizes]) -> list[Choice]:
        points = {name: dict(x) for name, x in step.template.tuning_points(points).items()}
        work = {name: size_at(step.template.work(), sizes) for name, sizes in points.items()}
        wanted = {
            "low": work["low"] * _DISTINCT_WORK < work["opt"],
            "opt": True,
            "high": work["opt"] * _DISTINCT_WORK < work["high"],
        }
        names = [name for name in wanted if wanted[name]]
        if "long" in points and all(_differ(work["long"], work[name]) for name in names):
            names = sorted([*names, "long"], key=work.__getitem__)
        return [self._choice(step, name, points[name]) for name in names]

    def choices_with(self, norm: SkippableNorm, entries: Entries) -> dict[OpenStep, Choice]:
        """For its readers with the norm inlined, at their least sizes; or none, if one has none."""
        for reader, normed in norm.readers.items():
            plain, template = entries[reader][0], normed.template
            assert plain.winner and isinstance(template, NormedOperandTemplate)
            if not template.tactics(plain.sizes):
                return {}
            if not (best_time(plain.trials) or template.takes(plain.winner.tactic, plain.sizes)):
                return {}
        return {
            reader: self._choice(normed, _NORMED_POINT, entries[reader][0].sizes)
            for reader, normed in norm.readers.items()
        }

    def skip_if_faster(
        self, norm: SkippableNorm, normed: dict[OpenStep, Choice], entries: Entries
    ) -> None:
        """Every program repeats the norm's work, which a very large matrix may not repay."""
        for reader, choice in normed.items():
            reader.step.trials += choice.trials
        apart = [best_time(entries[step][0].trials) or 0 for step in (norm.norm, *normed)]
        together = [best_time(choice.trials) or 0 for choice in normed.values()]
        if not normed or (all(apart) and sum(together) > sum(apart)):
            return
        winners = {norm.readers[x]: self._own_winner(norm.readers[x], c) for x, c in normed.items()}
        # A streamed step takes a variant that can run in slabs, which must not be a plain one.
        if any(step.step.variants[-1].slicing and not x.tiles for step, x in winners.items()):
            return
        guard = []
        for step, candidate in winners.items():
            self.builder.add_variant(step, candidate, candidate.guard)
            step.step.variants.insert(0, step.step.variants.pop())
            guard += candidate.guard
        norm.skip_under(guard)

    def fallback_for(self, step: OpenStep, last: Choice) -> Choice:
        """A Triton kernel, for streaming and for whatever the tuned variants' guards leave over."""
        assert last.winner is not None

        guarded: set[Hashable] = set()

        def make(tactic: Tactic) -> Candidate | None:
            if tactic.family in guarded:
                return None
            options = (self._generate(step, tactic, wide) for wide in (False, True))
            if (candidate := next((c for c in options if not c.guard), None)) is None:
                guarded.add(tactic.family)
            return candidate

        key = ("fallback", last)
        if key not in self._choices:
            times = {t.tactic.removesuffix(WIDE_LABEL): t.microseconds for t in last.trials}
            timed = sorted(last.tactics, key=lambda tactic: times.get(str(tactic)) or math.inf)
            tactics = [tactic for tactic in (last.winner.tactic, *timed) if tactic.portable]
            self._add(
                key, Choice(step, last.plan, last.point, last.sizes, tactics, make, timed=False)
            )
        return self._choices[key]

    def add_variants(self, step: OpenStep, choices: list[Choice], fallback: Choice | None) -> None:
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
        if fallback is not None:
            self.builder.add_variant(step, self._own_winner(step, fallback), [])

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
            valid = _are_valid(self.builder.plan, sizes)
            self._add(
                key, Choice(step, self.builder.plan, point, sizes, tactics, make, timed=valid)
            )
            self._choices[key].calls = lambda: [
                candidate
                for tactic in calls
                if is_installed(tactic.call.library) and (candidate := make(tactic))
            ]
        return self._choices[key]

    def _library_tactics(self, step: OpenStep, sizes: Sizes) -> list[LibraryTactic]:
        """None inside an If or a Loop, whose conditions the host would then have to read."""
        allowed = self.options.tactic_sources if self.builder.hardware.libraries else ()
        sources = [x for x in libraries_for(step.template) if x.call_type.library in allowed]
        plan, work = self.builder.plan, step.step.work
        if not (sources and work and work.multiply_adds >= _LEAST_FOR_LIBRARIES):
            return []
        if not any(step.step is outer for outer in plan.steps) or not _are_valid(plan, sizes):
            return []
        return [tactic for source in sources for tactic in source.tactics(sizes)]

    def _add(self, key: Hashable, choice: Choice) -> None:
        self._choices[key] = choice
        self._new.append(choice)


def _differ(a: int, b: int) -> bool:
    return min(a, b) * _DISTINCT_WORK < max(a, b)


def _are_valid(plan: Plan, sizes: Sizes) -> bool:
    """Sizes that were guessed need not fit each other."""
    state = plan.signature.state  # is timed when it is full
    lengths = {str(x.symbol): sym.evaluate(sym.upper_bound(x.symbol), sizes) for x in state.lengths}
    return (
        all(sym.evaluate(r.left - r.right, sizes) == 0 for r in plan.signature.requirements)
        and all(sym.evaluate(x.holds, sizes | lengths) for x in state.conditions)
        and min(lengths.values(), default=0) >= 0
    )


def _extents(candidate: Candidate, step: OpenStep) -> list[Hashable]:
    """All that a candidate's code and its time depend on."""
    extents: list[Hashable] = [step.template.group.shape]
    extents += [x.shape for x in candidate.buffers if isinstance(x, Value)]
    extents += [(kernel.source, *kernel.parameters) for kernel in candidate.kernels]
    for launch in candidate.launches:
        extents += [x for x in launch.arguments if not isinstance(x, FaultStatus)]
        extents += launch.grid if isinstance(launch, KernelLaunch) else [launch.code]
    return extents
