"""Opens a plugin's shared library, which has GlassRT's C ABI or TensorRT's C++ classes."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from ctypes import c_char_p
from pathlib import Path

from glassrt.plan.plan import Runs
from glassrt.runtime import nvinfer
from glassrt.runtime.commands import HostCode
from glassrt.runtime.plugin_abi import call_plugin
from glassrt.runtime.tensorrt_plugins import TensorRTPlugin
from glassrt.support.errors import PluginError
from glassrt.support.files import explaining

DESCRIBE = "glassrt_plugin_describe"
FUNCTIONS: dict[str, str] = {
    Runs.LIBRARY: "glassrt_plugin_enqueue",
    Runs.LIBRARY_HOST: "glassrt_plugin_compute",
    Runs.LIBRARY_SAMPLE: "glassrt_plugin_sample",
}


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
        return functools.partial(call_plugin, getattr(self._code, FUNCTIONS[runs]))


class _TensorRTLibrary(Library):
    def __init__(self, path: Path, digest: str) -> None:
        nvinfer.prepare_for(path)
        super().__init__(path, digest)

    def has(self, runs: str) -> bool:
        return runs == Runs.LIBRARY

    def host_code(self, runs: str) -> HostCode:
        return TensorRTPlugin(self.path) if self.has(runs) else super().host_code(runs)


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
