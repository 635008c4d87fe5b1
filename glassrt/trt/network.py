"""A network is a parsed ONNX model. Its layers are the model's nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from glassrt.support.errors import BuildError
from glassrt.trt.basics import Dims, OutOfScopeError, Scoped
from glassrt.trt.enums import DATA_TYPES, DataType, TensorFormat, TensorLocation, mask_of
from glassrt.trt.layer_types import layer_type
from glassrt.trt.logs import warn

if TYPE_CHECKING:
    from glassrt.trt.builder import Builder
    from glassrt.trt.onnx_model import OnnxModel

LAYER_BY_LAYER = (
    "building a network layer by layer is out of GlassRT's scope; "
    "export the model to ONNX, or edit the ONNX file, and read it with OnnxParser"
)


class ITensor:
    """An input or output takes another `name`, `dtype` or `allowed_formats`; an input, `shape`."""

    is_execution_tensor = True

    def __init__(self, network: INetworkDefinition, model: OnnxModel, name: str) -> None:
        self.name = name
        self.allowed_formats = mask_of([TensorFormat.LINEAR])
        self.dynamic_range: tuple[float, float] | None = None
        self.location = TensorLocation.HOST if name in model.shape_inputs else TensorLocation.DEVICE
        self._network, self._model, self._onnx_name = network, model, name
        self._dtype: DataType | None = None  # these two only where they differ from the model's
        self._shape: Dims | None = None

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}: {self.dtype} {self.shape}>"

    @property
    def dtype(self) -> DataType:
        return self._dtype or self._own_dtype

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = None if DataType(dtype) == self._own_dtype else DataType(dtype)

    @property
    def shape(self) -> Dims:
        """A tensor of unknown rank shows as (-1,)."""
        known = self._model.facts(self._onnx_name)[1] if self._shape is None else self._shape
        return Dims((-1,) if known is None else known)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if not self.is_network_input:
            raise BuildError(f'"{self.name}" is not an input, so its shape cannot be set')
        self._shape = Dims(shape)

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        return self._onnx_name in self._model.shape_inputs

    def set_dynamic_range(self, min: float, max: float) -> bool:
        self.dynamic_range = min, max
        return True

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    @property
    def _own_dtype(self) -> DataType:
        return DATA_TYPES.get(self._model.facts(self._onnx_name)[0], DataType.FLOAT)


class ILayer:
    # Tools take any attribute that the class lacks for one of the operator's.
    __slots__ = (
        "_inputs",
        "_onnx_name",
        "_output_types",
        "_outputs",
        "_precision",
        "metadata",
        "name",
        "type",
    )

    def __init__(
        self, name: str, operator: str, inputs: list[ITensor | None], outputs: list[ITensor | None]
    ) -> None:
        self.name, self.type, self.metadata = name, layer_type(operator), f"[ONNX Layer: {name}]"
        self._onnx_name, self._inputs, self._outputs = name, inputs, outputs
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return _at(self._inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return _at(self._outputs, index)

    def set_input(self, index: int, tensor: ITensor) -> None:
        raise OutOfScopeError(f"set_input: {LAYER_BY_LAYER}")

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: DataType) -> None:
        self._precision = precision

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = dtype

    def get_output_type(self, index: int) -> DataType:
        output = self.get_output(index)
        return self._output_types.get(index) or (output.dtype if output else DataType.FLOAT)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)


# Tools that list a network compare a layer's class with these, and assign them to `__class__`.
IConvolutionLayer, IDeconvolutionLayer, IPoolingLayer, IResizeLayer, ISliceLayer = (
    type(f"I{kind}Layer", (ILayer,), {"__slots__": ()})
    for kind in ("Convolution", "Deconvolution", "Pooling", "Resize", "Slice")
)


class INetworkDefinition(Scoped):
    has_implicit_batch_dimension = False

    def __init__(self, builder: Builder, flags: int) -> None:
        self.builder, self.flags = builder, int(flags)
        self.name = "Unnamed Network 0"
        self._model: OnnxModel | None = None
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._layers: list[ILayer] = []
        self._tensors: dict[str, ITensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("add_") or name == "remove_tensor":
            raise OutOfScopeError(f"{name}: {LAYER_BY_LAYER}")
        raise AttributeError(f"GlassRT's INetworkDefinition has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._layers)

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    def get_flag(self, flag: Any) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def get_input(self, index: int) -> ITensor | None:
        return _at(self._inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return _at(self._outputs, index)

    def get_layer(self, index: int) -> ILayer | None:
        return _at(self._layers, index)

    def mark_output(self, tensor: ITensor) -> None:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise TypeError(f"mark_output takes a tensor of this network, not {tensor!r}")
        if tensor not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor in self._outputs:
            self._outputs.remove(tensor)

    def mark_debug(self, tensor: ITensor) -> bool:
        warn(self.builder.logger, "mark_debug has no effect: use mark_output to see a tensor")
        return False

    def _adopt(self, model: OnnxModel) -> None:
        from glassrt.compiler.frontend.order import node_name

        def tensor(name: str) -> ITensor:
            if name not in self._tensors:
                self._tensors[name] = ITensor(self, model, name)
            return self._tensors[name]

        def tensors(names: Iterable[str]) -> list[ITensor | None]:
            return [tensor(name) if name else None for name in names]

        self._model = model
        self._inputs = list(map(tensor, model.input_names))
        self._outputs = list(map(tensor, model.output_names))
        self._layers = [
            ILayer(node_name(node), node.op_type, tensors(node.input), tensors(node.output))
            for node in model.nodes
        ]


def _at(items: list[Any], index: int) -> Any:
    return items[index] if 0 <= index < len(items) else None
