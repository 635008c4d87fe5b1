"""The plan: buffers, kernels and steps, with sizes as expressions over the engine's symbols."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from glassrt import symbolic as sym
from glassrt.plan.account import Account
from glassrt.plan.precisions import Narrowing
from glassrt.plan.recipes import Recipe
from glassrt.plan.signature import Signature
from glassrt.plan.work import Work
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Expr, Shape

ALIGNMENT = 256
# Kernels count arrivals in these int32 slots, and leave them at zero. Steps that may run side by
# side have different sets of them.
COUNTER_SLOTS = 4096
# The state's first word is 0, or FIRST_FAULT minus the number of the earliest fault.
FIRST_FAULT = 1 << 30
# Where the first step reports its faults, in a plan that resets its own status.
EARLY_STATUS = 1


class Place(enum.StrEnum):
    ARENA = "arena"
    WEIGHT = "weight"
    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"  # int64 words that outlive a run: the fault status, then the device dims
    KEPT = "kept"  # the model's own state, in the order of `State.slots`
    COUNTERS = "counters"
    ALARM = "alarm"  # an int32 that gets each fault's status too, and that no run resets
    GENERATOR = "generator"  # the context's words for random numbers; see generator.py


@dataclass
class Buffer:
    place: Place
    dtype: DType
    count: Dim  # elements, at the upper bound of any device dims
    position: int = 0  # among the inputs, outputs, weights, state words or sets of counters
    # Arena buffers that are alive at the same time and lie lower.
    above: list[int] = field(default_factory=list)
    shape: Shape | None = None  # in the order of memory; None for scratch space

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return max(0, sym.evaluate(self.count, sizes)) * self.dtype.itemsize


@dataclass(frozen=True)
class Im2col:
    """How TMA walks an image, by its spatial axes: the windows' corners, and their strides."""

    lower: tuple[int, ...]  # the first corner
    upper: tuple[int, ...]  # the last that a corner may be, counted from the last pixel
    strides: tuple[int, ...]


@dataclass(frozen=True)
class TmaTile:
    """What TMA copies through a tensor map, and how that lies in shared memory."""

    itemsize: int
    swizzle: int  # a CUtensorMapSwizzle: 0 for none, and 1, 2 or 3 for 32, 64 or 128 bytes
    box: tuple[int, ...]  # in elements, the innermost axis last
    im2col: Im2col | None = None  # the box is then pixels by channels


@dataclass
class Kernel:
    """Compiling sets `cubin`, `entry` and `launch_warps`; for Triton also the next two fields."""

    name: str
    source: str
    # In Triton's spelling: *fp16, i32, fp32... A TensorMap goes to a tensordesc<...> in Triton,
    # and to a tensormap in CUDA C++, which is a __grid_constant__ structure of 128 bytes.
    parameters: list[str]
    warps: int
    stages: int = 1
    dependent_launch: bool = False  # whether it waits for the kernel before it by itself
    language: str = "triton"  # or cuda, or ptx
    cubin: bytes = b""
    entry: str = ""  # its name in the cubin, if that is another
    launch_warps: int = 0  # Triton may add warps of its own
    shared_bytes: int = 0  # dynamic
    tma_tiles: list[TmaTile] = field(default_factory=list)  # one for each tensor map
    options: list[str] = field(default_factory=list)  # for NVRTC
    constants: dict[str, Any] = field(default_factory=dict)  # Triton's constexpr parameters
    multiples_of_16: list[int] = field(default_factory=list)  # positions of integer parameters
    # For a plugin's kernel: from each line of `source` on, the file and line that it came from.
    origins: list[tuple[int, str, int]] = field(default_factory=list)
    # Whether it asks for the largest carveout, so that the next kernel finds room beside it.
    prefers_shared_memory: bool = False
    # Whether each block wants a multiprocessor. Warps beyond its own idle, and only take room.
    spreads: bool = False
    registers: int = 0  # of each thread; compiling sets it for a kernel that spreads

    @property
    def from_plugin(self) -> bool:
        return bool(self.origins)


@dataclass(frozen=True)
class BufferArgument:
    """The address of a buffer's first element."""

    buffer: int


@dataclass(frozen=True)
class TensorMap:
    """A strided view of a buffer, in elements. A kernel gets it as a CUtensorMap.

    For a kernel it has 1 to 5 axes, of which the last has a stride of 1.
    """

    buffer: int
    offset: Dim
    sizes: Shape
    strides: Shape


# None is a null pointer, or a tensor that is left out.
Argument: TypeAlias = BufferArgument | TensorMap | Dim | float | None
Numbers: TypeAlias = Mapping[int, int] | Sequence[int]


@dataclass
class KernelLaunch:
    kernel: int
    grid: Shape  # of 1 to 3 axes
    arguments: list[Argument]
    threads: Shape = ()  # by default, the kernel's warps
    shared_bytes: Dim = 0  # by default, the kernel's

    def renumbered(self, kernels: Numbers, buffers: Numbers) -> KernelLaunch:
        arguments = _renumbered(self.arguments, buffers)
        return replace(self, kernel=kernels[self.kernel], arguments=arguments)


@dataclass
class HostCall:
    """A call of code that no engine file holds, with the stream to put its work in."""

    code: str  # one of Runs, or a LibraryCall's
    arguments: list[Argument]
    capturable: bool = True

    def renumbered(self, kernels: Numbers, buffers: Numbers) -> HostCall:
        return replace(self, arguments=_renumbered(self.arguments, buffers))


Launch: TypeAlias = KernelLaunch | HostCall


def _renumbered(arguments: list[Argument], buffers: Numbers) -> list[Argument]:
    return [
        replace(x, buffer=buffers[x.buffer]) if isinstance(x, BufferArgument | TensorMap) else x
        for x in arguments
    ]


@dataclass(frozen=True)
class Access:
    """The elements of a buffer that a kernel may touch, in terms of its tile and its lanes."""

    buffer: int
    offsets: tuple[Dim, ...]
    repeated: bool  # it reads each of them many times


@dataclass(frozen=True)
class Slicing:
    """A kernel's work is a row of tiles, and a launch can take any range of them."""

    tile: Dim
    tiles: Dim
    argument: int  # the position of the first tile; the end follows it
    accesses: tuple[Access, ...]


@dataclass
class Variant:
    """One way to run a step. It may be used when every dim of its guard is at least 0."""

    guard: list[Dim]
    tactic: str
    launches: list[Launch]  # in order
    slicing: Slicing | None = None  # of a variant that is one kernel

    @property
    def calls_host(self) -> bool:
        return any(isinstance(x, HostCall) for x in self.launches)

    @property
    def kernels(self) -> list[int]:
        return [x.kernel for x in self.launches if isinstance(x, KernelLaunch)]

    @property
    def buffers(self) -> list[int]:
        arguments = (x for launch in self.launches for x in launch.arguments)
        return [x.buffer for x in arguments if isinstance(x, BufferArgument | TensorMap)]


@dataclass(frozen=True)
class Trial:
    """A candidate that the autotuner looked at."""

    point: str  # low, opt or high
    tactic: str
    microseconds: float | None  # in a short burst
    failure: str | None = None
    uncapturable: str | None = None  # why its host code cannot be part of a CUDA graph
    sustained: float | None = None  # microseconds at the power limit, for a finalist


@dataclass(frozen=True)
class Operand:
    """A tensor as a plugin sees it. An optional one that the node leaves out has no buffer."""

    name: str
    role: str  # input, output or workspace
    tensor: str  # its name in the model
    buffer: int | None
    shape: Shape = ()  # in the model's order of axes
    layout: str = "linear"
    known: bool = False  # whether the plugin could see its elements at build time


@dataclass(frozen=True)
class TensorAttribute:
    dtype: DType
    shape: tuple[int, ...]
    data: bytes


class Runs(enum.StrEnum):
    """What a plugin's step runs. All but the kernels is host code, which no engine file holds."""

    TRITON = "triton"
    CUDA = "cuda"
    PYTHON = "python"
    LIBRARY = "library"
    LIBRARY_HOST = "library on the host"
    LIBRARY_SAMPLE = "library's generator"
    REFERENCE = "reference"


@dataclass(kw_only=True)
class PluginInfo:
    """The plugin that a step comes from, as its host code, reports and reproducers need it."""

    op_type: str
    domain: str
    runs: str  # one of Runs
    format: str
    file: str  # where the plugin came from, for people
    operands: list[Operand]
    attributes: dict[str, Any]
    library_digest: str = ""
    checked_on: str | None = None  # the target that ran it during the build


@dataclass(kw_only=True)
class BaseStep:
    name: str
    nodes: list[str] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    frees: list[int] = field(default_factory=list)  # arena buffers that are dead after it
    work: Work | None = None
    # The positions, in its own list, of the earlier steps that must end before it starts, and so
    # must all that those wait for. None stands for all earlier steps.
    waits: list[int] | None = None

    @property
    def blocks(self) -> list[list[Step]]:
        return []


@dataclass(kw_only=True)
class KernelStep(BaseStep):
    variants: list[Variant] = field(default_factory=list)  # the last has no guard
    trials: list[Trial] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    plugin: PluginInfo | None = None
    commits: bool = False  # whether it makes the run's new state the context's

    @property
    def host_calls(self) -> list[HostCall]:
        return [x for variant in self.variants for x in variant.launches if isinstance(x, HostCall)]

    def variant_for(self, sizes: Mapping[str, int], streaming: bool = False) -> Variant:
        """For `streaming`, one that can run in slabs goes first."""
        variants = (
            sorted(self.variants, key=lambda v: not v.slicing) if streaming else self.variants
        )
        return next(v for v in variants if all(sym.evaluate(g, sizes) >= 0 for g in v.guard))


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
    narrowing: Narrowing | None = None  # that overflowed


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
    # Whether the first step clears the status that the last run left. It cannot report into the
    # word that it clears, so it uses EARLY_STATUS, which the second step empties into the status.
    resets_status: bool = False
    outdated: bool = False  # its kernels are those of plan format 2, with that release's faults
    account: Account | None = field(default=None, compare=False)

    @property
    def state_words(self) -> int:
        return 1 + len(self.device_dims) + self.resets_status

    @property
    def counter_slots(self) -> int:
        sets = (b.position for b in self.buffers if b.place is Place.COUNTERS)
        return COUNTER_SLOTS * (1 + max(sets, default=0))

    @property
    def stops_at_fault(self) -> bool:
        return bool(self.device_dims or self.signature.state) or any(
            step.blocks for step in self.steps
        )

    @property
    def weight_bytes(self) -> int:
        return sum(b.nbytes({}) for b in self.buffers if b.place is Place.WEIGHT)

    def buffer_name(self, number: int) -> str:
        """The model's name for an input or an output. Fusion leaves the others without one."""
        buffer, signature = self.buffers[number], self.signature
        specs = {Place.INPUT: signature.inputs, Place.OUTPUT: signature.outputs}.get(buffer.place)
        if buffer.place is Place.KEPT:
            return signature.state.name_of(buffer.position)
        if specs:
            return specs[buffer.position].name
        return f"{'value' if buffer.place is Place.ARENA else buffer.place} {number}"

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


def memory_order(layout: str, rank: int) -> tuple[int, ...]:
    """The axes, from the outermost in memory to the innermost."""
    return (0, *range(2, rank), 1) if layout == "channels_last" else tuple(range(rank))


def strides_of(shape: Shape, layout: str) -> Shape:
    """In elements."""
    order = memory_order(layout, len(shape))
    inner = {axis: order[place + 1 :] for place, axis in enumerate(order)}
    return tuple(sym.product(shape[other] for other in inner[a]) for a in range(len(shape)))


def walk(steps: list[Step]) -> Iterator[Step]:
    """Each step, followed by the steps inside it."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)


def blocks_of(plan: Plan) -> list[list[Step]]:
    """Its own list of steps, and each that is nested in one of them."""
    return [plan.steps, *(block for step in walk(plan.steps) for block in step.blocks)]
