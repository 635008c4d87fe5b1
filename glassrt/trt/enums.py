"""TensorRT's enumerations, with the numbers of its release 10."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from glassrt.support import dtypes


@functools.total_ordering
class Enum(enum.Enum):
    """Converts to an int without being one, since tools key dicts by both kinds."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __index__(self) -> int:
        return int(self.value)

    def __eq__(self, other: object) -> bool:
        """Release 8 has enumerations of its own, with the same names."""
        return isinstance(other, Enum) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self._name_)

    def __lt__(self, other: Any) -> bool:
        return int(self) < int(other)

    def __rlshift__(self, other: int) -> int:
        return other << int(self)


def mask_of(members: Iterable[Enum]) -> int:
    return sum({1 << int(member) for member in members})


def _numbered(name: str, members: str) -> Any:
    return Enum(name, members, module=__name__)  # type: ignore[call-arg]


class DataType(Enum):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8
    INT4 = 9
    FP4 = 10
    E8M0 = 11
    # An engine's inputs and outputs may have these too, which TensorRT has no names for.
    DOUBLE = 100
    INT16 = 101
    UINT16 = 102
    UINT32 = 103
    UINT64 = 104

    @property
    def itemsize(self) -> float:
        return 0.5 if self in (DataType.INT4, DataType.FP4) else NUMPY_TYPES[self].itemsize


_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "FP8": "float8_e4m3fn",
    "BF16": "bfloat16",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
    "DOUBLE": "float64",
}
NUMPY_TYPES = {t: dtypes.by_name(_NUMPY_NAMES.get(t.name, t.name.lower())) for t in DataType}
DATA_TYPES = {dtype: member for member, dtype in NUMPY_TYPES.items()}


def nptype(trt_type: DataType) -> type[np.generic]:
    return NUMPY_TYPES[trt_type].type


Severity = _numbered("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
TensorIOMode = _numbered("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _numbered("TensorLocation", "DEVICE HOST")
TensorFormat = _numbered(
    "TensorFormat",
    "LINEAR CHW2 HWC8 CHW4 CHW16 CHW32 DHWC8 CDHW32 HWC DLA_LINEAR DLA_HWC4 HWC16 DHWC",
)
NetworkDefinitionCreationFlag = _numbered(
    "NetworkDefinitionCreationFlag",
    "EXPLICIT_BATCH STRONGLY_TYPED PREFER_JIT_PYTHON_PLUGINS PREFER_AOT_PYTHON_PLUGINS",
)
BuilderFlag = _numbered(
    "BuilderFlag",
    """FP16 INT8 DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS SAFETY_SCOPE
    OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS DIRECT_IO REJECT_EMPTY_ALGORITHMS
    VERSION_COMPATIBLE EXCLUDE_LEAN_RUNTIME FP8 ERROR_ON_TIMING_CACHE_MISS BF16
    DISABLE_COMPILATION_CACHE STRIP_PLAN REFIT_IDENTICAL WEIGHT_STREAMING INT4 REFIT_INDIVIDUAL
    STRICT_NANS MONITOR_MEMORY FP4 EDITABLE_TIMING_CACHE DISTRIBUTIVE_INDEPENDENCE""",
)
MemoryPoolType = _numbered(
    "MemoryPoolType",
    "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM TACTIC_SHARED_MEMORY",
)
ProfilingVerbosity = _numbered("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
LayerInformationFormat = _numbered("LayerInformationFormat", "ONELINE JSON")
DeviceType = _numbered("DeviceType", "GPU DLA")
EngineCapability = _numbered("EngineCapability", "STANDARD SAFETY DLA_STANDALONE")
HardwareCompatibilityLevel = _numbered(
    "HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY"
)
RuntimePlatform = _numbered("RuntimePlatform", "SAME_AS_BUILD WINDOWS_AMD64")
TilingOptimizationLevel = _numbered("TilingOptimizationLevel", "NONE FAST MODERATE FULL")
TacticSource = _numbered(
    "TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS"
)
PreviewFeature = _numbered(
    "PreviewFeature",
    "PROFILE_SHARING_0806 ALIASED_PLUGIN_IO_10_03 RUNTIME_ACTIVATION_RESIZE_10_10",
)
QuantizationFlag = _numbered("QuantizationFlag", "CALIBRATE_BEFORE_FUSION")
CalibrationAlgoType = _numbered(
    "CalibrationAlgoType",
    "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION",
)
ExecutionContextAllocationStrategy = _numbered(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED"
)
OnnxParserFlag = _numbered(
    "OnnxParserFlag", "NATIVE_INSTANCENORM ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA"
)
ErrorCode = _numbered(
    "ErrorCode",
    """SUCCESS INTERNAL_ERROR MEM_ALLOC_FAILED MODEL_DESERIALIZE_FAILED INVALID_VALUE
    INVALID_GRAPH INVALID_NODE UNSUPPORTED_GRAPH UNSUPPORTED_NODE""",
)
WeightsRole = _numbered("WeightsRole", "KERNEL BIAS SHIFT SCALE CONSTANT ANY")
SeekPosition = _numbered("SeekPosition", "SET CUR END")
LayerType = _numbered(
    "LayerType",
    """CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION
    ELEMENTWISE PLUGIN UNARY PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX
    CONSTANT IDENTITY PLUGIN_V2 SLICE SHAPE PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR
    LOOP_OUTPUT SELECT FILL QUANTIZE DEQUANTIZE CONDITION CONDITIONAL_INPUT CONDITIONAL_OUTPUT
    SCATTER EINSUM ASSERTION ONE_HOT NON_ZERO GRID_SAMPLE NMS REVERSE_SEQUENCE NORMALIZATION
    PLUGIN_V3 SQUEEZE UNSQUEEZE CUMULATIVE DYNAMIC_QUANTIZE ATTENTION_INPUT ATTENTION_OUTPUT
    ROTARY_EMBEDDING KV_CACHE_UPDATE MOE""",
)
