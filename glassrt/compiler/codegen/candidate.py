"""One way to run a step, from any source, before it has a place in a plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from glassrt.compiler.codegen.tile_accesses import TileAccesses
from glassrt.plan.plan import Argument, BufferArgument, Kernel, KernelLaunch, Launch
from glassrt.symbolic import Dim, Shape

WIDE_LABEL = ", 64-bit"


@dataclass(eq=False)
class Candidate:
    """Its launches refer to its own kernels and buffers, by position."""

    tactic: Any  # a template's Tactic, or a plugin's Format
    guard: list[Dim] = field(default_factory=list)  # each must be at least 0
    wide: bool = False
    only_size_guarded: bool = False  # its guard asks only that indices fit 32 bits
    tiles: TileAccesses | None = None
    launches: list[Launch] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)  # each a Value, a Scratch or a plugin's Tensor

    @property
    def label(self) -> str:
        return f"{self.tactic}{WIDE_LABEL}" if self.wide else str(self.tactic)

    def buffer(self, target: Any) -> int:
        if target not in self.buffers:
            self.buffers.append(target)
        return self.buffers.index(target)

    def pointer(self, target: Any) -> BufferArgument:
        return BufferArgument(self.buffer(target))

    def launch(
        self,
        kernel: Kernel,
        grid: Shape,
        arguments: list[Argument],
        threads: Shape = (),
        shared_bytes: Dim = 0,
    ) -> None:
        launch = KernelLaunch(len(self.kernels), grid, arguments, threads, shared_bytes)
        self.kernels.append(kernel)
        self.launches.append(launch)
