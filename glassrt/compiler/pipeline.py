"""The pipeline from a model to a plan, or to the schedule that the cpu target evaluates."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.autotune.conversions import (
    with_formats,
    with_operands_in_memory,
    with_results_watched,
)
from glassrt.compiler.autotune.formats import FormatChooser, Winners
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.plugins.candidates import host_way
from glassrt.compiler.frontend.importer import ImportedModel, import_model
from glassrt.compiler.frontend.layouts import with_io_layouts
from glassrt.compiler.frontend.plugin_call import plugin_nodes
from glassrt.compiler.frontend.state import import_with_state
from glassrt.compiler.fusion import Schedule, schedule_graph
from glassrt.compiler.lowering.account import History, account_for
from glassrt.compiler.lowering.arena import plan_arena
from glassrt.compiler.lowering.branches import plan_branches, separate_counters
from glassrt.compiler.lowering.choice import Choose, Expect, preferring_choices_of
from glassrt.compiler.lowering.directions import alternate_directions
from glassrt.compiler.lowering.shared_outputs import share_output_buffers
from glassrt.compiler.lowering.spreading import spread_blocks
from glassrt.compiler.lowering.steps import PlanBuilder
from glassrt.compiler.lowering.variants import choose_variants
from glassrt.compiler.lowering.verify import verify_plan
from glassrt.compiler.passes import optimize
from glassrt.compiler.target import Target
from glassrt.ir import Graph
from glassrt.ir.origins import noting_removals
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Plan, Runs
from glassrt.plan.source import SourceModel
from glassrt.support import progress
from glassrt.support.busy_python import busy_python
from glassrt.support.errors import BuildError, notice

_EXAMINING = "Examining weights"


def replan(source: SourceModel, options: BuildOptions, target: Target, previous: Plan) -> Plan:
    """The plan for a model with other weights. It keeps the tactics, and times nothing."""
    return make_plan(source, options, target, previous=previous)


def import_for(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
    refuted: frozenset[str] = frozenset(),
) -> ImportedModel:
    if options.state:
        model = import_with_state(source, options, target.plugins, refuted)
    else:
        model = import_model(source, options, fixed, target.plugins, refuted)
    return with_io_layouts(model, options.io_layouts)


@busy_python()
def make_plan(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
    refuted: frozenset[str] = frozenset(),
    previous: Plan | None = None,
) -> Plan:
    level = 0 if previous else options.opt_level
    with contextlib.closing(Autotuner(target, level, options.memory_limit)) as autotuner:
        model = import_for(source, options, target, fixed, refuted)  # while workers start
        choose: Choose = autotuner.choose
        if previous and target.name != "emulator":
            autotuner.compiler.remember(previous.kernels)
            choose = preferring_choices_of(previous, choose)
        schedule = functools.partial(plan_schedule, options=options)
        formats = {}
        if target.plugins.used:
            chooser = FormatChooser(model, options.precisions, target, autotuner, schedule)
            formats = chooser.choose(previous)
            model = dataclasses.replace(model, graph=with_formats(model.graph, formats))
        with noting_removals() as removals:
            builder = start_plan(model, options, autotuner.hardware, formats)
        plan = finish_plan(builder, options, choose, autotuner.expect if autotuner.level else None)
        history = History(model.nodes, removals)
        plan.account = account_for(history, builder.schedule, builder.stored_values())
        return plan


def start_plan(
    model: ImportedModel, options: BuildOptions, hardware: Hardware, formats: Winners | None = None
) -> PlanBuilder:
    if options.precisions.uses_fp8 and hardware.architecture < 89:
        raise BuildError(f"sm_{hardware.architecture} has no FP8, which came with sm_89; use int8")
    if options.memory_limit:
        window = min(hardware.window_bytes, options.memory_limit // 40)
        hardware = dataclasses.replace(hardware, window_bytes=window)
    return PlanBuilder(
        plan_schedule(model.graph, options), model.signature, hardware, formats or {}
    )


def cpu_schedule(graph: Graph, options: BuildOptions) -> Schedule:
    for instance in plugin_nodes(graph):
        if host_way(instance, options.precision) is Runs.TRITON:
            notice(
                f"the plugin {instance.plugin.op_type} has no reference, "
                "so the CPU interprets its kernels, slowly"
            )
    with progress.counting_bytes(_EXAMINING):
        return schedule_graph(optimize(graph, options.precisions), options.precisions)


@progress.counting_bytes(_EXAMINING)
def plan_schedule(graph: Graph, options: BuildOptions) -> Schedule:
    graph = optimize(graph, options.precisions)
    if plugin_nodes(graph):
        graph = with_operands_in_memory(with_results_watched(graph))
    return alternate_directions(share_output_buffers(schedule_graph(graph, options.precisions)))


def finish_plan(
    builder: PlanBuilder, options: BuildOptions, choose: Choose, expect: Expect | None = None
) -> Plan:
    choose_variants(builder, choose, options, expect)
    sizes = builder.plan.signature.typical_sizes()
    # Streaming packs its own arena, in list order.
    lanes = [] if options.memory_limit else plan_branches(builder)
    if plan_arena(builder.plan, sizes):
        separate_counters(builder.plan, lanes)
    spread_blocks(builder.plan, builder.hardware)
    verify_plan(builder.plan, sizes)
    return builder.plan
