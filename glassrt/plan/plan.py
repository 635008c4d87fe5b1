"""The plan: buffers, kernels and steps, with sizes as expressions over the engine's symbols."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from glassrt import symbolic as sym
from glassrt.dtypes import DType
from glassrt.plan.recipes import Recipe
from glassrt.plan.signature import Signature
from glassrt.symbolic import Dim, Expr

ALIGNMENT = 256
# Split-K kernels count arrivals in these int32 slots, and leave them at zero.
COUNTER_SLOTS = 4096
# The state's first word is 0, or FIRST_FAULT minus the number of the earliest fault.
FIRST_FAULT = 1 << 30


class Place(enum.StrEnum):
    ARENA = "arena"
    WEIGHT = "weight"
    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"  # int64 words that outlive a run: the fault status, then the device dims
    COUNTERS = "counters"


@dataclass
class Buffer:
    place: Place
    dtype: DType
    count: Dim  # elements, at the upper bound of any device dims
    position: int = 0  # among the inputs, outputs, weights or state words
    # Arena buffers that are alive at the same time and lie lower.
    above: list[int] = field(default_factory=list)

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return max(0, sym.evaluate(self.count, sizes)) * self.dtype.itemsize


@dataclass
class Kernel:
    name: str
    source: str
    # Triton's types: *fp16, i32... Any tensordesc<...> come last, and each takes five arguments:
    # a buffer, and a matrix's offset, rows, columns and row stride, in elements.
    parameters: list[str]
    warps: int
    stages: int
    dependent_launch: bool
    cubin: bytes = b""
    shared_bytes: int = 0
    launch_warps: int = 0  # the compiler may add warps of its own
    # For each tensordesc, as the compiler laid it out: element size, swizzle, box rows and columns.
    descriptors: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class BufferArgument:
    buffer: int


@dataclass
class Variant:
    """One way to run a step. It may be used when every dim of its guard is at least 0."""

    guard: list[Dim]
    kernel: int
    grid: Dim
    arguments: list[BufferArgument | Dim]
    tactic: str


@dataclass(frozen=True)
class Trial:
    """A candidate that the tuner looked at."""

    point: str  # low, opt or high
    tactic: str
    microseconds: float | None
    failure: str | None = None


@dataclass(kw_only=True)
class BaseStep:
    name: str
    nodes: list[str] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    frees: list[int] = field(default_factory=list)  # arena buffers that are dead after it

    @property
    def blocks(self) -> list[list[Step]]:
        return []


@dataclass(kw_only=True)
class KernelStep(BaseStep):
    variants: list[Variant] = field(default_factory=list)  # the last has no guard
    trials: list[Trial] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)

    def variant_for(self, sizes: Mapping[str, int]) -> Variant:
        return next(v for v in self.variants if all(sym.evaluate(g, sizes) >= 0 for g in v.guard))


@dataclass(kw_only=True)
class CopyStep(BaseStep):
    """Copies the one buffer that it reads into the one that it writes."""


@dataclass(kw_only=True)
class IfStep(BaseStep):
    condition: int
    then_steps: list[Step]
    else_steps: list[Step]

    @property
    def blocks(self) -> list[list[Step]]:
        return [self.then_steps, self.else_steps]


@dataclass(kw_only=True)
class LoopStep(BaseStep):
    condition: int
    body: list[Step]

    @property
    def blocks(self) -> list[list[Step]]:
        return [self.body]


Step: TypeAlias = KernelStep | CopyStep | IfStep | LoopStep


@dataclass(frozen=True)
class Fault:
    """Something that a kernel can report. With a capacity, `dim` needs more room than it has."""

    message: str
    capacity: Expr | None = None
    dim: Expr | None = None


@dataclass
class Plan:
    architecture: int  # 90 for sm_90
    signature: Signature
    buffers: list[Buffer] = field(default_factory=list)
    arena_order: list[int] = field(default_factory=list)  # from the lowest buffer up
    kernels: list[Kernel] = field(default_factory=list)
    weights: list[Recipe] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    device_dims: list[Expr] = field(default_factory=list)  # state words 1, 2...
    faults: list[Fault] = field(default_factory=list)

    def arena_layout(self, sizes: Mapping[str, int]) -> tuple[dict[int, int], int]:
        """Each arena buffer's offset, and the arena's size."""
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}
        for number in self.arena_order:
            buffer = self.buffers[number]
            starts[number] = max((ends[other] for other in buffer.above), default=0)
            ends[number] = starts[number] + aligned(buffer.nbytes(sizes))
        return starts, max(ends.values(), default=0)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def walk(steps: list[Step]) -> Iterator[Step]:
    """Each step, followed by the steps inside it."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)
