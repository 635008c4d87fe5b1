"""Infers shapes and types by importing one layer at a time, so that each is imported only once."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.inputs import guessed_size
from glassrt.compiler.frontend.model_file import tensor_data
from glassrt.compiler.frontend.nodes import NodeImporter, NodeSite
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.ir import Value, ops
from glassrt.ir.ops.random import start_generator
from glassrt.ir.scope import new_scope
from glassrt.plan.source import SourceModel
from glassrt.plugins.loading import PluginSet
from glassrt.support.dtypes import DType
from glassrt.support.errors import GlassError, ModelError, notices_to
from glassrt.trt.enums import NUMPY_TYPES
from glassrt.trt.layers.base import ILayer
from glassrt.trt.layers.parsed import ParsedLayer, ParsedTensor
from glassrt.trt.layers.plugins import PluginLayer
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.layers.writer import Writer, stand_in

if TYPE_CHECKING:
    from glassrt.trt.network import INetworkDefinition


def in_order(
    wanted: Iterable[ITensor],
    is_done: Callable[[ITensor], bool],
    needs: Callable[[ITensor], Iterable[ITensor | None]],
) -> Iterator[ITensor]:
    """Each tensor that is not done, once those that it needs are. The caller then does it."""
    pending, entered = list(wanted)[::-1], set()
    while pending:
        tensor = pending[-1]
        if is_done(tensor):
            pending.pop()
        elif missing := [x for x in needs(tensor) if x and not is_done(x)]:
            if tensor in entered:
                name = tensor._layer.name if tensor._layer else tensor.name
                raise ModelError(f'layer "{name}": it depends on its own output')
            entered.add(tensor)
            pending += missing[::-1]
        else:
            yield tensor


class Inference:
    def __init__(self, network: INetworkDefinition) -> None:
        self._network = network
        self._importer = _importer_with([])
        self._numbers = itertools.count()  # of symbols, so that no two layers make the same
        self._named_dims: dict[str, sym.Dim] = {}

    def value_of(self, wanted: ITensor) -> Value:
        """Raises the error of the first layer whose inputs and attributes do not fit."""
        for tensor in in_order([wanted], lambda x: x._value is not None, _operands_of):
            layer = tensor._layer
            with self._importing(f'layer "{layer.name}"' if layer else f'tensor "{tensor.name}"'):
                if layer is None:
                    tensor._value = self._leaf(tensor)
                    continue
                values = self._parsed(layer) if isinstance(layer, ParsedLayer) else self._run(layer)
            for output, value in zip(layer._outputs, values):
                if output is not None:
                    output._value = value
        if not isinstance(wanted._value, Value):
            raise ModelError(f'"{wanted.name}" is not a tensor')
        return wanted._value

    @contextmanager
    def _importing(self, label: str) -> Iterator[None]:
        with new_scope() as scope, notices_to(lambda message: None):  # the build gives them
            scope._numbers = self._numbers
            start_generator()
            try:
                yield
            except SpecializationNeeded:
                raise ModelError(f"{label}: its ranks and axes must be constant") from None
            except GlassError as error:
                if getattr(error, "located", False):
                    raise
                raise type(error)(f"{label}: {error}") from None
            except (LookupError, ValueError, ArithmeticError, TypeError) as error:
                raise ModelError(f"{label}: its inputs do not fit ({error})") from error

    def _run(self, layer: ILayer) -> Sequence[Value]:
        has_plugins = isinstance(layer, PluginLayer)
        importer = _importer_with(layer._plugins) if has_plugins else self._importer  # type: ignore[attr-defined]
        layer._written, values = Writer(importer, layer).run()
        return values

    def _leaf(self, tensor: ITensor) -> Value:
        if isinstance(tensor, ParsedTensor) and tensor._onnx_name in self._initializers:
            stored = self._initializers[tensor._onnx_name]
            return stand_in(tensor_data(stored, tensor._model._source)[0])
        sizes = tensor._full_shape
        if sizes is None:
            raise ModelError("its rank is not known; set its shape")
        # A file's names are only hints, and nodes must not be written as if those held.
        axes = tensor._dimension_names if isinstance(tensor, ParsedTensor) else range(len(sizes))
        names = {axis: tensor._name_of_axis(axis) for axis in axes}
        return self._placeholder(NUMPY_TYPES[tensor._own_dtype], sizes, names)

    def _placeholder(self, dtype: DType, sizes: Sequence[int], names: dict[int, Any]) -> Value:
        def dim(axis: int) -> sym.Dim:
            name, key = names.get(axis), f"size#{next(self._numbers)}"
            hint = guessed_size(name or "", axis, len(sizes))
            new = sym.symbol(key, sym.Source.SHAPE, 0, None, hint)
            return self._named_dims.setdefault(name, new) if name else new

        shape = [size if size >= 0 else dim(axis) for axis, size in enumerate(sizes)]
        return ops.placeholder(dtype, shape)

    def _parsed(self, layer: ParsedLayer) -> Sequence[Any]:
        importer, node = self._model_importer, onnx.NodeProto()
        node.CopyFrom(layer._node)
        node.input[:] = [f"input {i}" if x else "" for i, x in enumerate(layer._inputs)]
        names = ChainMap({name: x._value for name, x in zip(node.input, layer._inputs) if x})
        names.update((x._onnx_name, x._value) for x in layer._captured)
        try:
            NodeSite(importer, node, names, importer.opsets, layer.name).convert()
        except SpecializationNeeded:  # the engine will specialize, and the file may have the ranks
            facts = [x and x._model.facts(x._onnx_name) for x in layer._outputs]  # type: ignore[attr-defined]
            if any(fact and fact[1] is None for fact in facts):
                raise
            return [fact and self._placeholder(fact[0], [-1] * len(fact[1]), {}) for fact in facts]
        # An empty optional is None, which would pass for a value that is not inferred yet.
        return [[] if names.get(name) is None else names[name] for name in node.output]

    @functools.cached_property
    def _model_importer(self) -> NodeImporter:
        model = self._network._model
        assert model is not None
        importer = NodeImporter(model._proto, model._source, PluginSet(model.plugins))
        graph = model._proto.graph
        importer.unknown_nodes(graph)  # loads the installed plugins
        declared = onnx.GraphProto(value_info=[*graph.value_info, *graph.output])
        importer.run_graph(declared, ChainMap(), {})  # plugins take their types from those
        return importer

    @functools.cached_property
    def _initializers(self) -> dict[str, onnx.TensorProto]:
        assert self._network._model is not None
        return {tensor.name: tensor for tensor in self._network._model._proto.graph.initializer}


def _operands_of(tensor: ITensor) -> Sequence[ITensor | None]:
    if failure := tensor._network._failures.get(tensor):
        raise failure.with_traceback(None)
    return tensor._layer._operands if tensor._layer else ()


def _importer_with(plugins: list[Any]) -> NodeImporter:
    return NodeImporter(onnx.ModelProto(), SourceModel(b"", {}), PluginSet(plugins))
