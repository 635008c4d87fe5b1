"""Describes the operands of Hopper's kernels to TMA, in boxes with swizzled rows of 128 bytes."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.codegen.descriptors import Matrix
from glassrt.ir import Value
from glassrt.plan.plan import Im2col, TmaTile
from glassrt.symbolic import Dim, Shape, Source

ROW_BYTES = 128
_SWIZZLE_128 = 3
_ALIGNMENT = 16


@dataclass(frozen=True)
class Mapped:
    """A strided view of a stored value, in elements, and the box that one copy takes of it."""

    value: Value
    offset: Dim
    sizes: Shape
    strides: Shape
    tile: TmaTile


def is_batched(matrix: Matrix) -> bool:
    return any(s.source is Source.INDEX for s in sym.symbols_in(matrix.offset))


def slab_of(matrix: Matrix, itemsize: int) -> Dim:
    """The outermost coordinate of this matrix in `boxes_of_rows`."""
    return sym.floordiv(matrix.offset, _ALIGNMENT // itemsize) if is_batched(matrix) else 0


def boxes_of_rows(matrix: Matrix, itemsize: int, rows: int) -> Mapped:
    """Coordinates are a column, a row and a slab.

    A slab is the matrix moved on by 16 bytes. So one map serves a batch of matrices whatever
    formula says where each starts, and TMA still fills with zeros past each one's edges.
    """
    unit = _ALIGNMENT // itemsize
    slabs: Dim = 1
    offset = matrix.offset
    if is_batched(matrix):
        reach = (matrix.rows - 1) * matrix.stride + matrix.columns
        offset, slabs = 0, sym.floordiv(matrix.value.size - reach, unit) + 1
    sizes, strides = (slabs, matrix.rows, matrix.columns), (unit, matrix.stride, 1)
    return Mapped(matrix.value, offset, sizes, strides, _tile(itemsize, 1, rows))


def boxes_of_interleaved_rows(matrix: Matrix, itemsize: int, rows: int, width: int = 8) -> Mapped:
    """Coordinates are a column, three zeros and a block of 4 * `width` rows, which must be whole.

    Row width * q + 2 * j + e of a block lands at 8 * j + 2 * q + e. As the right operand of wgmma,
    that leaves each thread `width` consecutive columns of the product, to store as one vector.
    """
    block, inner = 4 * width, (width // 2, 4, 2)
    sizes = sym.floordiv(matrix.rows, block), *inner, matrix.columns
    strides = *(step * matrix.stride for step in (block, 2, width, 1)), 1
    tile = _tile(itemsize, rows // block, *inner)
    return Mapped(matrix.value, matrix.offset, sizes, strides, tile)


def boxes_of_pixels(
    image: Matrix, shape: Shape, itemsize: int, pixels: int, im2col: Im2col
) -> Mapped:
    """`image` has a row for each pixel of `shape`. Coordinates are a channel, then a pixel."""
    strides = tuple(sym.product(shape[axis + 1 :]) * image.stride for axis in range(len(shape)))
    tile = TmaTile(itemsize, _SWIZZLE_128, (pixels, ROW_BYTES // itemsize), im2col)
    return Mapped(image.value, image.offset, (*shape, image.columns), (*strides, 1), tile)


def _tile(itemsize: int, *outer: int) -> TmaTile:
    return TmaTile(itemsize, _SWIZZLE_128, (*outer, ROW_BYTES // itemsize))
