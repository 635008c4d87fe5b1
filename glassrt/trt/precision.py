"""The one place where TensorRT's precision settings become precisions of ours.

A flag only permits a precision, so a build takes the fastest permitted one that GlassRT has.
FP8 is never chosen: it is used where the model's Q/DQ nodes say.
"""

from __future__ import annotations

import os
from typing import Any

from glassrt.plan.precisions import EIGHT_BIT, WITH_FP8
from glassrt.support.errors import BuildError
from glassrt.targets import resolve_target
from glassrt.trt.config import IBuilderConfig
from glassrt.trt.enums import (
    BuilderFlag,
    DataType,
    LayerType,
    NetworkDefinitionCreationFlag,
    Severity,
)
from glassrt.trt.layers.base import ILayer
from glassrt.trt.layers.quantization import IDequantizeLayer
from glassrt.trt.logs import ILogger, inform, notices_logged, warn
from glassrt.trt.network import INetworkDefinition

# Why a builder flag has no effect.
WITHOUT_EFFECT = {"INT4": "GlassRT has no INT4 kernels", "FP4": "GlassRT has no FP4 kernels"}
STRONGLY_TYPED = "the model's own types bind in a strongly typed network"
NO_QUANTIZED_IO = "an input or output is quantized only by the model's own QuantizeLinear nodes"
_ONLY_EXPLICIT = "FP8 is used only where the model's Q/DQ nodes say"
_FASTEST_FIRST = ("int8", "fp16", "bf16", "tf32")
_OF_TYPES = {
    DataType.HALF: "fp16",
    DataType.BF16: "bf16",
    DataType.INT8: "int8",
    DataType.FP8: "fp8",
}


def choose(network: INetworkDefinition, config: IBuilderConfig, logger: ILogger) -> str:
    permitted = [name for name in _FASTEST_FIRST if _permits(config, name)]
    idle = {name: why for name, why in WITHOUT_EFFECT.items() if config.get_flag(BuilderFlag[name])}
    if config.get_flag(BuilderFlag.FP8) and not _has_fp8_nodes(network):
        idle["FP8"] = f"{_ONLY_EXPLICIT}, and it has none for FP8"
    if _is_strongly_typed(network):
        idle |= {name.upper(): STRONGLY_TYPED for name in permitted if name != "tf32"}
    permitted = [name for name in permitted if name.upper() not in idle]
    if _is_quantized(network) and "int8" in permitted:
        inform(logger, "the model is quantized, so its own nodes say which layers run in INT8")
        permitted.remove("int8")
    chosen = [*permitted, "fp32"][0]
    for name, why in idle.items():
        warn(logger, f"{name} has no effect: {why}. The engine is built in {chosen}")
    return chosen


def _permits(config: IBuilderConfig, precision: str) -> bool:
    overridden = precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return config.get_flag(BuilderFlag[precision.upper()]) and not overridden


def with_fp8(
    network: INetworkDefinition, chosen: str, placement: dict[str, Any], logger: ILogger
) -> str:
    """The precision to build in, so that the model's own FP8 nodes multiply in FP8."""
    if not _has_fp8_nodes(network):
        return chosen
    with notices_logged(logger, Severity.VERBOSE):  # the build gives them again
        architecture = resolve_target(placement["target"], placement.get("device", 0)).architecture
    if 0 < architecture < 89:
        warn(
            logger, f"sm_{architecture} has no FP8, so the model's FP8 values multiply in {chosen}"
        )
        return chosen
    return chosen + WITH_FP8


def needs_ranges(network: INetworkDefinition, chosen: str) -> bool:
    return chosen in EIGHT_BIT and not _is_quantized(network)


def of_layers(
    network: INetworkDefinition, config: IBuilderConfig, chosen: str, logger: ILogger
) -> dict[str, str]:
    """The precisions that differ from the engine's, by node name."""
    wide = "tf32" if _permits(config, "tf32") else "fp32"
    asked = {
        layer._onnx_name: wide if dtype == DataType.FLOAT else _OF_TYPES[dtype]
        for layer in network
        if layer._onnx_name
        and ((dtype := _asked_of(layer)) == DataType.FLOAT or dtype in _OF_TYPES)
    }
    if asked and _is_strongly_typed(network):
        warn(logger, f"layer precision has no effect: {STRONGLY_TYPED}")
        return {}
    obeyed = config.get_flag(BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if asked and not (obeyed or config._prefers_constraints):
        warn(logger, "layer precision has no effect unless constraints are obeyed or preferred")
        return {}
    in_fp8 = [name for name, precision in asked.items() if precision == "fp8"]
    if in_fp8 and not _has_fp8_nodes(network):
        problem = f'"{in_fp8[0]}" cannot run in fp8: {_ONLY_EXPLICIT}'
        if obeyed:
            raise BuildError(problem)
        warn(logger, f"a preferred precision has no effect: {problem}")
    return {name: wanted for name, wanted in asked.items() if wanted not in (chosen, "fp8")}


def give_way(error: BuildError, layers: dict[str, str], config: IBuilderConfig) -> bool:
    """Drops the layer's precision that the error is about, if it was only preferred."""
    if config.get_flag(BuilderFlag.OBEY_PRECISION_CONSTRAINTS):
        return False
    name = next((name for name in layers if str(error).startswith(f'"{name}" cannot run')), None)
    return name is not None and bool(layers.pop(name))


def _asked_of(layer: ILayer) -> Any:
    if layer._converts:
        return None
    return layer._precision or next(iter(layer._output_types.values()), None)


def _is_quantized(network: INetworkDefinition) -> bool:
    return _has_fp8_nodes(network) or any(layer.type == LayerType.DEQUANTIZE for layer in network)


def _has_fp8_nodes(network: INetworkDefinition) -> bool:
    added = (layer.get_input(0) for layer in network if isinstance(layer, IDequantizeLayer))
    parsed = network._model is not None and network._model.has_fp8_nodes
    return parsed or any(tensor and tensor.dtype == DataType.FP8 for tensor in added)


def _is_strongly_typed(network: INetworkDefinition) -> bool:
    return network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED)
