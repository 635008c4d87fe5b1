"""Weights that stay in 2, 4 or 8 bits until a kernel has them in registers; see ir/codes.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import codes
from glassrt.ir.codes import WORD, WORD_BITS
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.ops.views import with_dim
from glassrt.ir.reader import Element, Reader
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, project

# Each of their finite numbers is a float16, by moving bits and scaling.
KINDS = (
    *("int2", "uint2", "int4", "uint4", "int8", "uint8"),
    *("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"),
)
LONGEST_RUN = 8  # its part of the other operand is then one 16-byte vector


@dataclass(frozen=True)
class DequantizeBlocks(Op):
    """(codes - zeros) * scales, where one scale and one zero serve a block of elements.

    Left unfolded until a pass has seen whether its readers can take the codes.
    """

    role = Role.PULL
    foldable = False
    kind: str
    blocks: tuple[int, ...]  # a block's length along each axis

    def infer(self, x: Value, scales: Value, zeros: Value) -> TensorType:
        return TensorType(dtypes.FLOAT32, x.shape)

    def evaluate(self, x: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        def spread(table: np.ndarray) -> np.ndarray:
            table = table.astype(np.float32)
            for axis, (block, size) in enumerate(zip(self.blocks, x.shape)):
                if 1 < table.shape[axis] < size:
                    table = table.take(np.arange(size) // block, axis)
            return table

        return (codes.numbers_of(x, self.kind) - spread(zeros)) * spread(scales)


class Packed(NamedTuple):
    """The operands of Unpack. All have one rank, and any but the words may be a single number."""

    words: Value
    zeros: Value  # one for each block of a row
    scales: Value  # likewise
    row_gains: Value  # a product applies these to its sums
    column_gains: Value  # and these to its other operand, as a norm's gain is


@dataclass(frozen=True)
class Unpack(Op):
    """Rows of `length` weights: (code - zero) * scale * row gain * column gain."""

    role = Role.PULL
    foldable = False
    kind: str
    run: int
    block: int
    length: int
    dtype: DType

    @property
    def bits(self) -> int:
        return codes.bits_of(self.kind)

    @property
    def fields(self) -> int:
        """In a word."""
        return WORD_BITS // self.bits

    @property
    def largest_code(self) -> float:
        if codes.is_whole(self.kind):
            return 1 << self.bits
        return float(ml_dtypes.finfo(dtypes.by_name(self.kind)).max)

    def as_float16(self) -> tuple[int, float]:
        """For a float: how far left its magnitude moves into a float16, and the factor then."""
        small = ml_dtypes.finfo(dtypes.by_name(self.kind))
        return 10 - small.nmant, 2.0 ** (14 + small.minexp)

    def infer(self, words: Value, *factors: Value) -> TensorType:
        return TensorType(self.dtype, (*words.shape[:-1], self.length))

    def evaluate(self, words: np.ndarray, *factors: np.ndarray) -> np.ndarray:
        zeros, scales, row_gains, column_gains = factors
        found = codes.unpack_words(words, self.bits, self.run)
        rows, count = words.shape[:-1], -(-self.length // self.block)
        if missing := max(0, count * self.block - found.shape[-1]):
            found = np.pad(found, [*[(0, 0)] * len(rows), (0, missing)])
        steps = codes.numbers_of(found[..., : count * self.block], self.kind)
        steps = steps.reshape(*rows, count, self.block)
        steps -= zeros[..., None]
        steps *= (scales * row_gains)[..., None]
        weights = steps.reshape(*rows, count * self.block)[..., : self.length]
        return weights if (column_gains == 1).all() else weights * column_gains

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        packed, k, wide = Packed(*node.inputs), index[-1], dtypes.FLOAT32
        span, within = sym.divide(k, self.run * self.fields)
        field, lane = sym.divide(within, self.run)
        word = reader.read(packed.words, with_dim(index, len(index) - 1, span * self.run + lane))
        weight = self._number(reader, _field(reader, word, field, self.bits))
        in_blocks = (*index[:-1], sym.floordiv(k, self.block))
        for function, neutral, table, at in (
            ("sub", 0, packed.zeros, in_blocks),
            ("mul", 1, packed.scales, in_blocks),
            ("mul", 1, packed.row_gains, index),
            ("mul", 1, packed.column_gains, index),
        ):
            if table.scalar != neutral:
                factor = reader.read(table, project(at, table.shape))
                weight = reader.call(function, wide, weight, factor)
        return weight

    def _number(self, reader: Reader, code: Element) -> Element:
        sign = 1 << self.bits - 1
        if codes.is_whole(self.kind):
            if not self.kind.startswith("u"):
                code = _with(reader, "sub", _with(reader, "xor", code, sign), sign)
            return reader.call("cast", dtypes.FLOAT32, code)
        shift, factor = self.as_float16()
        magnitude = _with(reader, "shift_left", _with(reader, "and", code, sign - 1), shift)
        negative = _with(reader, "shift_left", _with(reader, "and", code, sign), 16 - self.bits)
        half = reader.call("convert", WORD, reader.call("or", dtypes.INT32, magnitude, negative))
        number = reader.call("bitcast", dtypes.FLOAT16, half)
        return reader.call("mul", dtypes.FLOAT32, number, reader.literal(factor, dtypes.FLOAT32))


def packed_behind(value: Value) -> Packed | None:
    """If the value is constant weights that are kept packed."""
    if isinstance(value.op, Unpack) and value.inputs[0].array is not None:
        return Packed(*value.inputs)
    return None


def _field(reader: Reader, word: Element, field: Dim, bits: int) -> Element:
    shift = reader.call("cast", dtypes.INT32, reader.integer(field * bits))
    moved = reader.call("shift_right", dtypes.INT32, reader.call("cast", dtypes.INT32, word), shift)
    return _with(reader, "and", moved, (1 << bits) - 1)


def _with(reader: Reader, function: str, x: Element, number: int) -> Element:
    return reader.call(function, dtypes.INT32, x, reader.literal(number, dtypes.INT32))
