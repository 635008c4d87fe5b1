"""Writes a loop as ONNX's Loop, and a conditional as its If."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnx
from onnx import helper

from glassrt.support import dtypes
from glassrt.support.errors import ModelError
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.control import (
    Construct,
    IConditionLayer,
    IIfConditionalOutputLayer,
    IIteratorLayer,
    ILoop,
    ILoopOutputLayer,
    IRecurrenceLayer,
)
from glassrt.trt.layers.enums import LoopOutput, TripLimit
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.layers.writer import code_of

if TYPE_CHECKING:
    from glassrt.trt.layers.export import Export, Scope

_INT64, _BOOL = onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def write(export: Export, construct: Construct, scope: Scope) -> None:
    """Adds its node, and names what that hands to each of the layers that leave it."""
    if isinstance(construct, ILoop):
        _loop(export, construct, scope)
    else:
        _branch(export, construct, scope)


def _branch(export: Export, conditional: Construct, scope: Scope) -> None:
    conditions = conditional._all(IConditionLayer)
    require(conditions, f'conditional "{conditional.name}": it has no condition')
    (condition,) = export.compute([_scalar(conditions[0], is_bool=True)], scope)
    exits, graphs = conditional._all(IIfConditionalOutputLayer), {}
    for side, attribute in enumerate(("then_branch", "else_branch")):
        inner = scope.inner()
        results = [_like_output(export, layer, side, inner) for layer in exits]
        graphs[attribute] = _graph(attribute, inner, [], results)
    names = export.add(scope, conditional.name, "If", [condition], len(exits), **graphs)
    scope.boundaries.update(zip(exits, names))


def _loop(export: Export, loop: ILoop, scope: Scope) -> None:
    count, condition = (loop._limit(kind) for kind in (TripLimit.COUNT, TripLimit.WHILE))
    require(count or condition, f'loop "{loop.name}": it has no trip limit')
    recurrences, exits = loop._all(IRecurrenceLayer), loop._all(ILoopOutputLayer)
    stacked = [layer for layer in exits if layer.kind != LoopOutput.LAST_VALUE]

    def trip(outer: Scope, carried: Sequence[str], number: str) -> Scope:
        """Names for one trip's tensors. Its nodes go into `outer`."""
        inner = scope.inner()
        inner.nodes, inner.loops = outer.nodes, scope.loops | {loop}
        inner.boundaries.update(zip(recurrences, carried))
        inner.boundaries.update(dict.fromkeys(loop._all(IIteratorLayer), number))
        return inner

    def goes_on(outer: Scope, carried: Sequence[str], number: str) -> str:
        """TensorRT asks before each trip, and ONNX before the first and after each."""
        assert condition is not None
        return export.compute([_scalar(condition, is_bool=True)], trip(outer, carried, number))[0]

    initial = export.compute([_input(layer, 0) for layer in recurrences], scope)
    limits = ["", ""]
    if count:
        (given,) = export.compute([_scalar(count, is_bool=False)], scope)
        limits[0] = export.glue(scope, "Cast", given, to=_INT64)
    if condition:
        limits[1] = goes_on(scope, initial, export.glue(scope, "Identity", [0, 1]))

    number, go_on, *carried = (export.names.fresh(f"{loop.name}_in") for _ in (*limits, *initial))
    outer = scope.inner()
    trips = export.glue(outer, "Mul", number, [1, 0])  # an iterator takes it with a flag
    body = trip(outer, carried, trips)
    following = [_next_value(export, layer, body) for layer in recurrences]
    rows = [export.compute([_input(layer, 0)], body)[0] for layer in stacked]
    again = go_on
    if condition:
        again = goes_on(body, following, export.glue(body, "Add", trips, [1, 1]))
    again = export.glue(body, "Identity", export.asserted(again, body, loop))
    inputs = [
        helper.make_tensor_value_info(number, _INT64, []),
        helper.make_tensor_value_info(go_on, _BOOL, []),
        *(onnx.ValueInfoProto(name=name) for name in carried),
    ]
    results = [again, *following, *(export.glue(body, "Identity", row) for row in rows)]
    graph = _graph("body", body, inputs, results)
    names = export.add(scope, loop.name, "Loop", limits + initial, len(results) - 1, body=graph)

    scope.boundaries.update(zip(stacked, names[len(recurrences) :]))
    last = dict(zip(recurrences, names))
    for layer in (layer for layer in exits if layer.kind == LoopOutput.LAST_VALUE):
        source = _input(layer, 0)._layer
        require(source in last, f'layer "{layer.name}": only a recurrence has a last value')
        scope.boundaries[layer] = last[source]  # type: ignore[index]


def _next_value(export: Export, layer: IRecurrenceLayer, body: Scope) -> str:
    first, following = (layer._network._inferred(_input(layer, index)) for index in (0, 1))
    sizes = zip(first.shape, following.shape)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    alike = first.dtype == following.dtype or dtypes.is_float(first.dtype) == dtypes.is_float(
        following.dtype
    )
    fits = first.rank == following.rank and not differs and alike
    require(fits, f'layer "{layer.name}": it starts as {first}, but its next value is {following}')
    return _like_output(export, layer, 1, body)


def _like_output(export: Export, layer: ILayer, index: int, scope: Scope) -> str:
    """One of a layer's inputs, in the type of its output."""
    (name,) = export.compute([_input(layer, index)], scope)
    dtype = layer._network._inferred(layer.get_output(0)).dtype  # type: ignore[arg-type]
    return export.glue(scope, "Cast", name, to=code_of(dtype))


def _input(layer: ILayer, index: int) -> ITensor:
    if tensor := layer.get_input(index):
        return tensor
    raise ModelError(f'layer "{layer.name}": its input {index} has not been set')


def _scalar(layer: ILayer, is_bool: bool) -> ITensor:
    value = layer._network._inferred(_input(layer, 0))
    fits = value.dtype == dtypes.BOOL if is_bool else dtypes.is_integer(value.dtype)
    kind = "bool" if is_bool else "integer"
    require(fits and value.size == 1, f'layer "{layer.name}": it takes one {kind}, not {value}')
    return _input(layer, 0)


def _graph(
    name: str, scope: Scope, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str]
) -> onnx.GraphProto:
    infos = [onnx.ValueInfoProto(name=output) for output in outputs]
    return helper.make_graph(scope.sorted_nodes(outputs), name, inputs, infos)
