"""Hands the names of ONNX nodes on, from what a pass takes out to what it puts in."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from glassrt.ir import Node, Role, Value
from glassrt.ir.graph import ancestors
from glassrt.ir.origins import Serving, note_removal
from glassrt.plan.account import Reason


def name_rebuilt(old: Node, results: tuple[Value, ...]) -> None:
    """Building it again may have folded it, or found that it changes nothing."""
    origins = old.origins if old.origins is not None else ()
    new = _unnamed(results)
    for node in new:
        node.origins = origins
    if not new and not isinstance(origins, Serving):
        _note_without_node(origins, results[0], old.op.role is Role.VIEW)


def name_duplicate(old: Node, first: Node, kept: Value) -> None:
    """`first` is computed in the same way, and has become `kept`, which stands for both."""
    own = kept.node.origins or ()
    names = [name for name in old.origins or () if name not in own]
    if not names or isinstance(old.origins, Serving):
        return
    if kept.array is not None:
        _note_without_node(names, kept, False)
    elif old.op.role is kept.op.role and old.op.role in (Role.ANCHOR, Role.ROW):
        # So that its precision can be set. The last name stays last, as ranges are stored by it.
        kept.node.origins = (*names, *own)
    elif old.op.role is not Role.VIEW and first.origins:
        others = (name for name in names if name not in first.origins)
        note_removal(others, Reason.DUPLICATE, first.origins[-1])


def name_replacement(value: Value, replacement: Value) -> None:
    """Its new nodes stand for the part of the graph that it takes over."""
    new, gone = _unnamed((replacement,)), _bypassed(value, replacement)
    named = [node for node in gone if node.op.role is not Role.VIEW] or gone
    serves = isinstance(value.node.origins, Serving)
    if not serves:
        named = [node for node in named if not isinstance(node.origins, Serving)]
    origins = tuple(dict.fromkeys(name for node in named for name in node.origins or ()))

    anchors = [node for node in new if node.op.role is Role.ANCHOR]
    before = set(_unnamed(x for node in anchors for x in node.inputs)).difference(anchors)
    for node in new:
        node.origins = Serving(origins) if serves or node in before else origins
    if replacement.array is not None and not serves:
        _note_without_node(origins, replacement, False)

    # A rule that computes a constant in NumPy leaves no trace of what it was made from.
    made = [x for x in _tables(new, replacement) if x.node.serial > value.node.serial]
    for table in (x for x in made if not x.node.folding.parts):
        table.node.folding.parts.update(x.node.folding for x in _tables(gone))


def _note_without_node(names: Iterable[str], result: Value, is_view: bool) -> None:
    if result.array is not None:
        result.node.folding.names.update(names)
        note_removal(names, Reason.CONSTANT)
    elif not is_view:
        note_removal(names, Reason.UNCHANGED)


def _unnamed(values: Iterable[Value]) -> list[Node]:
    return ancestors(values, stop=lambda node: node.origins is not None)


def _tables(nodes: list[Node], *others: Value) -> list[Value]:
    operands = [*others, *(x for node in nodes for x in node.inputs)]
    return [x for x in operands if x.array is not None and x.array.size > 1]


def _bypassed(value: Value, replacement: Value) -> list[Node]:
    """What the value depends on and its replacement does not, in order.

    Both are walked together from the newest node back, until only the replacement's are left.
    """
    is_needed = {value.node: False, replacement.node: True}
    pending = [(-node.serial, node) for node in is_needed]
    heapq.heapify(pending)
    gone: list[Node] = []
    undecided = sum(not needed for needed in is_needed.values())
    while undecided:
        _, node = heapq.heappop(pending)
        needed = is_needed[node]
        if not needed:
            gone.append(node)
            undecided -= 1
        for operand in (x.node for x in node.inputs if x.array is None):
            if operand not in is_needed:
                is_needed[operand] = needed
                undecided += not needed
                heapq.heappush(pending, (-operand.serial, operand))
            elif needed and not is_needed[operand]:
                is_needed[operand] = True
                undecided -= 1
    return gone[::-1]
