"""Keeps a model's quantized weights packed, where matmuls and lookups read them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.blocks import spread
from glassrt.compiler.passes.rewrite import Rewriter
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.codes import WORD_BITS, bits_of, pack_words
from glassrt.ir.ops.bits import bitcast
from glassrt.ir.ops.elementwise import before_float_casts
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.linear import TENSOR_CORE_TYPES, MatMul
from glassrt.ir.ops.packed import LONGEST_RUN, DequantizeBlocks, Packed, Unpack
from glassrt.ir.ops.quantized import DequantizeWeights
from glassrt.ir.ops.views import Reshape, Transpose
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.slabs import any_in

_SHORTEST_BLOCK = 8  # a matmul's blocks are whole words of any kind


@dataclass(frozen=True)
class Codes:
    """Constant weights: (codes - zeros) * scales * gains. All have one rank."""

    kind: str
    codes: Value
    zeros: Value  # a single one, or as many as there are scales
    scales: Value
    blocks: tuple[int, ...]  # how many elements share a scale along each axis
    gains: Value | float = 1.0  # a single one, or one for each row

    @property
    def block(self) -> int | None:
        """Along a row, unless the whole row has one scale."""
        return None if self.scales.shape[-1] == 1 else self.blocks[-1]

    @property
    def suits_products(self) -> bool:
        return (self.block or 0) % _SHORTEST_BLOCK == 0


class _Table(NamedTuple):
    op: Unpack
    operands: Packed
    rows_per_scale: int = 1


def pack_operand(value: Value, rewriter: Rewriter) -> Value | None:
    if value.dtype not in TENSOR_CORE_TYPES or value.size == 0:
        return None
    if value.op == MatMul() and value.inputs[0].array is None:
        x, weights = value.inputs
        table = _table_for(weights, 0, rewriter, for_product=True)
        return table and apply(value.op, x, apply(table.op, *table.operands))
    if isinstance(value.op, Gather) and len(value.inputs) == 2:
        (weights, indices), axis = value.inputs, value.op.axis
        if indices.array is None and (table := _table_for(weights, axis, rewriter)):
            rows = _looked_up(table, indices, value.op.strict)
            lead, rest = range(indices.rank), range(indices.rank, rows.rank)
            return ops.transpose(rows, [*rest[:axis], *lead, *rest[axis:]])
    return None


def unpacking(weights: Codes, dtype: DType) -> Value | None:
    """For a matmul. None if the allowance for folding is used up."""
    table = _packed(weights, dtype)
    return table and apply(table.op, *table.operands)


def _table_for(
    weights: Value, first_axis: int, rewriter: Rewriter, for_product: bool = False
) -> _Table | None:
    """A head that is tied to the embedding shares its words."""
    found = _behind_views(weights)
    if found and first_axis:
        others = [axis for axis in range(weights.rank) if axis != first_axis]
        found = _transposed(found, (first_axis, *others))
    if found is None or weights.rank < 2 or (for_product and not found.suits_products):
        return None
    made: dict[Any, Any] = rewriter.notes
    if (found, weights.dtype) not in made:
        made[found, weights.dtype] = _packed(found, weights.dtype)
    return made[found, weights.dtype]


def _looked_up(table: _Table, indices: Value, strict: bool) -> Value:
    """Only the rows that are wanted get unpacked."""
    words, *factors = table.operands
    size, wide = words.shape[0], ops.cast(indices, dtypes.INT64)
    entries = (ops.where(wide < 0, wide + size, wide) if strict else wide) / table.rows_per_scale
    gathered = [ops.gather(words, indices, strict=strict)]
    for factor in factors:
        if factor.shape[0] == 1:
            gathered.append(ops.reshape(factor, (1,) * indices.rank + factor.shape[1:]))
        else:
            gathered.append(ops.gather(factor, entries, strict=False))
    rows = apply(table.op, *gathered)
    if strict:
        return rows
    inside = ops.reshape((wide >= 0) & (wide < size), indices.shape + (1,) * (words.rank - 1))
    return ops.where(inside, rows, 0)


def _behind_views(value: Value) -> Codes | None:
    value = before_float_casts(value)
    op = value.op
    if isinstance(op, DequantizeBlocks):
        codes, scales, zeros = value.inputs
        return _with_constant_scales(Codes(op.kind, codes, zeros, scales, op.blocks))
    if isinstance(op, DequantizeWeights):
        steps, scales, zeros = value.inputs
        if zeros.size != 1 and zeros.shape != scales.shape:
            return None
        blocks = sym.fixed(size if n == 1 else 1 for size, n in zip(steps.shape, scales.shape))
        return Codes(steps.dtype.name, bitcast(steps, dtypes.UINT8), zeros, scales, blocks)
    if not isinstance(op, Transpose | Reshape) or sym.symbols_in(*value.shape):
        return None
    inner = _behind_views(value.inputs[0])
    if isinstance(op, Transpose):
        return inner and _transposed(inner, op.perm)
    return inner and _reshaped(inner, sym.fixed(value.shape))


def _with_constant_scales(weights: Codes) -> Codes | None:
    """NVFP4 has scales in FP8, which one more scale serves."""
    if weights.scales.array is not None:
        return weights
    steps, gain, zero = before_float_casts(weights.scales).inputs
    if gain.scalar is None or zero.scalar != 0:
        return None
    return dataclasses.replace(weights, scales=steps, gains=gain.scalar)


def _transposed(weights: Codes, perm: tuple[int, ...]) -> Codes:
    codes, zeros, scales = (
        ops.transpose(x, perm) for x in (weights.codes, weights.zeros, weights.scales)
    )
    blocks = tuple(weights.blocks[axis] for axis in perm)
    return dataclasses.replace(weights, codes=codes, zeros=zeros, scales=scales, blocks=blocks)


def _reshaped(weights: Codes, shape: tuple[int, ...]) -> Codes | None:
    """Where it only adds or drops axes of size 1, or keeps the blocks of the last axis whole."""
    old = sym.fixed(weights.codes.shape)
    kept = [min(block, size) for block, size in zip(weights.blocks, old) if size != 1]
    block = weights.block or old[-1]
    if weights.scales.size == 1:
        blocks = shape
    elif [size for size in old if size != 1] == [size for size in shape if size != 1]:
        blocks = tuple(1 if size == 1 else kept.pop(0) for size in shape)
    elif weights.scales.shape[:-1] == old[:-1] and old[-1] % block == shape[-1] % block == 0:
        blocks = (*(1 for _ in shape[1:]), block)
    else:
        return None
    scales = ops.reshape(weights.scales, list(map(sym.ceildiv, shape, blocks)))
    zeros = ops.reshape(
        weights.zeros, (1,) * len(shape) if weights.zeros.size == 1 else scales.shape
    )
    codes = ops.reshape(weights.codes, shape)
    return dataclasses.replace(weights, codes=codes, zeros=zeros, scales=scales, blocks=blocks)


def _packed(weights: Codes, dtype: DType) -> _Table | None:
    codes, bits = weights.codes, bits_of(weights.kind)
    if codes.array is None or _has_no_number(codes.array, weights.kind):
        return None
    fields, length, ones = WORD_BITS // bits, sym.hint(codes.shape[-1]), (1,) * codes.rank
    block = weights.block if weights.suits_products else None
    run = min(LONGEST_RUN, (block & -block) // fields) if block else LONGEST_RUN
    words = pack_words(codes, bits, run)

    # Repeating the scales of short blocks for each row would take more room than the codes.
    rows_per_scale = 1 if weights.suits_products else weights.blocks[0]
    by_row = (weights.blocks[0] // rows_per_scale, *weights.blocks[1:-1], 1)
    one = ops.constant(np.ones(ones, np.float32))
    zeros, scales = (spread(_as_floats(x), codes, by_row) for x in (weights.zeros, weights.scales))
    if zeros.array is not None:
        first = zeros.array[(slice(0, 1),) * zeros.rank].item()
        zeros = zeros if any_in(zeros.array, lambda part: part != first) else one * float(first)
    gains = one * weights.gains
    if weights.block is None:
        scales, gains = one, ops.cast(scales, dtypes.FLOAT32) * gains
    if gains.scalar not in (None, 1) and weights.suits_products:  # so that layers share a kernel
        gains = ops.constant(np.full(sym.fixed((*codes.shape[:-1], 1)), gains.scalar, np.float32))
    operands = Packed(words, zeros, scales, gains, one)
    if any(x.array is None for x in operands):
        return None
    op = Unpack(
        weights.kind, run, weights.block or sym.hint(words.shape[-1]) * fields, length, dtype
    )
    return _Table(op, operands, rows_per_scale)


def _as_floats(table: Value) -> Value:
    """In a type that kernels can load, and that holds each exactly."""
    if table.dtype in TENSOR_CORE_TYPES:
        return table
    if table.dtype.itemsize > 1:
        return ops.cast(table, dtypes.FLOAT32)
    return ops.cast(table, dtypes.BFLOAT16 if "e8m0" in table.dtype.name else dtypes.FLOAT16)


def _has_no_number(codes: np.ndarray, kind: str) -> bool:
    """E4M3's NaN would be unpacked as 480."""
    return kind == "float8_e4m3fn" and any_in(codes, lambda part: part & 127 == 127)
