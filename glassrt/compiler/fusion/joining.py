"""Tells where a kernel would hold a node's result, given where it holds the node's operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.fusion.group import HEAD_WIDTHS, Group, Kind
from glassrt.compiler.fusion.placement import Lanes, Placement, Placements
from glassrt.ir import Node, Role, Value
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.linear import MatMul
from glassrt.ir.ops.reductions import Normalize, RowOp
from glassrt.ir.ops.views import Slice, View, with_dim
from glassrt.symbolic import Dim, Source, Symbol
from glassrt.symbolic.indexing import Index, project

ELSEWHERE = "reads elements that other programs compute"
TOO_LARGE = "would make the kernel too large"
_NO_ROWS = "needs whole rows, which this kernel does not hold"
_LONGEST_INDEX = 2000  # characters
_MOST_PLACEMENTS = 6
# With fewer rows, tiles that are a head wide would leave most of the GPU without work.
_FEWEST_ROWS_FOR_HEADS = 64


def placements_in(group: Group, node: Node, inside: Sequence[Value]) -> Placements | str:
    """Or why it has none. `inside` are its operands among the group's members."""
    op = node.op
    if isinstance(op, Slice) and group.takes_slices:
        return _sliced(group, op, inside[0])
    if isinstance(op, Concat) and group.takes_slices and len(inside) == len(node.inputs):
        return _united(group, op, inside)
    if op.role is Role.VIEW:
        return _viewed(group, node, inside[0])
    if op.role is Role.ROW:
        assert isinstance(op, RowOp)
        if group.kind is Kind.ANCHOR:
            return _over_heads(group, op, inside[0])
        same_rows = group.kind is Kind.POINTWISE or group.axes == op.axes
        if same_rows and not group.takes_slices and group.holds_whole(inside[0]):
            return (Placement(project(group.origin, node.output.shape)),)
        return _NO_ROWS
    return _pointwise(group, node.output, inside) if op.role is Role.POINTWISE else ELSEWHERE


def along_lanes(group: Group, position: Dim) -> np.ndarray | None:
    """A part of an index at each position of the group's last axis, if nothing else moves it."""
    lane = sym.symbols_in(group.origin[-1])
    if not sym.symbols_in(position) <= lane:
        return None
    every = np.arange(sym.hint(group.shape[-1]))
    values: dict = {symbol.key: every for symbol in lane}
    return np.broadcast_to(sym.evaluate(position, values), every.shape)


def _positions_in(index: Index) -> set[Symbol]:
    return {symbol for symbol in sym.symbols_in(*index) if symbol.source is Source.INDEX}


def _viewed(group: Group, node: Node, x: Value) -> Placements | str:
    found = []
    for source in group.members[x]:
        if len(str(source.index)) > _LONGEST_INDEX:
            return TOO_LARGE
        moved = node.op.result_index(x, source.index) if isinstance(node.op, View) else None
        # An axis of a dynamic size can vanish, where that size has to be 1.
        if moved is None or _positions_in(moved) != _positions_in(source.index):
            return ELSEWHERE
        found.append(Placement(moved, source.lanes, {x: source}))
    return tuple(found)


def _sliced(group: Group, op: Slice, x: Value) -> Placements | str:
    """For a slice that chooses among the product's columns. Its lanes are tried one by one."""
    every = np.arange(sym.hint(group.shape[-1]))
    found = []
    for source in group.members[x]:
        index = list(source.index)
        kept = source.lanes.contain(every) if source.lanes else np.ones(len(every), bool)
        for axis, (start, step, size) in enumerate(zip(op.starts, op.steps, op.shape)):
            if (start, step, size) == (0, 1, x.shape[axis]):
                continue
            positions = along_lanes(group, index[axis])
            if positions is None or sym.symbols_in(start, step, size):
                return ELSEWHERE
            start, step, size = sym.fixed((start, step, size))
            counts, between = np.divmod(positions - start, step)
            kept &= (between == 0) & (counts >= 0) & (counts < size)
            ahead = index[axis] - start if step > 0 else start - index[axis]
            index[axis] = 0 if size == 1 else sym.floordiv(ahead, abs(step))
        if kept.any():
            if (lanes := Lanes.of(kept)) is None:
                return ELSEWHERE
            found.append(Placement(tuple(index), None if kept.all() else lanes, {x: source}))
    return tuple(found) or ELSEWHERE


def _united(group: Group, op: Concat, pieces: Sequence[Value]) -> Placements | str:
    found = []
    start: Dim = 0
    for piece in pieces:
        for source in group.members[piece]:
            index = with_dim(source.index, op.axis, start + source.index[op.axis])
            found.append(Placement(index, source.lanes, {piece: source}))
        start += piece.shape[op.axis]
    return tuple(found) if len(found) <= _MOST_PLACEMENTS else TOO_LARGE


def _pointwise(group: Group, value: Value, inside: Sequence[Value]) -> Placements | str:
    candidates = [group.members[x] for x in inside if x.shape == value.shape]
    if group.kind is Kind.ROWS and value.shape == group.shape:
        candidates.append((Placement(group.origin),))
    if group.pair_distance and not candidates:
        candidates = _spread_over_a_pair(group, value, inside[0])
    for wanted in candidates:
        found = [_with_operands(group, place, inside) for place in wanted]
        if all(found):
            return tuple(filter(None, found))
    return ELSEWHERE


def _spread_over_a_pair(group: Group, value: Value, x: Value) -> list[Placements]:
    """One column of each pair gives two results, as when it meets a rotation matrix."""
    grown = [axis for axis, size in enumerate(x.shape) if size != value.shape[axis]]
    if [value.shape[axis] for axis in grown] != [2] or len(group.members[x]) > 1:
        return []
    (source,) = group.members[x]
    return [tuple(Placement(with_dim(source.index, grown[0], i), source.lanes) for i in range(2))]


def _with_operands(group: Group, place: Placement, inside: Sequence[Value]) -> Placement | None:
    operands = {}
    for x in inside:
        wanted = project(place.index, x.shape), place.lanes
        same = [source for source in group.members[x] if (source.index, source.lanes) == wanted]
        if not same:
            return None
        operands[x] = same[0]
    return dataclasses.replace(place, operands=operands)


def _over_heads(group: Group, op: RowOp, x: Value) -> Placements | str:
    """For a norm whose every row is a head: consecutive columns, which one tile can hold."""
    product, width = group.root, op.row_length(x)
    if not (isinstance(op, Normalize) and type(product.op) is MatMul and width in HEAD_WIDTHS):
        return _NO_ROWS
    assert isinstance(width, int)
    rows = sym.hint(product.op.product(*product.inputs).m)
    sources = group.members[x]
    suits = (
        rows >= _FEWEST_ROWS_FOR_HEADS
        and group.head_width in (0, width)
        and sym.modulo(product.output.shape[-1], width) == 0
        and width % (2 * group.pair_distance or 1) == 0
        and len(sources) == group.sides
    )
    if not suits or not _each_head_is_a_row(group, sources, op.axes, width // group.sides):
        return _NO_ROWS
    return tuple(Placement(source.index, source.lanes, {x: source}) for source in sources)


def _each_head_is_a_row(
    group: Group, sources: Placements, axes: tuple[int, ...], per_head: int
) -> bool:
    """No element is held twice, so lanes that share a row, and are as many, are all of it."""
    lanes = sources[0].lanes
    if any(source.lanes != lanes for source in sources) or not isinstance(group.shape[-1], int):
        return False
    if lanes:
        heads = lanes.contain(np.arange(group.shape[-1])).reshape(-1, per_head)
        if (heads != heads[:, :1]).any():
            return False
    head = sym.symbol("head", Source.INDEX, 0, group.shape[-1] // per_head - 1)
    inner = sym.symbol("inner", Source.INDEX, 0, per_head - 1)
    split = dict.fromkeys(sym.symbols_in(group.origin[-1]), head * per_head + inner)
    rows = {
        tuple(sym.substitute(at, split) for axis, at in enumerate(source.index) if axis not in axes)
        for source in sources
    }
    return len(rows) == 1 and sym.symbols_in(inner).isdisjoint(sym.symbols_in(*rows.pop()))
