"""Reading an element's bits as another type."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, TensorType, Value
from glassrt.ir.ops.elementwise import Pointwise, cast
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ShapeError
from glassrt.symbolic.indexing import Index


@dataclass(frozen=True)
class Bitcast(Pointwise):
    source: DType
    dtype: DType

    def infer(self, x: Value) -> TensorType:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise ShapeError(f"{x.dtype} and {self.dtype} differ in width")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.source, copy=False).view(self.dtype)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        x = reader.call("convert", self.source, reader.read(node.inputs[0], index))
        return reader.call("bitcast", self.dtype, x)

    def simplify(self, x: Value) -> Value | None:
        if isinstance(x.op, Bitcast):
            return bitcast(x.inputs[0], self.dtype)
        return super().simplify(x)


def bitcast(x: Value, dtype: DType) -> Value:
    """Types narrower than a byte count as one byte, with their bits at the low end."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype == dtypes.BOOL:
        return cast(bitcast(x, dtypes.UINT8), dtype)
    if x.dtype == dtypes.BOOL:
        return bitcast(cast(x, dtypes.UINT8), dtype)
    return apply(Bitcast(x.dtype, dtype), x)
