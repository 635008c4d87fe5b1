"""Plugin creators. What one makes is an ONNX node, which waits for its inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt.plugins.attributes import KINDS, REQUIRED, Attribute
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tensorrt import SERIALIZED, Creator
from glassrt.support.errors import GlassError, ModelError
from glassrt.trt.logs import fail, global_logger
from glassrt.trt.plugin_fields import PluginField, PluginFieldCollection, field_type

DOMAIN = "trt.plugins"
_MATCHING = ("plugin_version", "plugin_namespace")
_DETECTORS = ("EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT")  # have four outputs


@dataclass(eq=False)
class CreatedPlugin:
    plugin_type: str
    plugin_version: str
    plugin_namespace: str
    attributes: dict[str, Any]
    count_outputs: Callable[[Sequence[Any] | None], int]  # takes the inputs, where they are known
    plugins: list[Plugin] = field(default_factory=list)  # that a build needs for it

    @property
    def plugin_name(self) -> str:
        return self.plugin_type

    @property
    def num_outputs(self) -> int:
        return self.count_outputs(None)

    def onnx_node(
        self, inputs: Sequence[Any] | None = None
    ) -> tuple[str, str, dict[str, Any], int]:
        """The op type, the domain, the attributes for `make_node`, and the number of outputs."""
        attributes = {name: _for_onnx(value) for name, value in self.attributes.items()}
        attributes |= zip(_MATCHING, (self.plugin_version, self.plugin_namespace))
        return self.plugin_type, DOMAIN, attributes, self.count_outputs(inputs)

    def clone(self) -> CreatedPlugin:
        return copy.copy(self)

    def destroy(self) -> None:
        """It holds nothing that has to be freed."""


@dataclass(frozen=True)
class PluginCreator:
    name: str
    plugin_version: str = "1"
    plugin_namespace: str = ""
    _attributes: Mapping[str, Attribute] = field(default_factory=dict, compare=False, repr=False)
    _plugin: Plugin | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, plugin: Plugin) -> PluginCreator:
        names = plugin.op_type, plugin.version or "1", plugin.namespace or ""
        return cls(*names, plugin.attributes, plugin)

    @property
    def field_names(self) -> PluginFieldCollection:
        if isinstance(self._plugin, Creator):
            listed = self._plugin.field_types.items()
            return PluginFieldCollection(PluginField(name, None, kind) for name, kind in listed)
        return PluginFieldCollection(
            PluginField(name, None, field_type(attribute.kind_name))
            for name, attribute in self._attributes.items()
        )

    def create_plugin(
        self, name: str, field_collection: Iterable[PluginField] | None, phase: Any = None
    ) -> CreatedPlugin | None:
        try:
            given = (x for x in field_collection or () if x.data is not None)
            return self._created({x.name: self._value(x) for x in given if x.name not in _MATCHING})
        except (GlassError, ValueError) as error:
            fail(global_logger(), ModelError(f'{self.name} "{name}": {error}'))
            return None

    def deserialize_plugin(self, name: str, serialized_plugin: Any) -> CreatedPlugin | None:
        if isinstance(self._plugin, Creator):
            return self._created({SERIALIZED: bytes(serialized_plugin)})
        why = "a plugin's own binary form cannot be read; use create_plugin"
        fail(global_logger(), ModelError(f'{self.name} "{name}": {why}'))
        return None

    def _value(self, given: PluginField) -> Any:
        if isinstance(self._plugin, Creator):  # it takes any field
            return given._as_typed()
        if given.name not in self._attributes:
            raise ModelError(f'it has no field "{given.name}", only {list(self._attributes)}')
        attribute, value = self._attributes[given.name], given._contents()
        if isinstance(value, bytes) and attribute.kind is not bytes:
            value = value.rstrip(b"\0")
        if isinstance(value, np.ndarray) and attribute.kind in (int, float, bool):
            value = value.item() if value.size == 1 else value.tolist()
        return attribute.convert(given.name, value)

    def _created(self, attributes: dict[str, Any]) -> CreatedPlugin:
        needed = (name for name, x in self._attributes.items() if x.default is REQUIRED)
        if missing := [name for name in needed if name not in attributes]:
            raise ModelError(f"it needs the fields {missing}")
        plugin = self._plugin

        def count_outputs(inputs: Sequence[Any] | None) -> int:
            if plugin is None:
                return 4 if self.name in _DETECTORS else 1
            count = getattr(plugin, "count_outputs", None)
            return count(inputs, attributes) if count else len(plugin.outputs)

        names = self.name, self.plugin_version, self.plugin_namespace
        return CreatedPlugin(*names, attributes, count_outputs, [plugin] if plugin else [])


def built_in_creators() -> list[PluginCreator]:
    """An operator's keyword parameters are its fields."""
    from glassrt.compiler.frontend.ops.tensorrt import built_in_op_types
    from glassrt.compiler.frontend.registry import ANY_DOMAIN, CONVERTERS

    kinds = {
        getattr(x, "__name__", "") if isinstance(x, type) else str(x): x for x in KINDS.values()
    }
    creators = []
    for op_type in built_in_op_types():
        converter = CONVERTERS[ANY_DOMAIN, op_type][0]
        attributes = {
            x.name: Attribute(kind, REQUIRED if x.default is x.empty else x.default)
            for x in converter.signature.parameters.values()
            if x.kind is x.KEYWORD_ONLY
            and (kind := kinds.get(str(x.annotation).removesuffix(" | None")))
        }
        versions = getattr(converter.function, "versions", ("1",))
        creators += [PluginCreator(op_type, version, "", attributes) for version in versions]
    return creators


def _for_onnx(value: Any) -> Any:
    """ONNX's own attributes would round a float, and cannot hold bytes or an empty list."""
    from onnx import numpy_helper

    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    elif isinstance(value, float) or (isinstance(value, list) and not value):
        value = np.array(value, np.float64)
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value)
    return int(value) if isinstance(value, bool) else value
