"""The nodes and tensors of a parsed ONNX model, as those of a network."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from glassrt.support.errors import GlassError
from glassrt.trt.basics import Dims
from glassrt.trt.enums import DATA_TYPES, DataType
from glassrt.trt.layer_types import layer_type
from glassrt.trt.layers.base import ILayer
from glassrt.trt.layers.tensors import ITensor

if TYPE_CHECKING:
    from glassrt.trt.network import INetworkDefinition
    from glassrt.trt.onnx_model import OnnxModel


class ParsedTensor(ITensor):
    """The model's own word on its type and shape holds until the script edits the model."""

    def __init__(self, network: INetworkDefinition, model: OnnxModel, name: str) -> None:
        super().__init__(network, name)
        self._model, self._onnx_name = model, name

    @property
    def is_shape_tensor(self) -> bool:
        return self._onnx_name in self._model.shape_inputs or super().is_shape_tensor

    def get_dimension_name(self, index: int) -> str | None:
        declared = self._model.dimension_names.get(self._onnx_name, {})
        return (declared | self._dimension_names).get(index) or None

    @property
    def _own_dtype(self) -> DataType:
        return DATA_TYPES.get(self._facts()[0], DataType.FLOAT)

    @property
    def _own_shape(self) -> Dims:
        """A tensor of unknown rank shows as (-1,)."""
        shape = self._facts()[1]
        return Dims((-1,) if shape is None else (n if isinstance(n, int) else -1 for n in shape))

    @property
    def _full_shape(self) -> Sequence[int] | None:
        return None if self._shape is None and self._facts()[1] is None else self.shape

    @property
    def _is_reshaped(self) -> bool:
        return self._shape is not None or (self._layer is not None and self._model.is_edited)

    def _facts(self) -> tuple[Any, Sequence[Any] | None]:
        facts = self._model.facts(self._onnx_name)
        if self._layer and (facts[1] is None or self._model.is_edited):
            with contextlib.suppress(GlassError):  # the build reports it, if it matters
                return self._network._inferred(self).type
        return facts

    def _outdate(self) -> None:
        self._model.is_edited |= self._shape is not None
        super()._outdate()


class ParsedLayer(ILayer):
    """It has no attributes, but its inputs can be replaced."""

    _node: Any
    _captured: list[ParsedTensor]  # what its subgraphs read
    _is_rewired = False

    def set_input(self, index: int, tensor: ITensor) -> bool:
        assert self._network._model is not None
        self._network._model.is_edited = self._is_rewired = True
        return super().set_input(index, tensor)

    @property
    def _operands(self) -> Sequence[ITensor | None]:
        return [*self._inputs, *self._captured]


def adopt(network: INetworkDefinition, model: OnnxModel) -> None:
    from glassrt.compiler.frontend.order import names_read, node_name

    tensors: dict[str, ParsedTensor] = {}

    def tensor(name: str) -> ParsedTensor:
        if name not in tensors:
            tensors[name] = ParsedTensor(network, model, name)
        return tensors[name]

    network._inputs += map(tensor, model.input_names)
    network._outputs += map(tensor, model.output_names)
    for node in model.nodes:
        layer = ParsedLayer(network)
        layer._node, layer._kind = node, layer_type(node.op_type)
        layer._name = layer._onnx_name = node_name(node)
        layer.metadata = f"[ONNX Layer: {layer.name}]"
        layer._inputs = [tensor(name) if name else None for name in node.input]
        layer._outputs = [tensor(name) if name else None for name in node.output]
        layer._captured = list(map(tensor, sorted(names_read(node).difference(node.input))))
        for operand in filter(None, layer._operands):
            operand._readers.append(layer)
        for output in filter(None, layer._outputs):
            output._layer = layer
        network._layers.append(layer)
