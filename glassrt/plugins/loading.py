"""The plugins that one engine may use: those that were given, and those that are installed."""

from __future__ import annotations

import os
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from glassrt.plan.plan import KernelStep, PluginInfo, Runs
from glassrt.plugins import files
from glassrt.plugins.errors import running_code_of
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.python_code import PythonCode
from glassrt.plugins.tensorrt import Creator
from glassrt.runtime.commands import HostCode
from glassrt.runtime.library import open_library
from glassrt.support.arguments import PATH, is_collection, require
from glassrt.support.errors import PluginError, notice

ENTRY_POINTS = "glassrt.plugins"


class PluginSet:
    def __init__(self, given: Any = None) -> None:
        """`given` holds plugins, modules, and the paths of Python files and shared libraries."""
        self.plugins: list[Plugin] = []
        self.tensorrt_libraries: list[Path] = []
        self.used: dict[str, str] = {}  # the op types that the model has, with their files' names
        # For the build.
        self.samples: list[Mapping[str, Any]] = []
        self.check = True
        self._entries_loaded: set[str] = set()
        self._reference_code: dict[str, HostCode] = {}
        for item in _as_list(given):
            self.plugins += [p for p in self._plugins_in(item) if p not in self.plugins]
        self._refuse_rivals()

    def find(
        self, op_type: str, version: str | None = None, namespace: str | None = None
    ) -> Plugin | None:
        for plugin in self.plugins:
            pairs = ((version, plugin.version), (namespace, plugin.namespace))
            if plugin.op_type == op_type and all(
                None in pair or pair[0] == pair[1] for pair in pairs
            ):
                return plugin
        return None

    def load_installed(self, op_types: Collection[str], needed: Collection[str]) -> None:
        """Those with entry points named after the op types; then any, until `needed` are met."""
        import importlib.metadata

        entries = importlib.metadata.entry_points(group=ENTRY_POINTS)
        for entry in sorted(entries, key=lambda entry: (entry.name not in op_types, entry.name)):
            named = entry.name in op_types and not self.find(entry.name)
            if entry.value in self._entries_loaded or not (
                named or not all(map(self.find, needed))
            ):
                continue
            self._entries_loaded.add(entry.value)
            try:
                with running_code_of(f'loading the installed plugin "{entry.name}"', ""):
                    self.plugins += [
                        p for item in _as_list(entry.load()) for p in self._plugins_in(item)
                    ]
            except PluginError as error:
                if named:
                    raise
                notice(str(error))

    def require(self, used: Mapping[str, str], why: str) -> None:
        """`used` has op types, with the names of the files that their plugins came from."""
        if not all(map(self.find, used)):
            self.load_installed(used, used)
        missing = [f"{op} ({file})" for op, file in used.items() if not self.find(op)]
        if missing:
            raise PluginError(
                f"this engine was built with a plugin for {', '.join(missing)}, and {why}. "
                "Give it again, with plugins=[...] or --plugin."
            )

    def keep_reference_code(self, node: str, plugin: PluginInfo, code: HostCode) -> None:
        self._reference_code[repr((node, plugin.op_type, plugin.attributes))] = code

    def host_code(self, step: KernelStep, code: str) -> HostCode:
        plugin = step.plugin
        assert plugin is not None
        if code == Runs.REFERENCE:
            return self._reference_code[repr((step.nodes[0], plugin.op_type, plugin.attributes))]
        if code == Runs.PYTHON:
            return self.python_code(plugin)
        found = self.find(plugin.op_type)
        if isinstance(found, Creator) and found.library is None:
            return _in_another_process
        return open_library(self.library_of(plugin)).host_code(code)

    def python_code(self, used: PluginInfo) -> PythonCode:
        names = (used.attributes.get(key) for key in ("plugin_version", "plugin_namespace"))
        plugin = self.find(used.op_type, *names)
        if plugin is None or "enqueue" not in plugin.functions:
            raise PluginError(
                f"this engine calls the Python code of a plugin for {used.op_type} "
                f"({Path(used.file).name}), which an engine file never holds. Register it again, "
                "or give it with plugins=[...] or --plugin."
            )
        return PythonCode(plugin.functions["enqueue"](used))

    def library_of(self, used: PluginInfo) -> Path:
        self.require({used.op_type: Path(used.file).name}, "an engine file never holds a library")
        rivals = [p for p in self.plugins if p.op_type == used.op_type]
        fitting = [
            p.library for p in rivals if p.library and p.has_format(used.format, used.attributes)
        ]
        if not fitting:
            raise PluginError(
                f"this engine calls a library for {used.op_type} in the format {used.format}, "
                "which the plugin that was given does not have; build the engine again"
            )
        same = [path for path in fitting if open_library(path).digest == used.library_digest]
        if used.library_digest and not same:
            notice(f"{fitting[0]} is not the library that the engine was built and checked with")
        return (same or fitting)[0]

    def _plugins_in(self, item: Any) -> list[Plugin]:
        if isinstance(item, Plugin):
            return [item]
        if isinstance(item, types.ModuleType):
            return files.plugins_in_module(item)
        if not isinstance(item, str | os.PathLike):
            raise PluginError(
                f"a plugin is a Plugin, a Python file or a shared library, not {item!r:.80}"
            )
        require(PATH, PluginError, plugins=item)
        path = Path(item)
        data = files.read_file(path)
        if files.is_for_tensorrt(data):
            self.tensorrt_libraries.append(path)
            return []
        return files.plugins_in_file(path, data)

    def _refuse_rivals(self) -> None:
        first: dict[tuple[str | None, ...], Plugin] = {}
        for plugin in self.plugins:
            other = first.setdefault((plugin.op_type, plugin.version, plugin.namespace), plugin)
            if other.file != plugin.file:
                raise PluginError(
                    f"both {other.file} and {plugin.file} have a plugin for {plugin.op_type}"
                )


def _in_another_process(step: KernelStep, placed: Any, stream: int) -> None:
    raise PluginError(f'only the program that asked for this build can run "{step.nodes[0]}"')


def _as_list(given: Any) -> list[Any]:
    return list(given) if is_collection(given) else [] if given is None else [given]
