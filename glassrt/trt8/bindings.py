"""Release 8's way to name tensors: by position, with all of them repeated for each profile."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from glassrt import trt
from glassrt.support import dtypes
from glassrt.trt.logs import fail


def _by_binding(method: str) -> Callable[..., Any]:
    """The form of a method for named tensors that takes a binding's index or name."""

    def call(self: Any, binding: int | str, *arguments: Any, **keywords: Any) -> Any:
        name = getattr(self, "engine", self)._tensor_of(binding)
        return None if name is None else getattr(self, method)(name, *arguments, **keywords)

    return call


def _shape_by_binding(self: Any, binding: int | str) -> trt.Dims | None:
    shape = _by_binding("get_tensor_shape")(self, binding)
    is_implicit = getattr(self, "engine", self).has_implicit_batch_dimension
    return trt.Dims(shape[1:]) if shape and is_implicit else shape


class ICudaEngine(trt.ICudaEngine):
    _types_were_asked = False

    def __getitem__(self, key: int | str) -> Any:
        """A tensor's name by its position, or its position by its name."""
        return self.get_binding_index(key) if isinstance(key, str) else super().__getitem__(key)

    @property
    def has_implicit_batch_dimension(self) -> bool:
        """Shapes then leave out the batch, which `execute` is given."""
        return "max_batch_size" in self._stored

    @property
    def max_batch_size(self) -> int:
        return self._stored.get("max_batch_size", 1)

    @property
    def num_bindings(self) -> int:
        return self.num_io_tensors * self.num_optimization_profiles

    def get_binding_name(self, index: int) -> str | None:
        name = self._tensor_of(index)
        profile = index // self.num_io_tensors
        return f"{name} [profile {profile}]" if name and profile > 0 else name

    def get_binding_index(self, name: str) -> int:
        if name in self._specs:
            return self._names.index(name)
        match = re.fullmatch(r"(.*) \[profile (\d+)\]", name, re.DOTALL)
        if match and match[1] in self._specs and int(match[2]) < self.num_optimization_profiles:
            return self._names.index(match[1]) + int(match[2]) * self.num_io_tensors
        return -1

    def binding_is_input(self, index: int | str) -> bool:
        return self._tensor_of(index) in self._inputs

    def is_execution_binding(self, binding: int) -> bool:
        return self._tensor_of(binding) is not None

    def get_tensor_dtype(self, name: str) -> trt.DataType | None:
        self._types_were_asked = True
        return super().get_tensor_dtype(name)

    get_binding_shape = _shape_by_binding
    get_binding_dtype = _by_binding("get_tensor_dtype")
    get_binding_format = _by_binding("get_tensor_format")
    get_binding_format_desc = _by_binding("get_tensor_format_desc")
    get_binding_vectorized_dim = _by_binding("get_tensor_vectorized_dim")
    get_binding_bytes_per_component = _by_binding("get_tensor_bytes_per_component")
    get_binding_components_per_element = _by_binding("get_tensor_components_per_element")
    get_location = _by_binding("get_tensor_location")
    is_shape_binding = _by_binding("is_shape_inference_io")

    def get_profile_shape(self, profile_index: Any, binding: Any) -> Any:
        if isinstance(profile_index, str):  # release 8.5 also took a name first
            profile_index, binding = binding, profile_index
        name = self._tensor_of(binding)
        return name and self.get_tensor_profile_shape(name, profile_index)

    def get_profile_shape_input(self, profile_index: int, binding: int | str) -> Any:
        name = self._tensor_of(binding)
        return name and self.get_tensor_profile_values(profile_index, name)

    def _tensor_of(self, binding: int | str) -> str | None:
        index = self.get_binding_index(binding) if isinstance(binding, str) else binding
        if 0 <= index < self.num_bindings:
            return self._names[index % self.num_io_tensors]
        fail(self._logger, f"there is no binding {binding!r}; the engine has {self._names}")
        return None

    def _types_are_known(self) -> bool:
        """A script that never asks takes INT64 tensors for INT32, and gives them half the room."""
        if self._types_were_asked or self._stored.get("release") == 8:
            return True
        wide = [name for name, spec in self._specs.items() if spec.dtype == dtypes.INT64]
        return not wide or fail(
            self._logger,
            f"{wide} are INT64, which release 8 would have made INT32. Size their buffers by "
            "get_binding_dtype, or build the engine with glassrt.trt8",
        )

    def _new_context(self) -> IExecutionContext:
        return IExecutionContext(self)


class IExecutionContext(trt.IExecutionContext):
    engine: ICudaEngine

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self.set_optimization_profile_async(profile_index, 0)

    get_binding_shape = _shape_by_binding
    get_strides = _by_binding("get_tensor_strides")

    def set_binding_shape(self, binding: int, shape: Iterable[int]) -> bool:
        name = self.engine._tensor_of(binding)
        return name is not None and self.set_input_shape(name, shape)

    def set_shape_input(self, binding: int, shape: Iterable[int]) -> bool:
        name = self.engine._tensor_of(binding)
        if name is None or not self.engine._has_input(name):
            return False
        values, dims = np.array(shape, self.engine._inputs[name].dtype), self._shapes.get(name)
        if dims is None or values.size != np.prod(dims):
            return fail(self._logger, f'"{name}" has shape {dims}, and not {values.size} values')
        self._given_values[name] = values.reshape(dims)
        self._ready = None
        return True

    def get_shape(self, binding: int) -> list[int]:
        values = self._given_values.get(self.engine._tensor_of(binding) or "")
        return [] if values is None else values.ravel().tolist()

    def execute_async_v2(
        self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None
    ) -> bool:
        self.set_input_consumed_event(input_consumed)
        return self._take(bindings) and self.execute_async_v3(stream_handle)

    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        return self._set_batch(batch_size) and self.execute_v2(bindings)

    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0
    ) -> bool:
        return self._set_batch(batch_size) and self.execute_async_v2(bindings, stream_handle)

    def _set_batch(self, size: int) -> bool:
        """It has no effect unless the batch is implicit."""
        engine = self.engine
        if not engine.has_implicit_batch_dimension:
            return True
        if not 1 <= size <= engine.max_batch_size:
            return fail(
                self._logger, f"the batch size {size} is not in 1 to {engine.max_batch_size}"
            )
        shapes = {name: (size, *spec.shape[1:]) for name, spec in engine._inputs.items()}
        return all(self.set_input_shape(name, shape) for name, shape in shapes.items())  # type: ignore[arg-type]

    def _take(self, bindings: Sequence[Any]) -> bool:
        count, bindings = self.engine.num_io_tensors, list(bindings)
        first = self._profile * count
        if first + count <= len(bindings) <= self.engine.num_bindings:
            bindings = bindings[first : first + count]
        return self.engine._types_are_known() and super()._take(bindings)


class Runtime(trt.Runtime):
    _engine_class = ICudaEngine
