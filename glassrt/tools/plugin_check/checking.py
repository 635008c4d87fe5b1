"""`glassrt plugin check`: every format, at awkward sizes, with all of a debug run's guards."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.compiler.autotune import plugin_inputs
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.autotune.plugin_workload import PluginWorkload
from glassrt.compiler.codegen.plugins.candidates import PluginCandidate, candidate_for
from glassrt.compiler.frontend.importer import ImportedModel, import_model
from glassrt.compiler.frontend.model_file import ModelLike, read_model
from glassrt.compiler.frontend.plugin_call import plugin_nodes
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.compiler.target import Target
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Runs
from glassrt.plugins.formats import Format
from glassrt.plugins.loading import PluginSet
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tensorrt import Creator
from glassrt.support.errors import PluginError, notice
from glassrt.targets import resolve_target
from glassrt.tools.debugging import reproducer
from glassrt.tools.plugin_check.cases import (
    CheckCase,
    Choices,
    cases_from_model,
    cases_from_patterns,
)

_USUAL_ARCHITECTURE = 90


@dataclass
class FormatResult:
    op_type: str
    format: str
    ran_on: str | None = None  # cuda, emulator, or cpu for a library's host function
    # Of the inputs, for each run that passed.
    shapes: list[list[list[int]]] = field(default_factory=list)
    compared_with: str | None = None
    captured: bool | None = None  # None with no GPU
    failure: str | None = None

    @property
    def summary(self) -> str:
        if self.failure:
            return "failed"
        if not self.ran_on:
            return "not run: that needs a GPU"
        facts = [f"passed at {len(self.shapes)} sizes on {self.ran_on}"]
        facts += [f"agrees with {self.compared_with}" if self.compared_with else "has no reference"]
        if self.captured is not None:
            facts.append("can be captured" if self.captured else "is not captured")
        return ", ".join(facts)


@dataclass
class Report:
    results: list[FormatResult]

    @property
    def passed(self) -> bool:
        """Nothing that could be tried here went wrong."""
        return not any(result.failure for result in self.results)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "formats": list(map(dataclasses.asdict, self.results))}

    def __str__(self) -> str:
        lines = [f"{r.op_type} {r.format}: {r.summary}" for r in self.results]
        return "\n".join(lines + [r.failure for r in self.results if r.failure])

    __repr__ = __str__


def check(
    plugin: Any,
    model: ModelLike | None = None,
    *,
    target: str = "auto",
    device: int = 0,
    sizes: Choices | None = None,
    attributes: Mapping[str, Any] | None = None,
    samples: Iterable[Mapping[str, Any]] = (),
    cache_dir: str | Path | None = None,
    reproducer_dir: str | Path | None = None,
) -> Report:
    """Runs every format of a plugin, or of all those in a file. No verdict comes from the cache.

    model: take nodes, shapes and attributes from this model, not from the plugin's declaration.
    target: cuda; or emulator, cpu or sm_NN, which compile the kernels and interpret Triton.
    sizes: for names in the shapes, the sizes to try.
    samples: real inputs for the model.
    """
    plugins = PluginSet([plugin])
    if not plugins.plugins:
        raise PluginError(
            f"{plugin} was built for TensorRT's C++ ABI; compile it as docs/plugins.md says"
        )
    samples = [samples] if isinstance(samples, Mapping) else list(samples)
    if (model is None and samples) or (model is not None and attributes):
        raise PluginError("samples go with a model, and attributes with none")
    checker = _Checker(resolve_target(target, device, cache_dir), reproducer_dir)
    with contextlib.closing(checker):
        if model is None:
            for each in plugins.plugins:
                if isinstance(each, Creator):
                    raise PluginError(
                        f"the plugin {each.op_type} does not say what inputs it takes, so checking "
                        "it needs a model"
                    )
                checker.run_all(each, cases_from_patterns(each, sizes or {}, attributes or {}))
            return Report(list(checker.results.values()))
        imported = _imported(model, plugins)
        for sample in samples:
            plugin_inputs.carry(imported.graph, imported.signature, sample, checker.visit)
        cases = list(cases_from_model(imported, sizes or {}))
        used = list(dict.fromkeys(instance.plugin for instance in plugin_nodes(imported.graph)))
        if not used:
            raise PluginError(f"the model has no node for {[p.op_type for p in plugins.plugins]}")
        for each in used:
            checker.run_all(each, (case for case in cases if case.instance.plugin is each))
    return Report(list(checker.results.values()))


def _imported(model: ModelLike, plugins: PluginSet) -> ImportedModel:
    try:
        return import_model(read_model(model), BuildOptions(), None, plugins)
    except SpecializationNeeded as needed:
        raise PluginError(
            f"the model is compiled at first use, so its nodes have no shapes yet: {needed.reason}."
            " Check the plugin without it, or use `glassrt run --debug`"
        ) from None


class _Checker:
    def __init__(self, target: Target, reproducer_dir: str | Path | None) -> None:
        self._on_gpu = target.name == "cuda"
        self._reproducer_dir = Path(reproducer_dir) if reproducer_dir else None
        if not target.architecture:
            name, architecture = f"sm_{_USUAL_ARCHITECTURE}", _USUAL_ARCHITECTURE
            target = dataclasses.replace(target, name=name, architecture=architecture)
        self._autotuner = Autotuner(dataclasses.replace(target, progress=False), level=0)
        self._runner, self.close = self._autotuner.runner, self._autotuner.close
        self.results: dict[tuple[Plugin, Format], FormatResult] = {}

    def run_all(self, plugin: Plugin, cases: Iterable[CheckCase | str]) -> None:
        obstacle = "no size fits it"
        for seed, case in enumerate(cases):
            if isinstance(case, str):
                obstacle = case
                continue
            try:
                workload = plugin_inputs.generate(
                    case.instance, case.operands, case.sizes, self._runner, seed
                )
            except plugin_inputs.NoValidInputs as reason:
                obstacle = str(reason)
                continue
            self._run(workload, case.formats)
        untried = [format for format in plugin.formats if (plugin, format) not in self.results]
        if len(untried) == len(plugin.formats):
            raise PluginError(f"the plugin {plugin.op_type} could not be checked: {obstacle}")
        for format in untried:
            notice(
                f"the format {format} of {plugin.op_type} fits none of the nodes that were tried"
            )

    def visit(self, workload: PluginWorkload) -> list[np.ndarray] | None:
        self._run(workload, workload.instance.formats_at_any_precision())
        return workload.reference(self._runner)

    def _run(self, workload: PluginWorkload, formats: list[Format]) -> None:
        instance = workload.instance
        unfit = workload.round_for(formats)
        for format in (format for format in formats if format not in unfit):
            new = FormatResult(instance.plugin.op_type, str(format))
            result = self.results.setdefault((instance.plugin, format), new)
            if result.failure:
                continue
            on_host = (
                not self._on_gpu
                and format == instance.plugin.formats[0]
                and instance.library_has(Runs.LIBRARY_HOST)
            )
            candidate = candidate_for(instance, format, Runs.LIBRARY_HOST if on_host else None)
            if problem := candidate.failure or self._autotuner.compile([candidate])[0]:
                result.failure = f"{instance.label}, as {format}: {problem}"
            elif self._on_gpu or on_host or candidate.info.runs in (Runs.TRITON, Runs.PYTHON):
                result.ran_on = "cuda" if self._on_gpu else "cpu" if on_host else "emulator"
                self._check(workload, candidate, result)
            else:
                workload.reference(self._runner)  # the reference, at least, has to run

    def _check(
        self, workload: PluginWorkload, candidate: PluginCandidate, result: FormatResult
    ) -> None:
        plugin, format = workload.instance.plugin, candidate.tactic
        outcome = workload.check(self._runner, candidate)
        if outcome.finding:
            case, lines = workload.report(self._runner, candidate, outcome.finding)
            small, target = reproducer.of_plugin(case), str(result.ran_on)
            told = reproducer.write(small, lines, target, "fp32", self._reproducer_dir)[1]
            result.failure = "\n".join(lines + told)
            return
        result.shapes.append([list(array.shape) for array in workload.arrays])
        itself = workload.oracle == str(format) or (
            result.ran_on == "cpu" and "reference" not in plugin.functions
        )
        result.compared_with = None if itself else workload.oracle
        if self._on_gpu:
            result.captured = outcome.uncapturable is None and result.captured is not False
        if outcome.uncapturable and plugin.capturable:
            result.failure = (
                f"{workload.instance.label}, as {format}, cannot be part of a CUDA graph: "
                f"{outcome.uncapturable}. Fix that, or declare capturable=False."
            )
