"""Turns a network and its config into the arguments of `glassrt.build`."""

from __future__ import annotations

from typing import Any

from glassrt.support.errors import BuildError
from glassrt.trt import enums, precision
from glassrt.trt.config import IBuilderConfig
from glassrt.trt.enums import BuilderFlag, DataType, TensorFormat
from glassrt.trt.logs import ILogger, inform, warn
from glassrt.trt.network import INetworkDefinition, ITensor
from glassrt.trt.profiles import IOptimizationProfile, Range

NO_DLA = "GlassRT runs on GPUs only, and has no DLA support"
NO_SAFETY = "GlassRT has no safety-certified runtime"
IDLE_FLAGS = {
    "SPARSE_WEIGHTS": "GlassRT has no sparse kernels, and uses the weights as they are",
    "STRIP_PLAN": "an engine file always holds its weights",
    "WEIGHT_STREAMING": "all weights stay on the GPU",
    "DISABLE_TIMING_CACHE": "timings are kept in the cache folder, which GLASSRT_CACHE_DIR sets",
    "DISABLE_COMPILATION_CACHE": "kernels are kept in the folder that GLASSRT_CACHE_DIR sets",
    "ERROR_ON_TIMING_CACHE_MISS": "a step that the cache lacks is timed",
    "GPU_FALLBACK": NO_DLA,
}
_IDLE_ATTRIBUTES = (
    "algorithm_selector",
    "avg_timing_iterations",
    "max_aux_streams",
    "max_num_tactics",
    "plugins_to_serialize",
    "runtime_platform",
    "tiling_optimization_level",
)
# The rank of each format that is channels last, and the multiple that it pads channels to.
_CHANNELS_LAST = {
    TensorFormat.HWC: (4, 1),
    TensorFormat.HWC8: (4, 8),
    TensorFormat.HWC16: (4, 16),
    TensorFormat.DHWC: (5, 1),
    TensorFormat.DHWC8: (5, 8),
}
TACTIC_SOURCES = {enums.TacticSource.CUBLAS_LT: "cublaslt", enums.TacticSource.CUDNN: "cudnn"}
FORMATS = "an input or output is linear, or channels last with no padding (HWC, HWC8, DHWC...)"
_QUANTIZED = (DataType.INT8, DataType.FP8, DataType.INT4, DataType.FP4)
FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.DOUBLE)


def check_config(config: IBuilderConfig, logger: ILogger) -> None:
    """Refuses what cannot be done, and reports what has no effect."""
    capability = config.engine_capability.name
    devices = (config.default_device_type, *config._device_types.values())
    if enums.DeviceType.DLA in devices or capability == "DLA_STANDALONE":
        raise BuildError(NO_DLA)
    if config.get_flag(BuilderFlag.SAFETY_SCOPE) or capability == "SAFETY":
        raise BuildError(NO_SAFETY)
    for name, why in IDLE_FLAGS.items():
        if config.get_flag(BuilderFlag[name]):
            warn(logger, f"BuilderFlag.{name} has no effect: {why}")
    fresh = IBuilderConfig(logger)
    for name in _IDLE_ATTRIBUTES:
        if getattr(config, name) != getattr(fresh, name):
            warn(logger, f"{name} has no effect in GlassRT")
    if config._pool_limits or config._preview_features:
        inform(logger, "memory pool limits and preview features have no effect")


def tactic_sources(config: IBuilderConfig) -> list[str]:
    """The other sources have no counterpart: GlassRT's own kernels always compete."""
    allowed = config.get_tactic_sources()
    return [name for source, name in TACTIC_SOURCES.items() if allowed >> int(source) & 1]


def needs_scale(tensor: ITensor, dtype: DataType) -> bool:
    return dtype in _QUANTIZED and dtype != tensor._own_dtype and tensor._own_dtype in FLOATS


def check_type(tensor: ITensor) -> None:
    if needs_scale(tensor, tensor.dtype):
        name = tensor.dtype.name
        raise BuildError(f'"{tensor.name}" cannot become {name}: {precision.NO_QUANTIZED_IO}')


def chosen_format(tensor: ITensor, allowed: int) -> Any:
    """None if no allowed format can be had."""
    shape = tensor.shape
    fitting = [
        form
        for form, (rank, multiple) in _CHANNELS_LAST.items()
        if len(shape) == rank and shape[1] % multiple == 0
    ]
    return next((f for f in [TensorFormat.LINEAR, *fitting] if allowed >> int(f) & 1), None)


def chosen_formats(tensors: list[ITensor]) -> dict[str, str]:
    """The name of each format that is not linear."""
    formats = {}
    for tensor in tensors:
        form = chosen_format(tensor, tensor.allowed_formats)
        if form is None:
            raise BuildError(f'"{tensor.name}" can have none of its allowed formats: {FORMATS}')
        if form != TensorFormat.LINEAR:
            formats[tensor.name] = form.name
    return formats


def profile_ranges(
    network: INetworkDefinition, config: IBuilderConfig, logger: ILogger
) -> list[dict[str, dict[str, Range]]]:
    """For each profile, the ranges of `shapes` and of shape inputs' `values`."""
    profiles = config._profiles or config._refused_profiles
    for problem in (problem for profile in profiles for problem in profile._problems()):
        raise BuildError(problem)
    profiles = profiles or [IOptimizationProfile(logger)]
    inputs = {tensor.name: tensor for tensor in network._inputs}
    for name in {name for p in profiles for name in (*p._shapes, *p._values)} - inputs.keys():
        warn(logger, f'a profile names "{name}", but the inputs are {list(inputs)}')

    shapes: list[dict[str, Range]] = [{} for _ in profiles]
    for name, tensor in inputs.items():
        given = [profile._shapes.get(name) for profile in profiles]
        if not any(given):
            if -1 in tensor.shape:
                warn(logger, f'no profile has "{name}": it takes any size, and is tuned at a guess')
            continue
        for index, points in enumerate(given):
            if points is None and -1 in tensor.shape:
                raise BuildError(f'profile {index} has no shapes for the dynamic input "{name}"')
            shapes[index][name] = points or [list(tensor.shape)] * 3
    return [
        {"shapes": ranges, "values": {n: r for n, r in profile._values.items() if n in inputs}}
        for profile, ranges in zip(profiles, shapes)
    ]
