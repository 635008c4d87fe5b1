"""Decides which of a plugin's formats work at each of its nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from glassrt import symbolic as sym
from glassrt.compiler.autotune.cache import Cache, key_of
from glassrt.plan.plan import Plan, Runs
from glassrt.plugins.errors import PluginError
from glassrt.plugins.formats import Format
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.use import Use, step_of
from glassrt.plugins.vetting import Verdict, Vetter, Workload, digest_of
from glassrt.plugins.workloads import round_for
from glassrt.support.errors import notice
from glassrt.tools.debugging.examiner import chosen_deadline
from glassrt.tools.debugging.findings import Kind

# Once a plugin has hung, its other formats get this share of the deadline, if one already works.
_SECOND_HANG = 0.2


@dataclass(eq=False)
class Entry:
    """One format at one node."""

    format: Format
    plan: Plan
    verdict: Verdict = field(default_factory=Verdict)
    checked: bool = False


class Contest:
    def __init__(self, gpu: int | None, identity: str, timed: bool, cache_folder: Path) -> None:
        """With no GPU, the emulator runs what it can."""
        self.vetter = Vetter(gpu)
        self._gpu, self._identity, self._timed = gpu, identity, timed
        self._cache = Cache(cache_folder, "plugins")
        self._verdicts: dict[str, Verdict] = {}
        self._hangs: dict[tuple[Plugin, Format], Verdict] = {}

    def close(self) -> None:
        self.vetter.close()

    def can_run(self, entry: Entry) -> bool:
        return self._gpu is not None or step_of(entry.plan).runs == Runs.TRITON

    def hold(self, workload: Workload, entries: Sequence[Entry]) -> None:
        """Runs each entry that has not failed yet. Raises if that leaves none."""
        running = [e for e in entries if not e.verdict.failure and self.can_run(e)]
        unfit = round_for(workload, [entry.format for entry in running])
        if running and "reference" in workload.use.plugin.functions:
            self.vetter.work_out_expected(workload)
        # A Python reference has no file to identify it by, so its results stand for it.
        rivals = [_code_of(entry, workload) for entry in running]
        data = digest_of([*workload.arrays, *(workload.expected or ())])
        keys = [
            key_of(self._identity, self._timed, chosen_deadline(), data, rivals, i)
            for i in range(len(running))
        ]
        for position, (entry, key) in enumerate(zip(running, keys)):
            if entry.format in unfit:
                verdict = Verdict(unfit[entry.format])
            else:
                passed = [other for other in running[:position] if not other.verdict.failure]
                verdict = self._verdict(workload, entry, key, passed)
            if verdict.failure or not entry.checked:
                entry.verdict, entry.checked = verdict, True
        if all(entry.verdict.failure for entry in entries):
            self._locate(workload, running)
            raise none_left(workload.use, entries)

    def _verdict(
        self, workload: Workload, entry: Entry, key: str, passed: Sequence[Entry]
    ) -> Verdict:
        plugin = workload.use.plugin
        if (plugin, entry.format) in self._hangs:
            return self._hangs[plugin, entry.format]
        if key not in self._verdicts and (cached := self._cache.get(key)):
            self._verdicts[key] = verdict = Verdict(**cached)
            if verdict.failure:
                verdict.failure += " (remembered in the cache)"
        if key not in self._verdicts:
            self.vetter.work_out_expected(workload)
            if passed and workload.expected is None:  # its verdict came from the cache
                workload.expected = self.vetter.run(workload, passed[0].plan)
                workload.oracle = str(passed[0].format)
            hung = passed and any(other is plugin for other, _ in self._hangs)
            deadline = chosen_deadline() * (_SECOND_HANG if hung else 1)
            verdict = self.vetter.vet(
                workload, entry.format, entry.plan, self._timed, deadline=deadline
            )
            self._verdicts[key] = verdict
            if verdict.kind != Kind.FAULT:  # that may be the machine's, such as a lack of memory
                self._cache.put(key, dataclasses.asdict(verdict))
        if self._verdicts[key].kind == Kind.HANG:
            self._hangs[plugin, entry.format] = self._verdicts[key]
        return self._verdicts[key]

    def _locate(self, workload: Workload, entries: Sequence[Entry]) -> None:
        """The source line costs seconds on a GPU, so only a build that fails anyway pays for it."""
        for entry in [e for e in entries if e.verdict.kind not in (None, Kind.HANG)][:1]:
            again = self.vetter.vet(workload, entry.format, entry.plan, locate=True)
            entry.verdict = again if again.failure else entry.verdict


def none_left(use: Use, entries: Sequence[Entry]) -> PluginError:
    lines = [f"{use.label}: no format of the plugin is left ({use.plugin.file})"]
    lines += [f"  {entry.format}: {entry.verdict.failure}" for entry in entries]
    if details := next((entry.verdict.details for entry in entries if entry.verdict.details), []):
        lines += [*details, "`glassrt run --debug` on the model writes a reproducer."]
    return PluginError("\n".join(lines))


def warn_of_dropped(entries: dict[Use, list[Entry]]) -> None:
    nodes: dict[tuple[str, Format, str], list[str]] = {}
    for use, own in entries.items():
        for entry in own:
            if entry.verdict.failure:
                key = (use.plugin.op_type, entry.format, entry.verdict.failure)
                nodes.setdefault(key, []).append(use.node)
    for (op_type, format, failure), names in nodes.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notice(
            f'the plugin {op_type}, at the node "{names[0]}"{more}: '
            f"dropped the format {format}. {failure}"
        )


def _code_of(entry: Entry, workload: Workload) -> list[object]:
    """All that decides what the entry does, and how it is judged."""
    plan, step = entry.plan, step_of(entry.plan)
    shapes = [
        [sym.evaluate(dim, workload.sizes) for dim in buffer.shape or ()] for buffer in plan.buffers
    ]
    library = workload.use.library
    sizes = sorted(workload.sizes.items())
    plain = [repr(part) for part in (plan.kernels, step.launches, step.attributes, sizes)]
    return [step.format, shapes, plain, library and library.digest, workload.use.plugin.tolerance]
