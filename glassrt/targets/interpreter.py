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
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from glassrt.plan.constants import constant_from
from glassrt.plan.lines import source_line
from glassrt.plan.plan import Kernel
from glassrt.plan.precisions import overflows_fp16
from glassrt.runtime.device import EmulatedFault
from glassrt.targets.interpreter_math import (
    CORRECTIONS,
    Handle,
    Libdevice,
    corrections_for_plugins,
    move_bits,
    round_to_int8,
)

_RANGE_BITS = 48
_START = 1 << (_RANGE_BITS - 1)  # so that a negative offset stays in its own range
_FILE = "<kernel>"
_ONE_AT_A_TIME = threading.Lock()  # the interpreter works by patching triton.language
_builder = interpreter.interpreter_builder
_ATOMICS: dict[str, Any] = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


class InterpretedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.around_program: Callable[[bool], None] = _nothing  # True before each, False after
        module = ast.parse(kernel.source)
        functions = [s for s in module.body if isinstance(s, ast.FunctionDef)]
        self.constants = {name: constant_from(x) for name, x in kernel.constants.items()}
        names = [argument.arg for argument in functions[-1].args.args]
        self.argument_names = [name for name in names if name not in self.constants]
        for function in functions:
            function.decorator_list = []
        if kernel.from_plugin:
            namespace = _plugin_namespace(module, functions)
        else:
            namespace = {"tl": tl, "libdevice": Libdevice()}
            exec(compile(ast.Module(list(functions), []), _FILE, "exec"), namespace)
            # These only affect timing.
            timing = ["gdc_wait", "gdc_launch_dependents", "prefetch"]
            namespace.update(dict.fromkeys(timing, _nothing))
            namespace.update(quick_tanh=Libdevice().tanh, round_to_int8=round_to_int8)
            namespace.update(move_bits=move_bits)
        for function in functions:
            namespace[function.name].fn = namespace[function.name]  # how tl.reduce calls a helper
        if not kernel.from_plugin:
            namespace.update(_OverflowFlag().functions())
        self.function = namespace[kernel.name]

    def run(
        self,
        step: str,
        grid: Sequence[int],
        arguments: Sequence[Any],
        skipped: Sequence[int] = (),
    ) -> None:
        """Buffers are arrays of bytes. A tensor map is one with its offset, sizes and strides.

        `skipped`: for each argument, the bytes of its buffer that lie before the array given.
        """
        try:
            self._run(step, grid, arguments, skipped or [0] * len(arguments))
        except Exception as error:
            if isinstance(error, EmulatedFault):
                raise self._located(error, error) from None
            if not self.kernel.from_plugin:
                raise
            fault = EmulatedFault(f'step "{step}" failed in the interpreter: {error!r}')
            raise self._located(fault, error) from error

    def _located(self, fault: EmulatedFault, cause: Exception) -> EmulatedFault:
        frames = traceback.walk_tb(cause.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == _FILE]
        fault.kernel, fault.line = self.kernel, lines[-1] if lines else None
        if fault.line and self.kernel.from_plugin:
            fault.cause += f", at {source_line(self.kernel, fault.line)}"
        return fault

    def _run(
        self, step: str, grid: Sequence[int], arguments: Sequence[Any], skipped: Sequence[int]
    ) -> None:
        grouped = [x if isinstance(x, tuple) else (x,) for x in arguments]
        memory = _Memory(step, self.argument_names, [group[0] for group in grouped])
        more = corrections_for_plugins if self.kernel.from_plugin else contextlib.nullcontext
        with _ONE_AT_A_TIME, np.errstate(all="ignore"), _interpreting(memory), more():
            tensors = {
                name: _parameter(kind, (number << _RANGE_BITS) + _START - skipped[number], *group)
                for number, (name, kind, group) in enumerate(
                    zip(self.argument_names, self.kernel.parameters, grouped)
                )
            }
            _builder.set_grid_dim(*grid)
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                self.around_program(True)
                _builder.set_grid_idx(x, y, z)
                self.function(**tensors, **self.constants)
                self.around_program(False)


class _OverflowFlag:
    """Stands in for the PTX of compiler/codegen/triton/overflow.py."""

    def __init__(self) -> None:
        self._is_set = False

    def functions(self) -> dict[str, Callable[..., None]]:
        return {
            "declare_overflow_flag": _nothing,
            "note_overflow": self._note,
            "report_overflow": self._report,
        }

    def _note(self, x: Any, inside: Any) -> None:
        active = inside is True or inside.handle.data.astype(bool)
        self._is_set |= bool((overflows_fp16(x.handle.data) & active).any())

    def _report(self, status: Any, alarm: Any, code: Any) -> None:
        if self._is_set:
            tl.atomic_max(status, code)
            tl.store(alarm, code)
        self._is_set = False


def _plugin_namespace(module: ast.Module, functions: list[ast.FunctionDef]) -> dict[str, Any]:
    """Code that people write needs Triton's rewriting, which makes assigned numbers tensors."""
    for function in functions:
        interpreter.ASTTransformer().visit(function)
    namespace = dict(vars(interpreter))
    exec(compile(ast.fix_missing_locations(module), _FILE, "exec"), namespace)
    for name, item in list(namespace.items()):
        if callable(item) and str(getattr(item, "__module__", "")).endswith(".libdevice"):
            namespace[name] = getattr(Libdevice(), item.__name__)
    return namespace


def _nothing(*arguments: Any) -> None:
    pass


def _parameter(kind: str, address: int, value: Any, *tensor_map: Any) -> Any:
    if not tensor_map:
        return _argument(kind, address if kind[0] == "*" else value)
    _, element, *tile = re.findall(r"\w+", kind)
    offset, shape, steps = tensor_map
    start = _argument(f"*{element}", address) + offset
    sizes = [_argument("i32", size) for size in shape]
    strides = [*(_argument("i64", stride) for stride in steps[:-1]), tl.constexpr(1)]
    return tl.make_tensor_descriptor(start, sizes, strides, [tl.constexpr(int(n)) for n in tile])


def _argument(kind: str, value: Any) -> Any:
    triton_type = tl.str_to_ty(kind, None)
    dtype = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}.get(
        kind, np.uint64
    )
    return tl.tensor(Handle(np.array([value], dtype), triton_type), triton_type)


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
        memory = self.arguments[number] if 0 <= number < len(self.arguments) else None
        if not isinstance(memory, np.ndarray):
            raise EmulatedFault(f'step "{self.step}" {verb} an address that is near no tensor')
        tensor = memory[: memory.size - memory.size % dtype.itemsize].view(dtype)
        positions = (addresses - (number << _RANGE_BITS) - _START) // dtype.itemsize
        outside = positions[(positions < 0) | (positions >= tensor.size)]
        if not outside.size and (verb == "read" or memory.flags.writeable):
            return tensor, active, positions
        element = int((outside if outside.size else positions)[0])
        fault = EmulatedFault(
            f'step "{self.step}" {verb} element {element} of its argument {self.names[number]}, '
            + (f"which has {tensor.size}" if outside.size else "which is an input")
        )
        fault.verb, fault.address, fault.element = verb, memory.ctypes.data, element
        raise fault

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
        tensor, active, positions = self._find(pointers, mask, "updated")
        operands = np.broadcast_to(value.data, active.shape)[active]
        before = np.zeros(active.shape, tensor.dtype)
        combine = _ATOMICS.get(operation.name, lambda old, new: new)
        if len(np.unique(positions)) == len(positions):
            before[active] = tensor[positions]
            tensor[positions] = combine(before[active], operands)
        else:  # each lane sees what the lanes before it left
            for lane, position, operand in zip(np.flatnonzero(active), positions, operands):
                before.flat[lane] = tensor[position]
                tensor[position] = combine(tensor[position], operand)
        return Handle(before, pointers.get_element_ty())

    def compare_and_swap(self, pointers: Any, expected: Any, value: Any, *_: Any) -> Any:
        everywhere = Handle(np.ones(pointers.data.shape, bool), tl.int1)
        before = self.load(pointers, everywhere, None)
        self.store(pointers, value, Handle(before.data == expected.data, tl.int1))
        return before


@contextlib.contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    corrections = {
        "create_masked_load": memory.load,
        "create_masked_store": memory.store,
        "create_atomic_rmw": memory.atomic,
        "create_atomic_cas": memory.compare_and_swap,
        **CORRECTIONS,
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
