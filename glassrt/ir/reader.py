"""What an op's index form may ask of the kernel that it is written into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

if TYPE_CHECKING:
    from glassrt.ir.graph import Node, Value


@dataclass(frozen=True)
class Element:
    """A variable of a kernel: one element of a tensor for each lane of a tile."""

    code: str
    dtype: DType
    axes: int = 0  # a bit for each tile axis that it varies along
    zero_outside: bool = False  # known to be 0 wherever a condition it was read under fails


class Reader(Protocol):
    def read(self, value: Value, index: Index, *conditions: Within) -> Element:
        """An operand's element. Where conditions fail, nothing is loaded and it is junk."""

    def call(self, function: str, dtype: DType, *operands: Element) -> Element:
        """Apply a function, by name, for a result of type `dtype`. Besides FUNCTIONS there are:

        cast: ONNX's. convert: changes only the register's type. bitcast: keeps the bits.
        is_index(i, size): whether 0 <= i < size. count_from_end(i, size): i + size if i < 0.
        round_clamped(x, low, high): to the nearest integer. round_clamped_plus adds a fourth.
        round_to_int8, to_float8: round and saturate. from_float8: gives float32.
        random_bits(key, low, high): as in philox.py.
        """

    def literal(self, number: float, dtype: DType) -> Element: ...

    def integer(self, dim: Dim) -> Element:
        """An index or a dim, as an int64."""

    def holds(self, *conditions: Within) -> Element | None:
        """Whether all conditions hold; None if they always do."""

    def as_index(self, element: Element, size: Dim) -> Within:
        """Make a computed integer usable as an index, under the returned condition."""

    def report(self, failed: Element, index: Index, node: Node, message: str) -> None:
        """Make the run fail with `message` if any lane failed."""
