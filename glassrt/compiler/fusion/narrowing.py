"""Finds where a group turns FP32 into FP16 by the builder's choice, and may overflow."""

from __future__ import annotations

from dataclasses import dataclass, field

from glassrt.compiler.fusion.bounds import picked_from
from glassrt.compiler.fusion.group import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.fusion.ranges import matrix_operands, name_of
from glassrt.ir import Role, Value
from glassrt.ir.ops.assemble import Pad
from glassrt.ir.ops.recurrence import Recurrence
from glassrt.plan.precisions import FP16_MAX, Narrowing
from glassrt.support import dtypes


@dataclass
class Narrowings:
    """Those that a run has to watch."""

    stores: dict[Value, Narrowing] = field(default_factory=dict)
    operands: dict[Value, Narrowing] = field(default_factory=dict)  # of tensor cores
    casts: dict[Value, Narrowing] = field(default_factory=dict)  # into a plugin's format


def narrowings_of(group: Group, precision: Precision) -> Narrowings:
    found = Narrowings()
    if not precision.choices.watches_overflow or group.subschedules:
        return found
    # What is picked from FP16 tensors fits FP16 again.
    fitting = {x for x in group.reads if precision.storage(x) == dtypes.FLOAT16}

    def fits(value: Value) -> bool:
        return value in fitting or precision.surely_fits(value)

    for node in group.nodes:
        sources = picked_from(node.output)
        filled = isinstance(node.op, Pad) and FP16_MAX < abs(float(node.op.fill)) < float("inf")
        if sources and not filled and all(map(fits, sources)):
            fitting.add(node.output)
        elif precision.converts_for_plugin(node):
            found.casts[node.output] = Narrowing(name_of(node), operands=True)
    root = group.root
    if root.op.role is Role.ANCHOR and precision.chooses_half_operands(root):
        narrowing = Narrowing(name_of(root), operands=True)
        wide = (x for x in matrix_operands(root) if x.dtype == dtypes.FLOAT32)
        found.operands = {x: narrowing for x in wide if not fits(x)}
    if isinstance(root.op, Recurrence) and precision.chooses_half_operands(root):
        state = root.op.operands(root.inputs).initial[0]  # it stands for the later ones too
        found.operands = {state: Narrowing(name_of(root), operands=True)}
    for value in group.stores:
        if precision.chooses_half_storage(value) and not fits(value):
            found.stores[value] = Narrowing(name_of(value.node), operands=False)
    return found
