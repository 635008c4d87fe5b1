"""Follows the rows of a batch through a graph, to prove that they never meet.

Each value is one of three things. None: it is the same whatever the batch holds, and however many
rows it has. `Rows`: each element belongs to one row, and is what it would be if that row were
alone. `Mixed`: neither could be shown. An op that has no rule here mixes whatever rows it reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.ir import Graph, Node, Op, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.assemble import Concat, Pad
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.control import If, While
from glassrt.ir.ops.effects import Check, DefineDim
from glassrt.ir.ops.elementwise import Copy, Pointwise
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.linear import Conv, MatMul
from glassrt.ir.ops.loops import WriteRow
from glassrt.ir.ops.recurrence import Recurrence
from glassrt.ir.ops.reductions import RowOp
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.scatter import Scatter
from glassrt.ir.ops.sorting import MergeRuns
from glassrt.serving.row_indices import stays_in_its_row
from glassrt.symbolic import Dim, Expr

_RULED = (views.View, RowOp, Gather, Concat, Pad, MatMul, Conv, Attention, Sample, MergeRuns)


@dataclass(frozen=True)
class Rows:
    """`axis` is [outer, batch, inner], flattened. The batch's size is in no other axis."""

    axis: int
    outer: Dim = 1


@dataclass(frozen=True)
class Mixed:
    reason: str


State = Rows | Mixed | None


class Unproven(Exception):
    """The message says why the rows may depend on one another."""


class RowFlow:
    def __init__(self, batch: Expr) -> None:
        self._batch = batch
        self._states: dict[Value, State] = {}

    def through(self, graph: Graph, inputs: Sequence[State]) -> list[State]:
        """The states of the outputs. Raises Unproven if the batch decides a size or a failure."""
        self._states.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if not isinstance(node.op, views.Input):
                self._states.update(zip(node.outputs, self._results(node), strict=True))
        for effect in graph.effects:
            if isinstance(state := self._states[effect], Mixed):
                raise Unproven(state.reason)
        return [self._states[value] for value in graph.outputs]

    def counts_rows(self, *dims: Dim) -> bool:
        return not sym.symbols_in(*dims).isdisjoint(self._batch.symbols)

    def per_row(self, dim: Dim) -> Dim | None:
        """What one row adds to a dim that is proportional to the batch's size."""
        share = sym.exact_quotient(dim, self._batch)
        return None if share is None or self.counts_rows(share) else share

    def _results(self, node: Node) -> list[State]:
        given = [self._states[value] for value in node.inputs]
        if isinstance(node.op, If):
            states = self._branches(node, node.op, given)
        elif isinstance(node.op, While):
            states = self._loop(node, node.op, given)
        elif isinstance(node.op, WriteRow):
            return [self._write_row(node, given)]
        else:
            states = [self._result(node, given)] * len(node.outputs)
        return [self._checked(node, value, state) for value, state in zip(node.outputs, states)]

    def _checked(self, node: Node, value: Value, state: State) -> State:
        """Holds every rule to the shape that `Rows` and None promise."""
        axes = [axis for axis, size in enumerate(value.shape) if self.counts_rows(size)]
        if isinstance(state, Mixed) or (state is None and not axes):
            return state
        if state is not None and axes == [state.axis] and self._inner(value, state) is not None:
            return state
        return _mixed(node, "does not keep one slice for each row of the batch")

    def _inner(self, value: Value, rows: Rows) -> Dim | None:
        share = self.per_row(value.shape[rows.axis])
        return None if share is None else sym.exact_quotient(share, rows.outer)

    def _result(self, node: Node, given: list[State]) -> State:
        op = node.op
        if isinstance(op, Gather) and (own := self._gather_within_rows(node, op, given)):
            return own
        if mixed := _first_mixed(given):
            return mixed
        if isinstance(op, views.Reshape | views.Broadcast):
            return self._reshaped(node, given[0])
        settings = op.starts + op.steps if isinstance(op, views.Slice) else op.attributes_of(Expr)
        if self.counts_rows(*settings):
            what = "the position in the batch" if isinstance(op, views.Iota) else "the batch's size"
            return _mixed(node, f"uses {what} as a value")
        if isinstance(op, DefineDim) and given[0]:
            return _mixed(node, "takes a size from the data")

        landed = set()
        for operand, state in enumerate(given):
            if isinstance(state, Rows):
                axis = _axis_in_result(op, node.inputs, operand, state.axis)
                if axis is None:
                    known = "works across the batch"
                    return _mixed(node, known if isinstance(op, _RULED) else "may mix rows")
                landed.add(Rows(axis, state.outer))
        if len(landed) > 1:
            return _mixed(node, "combines different rows of the batch")
        return landed.pop() if landed else None

    def _reshaped(self, node: Node, state: State) -> State:
        (x,), shape = node.inputs, node.output.shape
        axis = next((axis for axis, size in enumerate(shape) if self.counts_rows(size)), None)
        if isinstance(node.op, views.Broadcast):
            if isinstance(state, Rows):
                same = shape[state.axis] == x.shape[state.axis]
                return state if same else _mixed(node, "broadcasts across the batch")
            return Rows(axis) if axis is not None and x.shape[axis] == 1 else None
        if not isinstance(state, Rows):
            return None
        before = sym.product(x.shape[: state.axis]) * state.outer
        outer = sym.exact_quotient(before, sym.product(shape[:axis]))
        if axis is None or outer is None or self._inner(node.output, Rows(axis, outer)) is None:
            return _mixed(node, "reshapes across the batch")
        return Rows(axis, outer)

    def _gather_within_rows(self, node: Node, op: Gather, given: list[State]) -> Rows | None:
        """For x[arange(batch), i] and its flattened forms, where the index names its own row."""
        (x, *indices), (rows, *states) = node.inputs, given
        if not isinstance(rows, Rows) or rows.outer != 1:
            return None
        number = rows.axis - op.axis
        if not 0 <= number < len(indices):
            return None
        index, inner = indices[number], self._inner(x, rows)
        axis = next((a for a, size in enumerate(index.shape) if self.counts_rows(size)), None)
        if axis is None or inner is None:
            return None
        others = states[:number] + states[number + 1 :]
        if any(state != Rows(axis) for state in others):
            return None
        return Rows(op.axis + axis) if stays_in_its_row(index, axis, self._batch, inner) else None

    def _branches(self, node: Node, op: If, given: list[State]) -> list[State]:
        _require_shared_condition(node, given[0])
        first, second = (self.through(side, given[1:]) for side in op.subgraphs())
        return [_either(node, a, b) for a, b in zip(first, second)]

    def _loop(self, node: Node, op: While, given: list[State]) -> list[State]:
        carried, total = len(op.body.outputs), len(node.outputs)
        states, logs = given[:carried], op.body.inputs[carried:total]
        while True:  # a state can change only by becoming Mixed, so this ends
            _require_shared_condition(node, states[0])
            after = self.through(op.body, [*states, *[None] * len(logs), *given[total:]])
            joined = [_either(node, a, b) for a, b in zip(states, after)]
            if joined == states:
                return states + [self._states[log] for log in logs]
            states = joined

    def _write_row(self, node: Node, given: list[State]) -> State:
        """A log is flat, and holds one `x` for each trip. Nothing reads it inside the loop."""
        (log, x, _), state = node.inputs, given[1]
        if isinstance(state, Rows):
            trips = sym.exact_quotient(log.size, x.size)
            if trips is None:
                state = _mixed(node, "stacks values whose size the data decides")
            else:
                state = Rows(0, trips * sym.product(x.shape[: state.axis]) * state.outer)
        self._states[log] = state
        return given[2]


def _axis_in_result(op: Op, inputs: Sequence[Value], operand: int, axis: int) -> int | None:
    """Where an operand's axis ends up, if the op treats each position along it separately."""
    rank = inputs[operand].rank
    if isinstance(op, views.Transpose):
        return op.perm.index(axis)
    if isinstance(op, Gather):
        indexed = len(inputs) - 1
        if operand > 0:
            return op.axis + axis
        if axis >= op.axis + indexed:
            return axis - indexed + inputs[1].rank
        return axis if axis < op.axis else None
    if isinstance(op, Scatter):
        indexed = len(inputs) - 2
        in_result = axis if operand == 0 else axis - inputs[2].rank + indexed
        return in_result if operand < 2 and in_result >= indexed else None
    if isinstance(op, MatMul) and operand == 1 and axis == rank - 2:
        return inputs[0].rank - 1
    if isinstance(op, views.Windows) and axis == rank - 1:
        return axis + len(op.kernel)
    return axis if _leaves_alone(op, inputs[operand], operand, axis) else None


def _leaves_alone(op: Op, x: Value, operand: int, axis: int) -> bool:
    if isinstance(op, Pointwise | Copy | Check):
        return True
    if isinstance(op, RowOp):
        return axis not in op.axes
    if isinstance(op, MatMul):
        return axis < x.rank - 1
    if isinstance(op, Attention):
        return axis < x.rank - 2
    if isinstance(op, Conv):
        return operand == axis == 0
    if isinstance(op, Sample):  # with no `spaces`, the last operands describe the levels
        return axis == 0 and (bool(op.spaces) or operand < 3)
    if isinstance(op, Recurrence):
        return axis == 1
    if isinstance(op, views.Windows | MergeRuns):
        return axis == 0
    if isinstance(op, views.Slice):
        return (op.starts[axis], op.steps[axis], op.shape[axis]) == (0, 1, x.shape[axis])
    if isinstance(op, Pad):
        return op.before[axis] == op.after[axis] == 0
    return isinstance(op, Concat) and axis != op.axis


def _mixed(node: Node, what: str) -> Mixed:
    name = f'node "{node.origins[0]}" ({node.op.name})' if node.origins else node.op.name
    return Mixed(f"{name} {what}")


def _first_mixed(states: Sequence[State]) -> Mixed | None:
    return next((state for state in states if isinstance(state, Mixed)), None)


def _either(node: Node, a: State, b: State) -> State:
    if a == b:
        return a
    return _first_mixed([a, b]) or _mixed(node, "moves the rows of the batch")


def _require_shared_condition(node: Node, condition: State) -> None:
    if condition is not None:
        raise Unproven(_mixed(node, "has a condition that depends on the batch").reason)
