"""The process's plugins. As in TensorRT, loading a library is enough to register it."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassrt.plugins.loading import PluginSet
from glassrt.runtime import library as abi
from glassrt.support.errors import GlassError
from glassrt.trt.logs import Logger, fail


@dataclass(frozen=True)
class PluginCreator:
    """It only names an operator. Plugins are made from a model's nodes."""

    name: str
    plugin_version: str = "1"
    plugin_namespace: str = ""


class IPluginRegistry:
    def __init__(self) -> None:
        self._files: dict[Path, list[Any]] = {}
        self._looked_at: set[Path] = set()

    def load_library(self, plugin_path: str | os.PathLike[str]) -> Path | None:
        """Takes a library of GlassRT's ABI or a Python file, and gives a handle."""
        path = Path(plugin_path).resolve()
        try:
            self._files[path] = opened([path])
        except GlassError as error:
            fail(Logger(), error)
            return None
        return path

    def deregister_library(self, handle: Path) -> None:
        self._files.pop(handle, None)
        self._looked_at.add(handle)

    @property
    def all_creators(self) -> list[PluginCreator]:
        from glassrt.compiler.frontend.ops.tensorrt import built_in_op_types

        own = [
            PluginCreator(plugin.op_type, plugin.version or "1", plugin.namespace or "")
            for plugin in PluginSet(self._plugins()).plugins
        ]
        return list(dict.fromkeys([*own, *map(PluginCreator, built_in_op_types())]))

    plugin_creator_list = all_creators

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> Any:
        wanted = PluginCreator(name, version, namespace)
        return wanted if wanted in self.all_creators else None

    get_plugin_creator = get_creator

    def _plugins(self) -> list[Any]:
        # The libraries that GlassRT opened itself belong to the engines that were given them.
        for path in _mapped_libraries() - self._looked_at - abi._loaded.keys():
            self._looked_at.add(path)
            if _describes_plugins(path):
                self.load_library(path)
        return [plugin for plugins in self._files.values() for plugin in plugins]


_REGISTRY = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return _REGISTRY


def opened(files: list[Path]) -> list[Any]:
    """What `plugins=` takes, with each Python file run once and for all."""
    found = PluginSet(files)
    return [*found.plugins, *found.tensorrt_libraries]


def _mapped_libraries() -> set[Path]:
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")
    except OSError:
        return set()
    return set(map(Path, {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}))


def _describes_plugins(path: Path) -> bool:
    try:
        # A symbol is also found in what the library depends on, so its own bytes must have it too.
        found = hasattr(ctypes.CDLL(str(path), os.RTLD_NOLOAD), abi.DESCRIBE)
        return found and abi.DESCRIBE.encode() in path.read_bytes()
    except OSError:
        return False
