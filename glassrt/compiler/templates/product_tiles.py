"""A tile of a product in registers, and the ways to regroup its columns."""

from __future__ import annotations

from typing import NamedTuple

from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir.reader import Element
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index


class Accumulator(NamedTuple):
    """Some of a tile's columns, with a variable of their own.

    With a `partner`, it holds the first column of some pairs. Columns are then counted in pairs.
    """

    total: str
    at: Index  # the batch, the rows and the columns
    position: Index  # the same, in the result
    first_row: Dim
    first_column: Dim
    width: int
    partner: str | None = None


def split_pairs(
    kernel: TritonWriter, tile: str, rows: int, columns: int, distance: int
) -> tuple[str, str]:
    """The first and the second half of each block of 2 * `distance` columns."""
    names = kernel.fresh("first"), kernel.fresh("second")
    blocks = f"tl.reshape({tile}, [{rows}, {columns // (2 * distance)}, 2, {distance}])"
    pairs = f"tl.reshape(tl.permute({blocks}, [0, 1, 3, 2]), [{rows}, {columns // 2}, 2])"
    kernel.line(f"{', '.join(names)} = tl.split({pairs})")
    return names


def join_pairs(
    kernel: TritonWriter, first: Element, second: Element, rows: int, pairs: int, distance: int
) -> Element:
    """Undoes `split_pairs`."""
    both = ", ".join(kernel.filled(side, rows, pairs) for side in (first, second))
    blocks = f"tl.reshape(tl.join({both}), [{rows}, {pairs // distance}, {distance}, 2])"
    code = f"tl.reshape(tl.permute({blocks}, [0, 1, 3, 2]), [{rows}, {2 * pairs}])"
    return Element(kernel.assign("v", Code(code, 0b11, kernel.depth)).text, first.dtype, 0b11)


def sum_over_runs(kernel: TritonWriter, rows: int, columns: int, run: int, x: Element) -> Element:
    """For each column, the sum over the `run` consecutive columns that it is one of."""
    tile = kernel.filled(x, rows, columns)
    if run == columns:
        code = Code(f"tl.sum({tile}, 1)[:, None]", 0b01, kernel.depth)
    else:
        shape = [rows, columns // run, run]
        sums = f"tl.broadcast_to(tl.sum(tl.reshape({tile}, {shape}), 2)[:, :, None], {shape})"
        code = Code(f"tl.reshape({sums}, [{rows}, {columns}])", 0b11, kernel.depth)
    return Element(kernel.assign("v", code).text, x.dtype, code.axes)
