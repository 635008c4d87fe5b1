"""Gives each plugin's node the format that works and costs least, conversions counted."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.autotune import plugin_inputs
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.autotune.conversions import (
    estimated_microseconds,
    moving_microseconds,
    with_formats,
)
from glassrt.compiler.autotune.plugin_workload import PluginWorkload, kind_of
from glassrt.compiler.codegen.plugins.candidates import (
    PluginCandidate,
    candidate_for,
    host_way,
    interpretable,
    reference_code,
)
from glassrt.compiler.frontend.importer import ImportedModel
from glassrt.compiler.frontend.plugin_call import PluginInstance, plugin_nodes
from glassrt.compiler.frontend.tensorrt_plugins import NodePlugin
from glassrt.compiler.fusion import Schedule
from glassrt.compiler.target import Target
from glassrt.ir import Graph
from glassrt.plan.plan import HostCall, KernelStep, Plan, Runs, Trial, walk
from glassrt.plan.precisions import Precisions
from glassrt.plugins.formats import Format
from glassrt.runner.findings import Finding, Kind
from glassrt.runtime.nvinfer import CLEARS_OUTPUTS
from glassrt.support.errors import PluginError, notice

Winners = dict[PluginInstance, PluginCandidate]


class FormatChooser:
    def __init__(
        self,
        model: ImportedModel,
        precisions: Precisions,
        target: Target,
        autotuner: Autotuner,
        schedule: Callable[[Graph], Schedule],
    ) -> None:
        self._model, self._precisions, self._target = model, precisions, target
        self._autotuner, self._schedule = autotuner, schedule
        self._nodes = plugin_nodes(model.graph)
        self._candidates: dict[PluginInstance, list[PluginCandidate]] = {}
        self._trials: dict[PluginCandidate, Trial] = {}  # of those that ran, or failed before
        self._hangs: dict[tuple[str, Format], Trial] = {}  # by op type

    def choose(self, previous: Plan | None) -> Winners:
        """A refit keeps the `previous` formats, and what was found of them."""
        steps = (x for x in walk(previous.steps if previous else []) if isinstance(x, KernelStep))
        by_name = {(x.plugin.op_type, x.nodes[0]): x for x in steps if x.plugin}
        before = {x: by_name.get((x.plugin.op_type, x.node)) for x in self._nodes}
        self._candidates = {x: self._candidates_for(x, before[x]) for x in self._nodes}
        everyone = [candidate for own in self._candidates.values() for candidate in own]
        for candidate, failure in zip(everyone, self._autotuner.compile(everyone)):
            if failure := failure or candidate.failure:
                self._trials[candidate] = Trial("opt", candidate.label, None, failure)
        for instance in self._nodes:
            if not self._working(instance):
                raise self._none_left(instance, [])
        if previous is None:
            if self._target.plugins.check:
                self._check()
            self._warn_of_dropped()
        winners = self._cheapest()
        for instance, winner in winners.items():
            self._finish(winner, before[instance])
        return winners

    def _candidates_for(
        self, instance: PluginInstance, old: KernelStep | None
    ) -> list[PluginCandidate]:
        precisions, plugin = self._precisions, instance.plugin
        formats = instance.formats(precisions.default)
        wide = [format for format in formats if not instance.narrows_to_fp16(format)]
        if wide and precisions.wants_wide_format(instance.node):
            formats = wide
        formats = [x for x in formats if old and str(x) == old.variants[0].tactic] or formats
        if self._target.name == "emulator":
            candidates = interpretable(instance, formats)
        else:
            candidates = [candidate_for(instance, format) for format in formats]
        # With no wider format to try, an overflow cannot be told from a true infinity.
        asked = precisions.override_for([instance.node]) == "fp16"
        for candidate in candidates:
            candidate.watched = bool(wide) and precisions.watches_overflow and not asked
        if candidates:
            return candidates
        runs = host_way(instance, self._precisions.default)
        notice(f"the emulator runs only Triton, so for {plugin.op_type} it runs the {runs}")
        format = formats[0] if runs is Runs.REFERENCE else plugin.formats[0]
        only = candidate_for(instance, format, runs)
        self._target.plugins.keep_reference_code(instance.node, only.info, reference_code(instance))
        return [only]

    def _failure(self, candidate: PluginCandidate) -> str | None:
        return self._trials[candidate].failure if candidate in self._trials else None

    def _working(self, instance: PluginInstance) -> list[PluginCandidate]:
        return [x for x in self._candidates[instance] if not self._failure(x)]

    def _runnable(self, instance: PluginInstance) -> list[PluginCandidate]:
        on_gpu = self._autotuner.card is not None
        anywhere = (Runs.TRITON, Runs.PYTHON)
        if instance.plugin.why_unchecked:
            return []
        return [x for x in self._working(instance) if on_gpu or x.info.runs in anywhere]

    def _check(self) -> None:
        if self._target.name not in ("cuda", "emulator"):
            names = ", ".join(dict.fromkeys(x.plugin.op_type for x in self._nodes))
            notice(f"with no GPU to run them on, these plugins are unchecked: {names}")
            return
        model, runner = self._model, self._autotuner.runner
        waiting: set[PluginInstance] = set()
        reasons = {x.plugin.op_type: x.plugin.why_unchecked for x in self._nodes}
        for op_type in filter(reasons.get, reasons):
            notice(f"the plugin {op_type} is unchecked: {reasons[op_type]}")

        def visit(workload: PluginWorkload) -> list[np.ndarray] | None:
            """Checks a node when the sample first reaches it, and computes its outputs."""
            if workload.instance in waiting:
                waiting.remove(workload.instance)
                self._measure(workload)
            if not waiting or workload.instance.plugin.why_unchecked:
                return None
            working = self._working(workload.instance)[0]
            return workload.reference(runner) or workload.results(runner, working)

        runnable = list(filter(self._runnable, self._nodes))
        samples = self._target.plugins.samples if runnable else []
        for sample in plugin_inputs.fitting(samples, model.signature):
            waiting.update(self._nodes)
            plugin_inputs.carry(model.graph, model.signature, sample, visit)
        sizes = model.signature.typical_sizes()
        for instance in runnable:
            if self._working(instance)[0] not in self._trials:
                try:
                    operands = self._nodes[instance].inputs
                    self._measure(plugin_inputs.generate(instance, operands, sizes, runner))
                except plugin_inputs.NoValidInputs as reason:
                    notice(f"{instance.label} is unchecked: {reason}")
        runner.close()  # which frees its guarded memory

    def _measure(self, workload: PluginWorkload) -> None:
        """Runs each format that has not failed yet. Raises if that leaves none."""
        instance, op_type = workload.instance, workload.instance.plugin.op_type
        unfit = workload.round_for([x.tactic for x in self._runnable(instance)])
        for x in self._runnable(instance):
            if x.tactic in unfit:
                self._trials[x] = Trial("opt", x.label, None, unfit[x.tactic])
            elif (op_type, x.tactic) in self._hangs:
                self._trials[x] = self._hangs[op_type, x.tactic]
        workload.candidates, workload.timed = self._runnable(instance), self._autotuner.level > 0
        workload.has_hung = any(other == op_type for other, _ in self._hangs)
        (trials,) = self._autotuner.measure([workload]) if workload.candidates else [[]]
        if isinstance(instance.plugin, NodePlugin):
            trials = self._with_outputs_cleared(workload, trials)
        for candidate, trial in zip(workload.candidates, trials):
            if trial.failure or candidate not in self._trials:
                self._trials[candidate] = trial
            if kind_of(trial) == Kind.HANG:
                self._hangs[op_type, candidate.tactic] = trial
        if not self._working(instance):
            raise self._none_left(instance, self._report(workload))

    def _with_outputs_cleared(self, workload: PluginWorkload, trials: list[Trial]) -> list[Trial]:
        """TensorRT lets a plugin leave a part of an output alone, as many detectors do."""
        found = dict(zip(workload.candidates, trials))
        if partial := [x for x, trial in found.items() if kind_of(trial) == Kind.UNWRITTEN]:
            detail = str(found[partial[0]].failure).partition(": ")[2]
            notice(f"{workload.instance.label} has its outputs cleared before each run: {detail}")
            for candidate in partial:
                candidate.info.attributes[CLEARS_OUTPUTS] = 1
            again = dataclasses.replace(workload, candidates=partial)
            found |= zip(partial, self._autotuner.measure([again])[0])
        return list(found.values())

    def _report(self, workload: PluginWorkload) -> list[str]:
        """Of one failure, found again. Only a build that fails anyway pays for its source line."""
        runner = self._autotuner.runner
        for x in sorted(workload.candidates, key=lambda x: kind_of(self._trials[x]) == Kind.HANG):
            kind, _, detail = str(self._failure(x)).partition(": ")
            again = None if kind == Kind.HANG else workload.check(runner, x).finding
            lines = workload.report(runner, x, again or Finding(kind, detail))[1]
            return [*lines, "`glassrt run --debug` on the model writes a reproducer."]
        return []

    def _none_left(self, instance: PluginInstance, report: list[str]) -> PluginError:
        lines = [f"{instance.label}: no format of the plugin is left ({instance.plugin.file})"]
        lines += [f"  {x.label}: {self._failure(x)}" for x in self._candidates[instance]]
        return PluginError("\n".join(lines + report))

    def _warn_of_dropped(self) -> None:
        nodes: dict[tuple[str, str, str], list[str]] = {}
        for instance, own in self._candidates.items():
            for x in own:
                if failure := self._failure(x):
                    nodes.setdefault((x.info.op_type, x.label, failure), []).append(instance.node)
        for (op_type, format, failure), names in nodes.items():
            more = f" and {len(names) - 1} more" if names[1:] else ""
            notice(
                f'the plugin {op_type}, at the node "{names[0]}"{more}: '
                f"dropped the format {format}. {failure}"
            )

    def _cheapest(self) -> Winners:
        """Equal nodes are decided together, one set after another, in the whole fused graph."""
        working = {instance: self._working(instance) for instance in self._nodes}
        winners = {instance: own[0] for instance, own in working.items()}
        alike: dict[Hashable, list[PluginInstance]] = {}
        for instance, own in working.items():
            types = tuple((x.dtype, x.dims) for x in instance.given)
            key = instance.plugin.op_type, types, tuple(x.tactic for x in own)
            alike.setdefault(key, []).append(instance)
        for group in alike.values():
            rivals = [dict(zip(group, column)) for column in zip(*map(working.__getitem__, group))]
            around = [self._around(winners | x, group) for x in rivals] if rivals[1:] else [0.0]
            extra = [(time - min(around)) / len(group) for time in around]
            own_times = [np.mean(list(map(self._own_time, x.values()))) for x in rivals]
            winners |= rivals[int(np.argmin(np.add(extra, own_times)))]
            for instance in group:
                conversions = dict(zip(working[instance], extra))
                winners[instance].trials = [
                    self._with_conversions(x, conversions.get(x, 0.0))
                    for x in self._candidates[instance]
                ]
        return winners

    def _around(self, winners: Winners, group: Sequence[PluginInstance]) -> float:
        schedule = self._schedule(with_formats(self._model.graph, winners))
        return estimated_microseconds(schedule, self._autotuner.hardware, set(group))

    def _own_time(self, candidate: PluginCandidate) -> float:
        if candidate in self._trials and (time := self._trials[candidate].microseconds):
            return time
        nbytes = sum(sym.hint(sym.product(x.dims)) * x.dtype.itemsize for x in candidate.buffers)
        return moving_microseconds(nbytes, self._autotuner.hardware)

    def _with_conversions(self, candidate: PluginCandidate, extra: float) -> Trial:
        trial = self._trials.get(candidate) or Trial("opt", candidate.label, None)
        more = f", with {extra:.1f} us of conversions" if extra >= 0.05 else ""
        time = trial.microseconds and round(trial.microseconds + extra, 2)
        return dataclasses.replace(trial, tactic=trial.tactic + more, microseconds=time)

    def _finish(self, winner: PluginCandidate, old: KernelStep | None) -> None:
        calls = [launch for launch in winner.launches if isinstance(launch, HostCall)]
        if old and old.plugin:
            winner.trials, winner.info.checked_on = old.trials, old.plugin.checked_on
            if CLEARS_OUTPUTS in old.plugin.attributes:
                winner.info.attributes[CLEARS_OUTPUTS] = 1
            for call, old_call in zip(calls, old.host_calls):
                call.capturable = old_call.capturable
        elif trial := self._trials.get(winner):
            winner.info.checked_on = self._target.name
            for call in calls:
                if trial.uncapturable and call.capturable:
                    call.capturable = False
                    notice(
                        f"{winner.instance.label} cannot be part of a CUDA graph, so each run "
                        f"waits for the GPU before and after it: {trial.uncapturable}"
                    )
