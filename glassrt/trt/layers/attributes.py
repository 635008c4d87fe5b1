"""A layer's attributes. Each checks what it is given, and a change outdates the layer's shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassrt.plan import bit_packing
from glassrt.support import dtypes
from glassrt.support.errors import GlassError, ModelError
from glassrt.trt.basics import Dims, Weights
from glassrt.trt.enums import NUMPY_TYPES, DataType, Enum

if TYPE_CHECKING:
    from glassrt.trt.layers.base import ILayer

Check = Callable[[Any], Any]  # gives the value to keep, or raises one of REFUSALS
REFUSALS = (TypeError, ValueError, OverflowError, GlassError)


class Attribute:
    """Setting it drops the input that it `replaces`. A callable default takes the layer."""

    def __init__(self, check: Check, default: Any = None, replaces: int | None = None) -> None:
        self._check, self._default, self._replaces = check, default, replaces

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: ILayer | None, owner: type | None = None) -> Any:
        if layer is None:
            return self
        if self._name not in layer._attributes:
            return self._default(layer) if callable(self._default) else self._default
        value = layer._attributes[self._name]
        if isinstance(value, FlatWeights):
            return value.array
        return type(value)(value) if isinstance(value, list) else value

    def __set__(self, layer: ILayer, value: Any) -> None:
        try:
            self.assign(layer, value)
        except ModelError as error:
            layer._fail(error)

    def assign(self, layer: ILayer, value: Any) -> None:
        try:
            layer._attributes[self._name] = self._check(value)
        except REFUSALS as error:
            raise ModelError(f"{self._name} is not valid: {error}") from None
        if self._replaces is not None:
            layer._connect(self._replaces, None)
        layer._outdate()


class Permutation(Dims):
    """Axes that it leaves out stay where they are."""

    def __init__(self, order: Iterable[int] = range(Dims.MAX_DIMS)) -> None:
        super().__init__(order)


class FlatWeights(NamedTuple):
    """As in TensorRT, the array is the caller's until the build copies it."""

    array: np.ndarray
    identity: tuple[int, int]  # the address and count, by which set_weights_name knows it


def flat_weights(given: Any) -> FlatWeights:
    if not isinstance(given, Weights):
        given = Weights() if given is None else Weights(given)
    address = given._address if given._array is None else given._array.ctypes.data
    if not given.size:
        array = np.empty(0, NUMPY_TYPES[given.dtype])
    elif not address:
        raise ValueError("the weights have no address")
    elif given._array is None and given.dtype.itemsize < 1:
        packed = Weights(DataType.UINT8, address, given.nbytes).numpy()
        array = np.asarray(bit_packing.from_bytes(packed, NUMPY_TYPES[given.dtype], [given.size]))
    else:
        array = given.numpy()
    array = array.astype(dtypes.FLOAT32) if array.dtype == dtypes.FLOAT64 else array
    return FlatWeights(array, (address, given.size))


def integer(low: int | None = None, high: int | None = None) -> Check:
    def check(value: Any) -> int:
        number = operator.index(value)
        if low is not None and number < low:
            raise ValueError(f"{number} is below {low}")
        if high is not None and number > high:
            raise ValueError(f"{number} is above {high}")
        return int(np.int64(number))

    return check


def dims(low: int | None = None, lengths: range | None = None) -> Check:
    def check(value: Any) -> Dims:
        sizes = Dims(map(integer(low), value))
        if lengths and len(sizes) not in lengths:
            raise ValueError(f"{sizes} must have {lengths[0]} to {lengths[-1]} numbers")
        return sizes

    return check


def permutation(value: Any) -> Permutation:
    return Permutation(dims(0)(value))


def real(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError(f"{value!r} is not a number")
    return float(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    value.encode()  # ONNX's strings are UTF-8
    return value


def member(kind: Any, *among: Enum) -> Check:
    def check(value: Any) -> Enum:
        if not isinstance(value, kind):
            raise TypeError(f"{value!r} is not a {kind.__name__}")
        if among and value not in among:
            raise ValueError(f"{value.name} is none of {', '.join(x.name for x in among)}")
        return value

    return check


def one_axis(value: Any) -> int:
    mask = integer(1)(value)
    if mask.bit_count() != 1:
        raise ValueError(f"the mask {mask:#b} must name one axis")
    return mask


index_type = member(DataType, DataType.INT32, DataType.INT64)
