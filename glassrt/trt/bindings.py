"""Release 8's way to name tensors: by position, with all of them repeated for each profile."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from glassrt import dtypes
from glassrt.trt.logs import fail, warn


def _by_binding(method: str) -> Callable[..., Any]:
    """The form of a method for named tensors that takes a binding's index or name."""

    def call(self: Any, binding: int | str, *arguments: Any, **keywords: Any) -> Any:
        name = getattr(self, "engine", self)._tensor_of(binding)
        return None if name is None else getattr(self, method)(name, *arguments, **keywords)

    return call


class EngineBindings:
    max_batch_size = 1
    _types_were_asked = False

    @property
    def num_bindings(self: Any) -> int:
        return self.num_io_tensors * self.num_optimization_profiles

    def get_binding_name(self: Any, index: int) -> str | None:
        name = self._tensor_of(index)
        profile = index // self.num_io_tensors
        return f"{name} [profile {profile}]" if name and profile > 0 else name

    def get_binding_index(self: Any, name: str) -> int:
        if name in self._specs:
            return self._names.index(name)
        match = re.fullmatch(r"(.*) \[profile (\d+)\]", name, re.DOTALL)
        if match and match[1] in self._specs and int(match[2]) < self.num_optimization_profiles:
            return self._names.index(match[1]) + int(match[2]) * self.num_io_tensors
        return -1

    def binding_is_input(self: Any, index: int | str) -> bool:
        return self._tensor_of(index) in self._inputs

    def is_execution_binding(self: Any, binding: int) -> bool:
        return self._tensor_of(binding) is not None

    get_binding_shape = _by_binding("get_tensor_shape")
    get_binding_dtype = _by_binding("get_tensor_dtype")
    get_binding_format = _by_binding("get_tensor_format")
    get_binding_format_desc = _by_binding("get_tensor_format_desc")
    get_binding_vectorized_dim = _by_binding("get_tensor_vectorized_dim")
    get_binding_bytes_per_component = _by_binding("get_tensor_bytes_per_component")
    get_binding_components_per_element = _by_binding("get_tensor_components_per_element")
    get_location = _by_binding("get_tensor_location")
    is_shape_binding = _by_binding("is_shape_inference_io")

    def get_profile_shape(self: Any, profile_index: Any, binding: Any) -> Any:
        if isinstance(profile_index, str):  # release 8.5 also took a name first
            profile_index, binding = binding, profile_index
        name = self._tensor_of(binding)
        return name and self.get_tensor_profile_shape(name, profile_index)

    def get_profile_shape_input(self: Any, profile_index: int, binding: int | str) -> Any:
        name = self._tensor_of(binding)
        return name and self.get_tensor_profile_values(profile_index, name)

    def _tensor_of(self: Any, binding: int | str) -> str | None:
        index = self.get_binding_index(binding) if isinstance(binding, str) else binding
        if 0 <= index < self.num_bindings:
            return self._names[index % self.num_io_tensors]
        fail(self._logger, f"there is no binding {binding!r}; the engine has {self._names}")
        return None


class ContextBindings:
    _ready: Any

    get_binding_shape = _by_binding("get_tensor_shape")
    get_strides = _by_binding("get_tensor_strides")

    def set_binding_shape(self: Any, binding: int, shape: Iterable[int]) -> bool:
        name = self.engine._tensor_of(binding)
        return name is not None and self.set_input_shape(name, shape)

    def set_shape_input(self: Any, binding: int, shape: Iterable[int]) -> bool:
        name = self.engine._tensor_of(binding)
        if name is None or not self.engine._has_input(name):
            return False
        values, dims = np.array(shape, self.engine._inputs[name].dtype), self._shapes.get(name)
        if dims is None or values.size != np.prod(dims):
            return fail(self._logger, f'"{name}" has shape {dims}, and not {values.size} values')
        self._given_values[name] = values.reshape(dims)
        self._ready = None
        return True

    def get_shape(self: Any, binding: int) -> list[int]:
        values = self._given_values.get(self.engine._tensor_of(binding))
        return [] if values is None else values.ravel().tolist()

    def execute_v2(self: Any, bindings: Sequence[Any]) -> bool:
        return self._take(bindings) and self.execute_async_v3(0) and self._finish()

    def execute_async_v2(
        self: Any, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None
    ) -> bool:
        if not self.engine._types_were_asked:
            self._warn_of_int64()
        if input_consumed is not None:
            return fail(self._logger, "input_consumed is not supported; wait for the stream")
        return self._take(bindings) and self.execute_async_v3(stream_handle)

    def execute(self: Any, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        """The batch size has no effect, as in TensorRT for a network read from ONNX."""
        return self.execute_v2(bindings)

    def execute_async(
        self: Any, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0
    ) -> bool:
        return self.execute_async_v2(bindings, stream_handle)

    def _take(self: Any, bindings: Sequence[Any]) -> bool:
        names, bindings = self.engine._names, list(bindings)
        if len(bindings) != len(names):
            first = self._profile * len(names)
            if not first + len(names) <= len(bindings) <= self.engine.num_bindings:
                return fail(self._logger, f"{len(bindings)} bindings were given for {names}")
            bindings = bindings[first:]
        for name, memory in zip(names, bindings):
            self.set_tensor_address(name, memory)
        return True

    def _warn_of_int64(self: Any) -> None:
        """A script for release 8 that never asks for types takes these for INT32."""
        self.engine._types_were_asked = True
        if wide := [s.name for s in self.engine._specs.values() if s.dtype == dtypes.INT64]:
            warn(
                self._logger,
                f"{wide} are INT64, as in TensorRT 10; release 8 made them INT32. For 32-bit "
                "buffers, set their dtype to trt.int32 in the network before building",
            )
