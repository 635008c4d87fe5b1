"""The classes that scripts derive from."""

from __future__ import annotations

from typing import Any

from glassrt.support.escaping import plain_lines
from glassrt.trt.basics import Dims
from glassrt.trt.enums import CalibrationAlgoType


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> Any:
        raise NotImplementedError("an output allocator has to define reallocate_output")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> Any:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError("a profiler has to define report_layer_time")


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{plain_lines(layer_name)}: {ms:g}ms")


class IStreamReader:
    def read(self, size: int) -> bytes:
        raise NotImplementedError("a stream reader has to define read")


class IStreamReaderV2:
    def read(self, size: int, stream: int) -> bytes:
        raise NotImplementedError("a stream reader has to define read")


class IAlgorithmSelector:
    """Accepted, and never called."""


class IInt8Calibrator:
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: list[str]) -> list[int] | None:
        return None

    def read_calibration_cache(self) -> bytes | None:
        return None

    def write_calibration_cache(self, cache: bytes) -> None:
        pass


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.LEGACY_CALIBRATION


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> Any:
        return CalibrationAlgoType.MINMAX_CALIBRATION
