"""Imports a whole model."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend import limits
from glassrt.compiler.frontend.extra_outputs import add_outputs
from glassrt.compiler.frontend.inputs import (
    ElementSymbol,
    check_shape_names,
    declared_inputs,
    io_dtype,
    symbolic_inputs,
)
from glassrt.compiler.frontend.model_file import proto_of
from glassrt.compiler.frontend.nodes import NodeImporter, loose_axes_of, name_new_nodes
from glassrt.compiler.frontend.outcomes import ImportedNode, imported_nodes
from glassrt.compiler.frontend.stacked import is_sequence
from glassrt.ir import Graph, Value, ops, small_tensors
from glassrt.ir.allowance import new_allowance
from glassrt.ir.apply import apply
from glassrt.ir.ops.random import NextRun, start_generator
from glassrt.ir.ops.views import Slice
from glassrt.ir.scope import new_scope
from glassrt.plan.options import BuildOptions
from glassrt.plan.signature import HostValue, Requirement, Signature, TensorSpec
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.support import dtypes
from glassrt.support.errors import BuildError, ModelError, UnsupportedError
from glassrt.symbolic import Dim, Expr, Shape, Source, Symbol


@dataclass
class ImportedModel:
    graph: Graph
    signature: Signature
    nodes: Sequence[ImportedNode] = ()


@dataclass
class InputPlan:
    """Inputs as another import has found them, in place of those that the file declares."""

    specs: Mapping[str, TensorSpec]
    stored: Mapping[str, Shape]  # the model reads only a corner of those that have more room
    elements: Mapping[str, Dim]  # in place of these symbols for elements of inputs
    host_values: bool  # whether the host may read other elements
    kept: Container[str]  # the state, which it never reads


def import_model(
    source: SourceModel,
    options: BuildOptions,
    fixed: Mapping[str, np.ndarray] | None = None,
    plugins: PluginSet | None = None,
    refuted: frozenset[str] = frozenset(),
    plan: InputPlan | None = None,
) -> ImportedModel:
    """The graph is specialized for the inputs in `fixed`, and against the `refuted` guesses."""
    model = proto_of(source)
    add_outputs(model.graph, options.extra_outputs)
    importer = NodeImporter(model, source, plugins)
    importer.refuted = refuted
    importer.plugins.require(options.plugins, "compiling it again needs that")
    importer.refuse_unsupported(model.graph)
    limits.check_calls(model.graph, importer.functions, importer.function_called_by)
    inputs = declared_inputs(model.graph)
    check_shape_names(inputs, options.shapes)
    known = [x.name for x in inputs] + [info.name for info in model.graph.output]
    for name in options.io_dtypes:
        if name not in known:
            raise BuildError(f'io_dtypes names "{name}", but the inputs and outputs are {known}')

    if plan:
        specs = [dataclasses.replace(plan.specs[x.name], dtype=x.dtype) for x in inputs]
    else:
        specs = symbolic_inputs(inputs, options.shapes)
    while True:
        try:
            imported = _import_graph(importer, model.graph, specs, options, fixed or {}, plan)
            break
        except ModelError:
            if importer.guessed_ones and importer.may_guess_ones:
                importer.may_guess_ones = False
            elif not importer.refuted.issuperset(importer.guesses):  # as if a count is always 1
                importer.refuted = importer.refuted.union(importer.guesses)
            else:
                raise
    same = _same_symbols(imported.signature.requirements)
    if same and not plan:
        # The graph has shown which dims are the same. Starting from that gives simpler shapes.
        specs = [
            dataclasses.replace(spec, shape=tuple(sym.substitute(dim, same) for dim in spec.shape))
            for spec in specs
        ]
        imported = _import_graph(importer, model.graph, specs, options, fixed or {})
    return dataclasses.replace(imported, nodes=imported_nodes(model, importer.outcomes))


def _import_graph(
    importer: NodeImporter,
    proto: onnx.GraphProto,
    specs: list[TensorSpec],
    options: BuildOptions,
    fixed: Mapping[str, np.ndarray],
    plan: InputPlan | None = None,
) -> ImportedModel:
    importer.subgraph_imports.clear()
    importer.guesses.clear()
    with new_scope() as scope, new_allowance():
        start_generator()
        inputs, names = [], {}
        for number, spec in enumerate(specs):
            dtype = io_dtype(spec.name, spec.dtype, options.io_dtypes)
            inputs.append(_input(number, dataclasses.replace(spec, dtype=dtype), plan))
            given = apply(
                Slice((0,) * len(spec.shape), (1,) * len(spec.shape), spec.shape), inputs[-1]
            )
            given = ops.constant(fixed[spec.name]) if spec.name in fixed else given
            names[spec.name] = ops.cast(given, spec.dtype)
        name_new_nodes(names.values(), ())
        given_names = dict(names)

        def run_graph() -> list[Any]:
            names.clear()
            importer.outcomes.clear()
            names.update(given_names)
            return importer.run_graph(proto, ChainMap(names), importer.opsets)

        results = importer.branches.settle(run_graph)

        outputs: dict[str, Value] = {}
        for info, result in zip(proto.output, results):
            if result is None or is_sequence(result):
                raise UnsupportedError(f'output "{info.name}" is not a tensor')
            if not isinstance(result, Value):
                raise ModelError(f'output "{info.name}" has no value')
            outputs[info.name] = ops.cast(
                result, io_dtype(info.name, result.dtype, options.io_dtypes)
            )
        name_new_nodes(outputs.values(), ())

    graph = Graph(inputs, list(outputs.values()), scope.effects)
    requirements = list({(r.left, r.right): r for r in scope.requirements[::-1]}.values())[::-1]
    used = _symbols_used(graph, requirements)
    squeezed = {n: tuple(a.axis for a in loose_axes_of(ChainMap(names), n)) for n in outputs}
    signature = Signature(
        [dataclasses.replace(spec, dtype=x.dtype) for spec, x in zip(specs, inputs)],
        [TensorSpec(n, x.dtype, x.shape, squeezed=squeezed[n]) for n, x in outputs.items()],
        requirements,
        [HostValue(s.expr, s.input, s.position) for s in used if isinstance(s, ElementSymbol)],
        [s.expr for s in used if s.source is Source.CAPACITY],
        list(dict.fromkeys(importer.guesses)),
        is_random=any(isinstance(node.op, NextRun) for node in graph.nodes),
    )
    return ImportedModel(graph, signature)


def _input(number: int, spec: TensorSpec, plan: InputPlan | None) -> Value:
    limits.check_shape(spec.name, spec.shape)
    value = ops.placeholder(spec.dtype, plan.stored[spec.name] if plan else spec.shape, spec.name)
    small = small_tensors.is_small(spec.shape) and value.rank <= 1
    if small and spec.dtype in (dtypes.INT32, dtypes.INT64):
        symbols = [
            ElementSymbol(f"input#{number}[{i}]", spec.name, i) for i in range(sym.hint(value.size))
        ]
        known = plan.elements if plan else {}
        on_host = not plan or (plan.host_values and spec.name not in plan.kept)
        if on_host or all(x.key in known for x in symbols):
            elements = (known.get(x.key, x.expr) for x in symbols)
            value.symbolic = small_tensors.object_array(elements, spec.shape)
    return value


def _symbols_used(graph: Graph, requirements: list[Requirement]) -> list[Symbol]:
    used = set(sym.symbols_in(*(dim for r in requirements for dim in (r.left, r.right))))
    for node in graph.all_nodes():
        used |= node.symbols
        used.update(node.op.attributes_of(Symbol))
    used |= sym.symbols_in(*(s.high for s in used if s.high is not None))
    return sorted(used)


def _same_symbols(requirements: list[Requirement]) -> dict[Symbol, Dim]:
    same: dict[Symbol, Dim] = {}
    for requirement in requirements:
        sides = (sym.substitute(dim, same) for dim in (requirement.left, requirement.right))
        atoms = [dim.atom if isinstance(dim, Expr) else None for dim in sides]
        kept, dropped = (a if isinstance(a, Symbol) else None for a in atoms)
        if kept is None or dropped is None or kept == dropped or kept.span != dropped.span:
            continue
        if kept.source is dropped.source is Source.SHAPE:
            same = {s: sym.substitute(dim, {dropped: kept.expr}) for s, dim in same.items()}
            same[dropped] = kept.expr
    return same
