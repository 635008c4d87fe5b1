"""The products that run on tensor cores: matrix product and convolution."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply
from glassrt.ir.filler import Rearrangement, limits_of_real_weights
from glassrt.ir.graph import Op, Role, TensorType, Value
from glassrt.ir.ops import views
from glassrt.ir.ops.assemble import Pad, pad_space
from glassrt.ir.ops.elementwise import cast, where
from glassrt.ir.ops.reductions import Normalize, reduce
from glassrt.ir.ops.requirements import require_equal, require_le
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError
from glassrt.support.slabs import any_in
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, Within, unravel

TENSOR_CORE_TYPES = (dtypes.FLOAT32, *dtypes.HALVES)
# Products of 8-bit operands are summed in, and give, a wider type.
SUM_TYPES = {dtypes.INT8: dtypes.INT32, dtypes.FLOAT8: dtypes.FLOAT32}
FEW_FILTERS = 32  # measured: up to here stacks of planes win a convolution, and seldom beyond


@dataclass(frozen=True)
class Product:
    """The sizes of `batch` products of an [m, k] matrix with a [k, n] one."""

    batch: Dim
    m: Dim
    n: Dim
    k: Dim

    @property
    def multiply_adds(self) -> Dim:
        return self.batch * self.m * self.n * self.k


@dataclass(frozen=True)
class Contraction(Op):
    """An op that is a batch of matrix products, given by where their elements lie."""

    role = Role.ANCHOR

    def product(self, a: Value, b: Value) -> Product:
        raise NotImplementedError

    def left(self, reader: Reader, a: Value, b: Value, at: Index, *when: Within) -> Element:
        """The left matrix's element at (batch, m, k)."""
        raise NotImplementedError

    def right(self, reader: Reader, a: Value, b: Value, at: Index, *when: Within) -> Element:
        """The right matrix's element at (batch, n, k)."""
        raise NotImplementedError

    def result_index(self, a: Value, b: Value, at: Index) -> Index:
        """Where (batch, m, n) lies in the result."""
        raise NotImplementedError


@dataclass(frozen=True)
class MatMul(Contraction):
    """a[..., m, k] times b[n, k] or b[..., n, k]. Both are read along k, as tensor cores like."""

    exact: bool = False  # keeps FP32's accuracy whatever the engine's precision

    def infer(self, a: Value, b: Value) -> TensorType:
        return TensorType(SUM_TYPES.get(a.dtype, a.dtype), (*a.shape[:-1], b.shape[-2]))

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = _for_blas(a, b, a.shape[-1])
        if b.ndim > 2:
            return a @ b.swapaxes(-1, -2)
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b.T).reshape(*a.shape[:-1], len(b))

    def simplify(self, a: Value, b: Value) -> Value | None:
        dtype, shape = self.infer(a, b)
        return views.full(shape, 0, dtype) if a.shape[-1] == 0 else None

    def product(self, a: Value, b: Value) -> Product:
        batch, rows = a.shape[: b.rank - 2], a.shape[b.rank - 2 : -1]
        return Product(sym.product(batch), sym.product(rows), b.shape[-2], a.shape[-1])

    def left(self, reader: Reader, a: Value, b: Value, at: Index, *when: Within) -> Element:
        return reader.read(a, self.result_index(a, b, at), *when)

    def right(self, reader: Reader, a: Value, b: Value, at: Index, *when: Within) -> Element:
        return reader.read(b, (*unravel(at[0], b.shape[:-2]), at[1], at[2]), *when)

    def result_index(self, a: Value, b: Value, at: Index) -> Index:
        batch, rows = a.shape[: b.rank - 2], a.shape[b.rank - 2 : -1]
        return (*unravel(at[0], batch), *unravel(at[1], rows), at[2])


@dataclass(frozen=True)
class NormedMatMul(MatMul):
    """One vector, normalized as Normalize does, times b[n, k]."""

    LONGEST_ROW: ClassVar[int] = 8192  # a program holds the whole vector
    epsilon: float = 0.0
    center: bool = True

    @property
    def name(self) -> str:
        return "normalize+matmul"

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return super().evaluate(Normalize((a.ndim - 1,), self.epsilon, self.center).evaluate(a), b)


@dataclass(frozen=True)
class Conv(Contraction):
    """Channels last: x[N, *space, C] with w[filters, *kernel, C / groups], padded with zeros."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int = 1
    filler: tuple[Rearrangement, ...] = ()  # what has put zeros among the weights, in order
    skips_padding: bool = False  # the padding is filler too, as in a transposed convolution

    @property
    def has_filler(self) -> bool:
        """Whether some products are no part of the sums, which shows if they are not finite."""
        return bool(self.filler) or self.skips_padding

    def map_attributes(self, kind: type, change: Callable[[Any], Any]) -> Self:
        def visit(size: Dim) -> Any:
            return change(size) if isinstance(size, kind) else size

        filler = tuple(step.map_sizes(visit) for step in self.filler)
        return dataclasses.replace(super().map_attributes(kind, change), filler=filler)

    def kernel(self, w: Value) -> Shape:
        return w.shape[1:-1]

    def positions(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        padded = [a + size + b for a, size, b in zip(self.before, space, self.after, strict=True)]
        return views.window_counts(padded, tuple(kernel), self.strides, self.dilations)

    def infer(self, x: Value, w: Value) -> TensorType:
        positions = self.positions(x.shape[1:-1], w.shape[1:-1])
        return TensorType(SUM_TYPES.get(x.dtype, x.dtype), (x.shape[0], *positions, w.shape[0]))

    def evaluate(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x, w = _for_blas(x, w, math.prod(w.shape[1:]))
        patches = self._patches(x, w)
        result = np.zeros((*patches.shape[: x.ndim - 1], len(w)), x.dtype)
        if result.size == 0 or w.size == 0:
            return result
        filters = w.reshape(self.groups, len(w) // self.groups, -1).swapaxes(1, 2)
        # The patches are copied for BLAS, so take a few rows of them at a time.
        rows = max(1, (1 << 23) // max(1, patches[0, 0].size))
        for image, start in np.ndindex(len(x), -(-result.shape[1] // rows)):
            part = np.s_[image, start * rows : (start + 1) * rows]
            grouped = patches[part].reshape(-1, math.prod(w.shape[1:-1]), self.groups, w.shape[-1])
            columns = grouped.transpose(2, 0, 1, 3).reshape(self.groups, len(grouped), -1)
            sums = columns @ filters
            if self.has_filler and np.isnan(sums).any():
                inside = self._patches(np.ones((1, *x.shape[1:-1], 1), bool), w)[0, part[1]]
                self._sum_real_terms(sums, columns, filters, inside.reshape(len(grouped), -1))
            result[part] = sums.swapaxes(0, 1).reshape(result[part].shape)
        return result

    def _patches(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        if any(amount != 0 for amount in self.before + self.after):
            x = Pad((0, *self.before, 0), (0, *self.after, 0)).evaluate(x)
        return views.Windows(w.shape[1:-1], self.strides, self.dilations).evaluate(x)

    def _sum_real_terms(
        self, sums: np.ndarray, columns: np.ndarray, filters: np.ndarray, inside: np.ndarray
    ) -> None:
        """Mends the pixels that have a NaN. `inside` tells which taps of each are no padding."""
        _, terms, count = filters.shape
        real = np.ones((count, terms), bool)
        places = np.arange(count)[:, None], np.arange(terms)
        for number, limit in limits_of_real_weights(self.filler, *places, divmod):
            real &= number < limit
        (spoiled,) = np.isnan(sums).any((0, 2)).nonzero()
        counted = inside[spoiled] | (not self.skips_padding)
        for (rows, taps), (chosen, weights) in itertools.product(_alike(counted), _alike(real)):
            kept, pixels = np.repeat(taps, terms // len(taps)) & weights, spoiled[rows]
            left, right = columns[:, pixels][..., kept], filters[..., chosen][:, kept]
            sums[:, pixels[:, None], chosen] = left @ right

    def scratch_elements(self, x: Value, w: Value) -> int:
        padded = Pad((0, *self.before, 0), (0, *self.after, 0)).infer(x).shape
        patches = self.product(x, w)
        return sym.hint(sym.product(padded) + patches.batch * patches.m * patches.k)

    def product(self, x: Value, w: Value) -> Product:
        pixels = sym.product(self.infer(x, w).shape[:-1])
        filters = sym.floordiv(w.shape[0], self.groups)
        return Product(self.groups, pixels, filters, sym.product(w.shape[1:]))

    def left(self, reader: Reader, x: Value, w: Value, at: Index, *when: Within) -> Element:
        group, pixel, k = at
        image, *position = unravel(pixel, self.infer(x, w).shape[:-1])
        *tap, channel = unravel(k, w.shape[1:])
        return self.tapped(reader, x, (image, *position, group * w.shape[-1] + channel), tap, *when)

    def is_real(self, x: Value, w: Value, pixel: Dim, n: Dim, k: Dim) -> list[Within]:
        """The conditions under which a product is no filler. All groups have the same."""
        limits = limits_of_real_weights(self.filler, n, k, sym.divide)
        conditions = [Within(number, 0, limit) for number, limit in limits]
        if self.skips_padding:
            position = unravel(pixel, self.infer(x, w).shape[:-1])[1:]
            conditions += self._source(x, position, unravel(k, w.shape[1:])[:-1])[1]
        return conditions

    def _source(
        self, x: Value, position: Sequence[Dim], tap: Sequence[Dim]
    ) -> tuple[list[Dim], list[Within]]:
        """The pixel under a tap, and the conditions under which that is no padding."""
        source = [
            p * stride + t * gap - before
            for p, stride, t, gap, before in zip(
                position, self.strides, tap, self.dilations, self.before
            )
        ]
        inside = [
            Within(position, 0, size)
            for position, size, before, after in zip(source, x.shape[1:], self.before, self.after)
            if (before, after) != (0, 0)
        ]
        return source, inside

    def tapped(
        self, reader: Reader, x: Value, at: Index, tap: Sequence[Dim], *when: Within
    ) -> Element:
        """What a tap sees from an output pixel. The index ends with a channel of the input."""
        image, *position, channel = at
        source, inside = self._source(x, position, tap)
        element = reader.read(x, (image, *source, channel), *when, *inside)
        here = None if element.zero_outside else reader.holds(*inside)
        if here is None:
            return element
        return reader.call("where", x.dtype, here, element, reader.literal(0, x.dtype))

    def right(self, reader: Reader, x: Value, w: Value, at: Index, *when: Within) -> Element:
        group, n, k = at
        filter_ = group * sym.floordiv(w.shape[0], self.groups) + n
        return reader.read(w, (filter_, *unravel(k, w.shape[1:])), *when)

    def result_index(self, x: Value, w: Value, at: Index) -> Index:
        group, pixel, n = at
        filter_ = group * sym.floordiv(w.shape[0], self.groups) + n
        return (*unravel(pixel, self.infer(x, w).shape[:-1]), filter_)


def _alike(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row, after the numbers of the rows that equal it."""
    numbers: dict[bytes, list[int]] = {}
    for number, row in enumerate(rows):
        numbers.setdefault(row.tobytes(), []).append(number)
    return ((np.array(equal), rows[equal[0]]) for equal in numbers.values())


def _for_blas(a: np.ndarray, b: np.ndarray, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Float32 adds up to 1024 products of int8 exactly."""
    if a.dtype not in SUM_TYPES:
        return a, b
    dtype = np.float64 if a.dtype == dtypes.INT8 and terms > 1024 else np.float32
    return a.astype(dtype), b.astype(dtype)


def matmul(a: Value, b: Value, exact: bool = False, widening: bool = False) -> Value:
    """NumPy's a @ b. See MatMul for `exact`. `widening` is for matrices of SUM_TYPES."""
    if a.dtype != b.dtype or a.rank == 0 or b.rank == 0:
        raise ShapeError(f"cannot multiply {a} by {b}")
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, 1), exact), -1)
    if a.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(a, 0), b, exact), -2)
    problem = "the inner dims differ"
    k = require_equal(a.shape[-1], b.shape[-2], problem)
    a = views.relabel(a, (*a.shape[:-1], k), problem)
    b = views.move_axis(views.relabel(b, (*b.shape[:-2], k, b.shape[-1]), problem), -1, -2)
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = views.broadcast_to(a, batch + a.shape[-2:])
    if a.dtype not in TENSOR_CORE_TYPES and not widening:
        return reduce("sum", views.unsqueeze(a, -2) * views.unsqueeze(b, -3), [-1], keep=False)
    if set(b.shape[:-2]) <= {1}:
        return apply(MatMul(exact), a, views.reshape(b, b.shape[-2:]))
    return apply(MatMul(exact), a, views.broadcast_to(b, batch + b.shape[-2:]))


def conv(
    x: Value,
    w: Value,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    groups: int = 1,
) -> Value:
    """See Conv for the layouts."""
    op = Conv(tuple(strides), tuple(dilations), tuple(before), tuple(after), groups)
    return convolved(op, x, w)


def convolved(op: Conv, x: Value, w: Value) -> Value:
    if x.dtype != w.dtype:
        raise ShapeError(f"cannot convolve {x} with {w}")
    x = fitted_to_conv(op, x, w)
    return apply(op, x, w) if x.dtype in TENSOR_CORE_TYPES else conv_by_reduction(op, x, w)


def fitted_to_conv(op: Conv, x: Value, w: Value) -> Value:
    """The input, once it is known to suit the op and the weights."""
    if x.rank != w.rank:
        raise ShapeError(f"cannot convolve {x} with {w}")
    groups = op.groups
    problem = f"input has {x.shape[-1]} channels, weight expects {w.shape[-1] * groups}"
    x = views.relabel(x, (*x.shape[:-1], w.shape[-1] * groups), problem)
    require_equal(sym.modulo(w.shape[0], groups), 0, "the groups do not divide the filters")
    for count in op.positions(x.shape[1:-1], w.shape[1:-1]):
        require_le(1, count, "the kernel is larger than the padded input")
    return x


def conv_by_reduction(op: Conv, x: Value, w: Value) -> Value:
    """The same without tensor cores: for other types, and where a filter sees few channels."""
    kernel, channels = w.shape[1:-1], w.shape[-1]
    per_group = sym.floordiv(w.shape[0], op.groups)
    patches = views.windows(pad_space(x, op.before, op.after), kernel, op.strides, op.dilations)
    patches = cast(patches, w.dtype)  # only now, so that an 8-bit image is stored in 8 bits
    patches = views.reshape(patches, (*patches.shape[:-1], op.groups, channels, 1))
    filters = views.reshape(w, (op.groups, per_group, *kernel, channels))
    filters = views.transpose(filters, (*range(2, 2 + len(kernel)), 0, -1, 1))
    axes = [*range(x.rank - 1, x.rank - 1 + len(kernel)), -2]
    if op.filler:
        terms = views.reshape(views.iota(sym.product(w.shape[1:])), (*kernel, 1, channels, 1))
        places = views.iota(per_group), terms
        for number, limit in limits_of_real_weights(op.filler, *places, _divide_values):
            patches = where(number < limit, patches, 0)
    if op.skips_padding and not is_finite(w):
        image = views.full((1, *x.shape[1:-1], 1), True, dtypes.BOOL)
        inside = pad_space(image, op.before, op.after)
        inside = views.windows(inside, kernel, op.strides, op.dilations)
        filters = where(views.reshape(inside, (*inside.shape, 1, 1)), filters, 0)
    return views.reshape(reduce("sum", patches * filters, axes), op.infer(x, w).shape)


def _divide_values(x: Value, divisor: Any) -> tuple[Value, Value]:
    return x / divisor, x % divisor


def is_finite(w: Value) -> bool:
    """Whether that is known before the run."""
    if dtypes.is_integer(w.dtype):
        return True
    return w.array is not None and not any_in(w.array, lambda x: ~np.isfinite(x))
