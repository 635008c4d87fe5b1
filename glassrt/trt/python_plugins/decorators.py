"""Registers a plugin's functions, and offers each plugin as `op.namespace.name`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from glassrt.plugins import files
from glassrt.support.errors import GlassError
from glassrt.trt.creators import CreatedPlugin, PluginCreator
from glassrt.trt.python_plugins.definition import AOT, Definition
from glassrt.trt.registry import get_plugin_registry

F = TypeVar("F", bound=Callable[..., Any])

op = types.SimpleNamespace()


@dataclasses.dataclass(eq=False)
class PluginRequest:
    """What `network.add_plugin` takes."""

    inputs: Sequence[Any]
    plugin: CreatedPlugin

    def __iter__(self) -> Iterator[Any]:
        """The inputs, the shape inputs and the plugin, as `add_plugin_v3` takes them."""
        return iter((list(self.inputs), [], self.plugin))

    @property
    def plugins(self) -> list[Any]:
        return self.plugin.plugins

    def onnx_node(self) -> tuple[str, str, dict[str, Any], int]:
        return self.plugin.onnx_node(self.inputs)

    def choosing(self, aot: bool | None, prefers_jit: bool = False) -> PluginRequest:
        """`aot` insists on one form, and `prefers_jit` takes `impl` if there is one."""
        (definition,) = self.plugins
        if aot is None and prefers_jit and "impl" in definition.theirs:
            aot = False
        if aot is None or AOT in definition.kinds:
            return self
        attributes = self.plugin.attributes | {AOT: bool(aot)}
        return PluginRequest(self.inputs, dataclasses.replace(self.plugin, attributes=attributes))


def register(plugin_id: str, lazy_register: bool = False) -> Callable[[F], F]:
    """The function is the shape rule. Registering costs nothing, so it is never put off."""
    namespace, name = _split(plugin_id)

    def decorate(function: F) -> F:
        known = get_plugin_registry()._definitions
        old = known.get(plugin_id)
        # A file or a notebook's cell may well be run again.
        if old and old.theirs["register"].__module__ != function.__module__:
            raise ValueError(f"{plugin_id} is registered already, by {old.file}")
        definition = known[plugin_id] = Definition(namespace, name, function)
        files.declare(function.__globals__, definition)
        space = vars(op).setdefault(namespace, types.SimpleNamespace())
        setattr(space, name, functools.partial(_request, definition))
        return function

    return decorate


def impl(plugin_id: str) -> Callable[[F], F]:
    return _keeping("impl", plugin_id, ["outputs", "stream"], ["tactic"])


def aot_impl(plugin_id: str) -> Callable[[F], F]:
    return _keeping("aot_impl", plugin_id, ["outputs"], ["tactic"])


def autotune(plugin_id: str) -> Callable[[F], F]:
    return _keeping("autotune", plugin_id, ["outputs"], [])


def _keeping(role: str, plugin_id: str, needed: list[str], optional: list[str]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        definition = get_plugin_registry()._definitions.get(plugin_id)
        if definition is None:
            raise ValueError(f"{plugin_id} has to be registered before it gets its {role}")
        names, count = list(inspect.signature(function).parameters), len(definition.inputs)
        allowed = [*definition.kinds, *needed, *optional]
        if not set(needed) <= set(names[count:]) <= set(allowed):
            raise ValueError(
                f"the {role} of {plugin_id} takes {names}. It must take {list(definition.inputs)}, "
                f"then any of {[*definition.kinds, *optional]}, and {needed}"
            )
        definition.theirs[role] = function
        return function

    return decorate


def _split(plugin_id: str) -> list[str]:
    parts = plugin_id.split("::")
    if len(parts) != 2 or not all(parts):
        raise ValueError(f'the id of a plugin is "namespace::name", not {plugin_id!r}')
    return parts


def _request(definition: Definition, /, *inputs: Any, **attributes: Any) -> PluginRequest:
    """Unlike the rest of TensorRT, its `plugin` package raises for a wrong argument."""
    label = f"{definition.namespace}::{definition.op_type}"
    if len(inputs) != len(definition.inputs) or not all(
        hasattr(x, "is_network_input") for x in inputs
    ):
        raise ValueError(f"{label} takes a network's tensor for each of {list(definition.inputs)}")
    if unknown := attributes.keys() - definition.kinds.keys():
        raise ValueError(f'{label} has no attribute "{unknown.pop()}", only {[*definition.kinds]}')
    try:
        values = {
            name: definition.attributes[name].convert(name, x) for name, x in attributes.items()
        }
        return PluginRequest(inputs, PluginCreator.of(definition)._created(values))
    except GlassError as error:
        raise ValueError(f"{label}: {error}") from None
