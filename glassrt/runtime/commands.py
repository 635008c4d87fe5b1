"""A plan made concrete for one set of sizes and addresses. All shape arithmetic happens here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from glassrt import symbolic as sym
from glassrt.plan.plan import (
    Argument,
    BufferArgument,
    CopyStep,
    HostCall,
    IfStep,
    KernelLaunch,
    KernelStep,
    Plan,
    Step,
    TensorMap,
)
from glassrt.support.dtypes import DType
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


class Placed(NamedTuple):
    """A TensorMap at its address. Its offset and strides are in elements."""

    buffer: Region | Window
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset * self.dtype.itemsize


# Takes the step, the call's arguments and the stream.
HostCode: TypeAlias = Callable[[KernelStep, Sequence[Any], int], None]


@dataclass
class BaseCommand:
    name: str
    # Arena space that is dead afterwards, for the emulator to poison.
    frees: list[Region] = field(default_factory=list, kw_only=True)
    # The earlier commands that it waits for. One with None runs alone: after all earlier commands,
    # and before all later ones. List order is always right too.
    waits: list[Command] | None = field(default=None, kw_only=True, repr=False, compare=False)


@dataclass
class Launch(BaseCommand):
    function: Any
    grid: tuple[int, ...]  # of three axes, as `threads` is
    arguments: list[Region | Window | Placed | int | float | None]
    threads: tuple[int, ...] = ()  # by default, the function's
    shared_bytes: int = 0  # by default, the function's
    read_only: Sequence[Region] = ()  # for the emulator to guard


@dataclass
class CallHost(BaseCommand):
    call: Callable[[int], None]  # takes the stream
    capturable: bool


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


Command: TypeAlias = Launch | CallHost | Copy | Clear | StridedCopy | Streamed | Branch | Loop


def commands_for(
    plan: Plan,
    sizes: Mapping[str, int],
    region_of: Callable[[int], Region],
    functions: Sequence[Any],
    status: int,
    host_code: Mapping[tuple[str, str], HostCode],
    streamed: Container[str] = (),
) -> list[Command]:
    """`host_code` is by a step's name and its call's code. A step's commands have its name.

    `streamed` names the steps that will run in slabs.
    """

    def convert(steps: list[Step]) -> list[Command]:
        commands: list[Command] = []
        ends: list[list[Command]] = []  # what a wait for each step is a wait for
        alone = False
        for step in steps:
            own = launches_of(step) if isinstance(step, KernelStep) else [command_for(step)]
            alone |= step.waits is None  # a step with no commands leaves that to the next
            waits = [x for position in step.waits or () for x in ends[position]]
            for command in own:
                command.waits, waits = None if alone else waits, [command]
            ends.append(list({id(x): x for x in waits}.values()))
            if own:
                own[-1].frees = list(map(region_of, step.frees))
                commands += own
                alone = False
        return commands

    def command_for(step: Step) -> Command:
        if isinstance(step, CopyStep):
            return Copy(step.name, region_of(step.writes[0]), region_of(step.reads[0]))
        assert not isinstance(step, KernelStep)
        condition = region_of(step.condition).address
        if isinstance(step, IfStep):
            return Branch(step.name, condition, status, *map(convert, step.blocks))
        return Loop(step.name, condition, status, convert(step.body))

    def launches_of(step: KernelStep) -> list[Command]:
        if step.plugin and not any(region_of(number).nbytes for number in step.writes):
            return []
        launches = step.variant_for(sizes, step.name in streamed).launches
        made = (call(step, x) if isinstance(x, HostCall) else launch(step, x) for x in launches)
        return [c for c in made if isinstance(c, CallHost) or min(c.grid) > 0]

    def call(step: KernelStep, call: HostCall) -> CallHost:
        code, arguments = host_code[step.name, call.code], list(map(value_of, call.arguments))
        return CallHost(step.name, functools.partial(code, step, arguments), call.capturable)

    def launch(step: KernelStep, launch: KernelLaunch) -> Launch:
        grid = (*evaluated(launch.grid), 1, 1)[:3]
        if grid[0] > _LARGEST_GRID or max(grid[1:]) > _LARGEST_GRID_SIDE:
            raise InputError(f'step "{step.name}" has the grid {grid}, more than CUDA allows')
        arguments = list(map(value_of, launch.arguments))
        threads = (*evaluated(launch.threads), 1, 1)[:3] if launch.threads else ()
        shared_bytes = sym.evaluate(launch.shared_bytes, sizes)
        made = Launch(step.name, functions[launch.kernel], grid, arguments, threads, shared_bytes)
        if step.plugin:  # a generated kernel has guards for these
            _check_ranges(step, plan.kernels[launch.kernel].parameters, arguments)
            made.read_only = [region_of(n) for n in step.reads if n not in step.writes]
        return made

    def value_of(x: Argument) -> Any:
        if isinstance(x, BufferArgument):
            return region_of(x.buffer)
        if isinstance(x, TensorMap):
            dtype, offset = plan.buffers[x.buffer].dtype, sym.evaluate(x.offset, sizes)
            shape = tuple(max(0, size) for size in evaluated(x.sizes))
            return Placed(region_of(x.buffer), dtype, offset, shape, evaluated(x.strides))
        return sym.evaluate(x, sizes) if isinstance(x, sym.Expr) else x

    def evaluated(dims: sym.Shape) -> tuple[int, ...]:
        return tuple([sym.evaluate(dim, sizes) for dim in dims])

    return convert(plan.steps)


def in_list_order(commands: list[Command]) -> list[Command]:
    for command in commands:
        command.waits = None
    return commands


def _check_ranges(step: KernelStep, kinds: list[str], arguments: list[Any]) -> None:
    for kind, value in zip(kinds, arguments):
        if kind[0] in "iu":
            lowest = -(1 << int(kind[1:]) - 1) if kind[0] == "i" else 0
            if not lowest <= value < lowest + (1 << int(kind[1:])):
                raise InputError(
                    f'step "{step.name}" would pass {value} to a kernel that takes {kind} there; '
                    "declare that parameter as tl.int64, or as long long"
                )
