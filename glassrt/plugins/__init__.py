"""Operators from outside: in Triton, in CUDA C++ or in a shared library. See docs/plugins.md."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from glassrt.plugins.attributes import Attribute
from glassrt.plugins.dims import ceildiv, maximum, minimum, require_equal
from glassrt.plugins.launches import Cuda, Tensor, Triton, Workspace
from glassrt.plugins.plugin import Plugin
from glassrt.support.errors import PluginError

INCLUDE_DIR = Path(__file__).parent / "include"  # holds glassrt_plugin.h

__all__ = [
    "INCLUDE_DIR",
    "Attribute",
    "Cuda",
    "Plugin",
    "PluginError",
    "Tensor",
    "Triton",
    "Workspace",
    "ceildiv",
    "check",
    "maximum",
    "minimum",
    "require_equal",
]


def __getattr__(name: str) -> Any:
    if name == "check":  # imports the compiler, which running an engine must not
        return importlib.import_module("glassrt.tools.plugin_check.checking").check
    raise AttributeError(f"module 'glassrt.plugins' has no attribute {name!r}")
