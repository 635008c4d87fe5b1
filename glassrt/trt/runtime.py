"""Loads serialized engines."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import glassrt
from glassrt.support.errors import GlassError
from glassrt.trt.allocators import IGpuAllocator, taking_from
from glassrt.trt.basics import Scoped
from glassrt.trt.devices import placement
from glassrt.trt.engine import ICudaEngine
from glassrt.trt.interfaces import IStreamReader, IStreamReaderV2
from glassrt.trt.logs import ILogger, fail, notices_logged
from glassrt.trt.recording import Recording
from glassrt.trt.registry import get_plugin_registry

_CHUNK_BYTES = 64 << 20


class Runtime(Recording, Scoped):
    _engine_class = ICudaEngine
    _logger_attribute = "logger"
    gpu_allocator: IGpuAllocator | None = None
    num_DLA_cores = 0
    get_plugin_registry = staticmethod(get_plugin_registry)

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger
        self.DLA_core = -1  # these three have no effect
        self.engine_host_code_allowed = False
        self.max_threads = 1
        self._placement: dict[str, Any] = {}
        self._plugins: Callable[[], list[Any]] = get_plugin_registry()._plugins

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        """Takes a buffer or a stream reader."""
        return self._load(_contents(serialized_engine))

    def _load(self, data: bytes | Path) -> ICudaEngine | None:
        try:
            with notices_logged(self.logger), taking_from(self.gpu_allocator):
                engine = glassrt.load(
                    data, plugins=self._plugins(), **placement() | self._placement
                )
                if engine.state:
                    raise GlassError(
                        "the engine was built with state, which TensorRT's interface has no calls "
                        "for; use glassrt.load, or build it without"
                    )
                return self._engine_class(engine, self.logger)
        except GlassError as error:
            fail(self.logger, error)
            return None


def _contents(source: Any) -> bytes:
    if isinstance(source, IStreamReader):
        return b"".join(iter(lambda: source.read(_CHUNK_BYTES), b""))
    if isinstance(source, IStreamReaderV2):
        return b"".join(iter(lambda: source.read(_CHUNK_BYTES, 0), b""))
    return source if isinstance(source, bytes) else bytes(memoryview(source))
