"""TensorRT's assertion layer, for which ONNX has no operator."""

from __future__ import annotations

from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.support import dtypes
from glassrt.support.errors import ShapeError


@onnx_op("TRT_Assert", domain="trt")
def assertion(x: Value, condition: Value, *, message: str = "") -> Value:
    """Passes x on, so that the outputs depend on it, and fails unless all of `condition` holds."""
    if condition.dtype != dtypes.BOOL:
        raise ShapeError(f"the condition must be bool, not {condition}")
    problem = f"the assertion failed: {message}"
    if condition.symbolic is None or condition.array is not None:
        ops.check(condition, problem)
    else:
        for holds in condition.symbolic.flat:
            ops.require_equal(holds, 1, problem)
    return x
