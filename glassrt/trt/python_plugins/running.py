"""Calls a plugin's `impl`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glassrt.runtime.commands import Placed, Region
from glassrt.trt.devices import HostDevice, script_device
from glassrt.trt.enums import DATA_TYPES
from glassrt.trt.python_plugins.tensors import Shape, Tensor, format_of


@dataclass
class Impl:
    """At one node. It is sent to the worker that checks it, so it holds no more than it needs."""

    function: Callable[..., Any]
    input_names: list[str]
    keywords: Mapping[str, Any]  # the attributes, and the tactic
    layouts: Sequence[str]
    aliases: Mapping[int, int]  # for an output, the input that it changes
    counted: frozenset[int]  # the outputs with a size that the data decides

    def __call__(self, placed: Sequence[Placed], stream: int) -> None:
        device = self._device
        with device.activated():
            if all(device.can_reach(x.address) for x in placed if _nbytes(x)):
                self._run(placed, stream)
            else:
                self._run_through_gpu(placed)

    @functools.cached_property
    def _device(self) -> HostDevice:
        return script_device()

    def _run(self, placed: Sequence[Placed], stream: int) -> None:
        device, count = self._device, len(self.input_names)
        tensors = list(map(self._tensor, placed, self.layouts))
        inputs, outputs = tensors[:count], tensors[count:]
        # Others may still need the input, so it is the output that is changed in place.
        for output, position in self.aliases.items():
            source = placed[position]
            device.copy(outputs[output].data_ptr, source.address, _nbytes(source), stream)
            inputs[position].data_ptr = outputs[output].data_ptr
            outputs[output]._aliased_to = inputs[position]
        for output in self.counted:  # what lies beyond the size is not the plugin's to write
            outputs[output].is_data_dependent = True
            device.clear(outputs[output].data_ptr, _nbytes(placed[count + output]), stream)
        self.function(*inputs, **self.keywords, outputs=tuple(outputs), stream=stream)

    def _run_through_gpu(self, placed: Sequence[Placed]) -> None:
        """Calibration and comparisons run on the CPU, but the function is written for the GPU."""
        device, count = self._device, len(self.input_names)
        copies = [device.allocate(_nbytes(x)) for x in placed]
        for x, copy in zip(placed[:count], copies):
            device.upload(copy.address, x.address, _nbytes(x), 0)
        moved = [
            x._replace(buffer=Region(copy.address, _nbytes(x)), offset=0)
            for x, copy in zip(placed, copies)
        ]
        wait = device.waiter()
        wait()
        self._run(moved, 0)
        wait()
        for x, copy in zip(placed[count:], copies[count:]):
            device.download(x.address, copy.address, _nbytes(x), 0)
        device.synchronize(0)

    def _tensor(self, x: Placed, layout: str) -> Tensor:
        form = format_of(layout, len(x.shape))
        described = DATA_TYPES[x.dtype], Shape(x.shape), x.strides, form
        return Tensor(x.address, *described, _on_gpu=self._device.is_gpu)


def _nbytes(x: Placed) -> int:
    return math.prod(x.shape) * x.dtype.itemsize
