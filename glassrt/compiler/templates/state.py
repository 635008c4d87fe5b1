"""The kernels at the start and the end of a run with state."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import AFTER_WAIT, Code
from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.pointwise import PointwiseTactic
from glassrt.ir.ops.state import Commit, OpenState
from glassrt.plan.state import DOES_NOT_FIT
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import unravel


class OpenStateTemplate(Template):
    name = "open_state"

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(1, warps=1)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, OpenState)
        kernel.programs(1)
        lengths = [kernel.read(x, ()) for x in node.inputs]
        for symbol, length in zip(node.op.lengths, lengths):
            text = f"{length.code}.to({kernel.index_type})"
            kernel.counts[symbol] = kernel.assign("count", Code(text, 0, AFTER_WAIT))
        gate = kernel.integer(sym.minimum(1, *node.op.holds))
        closed = kernel.call("equal", dtypes.BOOL, gate, kernel.literal(0, dtypes.INT64))
        kernel.report(closed, (), node, DOES_NOT_FIT)
        for result, element in zip(node.outputs, (*lengths, gate)):
            kernel.store(result, (), element)


class CommitTemplate(Template):
    name = "commit"

    def work(self) -> Dim:
        return sym.maximum(*(sym.upper_bound(x.size) for x in self.group.root.outputs))

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(512)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        (block,) = kernel.programs(sym.ceildiv(self.work(), tactic.columns))
        for result, (new, _) in zip(node.outputs, Commit.pairs(node)):
            item = kernel.tile(kernel.fresh("item"), block, tactic.columns, new.size, 0, rank=1)
            index = unravel(item, new.shape)
            kernel.store(result, index, kernel.read(new, index), item)
