"""Unpacks a tile of weights in registers, two at a time, with no integer-to-float conversion.

A code's bits are set into a float16 whose last place is worth one step, and a subtraction then
leaves the code's number exactly. A tile of words gives one tile of weights for each field.
"""

from __future__ import annotations

import math

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import BEFORE_WAIT, Code
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import KernelWriter
from glassrt.compiler.fusion.precision import Precision
from glassrt.ir import Value
from glassrt.ir.codes import WORD_BITS, is_whole
from glassrt.ir.ops.packed import Packed, Unpack
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, project

SIGN = 0x8000
_MANTISSA_BITS, _EXPONENT_BIAS = 10, 15


class PackedColumns:
    """Block number `block` of `width` words along k. The tile's first axis has the rows."""

    def __init__(self, kernel: TritonWriter, weights: Value, block: Dim, width: int) -> None:
        assert isinstance(weights.op, Unpack)
        self.kernel, self.op, self.packed = kernel, weights.op, Packed(*weights.inputs)
        self.width, count = width, self.packed.words.shape[-1]
        self.word = kernel.tile(kernel.fresh("word"), block, width, count, axis=1)
        self._inside = Within(self.word, 0, count)
        # The tile loads one scale for each `_share` words.
        words_per_block = self.op.block // self.op.fields
        self._share = math.gcd(words_per_block, width)
        self._entry: Dim = 0
        if (blocks := sym.hint(self.packed.scales.shape[-1])) > 1:
            shares = width // self._share
            lanes = kernel.lanes(kernel.fresh("share"), shares, axis=1) if shares > 1 else 0
            entry = sym.floordiv(block * shares + lanes, words_per_block // self._share)
            self._entry = kernel.bounded(kernel.fresh("entry"), entry, blocks)

    def positions(self) -> list[tuple[Dim, list[Within]]]:
        """For each field, where its weights lie along k, and the conditions for being inside."""
        op = self.op
        span, lane = sym.divide(self.word, op.run)
        places = [(span * op.fields + field) * op.run + lane for field in range(op.fields)]
        return [(k, [self._inside, Within(k, 0, op.length)]) for k in places]

    def steps(self, row: Index, height: int, dtype: DType) -> list[str]:
        """For each field, the codes' numbers less their zeros."""
        loaded = self.kernel.read(self.packed.words, (*row, self.word), self._inside)
        words = self.kernel.filled(loaded, height, self.width)
        zero = folded_zero(self.op, self.packed)
        tiles = []
        for field in range(self.op.fields):
            if is_whole(self.op.kind):
                code = self._integers(words, field, zero or 0)
            else:
                code = self._floats(words, field)
            code += "" if dtype == dtypes.FLOAT16 else f".to({register_type(dtype)})"
            if zero is None:
                code += f" - {self._by_block(self.packed.zeros, row, height, dtype)}"
            tiles.append(self._tile("steps", code))
        return tiles

    def scaled(self, tile: str, row: Index, height: int, dtype: DType) -> str:
        if self.packed.scales.scalar == 1:
            return tile
        return self._tile("v", f"{tile} * {self._by_block(self.packed.scales, row, height, dtype)}")

    def weights(self, row: Index, height: int, dtype: DType) -> list[str]:
        """For each field, in that type, without their gains."""
        work = work_type(self.kernel.precision, dtype, self.packed.zeros, self.packed.scales)
        tiles = [self.scaled(x, row, height, work) for x in self.steps(row, height, work)]
        if work == dtype:
            return tiles
        return [self._tile("v", f"{tile}.to({register_type(dtype)})") for tile in tiles]

    def _integers(self, words: str, field: int, zero: int) -> str:
        right, mask, base, offset = integer_field(self.op, field)
        moved = self._moved(words, right, mask, self._word(base))
        return f"({moved}.to(tl.float16, bitcast=True) - {self._half(offset + zero)})"

    def _floats(self, words: str, field: int) -> str:
        bits, (shift, factor) = self.op.bits, self.op.as_float16()
        sign = self._moved(words, (field + 1) * bits - WORD_BITS, SIGN, self._word(0))
        moved = self._moved(words, field * bits - shift, ((1 << bits - 1) - 1) << shift, sign)
        return f"({moved}.to(tl.float16, bitcast=True) * {self._half(factor)})"

    def _moved(self, words: str, right: int, mask: int, flipped: str) -> str:
        return f"move_bits({words}, {self._word(right % 32)}, {self._word(mask)}, {flipped})"

    def _word(self, bits: int) -> str:
        return self.kernel.assign(
            "c", Code(f"tl.full([], {bits:#x}, tl.uint16)", 0, BEFORE_WAIT)
        ).text

    def _half(self, number: float) -> str:
        return self.kernel.assign("c", Code(f"tl.full([], {float(number)}, tl.float16)")).text

    def _by_block(self, table: Value, row: Index, height: int, dtype: DType) -> str:
        """A table's entry for each word of the tile."""
        kernel = self.kernel
        entries = kernel.call(
            "convert", dtype, kernel.read(table, project((*row, self._entry), table.shape))
        )
        if not entries.axes & 0b10 or self._share == 1:
            return entries.code
        shape = [height, self.width // self._share, self._share]
        spread = f"tl.broadcast_to({kernel.filled(entries, *shape[:2])}[:, :, None], {shape})"
        return self._tile("v", f"tl.reshape({spread}, [{height}, {self.width}])")

    def _tile(self, stem: str, code: str) -> str:
        return self.kernel.assign(stem, Code(code, 0b11, self.kernel.depth)).text


def integer_field(op: Unpack, field: int) -> tuple[int, int, int, int]:
    """The shift, the mask and the bits to flip that make it a float16, and that number's offset.

    A field of the low byte stays where it is, and gets a smaller exponent instead.
    """
    byte, place = divmod(field * op.bits, 8)
    exponent = _MANTISSA_BITS - place
    bias = 0 if op.kind.startswith("u") else 1 << op.bits - 1  # flips two's complement
    base = (exponent + _EXPONENT_BIAS) << _MANTISSA_BITS | bias << place
    return 8 * byte, ((1 << op.bits) - 1) << place, base, 2**exponent + bias


def folded_zero(op: Unpack, packed: Packed) -> int | None:
    """The zero point, if it needs no subtraction of its own."""
    zero, count = packed.zeros.scalar, (1 << op.bits - 1 | 1) if is_whole(op.kind) else 1
    return int(zero) if zero in range(count) else None


def work_type(precision: Precision, operand: DType, *tables: Value) -> DType:
    """Arithmetic in FP16 takes half the instructions, where the operand is FP16 anyway."""
    stored = (precision.storage(x) for x in tables if x.scalar is None)
    return dtypes.FLOAT16 if {operand, *stored} == {dtypes.FLOAT16} else dtypes.FLOAT32


def times_gains(
    kernel: KernelWriter, x: Element, gains: Value, at: Index, *when: Within
) -> Element:
    if gains.scalar == 1:
        return x
    return kernel.call(
        "mul", dtypes.FLOAT32, x, kernel.read(gains, project(at, gains.shape), *when)
    )
