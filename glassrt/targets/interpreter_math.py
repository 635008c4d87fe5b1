"""The arithmetic that Triton's interpreter lacks, or gets wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from glassrt.ir.functions import FUNCTIONS
from glassrt.support import dtypes

Handle = interpreter.TensorHandle
_KEPT_AS_BITS = {"bf16": dtypes.BFLOAT16, "fp8e4nv": dtypes.FLOAT8}
_AS_IN_NUMPY = "exp2 log2 log10 trunc cbrt copysign hypot rint isnan isinf signbit"
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: function.numpy for name, function in FUNCTIONS.items()},
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "atan2": np.arctan2,
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fast_expf": np.exp,
    "fast_dividef": np.divide,
}


class Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def apply(*given: Any) -> Any:
            if name not in _LIBDEVICE:
                raise NotImplementedError(f"the emulator has no libdevice.{name}")
            operands = [interpreter.interpreter_semantic.to_tensor(x) for x in given]
            widest = max(operands, key=lambda x: len(x.shape))
            for other in operands:
                widest = tl.broadcast(widest, other)[0]
            data = _LIBDEVICE[name](*(x.handle.data for x in operands))
            kind = tl.int1 if data.dtype == bool else widest.dtype
            whole = tl.block_type(kind, list(widest.shape)) if len(widest.shape) else kind
            return tl.tensor(_holding(data, kind), whole)

        return apply


def round_to_int8(x: Any) -> Any:
    """Stands in for the kernels' helper, which is assembly."""
    steps = np.clip(np.rint(np.nan_to_num(x.handle.data)), -128, 127)
    whole = tl.block_type(tl.int8, list(x.shape)) if len(x.shape) else tl.int8
    return tl.tensor(_holding(steps, tl.int8), whole)


def move_bits(words: Any, right: Any, mask: Any, flipped: Any) -> Any:
    """Likewise. Each word's neighbour is all ones, so that a bit which crosses over shows."""
    count, own = right.handle.data.astype(np.uint64), words.handle.data.astype(np.uint64)
    register = own | np.uint64(0xFFFF0000)
    rotated = ((register | register << np.uint64(32)) >> count).astype(np.uint16)
    bits = (rotated & mask.handle.data) ^ flipped.handle.data
    return tl.tensor(Handle(bits, tl.uint16), words.type)


def _numbers(handle: Any) -> np.ndarray:
    dtype = _KEPT_AS_BITS.get(getattr(handle.dtype.scalar, "name", ""))
    return handle.data if dtype is None else handle.data.view(dtype).astype(np.float32)


def _holding(numbers: np.ndarray, kind: Any) -> Any:
    dtype = _KEPT_AS_BITS.get(kind.name)
    if dtype is None:
        return Handle(numbers.astype(interpreter._get_np_dtype(kind)), kind)
    if dtype == dtypes.FLOAT8:  # the GPU's conversion saturates
        numbers = np.clip(numbers, -448, 448)
    return Handle(numbers.astype(dtype).view(f"u{dtype.itemsize}"), kind)


def _cast(source: Any, target: Any, *_: Any) -> Any:
    return _holding(_numbers(source), target.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    left, right = (_numbers(x).astype(total.data.dtype) for x in (a, b))
    return Handle(left @ right + total.data, total.dtype.scalar)


def _binary(a: Any, b: Any, function: Any) -> Any:
    """The interpreter would give a comparison its operands' type."""
    result = function(_numbers(a), _numbers(b))
    if result.dtype != bool and a.dtype.scalar == tl.bfloat16:
        return _holding(result, tl.bfloat16)
    return Handle(result, tl.int1 if result.dtype == bool else a.dtype.scalar)


def _erf(x: Any) -> Any:
    return Handle(FUNCTIONS["erf"].numpy(x.data), x.dtype.scalar)


# For the interpreter's builder.
CORRECTIONS = {
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "create_dot": _dot,
    "create_erf": _erf,
    "binary_op": _binary,
}


@contextlib.contextmanager
def corrections_for_plugins() -> Iterator[None]:
    """Generated kernels do no arithmetic in BF16, and reach libdevice by one name. Others may."""
    combine = interpreter.ReduceScanOpInterface.apply

    def combine_widened(self: Any, x: Any) -> Any:
        if isinstance(x, tuple) or x.dtype != tl.bfloat16:
            return combine(self, x)
        return combine(self, x.to(tl.float32)).to(tl.bfloat16)

    in_bf16: dict[str, Any] = {
        "get_bf16": lambda number: _holding(np.array([number], np.float32), tl.bfloat16),
        "unary_op": lambda x, function: _holding(function(_numbers(x)), x.dtype.scalar),
    }
    with (
        mock.patch.multiple(interpreter.interpreter_builder, create=True, **in_bf16),
        mock.patch.object(interpreter.ReduceScanOpInterface, "apply", combine_widened),
        contextlib.ExitStack() as patches,
    ):
        for module in (libdevice, cuda_libdevice):
            names = [
                name
                for name, item in vars(module).items()
                if getattr(item, "__module__", "") == module.__name__
            ]
            patches.enter_context(
                mock.patch.dict(vars(module), {n: getattr(Libdevice(), n) for n in names})
            )
        yield
