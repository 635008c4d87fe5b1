"""Loads libnvinfer, which holds the registry of TensorRT's C++ plugins and calls them for us."""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path
from typing import Any

from glassrt.support import native_build, tagged_values
from glassrt.support.errors import PluginError

MARK = b"glassrt_tensorrt_"  # it is in each library that was compiled with our headers
STATE = "tensorrt_state"  # the attribute in which an engine keeps such a plugin
CLEARS_OUTPUTS = "tensorrt_clears_outputs"  # with this attribute, they start as zeros
_FILE = "libglassrt_nvinfer.so"


def loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_FILE, os.RTLD_NOLOAD)
    except OSError:
        return None


def library() -> ctypes.CDLL:
    return loaded() or _load(native_build.prefix())


def load_if_built() -> None:
    """So that a script's ctypes.CDLL can open a plugin that has no path to it."""
    with contextlib.suppress(OSError, PluginError):
        if not loaded() and (prefix := native_build.prefix_if_built()):
            _load(prefix)


def prepare_for(plugins: Path) -> None:
    """A library usually knows the path to libnvinfer. That spares compiling it again."""
    _opens(plugins)
    library()
    # It may not be linked to libnvinfer at all. Otherwise our symbols stay out of others' way.
    if not _opens(plugins):
        ctypes.CDLL(_FILE, os.RTLD_NOLOAD | os.RTLD_GLOBAL)


def ask(question: bytes) -> bytes:
    """Both are tagged values. glassrt/plugins/tensorrt.py lists the questions."""
    function, length = library().glassrt_tensorrt_ask, ctypes.c_size_t()
    function.restype = ctypes.c_void_p
    address = function(question, ctypes.c_size_t(len(question)), ctypes.byref(length))
    return ctypes.string_at(address, length.value)


def result_of(answer: bytes) -> Any:
    succeeded, result = tagged_values.decoded(answer)
    if not succeeded:
        raise PluginError(result.decode(errors="replace"))
    return result


def _opens(path: Path) -> bool:
    try:
        ctypes.CDLL(str(path))
    except OSError:
        return False
    return True


def _load(prefix: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(prefix / "lib" / _FILE))
    except OSError as error:
        raise PluginError(f"cannot load GlassRT's C++ library: {error}") from None
