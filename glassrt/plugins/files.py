"""Finds the plugins in a Python file or a shared library."""

from __future__ import annotations

import hashlib
import json
import linecache
import sys
import types
from pathlib import Path
from typing import Any

from glassrt.plugins.attributes import KINDS, REQUIRED, Attribute
from glassrt.plugins.errors import running_code_of
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tensorrt import creators_in
from glassrt.runtime import library as abi
from glassrt.runtime import nvinfer
from glassrt.runtime.plugin_abi import ABI
from glassrt.support.errors import PluginError
from glassrt.support.files import explaining

_ELF = b"\x7fELF"
_DECLARED = "__glassrt_plugins__"
_TENSORRT_MARKS = (
    b"nvinfer1",
    b"libnvinfer",
    b"getPluginRegistry",
    b"getPluginCreators",
    b"initLibNvInferPlugins",
)


def read_file(path: Path) -> bytes:
    with explaining(f"cannot read the plugin {path}", PluginError):
        return path.read_bytes()


def is_for_tensorrt(data: bytes) -> bool:
    """Whether it has NVIDIA's binary interface. Loading it would need TensorRT itself."""
    ours = b"glassrt_plugin_" in data or nvinfer.MARK in data
    return data.startswith((_ELF, b"MZ")) and not ours and any(m in data for m in _TENSORRT_MARKS)


def plugins_in_file(path: Path, data: bytes) -> list[Plugin]:
    if data.startswith(_ELF):
        if abi.has_tensorrt_plugins(data):
            return _created_by(abi.open_library(path))
        if abi.DESCRIBE.encode() not in data:
            raise PluginError(
                f"the library {path} does not export {abi.DESCRIBE}. Add that function, or give "
                "a Python file that declares Plugin(..., library=...); see docs/plugins.md"
            )
        return _described_by(abi.open_library(path))
    if path.suffix.lower() != ".py":
        raise PluginError(f"the plugin {path} is neither a .py file nor a Linux shared library")
    return plugins_in_module(_run_as_module(path.absolute(), data))


def declare(module_globals: dict[str, Any], plugin: Plugin) -> None:
    """For a plugin that a decorator makes, so that no name in its module holds it."""
    module_globals.setdefault(_DECLARED, {})[plugin.op_type, plugin.namespace] = plugin


def plugins_in_module(module: types.ModuleType) -> list[Plugin]:
    named = (x for x in vars(module).values() if isinstance(x, Plugin))
    found = list(dict.fromkeys([*named, *vars(module).get(_DECLARED, {}).values()]))
    if not found:
        where = getattr(module, "__file__", module.__name__)
        raise PluginError(f"{where} has no glassrt.plugins.Plugin at its top level")
    return found


def _run_as_module(path: Path, source: bytes) -> types.ModuleType:
    name = f"glassrt_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    linecache.cache.pop(str(path), None)  # Triton reads its kernels' text from there
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
    try:
        with running_code_of(f"loading the plugin {path.name}", str(path)):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module


def _created_by(library: abi.Library) -> list[Plugin]:
    if not (creators := creators_in(library.path)):
        raise PluginError(
            f"the library {library.path} registers no plugin as it loads. Use "
            "REGISTER_TENSORRT_PLUGIN, or export getCreators"
        )
    return list(creators)


def _described_by(library: abi.Library) -> list[Plugin]:
    try:
        described = json.loads(library.description() or b"")
        entries = described if isinstance(described, list) else [described]
        return [_plugin(library.path, **entry) for entry in entries]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise PluginError(
            f"{abi.DESCRIBE} of {library.path} is not a valid description: {error}"
        ) from None


def _plugin(path: Path, op_type: str, **keywords: Any) -> Plugin:
    if (version := keywords.pop("abi", None)) != ABI:
        raise PluginError(f'the library {path} has "abi": {version}, and this GlassRT has {ABI}')
    declared = keywords.pop("attributes", {})
    attributes = {name: _attribute(entry) for name, entry in declared.items()}
    plugin = Plugin(op_type, library=path, attributes=attributes, **keywords)
    plugin.file = str(path)
    return plugin


def _attribute(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    if entry.get("type") not in KINDS:
        raise ValueError(f'an attribute\'s "type" must be one of {list(KINDS)}')
    return Attribute(KINDS[entry["type"]], entry.get("default", REQUIRED))
