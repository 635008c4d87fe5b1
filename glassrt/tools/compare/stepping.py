"""Runs an engine one step at a time, and gives what each step really stored."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.evaluator import Evaluator, PreparedSchedule
from glassrt.compiler.fusion import Group, Schedule
from glassrt.ir import Value
from glassrt.plan.plan import KernelStep, Plan
from glassrt.plan.signature import Sizes
from glassrt.runtime.executor import PlanExecutor
from glassrt.runtime.program import PlanProgram, RunSettings

Stored = dict[Value, np.ndarray]


class Stepped(NamedTuple):
    name: str
    group: Group
    read: Stored  # without the weights
    written: Stored
    sizes: Sizes


def cpu_steps(
    program: PreparedSchedule, inputs: Sequence[np.ndarray], sizes: Sizes
) -> Generator[Stepped, None, None]:
    executor, schedule = Evaluator(program), program.schedule
    executor.sizes = sizes = dict(sizes)
    stored = dict(zip(schedule.graph.inputs, inputs))
    for group in schedule.groups:
        read = {value: stored[value] for value in group.reads if value.array is None}
        written = executor.run_group(group, schedule, stored)
        stored.update(written)
        yield Stepped(program.names[group], group, read, written, sizes)


def plan_steps(
    program: PlanProgram, schedule: Schedule, inputs: Sequence[np.ndarray], sizes: Sizes
) -> Generator[Stepped, None, None]:
    """`schedule` is the one that the plan was made from: it says what the buffers hold."""
    executor = program.executor(RunSettings(graphs=False))
    assert isinstance(executor, PlanExecutor)
    executor.plan = _without_skipping(program.plan)
    try:
        addresses = executor.stage(inputs, sizes)
        region_of = executor.regions(sizes, addresses)
        commands = defaultdict(list)
        for command in executor.commands(sizes, addresses):
            commands[command.name].append(dataclasses.replace(command, frees=[]))
        executor.last_sizes = sizes
        stored = dict(zip(schedule.graph.inputs, inputs))
        for step, group in zip(program.plan.steps, schedule.groups, strict=True):
            read = {value: stored[value] for value in group.reads if value.array is None}
            executor.device.execute(commands[step.name])
            now = executor.result_sizes()
            written = {
                value: executor.device.download(
                    region_of(number).address,
                    schedule.storage(value),
                    [max(0, sym.evaluate(dim, now)) for dim in value.shape],
                )
                for value, number in zip(group.stores, step.writes)
            }
            stored.update(written)
            yield Stepped(step.name, group, read, written, now)
    finally:
        executor.close()


def _without_skipping(plan: Plan) -> Plan:
    """A norm stores its result even where its readers compute it, to hold them against it."""
    steps = [
        dataclasses.replace(step, variants=[x for x in step.variants if x.launches])
        if isinstance(step, KernelStep) and not step.plugin
        else step
        for step in plan.steps
    ]
    return dataclasses.replace(plan, steps=steps)
