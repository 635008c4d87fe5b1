"""Accounts for every ONNX node: a step computes it, or it is in a weight, or it has a reason."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from glassrt.compiler.frontend.outcomes import ImportedNode
from glassrt.compiler.fusion import Schedule
from glassrt.compiler.fusion.origins import all_groups
from glassrt.ir import Role, Value
from glassrt.ir.ops.packed import Unpack
from glassrt.ir.origins import Removal, Serving
from glassrt.plan.account import Account, BufferRecord, NodeRecord, Reason

_NEED_NO_ELEMENTS = (Reason.SIZES, Reason.CONSTANT, Reason.ONLY_MEASURED, Reason.UNUSED)
_PARTS = ("{} codes", "zero points", "scales", "row gains", "column gains")  # as in Packed


@dataclass
class History:
    """What the importer and the passes did with the nodes."""

    nodes: Sequence[ImportedNode]
    removals: Mapping[str, Removal]


def account_for(
    history: History, schedule: Schedule, buffers: Iterable[tuple[Value, int]]
) -> Account:
    """`buffers` has the number of each value that is stored."""
    groups = list(all_groups(schedule))
    packing = {
        operand: part.format(node.op.kind)
        for node in (node for group in groups for node in group.nodes)
        if isinstance(node.op, Unpack)
        for operand, part in zip(node.inputs, _PARTS)
    }
    weights: defaultdict[str, list[int]] = defaultdict(list)
    described: dict[int, BufferRecord] = {}
    for value, number in buffers:
        for name in value.node.folding.all_names() if value.array is not None else ():
            weights[name].append(number)
        described.setdefault(number, BufferRecord(number, _maker_of(value), packing.get(value)))
    computed = {name for group in groups for name in group.origins}
    records = [
        NodeRecord(x.name, x.op_type, x.outputs, x.sources, weights=weights.get(x.name, []))
        for x in history.nodes
    ]
    # Readers come later in nearly all files, so their reasons are known by then.
    for node, record in reversed(list(zip(history.nodes, records))):
        if node.name in computed:
            continue
        record.reason, record.same_as = history.removals.get(node.name, Removal(node.reason))
        record.readers = node.readers
        measured = node.readers and all(
            records[n].reason in _NEED_NO_ELEMENTS for n in node.readers
        )
        if measured and record.reason in (Reason.BYPASSED, Reason.VIEW):
            record.reason = Reason.ONLY_MEASURED
    return Account(records, [x for x in described.values() if x.node or x.packing])


def _maker_of(value: Value) -> str | None:
    """A view, a copy or a cast that a pass has added holds the result of the node before it."""
    node = value.node
    while node.inputs and (
        not node.origins or isinstance(node.origins, Serving) or node.op.role is Role.VIEW
    ):
        node = node.inputs[0].node
    return node.origins[-1] if node.origins else None
