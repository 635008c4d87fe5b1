"""Compiles candidates, has them checked and timed, and keeps their trials in the caches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from glassrt.compiler.autotune import nvrtc
from glassrt.compiler.autotune.cache import Cache, key_of
from glassrt.compiler.autotune.compiler import KernelCompiler, usable_cores
from glassrt.compiler.autotune.finals import finalists, is_clear_win, ranking
from glassrt.compiler.autotune.search import EFFORTS, Search, longest_first, weights_of
from glassrt.compiler.autotune.tactic_workload import TacticWorkload
from glassrt.compiler.autotune.tasks import Jobs, Task, interleaved
from glassrt.compiler.autotune.workload import Workload
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.lowering.choice import Choice
from glassrt.compiler.target import Target
from glassrt.compiler.templates.libraries.source import LibraryTactic
from glassrt.plan.plan import Trial
from glassrt.runner.runner import NotRun, Runner
from glassrt.support.errors import BuildError, notice
from glassrt.support.files import default_folder
from glassrt.support.progress import Progress

# With few multiprocessors the cost model picks large tiles, which the interpreter runs fastest.
EMULATED_HARDWARE = Hardware(90, multiprocessors=1, shared_bytes=227 << 10)
# Enough to keep the cores busy. More would only hold up the later rounds of the longest searches.
_QUEUED_FOR_EACH_CORE = 2
_MOST_ATTEMPTS = 12
# A shorter step would not hide the time that the host needs to call a library.
_LEAST_FOR_LIBRARIES = 90  # microseconds in a burst


@dataclass(frozen=True)
class Card:
    """The GPU that candidates are timed on."""

    number: int
    identity: str  # model and driver
    room: int  # the most bytes that timing may take


def describe_gpu(target: Target, memory_limit: int | None = None) -> tuple[Hardware, Card | None]:
    if target.name == "emulator":
        return EMULATED_HARDWARE, None
    if target.name != "cuda":
        return _with_hopper_kernels(Hardware.typical(target.architecture)), None
    from glassrt.runtime.cuda.driver import gpu_properties

    gpu = gpu_properties(target.device)
    hardware = Hardware(gpu.architecture, gpu.multiprocessors, gpu.shared_bytes, libraries=True)
    hardware = _with_hopper_kernels(dataclasses.replace(hardware, driver=gpu.driver))
    room = min(gpu.memory_bytes, memory_limit or gpu.memory_bytes) // 2
    return hardware, Card(target.device, f"{gpu.name}, driver {gpu.driver}", room)


def _with_hopper_kernels(hardware: Hardware) -> Hardware:
    if hardware.architecture != 90:
        return hardware
    if obstacle := nvrtc.obstacle(hardware.driver):
        notice(f"large matmuls, convolutions and attentions get slower kernels, as {obstacle}")
    return dataclasses.replace(hardware, hopper_kernels=not obstacle)


class Autotuner:
    def __init__(self, target: Target, level: int, memory_limit: int | None = None) -> None:
        self.hardware, self.card = describe_gpu(target, memory_limit)
        self.level = _possible_level(level) if self.card else 0
        self.runner = Runner(self.card.number if self.card else None, target.emulator)
        folder = target.cache_folder or default_folder()
        self.compiler = KernelCompiler(self.hardware, folder)
        if self.level and self.compiler.is_cold:  # so all workers will be needed
            self.compiler.prepare()
            self.runner.prepare()
        self._interprets = target.name == "emulator"
        self._progress = Progress(target.progress)
        self._cache = Cache(folder, "timings")
        self._callers_cache = {} if target.timing_cache is None else target.timing_cache._entries
        self._trials: dict[str, list[Trial]] = {}
        self._runs: dict[str, Future[list[Trial]]] = {}
        self._runners_thread = ThreadPoolExecutor(1)

    def close(self) -> None:
        self.runner.cancelled.set()
        self._runners_thread.shutdown(cancel_futures=True)
        self.compiler.cancel()
        self.runner.close()
        self._progress.close()

    def compile(self, candidates: Sequence[Candidate]) -> list[str | None]:
        """Returns, for each, why that failed or None."""
        if self._interprets:
            return [None] * len(candidates)
        groups = [candidate.kernels for candidate in candidates]
        return self.compiler.compile(groups, self._progress.stage("Compiling"))

    def measure(
        self, workloads: Sequence[Workload], advance: Callable[[int, int], None] | None = None
    ) -> list[list[Trial]]:
        """For each, a trial of each candidate; or none, with a notice, if its data had no room."""
        keys = list(map(self._key, workloads))
        new = {key: x for key, x in zip(keys, workloads) if not self._recall(key, x)}
        self.compile([x for workload in new.values() for x in _with_helpers(workload)])
        for done, (key, workload) in enumerate(new.items(), 1):
            self._keep(key, workload, partial(self._run, workload, self._failures_of(workload)))
            if advance:
                advance(done, len(new))
        return [self._trials_of(key, workload) for key, workload in zip(keys, workloads)]

    def expect(self, choice: Choice) -> None:
        """Its first round compiles while the caller makes the other choices."""
        first = self._new_search(choice).round if choice.is_searched else None
        if first and not self._recall(self._key(first), first):
            self._start_compiling(first)

    def choose(self, choices: Sequence[Choice]) -> None:
        """Sets the winners: by timing where there is a GPU, else by the cost model's order."""
        workloads = self._search(choices)
        for workload in workloads:
            compiled = any(k.cubin for x in workload.candidates for k in x.kernels)
            if compiled and not ranking(workload.choice.trials):
                raise _no_kernel(workload.choice)
        by_choice = {workload.choice: workload for workload in workloads}
        by_choice |= self._with_libraries(workloads)
        # Last, because a card that has been under load would be slow in the bursts after it.
        finals, advance = finalists(list(by_choice), self.level), self._progress.stage("Racing")
        for done, (choice, positions) in enumerate(finals.items(), 1):
            self._race(by_choice[choice], positions)
            advance(done, len(finals))
        ranked = {choice: _settled(workload) for choice, workload in by_choice.items()}
        self._take_first_that_compiles(list(choices), ranked)
        called = {choice: choice.call for choice in choices if choice.call}
        for choice, failure in zip(called, self.compile(list(called.values()))):
            if failure:
                choice.trials.append(Trial(choice.point, called[choice].label, None, failure))
                choice.call = None

    def _search(self, choices: Sequence[Choice]) -> list[TacticWorkload]:
        """This thread writes a round's kernels, while other rounds compile and one is timed."""
        timed = [choice for choice in choices if choice.is_searched]
        if not (self.card and self.level and timed):
            return []
        weights, advance = weights_of(choices, self.hardware), self._progress.stage("Timing")

        def search_for(choice: Choice) -> Task[Search]:
            search = self._new_search(choice)
            while search.round:
                trials = yield from self._measure_in_background(search.round)
                search.record(trials, weights[choice])
            return search

        tasks = map(search_for, longest_first(timed, weights))
        searches: dict[Choice, Search] = {}
        for search in interleaved(tasks, _QUEUED_FOR_EACH_CORE * usable_cores()):
            searches[search.choice] = search
            advance(len(searches), len(timed))
        return [workload for choice in timed if (workload := searches[choice].outcome())]

    def _new_search(self, choice: Choice) -> Search:
        assert self.card is not None
        return Search(choice, EFFORTS[self.level], self.card.room)

    def _start_compiling(self, workload: Workload) -> Jobs:
        kernels = [k for x in _with_helpers(workload) for k in x.kernels]
        return [] if self._interprets else self.compiler.start(kernels)

    def _measure_in_background(self, workload: Workload) -> Task[list[Trial]]:
        key = self._key(workload)
        if not self._recall(key, workload):
            if not self._runs:  # after that, the runner is its thread's
                self.runner.prepare()
            yield self._start_compiling(workload)
            failures = self._failures_of(workload)
            if key not in self._runs:
                self._runs[key] = self._runners_thread.submit(self._run, workload, failures)
            yield [self._runs[key]]
            if key not in self._trials:
                self._keep(key, workload, self._runs[key].result)
        return self._trials_of(key, workload)

    def _with_libraries(self, workloads: list[TacticWorkload]) -> dict[Choice, TacticWorkload]:
        """Times the calls for long steps, and gives those steps' workloads with the calls added.

        They have trials of their own, so that the others' do not depend on what is installed.
        """
        with_calls = {}  # the whole workload, by the one that times only the calls
        for workload in workloads:
            choice, order = workload.choice, ranking(workload.choice.trials)
            if not order or (choice.trials[order[0]].microseconds or 0) < _LEAST_FOR_LIBRARIES:
                continue
            witnesses = [x for i in order if (x := workload.candidates[i]).tactic.portable]
            if witnesses and (calls := choice.calls()):
                whole = TacticWorkload(choice, [*workload.candidates, *calls])
                if self.card and whole.nbytes <= self.card.room:
                    with_calls[TacticWorkload(choice, [witnesses[0], *calls])] = whole
        found = {}
        measured = self.measure(list(with_calls), self._progress.stage("Timing libraries"))
        for whole, trials in zip(with_calls.values(), measured):
            if trials and trials[0].microseconds:  # else nothing has vouched for their results
                whole.choice.trials += trials[1:]
                found[whole.choice] = whole
        return found

    def _race(self, workload: TacticWorkload, positions: list[int]) -> None:
        """It has a cache entry of its own, since another model may share only the bursts."""
        key, trials = key_of("sustained", self._key(workload), positions), workload.choice.trials
        entry = self._callers_cache.get(key) or self._cache.get(key)
        if not entry:
            if any(self.compile([workload.candidates[i] for i in positions])):
                return  # the bursts were another machine's
            try:
                raced = workload.race(self.runner, {i: trials[i] for i in positions})
            except NotRun as error:
                notice(f"{error}. So its short trials decide")
                return
            entry = list(map(dataclasses.asdict, raced))
            self._cache.put(key, entry)
        self._callers_cache[key] = entry
        for position, fields in zip(positions, entry):
            trials[position] = dataclasses.replace(trials[position], sustained=fields["sustained"])

    def _key(self, workload: Workload) -> str:
        kernels = [self.compiler.key(k) for x in workload.candidates for k in x.kernels]
        return key_of(
            self.card.identity if self.card else "emulator", kernels, *workload.identity()
        )

    def _recall(self, key: str, workload: Workload) -> bool:
        """Whether its trials are known, if only from a cache."""
        if key not in self._trials and (
            entry := self._callers_cache.get(key) or self._cache.get(key)
        ):
            self._trials[key] = [workload.from_cache(Trial(**fields)) for fields in entry]
            self._callers_cache[key] = entry
        return key in self._trials

    def _trials_of(self, key: str, workload: Workload) -> list[Trial]:
        return [dataclasses.replace(trial, point=workload.point) for trial in self._trials[key]]

    def _failures_of(self, workload: Workload) -> dict[Candidate, str | None]:
        """Compiles its candidates."""
        helpers, *failures = self.compile(_with_helpers(workload))
        if helpers:
            raise BuildError(f"the kernel that checks outputs failed: {helpers}")
        return dict(zip(workload.candidates, failures))

    def _run(self, workload: Workload, failures: dict[Candidate, str | None]) -> list[Trial]:
        runnable = [candidate for candidate in workload.candidates if not failures[candidate]]
        ran = iter(workload.run(self.runner, runnable))
        return [
            Trial(workload.point, x.label, None, failures[x]) if failures[x] else next(ran)
            for x in workload.candidates
        ]

    def _keep(self, key: str, workload: Workload, run: Callable[[], list[Trial]]) -> None:
        try:
            trials = self._trials[key] = run()
        except NotRun as error:
            notice(f"{error}. So it is neither checked nor timed at its {workload.point} shape")
            trials = self._trials[key] = []
        if trials and workload.worth_keeping(trials):
            self._callers_cache[key] = list(map(dataclasses.asdict, trials))
            self._cache.put(key, self._callers_cache[key])

    def _take_first_that_compiles(
        self, choices: list[Choice], ranked: dict[Choice, list[Candidate]]
    ) -> None:
        for attempt in range(_MOST_ATTEMPTS):
            tries = []
            for choice in choices:
                timed = ranked.get(choice)
                # With nothing timed, the cost model's next choices are tried.
                options = timed[attempt:] if timed else choice.candidates(1, skip=attempt)
                if not options:
                    raise _no_kernel(choice)
                tries.append(options[0])
            for choice, candidate, failure in zip(choices, tries, self.compile(tries)):
                if failure:
                    choice.trials.append(Trial(choice.point, candidate.label, None, failure))
                else:
                    choice.winner = candidate
            choices = [choice for choice in choices if choice.winner is None]
            if not choices:
                return
        raise _no_kernel(choices[0])


def _with_helpers(workload: Workload) -> list[Candidate]:
    return [Candidate("", kernels=list(workload.helpers)), *workload.candidates]


def _settled(workload: TacticWorkload) -> list[Candidate]:
    """Our own candidates, the best first. A library's call that beats them all is noted."""
    choice, candidates = workload.choice, workload.candidates
    order = ranking(choice.trials)
    own = [i for i in order if not isinstance(candidates[i].tactic, LibraryTactic)]
    if own and own[0] != order[0] and is_clear_win(choice.trials[order[0]], choice.trials[own[0]]):
        choice.call = candidates[order[0]]
    return [candidates[i] for i in own]


def _possible_level(level: int) -> int:
    from glassrt.runtime.cuda.driver import CANNOT_TIME, can_time

    if level and not can_time():
        notice(f"building as at opt_level 0, which gives slower kernels: {CANNOT_TIME}")
        return 0
    return level


def _no_kernel(choice: Choice) -> BuildError:
    step = choice.step.step
    reasons = [f"  {trial.tactic}: {trial.failure}" for trial in choice.trials[:3]]
    return BuildError(
        "\n".join([f'no kernel works for "{step.name}" (nodes {step.nodes}):', *reasons])
    )
