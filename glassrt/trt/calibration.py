"""Gets the ranges for 8 bits from a calibrator, its cache, or the tensors' dynamic ranges."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.compiler.calibration import measurements
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes
from glassrt.support.errors import BuildError
from glassrt.support.text_files import as_text
from glassrt.trt.basics import Dims
from glassrt.trt.config import IBuilderConfig
from glassrt.trt.devices import read_anywhere
from glassrt.trt.enums import NUMPY_TYPES
from glassrt.trt.logs import ILogger, warn
from glassrt.trt.network import INetworkDefinition, ITensor

# For each algorithm, our method and its name in a cache's first line.
_ALGORITHMS = {
    "LEGACY_CALIBRATION": ("percentile", "LegacyCalibration"),
    "ENTROPY_CALIBRATION": ("entropy", "EntropyCalibration"),
    "ENTROPY_CALIBRATION_2": ("entropy", "EntropyCalibration2"),
    "MINMAX_CALIBRATION": ("max", "MinMaxCalibration"),
}
_OWN_LINE = "GlassRT-"  # TensorRT reads it as a tensor's name; it holds what scales omit
_LARGEST_INT8 = 127


class Calibration:
    """`keywords` are for `glassrt.build`. They name a file in the folder, which the build uses."""

    def __init__(
        self,
        network: INetworkDefinition,
        config: IBuilderConfig,
        source: SourceModel,
        folder: Path,
        logger: ILogger,
    ) -> None:
        self._network, self._config, self._source = network, config, source
        self._calibrator, self._path = config.int8_calibrator, folder / "calibration"
        self._logger = logger
        # Caches know a tensor by the script's name for it, which is not always that in `source`.
        multiplying = measurements.first_operands(source)
        self._operands = {
            layer._onnx_name: tensor.name
            for layer in network
            if layer._onnx_name in multiplying and (tensor := layer.get_input(0))
        }
        self.keywords: dict[str, Any] = {"calibration_cache": self._path}
        ranges = {
            tensor.name: max(map(abs, tensor.dynamic_range)) / _LARGEST_INT8
            for tensor in network._tensors
            if tensor.dynamic_range
        }
        cached = self._calibrator and self._calibrator.read_calibration_cache()
        if cached and self._take(cached.encode() if isinstance(cached, str) else bytes(cached)):
            samples = []
        else:
            samples = list(self._batches()) if self._calibrator else []
        if samples:
            self.keywords |= {"samples": samples, "calibration": self._algorithm[0]}
        if ranges and (samples or self._path.exists()):
            warn(logger, "dynamic ranges have no effect: the calibrator gives the ranges")
        elif ranges:
            self._take(_cache_text("MinMaxCalibration", ranges))
        if not samples and not self._path.exists():
            warn(logger, "nothing gives the ranges for 8 bits, so each run finds them for itself")
            self.keywords = {"calibration": "per-token"}

    def finish(self) -> None:
        """Gives the calibrator a cache of what its batches showed, in TensorRT's format."""
        if "samples" not in self.keywords:
            return
        found = measurements.read_file(self._path, self._source)
        scales = {
            tensor: found.reaches[node] / _LARGEST_INT8
            for node, tensor in self._operands.items()
            if node in found.reaches
        }
        own = base64.b64encode(json.dumps([found.peaks, found.reaches]).encode()).decode()
        text = _cache_text(self._algorithm[1], scales | {_OWN_LINE + own: 1.0})
        self._calibrator.write_calibration_cache(memoryview(text))

    @property
    def _algorithm(self) -> tuple[str, str]:
        return _ALGORITHMS[self._calibrator.get_algorithm().name]

    @property
    def _fingerprint(self) -> str:
        """Of the model as it was parsed. A script's edits leave its ranges as they are."""
        model = self._network._model
        return measurements.model_fingerprint(model._source if model else self._source)

    def _take(self, cache: bytes) -> bool:
        """Whether the cache is of use. Its scales win over our own line, since people edit them."""
        self._path.write_bytes(cache)
        try:
            found = measurements.read_file(self._path, self._source, self._operands)
            if found.model and found.model != self._fingerprint:
                raise BuildError("it was made for another model")
            if not found.reaches:
                raise BuildError("it has no ranges for 8 bits")
            peaks, reaches = found.peaks, {}
            for line in as_text(cache).splitlines():
                if line.startswith(_OWN_LINE):
                    own = line.removeprefix(_OWN_LINE).rpartition(":")[0]
                    peaks, reaches = json.loads(base64.b64decode(own))
            found = measurements.Measurements(peaks, reaches | found.reaches)
            measurements.write_file(self._path, found)
        except (BuildError, ValueError, TypeError) as error:
            cause = str(error).replace(str(self._path), "it")
            warn(self._logger, f"the calibration cache is not used: {cause}")
            self._path.unlink()
        return self._path.exists()

    def _batches(self) -> Iterator[dict[str, np.ndarray]]:
        inputs = self._network._inputs
        names = [tensor.name for tensor in inputs]
        while addresses := self._calibrator.get_batch(names):
            if len(addresses) != len(names):
                raise BuildError(f"the calibrator gave {len(addresses)} addresses for {names}")
            yield {t.name: self._read(t, int(address)) for t, address in zip(inputs, addresses)}

    def _read(self, tensor: ITensor, address: int) -> np.ndarray:
        """As in TensorRT, floats are FP32 and shapes are the calibration profile's typical ones."""
        profiles = [self._config.get_calibration_profile(), *self._config._profiles]
        ranges = (profile.get_shape(tensor.name) for profile in profiles if profile is not None)
        shape = next((points[1] for points in ranges if points), tensor.shape)
        if -1 in shape:
            raise BuildError(f'calibrating needs a profile for the dynamic input "{tensor.name}"')
        if self._network.has_implicit_batch_dimension:
            shape = Dims([self._calibrator.get_batch_size(), *shape])
        dtype = NUMPY_TYPES[tensor.dtype]
        read = getattr(self._calibrator, "_read_memory", read_anywhere)  # a C++ program's has one
        return read(address, dtypes.FLOAT32 if dtypes.is_float(dtype) else dtype, shape)


def _cache_text(algorithm: str, scales: Mapping[str, float]) -> bytes:
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "\n".join([f"TRT-101600-{algorithm}", *lines, ""]).encode()
