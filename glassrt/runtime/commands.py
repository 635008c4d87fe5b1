"""A plan made concrete for one set of sizes and addresses. All shape arithmetic happens here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from glassrt import symbolic as sym
from glassrt.errors import InputError
from glassrt.plan.plan import BufferArgument, CopyStep, IfStep, KernelStep, Plan, Step

_LARGEST_GRID = (1 << 31) - 1


class Region(NamedTuple):
    address: int
    nbytes: int


@dataclass
class BaseCommand:
    name: str
    # Arena space that is dead afterwards, for the emulator to poison.
    frees: list[Region] = field(default_factory=list, kw_only=True)


@dataclass
class Launch(BaseCommand):
    function: Any
    grid: int
    arguments: list[Region | int]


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


Command: TypeAlias = Launch | Copy | Clear | StridedCopy | Branch | Loop


def commands_for(
    plan: Plan,
    sizes: Mapping[str, int],
    region_of: Callable[[int], Region],
    functions: Sequence[Any],
    status: int,
) -> list[Command]:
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
            arguments = [
                region_of(a.buffer) if isinstance(a, BufferArgument) else sym.evaluate(a, sizes)
                for a in variant.arguments
            ]
            return Launch(step.name, functions[variant.kernel], grid, arguments)
        if isinstance(step, CopyStep):
            return Copy(step.name, region_of(step.writes[0]), region_of(step.reads[0]))
        condition = region_of(step.condition).address
        if isinstance(step, IfStep):
            return Branch(step.name, condition, status, *map(convert, step.blocks))
        return Loop(step.name, condition, status, convert(step.body))

    return convert(plan.steps)
