"""Gives each plugin's node the format that works and costs least, conversions counted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from glassrt.compiler.autotune.cache import default_folder, toolchain
from glassrt.compiler.autotune.tuner import Card
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.fusion import Schedule
from glassrt.ir import Graph, Node
from glassrt.ir.ops.plugin import PluginCall
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Plan, PluginStep, Runs, Trial, walk
from glassrt.plan.signature import Signature
from glassrt.plugins import on_host, workloads
from glassrt.plugins.compiling import PluginCompiler
from glassrt.plugins.contest import Contest, Entry, none_left, warn_of_dropped
from glassrt.plugins.conversions import estimated_microseconds, moving_microseconds, with_formats
from glassrt.plugins.use import Use, step_of
from glassrt.plugins.vetting import Verdict, Workload
from glassrt.runtime.target import Target
from glassrt.support.errors import notice

Entries = dict[Use, list[Entry]]


def plugin_nodes(graph: Graph) -> dict[Use, Node]:
    return {node.op.use: node for node in graph.all_nodes() if isinstance(node.op, PluginCall)}


@dataclass
class FormatChooser:
    graph: Graph
    signature: Signature
    options: BuildOptions
    target: Target
    hardware: Hardware
    card: Card | None
    schedule: Callable[[Graph], Schedule]

    def choose(self, previous: Plan | None) -> Graph:
        """The graph with its plugins in their formats. A refit keeps the `previous` ones."""
        nodes = plugin_nodes(self.graph)
        before = _steps_by_node(previous)
        entries = {
            use: self._entries(use, before.get((use.plugin.op_type, use.node))) for use in nodes
        }
        self._compile(entries)
        if previous is None:
            self._check(entries, nodes)
            warn_of_dropped(entries)
        winners = self._cheapest(entries)
        for use, entry in winners.items():
            step = step_of(entry.plan)
            if old := before.get((use.plugin.op_type, use.node)):
                step.trials, step.checked_on, step.capturable = (
                    old.trials,
                    old.checked_on,
                    old.capturable,
                )
                continue
            step.checked_on = self.target.name if entry.checked else None
            if entry.verdict.uncapturable and step.capturable:
                step.capturable = False
                notice(
                    f"{use.label} cannot be part of a CUDA graph, so each run waits for the GPU "
                    f"before and after it: {entry.verdict.uncapturable}"
                )
        return with_formats(self.graph, {use: entry.plan for use, entry in winners.items()})

    def _entries(self, use: Use, old: PluginStep | None) -> list[Entry]:
        formats = use.formats(self.options.precision)
        if self.options.precisions.wants_wide_format(use.node):
            formats = [format for format in formats if not use.narrows_to_fp16(format)] or formats
        formats = [f for f in formats if old and str(f) == old.format] or formats
        launches = "launch" in use.plugin.functions
        if self.target.name != "emulator" or launches:
            entries = [Entry(format, use.plan(format)) for format in formats]
            if self.target.name != "emulator":
                return entries
            if interpretable := [e for e in entries if step_of(e.plan).runs == Runs.TRITON]:
                return interpretable
        runs = on_host.host_way(use, self.options.precision)
        notice(f"the emulator runs only Triton, so for {use.plugin.op_type} it runs the {runs}")
        format = formats[0] if runs is Runs.REFERENCE else use.plugin.formats[0]
        plan = use.plan(format, runs)
        self.target.plugins.keep_reference_code(step_of(plan), on_host.reference_code(use))
        return [Entry(format, plan)]

    def _compile(self, entries: Entries) -> None:
        if self.target.name == "emulator":
            return
        folder = self.target.cache_folder or default_folder()
        with contextlib.closing(PluginCompiler(self.hardware, folder)) as compiler:
            for use, own in entries.items():
                for entry in own:
                    entry.verdict = Verdict(compiler.compile(entry.plan))
                if all(entry.verdict.failure for entry in own):
                    raise none_left(use, own)

    def _check(self, entries: Entries, nodes: dict[Use, Node]) -> None:
        if not self.target.plugins.check:
            return
        if self.card is None and self.target.name != "emulator":
            names = ", ".join(dict.fromkeys(use.plugin.op_type for use in entries))
            notice(f"with no GPU to run them on, these plugins are unchecked: {names}")
            return
        contest = Contest(
            self.card.number if self.card else None,
            self.card.identity if self.card else f"emulator, {toolchain()}",
            timed=self.options.opt_level > 0,
            cache_folder=self.target.cache_folder or default_folder(),
        )
        runnable = {use: own for use, own in entries.items() if any(map(contest.can_run, own))}
        with contextlib.closing(contest):
            samples = self.target.plugins.samples if runnable else []
            for sample in workloads.fitting(samples, self.signature):
                workloads.carry(self.graph, self.signature, sample, _Visitor(contest, entries))
            sizes = self.signature.typical_sizes()
            for use, own in runnable.items():
                if any(entry.checked for entry in own):
                    continue
                try:
                    contest.hold(
                        workloads.generate(use, nodes[use].inputs, sizes, contest.vetter), own
                    )
                except workloads.NoValidInputs as reason:
                    notice(f"{use.label} is unchecked: {reason}")

    def _cheapest(self, entries: Entries) -> dict[Use, Entry]:
        """Equal nodes are decided together, one set after another, in the whole fused graph."""
        working = {use: [e for e in own if not e.verdict.failure] for use, own in entries.items()}
        winners = {use: own[0] for use, own in working.items()}
        alike: dict[Hashable, list[Use]] = {}
        for use, own in working.items():
            types = tuple((x.dtype, x.dims) for x in use.given)
            alike.setdefault((use.plugin, types, tuple(e.format for e in own)), []).append(use)
        for uses in alike.values():
            rivals = [dict(zip(uses, column)) for column in zip(*(working[use] for use in uses))]
            around = (
                [self._time_around(winners | rival, uses) for rival in rivals]
                if rivals[1:]
                else [0.0]
            )
            extra = [(time - min(around)) / len(uses) for time in around]
            totals = [
                more + np.mean(list(map(self._own_time, rival.values())))
                for more, rival in zip(extra, rivals)
            ]
            winners |= rivals[int(np.argmin(totals))]
            for use in uses:
                step_of(winners[use].plan).trials = _trials(
                    entries[use], dict(zip(working[use], extra))
                )
        return winners

    def _time_around(self, choices: dict[Use, Entry], uses: Sequence[Use]) -> float:
        graph = with_formats(self.graph, {use: entry.plan for use, entry in choices.items()})
        return estimated_microseconds(self.schedule(graph), self.hardware, set(uses))

    def _own_time(self, entry: Entry) -> float:
        if entry.verdict.microseconds is not None:
            return entry.verdict.microseconds
        sizes = self.signature.typical_sizes()
        return moving_microseconds(sum(b.nbytes(sizes) for b in entry.plan.buffers), self.hardware)


class _Visitor:
    """Holds each node's contest when a sample first reaches it, and computes its outputs."""

    def __init__(self, contest: Contest, entries: Entries) -> None:
        self._contest, self._entries = contest, entries
        self._waiting = set(entries)

    def __call__(self, workload: Workload) -> list[np.ndarray] | None:
        own, vetter = self._entries[workload.use], self._contest.vetter
        if workload.use in self._waiting:
            self._waiting.remove(workload.use)
            self._contest.hold(workload, own)
        if not self._waiting:
            return None
        vetter.work_out_expected(workload)
        working = next(entry for entry in own if not entry.verdict.failure)
        return workload.expected or vetter.run(workload, working.plan)


def _steps_by_node(plan: Plan | None) -> dict[tuple[str, str], PluginStep]:
    steps = walk(plan.steps) if plan else ()
    return {(s.op_type, s.nodes[0]): s for s in steps if isinstance(s, PluginStep)}


def _trials(entries: Sequence[Entry], conversions: dict[Entry, float]) -> list[Trial]:
    trials = []
    for entry in entries:
        extra, own = conversions.get(entry, 0.0), entry.verdict.microseconds
        tactic = f"{entry.format}" + (
            f", with {extra:.1f} us of conversions" if extra >= 0.05 else ""
        )
        trials.append(Trial("opt", tactic, own and round(own + extra, 2), entry.verdict.failure))
    return trials
