"""Runs an engine on PyTorch's tensors, in place and on the current stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from glassrt.api.pytorch.watching import Addresses
from glassrt.compiler.frontend.pytorch.tensors import numpy_type, to_array, to_tensor, torch_type
from glassrt.plan.signature import Signature, TensorSpec
from glassrt.runtime.program import Overflow, Program, RunSettings
from glassrt.support.errors import InputError

if TYPE_CHECKING:
    from glassrt.api.engine import Engine
    from glassrt.runtime.cuda.launcher import AddressLauncher

_MOST_SHAPES = 256
_Ints = tuple[int, ...]
_address = torch.Tensor.data_ptr


def gpu_device(number: int) -> torch.device:
    return torch.device("cuda", number)


def current_stream(number: int) -> int:
    """`torch.cuda.current_stream` takes microseconds to make its object."""
    return torch._C._cuda_getCurrentRawStream(number)


def allocator(device: torch.device) -> Callable[[_Ints, _Ints, torch.dtype], torch.Tensor]:
    """Inductor's, which skips the dispatcher, if it would allocate on that device."""
    if device.type == "cpu":
        return torch._C._dynamo.guards._empty_strided_cpu
    if torch._C._cuda_getDevice() == device.index:
        return torch._C._dynamo.guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def gpu_tensor(array: Any) -> torch.Tensor:
    """A copy in PyTorch's own memory, which is quicker to free."""
    copy = torch.from_dlpack(array).clone()
    torch.cuda.current_stream(copy.device).synchronize()  # the array may be freed after that
    return copy


@dataclass
class _Launch:
    program: Program
    launcher: AddressLauncher
    outputs: list[tuple[_Ints, _Ints, torch.dtype]]  # shape, strides, type
    converts: bool  # whether some input is on another device, or laid out in another way


class TensorRunner:
    """Threads and streams take turns, since they share one arena."""

    def __init__(self, engine: Engine, weights: int = 0) -> None:
        """The first `weights` inputs tend to stay where they are."""
        self._weights, self._addresses = weights, Addresses(_MOST_SHAPES)
        self._programs, self._number = engine._programs, engine.device
        self._on_gpu = engine.target not in ("cpu", "emulator")
        self.device = gpu_device(engine.device) if self._on_gpu else torch.device("cpu")
        self._context = engine._new_context(RunSettings(alarm=self._on_gpu))
        # Our owner keeps the engine; a strong reference back would delay freeing its memory.
        self._context._engine = weakref.proxy(engine)  # type: ignore[assignment]
        self._launches: dict[Hashable, _Launch] = {}
        self._generation = -1  # of the programs that have run once
        self._last: _Launch | None = None  # that nobody has waited for
        self._stream = 0
        self._is_random = self._programs.signature.is_random
        self._lock = threading.Lock()

    def run(
        self,
        inputs: Sequence[Any],
        key: Hashable = None,
        stored: Callable[[Sequence[Any]], Sequence[torch.Tensor]] = tuple,
    ) -> list[torch.Tensor]:
        """The outputs are new tensors, on the engine's device.

        Calls with the same `key` promise the same shapes, strides, types and devices. `stored`
        makes the engine's inputs from these, and is skipped where it only makes views.
        """
        with self._lock:
            if self._last is not None:
                self._raise_earlier_fault(self._last.program)
            if self._is_random:
                self._seed()
            if self._generation != self._programs.generation or self._context._closed:
                return self._run_and_wait(stored(inputs))
            if key is None:
                key = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in inputs])
            launch = self._launches.get(key) or self._prepare(key, inputs, stored(inputs))
            if launch is None:
                return self._run_and_wait(stored(inputs))
            if launch.converts:
                inputs = list(map(self._dense, launch.program.signature.inputs, stored(inputs)))
            stream = current_stream(self._number)
            outputs = list(starmap(allocator(self.device), launch.outputs))
            if stream != self._stream and self._last is not None:
                self._last.launcher.finish_before(stream)
            self._last, self._stream = launch, stream
            count = 0 if launch.converts else self._weights
            addresses = self._addresses.of(inputs[:count]) if count else ()
            addresses += tuple(map(_address, (*inputs[count:], *outputs)))
            launch.launcher.launch(addresses, stream)
            return outputs

    def _seed(self) -> None:
        """From PyTorch's generator, so that `torch.manual_seed` repeats a run."""
        if self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            self._context.seed(int(torch.randint(1 << 62, (), device="cpu")))

    def _raise_earlier_fault(self, program: Program) -> None:
        for alarm in self._context._alarms:
            if error := alarm.take():
                if isinstance(error, Overflow):
                    self._wait()
                    self._programs.widen(program, error.narrowing, 0)
                    error = InputError(f"{error.narrowing}. Later calls keep it in FP32")
                raise InputError(f"the results of an earlier call are wrong: {error}")

    def _wait(self) -> None:
        if self._last is not None:
            self._last.launcher.wait()
            self._last = None

    def _run_and_wait(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The first run raises faults at once, and widens what overflows."""
        self._context._require_open()
        if (last := self._last) is not None:
            self._wait()
            self._raise_earlier_fault(last.program)
        specs = self._programs.signature.inputs
        self._check_types(inputs)
        try:
            results = self._context.run({s.name: self._array(x) for s, x in zip(specs, inputs)})
        finally:
            for alarm in self._context._alarms:
                alarm.take()  # `run` has dealt with it
        if self._generation != self._programs.generation:
            self._launches.clear()
            self._generation = self._programs.generation
        return [
            to_tensor(x).to(self.device) if isinstance(x, np.ndarray) else gpu_tensor(x)
            for x in results.values()
        ]

    def _array(self, tensor: torch.Tensor) -> Any:
        return tensor.detach().to(self.device) if self._on_gpu else to_array(tensor)

    def _check_types(self, inputs: Sequence[torch.Tensor]) -> None:
        for spec, x in zip(self._programs.signature.inputs, inputs):
            if numpy_type(x.dtype) != spec.dtype:
                raise InputError(f'"{spec.name}" is {x.dtype}, but the engine has {spec.dtype}')

    def _prepare(
        self, key: Hashable, given: Sequence[Any], inputs: Sequence[torch.Tensor]
    ) -> _Launch | None:
        """None if the host has to wait for the run, to learn a size or to try again."""
        programs = self._programs
        if not self._on_gpu or programs.shape_inputs:
            return None
        from glassrt.runtime.cuda.executor import CudaExecutor
        from glassrt.runtime.cuda.launcher import AddressLauncher

        self._check_types(inputs)
        shapes = {spec.name: tuple(x.shape) for spec, x in zip(programs.signature.inputs, inputs)}
        arrays = dict(zip(shapes, inputs))
        program, sizes = self._context._resolve(shapes, lambda name: to_array(arrays[name]))
        signature = program.signature
        if _data_decides(signature) or programs.shape_inputs:
            return None
        executor = self._context._executor(program)
        assert isinstance(executor, CudaExecutor)
        self._context._bound.add(program)
        outputs = [
            (s.shape_at(sizes), _strides(s, s.shape_at(sizes)), torch_type(s.dtype))
            for s in signature.outputs
        ]
        converts = any(self._dense(s, x) is not x for s, x in zip(signature.inputs, inputs))
        converts = converts or not all(map(_starts_at, inputs, given))
        if len(self._launches) >= _MOST_SHAPES:
            del self._launches[next(iter(self._launches))]
        launcher = AddressLauncher(executor, sizes, self._weights)
        self._launches[key] = _Launch(program, launcher, outputs, converts)
        return self._launches[key]

    def _dense(self, spec: TensorSpec, x: torch.Tensor) -> torch.Tensor:
        stored = x.permute(spec.order) if spec.order else x
        if x.device == self.device and stored.is_contiguous():
            return x
        return stored.detach().to(self.device).contiguous()


def _starts_at(x: torch.Tensor, given: Any) -> bool:
    return isinstance(given, torch.Tensor) and _address(x) == _address(given)


def _data_decides(signature: Signature) -> bool:
    counted = any(spec.shape != spec.largest_shape or spec.squeezed for spec in signature.outputs)
    return counted or bool(signature.capacities or signature.guesses or signature.host_values)


def _strides(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(spec.stored(tuple(range(len(shape))))):
        strides[axis], step = step, step * max(1, shape[axis])
    return tuple(strides)
