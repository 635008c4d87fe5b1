"""Turns a network into an ONNX model: the layers that its outputs need, parsed or added."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glassrt.compiler.frontend.model_file import add_weights, proto_of
from glassrt.compiler.frontend.order import runnable_order
from glassrt.plan.source import SourceModel
from glassrt.trt import onnx_model
from glassrt.trt.layers import subgraphs
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.bodies import Bodies
from glassrt.trt.layers.control import Construct, Exit, IAssertionLayer, ILoopBoundaryLayer
from glassrt.trt.layers.inference import in_order
from glassrt.trt.layers.model_parts import ModelParts, Names
from glassrt.trt.layers.parsed import ParsedLayer, ParsedTensor
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.layers.writer import BOUNDARY, OPSET

if TYPE_CHECKING:
    from glassrt.trt.network import INetworkDefinition

_IR_VERSION = 11


@dataclass
class Scope:
    """A graph in the making. Each node has the position of its layer, by which it is sorted."""

    nodes: list[tuple[int, onnx.NodeProto]] = field(default_factory=list)
    names: ChainMap[ITensor, str] = field(default_factory=ChainMap)
    boundaries: ChainMap[ILayer, str] = field(default_factory=ChainMap)
    loops: frozenset[Construct] = frozenset()  # those around it

    def inner(self) -> Scope:
        return Scope([], self.names.new_child(), self.boundaries.new_child(), self.loops)

    def sorted_nodes(self, outputs: Iterable[str]) -> list[onnx.NodeProto]:
        return runnable_order([node for _, node in sorted(self.nodes, key=lambda x: x[0])], outputs)


class Export:
    """`source` is the model, and `roles` has the layer, role and name of each added weight."""

    def __init__(self, network: INetworkDefinition) -> None:
        self._network, model = network, network._model
        opsets = [helper.make_opsetid("", OPSET)]
        empty = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, graph={"name": "network"}
        )
        proto = proto_of(model._source) if model else empty
        stored = model._source.weights if model else {}
        self.names = Names([*onnx_model.names_in(proto.graph), *stored])
        self.roles: list[tuple[str, str, str]] = []
        self._node_names = Names(x.name for x in network._layers if isinstance(x, ParsedLayer))
        self._parts = ModelParts(proto, self.names)
        self._bodies = Bodies(network._constructs)
        self._weights: dict[tuple[ILayer, str], str] = {}
        self._assertions = [
            (layer, self._bodies.loops_around(layer._inputs[0]))  # type: ignore[arg-type]
            for layer in network._layers
            if isinstance(layer, IAssertionLayer)
        ]
        for layer in network._layers:
            layer._onnx_name = ""

        self._root = root = Scope()
        root.names.update({x: x._onnx_name for x in network._tensors if _is_parsed_leaf(x)})  # type: ignore[attr-defined]
        root.names.update(
            {x: self.names.fresh(x.name) for x in network._inputs if x not in root.names}
        )
        outputs = self.compute(network._outputs, root)
        outputs[0] = self._with_equal_dims(self.asserted(outputs[0], root, None))
        # Without edits, nodes that nothing needs stay too, since a refit may name their weights.
        unedited = all(isinstance(x, ParsedLayer) and not x._is_rewired for x in network._layers)
        for layer in network._layers if unedited else ():
            self.compute(filter(None, layer._outputs), root)
        made = (name for _, node in root.nodes for name in node.output)
        nodes = root.sorted_nodes(made if unedited else outputs)
        del proto.graph.node[:]
        proto.graph.node.extend(nodes)
        inputs = {tensor: root.names[tensor] for tensor in network._inputs}
        source = add_weights(SourceModel(proto.SerializeToString(), stored), self._parts.weights)
        self.source = onnx_model.with_interface(
            source, inputs, dict(zip(network._outputs, outputs))
        )

    def compute(self, tensors: Iterable[ITensor], scope: Scope) -> list[str]:
        """Adds the nodes that the scope still lacks for them, and gives their names."""
        wanted = list(tensors)
        for tensor in in_order(wanted, scope.names.__contains__, lambda x: self._needs(x, scope)):
            layer = tensor._layer
            assert layer is not None
            if isinstance(layer, Exit) and layer not in scope.boundaries:
                subgraphs.write(self, layer._construct, scope)
            if isinstance(layer, ParsedLayer):
                self._add_parsed(layer, scope)
            else:
                self._add_written(layer, scope)
        return [scope.names[tensor] for tensor in wanted]

    def asserted(self, name: str, scope: Scope, loop: Construct | None) -> str:
        """The same tensor, once the assertions of that loop, or of no loop, have held."""
        for layer, loops in self._assertions:
            if (loop in loops and loops <= scope.loops) if loop else not loops:
                (holds,) = self.compute(filter(None, layer._inputs), scope)
                name = self._assert(scope, layer.name, name, holds, layer.message)
        return name

    def add(
        self,
        scope: Scope,
        name: str,
        op_type: str,
        inputs: Sequence[str],
        count: int = 1,
        **attributes: Any,
    ) -> list[str]:
        """A node that is no layer's. Its operator must mean the same in all opsets."""
        outputs = [self.names.fresh(f"{name}_{op_type.lower()}") for _ in range(count)]
        node = helper.make_node(
            op_type, inputs, outputs, self._node_names.fresh(name), **attributes
        )
        scope.nodes.append((0, node))
        return outputs

    def glue(self, scope: Scope, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """As `add`, for a node that computes next to nothing. A list is a constant."""
        names = [
            self.glue(scope, "Constant", value=numpy_helper.from_array(np.array(x, np.int64)))
            if isinstance(x, list)
            else x
            for x in inputs
        ]
        return self.add(scope, f"({op_type})", op_type, names, **attributes)[0]

    def _assert(self, scope: Scope, name: str, x: str, holds: str, message: str) -> str:
        self._parts.use_domain("trt")
        return self.add(scope, name, "TRT_Assert", [x, holds], domain="trt", message=message)[0]

    def _with_equal_dims(self, name: str) -> str:
        """A model's names for dims are only hints, but the script's are a promise."""
        first: dict[str, tuple[ITensor, int]] = {}

        def size(tensor: ITensor, axis: int) -> str:
            shape = self.glue(self._root, "Shape", self._root.names[tensor])
            return self.glue(self._root, "Gather", shape, [axis + self._network._batch_axes])

        for tensor in self._network._inputs:
            for axis, label in tensor._dimension_names.items():
                if label and first.setdefault(label, (tensor, axis)) != (tensor, axis):
                    same = self.glue(self._root, "Equal", size(*first[label]), size(tensor, axis))
                    problem = f'"{first[label][0].name}" and "{tensor.name}" must agree in it'
                    name = self._assert(self._root, f"dimension {label}", name, same, problem)
        return name

    def _needs(self, tensor: ITensor, scope: Scope) -> Sequence[ITensor | None]:
        layer = tensor._layer
        require(layer, f'"{tensor.name}" has been removed from the network')
        if isinstance(layer, ParsedLayer):
            return layer._operands
        self._network._inferred(tensor)
        assert layer is not None and layer._written is not None
        own = list(layer._written.inputs.values())
        if isinstance(layer, Exit) and layer not in scope.boundaries:
            return [*self._bodies.read_from_outside(layer._construct), *own]
        if isinstance(layer, ILoopBoundaryLayer) and layer not in scope.boundaries:
            where = f'layer "{layer.name}": what is computed from it is inside "{layer.loop.name}"'
            require(False, f"{where}, and can leave that loop only through add_loop_output")
        return own

    def _add_parsed(self, layer: ParsedLayer, scope: Scope) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(layer._node)
        node.input[:] = [scope.names[x] if x else "" for x in layer._inputs]
        if scope is not self._root:  # it may be needed in more than one subgraph
            node.output[:] = [name and self.names.fresh(name) for name in node.output]
        node.name = layer._onnx_name = layer.name
        scope.names.update({x: name for x, name in zip(layer._outputs, node.output) if x})
        scope.nodes.append((layer._position, node))

    def _add_written(self, layer: ILayer, scope: Scope) -> None:
        written = layer._written
        assert written is not None
        node_name = self._node_names.fresh(layer.name)
        layer._onnx_name = layer._onnx_name or node_name
        names = {local: scope.names[tensor] for local, tensor in written.inputs.items()}
        names |= {role: self._weight(layer, role, scope) for role in written.weights}
        if layer in scope.boundaries:
            names[BOUNDARY] = scope.boundaries[layer]
        for local, tensor in zip(written.outputs, filter(None, layer._outputs)):
            if local not in names:  # a constant's output is its weights
                names[local] = self.names.fresh(tensor.name)
            scope.names[tensor] = names[local]
        if written.nodes:
            node = self._parts.node(written, layer._title, names)
            node.name = node_name
            scope.nodes.append((layer._position, node))

    def _weight(self, layer: ILayer, role: str, scope: Scope) -> str:
        assert layer._written is not None
        weights = layer._written.weights[role]
        if (layer, role) not in self._weights:
            given = self._network._weights_names.get(weights.identity)
            name = self._parts.weight(weights, given or f"{layer.name} {role}", bool(given))
            self._weights[layer, role] = name
            self.roles.append((layer._onnx_name, role, name))
        name, shape = self._weights[layer, role], weights.array.shape
        fits = self._parts.weights[name].shape == shape
        return name if fits else self.glue(scope, "Reshape", name, list(shape))


def _is_parsed_leaf(tensor: ITensor) -> bool:
    return isinstance(tensor, ParsedTensor) and tensor._layer is None
