"""Puts a case's tensors on a device, and runs, digests and times its step there."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from glassrt.plan.library_calls import library_call
from glassrt.plan.plan import Kernel, Place, aligned
from glassrt.runner.case import Case, Contents, home_of
from glassrt.runner.findings import StepTensor
from glassrt.runner.process import tell
from glassrt.runtime.commands import CallHost, Command, HostCode, Launch, Region, commands_for
from glassrt.runtime.device import Device
from glassrt.runtime.libraries.calls import host_code_for
from glassrt.runtime.library import open_library
from glassrt.support import dtypes

POISON = 0xFF  # NaN in every float type, and -1 in every integer type
DIGEST_PARTS = 256
NOISE_ELEMENTS = (1 << 18) - 8
_MOST_REPEATS = 24
_WEIGHT_POOL_BYTES = 192 << 20
_CHAIN_MICROSECONDS = 150
_SLOW_MICROSECONDS = 1e5  # one run of this length is measure enough


@contextlib.contextmanager
def watched(runs: int = 1, exposed: tuple[int, str] | None = None) -> Iterator[None]:
    """Starts the parent's deadline. A fault ends the worker, so it says what is `exposed` first."""
    tell((runs, exposed))
    yield
    tell((0, None))


class Bench:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.case: Case
        self.addresses: dict[int, int] = {}
        self.functions: list[Any] = []
        self._host_code: dict[tuple[str, str], HostCode] = {}
        self._allocations: dict[StepTensor, int] = {}
        self._digesters: dict[str, Any] = {}

    def place_apart(self, case: Case) -> None:
        """Each tensor in an allocation of its exact size, whose bounds compute-sanitizer knows."""
        self.case = case
        inputs = [tensor for tensor in case.tensors if tensor.role == "input"]
        # The candidates of one step follow each other, on the same noise.
        if [*self._allocations] != case.tensors or any(t.buffer in case.contents for t in inputs):
            self.release()
            for tensor in case.tensors:
                self._allocations[tensor] = self.device.allocate(self.span(tensor))
            self.restore(inputs, {t.buffer: at for t, at in self._allocations.items()})
        self.addresses = {tensor.buffer: at for tensor, at in self._allocations.items()}

    def release(self) -> None:
        while self._allocations:
            self.device.free(self._allocations.popitem()[1])

    def load(self, code: HostCode | None = None) -> None:
        """The step's kernels, and its host code: that which is given, or else its library's."""
        while self.functions:
            self.device.unload(self.functions.pop())
        self.functions.extend(map(self.device.load, self.case.plan.kernels))
        step, library = self.case.step, self.case.library
        for call in step.host_calls:
            found = (
                open_library(library).host_code(call.code) if library else code or self.case.python
            )
            if library_call(call.code):
                found = host_code_for(self.case.plan, call, self.device)
            assert found is not None
            self._host_code[step.name, call.code] = found

    def run(
        self,
        poison: int = POISON,
        moved: Mapping[int, int] | None = None,
        exposed: tuple[int, str] | None = None,
    ) -> None:
        addresses = self.addresses | dict(moved or {})
        self.reset(addresses, poison)
        with watched(exposed=exposed):
            self.device.execute(self.commands(addresses, capturable=False))

    def commands(
        self, addresses: Mapping[int, int], capturable: bool, turn: int = 0
    ) -> list[Command]:
        step, sizes = self.case.step, self.case.sizes
        step = replace(step, variants=[step.variants[turn % len(step.variants)]])
        plan = replace(self.case.plan, steps=[step])

        def region_of(number: int) -> Region:
            buffer = plan.buffers[number]
            word = 8 * buffer.position if buffer.place is Place.STATE else 0
            return Region(addresses[home_of(plan, number)] + word, buffer.nbytes(sizes))

        commands = commands_for(plan, sizes, region_of, self.functions, 0, self._host_code)
        for command in commands:
            if isinstance(command, CallHost):
                command.capturable = capturable
        return commands

    def reset(self, addresses: Mapping[int, int], poison: int = POISON) -> None:
        self.restore((t for t in self.case.tensors if t.role != "input"), addresses, poison)
        self.device.execute([])

    def restore(
        self, tensors: Iterable[StepTensor], addresses: Mapping[int, int], poison: int = POISON
    ) -> None:
        for tensor in tensors:
            region = Region(addresses[tensor.buffer], self.span(tensor))
            if tensor.buffer in self.case.contents:
                self.device.upload(region.address, self.case.contents[tensor.buffer])
            elif tensor.noise:
                self.tile(region, _noise(tensor.dtype))
            else:
                self.device.fill(region, poison if tensor.role in ("output", "workspace") else 0)

    def download(
        self, tensors: Iterable[StepTensor], moved: Mapping[int, int] | None = None
    ) -> Contents:
        at = self.addresses | dict(moved or {})
        return {t.buffer: self.device.download(at[t.buffer], t.dtype, (t.size,)) for t in tensors}

    def digest(self, buffer: int, kernel: Kernel, count: int) -> np.ndarray:
        if kernel.source + kernel.parameters[0] not in self._digesters:
            self._digesters[kernel.source + kernel.parameters[0]] = self.device.load(kernel)
        function = self._digesters[kernel.source + kernel.parameters[0]]
        blocks = max(1, -(-count // 1024))
        parts = min(DIGEST_PARTS, blocks)
        data = Region(self.addresses[buffer], self.case.tensor(buffer).nbytes)
        arguments: list[Any] = [data, self._digest_room, count, -(-blocks // parts)]
        self.device.execute([Launch("digest", function, (parts, 1, 1), arguments)])
        return self.device.download(self._digest_room.address, dtypes.FLOAT32, (parts, 3))

    def chain(self, repeats: int) -> list[Command]:
        """Runs that take copies of the weights in turn, so that each finds its own cold."""
        commands = []
        for repeat in range(repeats):
            addresses = {
                t.buffer: self.addresses[t.buffer] + repeat % _copies(t) * aligned(t.nbytes)
                for t in self.case.tensors
            }
            commands += self.commands(addresses, capturable=True, turn=repeat)
        return commands

    def time(self) -> float:
        """Of one run in a short chain of them."""
        with watched(runs=5):
            (rough,) = self.device.time(self.chain(1), runs=1, cold=False)
            if rough > _SLOW_MICROSECONDS:
                return round(rough, 2)
            if rough > _CHAIN_MICROSECONDS / 2:  # perhaps only because the host was held up
                rough = min(rough, *self.device.time(self.chain(1), runs=1, cold=False))
            repeats = int(min(_MOST_REPEATS, max(2, _CHAIN_MICROSECONDS // max(1, rough - 4))))
            took = statistics.median(self.device.time(self.chain(repeats), runs=5, cold=True))
            empty = min(self.device.time([], runs=3, cold=True))
        return max(0.01, round((took - empty) / repeats, 2))

    @functools.cached_property
    def _digest_room(self) -> Region:
        return Region(self.device.allocate(12 * DIGEST_PARTS), 12 * DIGEST_PARTS)

    @staticmethod
    def span(tensor: StepTensor) -> int:
        """The bytes of all its copies."""
        return (_copies(tensor) - 1) * aligned(tensor.nbytes) + tensor.nbytes

    def tile(self, region: Region, pattern: np.ndarray) -> None:
        first = pattern[: region.nbytes // pattern.itemsize]
        self.device.upload(region.address, first)
        done = first.nbytes
        while done < region.nbytes:
            more = min(done, region.nbytes - done)
            self.device.copy(region.address + done, region.address, more)
            done += more


@functools.cache
def _noise(dtype: dtypes.DType) -> np.ndarray:
    if dtype == np.uint16:  # packed weights, whose codes are then small numbers of every kind
        return np.random.default_rng(0).integers(1 << 16, size=NOISE_ELEMENTS, dtype=dtype) & 0x3333
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, NOISE_ELEMENTS)
    return (16 * noise if dtype == dtypes.INT8 else noise).astype(dtype)


def _copies(tensor: StepTensor) -> int:
    most = _MOST_REPEATS if tensor.cold else 1
    return min(most, max(1, _WEIGHT_POOL_BYTES // max(1, tensor.nbytes)))
