"""Gives chosen inputs and outputs another order in memory. Their shapes stay the model's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from glassrt.compiler.frontend.importer import ImportedModel
from glassrt.ir import Graph, Value, ops
from glassrt.ir.graph import on_device
from glassrt.ir.ops.views import Input, inverse
from glassrt.plan.signature import TensorSpec
from glassrt.support.errors import BuildError


def with_io_layouts(model: ImportedModel, layouts: Mapping[str, str]) -> ImportedModel:
    if not layouts:
        return model
    graph, signature = model.graph, model.signature
    check_layout_names(layouts, signature.inputs + signature.outputs)
    inputs, outputs = (
        [laid_out(spec, layouts.get(spec.name)) for spec in specs]
        for specs in (signature.inputs, signature.outputs)
    )

    new: dict[Value, Value] = {}
    placeholders = list(graph.inputs)
    for position, spec in enumerate(inputs):
        if spec.order:
            stored = ops.placeholder(spec.dtype, spec.stored(spec.shape), spec.name)
            new[placeholders[position]] = _transposed(stored, inverse(spec.order))
            placeholders[position] = stored
    for node in graph.nodes:
        if not isinstance(node.op, Input) and node.output.array is None:
            clone = node.clone([new.get(value, value) for value in node.inputs])
            new.update(zip(node.outputs, clone.outputs))
    results = [
        _transposed(new.get(value, value), spec.order) if spec.order else new.get(value, value)
        for value, spec in zip(graph.outputs, outputs)
    ]
    return ImportedModel(
        Graph(placeholders, results, [new[value] for value in graph.effects]),
        dataclasses.replace(signature, inputs=inputs, outputs=outputs),
        model.nodes,
    )


def check_layout_names(layouts: Mapping[str, str], specs: list[TensorSpec]) -> None:
    names = [spec.name for spec in specs]
    for name in layouts.keys() - names:
        raise BuildError(f'io_layouts names "{name}", but the inputs and outputs are {names}')


def laid_out(spec: TensorSpec, layout: str | None) -> TensorSpec:
    if layout != "channels_last":
        return spec
    if len(spec.shape) < 3 or on_device(*spec.shape):
        raise BuildError(
            f'"{spec.name}" has shape {list(spec.shape)}; channels_last needs at least three '
            "axes, of sizes that the data does not decide"
        )
    return dataclasses.replace(spec, order=(0, *range(2, len(spec.shape)), 1))


def _transposed(x: Value, perm: tuple[int, ...]) -> Value:
    result = ops.transpose(x, perm)
    result.node.origins = result.node.origins or ()
    return result
