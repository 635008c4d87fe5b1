"""The pipeline from a model to a program for one target."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np

from glassrt.compiler.autotune.cache import default_folder
from glassrt.compiler.autotune.progress import Progress
from glassrt.compiler.autotune.tuner import Card, Tuner
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.frontend.importer import ImportedModel, import_model
from glassrt.compiler.frontend.layouts import with_io_layouts
from glassrt.compiler.fusion import Schedule, schedule_graph
from glassrt.compiler.lowering.arena import plan_arena
from glassrt.compiler.lowering.shared_outputs import share_output_buffers
from glassrt.compiler.lowering.steps import PlanBuilder
from glassrt.compiler.lowering.variants import (
    Judge,
    choose_variants,
    first_candidate_wins,
    preferring_choices_of,
)
from glassrt.compiler.lowering.verify import verify_plan
from glassrt.compiler.passes import optimize
from glassrt.ir import Graph
from glassrt.ir.ops.plugin import PluginCall
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Plan
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import PlanProgram, Program
from glassrt.runtime.target import Target
from glassrt.support.errors import BuildError, notice
from glassrt.targets.cpu import CpuProgram

# With few multiprocessors the cost model picks large tiles, which the interpreter runs fastest.
EMULATED_HARDWARE = Hardware(90, multiprocessors=1, shared_bytes=227 << 10)


def compile_program(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
) -> Program:
    """Raises SpecializationNeeded if more inputs have to be `fixed`."""
    model = import_for(source, options, target, fixed)
    if target.name == "cpu":
        if target.plugins.used:
            from glassrt.plugins.choosing import plugin_nodes
            from glassrt.plugins.on_host import announce_host_way

            for use in plugin_nodes(model.graph):
                announce_host_way(use, options.precision)
        graph = optimize(model.graph, options.precisions)
        return CpuProgram(schedule_graph(graph, options.precisions), model.signature)
    return PlanProgram(_make_plan(model, options, target), source, target, options.memory_limit)


def replan(source: SourceModel, options: BuildOptions, target: Target, previous: Plan) -> Plan:
    """The plan for a model with other weights. It keeps the tactics, and times nothing."""
    return _make_plan(import_for(source, options, target), options, target, previous)


def import_for(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
) -> ImportedModel:
    return with_io_layouts(import_model(source, options, fixed, target.plugins), options.io_layouts)


def _make_plan(
    model: ImportedModel, options: BuildOptions, target: Target, previous: Plan | None = None
) -> Plan:
    hardware, card = describe_gpu(target, options.memory_limit)
    if target.plugins.used:
        from glassrt.plugins.choosing import FormatChooser

        chooser = FormatChooser(
            model.graph,
            model.signature,
            options,
            target,
            hardware,
            card,
            lambda graph: plan_schedule(graph, options),
        )
        model = dataclasses.replace(model, graph=chooser.choose(previous))
    builder = start_plan(model, options, hardware)
    if target.name == "emulator":
        return finish_plan(builder, options, first_candidate_wins)

    folder = target.cache_folder or default_folder()
    level = 0 if previous else _possible_level(options.opt_level, card)
    with contextlib.closing(Progress(target.progress)) as progress:
        tuner = Tuner(builder.plan, hardware, card, level, folder, progress, target.timing_cache)
        if previous is None:
            return finish_plan(builder, options, tuner)
        tuner.reuse(previous.kernels)
        return finish_plan(builder, options, preferring_choices_of(previous, tuner))


def _possible_level(level: int, card: Card | None) -> int:
    if card and level:
        from glassrt.runtime.cuda.driver import CANNOT_TIME, can_time

        if not can_time():
            notice(f"building as at opt_level 0, which gives slower kernels: {CANNOT_TIME}")
            return 0
    return level


def start_plan(model: ImportedModel, options: BuildOptions, hardware: Hardware) -> PlanBuilder:
    if options.precisions.uses_fp8 and hardware.architecture < 89:
        raise BuildError(f"sm_{hardware.architecture} has no FP8, which came with sm_89; use int8")
    if options.memory_limit:
        window = min(hardware.window_bytes, options.memory_limit // 40)
        hardware = dataclasses.replace(hardware, window_bytes=window)
    return PlanBuilder(plan_schedule(model.graph, options), model.signature, hardware)


def plan_schedule(graph: Graph, options: BuildOptions) -> Schedule:
    graph = optimize(graph, options.precisions)
    if any(isinstance(node.op, PluginCall) for node in graph.all_nodes()):
        from glassrt.plugins.conversions import with_operands_in_memory

        graph = with_operands_in_memory(graph)
    return share_output_buffers(schedule_graph(graph, options.precisions))


def finish_plan(builder: PlanBuilder, options: BuildOptions, judge: Judge) -> Plan:
    choose_variants(builder, judge, options)
    sizes = builder.plan.signature.typical_sizes()
    plan_arena(builder.plan, sizes)
    verify_plan(builder.plan, sizes)
    return builder.plan


def describe_gpu(target: Target, memory_limit: int | None = None) -> tuple[Hardware, Card | None]:
    if target.name == "emulator":
        return EMULATED_HARDWARE, None
    if target.name != "cuda":
        return Hardware.typical(target.architecture), None
    from glassrt.runtime.cuda.driver import gpu_properties

    gpu = gpu_properties(target.device)
    hardware = Hardware(gpu.architecture, gpu.multiprocessors, gpu.shared_bytes)
    room = min(gpu.memory_bytes, memory_limit or gpu.memory_bytes) // 2
    return hardware, Card(target.device, f"{gpu.name}, driver {gpu.driver}", room)
