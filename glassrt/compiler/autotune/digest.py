"""Checks candidates against each other through small digests of their whole outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glassrt.compiler.codegen.triton.renderer import FROM_FLOAT8
from glassrt.compiler.codegen.triton.types import memory_type
from glassrt.plan.plan import Kernel
from glassrt.support import dtypes
from glassrt.support.dtypes import DType

# Tensor cores add FP8 products with few digits, and one step of an 8-bit result is large.
_8_BIT_TOLERANCE = 3e-2
# Summing in another order flips the last bit of a few results. A wrong element moves more.
_TOLERANCE = {dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 1.6e-2, dtypes.FLOAT8: _8_BIT_TOLERANCE}
_FULL_PRECISION_TOLERANCE = 1e-3

_SOURCE = """import triton
import triton.language as tl


@triton.jit
def digest(data, result, count, share):
    part = tl.program_id(0)
    signed = tl.zeros([1024], tl.float32)
    squares = tl.zeros([1024], tl.float32)
    strange = tl.zeros([1024], tl.float32)
    for step in range(share):
        at = (part * share + step) * 1024 + tl.arange(0, 1024)
        x = tl.load(data + at, mask=at < count, other=0)
        x = {widened}
        ordinary = tl.abs(x) < 1e15
        x = tl.where(ordinary, x, 0.0)
        signed += tl.where(((at * 2654435761) >> 20) % 2 == 0, x, -x)
        squares += x * x
        strange += tl.where(ordinary, 0.0, 1.0)
    tl.store(result + 3 * part, tl.sum(signed, 0))
    tl.store(result + 3 * part + 1, tl.sum(squares, 0))
    tl.store(result + 3 * part + 2, tl.sum(strange, 0))
"""

# For each output, a row for each part: its signed sum, its sum of squares, and its count of NaN.
Digest = Sequence[np.ndarray]


def digest_kernel(dtype: DType) -> Kernel:
    # Float8 is stored as its codes, in which the two zeros lie far apart.
    widened = FROM_FLOAT8.format("x") if dtype == dtypes.FLOAT8 else "x.to(tl.float32)"
    parameters = [f"*{memory_type(dtype)}", "*fp32", "i64", "i64"]
    return Kernel("digest", _SOURCE.format(widened=widened), parameters, warps=4)


def majority(
    digests: Sequence[Digest],
    types: Sequence[DType],
    in_8_bits: bool = False,
    voters: Sequence[bool] = (),
) -> list[bool]:
    """Which candidates side with the largest group that agrees; the earliest wins a tie.

    If any are `voters`, the group is found among those alone.
    """
    agree = np.ones((len(digests), len(digests)), bool)
    for output, dtype in enumerate(types):
        signed, squares, strange = (
            np.array([d[output] for d in digests], np.float64)
            .reshape(len(digests), -1, 3)
            .transpose(2, 0, 1)
        )
        tolerance = _TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE)
        room = (_8_BIT_TOLERANCE if in_8_bits else tolerance) * np.sqrt(squares)[:, None]
        agree &= (np.abs(signed[:, None] - signed) <= room + 1e-6).all(-1)
        agree &= (strange[:, None] == strange).all(-1)
    votes = np.array(voters if any(voters) else [True] * len(digests))
    return agree[np.where(votes, agree[:, votes].sum(1), -1).argmax()].tolist()
