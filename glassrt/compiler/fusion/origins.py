"""Tells which ONNX nodes each group computes, and names a node in fusion's reasons."""

from __future__ import annotations

from collections.abc import Iterator

from glassrt.compiler.fusion.group import Group, Schedule
from glassrt.ir import Graph, Node, Role
from glassrt.ir.ops.elementwise import Cast, Copy
from glassrt.ir.origins import Serving


def all_groups(schedule: Schedule) -> Iterator[Group]:
    """Each group, followed by those inside it."""
    for group in schedule.groups:
        yield group
        for inner in group.subschedules:
            yield from all_groups(inner)


def attribute_groups(schedule: Schedule) -> None:
    """An ONNX node is computed where its arithmetic is.

    A convolution also leaves a transpose behind, say, and each group that reads it has that.
    """
    groups = list(all_groups(schedule))
    best: dict[str, int] = {}
    for node in (node for group in groups for node in group.nodes):
        for name in node.origins or ():
            best[name] = max(best.get(name, 0), _share(node))
    for group in groups:
        names = [x for node in group.nodes for x in node.origins or () if _share(node) == best[x]]
        group.origins = list(dict.fromkeys(names))
        # One that only repacks an operand has a part in the node that it does so for.
        served = (node.origins for node in reversed(group.nodes) if _share(node) == 1)
        group.origins = group.origins or list(next(filter(None, served), ())[:1])


def _share(node: Node) -> int:
    """How much it has to do with its origins' results."""
    if node.op.role is Role.VIEW:
        return 0
    return 1 if isinstance(node.origins, Serving) or isinstance(node.op, Cast | Copy) else 2


def reader_label(node: Node, graph: Graph) -> str:
    """One that a pass has added, such as a slice of a merged product, goes by what it leads to."""
    if node.origins and not isinstance(node.origins, Serving):
        return f'{node.op.name} "{node.origins[0]}"'
    reader = node
    while not reader.origins and (users := graph.users[reader.output]):
        reader = users[0]
    if reader.origins:
        return f'{node.op.name} for "{reader.origins[0]}"'
    return f"{node.op.name} for {'an output' if reader.output in graph.outputs else 'the state'}"
