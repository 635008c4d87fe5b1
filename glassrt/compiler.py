"""The pipeline from a model to a program for one target."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from glassrt.frontend.importer import ImportedModel, import_model
from glassrt.frontend.layouts import with_io_layouts
from glassrt.fusion import schedule_graph
from glassrt.kernels.hardware import Hardware
from glassrt.lowering.arena import plan_arena
from glassrt.lowering.shared_outputs import share_output_buffers
from glassrt.lowering.steps import PlanBuilder
from glassrt.lowering.variants import Judge, choose_variants, first_candidate_wins
from glassrt.lowering.verify import verify_plan
from glassrt.options import BuildOptions
from glassrt.passes import optimize
from glassrt.plan.plan import Plan
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import PlanProgram, Program
from glassrt.runtime.target import Target
from glassrt.targets.cpu import CpuProgram
from glassrt.tuning.cache import default_folder
from glassrt.tuning.progress import Progress
from glassrt.tuning.tuner import Card, Tuner

# With few multiprocessors the cost model picks large tiles, which the interpreter runs fastest.
EMULATED_HARDWARE = Hardware(90, multiprocessors=1, shared_bytes=227 << 10)


def compile_program(
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    fixed: Mapping[str, np.ndarray] | None = None,
) -> Program:
    """Raises SpecializationNeeded if more inputs have to be `fixed`."""
    model = with_io_layouts(import_model(source, options, fixed), options.io_layouts)
    if target.name == "cpu":
        return CpuProgram(schedule_graph(optimize(model.graph), options.precision), model.signature)
    if target.name == "emulator":
        builder = start_plan(model, options, EMULATED_HARDWARE)
        return PlanProgram(finish_plan(builder, options, first_candidate_wins), source, target)

    hardware, card = _describe_gpu(target)
    builder = start_plan(model, options, hardware)
    folder = target.cache_folder or default_folder()
    with contextlib.closing(Progress(target.progress)) as progress:
        tuner = Tuner(builder.plan, hardware, card, options.opt_level, folder, progress)
        return PlanProgram(finish_plan(builder, options, tuner), source, target)


def start_plan(model: ImportedModel, options: BuildOptions, hardware: Hardware) -> PlanBuilder:
    schedule = schedule_graph(optimize(model.graph), options.precision)
    return PlanBuilder(share_output_buffers(schedule), model.signature, hardware)


def finish_plan(builder: PlanBuilder, options: BuildOptions, judge: Judge) -> Plan:
    choose_variants(builder, judge, options.force_64bit_indices)
    sizes = builder.plan.signature.typical_sizes()
    plan_arena(builder.plan, sizes)
    verify_plan(builder.plan, sizes)
    return builder.plan


def _describe_gpu(target: Target) -> tuple[Hardware, Card | None]:
    typical = Hardware.typical(target.architecture)
    if target.name != "cuda":
        return typical, None
    from glassrt.runtime.cuda.driver import gpu_properties

    gpu = gpu_properties(target.device)
    hardware = Hardware(gpu.architecture, gpu.multiprocessors, gpu.shared_bytes)
    return hardware, Card(target.device, f"{gpu.name}, driver {gpu.driver}")
