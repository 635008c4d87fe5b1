"""One set of shapes and addresses, checked and bound, so that running it again is one launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import glassrt
from glassrt.plan.signature import TensorSpec
from glassrt.runtime.program import Shapes
from glassrt.support.errors import InputError
from glassrt.trt.devices import device_of

if TYPE_CHECKING:
    from glassrt.trt.engine import ICudaEngine

_PROFILED_RUNS = 5


class Prepared:
    def __init__(
        self,
        context: glassrt.Context,
        engine: ICudaEngine,
        shapes: Shapes,
        addresses: Mapping[str, int],
        values: Mapping[str, np.ndarray],
        stream: int,
    ) -> None:
        device = device_of(engine.glassrt_engine)
        # Memory that a graph allocates is not mapped while the graph is being captured.
        capturing = device.is_capturing(stream)

        def array(spec: TensorSpec) -> Any:
            address, shape = addresses[spec.name], shapes[spec.name]
            if spec.name in values:
                return device.copy_of(values[spec.name])
            if math.prod(shape) and not address:
                raise InputError(f'no address has been set for "{spec.name}"')
            if math.prod(shape) and not capturing and not device.can_reach(address):
                raise InputError(f'the address of "{spec.name}" is not in memory that the GPU has')
            return device.array(address, spec.dtype, shape, byte_strides(spec, shape))

        arrays = {name: array(spec) for name, spec in engine._specs.items()}
        outputs = {spec.name: arrays[spec.name] for spec in engine.glassrt_engine.outputs}
        self._context = context
        self.shapes = shapes
        self.inputs = {name: arrays[name] for name in engine._inputs}
        self.launch = context.bind(self.inputs, outputs).launch

    @functools.cached_property
    def step_times(self) -> dict[str, float]:
        """Measured once: timing steps that overlap takes a graph for each of them."""
        return self._context.time_steps(self.inputs, _PROFILED_RUNS)


def element_strides(spec: TensorSpec, shape: Sequence[int]) -> list[int]:
    order = list(spec.order or range(len(shape)))
    stored = [shape[axis] for axis in order]
    return [math.prod(stored[order.index(axis) + 1 :]) for axis in range(len(shape))]


def byte_strides(spec: TensorSpec, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(n * spec.dtype.itemsize for n in element_strides(spec, shape))


def is_counted(spec: TensorSpec) -> bool:
    """Whether the data decides any of its sizes."""
    return spec.shape != spec.largest_shape
