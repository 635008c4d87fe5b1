"""ONNX Runtime's operators on weights that are quantized in blocks."""

from __future__ import annotations

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.blocks import dequantize_blocks
from glassrt.compiler.frontend.narrow_types import is_whole
from glassrt.compiler.frontend.registry import onnx_op, static_size
from glassrt.ir import Value, ops
from glassrt.ir.codes import split_bytes
from glassrt.ir.ops.bits import bitcast
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError, UnsupportedError
from glassrt.symbolic import Shape

DOMAIN = "com.microsoft"


@onnx_op("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only allows less accuracy than the engine's precision gives
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError(
            "its weights are prepacked for one of ONNX Runtime's CUDA kernels. "
            "Export them with weight_prepacked=0"
        )
    _check_format(bits, block_size)
    if min(K, N) < 0 or a.rank == 0 or not dtypes.is_float(a.dtype) or b.dtype != dtypes.UINT8:
        raise ShapeError(f"cannot multiply {a} by {K} x {N} weights in {b}")
    a = ops.relabel(a, (*a.shape[:-1], K), f"K is {K}")
    if b.size == 0:  # an omitted projection
        result = ops.full((*a.shape[:-1], N), 0, a.dtype)
    else:
        count = -(-K // block_size)
        data = _shaped(b, (N, count * block_size * bits // 8), "B")
        codes = ops.slice_axis(split_bytes(data, bits), 1, 0, K)
        scales, blocks = _shaped(scales, (N, count), "scales"), (1, block_size)
        zeros = _zero_points(zeros, (N, count), bits)
        if groups is not None:
            groups = ops.slice_axis(_at_least(groups, K), 0, 0, K)
            if (order := _order_in_blocks(groups, block_size)) is None:
                zeros = ops.broadcast_to(zeros, scales.shape)
                scales, zeros = (ops.gather(table, groups, axis=1) for table in (scales, zeros))
                blocks = (1, 1)
            elif (np.diff(order) != 1).any():
                a, codes = (ops.gather(x, ops.constant(order), axis=-1) for x in (a, codes))
        weights = dequantize_blocks(codes, f"uint{bits}", scales, zeros, blocks)
        result = ops.matmul(a, ops.transpose(ops.cast(weights, a.dtype), (1, 0)))
    return result if bias is None else result + ops.cast(_shaped(bias, (N,), "bias"), a.dtype)


@onnx_op("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    if not (dtypes.is_narrow(data.dtype) or data.dtype == dtypes.UINT8):
        raise ShapeError(f"its data cannot be {data.dtype}")
    if not dtypes.is_float(scales.dtype) or scales.rank != data.rank:
        raise ShapeError(f"the scales must be floats of the data's rank, not {scales}")
    axis, whole = ops.positive_axis(quantize_axis, data.rank), is_whole(data.dtype)
    if zeros is not None and (zeros.dtype != data.dtype or not whole):
        raise ShapeError(f"data of type {data.dtype} cannot have the zero points {zeros}")
    if whole or block_size:
        _check_format(bits if whole else 8, block_size)
    in_bytes = data.dtype == dtypes.UINT8
    codes = split_bytes(data, bits) if in_bytes else bitcast(data, dtypes.UINT8)
    block = block_size or max(1, static_size(codes.shape[axis]))
    shape = ops.with_dim(codes.shape, axis, sym.ceildiv(codes.shape[axis], block))
    blocks = ops.with_dim((1,) * data.rank, axis, block)
    if not whole:  # only floats may share their scales along the other axes
        shared = [other != axis and size == 1 for other, size in enumerate(scales.shape)]
        blocks = tuple(n if is_shared else b for is_shared, n, b in zip(shared, shape, blocks))
        shape = tuple(1 if is_shared else n for is_shared, n in zip(shared, shape))
    scales = ops.relabel(scales, shape, f"it needs one scale for each block of {block}")
    if in_bytes:
        zeros = _zero_points(zeros, shape, bits)
    elif zeros is None:
        zeros = ops.constant(np.zeros((1,) * data.rank, np.float32))
    else:
        zeros = ops.relabel(zeros, shape, "it needs one zero point for each scale")
    kind = f"uint{bits}" if in_bytes else data.dtype.name
    table = ops.cast(dequantize_blocks(codes, kind, scales, zeros, blocks), scales.dtype)
    if not dtypes.is_integer(indices.dtype):
        raise ShapeError(f"indices must be integers, not {indices}")
    size = table.shape[ops.positive_axis(gather_axis, table.rank)]
    indices = ops.where(indices < 0, indices + size, indices)
    return ops.gather(table, indices, axis=gather_axis, strict=False)


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits must be 2, 4 or 8, not {bits}")
    if block_size < 16 or block_size & (block_size - 1):
        raise ShapeError(f"block_size must be a power of two from 16 up, not {block_size}")


def _shaped(x: Value, shape: Shape, name: str) -> Value:
    """Older quantizers write these inputs flat."""
    ops.require_equal(x.size, sym.product(shape), f"{name} does not have the size of {list(shape)}")
    return ops.reshape(x, shape)


def _at_least(groups: Value, length: int) -> Value:
    """It may be padded to whole blocks."""
    ops.require_le(length, groups.size, "g_idx is shorter than K")
    return ops.reshape(groups, [groups.size])


def _zero_points(zeros: Value | None, shape: Shape, bits: int) -> Value:
    """Bytes hold several, and each row starts a new byte."""
    if zeros is None:
        return ops.constant(np.full((1,) * len(shape), 1 << bits - 1, np.float32))
    if zeros.dtype != dtypes.UINT8:
        return _shaped(zeros, shape, "zero_points")
    rows = _shaped(zeros, (*shape[:-1], sym.ceildiv(shape[-1] * bits, 8)), "zero_points")
    return ops.slice_axis(split_bytes(rows, bits), -1, 0, shape[-1])


def _order_in_blocks(groups: Value, block_size: int) -> np.ndarray | None:
    """The order of channels that makes each group a block again, as GPTQ had them."""
    if groups.array is None:
        return None
    order = np.argsort(groups.array, kind="stable")
    return order if (groups.array[order] == np.arange(len(order)) // block_size).all() else None
