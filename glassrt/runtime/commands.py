"""A plan made concrete for one set of sizes and addresses. All shape arithmetic happens here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from glassrt import symbolic as sym
from glassrt.plan.plan import (
    BufferArgument,
    CopyStep,
    IfStep,
    KernelStep,
    Plan,
    PluginLaunch,
    PluginStep,
    Step,
)
from glassrt.runtime.placed import HostCode, placed_operands
from glassrt.support.errors import InputError

_LARGEST_GRID = (1 << 31) - 1
_LARGEST_GRID_SIDE = 65535  # along y and z


class Region(NamedTuple):
    address: int
    nbytes: int


class Window(NamedTuple):
    """Only a part of a buffer. A kernel gets the address at which the whole would begin."""

    address: int
    part: Region


@dataclass
class BaseCommand:
    name: str
    # Arena space that is dead afterwards, for the emulator to poison.
    frees: list[Region] = field(default_factory=list, kw_only=True)


@dataclass
class Launch(BaseCommand):
    function: Any
    grid: int
    arguments: list[Region | Window | int]


@dataclass
class PluginKernelLaunch:
    function: Any
    grid: tuple[int, ...]
    threads: tuple[int, ...]  # empty where the compiler decides
    shared_bytes: int
    arguments: list[Region | int | float]


@dataclass
class RunPlugin(BaseCommand):
    """A plugin's kernels, or a call of its host code with the stream."""

    launches: list[PluginKernelLaunch]
    inputs: list[Region]
    call: Callable[[int], None] | None = None
    capturable: bool = True


@dataclass
class Copy(BaseCommand):
    target: Region
    source: Region


@dataclass
class Clear(BaseCommand):
    region: Region


@dataclass
class StridedCopy(BaseCommand):
    """Between a caller's strided or misaligned array and the engine's own. Strides are in bytes."""

    target: int
    source: int
    itemsize: int
    shape: tuple[int, ...]
    target_strides: tuple[int, ...]
    source_strides: tuple[int, ...]


@dataclass
class SlabWork:
    launch: Launch
    fetch: list[Copy] = field(default_factory=list)  # from the host
    carry: list[Copy] = field(default_factory=list)  # from the previous slab's windows
    flush: list[Copy] = field(default_factory=list)  # to the host


@dataclass
class Streamed(BaseCommand):
    """A step in slabs. A slab's fetch and flush may overlap the launches of its neighbours."""

    slabs: list[SlabWork]
    host: Any  # the memory, which this keeps alive


@dataclass
class Branch(BaseCommand):
    """After a fault, which `status` shows, neither side runs."""

    condition: int
    status: int
    if_true: list[Command]
    if_false: list[Command]

    @property
    def blocks(self) -> list[list[Command]]:
        return [self.if_true, self.if_false]


@dataclass
class Loop(BaseCommand):
    condition: int
    status: int
    body: list[Command]

    @property
    def blocks(self) -> list[list[Command]]:
        return [self.body]


Command: TypeAlias = Launch | RunPlugin | Copy | Clear | StridedCopy | Streamed | Branch | Loop


def commands_for(
    plan: Plan,
    sizes: Mapping[str, int],
    region_of: Callable[[int], Region],
    functions: Sequence[Any],
    status: int,
    host_code: Mapping[str, HostCode],
    steps: list[Step] | None = None,
) -> list[Command]:
    """`host_code` is by the name of a step. `steps` are all of the plan's, unless given."""

    def convert(steps: list[Step]) -> list[Command]:
        commands = [command_for(step) for step in steps]
        for step, command in zip(steps, commands):
            command.frees = list(map(region_of, step.frees))
        return [c for c in commands if not isinstance(c, Launch) or c.grid > 0]

    def command_for(step: Step) -> Command:
        if isinstance(step, KernelStep):
            variant = step.variant_for(sizes)
            grid = sym.evaluate(variant.grid, sizes)
            if grid > _LARGEST_GRID:
                raise InputError(
                    f'step "{step.name}" would need {grid} blocks, more than CUDA allows'
                )
            arguments: list[Region | Window | int] = [
                region_of(a.buffer) if isinstance(a, BufferArgument) else sym.evaluate(a, sizes)
                for a in variant.arguments
            ]
            return Launch(step.name, functions[variant.kernel], grid, arguments)
        if isinstance(step, PluginStep):
            return plugin_command(step)
        if isinstance(step, CopyStep):
            return Copy(step.name, region_of(step.writes[0]), region_of(step.reads[0]))
        condition = region_of(step.condition).address
        if isinstance(step, IfStep):
            return Branch(step.name, condition, status, *map(convert, step.blocks))
        return Loop(step.name, condition, status, convert(step.body))

    def plugin_command(step: PluginStep) -> RunPlugin:
        inputs = [region_of(number) for number in step.reads if number not in step.writes]
        command = RunPlugin(step.name, [], inputs, capturable=step.capturable)
        if not any(region_of(number).nbytes for number in step.writes):
            return command
        if step.needs_host_code:
            operands = placed_operands(plan, step, sizes, lambda number: region_of(number).address)
            command.call = functools.partial(host_code[step.name], step, operands)
        launches = (plugin_launch(step, launch) for launch in step.launches)
        command.launches = [launch for launch in launches if min(launch.grid) > 0]
        return command

    def plugin_launch(step: PluginStep, launch: PluginLaunch) -> PluginKernelLaunch:
        grid, threads = (
            tuple(sym.evaluate(dim, sizes) for dim in dims)
            for dims in (launch.grid, launch.threads)
        )
        if grid[0] > _LARGEST_GRID or max(grid[1:]) > _LARGEST_GRID_SIDE:
            raise InputError(f'step "{step.name}" has the grid {grid}, more than CUDA allows')
        kinds = plan.kernels[launch.kernel].parameters
        arguments = [
            region_of(a.buffer) if isinstance(a, BufferArgument) else _scalar(step, kind, a, sizes)
            for kind, a in zip(kinds, launch.arguments)
        ]
        shared_bytes = sym.evaluate(launch.shared_bytes, sizes)
        return PluginKernelLaunch(functions[launch.kernel], grid, threads, shared_bytes, arguments)

    return convert(plan.steps if steps is None else steps)


def _scalar(
    step: PluginStep, kind: str, argument: sym.Dim | float, sizes: Mapping[str, int]
) -> int | float:
    value = argument if isinstance(argument, float) else sym.evaluate(argument, sizes)
    if kind.startswith("fp"):
        return float(value)
    if kind[0] in "iu":
        lowest = -(1 << int(kind[1:]) - 1) if kind[0] == "i" else 0
        if not lowest <= value < lowest + (1 << int(kind[1:])):
            raise InputError(
                f'step "{step.name}" would pass {value} to a kernel that takes {kind} there; '
                "declare that parameter as tl.int64, or as long long"
            )
    return value
