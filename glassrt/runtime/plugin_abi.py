"""Calls a function that takes the GlassRTCall of glassrt_plugin.h."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import Any

import numpy as np

from glassrt.plan.plan import KernelStep, TensorAttribute
from glassrt.runtime.commands import Placed
from glassrt.support.errors import LibraryError

ABI = 1
_TYPE_CODES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
}
ERROR_BYTES = 1024


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class Attribute(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("count", c_int64),
        ("ints", POINTER(c_int64)),
        ("floats", POINTER(c_double)),
        ("text", c_char_p),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("abi", c_int32),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("attribute_count", c_int32),
        ("op_type", c_char_p),
        ("inputs", POINTER(_Tensor)),
        ("outputs", POINTER(_Tensor)),
        ("attributes", POINTER(Attribute)),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("stream", c_void_p),
        ("error", c_void_p),
        ("error_bytes", c_int64),
    )


def call_plugin(
    function: Any,
    step: KernelStep,
    placed: Sequence[Any],
    stream: int,
    with_attributes: bool = True,
) -> None:
    plugin = step.plugin
    assert plugin is not None
    by_role: dict[str, list[Any]] = {"input": [], "output": [], "workspace": []}
    for operand, tensor in zip(plugin.operands, placed):
        by_role[operand.role].append(tensor)
    inputs, outputs = (list(map(_tensor, by_role[role])) for role in ("input", "output"))
    given = plugin.attributes.items() if with_attributes else ()
    attributes = [attribute_of(*item) for item in given if item[1] is not None]
    message = ctypes.create_string_buffer(ERROR_BYTES)
    call = _Call(
        ABI,
        len(inputs),
        len(outputs),
        len(attributes),
        plugin.op_type.encode(),
        c_array(_Tensor, inputs),
        c_array(_Tensor, outputs),
        c_array(Attribute, attributes),
        stream=stream,
        error=ctypes.addressof(message),
        error_bytes=ERROR_BYTES,
    )
    for workspace in by_role["workspace"]:
        call.workspace, call.workspace_bytes = workspace.address, workspace.shape[0]
    if status := function(ctypes.byref(call)):
        cause = message.value.decode(errors="replace") or "it gave no message"
        raise LibraryError(
            f'{plugin.op_type} "{step.nodes[0]}": its library returned {status}: {cause}'
        )


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _tensor(placed: Placed | None) -> _Tensor:
    if placed is None:
        return _Tensor()
    shape, strides = c_array(c_int64, placed.shape), c_array(c_int64, placed.strides)
    return _Tensor(placed.address, _TYPE_CODES[placed.dtype.name], len(shape), shape, strides)


def attribute_of(name: str, value: Any) -> Attribute:
    if isinstance(value, TensorAttribute):
        value = np.frombuffer(value.data, value.dtype).tolist()
    if isinstance(value, str | bytes):
        text = value.encode() if isinstance(value, str) else value
        return Attribute(name.encode(), len(text), text=text)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) for item in items):
        return Attribute(name.encode(), len(items), text="\0".join(items).encode())
    if any(isinstance(item, float) for item in items):
        return Attribute(name.encode(), len(items), floats=c_array(c_double, items))
    return Attribute(name.encode(), len(items), ints=c_array(c_int64, items))
