"""The scatter templates. The result's buffer already holds the data to update."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.pointwise import PointwiseTactic
from glassrt.ir.ops.indexing import read_positions
from glassrt.ir.ops.scatter import Scatter, ScatterFold
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, ravel, unravel


class ScatterTemplate(Template):
    name = "scatter"

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[1].size)

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(512)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, Scatter)
        x, updates, *indices = node.inputs
        (block,) = kernel.programs(sym.ceildiv(updates.size, tactic.columns))
        item = kernel.tile("item", block, tactic.columns, updates.size, axis=0, rank=1)
        index, rank = unravel(item, updates.shape), indices[0].rank
        found = read_positions(kernel, node, indices, index[:rank], x.shape, node.op.strict)
        positions = [inside.position for inside in found]
        element = kernel.read(updates, index)
        if not node.op.largest:
            kernel.store(node.output, (*positions, *index[rank:]), element, item, *positions)
            return
        kernel.extents.add(x.size)
        offset = ravel((*positions, *index[rank:]), x.shape)
        mask = kernel.all_of(kernel.bounds_of(item, *positions))
        assert mask is not None
        lanes = f"tl.zeros([{tactic.columns}], tl.int32)"
        address = f"{kernel.pointer(node.output)} + ({kernel.format(offset).text}) + {lanes}"
        kernel.line(f'tl.atomic_max({address}, {element.code}, mask={mask.text}, sem="relaxed")')


class ScatterFoldTemplate(ScatterTemplate):
    """The first of each row's updates folds in all of them, one after another."""

    name = "scatter_fold"

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(128)]

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        node = self.group.root
        assert isinstance(node.op, ScatterFold)
        x, updates, rows, order = node.inputs
        count, lanes = rows.size, [tactic.columns]
        (block,) = kernel.programs(sym.ceildiv(updates.size, tactic.columns))
        item = kernel.tile("item", block, tactic.columns, updates.size, axis=0, rank=1)
        inside = Within(item, 0, updates.size)
        first, column = unravel(item, updates.shape)
        row = kernel.read(rows, (first,), inside)
        previous = kernel.read(rows, (first - 1,), inside, Within(first - 1, 0, count))
        leads = kernel.compute(
            "({0} == 0) | ({1} != {2})", dtypes.BOOL, kernel.integer(first), row, previous
        )
        if real := kernel.holds(inside):
            leads = kernel.call("and", dtypes.BOOL, leads, real)
        nowhere = kernel.literal(-1, dtypes.INT64)
        target = kernel.as_index(
            kernel.call("where", dtypes.INT64, leads, row, nowhere), x.shape[0]
        )

        dtype = dtypes.compute_type(x.dtype)
        old = kernel.call("convert", dtype, kernel.read(x, (target.position, column), target))
        start = kernel.call("where", dtypes.INT64, leads, kernel.integer(first), nowhere)
        total, cursor = Element("total", dtype, 1), Element("cursor", dtypes.INT64, 1)
        kernel.line(f"total = tl.broadcast_to({old.code}, {lanes})")
        kernel.line(f"cursor = tl.broadcast_to({start.code}, {lanes})")
        with kernel.block("while tl.max(cursor, 0) >= 0:"):
            at = kernel.as_index(cursor, count)
            same = kernel.call("equal", dtypes.BOOL, kernel.read(rows, (at.position,), at), row)
            if real := kernel.holds(at):
                same = kernel.call("and", dtypes.BOOL, same, real)
            source = kernel.as_index(kernel.read(order, (at.position,), at), count)
            update = kernel.read(updates, (source.position, column), source, at)
            folded = kernel.call(node.op.function, x.dtype, total, update)
            kernel.line(f"total = tl.where({same.code}, {folded.code}, total)")
            kernel.line(f"cursor = tl.where({same.code}, cursor + 1, -1)")
        kernel.store(node.output, (target.position, column), total, item, target.position)


class WriteRowTemplate(ScatterTemplate):
    name = "write_row"

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        log, x, number = self.group.root.inputs
        (block,) = kernel.programs(sym.ceildiv(x.size, tactic.columns))
        item = kernel.tile("item", block, tactic.columns, x.size, axis=0, rank=1)
        operands = kernel.read(number, ()), kernel.integer(x.size), kernel.integer(item)
        at = kernel.as_index(kernel.compute("{0} * {1} + {2}", dtypes.INT64, *operands), log.size)
        element = kernel.read(x, unravel(item, x.shape))
        kernel.store(log, (at.position,), element, item, at.position)


class CompactTemplate(ScatterTemplate):
    name = "compact"

    def work(self) -> Dim:
        return sym.upper_bound(self.group.root.inputs[0].size)

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        (slots,), result = self.group.root.inputs, self.group.root.output
        (block,) = kernel.programs(sym.ceildiv(slots.size, tactic.columns))
        item = kernel.tile("item", block, tactic.columns, slots.size, axis=0, rank=1)
        at = kernel.as_index(kernel.read(slots, unravel(item, slots.shape)), result.size)
        kernel.store(result, (at.position,), kernel.integer(item), item, at.position)
