"""MatMulBnb4, whose weights have bitsandbytes' 4-bit types. They become floats at build time."""

from __future__ import annotations

import numpy as np

from glassrt.compiler.frontend.ops.microsoft import DOMAIN
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, UnsupportedError

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = """-1 -0.6961928 -0.52507305 -0.3949175 -0.28444138 -0.18477343 -0.09105004 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
_LEVELS = {0: np.concatenate([_FP4, -_FP4]), 1: np.array(_NF4.split(), float)}


@onnx_op("MatMulBnb4", domain=DOMAIN)
def matmul(
    a: Value,
    codes: Value,
    peaks: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Blocks run through the flattened [N, K] weights. A byte's high half comes first."""
    if quant_type not in _LEVELS:
        raise UnsupportedError(f"quant_type must be 0 (FP4) or 1 (NF4), not {quant_type}")
    if block_size < 2 or block_size % 2:
        raise ModelError(f"block_size must be a positive even number, not {block_size}")
    count, blocks = (N * K + 1) // 2, -(-N * K // block_size)
    codes = ops.pad(ops.reshape(codes, (count,)), (0,), (blocks * block_size // 2 - count,))
    pairs = _LEVELS[quant_type][np.stack(np.divmod(np.arange(256), 16), 1)]
    levels = ops.gather(ops.constant(pairs, a.dtype), ops.cast(codes, dtypes.INT32), strict=False)
    scaled = ops.reshape(levels, (blocks, block_size)) * ops.reshape(peaks, (blocks, 1))
    weights = ops.reshape(ops.slice_axis(ops.reshape(scaled, (scaled.size,)), 0, 0, N * K), (N, K))
    return ops.matmul(a, ops.transpose(weights, (1, 0)) if transB else weights)
