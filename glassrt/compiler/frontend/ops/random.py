"""The operators that draw random numbers."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.ops.reductions import position_of_extreme
from glassrt.compiler.frontend.registry import Site, onnx_op, sizes_of
from glassrt.ir import Value, ops
from glassrt.ir.ops.random import random
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim


def _draw(
    shape: Sequence[Dim], dtype: DType, seed: float | None, site: Site, normal: bool = False
) -> Value:
    """In the type that `dtype` is computed in. A node keeps its stream in every import."""
    if not dtypes.is_float(dtype):
        raise ModelError(f"it needs a floating-point type, not {dtype}")
    digest = hashlib.blake2b(repr((site.place, seed)).encode(), digest_size=8).digest()
    wide = dtypes.FLOAT64 if dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    return random(shape, wide, normal, int.from_bytes(digest) >> 1, seeded=seed is not None)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    site: Site,
) -> Value:
    wanted = x.dtype if dtype is None else numpy_dtype(dtype)
    return ops.cast(_draw(x.shape, wanted, seed, site, normal=True) * scale + mean, wanted)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    site: Site,
) -> Value:
    wanted = x.dtype if dtype is None else numpy_dtype(dtype)
    fraction = _draw(x.shape, wanted, seed, site)
    # In two halves, because the width itself may not fit the type.
    half = fraction * (high / 2 - low / 2)
    result = fraction if (low, high) == (0, 1) else half + low + half
    if low < high:  # rounding must not reach the end, which is left out
        with np.errstate(over="ignore"):
            last = np.nextafter(*np.array([high, low]).astype(wanted))
        result = ops.minimum(result, float(last))
    return ops.cast(result, wanted)


@onnx_op("RandomNormal", attributes_of=random_normal_like)
def random_normal(*, shape: Sequence[int], **keywords: Any) -> Value:
    return random_normal_like(ops.full(sizes_of(shape), 0, dtypes.FLOAT32), **keywords)


@onnx_op("RandomUniform", attributes_of=random_uniform_like)
def random_uniform(*, shape: Sequence[int], **keywords: Any) -> Value:
    return random_uniform_like(ops.full(sizes_of(shape), 0, dtypes.FLOAT32), **keywords)


@onnx_op("Bernoulli")
def bernoulli(
    chance: Value, *, dtype: int | None = None, seed: float | None = None, site: Site
) -> Value:
    fraction = _draw(chance.shape, chance.dtype, seed, site)
    ones = fraction < ops.cast(chance, fraction.dtype)
    return ops.cast(ones, chance.dtype if dtype is None else numpy_dtype(dtype))


@onnx_op("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, site: Site
) -> Value:
    """Each sample is the class whose logit is largest once Gumbel noise is added."""
    wanted = numpy_dtype(dtype)
    if wanted not in (dtypes.INT32, dtypes.INT64):
        raise ModelError(f"its result must be int32 or int64, not {wanted}")
    if logits.rank != 2 or sample_size < 0:
        raise ShapeError(f"cannot take {sample_size} samples from each row of {logits}")
    batch, classes = logits.shape
    ops.require_le(sym.minimum(batch * sample_size, 1), classes, "there are no classes")
    fraction = _draw((batch, sample_size, classes), logits.dtype, seed, site)
    scores = ops.unsqueeze(ops.cast(logits, fraction.dtype), 1)
    scores = scores - ops.reduce("max", scores, [2])  # or large logits would swallow the noise
    wait = -ops.pointwise("log1p", -ops.maximum(fraction, np.finfo(fraction.dtype).epsneg / 2))
    chosen = position_of_extreme("max", scores - ops.pointwise("log", wait), 2, False)
    return ops.cast(ops.squeeze(chosen, 2), wanted)


@onnx_op("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    site: Site,
) -> tuple[Value, Value]:
    kept_all = ops.full(x.shape, 1, dtypes.BOOL if site.opset >= 10 else x.dtype)
    if training_mode is None or training_mode.scalar is False:
        return x, kept_all
    fraction = _draw(x.shape, x.dtype, seed, site)
    share = ratio if isinstance(ratio, Value) else ops.constant(0.5)
    share = ops.cast(ops.reshape(share, ()), fraction.dtype)
    share = ops.where(ops.reshape(training_mode, ()), share, 0)
    if share.scalar == 0:
        return x, kept_all
    ops.check((share >= 0) & (share < 1), "the ratio must be at least 0, and below 1")
    kept = fraction >= share
    scaled = ops.cast(x, share.dtype) * ops.cast(kept, share.dtype) * (1 / (1 - share))
    return ops.cast(scaled, x.dtype), kept
