"""GlassRT compiles ONNX models into fused, autotuned GPU engines and runs them as CUDA graphs."""

import importlib
from typing import Any

from glassrt.api.building import build
from glassrt.api.comparing import compare
from glassrt.api.context import Binding, Context
from glassrt.api.engine import Engine
from glassrt.api.loading import load
from glassrt.container.timing_cache import TimingCache
from glassrt.plugins import Plugin, PluginError
from glassrt.runner.findings import DebugError
from glassrt.support.errors import (
    BuildError,
    DeviceError,
    EngineFileError,
    GlassError,
    GlassWarning,
    InputError,
    ModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from glassrt.version import __version__

__all__ = [
    "Binding",
    "BuildError",
    "Context",
    "DebugError",
    "DeviceError",
    "Engine",
    "EngineFileError",
    "GlassError",
    "GlassWarning",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "Plugin",
    "PluginError",
    "TimingCache",
    "UnsupportedError",
    "__version__",
    "build",
    "compare",
    "load",
]


def __getattr__(name: str) -> Any:
    if name == "backend":  # imports onnx, which running an engine must not
        return importlib.import_module("glassrt.backend")
    raise AttributeError(f"module 'glassrt' has no attribute {name!r}")
