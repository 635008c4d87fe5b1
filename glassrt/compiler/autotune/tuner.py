"""Picks each contest's winner: by timing where there is a GPU, else by the cost model's order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassrt.compiler.autotune.cache import Cache, key_of
from glassrt.compiler.autotune.compiler import KernelCompiler
from glassrt.compiler.autotune.digest import digest_kernel
from glassrt.compiler.autotune.process import WorkerFailure
from glassrt.compiler.autotune.progress import Progress
from glassrt.compiler.autotune.timer import Timer, Workload
from glassrt.compiler.codegen.generate import Candidate
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.fusion import Kind
from glassrt.compiler.lowering.variants import Contest
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.plan import Kernel, Plan, Trial
from glassrt.support.errors import BuildError, notice

# How many candidates are timed for a tensor-core step, by optimization level. Others get half.
CANDIDATES = (1, 4, 8, 14, 28, 64)
_SLAB_BYTES = 512 << 20  # well beyond any L2
_MOST_ATTEMPTS = 12


@dataclass(frozen=True)
class Card:
    """The GPU that candidates are timed on."""

    number: int
    identity: str  # model and driver
    room: int = 4 << 30  # the most bytes that timing may take


@dataclass
class _Race:
    workload: Workload
    candidates: list[Candidate]
    key: str
    trials: list[Trial] | None

    def entry(self) -> list[dict[str, Any]]:
        """What a cache keeps; nothing, if no candidate ran."""
        trials = self.trials or []
        ran = any(trial.microseconds is not None for trial in trials)
        return [dataclasses.asdict(trial) for trial in trials if ran]


class Tuner:
    def __init__(
        self,
        plan: Plan,
        hardware: Hardware,
        card: Card | None,
        level: int,
        cache_folder: Path,
        progress: Progress,
        timing_cache: TimingCache | None = None,
    ) -> None:
        self._plan = plan
        self._card = card if level > 0 else None
        self._level = level
        self._progress = progress
        self._compiler = KernelCompiler(hardware, cache_folder)
        self._timings = Cache(cache_folder, "timings")
        self._callers_timings = {} if timing_cache is None else timing_cache._entries

    def reuse(self, kernels: Sequence[Kernel]) -> None:
        """These need no compiling."""
        self._compiler.remember(kernels)

    def __call__(self, contests: Sequence[Contest]) -> None:
        races = [race for contest in contests if (race := self._race(contest))]
        self._time([race for race in races if race.trials is None])
        timed = {race.workload.contest: race for race in races if race.trials is not None}
        ranked = {contest: self._by_time(race) for contest, race in timed.items()}
        self._callers_timings.update({r.key: r.entry() for r in timed.values() if r.entry()})
        self._take_first_that_compiles(list(contests), ranked)

    def _race(self, contest: Contest) -> _Race | None:
        if self._card is None or not contest.timed or len(contest.tactics) == 1:
            return None
        heavy = contest.step.template.group.kind is Kind.ANCHOR
        candidates = contest.candidates(CANDIDATES[self._level] // (1 if heavy else 2))
        workload = Workload(contest, self._plan)
        launches = [workload.launch_of(candidate) for candidate in candidates]
        slab = min(_SLAB_BYTES, self._card.room // 2)
        if workload.nbytes > 2 * slab and all(candidate.tiles for candidate in candidates):
            workload = Workload(contest, self._plan, slab / workload.nbytes)
            launches = [workload.launch_of(candidate) for candidate in candidates]
        if workload.nbytes > self._card.room or min(launch["grid"] for launch in launches) <= 0:
            return None
        kernels = [self._compiler.key(candidate.kernel) for candidate in candidates]
        key = key_of(self._card.identity, kernels, launches, workload.buffers)
        cached = self._callers_timings.get(key) or self._timings.get(key)
        trials = cached and [Trial(**entry | {"point": contest.point}) for entry in cached]
        return _Race(workload, candidates, key, trials)

    def _time(self, races: list[_Race]) -> None:
        if not races or self._card is None:
            return
        types = {dtype for race in races for dtype in race.workload.output_types}
        digests = {dtype: digest_kernel(dtype) for dtype in sorted(types, key=str)}
        kernels = [candidate.kernel for race in races for candidate in race.candidates]
        outcomes = self._compiler.compile(
            [*kernels, *digests.values()], self._progress.stage("Compiling")
        )
        for failure in filter(None, outcomes[len(kernels) :]):
            raise BuildError(f"the kernel that checks outputs {failure}")
        failures = iter(outcomes)
        advance = self._progress.stage("Timing")
        timer = Timer(self._card.number, digests)
        try:
            for done, race in enumerate(races, 1):
                self._run(race, [next(failures) for _ in race.candidates], timer)
                advance(done, len(races))
        finally:
            timer.close()

    def _run(self, race: _Race, failures: list[str | None], timer: Timer) -> None:
        contest = race.workload.contest
        runnable = [
            candidate for candidate, failure in zip(race.candidates, failures) if not failure
        ]
        try:
            timed = iter(timer.trials(race.workload, runnable))
        except WorkerFailure as failure:
            name = contest.step.step.name
            notice(f'step "{name}" was not timed at its {contest.point} shape: {failure}')
            return
        race.trials = [
            Trial(contest.point, candidate.label, None, failure) if failure else next(timed)
            for candidate, failure in zip(race.candidates, failures)
        ]
        if race.entry():
            self._timings.put(race.key, race.entry())

    def _by_time(self, race: _Race) -> list[Candidate]:
        contest = race.workload.contest
        contest.trials = race.trials or []
        times = [
            (t.microseconds, i) for i, t in enumerate(contest.trials) if t.microseconds is not None
        ]
        if not times and any(candidate.kernel.cubin for candidate in race.candidates):
            raise self._no_kernel(contest)
        return [race.candidates[i] for _, i in sorted(times)]

    def _take_first_that_compiles(
        self, contests: list[Contest], ranked: dict[Contest, list[Candidate]]
    ) -> None:
        for attempt in range(_MOST_ATTEMPTS):
            tries = {}
            for contest in contests:
                timed = ranked.get(contest)
                # With nothing timed, the cost model's next choices are tried.
                options = timed[attempt:] if timed else contest.candidates(1, skip=attempt)
                if not options:
                    raise self._no_kernel(contest)
                tries[contest] = options[0]
            kernels = [candidate.kernel for candidate in tries.values()]
            failures = self._compiler.compile(kernels, self._progress.stage("Compiling"))
            for (contest, candidate), failure in zip(tries.items(), failures):
                if failure:
                    contest.trials.append(Trial(contest.point, candidate.label, None, failure))
                else:
                    contest.winner = candidate
            contests = [contest for contest in contests if contest.winner is None]
            if not contests:
                return
        raise self._no_kernel(contests[0])

    @staticmethod
    def _no_kernel(contest: Contest) -> BuildError:
        step = contest.step.step
        reasons = [f"  {trial.tactic}: {trial.failure}" for trial in contest.trials[:3]]
        return BuildError(
            "\n".join([f'no kernel works for "{step.name}" (nodes {step.nodes}):', *reasons])
        )
