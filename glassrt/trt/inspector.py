"""Describes an engine's steps as TensorRT's layers."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from glassrt.trt.basics import Scoped
from glassrt.trt.enums import LayerInformationFormat, ProfilingVerbosity
from glassrt.trt.logs import fail
from glassrt.trt.recording import Recording

if TYPE_CHECKING:
    from glassrt.trt.engine import ICudaEngine

_TYPE_NAMES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float64": "FP64",
    "float8_e4m3fn": "FP8",
}


class EngineInspector(Recording, Scoped):
    """A layer is its name, unless the engine was built with `ProfilingVerbosity.DETAILED`."""

    def __init__(self, engine: ICudaEngine) -> None:
        self.execution_context: Any = None  # no effect: steps are shown at the typical shapes
        self._engine, self._logger = engine, engine._logger

    def get_engine_information(self, format: Any) -> str:
        steps = self._engine.glassrt_engine.describe()["steps"]
        layers, names = [self._layer(step) for step in steps], list(self._engine)
        if format == LayerInformationFormat.JSON:
            return json.dumps({"Layers": layers, "Bindings": names}, indent=2)
        return "\n".join(["Layers:", *map(_one_line, layers), "", "Bindings:", *names, ""])

    def get_layer_information(self, layer_index: int, format: Any) -> str | None:
        steps = self._engine._description["steps"]
        if not 0 <= layer_index < len(steps):
            fail(self._logger, f"there is no layer {layer_index}; there are {len(steps)}")
            return None
        layer = self._layer(steps[layer_index])
        return json.dumps(layer) if format == LayerInformationFormat.JSON else _one_line(layer)

    def _layer(self, step: dict[str, Any]) -> Any:
        if self._engine.profiling_verbosity != ProfilingVerbosity.DETAILED:
            return step["name"]
        return {
            "Name": step["name"],
            "LayerType": step["name"].split(" #")[0],
            "Inputs": list(map(_tensor, step["inputs"])),
            "Outputs": list(map(_tensor, step["outputs"])),
            "TacticName": step["tactic"],
            "StreamId": 0,
            "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in step["nodes"]),
        }


def _tensor(entry: dict[str, Any]) -> dict[str, Any]:
    """Its dims are in the order of memory, at the typical shapes."""
    return {
        "Name": entry["name"],
        "Location": "Device",
        "Dimensions": entry["shape"],
        "Format/Datatype": format_description(entry["dtype"], channels_last=False),
    }


def format_description(dtype: str, channels_last: bool) -> str:
    layout = "Channel major" if channels_last else "Row major linear"
    return f"{layout} {_TYPE_NAMES.get(dtype, dtype.capitalize())}"


def _one_line(layer: Any) -> str:
    if isinstance(layer, str):
        return layer
    text = ", ".join(f"{key}: {json.dumps(value)}" for key, value in layer.items())
    return re.sub(r'(?<!\\)"', "", text).replace("\\u001f", "")
