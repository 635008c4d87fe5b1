"""Tensors as a plugin's functions see them: described in a build, and at an address in a run."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from glassrt import symbolic as sym
from glassrt.runtime.device_arrays import dense_strides
from glassrt.trt.basics import Dims
from glassrt.trt.enums import NUMPY_TYPES, DataType, TensorFormat
from glassrt.trt.python_plugins.expressions import ShapeExpr, ShapeExprs, dim_of

_size_tensor_numbers = itertools.count()


def format_of(layout: str, rank: int) -> Any:
    if layout == "linear":
        return TensorFormat.LINEAR
    return TensorFormat.DHWC if rank == 5 else TensorFormat.HWC


class Shape(Dims):
    """-1 is dynamic. `min`, `opt` and `max` are the profile's, with -1 where it sets no limit."""

    def __init__(self, shape: Iterable[Any] = ()) -> None:
        self._dims = tuple(map(dim_of, shape))
        super().__init__(dim if isinstance(dim, int) else -1 for dim in self._dims)

    def numel(self) -> int:
        if self.is_dynamic:
            raise ValueError(f"the shape {self} is dynamic; use shape_expr.numel()")
        return math.prod(self)

    @property
    def is_dynamic(self) -> bool:
        return -1 in self

    @property
    def opt(self) -> tuple[int, ...]:
        return tuple(map(sym.hint, self._dims))

    @property
    def min(self) -> tuple[int, ...]:
        return self._ends(0)

    @property
    def max(self) -> tuple[int, ...]:
        return self._ends(1)

    def _ends(self, side: int) -> tuple[int, ...]:
        ends = (sym.span(dim)[side] for dim in self._dims)
        return tuple(int(end) if math.isfinite(end) else -1 for end in ends)


class TensorDesc:
    is_size_tensor = False
    has_shape = has_shape_expr = True
    scale = 1.0

    def __init__(
        self, shape_expr: Iterable[Any] = (), dtype: Any = DataType.FLOAT, format: Any = None
    ) -> None:
        self.shape_expr, self.dtype = shape_expr, dtype
        self.format = TensorFormat.LINEAR if format is None else format
        self._aliased_to: TensorDesc | None = None

    def __repr__(self) -> str:
        return f"<TensorDesc {self.dtype} {self.shape_expr}>"

    @property
    def shape_expr(self) -> Any:
        return self._shape_expr

    @shape_expr.setter
    def shape_expr(self, sizes: Iterable[Any]) -> None:
        self._shape_expr = ShapeExprs.from_tuple(sizes)

    @property
    def shape(self) -> Shape:
        return Shape(self._shape_expr)

    @property
    def ndim(self) -> int:
        return len(self._shape_expr)

    @property
    def is_dynamic(self) -> bool:
        return self.shape.is_dynamic

    @property
    def is_aliased(self) -> bool:
        return self._aliased_to is not None

    def numel(self) -> int:
        return self.shape.numel()

    def like(self) -> TensorDesc:
        return TensorDesc(self._shape_expr, self.dtype, self.format)

    def aliased(self) -> TensorDesc:
        """An output that the plugin makes by changing this input in place."""
        made = self.like()
        made._aliased_to = self
        return made

    def get_aliased(self) -> TensorDesc | None:
        return self._aliased_to


class SizeTensorDesc(TensorDesc):
    """An output that holds one size of another output, which the data decides."""

    is_size_tensor = True

    def __init__(self, opt: Any, upper_bound: Any) -> None:
        super().__init__((), DataType.INT32)
        self.opt, self.upper_bound = ShapeExpr(opt), ShapeExpr(upper_bound)
        name, high = f"size_tensor_{next(_size_tensor_numbers)}", dim_of(upper_bound)
        self._dim = sym.symbol(name, sym.Source.DEVICE, 0, high, sym.hint(high))

    def expr(self) -> ShapeExpr:
        return ShapeExpr(self._dim)


def size_tensor(opt: Any, upper_bound: Any) -> SizeTensorDesc:
    return SizeTensorDesc(opt, upper_bound)


def from_shape_expr(shape_expr: Iterable[Any], dtype: Any) -> TensorDesc:
    return TensorDesc(shape_expr, dtype)


@dataclass(eq=False)
class Tensor:
    """It has `__cuda_array_interface__` on a GPU, and `__array_interface__` on the host."""

    data_ptr: int
    dtype: DataType
    shape: Shape
    strides: tuple[int, ...]  # in elements
    format: Any
    is_data_dependent: bool = False  # then `shape` is the upper bound
    scale: float = 1.0
    _on_gpu: bool = False
    _aliased_to: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_aliased(self) -> bool:
        return self._aliased_to is not None

    def numel(self) -> int:
        return self.shape.numel()

    def get_aliased(self) -> Tensor | None:
        return self._aliased_to

    def aliased(self, shape: Sequence[int] | None = None) -> Tensor:
        """The start of the same memory, as a dense tensor of another shape."""
        made = copy.copy(self)
        made._aliased_to, made.is_data_dependent = self, False
        if shape is not None:
            made.shape, made.strides = Shape(shape), dense_strides(tuple(map(int, shape)), 1)
        if made.numel() > self.numel():
            raise ValueError(f"a tensor of shape {self.shape} has no room for {made.shape}")
        return made

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._on_gpu:
            raise AttributeError("this tensor is in the host's memory")
        return self._interface() | {"stream": None}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._on_gpu:
            raise AttributeError("this tensor is in the GPU's memory")
        return self._interface()

    def _interface(self) -> dict[str, Any]:
        dtype, shape = NUMPY_TYPES[self.dtype], tuple(self.shape)
        strides = tuple(stride * dtype.itemsize for stride in self.strides)
        return {
            "version": 3,
            "data": (self.data_ptr, False),
            "typestr": dtype.str,
            "shape": shape,
            "strides": None if strides == dense_strides(shape, dtype.itemsize) else strides,
        }
