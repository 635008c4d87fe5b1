"""The `tensorrt` module, on GlassRT: `from glassrt import trt`."""

# ruff: noqa: F401, F403
import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from glassrt.trt.allocators import IGpuAllocator, IGpuAsyncAllocator
from glassrt.trt.basics import (
    Dims,
    Dims2,
    Dims3,
    Dims4,
    DimsHW,
    IHostMemory,
    OutOfScopeError,
    Weights,
    volume,
)
from glassrt.trt.builder import Builder
from glassrt.trt.config import IBuilderConfig, ITimingCache
from glassrt.trt.context import IExecutionContext
from glassrt.trt.debug_tensors import IDebugListener
from glassrt.trt.engine import ICudaEngine
from glassrt.trt.enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    EngineCapability,
    ErrorCode,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    RuntimePlatform,
    SeekPosition,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
    WeightsRole,
    nptype,
)
from glassrt.trt.inspector import EngineInspector
from glassrt.trt.interfaces import (
    IAlgorithmSelector,
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
    IOutputAllocator,
    IProfiler,
    IStreamReader,
    IStreamReaderV2,
    Profiler,
)
from glassrt.trt.layers.exported import *
from glassrt.trt.logs import ILogger, Logger
from glassrt.trt.monitoring import IProgressMonitor
from glassrt.trt.network import INetworkDefinition
from glassrt.trt.parser import OnnxParser, ParserError
from glassrt.trt.plugin_fields import (
    PluginField,
    PluginFieldCollection,
    PluginFieldType,
    TensorRTPhase,
)
from glassrt.trt.profiles import IOptimizationProfile
from glassrt.trt.recording import ErrorCodeTRT, IErrorRecorder
from glassrt.trt.refitter import OnnxParserRefitter, Refitter
from glassrt.trt.registry import NO_PLUGIN_CLASSES as _NO_PLUGIN_CLASSES
from glassrt.trt.registry import IPluginRegistry, get_plugin_registry
from glassrt.trt.runtime import Runtime

__version__ = "10.16.0"  # the release whose interface this follows, since tools choose by it

float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int64, int32, int8, int4 = DataType.INT64, DataType.INT32, DataType.INT8, DataType.INT4
uint8, bool, fp4, e8m0 = DataType.UINT8, DataType.BOOL, DataType.FP4, DataType.E8M0
PluginFieldCollection_ = PluginFieldCollection
get_builder_plugin_registry = lambda capability=None: get_plugin_registry()  # noqa: E731
tensorrt = _sys.modules[__name__]  # older scripts write trt.tensorrt.ICudaEngine


def init_libnvinfer_plugins(logger: _Any = None, namespace: str = "") -> _Any:
    """The built-in operators need no loading."""
    return True


def __getattr__(name: str) -> _Any:
    if name == "plugin":
        return _importlib.import_module("glassrt.trt.plugin")
    if "Plugin" in name:
        why = _NO_PLUGIN_CLASSES
    elif name in ("UffParser", "CaffeParser"):
        why = "GlassRT reads only ONNX models"
    else:
        raise AttributeError(f"GlassRT's tensorrt module has no attribute {name!r}")
    raise OutOfScopeError(f"{name}: {why}")
