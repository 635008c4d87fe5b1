"""The small types that the rest of the module passes around."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from glassrt.runtime.host_arrays import in_native_order
from glassrt.support.errors import UnsupportedError
from glassrt.trt.enums import DATA_TYPES, NUMPY_TYPES, DataType


class OutOfScopeError(UnsupportedError, NotImplementedError, AttributeError):
    """A part of TensorRT that is not offered. It is an AttributeError so that `hasattr` works."""


class Scoped:
    """Takes a `with`, which frees nothing: scripts return objects from inside such blocks."""

    __slots__ = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


_OF_RELEASE_8 = re.compile(
    r"\w*binding\w*|execute(_async(_v2)?)?|build_engine|max_(batch|workspace)_size"
    r"|min_timing_iterations|get_(location|shape|strides|profile_shape(_input)?)|set_shape_input"
    r"|add_(convolution|deconvolution|pooling|padding|fully_connected)"
)


class PointsToRelease8:
    """Says where to find a name that release 10 has dropped."""

    __slots__ = ()

    if not TYPE_CHECKING:  # which would take any name for valid

        def __getattr__(self, name: str) -> Any:
            raise self._missing(name)

    def _missing(self, name: str) -> AttributeError:
        kind = type(self).__name__
        message = f"{kind} has no attribute {name!r}"
        if _OF_RELEASE_8.fullmatch(name) and not hasattr(type(self), name):
            message += (
                " in release 10. For release 8, write `from glassrt import trt8 as trt`, "
                "or run `glassrt as-tensorrt --release 8`"
            )
        return AttributeError(message)


class Flagged:
    """Keeps an enum's members as the bits of `flags`."""

    __slots__ = ()
    flags: int

    def set_flag(self: Any, flag: Any) -> None:
        self.flags |= 1 << int(flag)

    def clear_flag(self: Any, flag: Any) -> None:
        self.flags &= ~(1 << int(flag))

    def get_flag(self, flag: Any) -> bool:
        return bool(self.flags >> int(flag) & 1)


class Dims(list[int]):
    """A shape that acts as a tuple, except that its sizes can be assigned. -1 is dynamic."""

    MAX_DIMS = 8

    def __init__(self, shape: Iterable[Any] = ()) -> None:
        super().__init__(map(operator.index, shape))

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, list | tuple) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return tuple(self) != tuple(other) if isinstance(other, list | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __add__(self, other: Iterable[int]) -> tuple[int, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[int]) -> Any:
        return [*other, *self] if isinstance(other, list) else (*other, *self)

    def __repr__(self) -> str:
        return repr(tuple(self))


class _FixedRankDims(Dims):
    def __init__(self, *sizes: Any) -> None:
        super().__init__(sizes[0] if len(sizes) == 1 else sizes)


class Dims2(_FixedRankDims):
    pass


class Dims3(_FixedRankDims):
    pass


class Dims4(_FixedRankDims):
    pass


class DimsHW(Dims2):
    pass


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self):,} bytes>"

    __str__ = __repr__


class Weights:
    """Weights(array), or Weights(type, address, count) for memory that the caller keeps alive."""

    def __init__(self, a: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        self._address = int(ptr)
        self._array = None if isinstance(a, DataType) else in_native_order(np.asarray(a))
        if self._array is not None and self._array.dtype not in DATA_TYPES:
            raise TypeError(f"weights cannot be of type {self._array.dtype}")
        self.dtype: DataType = a if self._array is None else DATA_TYPES[self._array.dtype]
        self.size = int(count) if self._array is None else self._array.size

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * self.dtype.itemsize)

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> np.ndarray:
        if self._array is not None:
            return self._array.ravel()
        from glassrt.trt.devices import read_anywhere

        return read_anywhere(self._address, NUMPY_TYPES[self.dtype], (self.size,))
