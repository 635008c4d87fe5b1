"""A build's settings, and the timing cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import glassrt
from glassrt.plan.options import DEFAULT_OPT_LEVEL
from glassrt.trt import enums
from glassrt.trt.basics import Flagged, IHostMemory, PointsToRelease8, Scoped
from glassrt.trt.enums import BuilderFlag, MemoryPoolType, mask_of
from glassrt.trt.logs import ILogger, fail, notices_logged
from glassrt.trt.profiles import IOptimizationProfile


class ITimingCache(Scoped):
    """Its entries name the GPU and the driver that they hold for, so nothing can mismatch."""

    def __init__(self, data: bytes = b"") -> None:
        self._timings = glassrt.TimingCache(data)

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._timings.serialize())

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timings.combine(input_cache._timings)
        return True

    def reset(self) -> bool:
        self._timings = glassrt.TimingCache()
        return True


@dataclass(slots=True, eq=False, repr=False)
class IBuilderConfig(Flagged, PointsToRelease8, Scoped):
    _logger: ILogger
    flags: int = mask_of([BuilderFlag.TF32])
    builder_optimization_level: int = DEFAULT_OPT_LEVEL
    profiling_verbosity: Any = enums.ProfilingVerbosity.LAYER_NAMES_ONLY
    int8_calibrator: Any = None
    progress_monitor: Any = None
    # Asking for DLA or safety through these fails the build.
    default_device_type: Any = enums.DeviceType.GPU
    DLA_core: int = -1
    engine_capability: Any = enums.EngineCapability.STANDARD
    _device_types: dict[Any, Any] = field(default_factory=dict)  # by layer
    # These have no effect.
    algorithm_selector: Any = None
    avg_timing_iterations: int = 1
    hardware_compatibility_level: Any = enums.HardwareCompatibilityLevel.NONE
    l2_limit_for_tiling: int = -1
    max_aux_streams: int = -1
    max_num_tactics: int = -1
    plugins_to_serialize: list[str] = field(default_factory=list)
    profile_stream: Any = 0
    quantization_flags: int = 0
    runtime_platform: Any = enums.RuntimePlatform.SAME_AS_BUILD
    tiling_optimization_level: Any = enums.TilingOptimizationLevel.NONE
    _tactic_sources: int = (1 << len(enums.TacticSource)) - 1
    _preview_features: int = 0
    _pool_limits: dict[Any, int] = field(default_factory=dict)

    _profiles: list[IOptimizationProfile] = field(default_factory=list)
    _refused_profiles: list[IOptimizationProfile] = field(default_factory=list)
    _calibration_profile: IOptimizationProfile | None = None
    _timing_cache: ITimingCache | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name):
            raise self._missing(name)
        object.__setattr__(self, name, value)

    def reset(self) -> None:
        type(self).__init__(self, self._logger)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        if not profile:
            fail(self._logger, f"the profile was not added: {profile._problems()[0]}")
            self._refused_profiles.append(profile)
            return -1
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return bool(profile)

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def create_timing_cache(self, serialized_timing_cache: Any = b"") -> ITimingCache:
        with notices_logged(self._logger):
            return ITimingCache(serialized_timing_cache or b"")

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_memory_pool_limit(self, pool: Any, pool_size: int) -> None:
        self._pool_limits[MemoryPoolType(pool)] = int(pool_size)

    def get_memory_pool_limit(self, pool: Any) -> int:
        return self._pool_limits.get(pool, 0)

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = int(tactic_sources)
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_preview_feature(self, feature: Any, enable: bool) -> None:
        bit = 1 << int(feature)
        if enable:
            self._preview_features |= bit
        else:
            self._preview_features &= ~bit

    def get_preview_feature(self, feature: Any) -> bool:
        return bool(self._preview_features >> int(feature) & 1)

    def set_quantization_flag(self, flag: Any) -> None:
        self.quantization_flags |= 1 << int(flag)

    def clear_quantization_flag(self, flag: Any) -> None:
        self.quantization_flags &= ~(1 << int(flag))

    def get_quantization_flag(self, flag: Any) -> bool:
        return bool(self.quantization_flags >> int(flag) & 1)

    def set_device_type(self, layer: Any, device_type: Any) -> None:
        self._device_types[layer] = device_type

    def get_device_type(self, layer: Any) -> Any:
        return self._device_types.get(layer, self.default_device_type)

    def is_device_type_set(self, layer: Any) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: Any) -> None:
        self._device_types.pop(layer, None)

    def can_run_on_DLA(self, layer: Any) -> bool:
        return False

    @property
    def _prefers_constraints(self) -> bool:
        return self.get_flag(BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
