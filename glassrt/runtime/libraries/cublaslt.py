"""Matmuls by cuBLASLt, through nvmath's binding."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from glassrt.plan.library_calls import MatmulCall
from glassrt.support import dtypes

# cudaDataType, cublasComputeType_t and cublasOperation_t
_TYPES = {dtypes.FLOAT32: 0, dtypes.FLOAT16: 2, dtypes.BFLOAT16: 14, dtypes.FLOAT8: 28}
_COMPUTE_32F, _TRANSPOSED = 68, 1
_ALIGNMENT = 16  # of a caller's arrays
_ASKED_FOR = 8
_ZERO, _ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


def binding() -> Any:
    from nvmath.bindings import cublasLt

    return cublasLt


def version() -> int:
    return binding().get_version()


@functools.cache
def _handle(context: Hashable) -> int:
    return binding().create()


def prepare(
    context: Hashable, call: MatmulCall, layouts: Sequence[Any]
) -> Callable[[Sequence[int], int], None]:
    """The library is column-major, so it computes the result's transpose: b times a's."""
    lt, handle = binding(), _handle(context)
    a, b, bias, residual, result, workspace = layouts
    room = workspace.shape[0] * workspace.dtype.itemsize
    operation = lt.matmul_desc_create(_COMPUTE_32F, _TYPES[dtypes.FLOAT32])
    describe = functools.partial(_set, lt.matmul_desc_set_attribute, operation)
    describe(lt.MatmulDescAttribute.TRANSA, _TRANSPOSED, np.int32)
    if bias:
        describe(lt.MatmulDescAttribute.EPILOGUE, lt.Epilogue.BIAS, np.uint32)
        # The heuristic looks only at its alignment.
        describe(lt.MatmulDescAttribute.BIAS_POINTER, _ALIGNMENT, np.uint64)
    matrices = [
        lt.matrix_layout_create(_TYPES[x.dtype], x.shape[1], x.shape[0], x.strides[0])
        for x in (b, a, residual or result, result)
    ]
    chosen = _algorithms(handle, operation, matrices, room)[call.algorithm :]
    if not chosen:
        raise LookupError("the heuristic has no such algorithm")
    algorithm, beta, lock = chosen[0], _ONE if residual else _ZERO, threading.Lock()

    def run(addresses: Sequence[int], stream: int) -> None:
        at_a, at_b, at_bias, at_residual, at_result, at_workspace = addresses
        with lock:  # the description holds the address of the bias
            if bias:
                describe(lt.MatmulDescAttribute.BIAS_POINTER, at_bias, np.uint64)
            lt.matmul(
                *(handle, operation),
                *(_ONE.ctypes.data, at_b, matrices[0], at_a, matrices[1]),
                *(beta.ctypes.data, at_residual or at_result, matrices[2], at_result, matrices[3]),
                *(algorithm.ctypes.data, at_workspace, room, stream),
            )

    return run


def _algorithms(handle: int, operation: int, matrices: list[int], room: int) -> list[np.ndarray]:
    """Those that split the sum must add its parts in FP32, and in a fixed order."""
    lt = binding()
    preference, names = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
    results, count = np.zeros(_ASKED_FOR, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
    try:
        prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
        prefer(names.MAX_WORKSPACE_BYTES, room, np.uint64)
        prefer(names.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, np.uint32)
        for matrix in "ABCD":
            prefer(names[f"MIN_ALIGNMENT_{matrix}_BYTES"], _ALIGNMENT, np.uint32)
        answers = results.ctypes.data, count.ctypes.data
        lt.matmul_algo_get_heuristic(handle, operation, *matrices, preference, _ASKED_FOR, *answers)
    finally:
        lt.matmul_preference_destroy(preference)
    return [results["algo"][i : i + 1].copy() for i in range(count[0]) if not results["state"][i]]


def _set(setter: Callable[..., None], owner: int, attribute: int, value: int, dtype: type) -> None:
    data: np.ndarray = np.array([int(value)], dtype)
    setter(owner, attribute, data.ctypes.data, data.nbytes)
