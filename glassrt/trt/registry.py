"""The process's plugins. As in TensorRT, loading a library is enough to register it."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

from glassrt.plugins.loading import PluginSet
from glassrt.plugins.tensorrt import Creator, files_with_creators
from glassrt.runtime import library as abi
from glassrt.runtime import nvinfer
from glassrt.support.errors import GlassError
from glassrt.trt.basics import OutOfScopeError
from glassrt.trt.creators import PluginCreator, built_in_creators
from glassrt.trt.logs import fail, global_logger

NO_PLUGIN_CLASSES = (
    "TensorRT's plugin classes are not supported; use tensorrt.plugin or `glassrt plugin`"
)


class IPluginRegistry:
    def __init__(self) -> None:
        self._files: dict[Path, list[Any]] = {}
        self._looked_at: set[Path] = set()
        self._definitions: dict[str, Any] = {}  # from tensorrt.plugin, by their ids

    def load_library(self, plugin_path: str | os.PathLike[str]) -> Path | None:
        """Takes a library or a Python file, and gives a handle."""
        path = Path(plugin_path).resolve()
        try:
            self._files[path] = opened([path])
        except GlassError as error:
            fail(global_logger(), error)
            return None
        return path

    def deregister_library(self, handle: Path) -> None:
        gone = self._files.pop(handle, [])
        self._definitions = {key: x for key, x in self._definitions.items() if x not in gone}
        self._looked_at.add(handle)

    @property
    def all_creators(self) -> list[PluginCreator]:
        own = map(PluginCreator.of, PluginSet(self._plugins()).plugins)
        return list(dict.fromkeys([*own, *built_in_creators()]))

    plugin_creator_list = all_creators_recursive = all_creators

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> Any:
        wanted = PluginCreator(name, str(version), namespace)
        found = next((creator for creator in self.all_creators if creator == wanted), None)
        if found is None:
            where = f'version {version} in the namespace "{namespace}"'
            fail(global_logger(), f"there is no plugin {name} of {where}")
        return found

    def get_plugin_creator(self, type: str, version: str = "1", plugin_namespace: str = "") -> Any:
        return self.get_creator(type, version, plugin_namespace)

    def register_creator(self, creator: Any, plugin_namespace: str = "") -> bool:
        raise OutOfScopeError(f"register_creator: {NO_PLUGIN_CLASSES}")

    def _plugins(self, prefers_jit: bool = False) -> list[Any]:
        # The libraries that GlassRT opened itself belong to the engines that were given them.
        for path in _mapped_libraries() - self._looked_at - abi._loaded.keys():
            self._looked_at.add(path)
            if _describes_plugins(path):
                self.load_library(path)
        for path in files_with_creators():
            if path not in abi._loaded:
                self.load_library(path)
        # As in TensorRT, the first creator of a name stays.
        firsts: dict[Any, Any] = {}
        for plugin in (plugin for plugins in self._files.values() for plugin in plugins):
            firsts.setdefault(plugin.identity if isinstance(plugin, Creator) else plugin, plugin)
        from_files = firsts.values()
        defined = list(self._definitions.values())
        others = [plugin for plugin in from_files if plugin not in defined]
        return [*(x.preferring_jit() if prefers_jit else x for x in defined), *others]


_REGISTRY = IPluginRegistry()
nvinfer.load_if_built()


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
