"""Builds engines from networks."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import glassrt
from glassrt.support.errors import BuildError, GlassError
from glassrt.support.files import scratch_folder
from glassrt.trt import precision, settings
from glassrt.trt.allocators import IGpuAllocator, taking_from
from glassrt.trt.basics import IHostMemory, PointsToRelease8, Scoped
from glassrt.trt.config import IBuilderConfig
from glassrt.trt.devices import placement
from glassrt.trt.engine import METADATA_KEY, ICudaEngine
from glassrt.trt.logs import ILogger, fail, inform, notices_logged, warn
from glassrt.trt.monitoring import monitored
from glassrt.trt.network import INetworkDefinition
from glassrt.trt.profiles import IOptimizationProfile, Range, covering
from glassrt.trt.recording import Recording
from glassrt.trt.registry import get_plugin_registry


class Builder(Recording, PointsToRelease8, Scoped):
    _engine_class = ICudaEngine
    _logger_attribute = "logger"
    gpu_allocator: IGpuAllocator | None = None
    platform_has_tf32 = True
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = True
    num_DLA_cores = 0
    max_DLA_batch_size = 0
    get_plugin_registry = staticmethod(get_plugin_registry)

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger
        self.max_threads = os.cpu_count() or 1  # has no effect
        self._placement: dict[str, Any] = {}

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self.logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile(self.logger)

    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory | None:
        engine = self.build_engine_with_config(network, config)
        if engine is None:
            return None
        with engine.glassrt_engine:
            return engine.serialize()

    def build_engine_with_config(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine | None:
        try:
            with notices_logged(self.logger), taking_from(self.gpu_allocator):
                with network._debug_outputs() as names:
                    engine = self._build(network, config)
                engine.metadata[METADATA_KEY] |= names
                return self._engine_class(engine, self.logger)
        except GlassError as error:
            fail(self.logger, error)
            return None

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        from glassrt.trt.layers.export import Export

        try:
            settings.check_config(config, self.logger)
            return bool(network._outputs and Export(network))
        except GlassError as error:
            return fail(self.logger, error)

    def reset(self) -> None:
        self.max_threads = os.cpu_count() or 1

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> glassrt.Engine:
        from glassrt.trt.layers.export import Export

        if network._model is None and not network._layers:
            raise BuildError("the network is empty: no layer has been added, and no model parsed")
        if not network._outputs:
            raise BuildError("the network has no outputs")
        settings.check_config(config, self.logger)
        exported = Export(network)
        source = exported.source
        tensors = [*network._inputs, *network._outputs]
        for tensor in tensors:
            settings.check_type(tensor)
        formats = settings.chosen_formats(tensors)
        profiles = settings.profile_ranges(network, config, self.logger)
        chosen = precision.choose(network, config, self.logger)
        cache = config.get_timing_cache()
        where = placement() | self._placement
        build = functools.partial(
            glassrt.build,
            source,
            precision.with_fp8(network, chosen, where, self.logger),
            self._ranges(network, profiles),
            io_layouts=dict.fromkeys(formats, "channels_last"),
            opt_level=config.builder_optimization_level,
            tactic_sources=settings.tactic_sources(config),
            timing_cache=cache._timings if cache else None,
            plugins=network._plugins,
            **where,
        )

        start = time.perf_counter()
        layers = precision.of_layers(network, config, chosen, self.logger)
        with monitored(config.progress_monitor):
            if precision.needs_ranges(network, chosen):
                from glassrt.trt.calibration import Calibration

                with scratch_folder("glassrt-calibration") as folder:
                    ranges = Calibration(network, config, source, folder, self.logger)
                    engine = self._constrained(
                        functools.partial(build, **ranges.keywords), layers, config
                    )
                    ranges.finish()
            else:
                if config.int8_calibrator is not None:
                    warn(self.logger, "the calibrator has no effect: this build needs no ranges")
                engine = self._constrained(build, layers, config)
        engine.metadata[METADATA_KEY] = {
            "name": network.name,
            "profiles": profiles,
            "formats": formats,
            "roles": [list(entry) for entry in exported.roles],
            "tactic_sources": config.get_tactic_sources(),
            "verbosity": config.profiling_verbosity.name,
        }
        seconds = time.perf_counter() - start
        inform(self.logger, f"built in {chosen} for {engine.target}, in {seconds:.1f} s")
        return engine

    def _ranges(self, network: INetworkDefinition, profiles: list[Any]) -> dict[str, Range]:
        return covering([profile["shapes"] for profile in profiles])

    def _constrained(
        self, build: Callable[..., glassrt.Engine], layers: dict[str, str], config: IBuilderConfig
    ) -> glassrt.Engine:
        while True:
            try:
                return build(node_precisions=layers)
            except BuildError as error:
                if not precision.give_way(error, layers, config):
                    raise
                warn(self.logger, f"a preferred precision has no effect: {error}")
