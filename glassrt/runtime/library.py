"""Calls a plugin's shared library, through the C ABI of glassrt_plugin.h or through libnvinfer."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.plan.plan import KernelStep, Runs, TensorAttribute
from glassrt.runtime import nvinfer
from glassrt.runtime.commands import HostCode, Placed
from glassrt.support.errors import LibraryError, PluginError
from glassrt.support.files import explaining

ABI = 1
DESCRIBE = "glassrt_plugin_describe"
FUNCTIONS: dict[str, str] = {
    Runs.LIBRARY: "glassrt_plugin_enqueue",
    Runs.LIBRARY_HOST: "glassrt_plugin_compute",
    Runs.LIBRARY_SAMPLE: "glassrt_plugin_sample",
}
_TYPE_CODES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
}
_ERROR_BYTES = 1024


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class _Attribute(ctypes.Structure):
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
        ("attributes", POINTER(_Attribute)),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("stream", c_void_p),
        ("error", c_void_p),
        ("error_bytes", c_int64),
    )


class _Node(ctypes.Structure):
    """It and the next are from native/include/glassrt/glassrt.h."""

    _fields_ = (
        *((name, c_char_p) for name in ("node", "op_type", "domain", "code", "format", "file")),
        *((f"{name}_count", c_int32) for name in ("input", "output", "attribute")),
        ("attributes", POINTER(_Attribute)),
    )


class _Host(ctypes.Structure):
    _fields_ = (
        ("user", c_void_p),
        ("open", ctypes.CFUNCTYPE(c_int32, c_char_p, c_void_p, c_void_p, c_void_p, c_size_t)),
        ("close", ctypes.CFUNCTYPE(None, c_void_p)),
        ("attach", ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_size_t)),
        ("detach", ctypes.CFUNCTYPE(None, c_void_p)),
        ("enqueue", ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)),
    )


class Library:
    def __init__(self, path: Path, digest: str) -> None:
        self.path, self.digest = path, digest
        try:
            self._code = ctypes.CDLL(str(path))
        except OSError as error:
            raise PluginError(f"cannot load the library {path}: {error}") from None

    def has(self, runs: str) -> bool:
        return hasattr(self._code, FUNCTIONS[runs])

    def description(self) -> bytes | None:
        if not hasattr(self._code, DESCRIBE):
            return None
        describe = getattr(self._code, DESCRIBE)
        describe.restype = c_char_p
        return describe() or b""

    def host_code(self, runs: str) -> HostCode:
        if not self.has(runs):
            raise PluginError(f"the library {self.path} does not export {FUNCTIONS[runs]}")
        return functools.partial(_call, getattr(self._code, FUNCTIONS[runs]))


class _TensorRTLibrary(Library):
    def __init__(self, path: Path, digest: str) -> None:
        nvinfer.prepare_for(path)
        super().__init__(path, digest)

    def has(self, runs: str) -> bool:
        return runs == Runs.LIBRARY

    def host_code(self, runs: str) -> HostCode:
        return _TensorRTPlugin(self.path) if self.has(runs) else super().host_code(runs)


class _TensorRTPlugin:
    """Host code for one step. It has state, so each context needs its own."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._enqueue: Callable[[Any], int] | None = None

    def __call__(self, step: KernelStep, placed: Sequence[Any], stream: int) -> None:
        self._enqueue = self._enqueue or self._attached(step)
        _call(self._enqueue, step, placed, stream, with_attributes=False)

    def _attached(self, step: KernelStep) -> Callable[[Any], int]:
        assert step.plugin is not None
        host, plugin, instance = _Host(), c_void_p(), c_void_p()
        nvinfer.library().glassrt_tensorrt_host(ctypes.byref(host))
        given = step.plugin.attributes
        own = [
            _attribute(x, given[x]) for x in (nvinfer.STATE, nvinfer.CLEARS_OUTPUTS) if x in given
        ]
        node = _Node(attribute_count=len(own), attributes=_array(_Attribute, own))
        message = ctypes.create_string_buffer(_ERROR_BYTES)
        path, error = os.fsencode(self.library), (message, _ERROR_BYTES)
        if not host.open(path, ctypes.byref(node), ctypes.byref(plugin), *error) and plugin:
            host.attach(plugin, ctypes.byref(instance), *error)
            host.close(plugin)
        if not instance:
            cause = message.value.decode(errors="replace")
            raise LibraryError(f'{step.plugin.op_type} "{step.nodes[0]}": {cause}')
        weakref.finalize(self, host.detach, instance).atexit = False
        return functools.partial(host.enqueue, instance)


def for_new_context(code: HostCode) -> HostCode:
    return _TensorRTPlugin(code.library) if isinstance(code, _TensorRTPlugin) else code


def has_tensorrt_plugins(data: bytes) -> bool:
    """Whether a library was compiled with our own headers for TensorRT's interface."""
    return nvinfer.MARK in data and DESCRIBE.encode() not in data


_loaded: dict[Path, Library] = {}


def open_library(path: Path) -> Library:
    path = path.resolve()
    with explaining(f"cannot read the library {path}", PluginError):
        data = path.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    if path not in _loaded:
        _loaded[path] = (_TensorRTLibrary if has_tensorrt_plugins(data) else Library)(path, digest)
    if _loaded[path].digest != digest:  # the loader would hand back the old code
        raise PluginError(
            f"the library {path} has changed since this process loaded it; start a new process"
        )
    return _loaded[path]


def _call(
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
    attributes = [_attribute(*item) for item in given if item[1] is not None]
    message = ctypes.create_string_buffer(_ERROR_BYTES)
    call = _Call(
        ABI,
        len(inputs),
        len(outputs),
        len(attributes),
        plugin.op_type.encode(),
        _array(_Tensor, inputs),
        _array(_Tensor, outputs),
        _array(_Attribute, attributes),
        stream=stream,
        error=ctypes.addressof(message),
        error_bytes=_ERROR_BYTES,
    )
    for workspace in by_role["workspace"]:
        call.workspace, call.workspace_bytes = workspace.address, workspace.shape[0]
    if status := function(ctypes.byref(call)):
        cause = message.value.decode(errors="replace") or "it gave no message"
        raise LibraryError(
            f'{plugin.op_type} "{step.nodes[0]}": its library returned {status}: {cause}'
        )


def _array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _tensor(placed: Placed | None) -> _Tensor:
    if placed is None:
        return _Tensor()
    shape, strides = _array(c_int64, placed.shape), _array(c_int64, placed.strides)
    return _Tensor(placed.address, _TYPE_CODES[placed.dtype.name], len(shape), shape, strides)


def _attribute(name: str, value: Any) -> _Attribute:
    if isinstance(value, TensorAttribute):
        value = np.frombuffer(value.data, value.dtype).tolist()
    if isinstance(value, str | bytes):
        text = value.encode() if isinstance(value, str) else value
        return _Attribute(name.encode(), len(text), text=text)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) for item in items):
        return _Attribute(name.encode(), len(items), text="\0".join(items).encode())
    if any(isinstance(item, float) for item in items):
        return _Attribute(name.encode(), len(items), floats=_array(c_double, items))
    return _Attribute(name.encode(), len(items), ints=_array(c_int64, items))
