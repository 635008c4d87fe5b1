"""An engine, as TensorRT describes one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import glassrt
from glassrt import symbolic as sym
from glassrt.plan.signature import TensorSpec
from glassrt.support.errors import GlassError, UnsupportedError
from glassrt.trt import enums
from glassrt.trt.basics import Dims, IHostMemory, PointsToRelease8, Scoped
from glassrt.trt.enums import DATA_TYPES, DataType, TensorFormat, TensorIOMode, TensorLocation
from glassrt.trt.inspector import EngineInspector, format_description
from glassrt.trt.logs import ILogger, fail
from glassrt.trt.profiles import Range
from glassrt.trt.recording import Recording

if TYPE_CHECKING:
    from glassrt.trt.context import IExecutionContext

METADATA_KEY = "tensorrt"
_PACKED = (DataType.INT4, DataType.FP4)


class ICudaEngine(Recording, PointsToRelease8, Scoped):
    """Wraps any GlassRT engine, which stays at hand as `glassrt_engine`."""

    refittable = True
    has_implicit_batch_dimension = False
    engine_capability = enums.EngineCapability.STANDARD
    hardware_compatibility_level = enums.HardwareCompatibilityLevel.NONE
    num_aux_streams = 0
    streamable_weights_size = 0

    def __init__(self, engine: glassrt.Engine, logger: ILogger) -> None:
        self.glassrt_engine = engine
        self._logger = logger
        self._inputs = {spec.name: spec for spec in engine.inputs}
        self._outputs = {s.name: s for s in engine.outputs if s.name not in self._inputs}
        self._specs = self._inputs | self._outputs
        self._shape_inputs = frozenset(engine.shape_inputs)
        for spec in self._specs.values():
            if spec.dtype not in DATA_TYPES or DATA_TYPES[spec.dtype] in _PACKED:
                raise UnsupportedError(
                    f'"{spec.name}" is {spec.dtype}, which only GlassRT\'s own API can pass'
                )

        stored = engine.metadata.get(METADATA_KEY)
        stored = stored if isinstance(stored, dict) else {}  # anyone may have used that key
        self._stored = stored
        self._debug_tensors: list[str] = stored.get("debug_tensors", [])
        self._hidden: list[str] = stored.get("hidden_outputs", [])  # only for the debug listener
        self._names = [name for name in self._specs if name not in self._hidden]
        self.name = stored.get("name", "Unnamed Network 0")
        self.profiling_verbosity = enums.ProfilingVerbosity[stored.get("verbosity", "DETAILED")]
        self.tactic_sources = stored.get("tactic_sources", 0)
        self._formats = stored.get("formats", {})
        own = {s.name: _range(s) for s in engine.inputs if s.low is not None}
        self._profiles: list[dict[str, dict[str, Range]]] = stored.get(
            "profiles", [{"shapes": own, "values": {}}]
        )

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: int) -> str:
        return self._names[key]

    @property
    def num_io_tensors(self) -> int:
        return len(self._names)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    @property
    def num_layers(self) -> int:
        return len(self._description["steps"])

    @property
    def device_memory_size(self) -> int:
        return self._description["arena_bytes"]

    device_memory_size_v2 = device_memory_size

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return self.device_memory_size

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def serialize(self) -> IHostMemory:
        return IHostMemory(self.glassrt_engine.serialize())

    def create_execution_context(self, strategy: Any = None) -> IExecutionContext | None:
        """A context always manages its own memory, whatever the strategy."""
        try:
            return self._new_context()
        except GlassError as error:
            fail(self._logger, error)
            return None

    create_execution_context_without_device_memory = create_execution_context

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def get_tensor_name(self, index: int) -> str | None:
        if 0 <= index < len(self._names):
            return self._names[index]
        fail(self._logger, f"there is no tensor {index}; the engine has {len(self._names)}")
        return None

    def get_tensor_mode(self, name: str) -> Any:
        if name in self._inputs:
            return TensorIOMode.INPUT
        return TensorIOMode.OUTPUT if name in self._names else TensorIOMode.NONE

    def get_tensor_shape(self, name: str) -> Dims | None:
        spec = self._spec(name)
        return Dims(dim if isinstance(dim, int) else -1 for dim in spec.shape) if spec else None

    def get_tensor_dtype(self, name: str) -> DataType | None:
        spec = self._spec(name)
        return DATA_TYPES[spec.dtype] if spec else None

    def get_tensor_location(self, name: str) -> Any:
        return TensorLocation.HOST if name in self._shape_inputs else TensorLocation.DEVICE

    def is_debug_tensor(self, name: str) -> bool:
        return name in self._debug_tensors

    def is_shape_inference_io(self, name: str) -> bool:
        return name in self._shape_inputs

    def get_tensor_format(self, name: str, profile_index: int = 0) -> Any:
        spec = self._spec(name)
        if spec is None or not spec.order:
            return TensorFormat.LINEAR
        return TensorFormat[self._formats.get(name, "DHWC" if len(spec.shape) == 5 else "HWC")]

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str | None:
        spec = self._spec(name)
        return format_description(spec.dtype.name, bool(spec.order)) if spec else None

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        spec = self._spec(name)
        return spec.dtype.itemsize if spec else -1

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims] | None:
        """An input with no profile takes any size, and shows the one that it is tuned for."""
        if not self._has_input(name) or not self._has_profile(profile_index):
            return None
        shapes = self._profiles[profile_index]["shapes"]
        return list(map(Dims, shapes.get(name) or _range(self._inputs[name])))

    def get_tensor_profile_values(self, profile_index: Any, name: Any) -> Range | None:
        if isinstance(profile_index, str):  # releases differ in the order
            profile_index, name = name, profile_index
        if not self._has_input(name) or not self._has_profile(profile_index):
            return None
        ones = [1] * math.prod(_range(self._inputs[name])[1])
        return list(map(list, self._profiles[profile_index]["values"].get(name, [ones] * 3)))

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        return self.glassrt_engine.describe()

    def _new_context(self) -> IExecutionContext:
        from glassrt.trt.context import IExecutionContext

        return IExecutionContext(self)

    def _spec(self, name: str, logger: ILogger | None = None) -> TensorSpec | None:
        if name not in self._specs:
            fail(
                logger or self._logger, f'there is no tensor "{name}"; the engine has {self._names}'
            )
        return self._specs.get(name)

    def _has_input(self, name: str, logger: ILogger | None = None) -> bool:
        return name in self._inputs or fail(
            logger or self._logger, f'"{name}" is not an input; the inputs are {list(self._inputs)}'
        )

    def _has_profile(self, index: int, logger: ILogger | None = None) -> bool:
        return 0 <= index < len(self._profiles) or fail(
            logger or self._logger,
            f"there is no profile {index}; the engine has {len(self._profiles)}",
        )


def _range(spec: TensorSpec) -> Range:
    typical = [sym.hint(dim) for dim in spec.shape]
    return [list(spec.low or typical), typical, list(spec.high or typical)]
