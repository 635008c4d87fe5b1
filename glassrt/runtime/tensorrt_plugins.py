"""Runs TensorRT's C++ plugins, through the host that libnvinfer also gives libglassrt."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from glassrt.plan.plan import KernelStep, Plan, walk
from glassrt.runtime import nvinfer
from glassrt.runtime.commands import HostCode
from glassrt.runtime.device import Device
from glassrt.runtime.plugin_abi import ERROR_BYTES, Attribute, attribute_of, c_array, call_plugin
from glassrt.support.errors import LibraryError

_FOR_THE_HOST = (nvinfer.STATE, nvinfer.CLEARS_OUTPUTS)


class _Node(ctypes.Structure):
    """It and the next are from native/include/glassrt/glassrt.h."""

    _fields_ = (
        *((name, c_char_p) for name in ("node", "op_type", "domain", "code", "format", "file")),
        *((f"{name}_count", c_int32) for name in ("input", "output", "attribute")),
        ("attributes", POINTER(Attribute)),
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


class TensorRTPlugin:
    """Host code for one step. It has state, so each context needs its own."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._enqueue: Callable[[Any], int] | None = None

    def __call__(self, step: KernelStep, placed: Sequence[Any], stream: int) -> None:
        if self._enqueue is None:
            self.attach(step)
        call_plugin(self._enqueue, step, placed, stream, with_attributes=False)

    def attach(self, step: KernelStep) -> None:
        assert step.plugin is not None
        host, plugin, instance = _Host(), c_void_p(), c_void_p()
        nvinfer.library().glassrt_tensorrt_host(ctypes.byref(host))
        given = step.plugin.attributes
        own = [attribute_of(name, given[name]) for name in _FOR_THE_HOST if name in given]
        node = _Node(attribute_count=len(own), attributes=c_array(Attribute, own))
        message = ctypes.create_string_buffer(ERROR_BYTES)
        path, error = os.fsencode(self.library), (message, ERROR_BYTES)
        if not host.open(path, ctypes.byref(node), ctypes.byref(plugin), *error) and plugin:
            host.attach(plugin, ctypes.byref(instance), *error)
            host.close(plugin)
        if not instance:
            cause = message.value.decode(errors="replace")
            raise LibraryError(f'{step.plugin.op_type} "{step.nodes[0]}": {cause}')
        weakref.finalize(self, _detach, host, instance).atexit = False
        self._enqueue = functools.partial(host.enqueue, instance)


def _detach(host: _Host, instance: c_void_p) -> None:
    host.detach(instance)


def for_new_context(
    host_code: Mapping[tuple[str, str], HostCode], plan: Plan, device: Device
) -> dict[tuple[str, str], HostCode]:
    """Plugins start now, because they may allocate, and the first run may be captured."""
    own = dict(host_code)
    for (name, runs), code in host_code.items():
        if isinstance(code, TensorRTPlugin):
            step = next(x for x in walk(plan.steps) if x.name == name and isinstance(x, KernelStep))
            own[name, runs] = started = TensorRTPlugin(code.library)
            with getattr(device, "current", contextlib.nullcontext()):
                started.attach(step)
    return own
