"""What convolutions add to the contraction template: pieces, stacks of planes, filler, moments."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.contraction import ContractionTemplate, Segment
from glassrt.compiler.templates.contraction_tactics import ContractionTactic, Problem
from glassrt.compiler.templates.filler import sums_without_filler
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.compiler.templates.moments import Share, pixels_in_block, write_moments
from glassrt.compiler.templates.plane_tactics import PlaneTactic, ranked_plane_tactics
from glassrt.compiler.templates.product_tiles import Accumulator
from glassrt.compiler.templates.tensor_cores import operand_tile
from glassrt.ir import Value
from glassrt.ir.graph import on_device
from glassrt.ir.ops.linear import FEW_FILTERS, Conv
from glassrt.ir.ops.moments import PIXELS_PER_SLOT, PartialMoments
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, ravel, unravel


class ConvolutionTemplate(ContractionTemplate):
    name = "conv"
    op: Conv

    @cached_property
    def moments(self) -> Value | None:
        return next((x for x in self.group.stores if isinstance(x.op, PartialMoments)), None)

    @property
    def minds_filler(self) -> bool:
        return self.op.has_filler and self.dtype != dtypes.INT8

    def problem(self, sizes: Sizes) -> Problem:
        problem = super().problem(sizes)
        return dataclasses.replace(problem, gathers_moments=self.moments is not None)

    def tactics(self, sizes: Sizes) -> list[ContractionTactic | VectorTactic]:
        flat = super().tactics(sizes)
        if self.minds_filler:  # a branch would keep a persistent program's loads from running ahead
            flat = [t for t in flat if isinstance(t, ContractionTactic) and not t.resident]
        if not self.can_stack_planes():
            return flat
        _, depth, *plane, _ = (size_at(dim, sizes) for dim in self.group.shape)
        reach = size_at(self.b.shape[1], sizes)
        problem = self.problem(sizes)
        stacked = ranked_plane_tactics(problem, depth, math.prod(plane), reach, self.hardware)
        few = problem.n <= FEW_FILTERS
        pairs = itertools.zip_longest(*((stacked, flat) if few else (flat, stacked)))
        return [tactic for pair in pairs for tactic in pair if tactic is not None]

    def can_stack_planes(self) -> bool:
        op, reach = self.op, self.b.shape[1]
        plain = (op.groups, op.strides[0], op.dilations[0]) == (1, 1, 1) and len(op.strides) > 1
        return plain and isinstance(reach, int) and reach > 1 and not on_device(*self.group.shape)

    def write(self, kernel: TritonWriter, tactic: ContractionTactic | VectorTactic) -> None:
        if isinstance(tactic, PlaneTactic):
            self._write_planes(kernel, tactic)
        elif self.moments is None:
            super().write(kernel, tactic)
        else:
            assert isinstance(tactic, ContractionTactic)
            self._write_image_by_image(kernel, tactic)

    def _write_image_by_image(self, kernel: TritonWriter, tactic: ContractionTactic) -> None:
        """Each image has moments of its own, so no tile may span two."""
        images, pixels = self.group.shape[0], sym.product(self.group.shape[1:-1])
        blocks, columns = sym.ceildiv(pixels, tactic.m), sym.ceildiv(self.sizes.n, tactic.n)
        image, block, column_block, split = kernel.programs(images, blocks, columns, tactic.splits)
        pixel = kernel.tile("pixel", block, tactic.m, pixels, axis=0)
        share = Share(image, block, blocks, pixels_in_block(block, tactic.m, pixels))
        if tactic.m < PIXELS_PER_SLOT:
            self._require_slots(kernel, share)
        m = kernel.bounded("m", image * pixels + pixel, self.sizes.m, only_where=pixel)
        first_row = image * pixels + block * tactic.m
        loads_only = dataclasses.replace(tactic, tma=min(tactic.tma, 1))
        with self.product_tile(kernel, loads_only, 0, m, first_row, column_block, split) as strips:
            for strip in strips:
                self._finish(kernel, loads_only, strip, Within(pixel, 0, pixels), share)

    def _write_planes(self, kernel: TritonWriter, tactic: PlaneTactic) -> None:
        """A program walks through a stack of planes, keeping the same pixels of each.

        With few filters, loads are what a convolution waits for. Here each tile of the input is
        loaded once for all the output planes that it reaches, which have an accumulator each.
        """
        images, depth, *plane, filters = self.group.shape
        area, reach = sym.product(plane), sym.hint(self.b.shape[1])
        blocks = sym.ceildiv(area, tactic.m)
        image, stack, block, column_block = kernel.programs(
            images, sym.ceildiv(depth, tactic.planes), blocks, sym.ceildiv(filters, tactic.n)
        )
        pixel = kernel.tile("pixel", block, tactic.m, area, axis=0)
        n = kernel.tile("n", column_block, tactic.n, filters, axis=1)
        first, position = stack * tactic.planes, unravel(pixel, plane)
        totals = [self.new_total(kernel, number, tactic.m, tactic.n) for number in range(reach)]

        kernel.load_early = False
        with kernel.loop("plane", tactic.planes + reach - 1) as walked:
            for segment in self.segments:
                self._add_plane(
                    kernel, tactic, segment, (image, first + walked, *position), n, totals
                )
            z = first + sym.maximum(walked - (reach - 1), 0)
            whole = kernel.holds(Within(walked, reach - 1, depth - first + reach - 1))
            with kernel.block(f"if {whole.code if whole else True}:"):
                z = kernel.bounded("z", z, depth, only_where=0)
                m = ravel((image, z, pixel), (images, depth, area))
                tile = Accumulator(totals[0], (0, m, n), (image, z, *position, n), 0, 0, tactic.n)
                pixels = pixels_in_block(block, tactic.m, area)
                share = Share(image, z * blocks + block, depth * blocks, pixels)
                self._require_slots(kernel, share)
                self._finish(kernel, tactic, tile, Within(pixel, 0, area), share)
            for total, following in itertools.pairwise(totals):
                # A plain move would end up inside the inner loop, and stall its products.
                kernel.line(f"{total} = {following} + 0.0")
            self.new_total(kernel, reach - 1, tactic.m, tactic.n)

    def _add_plane(
        self,
        kernel: TritonWriter,
        tactic: PlaneTactic,
        segment: Segment,
        pixel: Index,
        n: Dim,
        totals: list[str],
    ) -> None:
        """Adds what `pixel` sees with its first plane of taps, which is the last for totals[0]."""
        shape = (*self.b.shape[2:-1], segment.run)
        length = sym.product(shape)
        # The last stack may reach past the image even where nothing is padded.
        exists = Within(pixel[1] - self.op.before[0], 0, self.a.shape[1])
        trips = sym.ceildiv(length, tactic.k)
        # Unrolled, the assembler would wait for each product before it starts the next.
        with kernel.loop("step", trips, rolled=True) as step, kernel.loading_operands():
            k, inside = self.positions_along_k(kernel, step, tactic, length, axis=1)
            *tap, channel = unravel(k, shape)
            at = (*pixel, segment.first + channel)
            element = self.op.tapped(kernel, self.a, at, (0, *tap), inside, exists)
            left = operand_tile(kernel, element, self.dtype, (tactic.m, tactic.k), inside)
            k, inside = self.positions_along_k(kernel, step, tactic, length, axis=0)
            *tap, channel = unravel(k, shape)
            for z, total in enumerate(reversed(totals)):
                element = kernel.read(self.b, (n, z, *tap, segment.first + channel), inside)
                right = operand_tile(kernel, element, self.dtype, (tactic.k, tactic.n), inside)
                self.add_product(kernel, total, left, right)

    def epilogue(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        strip: Accumulator,
        stores: Sequence[Value],
    ) -> None:
        if self.minds_filler:
            strip = strip._replace(total=sums_without_filler(kernel, self, strip, tactic.warps))
        super().epilogue(kernel, tactic, strip, stores)

    def _require_slots(self, kernel: TritonWriter, share: Share) -> None:
        if self.moments is not None:
            kernel.guard.append(self.moments.shape[1] - share.slots)

    def _finish(
        self,
        kernel: TritonWriter,
        tactic: ContractionTactic,
        tile: Accumulator,
        real_pixel: Within,
        share: Share,
    ) -> None:
        self.epilogue(kernel, tactic, tile, [x for x in self.group.stores if x is not self.moments])
        if self.moments is not None:
            element = kernel.member(self.moments.inputs[0])
            whole = Element(kernel.filled(element, tactic.m, tile.width), element.dtype, 0b11)
            write_moments(kernel, self.moments, whole, real_pixel, share, tile.at[2])
