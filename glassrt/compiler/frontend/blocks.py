"""Dequantizing in blocks, where one scale and one zero point serve several elements."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import symbolic as sym
from glassrt.compiler.frontend.narrow_types import convert
from glassrt.ir import Value, ops
from glassrt.ir.apply import apply
from glassrt.ir.ops.bits import bitcast
from glassrt.ir.ops.elementwise import before_float_casts
from glassrt.ir.ops.packed import KINDS, DequantizeBlocks
from glassrt.ir.ops.quantized import DequantizeWeights
from glassrt.support import dtypes
from glassrt.symbolic import Dim


def dequantize_blocks(
    codes: Value, kind: str, scales: Value, zeros: Value, blocks: Sequence[Dim]
) -> Value:
    """In float32. The codes are bytes, and the others have their rank.

    `blocks` has a block's length along each axis.
    """
    # NVFP4's scales are quantized weights themselves.
    known = scales.array is not None or isinstance(before_float_casts(scales).op, DequantizeWeights)
    known &= codes.array is not None and zeros.array is not None
    if known and kind in KINDS and codes.rank > 1 and codes.size != 0:
        return apply(DequantizeBlocks(kind, sym.fixed(blocks)), codes, scales, zeros)
    return expanded(codes, kind, scales, zeros, blocks)


def expanded(codes: Value, kind: str, scales: Value, zeros: Value, blocks: Sequence[Dim]) -> Value:
    """The same from ordinary ops, which fold."""
    scales, zeros = (spread(convert(p, dtypes.FLOAT32), codes, blocks) for p in (scales, zeros))
    return (convert(bitcast(codes, dtypes.by_name(kind)), dtypes.FLOAT32) - zeros) * scales


def spread(table: Value, x: Value, blocks: Sequence[Dim]) -> Value:
    """A table with an entry for each block, shaped to broadcast against x."""
    for axis, (block, size) in enumerate(zip(blocks, x.shape)):
        if block != 1 and table.shape[axis] != 1:
            table = ops.gather(table, ops.iota(size) / block, axis=axis, strict=False)
    return table
