"""Ops over whole rows: reductions, scans, softmax and normalization. All keep their rank."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import small_tensors
from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.number_limits import wrapped
from glassrt.ir.ops import views
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index

# The elementwise function that folds two elements, for each kind of reduction.
COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_UFUNCS: dict[str, Any] = {"add": np.add, "mul": np.multiply, "maximum": np.maximum}
_UFUNCS["minimum"] = np.minimum

# Up to this many elements, one lane folds a whole row by itself (a 7x7 window).
MAX_UNROLLED = 49


def identity_of(kind: str, dtype: DType) -> float:
    if kind in ("max", "min"):
        return dtypes.lowest(dtype) if kind == "max" else dtypes.highest(dtype)
    return int(kind == "prod")


@dataclass(frozen=True)
class RowOp(Op):
    role = Role.ROW
    axes: tuple[int, ...]

    def infer(self, x: Value) -> TensorType:
        return x.type

    def permuted(self, perm: tuple[int, ...]) -> Op:
        return dataclasses.replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))

    def row_length(self, x: Value) -> Dim:
        return sym.product(x.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Reduce(RowOp):
    kind: str

    @property
    def name(self) -> str:
        return f"reduce_{self.kind}"

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, tuple(1 if a in self.axes else d for a, d in enumerate(x.shape)))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        ufunc = _UFUNCS[COMBINERS[self.kind]]
        # NumPy adds pairwise only along the innermost axis, so long rows need more bits.
        count = math.prod(x.shape[axis] for axis in self.axes)
        wide = x.dtype == np.float32 and ufunc is np.add and count > 256
        initial = identity_of(self.kind, x.dtype)
        total = ufunc.reduce(x, self.axes, np.float64 if wide else x.dtype, None, True, initial)
        return total / count if self.kind == "mean" else total

    def symbolic(self, x: Value) -> np.ndarray | None:
        if self.kind not in ("sum", "prod") or x.dtype != dtypes.INT64:
            return None
        totals = _UFUNCS[COMBINERS[self.kind]].reduce(x.symbolic, self.axes, keepdims=True)
        return small_tensors.map_elements(lambda total: wrapped(total, x.dtype), totals)

    def simplify(self, x: Value) -> Value | None:
        length = self.row_length(x)
        if length == 0:
            empty = np.nan if self.kind == "mean" else identity_of(self.kind, x.dtype)
            return views.full(self.infer(x).shape, empty, x.dtype)
        return x if length == 1 else None


@dataclass(frozen=True)
class UnrolledReduce(Reduce):
    """A short reduction, such as a pooling window, that needs no kernel of its own kind."""

    role = Role.PULL

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        (x,) = node.inputs
        total = None
        ranges: list[Iterable[Dim]] = [
            range(sym.hint(size)) if axis in self.axes else [index[axis]]
            for axis, size in enumerate(x.shape)
        ]
        for source in itertools.product(*ranges):
            item = reader.read(x, source)
            total = reader.call(COMBINERS[self.kind], x.dtype, total, item) if total else item
        assert total is not None
        return self.finished(reader, x, total)

    def finished(self, reader: Reader, x: Value, total: Element) -> Element:
        if self.kind != "mean":
            return total
        count = reader.literal(sym.hint(self.row_length(x)), x.dtype)
        return reader.call("div", x.dtype, total, count)


@dataclass(frozen=True)
class Scan(RowOp):
    """The running sum or product along one axis, each element included."""

    kind: str = "sum"

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return _UFUNCS[COMBINERS[self.kind]].accumulate(x, self.axes[0], x.dtype)

    def simplify(self, x: Value) -> Value | None:
        return x if self.row_length(x) == 1 else None


@dataclass(frozen=True)
class Softmax(RowOp):
    unfused: str = ""  # if it belongs to an attention: why that is not one op

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        weights = np.exp(x - x.max(self.axes, keepdims=True, initial=-np.inf))
        weights /= Reduce(self.axes, "sum").evaluate(weights).astype(x.dtype)
        return weights


@dataclass(frozen=True)
class Normalize(RowOp):
    """(x - mean) / sqrt(variance + epsilon); without `center`, the root mean square norm."""

    epsilon: float
    center: bool = True

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        mean = Reduce(self.axes, "mean").evaluate
        centered = x - mean(x).astype(x.dtype) if self.center else x
        return centered / np.sqrt(mean(centered * centered) + self.epsilon).astype(x.dtype)


def _axes(x: Value, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({views.positive_axis(axis, x.rank) for axis in axes}))


def reduce(kind: str, x: Value, axes: Iterable[int], keep: bool = True) -> Value:
    """`kind` is sum, mean (floats only), prod, max or min."""
    axes = _axes(x, axes)
    result = apply(Reduce(axes, kind), x)
    return result if keep else views.squeeze(result, *axes)


def scan(kind: str, x: Value, axis: int) -> Value:
    return apply(Scan(_axes(x, [axis]), kind), x)


def softmax(x: Value, axes: Iterable[int]) -> Value:
    return apply(Softmax(_axes(x, axes)), x)


def normalize(x: Value, axes: Iterable[int], epsilon: float, center: bool = True) -> Value:
    return apply(Normalize(_axes(x, axes), float(epsilon), center), x)
