"""Imports a model whose state stays in the context.

The graph's inputs are the model's others, then the kept tensors, then their lengths.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from glassrt import symbolic as sym
from glassrt.compiler.frontend.importer import ImportedModel, InputPlan, import_model
from glassrt.compiler.frontend.nodes import name_new_nodes
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.compiler.frontend.state_shapes import GATE, StateShapes, state_shapes
from glassrt.ir import Graph, Value, ops
from glassrt.ir.apply import apply_many
from glassrt.ir.graph import Length, counted, on_device
from glassrt.ir.ops.effects import define_dim
from glassrt.ir.ops.state import Commit, OpenState
from glassrt.ir.scope import new_scope
from glassrt.plan.options import BuildOptions
from glassrt.plan.signature import Requirement
from glassrt.plan.source import SourceModel
from glassrt.plan.state import State, StateCondition, StateLength, StateTensor
from glassrt.plugins.loading import PluginSet
from glassrt.support import dtypes
from glassrt.support.errors import BuildError, ModelError
from glassrt.symbolic import Dim, Source, Symbol


def import_with_state(
    source: SourceModel, options: BuildOptions, plugins: PluginSet, refuted: frozenset[str]
) -> ImportedModel:
    for name in options.io_layouts.keys() & {*options.state, *options.state.values()}:
        raise BuildError(f'io_layouts names "{name}", which is state')
    options = dataclasses.replace(options, io_dtypes=_paired_dtypes(options))
    importing = functools.partial(import_model, source, options, None, plugins, refuted)
    try:
        plain = importing()
    except SpecializationNeeded as needed:
        raise BuildError(f"an engine with state is compiled once, but {needed.reason}") from None
    shapes = state_shapes(plain, options.state)
    if options.memory_limit and any(sym.symbols_in(x.room) for x in shapes.lengths):
        raise BuildError("with a memory_limit, state that grows needs a range of shapes")

    # A position that the host reads would need a new CUDA graph for each of its values.
    if any(str(x.symbol) not in shapes.totals for x in plain.signature.host_values):
        with contextlib.suppress(SpecializationNeeded, ModelError):
            model = _Import(shapes, host_values=False).run(importing)
            if len(model.signature.capacities) == len(plain.signature.capacities):
                return model
    return _Import(shapes, host_values=True).run(importing)


def _paired_dtypes(options: BuildOptions) -> dict[str, str]:
    chosen = dict(options.io_dtypes)
    for pair in options.state.items():
        if len(named := {chosen[name] for name in pair if name in chosen}) > 1:
            raise BuildError(f'io_dtypes gives "{pair[0]}" and "{pair[1]}" different types')
        chosen |= {name: dtype for dtype in named for name in pair}
    return chosen


class _Import:
    def __init__(self, shapes: StateShapes, host_values: bool) -> None:
        self.shapes, self.host_values = shapes, host_values
        self.counters = [ops.placeholder(dtypes.INT64, (), x.key) for x in shapes.lengths]
        # It is made first, since nodes run in the order of their making.
        opens = OpenState(tuple(shapes.lengths), GATE)
        self.opened = apply_many(opens, *self.counters) if self.counters else ()

    def run(self, importing: Callable[[InputPlan], ImportedModel]) -> ImportedModel:
        shapes = self.shapes
        stored = {name: spec.largest_shape for name, spec in shapes.specs.items()}
        stored |= {tensor.input: tensor.shape for tensor in shapes.tensors}
        names = [tensor.input for tensor in shapes.tensors]
        model = importing(InputPlan(shapes.specs, stored, shapes.totals, self.host_values, names))
        graph, signature = model.graph, model.signature
        inputs = {spec.name: x for spec, x in zip(signature.inputs, graph.inputs)}
        results = {spec.name: x for spec, x in zip(signature.outputs, graph.outputs)}
        kept = [inputs.pop(name) for name in names]
        for tensor, x in zip(shapes.tensors, kept):
            if results[tensor.output].dtype != x.dtype:
                raise BuildError(
                    f'the state "{tensor.input}" is {x.dtype}, '
                    f'but "{tensor.output}" is {results[tensor.output].dtype}'
                )
        new = [results[tensor.output] for tensor in shapes.tensors]

        with new_scope() as scope:
            scope.label = "the state"
            lengths = [self._length(number, new) for number in range(len(shapes.lengths))]
            for tensor, x in zip(shapes.tensors, new):
                _require_same_shape(tensor, x, lengths)
            counts = [ops.dims_tensor([length.after], ()) for length in lengths]
            committed = apply_many(Commit(), *new, *counts, *kept, *self.counters)
        effects = [*self.opened, *graph.effects, *scope.effects, *committed]
        name_new_nodes(effects, ())

        requirements = [*signature.requirements, *scope.requirements]
        state = State(shapes.tensors, lengths, list(_conditions(requirements)))
        self._check_at_start(state)
        outputs = results.keys() - {tensor.output for tensor in shapes.tensors}
        signature = dataclasses.replace(
            signature,
            inputs=[spec for spec in signature.inputs if spec.name in inputs],
            outputs=[spec for spec in signature.outputs if spec.name in outputs],
            requirements=[r for r in requirements if not on_device(r.left, r.right)],
            capacities=[x for x in signature.capacities if x.atom not in state.capacities],
            state=state,
        )
        returned = [results[spec.name] for spec in signature.outputs]
        graph = Graph([*inputs.values(), *kept, *self.counters], returned, effects)
        return ImportedModel(graph, signature, model.nodes)

    def _length(self, number: int, new: list[Value]) -> StateLength:
        length: Length = self.shapes.lengths[number]
        tensor, x = next(pair for pair in zip(self.shapes.tensors, new) if pair[0].length == number)
        assert tensor.axis is not None
        after = sym.select(_is_withheld(tensor, x), length.expr, x.shape[tensor.axis])
        if counted(after) and isinstance(length.room, int):
            ops.require_le(after, length.room, f'"{tensor.input}" is full')
        elif counted(after):
            define_dim(sym.symbol(f"{length}#after", Source.DEVICE, 0, length.room), after)
        return StateLength(length.expr, length.room, after)

    def _check_at_start(self, state: State) -> None:
        """The host does not know the lengths when it launches, or when a graph is replayed."""
        if not self.opened:
            return
        # The bounds of a length would prove all of these, so they are stated without them.
        free: dict[Symbol, Dim] = {
            x: sym.symbol(x.key, Source.DEVICE, 0, x.room) for x in self.shapes.lengths
        }
        fits = [x.room - x.after for x in state.lengths if not counted(x.after)]
        holds = [1 - sym.less(sym.substitute(spare, free), 0) for spare in fits]
        holds += [sym.substitute(condition.holds, free) for condition in state.conditions]
        node = self.opened[0].node
        assert isinstance(node.op, OpenState)
        node.op = dataclasses.replace(node.op, holds=tuple(x for x in holds if x != 1))


def _is_withheld(tensor: StateTensor, new: Value) -> Dim:
    """A merged encoder-decoder returns a batch of 0 for the cross-attention's cache, to keep it."""
    first = new.shape[0] if new.rank and tensor.axis != 0 else 1
    return sym.equal(first, 0) if isinstance(first, int) or counted(first) else 0


def _require_same_shape(tensor: StateTensor, new: Value, lengths: list[StateLength]) -> None:
    wanted = list(tensor.shape)
    if tensor.axis is not None and tensor.length is not None:
        wanted[tensor.axis] = lengths[tensor.length].after
    same = sym.minimum(1, *map(sym.equal, new.shape, wanted))
    problem = f'"{tensor.output}" does not have the shape of "{tensor.input}"'
    ops.require_equal(sym.maximum(same, _is_withheld(tensor, new)), 1, problem)


def _conditions(requirements: list[Requirement]) -> Iterator[StateCondition]:
    for r in requirements:
        if on_device(r.left, r.right):
            yield StateCondition(sym.equal(r.left, r.right), r.message)
