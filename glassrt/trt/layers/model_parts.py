"""What layers add to a model besides nodes: names, weights, and functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from glassrt.compiler.frontend.order import domain_of
from glassrt.support import scratch
from glassrt.trt.layers.attributes import FlatWeights
from glassrt.trt.layers.writer import OPSET, Written

_DOMAIN = "glassrt.layers"
_MULTIPLYING = ("Conv", "ConvTranspose", "MatMul")  # later opsets only gave them more types
_FIRST_IR_WITH_OVERLOADS = 10


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(["", *taken], 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted} ({self._repeats[wanted]})"
        self._repeats[name] = 1
        return name


class ModelParts:
    def __init__(self, proto: onnx.ModelProto, names: Names) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._proto, self._names = proto, names
        self._functions: dict[bytes, onnx.FunctionProto] = {}
        self._shared: dict[str, str] = {}  # the weights, by the name that the script gave them

    def weight(self, weights: FlatWeights, name: str, is_shared: bool) -> str:
        if is_shared and name in self._shared:
            return self._shared[name]
        stored = self._names.fresh(name)
        self.weights[stored] = scratch.kept(weights.array)
        if is_shared:
            self._shared[name] = stored
        return stored

    def node(self, written: Written, title: str, names: Mapping[str, str]) -> onnx.NodeProto:
        """One node for a whole layer, so that it has the layer's name wherever nodes are named.

        It calls a function if the layer needs several nodes, or a newer opset than the model's.
        """
        first, *others = written.nodes
        if not others and self._means_the_same(first) and first.output == written.outputs:
            node = onnx.NodeProto()
            node.CopyFrom(first)
        else:
            inputs = [name for name in names if name not in written.outputs]
            # Calibration caches find the layers that multiply by their op types.
            kinds = (node.op_type for node in written.nodes if node.op_type in _MULTIPLYING)
            function = self._function(next(kinds, f"{title}Layer"), inputs, written)
            node = onnx.helper.make_node(function.name, inputs, written.outputs, domain=_DOMAIN)
            node.overload = function.overload
        node.input[:] = [name and names[name] for name in node.input]
        node.output[:] = [names[name] for name in node.output]
        self.use_domain(node.domain)
        return node

    def use_domain(self, domain: str) -> None:
        if all(domain != domain_of(entry) for entry in self._proto.opset_import):
            self._proto.opset_import.add(domain=domain, version=1)

    def _function(self, name: str, inputs: Sequence[str], written: Written) -> onnx.FunctionProto:
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        function = onnx.helper.make_function(
            _DOMAIN, name, inputs, written.outputs, written.nodes, opsets
        )
        if (key := function.SerializeToString()) not in self._functions:
            function.overload = str(len(self._proto.functions))
            self._functions[key] = function
            self._proto.functions.append(function)
            self._proto.ir_version = max(self._proto.ir_version, _FIRST_IR_WITH_OVERLOADS)
        return self._functions[key]

    def _means_the_same(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type in _MULTIPLYING or not onnx.defs.has(node.op_type):
            return True
        opset = next((x.version for x in self._proto.opset_import if not domain_of(x)), 1)
        return onnx.defs.get_schema(node.op_type, OPSET).since_version <= opset <= OPSET
