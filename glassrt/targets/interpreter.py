"""Runs a generated kernel in Triton's interpreter, with its gaps filled and its memory guarded.

Each pointer argument gets a made-up address range of its own, so every access is checked against
the one tensor that it belongs to.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from glassrt import dtypes
from glassrt.errors import DeviceError
from glassrt.ir.functions import FUNCTIONS
from glassrt.plan.plan import Kernel

_RANGE_BITS = 48
_START = 1 << (_RANGE_BITS - 1)  # so that a negative offset stays in its own range
_ONE_AT_A_TIME = threading.Lock()  # the interpreter works by patching triton.language
_builder = interpreter.interpreter_builder
Handle = interpreter.TensorHandle


class InterpretedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        functions = [s for s in ast.parse(kernel.source).body if isinstance(s, ast.FunctionDef)]
        self.argument_names = [argument.arg for argument in functions[-1].args.args]
        for function in functions:
            function.decorator_list = []
        namespace: dict[str, Any] = {"tl": tl, "libdevice": _Libdevice()}
        exec(compile(ast.Module(list(functions), []), "<kernel>", "exec"), namespace)
        for function in functions:
            namespace[function.name].fn = namespace[function.name]  # how tl.reduce calls a helper
        # These only affect timing.
        namespace.update(dict.fromkeys(["gdc_wait", "gdc_launch_dependents", "prefetch"], _nothing))
        namespace["quick_tanh"] = namespace["libdevice"].tanh
        self.function = namespace[kernel.name]

    def run(self, step: str, grid: int, arguments: Sequence[np.ndarray | int]) -> None:
        remaining = iter(arguments)
        parameters = self.kernel.parameters
        grouped = [
            list(itertools.islice(remaining, 5 if "<" in kind else 1)) for kind in parameters
        ]
        memory = _Memory(step, self.argument_names, [group[0] for group in grouped])
        with _ONE_AT_A_TIME, np.errstate(all="ignore"), _interpreting(memory):
            tensors = [
                _parameter(kind, (number << _RANGE_BITS) + _START, *group)
                for number, (kind, group) in enumerate(zip(parameters, grouped))
            ]
            _builder.set_grid_dim(grid, 1, 1)
            for program in range(grid):
                _builder.set_grid_idx(program, 0, 0)
                self.function(*tensors)


def _nothing(*arguments: Any) -> None:
    pass


def _parameter(kind: str, address: int, value: Any, *matrix: Any) -> Any:
    if not matrix:
        return _argument(kind, address if kind[0] == "*" else value)
    _, element, *tile = re.findall(r"\w+", kind)
    offset, rows, columns, stride = matrix
    start = _argument(f"*{element}", address) + offset
    sizes = [_argument("i32", rows), _argument("i32", columns)]
    strides = [_argument("i64", stride), tl.constexpr(1)]
    return tl.make_tensor_descriptor(start, sizes, strides, [tl.constexpr(int(n)) for n in tile])


def _argument(kind: str, value: Any) -> Any:
    triton_type = tl.str_to_ty(kind, None)
    dtype = {"i32": np.int32, "i64": np.int64}.get(kind, np.uint64)
    return tl.tensor(Handle(np.array([value], dtype), triton_type), triton_type)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = FUNCTIONS["round" if name == "rint" else name].numpy

        def apply(*operands: Any) -> Any:
            widest = max(operands, key=lambda x: len(x.shape))
            for other in operands:
                widest = tl.broadcast(widest, other)[0]
            data = function(*(x.handle.data for x in operands))
            return tl.tensor(Handle(data, widest.dtype), widest.type)

        return apply


class _Memory:
    def __init__(self, step: str, names: list[str], arguments: Sequence[Any]) -> None:
        self.step, self.names, self.arguments = step, names, arguments

    def _find(self, pointers: Any, mask: Any, verb: str) -> tuple[np.ndarray, Any, np.ndarray]:
        """The tensor, the active lanes, and their positions in it."""
        dtype = interpreter._get_np_dtype(pointers.get_element_ty())
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[active].astype(np.int64)
        if not addresses.size:
            return np.empty(0, dtype), active, addresses
        number = int(addresses[0] >> _RANGE_BITS)
        tensor = self.arguments[number].view(dtype)
        positions = (addresses - (number << _RANGE_BITS) - _START) // dtype.itemsize
        outside = positions[(positions < 0) | (positions >= tensor.size)]
        if outside.size:
            raise DeviceError(
                f'step "{self.step}" {verb} element {outside[0]} of its argument '
                f"{self.names[number]}, which has {tensor.size}"
            )
        return tensor, active, positions

    def load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        tensor, active, positions = self._find(pointers, mask, "read")
        result = np.zeros(active.shape, tensor.dtype)
        if other is not None:
            result[...] = other.data
        result[active] = tensor[positions]
        return Handle(result, pointers.get_element_ty())

    def store(self, pointers: Any, value: Any, mask: Any, *_: Any, **__: Any) -> None:
        tensor, active, positions = self._find(pointers, mask, "wrote")
        tensor[positions] = np.broadcast_to(value.data, active.shape)[active]

    def atomic(self, operation: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        combine = {"ADD": np.add, "MAX": np.maximum, "MIN": np.minimum}[operation.name]
        before = self.load(pointers, mask, None)
        tensor, active, positions = self._find(pointers, mask, "updated")
        combine.at(tensor, positions, np.broadcast_to(value.data, active.shape)[active])
        return before


def _numbers(handle: Any) -> np.ndarray:
    """The interpreter keeps bfloat16 as its bits."""
    is_bits = handle.dtype.scalar == tl.bfloat16
    return handle.data.view(dtypes.BFLOAT16).astype(np.float32) if is_bits else handle.data


def _cast(source: Any, target: Any, *_: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return Handle(_numbers(source).astype(dtypes.BFLOAT16).view(np.uint16), target.scalar)
    return Handle(_numbers(source).astype(interpreter._get_np_dtype(target)), target.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    left, right = (_numbers(x).astype(total.data.dtype) for x in (a, b))
    return Handle(left @ right + total.data, total.dtype.scalar)


def _binary(a: Any, b: Any, function: Any) -> Any:
    """The interpreter would give a comparison its operands' type."""
    result = function(a.data, b.data)
    return Handle(result, tl.int1 if result.dtype == bool else a.dtype.scalar)


def _erf(x: Any) -> Any:
    return Handle(FUNCTIONS["erf"].numpy(x.data), x.dtype.scalar)


@contextlib.contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    corrections = {
        "create_masked_load": memory.load,
        "create_masked_store": memory.store,
        "create_atomic_rmw": memory.atomic,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "create_erf": _erf,
        "binary_op": _binary,
        "options": interpreter.InterpreterOptions(sanitize_overflow=False),
    }
    # Triton patches the modules that it finds among a function's globals.
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            mock.patch.multiple(_builder, **corrections),
            mock.patch.object(JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k)),
            mock.patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        ):
            yield
    finally:
        scope.restore()
