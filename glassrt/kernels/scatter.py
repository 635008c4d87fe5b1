"""The scatter template. The result's buffer already holds the data to update."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.ir.ops.indexing import read_positions
from glassrt.ir.ops.scatter import Scatter
from glassrt.kernels.pointwise import PointwiseTactic
from glassrt.kernels.template import Sizes, Template
from glassrt.kernels.writer import KernelWriter
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import unravel


class ScatterTemplate(Template):
    name = "scatter"

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[1].size)

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(512)]

    def write(self, kernel: KernelWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, Scatter)
        x, updates, *indices = node.inputs
        (block,) = kernel.programs(sym.ceildiv(updates.size, tactic.columns))
        item = kernel.tile("item", block, tactic.columns, updates.size, axis=0, rank=1)
        index, rank = unravel(item, updates.shape), indices[0].rank
        found = read_positions(kernel, node, indices, index[:rank], x.shape, node.op.strict)
        positions = [inside.position for inside in found]
        element = kernel.read(updates, index)
        kernel.store(node.output, (*positions, *index[rank:]), element, item, *positions)
