"""What all layers share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from glassrt.support.errors import ModelError
from glassrt.trt.enums import DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, text
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.logs import fail

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Writer, Written
    from glassrt.trt.network import INetworkDefinition

_SOURCES = (LayerType.CONSTANT, LayerType.FILL, LayerType.PLUGIN_V2, LayerType.PLUGIN_V3)


class ILayer:
    """A subclass declares its attributes, and `_write` turns them and its inputs into nodes."""

    _kind: Any  # a LayerType
    _most_inputs: ClassVar[int] = 0  # for set_input, if that can add any
    _shape_inputs: ClassVar[Sequence[int]] = ()  # those whose values decide a shape
    _output_count: ClassVar[int] = 1
    _needs_explicit_batch: ClassVar[bool] = False
    _converts: ClassVar[bool] = False  # whether an output type is a conversion, and not a precision

    metadata = Attribute(text, "")

    def __init__(self, network: INetworkDefinition) -> None:
        self._network, self._position = network, len(network._layers)
        self._name = f"(Unnamed Layer* {self._position}) [{self._title}]"
        self._onnx_name = ""  # its node's, in the latest build
        self._attributes: dict[str, Any] = {}
        self._inputs: list[ITensor | None] = []
        self._outputs: list[ITensor | None] = []
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}
        self._written: Written | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # how scripts reach the attributes of a layer from get_layer
            own = vars(self).get("_own_class", type(self))
            value = own if issubclass(own, value) else type(self)
        elif not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        """Tools print all of these as the layer's attributes."""
        return [name for name in super().__dir__() if not name.startswith("_")]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ILayer) and vars(self) is vars(other)

    def __hash__(self) -> int:
        return self._position

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        try:
            self._name = text(name)
            self._network._failures.clear()  # they have the old one
        except (TypeError, ValueError) as error:
            self._fail(error)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return item_at(self._inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return item_at(self._outputs, index)

    def set_input(self, index: int, tensor: ITensor) -> bool:
        if index not in range(count := max(self._most_inputs, len(self._inputs))):
            return self._fail(f"it has no input {index}, as it takes {count}")
        try:
            self._check_input(index, tensor)
        except ModelError as error:
            return self._fail(error)
        self._connect(index, tensor)
        self._outdate()
        return True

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
        if not isinstance(dtype, DataType) or index not in range(len(self._outputs)):
            self._fail(f"its output {index} cannot be given the type {dtype!r}")
            return
        self._output_types[index] = dtype
        self._outdate()

    def get_output_type(self, index: int) -> DataType:
        output = self.get_output(index)
        return self._output_types.get(index) or (output.dtype if output else DataType.FLOAT)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)
        self._outdate()

    def _write(self, w: Writer, *inputs: Any) -> Any:
        """Gives the output, or a sequence of them. An absent input is None, or is left off."""
        raise NotImplementedError

    @property
    def _operands(self) -> Sequence[ITensor | None]:
        """What its shapes are inferred from."""
        return self._inputs

    @property
    def _title(self) -> str:
        return type(self).__name__.removeprefix("I").removesuffix("Layer")

    @property
    def _converted_to(self) -> DataType | None:
        """Weakly typed networks convert by setting the type of an output."""
        return self._output_types.get(0) or item_at(self._outputs, 0)._dtype

    def _set_up(self, inputs: Sequence[ITensor], attributes: dict[str, Any]) -> None:
        """Raises a ModelError, before it has touched the network, if an argument is wrong."""
        if self._needs_explicit_batch and self._network._batch_axes:
            raise ModelError("it needs a network with the EXPLICIT_BATCH flag")
        require(inputs or self._kind in _SOURCES, "it needs an input")
        for index, tensor in enumerate(inputs):
            self._check_input(index, tensor)
        for name, value in attributes.items():
            getattr(type(self), name).assign(self, value)
        suffixes = [f"_{index + 1}" for index in range(self._count_outputs(inputs))]
        for index, tensor in enumerate(inputs):
            self._connect(index, tensor)
        for suffix in [""] if len(suffixes) == 1 else suffixes:
            self._outputs.append(ITensor(self._network, f"{self.name}_output{suffix}", self))

    def _count_outputs(self, inputs: Sequence[ITensor]) -> int:
        return self._output_count

    def _check_input(self, index: int, tensor: ITensor) -> None:
        if not isinstance(tensor, ITensor):
            raise ModelError(f"its input {index} must be an ITensor, not {type(tensor).__name__}")
        if tensor._network is not self._network:
            raise ModelError(f'its input "{tensor.name}" belongs to another network')

    def _connect(self, index: int, tensor: ITensor | None) -> None:
        self._inputs += [None] * (index + 1 - len(self._inputs))
        if old := self._inputs[index]:
            old._readers.remove(self)
        if tensor:
            tensor._readers.append(self)
        self._inputs[index] = tensor
        while self._inputs and self._inputs[-1] is None:
            self._inputs.pop()

    def _outdate(self) -> None:
        for tensor in filter(None, self._outputs):
            tensor._outdate()

    def _fail(self, cause: object) -> bool:
        return fail(self._network._logger, f'layer "{self.name}": {cause}')

    def _as_listed(self) -> ILayer:
        """Activations and pools hide `type` with their own. A network lists those as plain layers.

        Such a twin has the very same state.
        """
        if type(self).type is ILayer.type:
            return self
        self._own_class, self._kind = type(self), self._kind
        twin = object.__new__(ILayer)
        twin.__dict__ = vars(self)
        return twin

    @property
    def type(self) -> Any:
        return self._kind


def item_at(items: Sequence[Any], index: int) -> Any:
    return items[index] if 0 <= index < len(items) else None


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ModelError(problem)
