"""Converts ONNX nodes, one at a time, into core ops."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import glassrt.compiler.frontend.ops  # noqa: F401 (fills the registry)
from glassrt.compiler.frontend import function_bodies, limits, loose_axes, plugin_nodes
from glassrt.compiler.frontend.branch_guesses import BranchGuesses
from glassrt.compiler.frontend.model_file import numpy_dtype, tensor_data
from glassrt.compiler.frontend.order import (
    domain_of,
    names_read,
    node_name,
    runnable_order,
    subgraphs,
)
from glassrt.compiler.frontend.outcomes import outcome_of
from glassrt.compiler.frontend.registry import (
    NEWEST_KNOWN_OPSET,
    Converter,
    SpecializationNeeded,
    find_converter,
    static_size,
    why_refused,
)
from glassrt.compiler.frontend.schemas import check_node, is_newer_than_known
from glassrt.compiler.frontend.stacked import tensors_of
from glassrt.ir import Node, Value, ops
from glassrt.ir.graph import ancestors, on_device
from glassrt.ir.scope import current_scope
from glassrt.plan import recipes
from glassrt.plan.account import Reason
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.support.abridging import abridged
from glassrt.support.dtypes import DType
from glassrt.support.errors import GlassError, ModelError, UnsupportedError, notice
from glassrt.symbolic import Dim, Source, hint, symbols_in

# What converters raise for inputs and attributes that do not fit together.
_MALFORMED = (LookupError, ValueError, ArithmeticError, TypeError, AttributeError)
Names = ChainMap[str, Any]
Opsets = Mapping[str, int]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in imports}
    for domain, version in opsets.items():
        if abs(version) >= 1 << 31:  # onnx looks schemas up by a C int
            raise ModelError(f"{domain or 'ONNX'} has no opset {version}; the model is damaged")
    return opsets


def is_built_in(domain: str, op_type: str, opset: int) -> bool:
    if find_converter(domain, op_type, opset):
        return True
    refused = why_refused(domain, op_type)
    return not refused and bool(function_bodies.standard_schema(domain, op_type, opset))


def decoded(value: Any) -> Any:
    """An attribute's value, with text for its bytes."""
    if isinstance(value, list):
        return list(map(decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class NodeImporter:
    def __init__(
        self, model: onnx.ModelProto, source: SourceModel, plugins: PluginSet | None = None
    ) -> None:
        self.source = source
        self.plugins = plugins or PluginSet()
        self.declared_types: dict[str, DType] = {}  # of the tensors that plugins make
        self.opsets = opsets_of(model.opset_import)
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self.depth = 0
        self.path: list[str] = []  # the nodes being imported, from the outermost in
        self.place: list[str] = []  # their first outputs, which unlike names are unique
        self.subgraph_imports: Counter[tuple[str, ...]] = Counter()  # by path
        self.levels_imported_again = 0
        # Whether a dynamic dim that is typically 1 is guessed to be 1, and whether any was.
        self.may_guess_ones, self.guessed_ones = True, False
        self.outcomes: dict[str, Reason] = {}  # by node
        self.branches = BranchGuesses()
        self.guesses: list[str] = []  # as the signature has them
        self.refuted: frozenset[str] = frozenset()  # those that a run found to be wrong

    def refuse_unsupported(self, graph: onnx.GraphProto) -> None:
        """Name all unsupported operators in one error."""
        unknown = self.unknown_nodes(graph)
        missing: dict[tuple[str, str], list[str]] = {}
        for node, opset in unknown:
            domain = domain_of(node)
            name = f"{domain}.{node.op_type}" if domain else f"{node.op_type} (opset {opset})"
            reason = why_refused(domain, node.op_type)
            missing.setdefault((name, f" ({reason})" if reason else ""), []).append(node_name(node))
        lines = [
            f'  {name}: "{nodes[0]}"'
            + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
            + why
            for (name, why), nodes in sorted(missing.items())
        ]
        custom = (node for node, _ in self.all_nodes(graph) if plugin_nodes.is_custom(node))
        lines += plugin_nodes.explain_tensorrt_libraries(self.plugins, custom, bool(missing))
        if any(not why_refused(domain_of(node), node.op_type) for node, _ in unknown):
            lines.append("A plugin can add an operator: `glassrt plugin new MODEL` starts one.")
        if missing:
            raise UnsupportedError("\n".join(["the model uses unsupported operators:", *lines]))

    def unknown_nodes(self, graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, int]]:
        """Those that nothing can import, with their opsets. Installed plugins get their chance."""
        nodes = list(self.all_nodes(graph))
        unknown = [(node, opset) for node, opset in nodes if not self._is_known(node, opset)]
        kinds = {(node.domain, node.op_type): node for node, _ in nodes}.values()
        if custom := {node.op_type for node in kinds if plugin_nodes.is_custom(node)}.union(
            n.op_type for n, _ in unknown
        ):
            self.plugins.load_installed(custom, {node.op_type for node, _ in unknown})
        for node, _ in nodes if self.plugins.plugins else ():
            if plugin := plugin_nodes.plugin_for(self.plugins, node):
                self.plugins.used[plugin.op_type] = Path(plugin.file).name
        return [entry for entry in unknown if not plugin_nodes.plugin_for(self.plugins, entry[0])]

    def _is_known(self, node: onnx.NodeProto, opset: int) -> bool:
        key = (domain_of(node), node.op_type, node.overload)
        return key in self.functions or is_built_in(domain_of(node), node.op_type, opset)

    def all_nodes(self, graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, int]]:
        """With those of subgraphs, and of the functions that are called."""
        seen = set()
        pending = [(node, self.opsets) for node in graph.node][::-1]
        while pending:
            node, opsets = pending.pop()
            pending += [(child, opsets) for inner in subgraphs(node) for child in inner.node]
            key = self.function_called_by(node)
            if key and key not in seen:
                seen.add(key)
                inner_opsets = {**opsets, **opsets_of(self.functions[key].opset_import)}
                pending += [(child, inner_opsets) for child in self.functions[key].node]
            yield node, opsets.get(domain_of(node), 1)

    def function_called_by(self, node: onnx.NodeProto) -> limits.FunctionKey | None:
        """One of the model's own, unless a plugin takes the node."""
        key = (domain_of(node), node.op_type, node.overload)
        called = key in self.functions and not plugin_nodes.plugin_for(self.plugins, node)
        return key if called else None

    def run_graph(self, graph: onnx.GraphProto, names: Names, opsets: Opsets) -> list[Any]:
        if self.plugins.used:
            typed = (x for x in (*graph.value_info, *graph.output) if x.type.tensor_type.elem_type)
            self.declared_types |= {
                x.name: numpy_dtype(x.type.tensor_type.elem_type) for x in typed
            }
        for tensor in graph.initializer:
            if tensor.name not in names.maps[0]:
                names[tensor.name] = self.constant(tensor)
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self.sparse_constant(sparse)
        return self.run_nodes(graph.node, [info.name for info in graph.output], names, opsets)

    def run_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        names: Names,
        opsets: Opsets,
        caller: str | None = None,
    ) -> list[Any]:
        if self.depth >= limits.MAX_NESTING:
            raise ModelError(limits.TOO_DEEP)
        self.depth += 1
        try:
            for node in runnable_order(nodes, outputs):
                NodeSite(self, node, names, opsets, caller or node_name(node)).convert()
        finally:
            self.depth -= 1
        for name in outputs if self.depth else ():  # the model's own are squeezed after the run
            loose_axes.require_present(loose_axes_of(names, name))
        return [_look_up(names, name, "an output") for name in outputs]

    def constant(self, tensor: onnx.TensorProto) -> Value:
        array, name = tensor_data(tensor, self.source)
        return ops.constant(array, recipe=recipes.named(name, array.dtype) if name else None)

    def sparse_constant(self, sparse: onnx.SparseTensorProto) -> Value:
        values, indices = (tensor_data(t, self.source)[0] for t in (sparse.values, sparse.indices))
        name = sparse.values.name
        limits.check_sparse(name, sparse.dims, values.size)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if indices.ndim == 1:
                dense.flat[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError, TypeError) as error:
            raise ModelError(f'the sparse tensor "{name}" is malformed ({error})') from None
        return ops.constant(dense)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.constant(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.sparse_constant(value)
        return decoded(value)


@dataclass
class NodeSite:
    importer: NodeImporter
    node: onnx.NodeProto
    names: Names
    opsets: Opsets
    origin: str

    def __post_init__(self) -> None:
        self.opset = self.opsets.get(domain_of(self.node), 1)
        self.label = f'{self.node.op_type} "{self.origin}"'
        self._is_call = False
        self._imported: set[int] = set()  # the ids of its subgraphs
        self.inputs = [
            _look_up(self.names, name, self.label) if name else None for name in self.node.input
        ]

    @property
    def place(self) -> tuple[str, ...]:
        return tuple(self.importer.place)

    def convert(self) -> None:
        scope = current_scope()
        outer_label, scope.label = scope.label, self.label
        earlier_effects = len(scope.effects)
        self.importer.path.append(node_name(self.node))
        self.importer.place.append(next(filter(None, self.node.output), ""))
        try:
            results = self._follow_loose_axes(self._results(), earlier_effects)
            for name, result in zip(self.node.output, results):
                if name and isinstance(result, Value):
                    limits.check_result(name, result)
        except SpecializationNeeded as needed:
            needed.reason = needed.reason or f"{self.label} needs it at build time"
            raise
        except GlassError as error:
            raise self._located(error) from None
        except _MALFORMED as error:
            raise self._located(ModelError(f"the node is malformed ({error})")) from error
        except MemoryError as error:
            raise self._located(ModelError("there is not enough memory to import it")) from error
        finally:
            self.importer.path.pop()
            self.importer.place.pop()
            scope.label = outer_label
        wanted = [name for name in self.node.output[len(results) :] if name]
        if wanted:
            raise self._located(UnsupportedError(f"its outputs {wanted} are not supported"))
        self.names.update((name, value) for name, value in zip(self.node.output, results) if name)
        tensors = tensors_of(results)
        made = name_new_nodes([*tensors, *scope.effects[earlier_effects:]], (self.origin,))
        if self._is_call:  # the nodes of its body have named what it made
            made = ancestors(tensors, stop=lambda node: node.origins != (self.origin,))
        self.importer.outcomes[self.origin] = outcome_of(self.node, self.origin, tensors, made)

    def _follow_loose_axes(self, results: tuple[Any, ...], earlier_effects: int) -> tuple[Any, ...]:
        node, effects = self.node, current_scope().effects
        given = [loose_axes_of(self.names, name) for name in node.input]
        own_effects = effects[earlier_effects:]
        del effects[earlier_effects:]
        loose: loose_axes.LooseAxes = ()
        if domain_of(node) or not results or not node.output:
            loose_axes.require_present([axis for axes in given for axis in axes])
        elif loose_axes.squeezes_all_axes(node, self.inputs):
            x, loose = loose_axes.squeeze_counts(results[0], self._guess_for, self.is_refuted)
            results = (x,)
        else:
            loose = loose_axes.passed_on(node, self.inputs, given, results[0])
        effects += own_effects  # they may fail merely because a rank was guessed wrongly
        if loose:
            self.names[_loose_key(node.output[0])] = loose
        return results

    def _guess_for(self, axis: int) -> str:
        return (
            f'Squeeze "{"/".join(self.importer.path)}" has no axes, so the data decides a rank '
            f"(at axis {axis}). `run` compiles for that, unless it varies within a Loop; "
            "a launch needs the axes"
        )

    def call(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) > len(graph.input):
            raise ModelError(f'subgraph "{graph.name}" takes {len(graph.input)} inputs')
        name_new_nodes(tensors_of(inputs), (self.origin,))
        names = self.names.new_child({info.name: x for info, x in zip(graph.input, inputs)})
        importer, again = self.importer, id(graph) in self._imported
        self._imported.add(id(graph))
        importer.subgraph_imports[path := tuple(importer.path)] += 1
        importer.levels_imported_again += again
        try:
            limits.check_imports(importer.subgraph_imports[path], importer.levels_imported_again)
            return importer.run_graph(graph, names, self.opsets)
        finally:
            importer.levels_imported_again -= again

    def guess_is_one(self, size: Dim) -> bool:
        if any(s.source is Source.VALUE for s in symbols_in(size)):
            size = static_size(size)
        if isinstance(size, int):
            return size == 1
        guess = self.importer.may_guess_ones and hint(size) == 1 and not on_device(size)
        self.importer.guessed_ones |= guess
        return guess

    def values_read(self) -> list[Any]:
        return [self.names[name] for name in names_read(self.node) if name in self.names]

    def call_branch(self, graph: onnx.GraphProto) -> list[Any]:
        return self.importer.branches.settle(lambda: self.call(graph, []))

    def guess_truth(self, condition: Dim) -> bool:
        return self.importer.branches.truth_of(condition, self)

    def is_refuted(self, guess: str) -> bool:
        self.importer.guesses.append(guess)
        return guess in self.importer.refuted

    def _results(self) -> tuple[Any, ...]:
        node, domain = self.node, domain_of(self.node)
        if plugin := plugin_nodes.plugin_for(self.importer.plugins, node):
            attributes = {a.name: self.importer.attribute(a) for a in node.attribute}
            # A function's body has names of its own.
            declared = self.importer.declared_types if self.origin == node_name(node) else {}
            return plugin_nodes.import_plugin_node(
                plugin, node, self.origin, self.inputs, attributes, declared
            )
        function = self.importer.functions.get((domain, node.op_type, node.overload))
        if function is not None:
            return self._inline(function)
        converter = find_converter(domain, node.op_type, self.opset)
        check_node(node, domain, self.opset, self.inputs)
        newer = is_newer_than_known(domain, node.op_type, self.opset)
        schema = function_bodies.standard_schema(domain, node.op_type, self.opset)
        if schema and (converter is None or newer):
            return self._inline(function_bodies.standard_body(node, self.opset, self.inputs))
        if converter is None:
            raise UnsupportedError("the operator is not supported")
        if newer:
            notice(
                f"{node.op_type} may have changed by opset {self.opset}; "
                f"it is imported as opset {NEWEST_KNOWN_OPSET} defines it"
            )
        results = self._call(converter)
        return results if isinstance(results, tuple) else (results,)

    def _call(self, converter: Converter) -> Any:
        parameters = converter.signature.parameters
        keywords = {a.name: self.importer.attribute(a) for a in self.node.attribute}
        unknown = [name for name in keywords if name not in parameters or name == "site"]
        if unknown:
            raise UnsupportedError(f"its attributes {unknown} are not understood")
        if "site" in parameters:
            keywords["site"] = self
        inputs = list(self.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            converter.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise ModelError(f"its inputs or attributes do not fit: {error}") from None
        return converter.function(*inputs, **keywords)

    def _inline(self, function: onnx.FunctionProto) -> tuple[Any, ...]:
        self._is_call = True
        given = dict.fromkeys(function.input) | dict(zip(function.input, self.inputs))
        wanted = [inner for inner, outer in zip(function.output, self.node.output) if outer]
        nodes = function_bodies.instantiate(function, self.node)
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        results = iter(self.importer.run_nodes(nodes, wanted, ChainMap(given), opsets, self.origin))
        return tuple(next(results, None) if name else None for name in self.node.output)

    def _located(self, error: GlassError) -> GlassError:
        if getattr(error, "located", False):
            return error
        given = zip(self.node.input, self.inputs)
        operands = [f"  {name}: {abridged(str(x))}" for name, x in given if name]
        located = type(error)("\n".join([f"{self.label}: {error}", *operands[:8]]))
        located.located = True  # type: ignore[attr-defined]
        return located


def name_new_nodes(values: Iterable[Value], origins: tuple[str, ...]) -> list[Node]:
    new = ancestors(values, stop=lambda node: node.origins is not None)
    for node in new:
        node.origins = origins
        for graph in node.op.subgraphs():
            for inner in graph.all_nodes():
                inner.origins = origins if inner.origins is None else inner.origins
    return new


def loose_axes_of(names: Names, name: str) -> loose_axes.LooseAxes:
    return names.get(_loose_key(name), ())


def _loose_key(name: str) -> str:
    """Beside a tensor's name, so that subgraphs see it in the same scopes."""
    return f"\0loose axes of {name}"


def _look_up(names: Names, name: str, reader: str) -> Any:
    if name not in names:
        raise ModelError(f'{reader} reads "{name}", which nothing produces')
    return names[name]
