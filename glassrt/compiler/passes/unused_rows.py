"""Computes only the rows that a slice keeps, such as a prompt's last token or a class token."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from glassrt import symbolic as sym
from glassrt.compiler.passes.rewrite import Rewriter, rewrite
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.graph import on_device
from glassrt.ir.ops.elementwise import Pointwise
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.reductions import Normalize
from glassrt.ir.ops.views import Reshape, Slice, Transpose


def skip_unused_rows(graph: Graph) -> Graph:
    return rewrite(graph, _hoisted)


def _hoisted(value: Value, rewriter: Rewriter) -> Value | None:
    cut = value.op
    if not isinstance(cut, Slice) or on_device(*value.inputs[0].shape, *cut.starts, *cut.shape):
        return None
    (whole,) = value.inputs
    kept_whole = [(0, 1, size) for size in whole.shape]
    parts = list(zip(cut.starts, cut.steps, cut.shape))
    axes = [axis for axis in range(whole.rank) if parts[axis] != kept_whole[axis]]
    if len(axes) != 1 or whole.shape[axes[0]] == 1:
        return None
    start, step, length = parts[axes[0]]
    region = _only_read_through(whole, axes[0], rewriter)
    few = 2 * sym.hint(length) <= max(2, sym.hint(whole.shape[axes[0]]))
    if not few or not any(isinstance(x.op, MatMul) for x in region):
        return None

    narrow: dict[Value, Value] = {}

    def rows_of(x: Value, axis: int | None) -> Value:
        if axis is None or x in narrow:
            return narrow.get(x, x)
        rows = ops.slice_axis(x, axis, start, length, step)
        if rows.node.origins is None:
            rows.node.origins = rewriter.old.origins
        return rows

    for x, axis in reversed(region.items()):
        op = x.op
        if isinstance(op, Reshape | Slice):
            op = dataclasses.replace(op, shape=ops.with_dim(x.shape, axis, length))
        narrow[x] = apply(op, *map(rows_of, x.inputs, _operand_axes(x, axis)))
        if narrow[x].node.origins is None:
            narrow[x].node.origins = x.node.origins
    return narrow[whole]


def _only_read_through(last: Value, axis: int, rewriter: Rewriter) -> dict[Value, int]:
    """The values of which only the same rows are needed, with their axes, the latest first."""
    region: dict[Value, int] = {}
    asked: defaultdict[Value, list[int | None]] = defaultdict(list, {last: [axis]})
    while asked:
        x = max(asked, key=lambda each: each.node.serial)
        first, *others = asked.pop(x)
        agreed = first is not None and others == [first] * (rewriter.uses(x) - 1)
        if first is not None and agreed and (axes := list(_operand_axes(x, first))):
            region[x] = first
            for operand, own in zip(x.inputs, axes):
                asked[operand].append(own)
    return region


def _operand_axes(x: Value, axis: int) -> Iterator[int | None]:
    """For each operand, the axis with the same rows, or None for all of it. Empty if rows mix."""
    op = x.op
    if isinstance(op, Pointwise):
        if all(each.shape[axis] in (1, x.shape[axis]) for each in x.inputs):
            yield from (None if each.shape[axis] == 1 else axis for each in x.inputs)
    elif isinstance(op, Normalize) and axis not in op.axes:
        yield axis
    elif isinstance(op, MatMul) and x.inputs[1].rank - 2 <= axis < x.rank - 1:
        yield from (axis, None)
    elif isinstance(op, Slice):  # such as one half of a gated MLP's single projection
        if (op.starts[axis], op.steps[axis], op.shape[axis]) == (0, 1, x.inputs[0].shape[axis]):
            yield axis
    elif isinstance(op, Transpose):
        yield op.perm[axis]
    elif isinstance(op, Reshape):
        shape, place = x.inputs[0].shape, (sym.product(x.shape[:axis]), x.shape[axis])
        yield from [n for n, size in enumerate(shape) if (sym.product(shape[:n]), size) == place][
            :1
        ]
