"""Changes of element type."""

from __future__ import annotations

from glassrt import dtypes
from glassrt.errors import UnsupportedError
from glassrt.frontend.model_file import numpy_dtype
from glassrt.frontend.registry import onnx_op
from glassrt.ir import Value, ops


@onnx_op("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if dtypes.is_narrow(x.dtype) or dtypes.is_narrow(numpy_dtype(to)):
        raise UnsupportedError(f"casts from {x.dtype} to {numpy_dtype(to)} are not supported")
    return ops.cast(x, numpy_dtype(to))
