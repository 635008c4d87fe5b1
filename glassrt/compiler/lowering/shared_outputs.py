"""Lets later steps read a result from the caller's output array, so that it is stored once."""

from __future__ import annotations

from glassrt.compiler.fusion import Schedule
from glassrt.ir import Graph, Value
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.ops.external import ExternalCall
from glassrt.support import dtypes


def share_output_buffers(schedule: Schedule) -> Schedule:
    """Applies where one kernel would write the same bytes twice, as with a key/value cache."""
    graph = schedule.graph
    group_of = {value: group for group in schedule.groups for value in group.stores}
    outputs = list(graph.outputs)
    for position, output in enumerate(outputs):
        source, group = _before_rounding(output.inputs[0]), group_of[output]
        # A plugin's result would be copied there by a kernel of its own.
        by_plugin = isinstance(source.op, ExternalCall)
        is_stored = by_plugin or source in group.stores
        same_bytes = is_stored and schedule.storage(source) == output.dtype
        # An op that works in place would change its operand's buffer.
        if same_bytes and source not in outputs and not _is_overwritten(source, graph):
            group.stores.remove(output)
            outputs[position] = source
    groups = [group for group in schedule.groups if group.stores]
    return Schedule(Graph(graph.inputs, outputs, graph.effects), groups, schedule.precision)


def _before_rounding(value: Value) -> Value:
    rounds = isinstance(value.op, Cast) and value.dtype in dtypes.HALVES
    return value.inputs[0] if rounds and value.inputs[0].dtype == dtypes.FLOAT32 else value


def _is_overwritten(value: Value, graph: Graph) -> bool:
    return any(node.op.in_place or node.op.subgraphs() for node in graph.users[value])
