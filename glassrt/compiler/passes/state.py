"""Turns a concat with the state, or an insert into it, into a write of only the new rows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.ir import Graph, Node, Value, ops
from glassrt.ir.apply import Dims, apply, apply_many
from glassrt.ir.graph import Length, ancestors
from glassrt.ir.ops.assemble import Concat
from glassrt.ir.ops.caches import Insert
from glassrt.ir.ops.elementwise import Cast, Copy
from glassrt.ir.ops.state import Commit, ReadState, WriteRows
from glassrt.ir.ops.views import Input, Reshape, Transpose, View, inverse, with_dim
from glassrt.support import dtypes
from glassrt.symbolic import Dim, Expr, Source
from glassrt.symbolic.indexing import Index

_MOST_COMMITTED = 32  # by one kernel


@dataclass(frozen=True)
class _Link:
    """On the way from the new state down to where its rows are added: a node and its operand."""

    node: Node
    operand: int = 0

    @property
    def start(self) -> Dim:
        assert isinstance(self.node.op, Concat)
        return sum((x.shape[self.node.op.axis] for x in self.node.inputs[: self.operand]), 0)

    def index_above(self, index: Index) -> Index:
        op, x = self.node.op, self.node.inputs[self.operand]
        if isinstance(op, Concat):
            return with_dim(index, op.axis, index[op.axis] + self.start)
        return (op.result_index(x, index) or ()) if isinstance(op, View) else index

    def part_below(self, whole: Value) -> Value:
        op, x = self.node.op, self.node.inputs[self.operand]
        if isinstance(op, Concat):
            return ops.slice_axis(whole, op.axis, self.start, x.shape[op.axis])
        if isinstance(op, Transpose):
            return ops.transpose(whole, inverse(op.perm))
        return apply(Reshape(x.shape), ops.cast(whole, x.dtype))

    def rows_above(self, rows: Value, length: Dim, count: Dim) -> Value:
        """`count` rows lie on the axis that has `length` in the whole."""
        op = self.node.op
        if isinstance(op, Reshape):
            return apply(Reshape(tuple(count if d == length else d for d in op.shape)), rows)
        return apply(op, rows) if isinstance(op, Transpose | Cast) else rows


@dataclass
class _Site:
    value: Value  # the Concat or the Insert
    kept: Value
    whole: Value  # the new state
    path: tuple[_Link, ...]  # from the top down


def update_state_in_place(graph: Graph) -> Graph:
    """Runs last. It also puts the commit after everything that reads the old state."""
    commit = next((x.node for x in graph.effects if isinstance(x.op, Commit)), None)
    if commit is None:
        return graph
    sites: dict[Value, _Site] = {}
    copied = []
    for whole, kept in Commit.pairs(commit):
        found = _sites(whole, kept, whole, (), graph)
        if found and len({site.value for site in found} - sites.keys()) == len(found):
            sites |= {site.value: site for site in found}
        else:
            copied.append((whole, kept))

    writer = _Writer()
    for node in graph.nodes:
        if node.output in sites:
            writer.write_in_place(sites[node.output])
        elif node is not commit and not isinstance(node.op, Input) and node.output.array is None:
            writer.clone(node)
    effects = [writer[x] for x in graph.effects if x.node is not commit]
    # All are set aside before any is committed, since one may be computed from another's old value.
    pairs = [(_set_aside(writer[whole]), kept) for whole, kept in copied]
    for first in range(0, len(pairs), _MOST_COMMITTED):
        new, kept_tensors = zip(*pairs[first : first + _MOST_COMMITTED])
        effects += apply_many(Commit(), *new, *kept_tensors)
    effects += writer.writes
    for node in ancestors(effects):
        node.origins = node.origins or ()
    return Graph(graph.inputs, [writer[x] for x in graph.outputs], effects)


def _set_aside(x: Value) -> Value:
    return x if isinstance(x.op, Dims) else apply(Copy(), x)


class _Writer:
    def __init__(self) -> None:
        self.writes: list[Value] = []
        self._new: dict[Value, Value] = {}
        self._checked: dict[tuple[Value, Dim, Dim], Value] = {}

    def __getitem__(self, value: Value) -> Value:
        return self._new.get(value, value)

    def clone(self, node: Node) -> None:
        self._new.update(zip(node.outputs, node.clone([self[x] for x in node.inputs]).outputs))

    def write_in_place(self, site: _Site) -> None:
        written = self._insert(site) if isinstance(site.value.op, Insert) else self._append(site)
        self.writes.append(written)
        result = apply(ReadState(site.whole.shape), site.kept, written)
        for link in site.path:
            result = link.part_below(result)
        for node in ancestors([result], stop=lambda node: node.origins is not None):
            node.origins = site.value.node.origins
        self._new[site.value] = result

    def _append(self, site: _Site) -> Value:
        op, (old, *pieces) = site.value.op, site.value.inputs
        assert isinstance(op, Concat)
        rows = apply(op, *(self[x] for x in pieces))
        count, starts = rows.shape[op.axis], with_dim((0,) * old.rank, op.axis, old.shape[op.axis])
        for link in reversed(site.path):
            rows = link.rows_above(rows, site.value.shape[op.axis], count)
            starts = link.index_above(starts)
        axis = site.whole.shape.index(site.value.shape[op.axis])
        return apply(WriteRows(starts, axis), rows, site.kept)

    def _insert(self, site: _Site) -> Value:
        op, (_, rows, offsets) = site.value.op, map(self.__getitem__, site.value.inputs)
        assert isinstance(op, Insert)
        if not op.wraps:
            offsets = self._all_or_none(
                offsets, op.length - rows.shape[op.axis], site.kept, op.axis
            )
        write = WriteRows((0,) * rows.rank, op.axis, op.wraps)
        return apply(write, ops.cast(rows, site.kept.dtype), site.kept, offsets)

    def _all_or_none(self, offsets: Value, last: Dim, kept: Value, axis: int) -> Value:
        """If one sequence does not fit, the run fails, and so no sequence may be written."""
        key = offsets, last, kept.shape[axis]
        if key not in self._checked:
            fits = ops.cast((offsets >= 0) & (offsets <= last), dtypes.INT32)
            fits = fits if fits.size == 1 else ops.reduce("min", fits, [0])
            self._checked[key] = ops.where(fits > 0, offsets, kept.shape[axis])
        return self._checked[key]


def _sites(
    value: Value, kept: Value, whole: Value, path: tuple[_Link, ...], graph: Graph
) -> list[_Site]:
    """Where this part of the new state adds rows to the same part of the old. Empty if not all."""
    op, site = value.op, _Site(value, kept, whole, path)
    if isinstance(op, Insert):
        plain = all(isinstance(link.node.op, Cast | Copy) for link in path)
        return [site] if plain and _holds_old_state(site) and _is_read_once(site, graph) else []
    if isinstance(op, Concat) and _is_length(value.inputs[0].shape[op.axis]):
        unique = Counter(whole.shape)[value.shape[op.axis]] == 1
        return [site] if unique and _holds_old_state(site) else []
    if not (isinstance(op, Concat | Transpose | Copy) or _converts(value) or _adds_ones(value)):
        return []
    parts = [
        _sites(x, kept, whole, (*path, _Link(value.node, position)), graph)
        for position, x in enumerate(value.inputs)
    ]
    return [site for part in parts for site in part] if all(parts) else []


def _holds_old_state(site: _Site) -> bool:
    """Whether each element of its first operand ends up in the place that it was read from."""
    x = site.value.inputs[0]
    read = written = tuple(
        0 if size == 1 else sym.symbol(f"at{axis}", Source.INDEX, 0, size - 1)
        for axis, size in enumerate(x.shape)
    )
    for link in reversed(site.path):
        written = link.index_above(written)
    while isinstance(x.op, View | Copy) or _converts(x):
        read = x.op.source_index(x.inputs[0], read) if isinstance(x.op, View) else read
        x = x.inputs[0]
    return x is site.kept and read == written


def _is_read_once(site: _Site, graph: Graph) -> bool:
    """An insert overwrites rows, so nothing else may need the old ones. The commit is a reader."""
    x = site.value.inputs[0]
    while x is not site.kept and graph.use_counts[x] == 1:
        x = x.inputs[0]
    others = [node.output for node in ancestors(site.value.inputs[1:])]
    return x is site.kept and graph.use_counts[x] == 2 and x not in others


def _is_length(dim: Dim) -> bool:
    return isinstance(dim, Expr) and isinstance(dim.atom, Length)


def _converts(x: Value) -> bool:
    return isinstance(x.op, Cast) and all(dtypes.is_float(y.dtype) for y in (x, *x.inputs))


def _adds_ones(x: Value) -> bool:
    if not isinstance(x.op, Reshape):
        return False
    before, after = ([d for d in y.shape if d != 1] for y in (x.inputs[0], x))
    return before == after
