"""Puts plugins' nodes into their formats, and estimates what the conversions around them cost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.plugins.candidates import PluginCandidate
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance
from glassrt.compiler.fusion import Schedule
from glassrt.ir import Graph, Node, Value, ops
from glassrt.ir.apply import apply, apply_many
from glassrt.ir.graph import TensorType, ancestors
from glassrt.ir.ops.elementwise import unwidened
from glassrt.ir.ops.external import Watch
from glassrt.ir.ops.linear import Contraction
from glassrt.ir.ops.views import Input, View, inverse
from glassrt.ir.scope import new_scope
from glassrt.plan.plan import memory_order
from glassrt.plugins.launches import Tensor
from glassrt.support import dtypes

_BYTES_PER_MICROSECOND = 16_000  # for each multiprocessor
_LAUNCH_MICROSECONDS = 1.5

# Takes a node with its new operands, whether it is in a subgraph, and the graph's effects.
_Change = Callable[[Node, bool, list[Value]], tuple[Value, ...]]


def with_formats(graph: Graph, winners: Mapping[PluginInstance, PluginCandidate]) -> Graph:
    """The casts and transposes are ordinary ops, which later passes fuse or cancel."""

    def convert(node: Node, nested: bool, effects: list[Value]) -> tuple[Value, ...]:
        if not isinstance(node.op, PluginCall):
            return node.outputs
        instance, inputs = node.op.instance, node.inputs
        tensors = winners[instance].buffers
        with new_scope(nested=True) as scope:
            operands = [
                ops.transpose(_cast(x, tensor.dtype, own.name), _order(tensor))
                for x, tensor, own in zip(inputs, tensors, instance.given)
            ]
        outputs = tensors[len(inputs) :][: len(node.outputs)]
        types = tuple(TensorType(y.dtype, tuple(y.dims[a] for a in _order(y))) for y in outputs)
        stored = apply_many(PluginCall(types, instance, winners[instance].watched), *operands)
        results = tuple(
            ops.cast(ops.transpose(y, inverse(_order(tensor))), old.dtype)
            for y, tensor, old in zip(stored, outputs, node.outputs)
        )
        for new in ancestors([*results, *scope.effects], stop=lambda n: n.origins is not None):
            new.origins = node.origins
        effects += scope.effects
        return results

    return _rebuilt(graph, convert)


def with_operands_in_memory(graph: Graph) -> Graph:
    """Each operand gets a dense buffer in its own type. Most of these copies fuse away."""
    copies: dict[Value, Value] = {}

    def buffered(x: Value, nested: bool) -> Value:
        # A subgraph's input is the outer graph's buffer, which may be stored in a narrower type.
        is_given = isinstance(x.op, Input) and not nested
        if x.array is not None or isinstance(x.op, PluginCall) or is_given:
            return x
        if x not in copies:
            copies[x] = ops.copy(x)
            copies[x].node.origins = ()
        return copies[x]

    def change(node: Node, nested: bool, effects: list[Value]) -> tuple[Value, ...]:
        if isinstance(node.op, PluginCall):
            node = node.clone([buffered(x, nested) for x in node.inputs])
        return node.outputs

    return _rebuilt(graph, change)


def with_results_watched(graph: Graph) -> Graph:
    """Each reader of a watched FP16 result reports an overflow in it, with no launch of its own."""
    sources: dict[Value, str] = {}  # those results and their views, with their nodes' names

    def watched(x: Value, source: str, reader: Node) -> Value:
        y = apply(Watch(source), x)
        y.node.origins = reader.origins
        return y

    def change(node: Node, nested: bool, effects: list[Value]) -> tuple[Value, ...]:
        found = [sources[x] for x in node.inputs if x in sources]
        if found and (isinstance(node.op, View) or unwidened(node.output) is not node.output):
            sources[node.output] = found[0]
        elif found and isinstance(node.op, Contraction):
            # Tensor cores load their operands directly, and what is not finite spoils their sums.
            return (functools.reduce(lambda y, name: watched(y, name, node), found, node.output),)
        elif found:
            inputs = [watched(x, sources[x], node) if x in sources else x for x in node.inputs]
            node = node.clone(inputs)
        if isinstance(node.op, PluginCall) and node.op.watched:
            for y, in_model in zip(node.outputs, node.op.instance.outputs):
                if y.dtype == dtypes.FLOAT16 and in_model.dtype.itemsize > 2:
                    sources[y] = node.op.instance.node
        return node.outputs

    return _rebuilt(graph, change)


def estimated_microseconds(
    schedule: Schedule, hardware: Hardware, leave_out: set[PluginInstance]
) -> float:
    """From the launches and the bytes moved, which is all that conversions change."""
    total = 0.0
    for group in schedule.groups:
        total += sum(
            estimated_microseconds(inner, hardware, leave_out) for inner in group.subschedules
        )
        if not group.subschedules and getattr(group.root.op, "instance", None) not in leave_out:
            moved = (*group.reads, *group.stores)
            nbytes = sum(sym.hint(x.size) * schedule.storage(x).itemsize for x in moved)
            total += _LAUNCH_MICROSECONDS + moving_microseconds(nbytes, hardware)
    return total


def moving_microseconds(nbytes: int, hardware: Hardware) -> float:
    return nbytes / (_BYTES_PER_MICROSECOND * hardware.multiprocessors)


def _order(tensor: Tensor) -> tuple[int, ...]:
    return memory_order(tensor.layout, tensor.rank)


def _cast(x: Value, dtype: dtypes.DType, name: str) -> Value:
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        low = max(dtypes.lowest(dtype), dtypes.lowest(x.dtype))
        high = min(dtypes.highest(dtype), dtypes.highest(x.dtype))
        if (low, high) != (dtypes.lowest(x.dtype), dtypes.highest(x.dtype)):
            ops.check(
                (x >= low) & (x <= high),
                f'"{name}" has a value that the plugin\'s {dtype} cannot hold',
            )
    return ops.cast(x, dtype)


def _rebuilt(graph: Graph, change: _Change, nested: bool = False) -> Graph:
    new: dict[Value, Value] = {}
    effects: list[Value] = []
    for node in graph.nodes:
        if isinstance(node.op, Input) or node.output.array is not None:
            continue
        inputs = [new.get(value, value) for value in node.inputs]
        op = node.op
        if op.subgraphs():
            op = op.map_attributes(Graph, lambda inner: _rebuilt(inner, change, nested=True))
        new.update(zip(node.outputs, change(node.clone(inputs, op), nested, effects)))
    outputs, kept = (
        [new.get(value, value) for value in values] for values in (graph.outputs, graph.effects)
    )
    return Graph(graph.inputs, outputs, kept + effects)
