"""Layers that run a plugin: one from the registry's creators, or an op of `tensorrt.plugin`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute
from glassrt.trt.layers.base import ILayer

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Writer


def _plugin(given: Any) -> Any:
    if not hasattr(given, "onnx_node"):
        raise TypeError(
            f"{type(given).__name__} is neither from one of the registry's creators nor an op of "
            "tensorrt.plugin. GlassRT cannot run TensorRT's own plugin classes"
        )
    return given


class PluginLayer(ILayer):
    plugin = Attribute(_plugin)

    def _count_outputs(self, inputs: Sequence[Any]) -> int:
        return self.plugin.onnx_node(inputs)[3]

    @property
    def _plugins(self) -> list[Any]:
        """GlassRT's, which the build needs."""
        return list(self.plugin.plugins)

    def _write(self, w: Writer, *inputs: Operand) -> Sequence[Operand]:
        op_type, domain, attributes, _ = self.plugin.onnx_node(self._inputs)
        return w.node(op_type, inputs, dict(attributes), len(self._outputs), domain)


class IPluginV2Layer(PluginLayer):
    _kind = LayerType.PLUGIN_V2


class IPluginV3Layer(PluginLayer):
    _kind = LayerType.PLUGIN_V3
