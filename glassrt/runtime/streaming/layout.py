"""A placement with addresses, and the copies and launches that carry it out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from glassrt.plan.plan import BufferArgument, KernelStep, Place, Plan, TensorMap, Variant
from glassrt.runtime.commands import (
    Command,
    Copy,
    Launch,
    Placed,
    Region,
    SlabWork,
    Streamed,
    Window,
)
from glassrt.runtime.device import HostMemory
from glassrt.runtime.streaming.placement import Placement, StepWindows
from glassrt.runtime.streaming.slabs import Slab, Span


@dataclass
class Layout:
    plan: Plan
    sizes: Mapping[str, int]
    placement: Placement
    arena: int
    host: HostMemory | None

    def address(self, number: int) -> int:
        if number in self.placement.on_gpu:
            return self.arena + self.placement.on_gpu[number]
        assert self.host is not None
        return self.host.address + self.placement.on_host[number]

    def staging_addresses(self) -> list[int]:
        """Of each input, and then each output."""
        ends = (
            n for n, b in enumerate(self.plan.buffers) if b.place in (Place.INPUT, Place.OUTPUT)
        )
        return list(map(self.address, ends))

    def in_slabs(self, commands: list[Command]) -> list[Command]:
        steps = {step.name: step for step in self.plan.steps}

        def convert(command: Command) -> Command:
            step, windows = steps.get(command.name), self.placement.streamed.get(command.name)
            if not (windows and isinstance(step, KernelStep) and isinstance(command, Launch)):
                return command
            slabs = [self._slab(step, command, windows, at) for at in range(len(windows.slabs))]
            return Streamed(step.name, slabs, self.host, frees=command.frees)

        return list(map(convert, commands))

    def _slab(self, step: KernelStep, whole: Launch, windows: StepWindows, at: int) -> SlabWork:
        def on_gpu(position: int, number: int, part: Span) -> Region:
            window = self.arena + windows.offsets[number][position % 2]
            first = windows.slabs[position].windows[number].start
            return Region(window + part.start - first, part.end - part.start)

        def on_host(number: int, part: Span) -> Region:
            return Region(self.address(number) + part.start, part.end - part.start)

        slabs, spans = windows.slabs, windows.slabs[at].windows
        regions = {number: on_gpu(at, number, span) for number, span in spans.items()}
        work = SlabWork(
            _launch(step.variant_for(self.sizes, streaming=True), whole, slabs[at], regions)
        )
        for number, span in spans.items():
            if number not in step.writes:
                work.fetch.append(Copy("fetch", regions[number], on_host(number, span)))
                continue
            # What the next slab also writes to stays on the GPU, and moves to its window.
            following = slabs[at + 1].windows[number].start if at + 1 < len(slabs) else span.end
            done = Span(span.start, min(span.end, following))
            work.flush.append(Copy("flush", on_host(number, done), on_gpu(at, number, done)))
            shared = Span(span.start, slabs[at - 1].windows[number].end if at else 0)
            if shared.end > shared.start:
                target, source = (on_gpu(position, number, shared) for position in (at, at - 1))
                work.carry.append(Copy("carry", target, source))
        return work


def _launch(variant: Variant, whole: Launch, slab: Slab, regions: Mapping[int, Region]) -> Launch:
    assert variant.slicing is not None
    arguments, first = list(whole.arguments), variant.slicing.argument
    arguments[first : first + 2] = slab.first_tile, slab.end_tile
    for position, argument in enumerate(variant.launches[0].arguments):
        if isinstance(argument, BufferArgument | TensorMap) and argument.buffer in regions:
            region, given = regions[argument.buffer], arguments[position]
            window = Window(region.address - slab.windows[argument.buffer].start, region)
            arguments[position] = (
                given._replace(buffer=window) if isinstance(given, Placed) else window
            )
    grid = min(whole.grid[0], slab.end_tile - slab.first_tile)
    return dataclasses.replace(whole, grid=(grid, 1, 1), arguments=arguments, frees=[])
