"""The `ai.onnx.ml` operators that prepare numeric features, or look labels up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.microsoft import looked_up
from glassrt.compiler.frontend.registry import ML_DOMAIN, NO_STRINGS, onnx_op, require_known
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, ShapeError, UnsupportedError

_PROBES = 64


def as_rows(x: Value) -> Value:
    """[samples, features] in float32. A vector is one sample."""
    if x.rank == 0:
        raise ShapeError("the input must have at least one axis")
    shape = (1, x.size) if x.rank == 1 else (x.shape[0], sym.product(x.shape[1:]))
    return ops.reshape(ops.cast(x, dtypes.FLOAT32), shape)


def refuse_strings(*attributes: Any) -> None:
    if any(attributes):
        raise UnsupportedError(NO_STRINGS)


def _per_feature(name: str, numbers: Sequence[float], x: Value, dtype: DType) -> Value:
    if len(numbers) == 1:
        return ops.constant(numbers[0], dtype)
    problem = f"{name} must hold one number, or one for each feature"
    ops.require_equal(len(numbers), x.shape[-1] if x.rank else 1, problem)
    return ops.constant(numbers, dtype)


@onnx_op("Scaler", domain=ML_DOMAIN)
def scaler(x: Value, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> Value:
    dtype = dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    centered = ops.cast(x, dtype) - _per_feature("offset", offset or [0], x, dtype)
    return ops.cast(centered * _per_feature("scale", scale or [1], x, dtype), dtypes.FLOAT32)


@onnx_op("Normalizer", domain=ML_DOMAIN)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    require_known("norm", norm, ("MAX", "L1", "L2"))
    x = ops.cast(x, dtypes.FLOAT32)
    if norm == "MAX":
        size = ops.reduce("max", x, [-1])
    elif norm == "L1":
        size = ops.reduce("sum", abs(x), [-1])
    else:
        size = ops.pointwise("sqrt", ops.reduce("sum", x * x, [-1]))
    return x / ops.where(ops.equal(size, 0), 1, size)


@onnx_op("Binarizer", domain=ML_DOMAIN)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    real = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)
    return ops.cast(real > threshold, x.dtype)


@onnx_op("Imputer", domain=ML_DOMAIN)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if dtypes.is_float(x.dtype):
        name, imputed, replaced = "imputed_value_floats", imputed_value_floats, replaced_value_float
    else:
        name, imputed, replaced = "imputed_value_int64s", imputed_value_int64s, replaced_value_int64
    if not imputed:
        raise ModelError(f"an input of {x.dtype} needs {name}")
    missing = ops.pointwise("is_nan", x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(missing, _per_feature(name, imputed, x, x.dtype), x)


@onnx_op("ArrayFeatureExtractor", domain=ML_DOMAIN)
def extract_features(x: Value, indices: Value) -> Value:
    rows = ops.unsqueeze(x, 0) if x.rank == 1 else x
    return looked_up(rows, ops.reshape(indices, (indices.size,)), axis=-1)


@onnx_op("FeatureVectorizer", domain=ML_DOMAIN)
def join_features(*inputs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """Each input is cut to its width, or filled up with zeros."""
    pieces = [as_rows(x) for x in inputs]
    if inputdimensions and len(inputdimensions) != len(pieces):
        raise ModelError("inputdimensions must hold one width for each input")
    for i, width in enumerate(inputdimensions):
        kept = sym.minimum(width, pieces[i].shape[1])
        pieces[i] = ops.pad(ops.slice_axis(pieces[i], 1, 0, kept), (0, 0), (0, width - kept))
    return ops.concat(pieces, 1)


@onnx_op("OneHotEncoder", domain=ML_DOMAIN)
def one_hot_encoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    refuse_strings(cats_strings)
    if not cats_int64s:
        raise ModelError("it needs cats_int64s")
    numbers = ops.unsqueeze(ops.cast(x, dtypes.INT64), x.rank)
    hot = ops.cast(ops.equal(numbers, ops.constant(cats_int64s, dtypes.INT64)), dtypes.FLOAT32)
    if not zeros:
        ops.check(ops.reduce("max", hot, [-1]) > 0, "a category is unknown")
    return hot


@onnx_op("LabelEncoder", domain=ML_DOMAIN)
def label_encoder(
    x: Value,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_tensor: Value | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_tensor: Value | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Value | None = None,
    classes_strings: Sequence[str] = (),
    keys_strings: Sequence[str] = (),
    values_strings: Sequence[str] = (),
    default_string: str = "",
) -> Value:
    refuse_strings(classes_strings, keys_strings, values_strings)
    keys = _listed("keys", keys_floats, keys_int64s, keys_tensor).astype(x.dtype)
    values = _listed("values", values_floats, values_int64s, values_tensor)
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys, but {len(values)} values")
    default: Any = default_float if dtypes.is_float(values.dtype) else default_int64
    if default_tensor is not None:
        default = ops.cast(ops.reshape(default_tensor, ()), values.dtype)
    keys, firsts = np.unique(keys, return_index=True)  # sorted, with a NaN last
    values, table = values[firsts], ops.constant(keys)
    position = _search(table, x)
    found = ops.equal(ops.gather(table, position, strict=False), x)
    result = ops.where(found, ops.gather(ops.constant(values), position, strict=False), default)
    if np.isnan(keys[-1]):
        return ops.where(ops.pointwise("is_nan", x), ops.constant(values[-1]), result)
    return result


def _listed(
    name: str, floats: Sequence[float], integers: Sequence[int], tensor: Value | None
) -> np.ndarray:
    if tensor is not None and tensor.array is not None and tensor.array.size:
        return tensor.array.ravel()
    if not floats and not integers:
        raise ModelError(f"it has no {name}")
    return np.array(floats, np.float32) if floats else np.array(integers, np.int64)


def _search(table: Value, x: Value) -> Value:
    """The position of the last of the sorted keys that is at most x, or else 0."""
    count = span = sym.hint(table.size)
    position, x = ops.full((*x.shape, 1), 0, dtypes.INT64), ops.unsqueeze(x, x.rank)
    while span > 1:  # each round is a kernel, so it tries many keys at once
        stride = -(-span // _PROBES)
        probes = position + ops.iota(-(-span // stride)) * stride
        probes = ops.minimum(probes, count - 1)
        below = ops.gather(table, probes, strict=False) <= x
        position, span = ops.reduce("max", ops.where(below, probes, 0), [-1]), stride
    return ops.squeeze(position, -1)
