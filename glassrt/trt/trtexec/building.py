"""Builds or loads the engine that the flags ask for."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from glassrt import trt
from glassrt.support.errors import GlassError
from glassrt.support.files import read_bytes
from glassrt.trt import precision, settings
from glassrt.trt.devices import TARGET_VARIABLE
from glassrt.trt.logs import notices_logged
from glassrt.trt.registry import opened
from glassrt.trt.trtexec.flags import RANGE, Options, UsageError
from glassrt.trt.trtexec.log import Log
from glassrt.trt.trtexec.saving import read_timings, write_file
from glassrt.trt.trtexec.values import for_name, matches, shape_text

_BUILD_FLAGS = (
    *("fp16", "bf16", "int8", "fp8", "best", "noTF32", "stronglyTyped"),
    *("inputIOFormats", "outputIOFormats"),
    *("calib", "precisionConstraints", "layerPrecisions", "layerOutputTypes", "strictTypes"),
    *("builderOptimizationLevel", "timingCacheFile", "tacticSources"),
    *("markDebug", "decomposableAttentions"),
)
_VERBOSITIES = {"default": "layer_names_only", "verbose": "detailed"}  # release 8.0's words


def check_names(flag: str, patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(pattern == name or matches(pattern, name) for name in names):
            raise UsageError(f'--{flag} names "{pattern}", but the inputs are {names}')


def where(options: Options) -> dict[str, Any]:
    target = options["target"] or os.environ.get(TARGET_VARIABLE) or "auto"
    if options["cpuOnly"] and options["target"] == "cuda":
        raise UsageError("--cpuOnly and --target=cuda contradict each other")
    target = "cpu" if options["cpuOnly"] and target in ("auto", "cuda") else target
    return {"target": target, "device": options["device"]}


def load(options: Options, log: Log) -> trt.ICudaEngine:
    path, start = options["loadEngine"], time.perf_counter()
    given = [name for name in _BUILD_FLAGS if name in options.given]
    for name in given + [name for name in RANGE if name in options.profiles.get(0, ())]:
        if name != "optShapes" or options["shapes"]:
            log.warning(f"--{name} has no effect: the engine is already built")
    runtime = trt.Runtime(log)
    runtime._placement, runtime._plugins = where(options), lambda: opened(options["plugins"])
    engine = runtime._load(path if path.is_file() else read_bytes(path))
    if engine is None:
        raise GlassError(f"Engine deserialization failed: {path}")
    if options["profilingVerbosity"]:
        engine.profiling_verbosity = _verbosity(options)
    log.info(f"Engine loaded in {time.perf_counter() - start:g} sec.")
    return engine


def build(options: Options, log: Log) -> trt.ICudaEngine:
    builder = trt.Builder(log)
    builder._placement = where(options)
    strongly_typed = trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
    network = builder.create_network(bool(options["stronglyTyped"]) << int(strongly_typed))
    log.info("Start parsing network model.")
    start = time.perf_counter()
    parser, plugins = trt.OnnxParser(network, log), opened(options["plugins"])
    parser._plugins = lambda: plugins
    if not parser.parse_from_file(options["onnx"]):
        raise GlassError("Failed to parse onnx file")
    log.info(f"Finished parsing network model. Parse time: {time.perf_counter() - start:g}")

    _take_names(network, options, log)
    config = builder.create_builder_config()
    config.builder_optimization_level = options["builderOptimizationLevel"]
    config.profiling_verbosity = _verbosity(options)
    _set_precision(config, options, log)
    _set_tactic_sources(config, options["tacticSources"] or [])
    _set_layer_precisions(network, config, options, log)
    for index in sorted(options.profiles) or [0]:
        ranges = options.profiles.get(index, {})
        if config.add_optimization_profile(_profile(builder, network, ranges, options, log)) < 0:
            raise GlassError(f"Profile {index} is invalid")
    _set_formats("inputIOFormats", network._inputs, options, log)
    _set_formats("outputIOFormats", network._outputs, options, log)
    cache_file, cache = options["timingCacheFile"], None
    if cache_file:
        cache = config.create_timing_cache(read_timings(cache_file))
        config.set_timing_cache(cache)

    start = time.perf_counter()
    engine = builder.build_engine_with_config(network, config)
    if engine is None:
        raise GlassError("Engine could not be created from network")
    log.info(f"Engine built in {time.perf_counter() - start:g} sec.")
    if cache is not None:
        if cache_file.is_file():  # another build may have written it since
            with notices_logged(log, log.VERBOSE):
                cache.combine(trt.ITimingCache(read_bytes(cache_file)))
        write_file(cache_file, cache.serialize())
        log.info(f"Saved the timing cache to {cache_file}")
    return engine


def refit(engine: trt.ICudaEngine, options: Options, log: Log) -> None:
    refitter, path = trt.Refitter(engine, log), options["refitFromOnnx"]
    from_onnx = trt.OnnxParserRefitter(refitter, log)
    if not (from_onnx.refit_from_file(path) and refitter.refit_cuda_engine()):
        raise GlassError(f"Engine refit failed: {path}")
    log.info(f"Engine refitted with the weights of {path}")


def _take_names(network: trt.INetworkDefinition, options: Options, log: Log) -> None:
    for pattern in options["decomposableAttentions"]:
        if not any(matches(pattern, layer.name) for layer in network):
            log.warning(f'--decomposableAttentions names "{pattern}", but no node has that name')
    for name in options["markDebug"]:
        made = (layer.get_output(i) for layer in network for i in range(layer.num_outputs))
        tensor = next((x for x in (*network._inputs, *made) if x and x.name == name), None)
        if tensor is None:
            log.warning(f'--markDebug has no effect for "{name}": no tensor has that name')
        else:
            network.mark_debug(tensor)


def _verbosity(options: Options) -> Any:
    word = options["profilingVerbosity"] or "default"
    return trt.ProfilingVerbosity[_VERBOSITIES.get(word, word).upper()]


def _set_tactic_sources(config: trt.IBuilderConfig, switches: list[str]) -> None:
    """Each adds to the default, or takes from it."""
    allowed, known = config.get_tactic_sources(), trt.TacticSource.__members__
    for switch in switches:
        if (name := switch[1:].upper()) not in known:
            raise UsageError(f'--tacticSources names "{switch[1:]}", but there are {list(known)}')
        bit = 1 << int(known[name])
        allowed = allowed | bit if switch[0] == "+" else allowed & ~bit
    config.set_tactic_sources(allowed)


def _set_precision(config: trt.IBuilderConfig, options: Options, log: Log) -> None:
    if options["noTF32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    for name in filter(options.given.get, ("fp16", "bf16", "int8", "fp8", "best")):
        if options["stronglyTyped"]:
            log.warning(f"--{name} has no effect: {precision.STRONGLY_TYPED}")
            continue
        for permitted in ("fp16", "bf16", "int8") if name == "best" else (name,):
            config.set_flag(trt.BuilderFlag[permitted.upper()])
    if options["calib"] and not options["calib"].exists():
        log.warning(f"--calib has no effect: there is no file {options['calib']}")
    elif options["calib"]:
        config.int8_calibrator = _CacheReader(read_bytes(options["calib"]))


class _CacheReader(trt.IInt8EntropyCalibrator2):
    def __init__(self, cache: bytes) -> None:
        self._cache = cache

    def read_calibration_cache(self) -> bytes:
        return self._cache


def _set_layer_precisions(
    network: trt.INetworkDefinition, config: trt.IBuilderConfig, options: Options, log: Log
) -> None:
    constraint = options["precisionConstraints"]
    if constraint != "none" or options["strictTypes"]:
        word = "OBEY" if constraint == "obey" else "PREFER"
        config.set_flag(trt.BuilderFlag[f"{word}_PRECISION_CONSTRAINTS"])
    for flag in filter(options.given.get, ("layerOutputTypes", "layerPrecisions")):
        if constraint == "none" and not options["strictTypes"]:
            log.warning(f"--{flag} has no effect without --precisionConstraints=prefer or obey")
            continue
        for pattern in options[flag]:
            if not any(matches(pattern, layer.name) for layer in network):
                log.warning(f'--{flag} has no effect for "{pattern}": no node has that name')
        for layer in network:
            types = for_name(options[flag], layer.name)
            # A pattern passes over the layers that compute shapes and indices.
            floats = any(x and x.dtype in settings.FLOATS for x in layer._outputs)
            if types and (floats or layer.name in options[flag]):
                layer.precision = types[0]


def _profile(
    builder: trt.Builder,
    network: trt.INetworkDefinition,
    ranges: Mapping[str, Any],
    options: Options,
    log: Log,
) -> trt.IOptimizationProfile:
    for flag, shapes in [*ranges.items(), ("shapes", options["shapes"])]:
        check_names(flag, shapes, [tensor.name for tensor in network._inputs])
    profile = builder.create_optimization_profile()
    for tensor in network._inputs:
        low, opt, high = (for_name(ranges.get(flag, {}), tensor.name) for flag in RANGE)
        if low is None and high is None:
            opt = for_name(options["shapes"], tensor.name) if opt is None else opt
            if opt is None and tensor.is_shape_tensor:
                continue  # it takes any values
            low = high = opt = default_shape(tensor.name, tensor.shape, log) if opt is None else opt
        if low is None or opt is None or high is None:
            raise UsageError(
                f'"{tensor.name}" needs all of --minShapes, --optShapes and --maxShapes, '
                "or --optShapes alone"
            )
        setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
        setter(tensor.name, low, opt, high)
    return profile


def default_shape(name: str, dims: trt.Dims, log: Log) -> tuple[int, ...]:
    shape = tuple(1 if size < 0 else size for size in dims)
    if shape != dims:
        log.warning(
            f"Dynamic dimensions required for input: {name}, but no shapes were provided. "
            f"Automatically overriding shape to: {shape_text(shape)}"
        )
    return shape


def _set_formats(flag: str, tensors: list[trt.ITensor], options: Options, log: Log) -> None:
    given = options[flag] or []
    if given and len(given) not in (1, len(tensors)):
        raise UsageError(f"--{flag} needs one format, or {len(tensors)}, not {len(given)}")
    for tensor, (dtype, formats) in zip(tensors, given * len(tensors)):
        stays = f'--{flag} has no effect on the type of "{tensor.name}", {tensor.dtype.name}'
        if dtype and settings.needs_scale(tensor, dtype):
            log.warning(f"{stays}: {precision.NO_QUANTIZED_IO}")
        elif dtype in settings.FLOATS and tensor.dtype not in settings.FLOATS:
            log.warning(f"{stays}: a float could not hold all its values")
        elif dtype:
            tensor.dtype = dtype
        if settings.chosen_format(tensor, formats) is None:
            log.warning(
                f'--{flag} has no effect on the layout of "{tensor.name}": {settings.FORMATS}'
            )
        else:
            tensor.allowed_formats = formats
