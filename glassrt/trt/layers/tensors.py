"""A network's tensors. Shapes and types are inferred when they are asked for, and then kept."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from glassrt.support.errors import GlassError
from glassrt.trt.basics import Dims
from glassrt.trt.enums import DATA_TYPES, DataType, LayerType, TensorFormat, TensorLocation, mask_of
from glassrt.trt.layers.attributes import REFUSALS, dims, integer, text
from glassrt.trt.logs import fail

if TYPE_CHECKING:
    from glassrt.trt.layers.base import ILayer
    from glassrt.trt.network import INetworkDefinition


class ITensor:
    """Another `dtype` or `allowed_formats` applies where it enters or leaves the engine."""

    is_execution_tensor = True
    broadcast_across_batch = False

    def __init__(self, network: INetworkDefinition, name: str, layer: ILayer | None = None) -> None:
        self.name = name
        self.allowed_formats = mask_of([TensorFormat.LINEAR])
        self.dynamic_range: tuple[float, float] | None = None
        self._network, self._layer = network, layer
        self._readers: list[ILayer] = []  # once for each input that it is
        self._value: Any = None  # the importer's, while it is up to date
        self._location: Any = None
        self._dtype: DataType | None = None  # these three as the script has set them
        self._shape: Dims | None = None
        self._dimension_names: dict[int, str] = {}
        network._tensors.append(self)

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}: {self.dtype} {self.shape}>"

    @property
    def dtype(self) -> DataType:
        return self._dtype or self._own_dtype

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        try:
            self._dtype = DataType(dtype)
        except ValueError as error:
            self._fail(error)
        self._outdate()

    @property
    def shape(self) -> Dims:
        """It is empty, with an error in the logger, if the layers before it do not fit together."""
        try:
            return self._own_shape if self._shape is None else Dims(self._shape)
        except GlassError as error:
            fail(self._network._logger, error)
            return Dims()

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        try:
            self._require_input("shape")
            self._shape = dims(-1)(shape)
        except REFUSALS as error:
            self._fail(error)
        self._outdate()

    @property
    def location(self) -> Any:
        on_host = self.is_network_input and self.is_shape_tensor
        return self._location or (TensorLocation.HOST if on_host else TensorLocation.DEVICE)

    @location.setter
    def location(self, location: Any) -> None:
        self._location = location

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        """Whether its values decide a shape."""
        pending, seen = [self], {self}
        while pending:
            tensor = pending.pop()
            for layer in tensor._readers:
                if any(layer.get_input(index) is tensor for index in layer._shape_inputs):
                    return True
                if layer._kind != LayerType.SHAPE:
                    pending += (new := set(filter(None, layer._outputs)) - seen)
                    seen |= new
        return False

    def set_dynamic_range(self, min: float, max: float) -> bool:
        self.dynamic_range = min, max
        return True

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    def set_dimension_name(self, index: int, name: str | None) -> None:
        """Dynamic dims with one name must have one size."""
        try:
            self._require_input("dimension names")
            self._dimension_names[integer(0, len(self.shape) - 1)(index)] = text(name or "")
        except REFUSALS as error:
            self._fail(error)
        self._outdate()

    def get_dimension_name(self, index: int) -> str | None:
        return self._dimension_names.get(index) or None

    @property
    def _own_dtype(self) -> DataType:
        """Scripts ask for it while a layer's attributes are still incomplete."""
        tensor: ITensor | None = self
        seen = set()
        while tensor is not None and tensor not in seen:
            seen.add(tensor)
            try:
                return DATA_TYPES.get(self._network._inferred(tensor).dtype, DataType.FLOAT)
            except GlassError:
                tensor = tensor._layer.get_input(0) if tensor._layer else None
        return DataType.FLOAT

    @property
    def _own_shape(self) -> Dims:
        shape = self._network._inferred(self).shape[self._network._batch_axes :]
        return Dims(size if isinstance(size, int) else -1 for size in shape)

    @property
    def _full_shape(self) -> Sequence[int] | None:
        """With an implicit batch. None if the rank is not known."""
        return [*[-1] * self._network._batch_axes, *self.shape]

    @property
    def _is_reshaped(self) -> bool:
        """Whether a parsed model's word on its shape may be out of date."""
        return True

    def _name_of_axis(self, axis: int) -> str | None:
        """An axis of the full shape."""
        own = axis - self._network._batch_axes
        return self.get_dimension_name(own) if own >= 0 else "implicit_batch"

    def _outdate(self) -> None:
        """Forgets what was inferred for it, and from it."""
        self._network._failures.clear()
        pending = list(filter(None, self._layer._outputs)) if self._layer else [self]
        while pending:
            tensor = pending.pop()
            if tensor._value is not None:
                tensor._value = None
                pending += (x for layer in tensor._readers for x in layer._outputs if x)

    def _require_input(self, what: str) -> None:
        if not self.is_network_input:
            raise ValueError(f"it is not an input, so its {what} cannot be set")

    def _fail(self, cause: object) -> None:
        fail(self._network._logger, f'tensor "{self.name}": {cause}')


class AddedInput(ITensor):
    """It has whatever type and shape the script gave it last."""

    @property
    def _own_dtype(self) -> DataType:
        return self._dtype or DataType.FLOAT
