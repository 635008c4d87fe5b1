"""For many rows: one kernel expands a layer's packed weights, and an ordinary matmul reads them.

Unpacking in the product would be repeated for every tile of rows. The expanded weights lie in the
arena, where all layers share their room.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.generate import generate
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import Scratch, State
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.hopper.matmul import HopperMatmul
from glassrt.compiler.templates.packed_matmul import PackedMatmulTemplate
from glassrt.compiler.templates.packed_tiles import PackedColumns, times_gains
from glassrt.ir.ops.packed import Packed, Unpack
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic.indexing import unravel

_FEWEST_ROWS_SERVED, _FEWEST_ROWS_TUNED, _ROWS_TO_LEAD = 32, 128, 512
_LARGEST_WORKSPACE = 512 << 20
_TILE, _MOST_COLUMNS = 4096, 256


@dataclass(frozen=True)
class ExpansionTactic(Tactic):
    portable = False
    product: Tactic

    def __str__(self) -> str:
        return f"expanded weights, {self.product}"


class ExpandedMatmul:
    """A source of candidates for a packed matmul's group."""

    tactic_type: ClassVar[type[Tactic]] = ExpansionTactic

    def __init__(self, template: PackedMatmulTemplate) -> None:
        self.template, self.weights = template, template.b
        self.rows = sym.upper_bound(template.sizes.m)
        # A run that has too few rows for these candidates needs no room for them either.
        count = self.weights.size * sym.minimum(1, sym.floordiv(self.rows, _FEWEST_ROWS_SERVED))
        self.workspace = Scratch("workspace", template.precision.storage(self.weights), count)

    @cached_property
    def product(self) -> ContractionTemplate:
        """For the same group, with the weights in memory. As a copy, that group has no Duty."""
        template, group = self.template, copy.copy(self.template.group)
        group.nodes = [node for node in group.nodes if node is not self.weights.node]
        still_read = {x for node in group.nodes for x in node.inputs}
        group.reads = [*(x for x in group.reads if x in still_read), self.weights]
        return ContractionTemplate(group, template.precision, template.hardware)

    def tactics(self, sizes: Sizes) -> list[ExpansionTactic]:
        nbytes = sym.hint(self.weights.size) * self.workspace.dtype.itemsize
        if size_at(self.rows, sizes) < _FEWEST_ROWS_TUNED or nbytes > _LARGEST_WORKSPACE:
            return []
        found: list = self.product.tactics(sizes)
        hopper = HopperMatmul(self.product)
        if self.template.hardware.hopper_kernels and (others := hopper.tactics(sizes)):
            lead = 4 if hopper.leads(sizes) else 0
            found = [*others[:lead], *found[:2], *others[lead:], *found[2:]]
        # A split sum would need the workspace too.
        return [ExpansionTactic(tactic) for tactic in found if tactic.splits == 1]

    def leads(self, sizes: Sizes) -> bool:
        return size_at(self.rows, sizes) >= _ROWS_TO_LEAD

    def candidate(self, tactic: ExpansionTactic, state: State) -> Candidate:
        template = self.template
        expansion = _ExpansionTemplate(template.group, template.precision, template.hardware)
        whole = generate(expansion, tactic, state, wide=False)
        workspace = whole.buffer(self.workspace)
        whole.buffers[workspace] = self.workspace
        if tactic.product.portable:
            product = generate(self.product, tactic.product, state, wide=False)
        else:
            product = HopperMatmul(self.product).candidate(tactic.product, state)  # type: ignore[arg-type]
        buffers = [workspace if x is self.weights else whole.buffer(x) for x in product.buffers]
        whole.launches += [launch.renumbered([1], buffers) for launch in product.launches]
        whole.kernels += product.kernels
        whole.guard += product.guard
        if not sym.provably_le(_FEWEST_ROWS_SERVED, self.rows):
            whole.guard.append(self.rows - _FEWEST_ROWS_SERVED)
        return whole


class _ExpansionTemplate(Template):
    name = "expand_weights"

    def write(self, kernel: TritonWriter, tactic: Tactic) -> None:
        weights = self.group.root.inputs[1]
        op, dtype = weights.op, self.precision.storage(weights)
        assert isinstance(op, Unpack)
        gains = Packed(*weights.inputs).row_gains
        columns = max(op.run * op.fields, min(_MOST_COLUMNS, power_of_two_above(op.length)))
        height, width, count = (
            _TILE // columns,
            columns // op.fields,
            sym.product(weights.shape[:-1]),
        )
        down, across = kernel.programs(sym.ceildiv(count, height), sym.ceildiv(op.length, columns))
        n = kernel.tile("n", down, height, count, axis=0)
        row = unravel(n, weights.shape[:-1])
        work = dtype if gains.scalar == 1 else dtypes.FLOAT32
        tiles = PackedColumns(kernel, weights, across, width).weights(row, height, work)
        while len(tiles) > 1:  # each join adds a last axis, so a field's lowest bit goes last
            half = len(tiles) // 2
            tiles = [f"tl.join({a}, {b})" for a, b in zip(tiles[:half], tiles[half:])]
        spans = f"tl.reshape({tiles[0]}, [{height}, {width // op.run}, {op.run}, {op.fields}])"
        kernel.line(f"tile = tl.reshape(tl.permute({spans}, [0, 1, 3, 2]), [{height}, {columns}])")
        tile = times_gains(kernel, Element("tile", work, 0b11), gains, (*row, 0))

        k = kernel.tile("k", across, columns, op.length, axis=1)
        inside = kernel.all_of(kernel.bounds_of(n, k))
        target = kernel.pointer(Scratch("workspace", dtype))
        address = f"{target} + ({kernel.format(n * op.length + k).text})"
        mask = f", mask={inside.text}" if inside else ""
        kernel.line(f"tl.store({address}, {kernel.call('convert', dtype, tile).code}{mask})")
