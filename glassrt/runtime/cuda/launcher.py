"""Launches one set of sizes on dense arrays whose addresses may differ at each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from glassrt.plan.signature import Sizes
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.executor import CudaExecutor
from glassrt.runtime.cuda.streams import is_capturing
from glassrt.runtime.device_arrays import DeviceView, dense_strides

Addresses = tuple[int, ...]  # of the inputs, and then the outputs

_SIGHTINGS_FOR_A_GRAPH = 4
_MOST_GRAPHS = 8
_MOST_CANDIDATES = 32
_LARGEST_STAGING = 256 << 20  # beyond it, a new graph costs less than the copies and their memory


class AddressLauncher:
    """A graph has its addresses built in, and takes milliseconds to make.

    So only addresses that keep coming back, as a caching allocator's do, get one. Any others are
    copied to and from the engine's own buffers, which have a graph too.
    """

    def __init__(self, executor: CudaExecutor, sizes: Sizes) -> None:
        self._executor, self._sizes = executor, sizes
        self._context = executor.device.current
        signature = executor.plan.signature
        self._inputs = len(signature.inputs)
        self._arrays = [
            (spec.dtype, spec.stored(spec.shape_at(sizes)))
            for spec in signature.inputs + signature.outputs
        ]
        self._bound: dict[Addresses, Callable[[int], None]] = {}
        self._sightings: dict[Addresses, int] = {}
        self._staged: Callable[[int], None] | None = None
        self._copies: list[list[tuple[int, int, int]]] = []  # position, address and bytes
        nbytes = executor.staging_offsets(sizes)[-1]
        self._may_stage = nbytes <= _LARGEST_STAGING and not executor.streamer.layout(sizes, nbytes)

    def launch(self, addresses: Addresses, stream: int) -> None:
        if launch := self._bound.get(addresses):
            launch(stream)
        elif self._deserves_a_graph(addresses):
            if len(self._bound) >= _MOST_GRAPHS:
                del self._bound[next(iter(self._bound))]
            self._bound[addresses] = self._bind(addresses)
            self._bound[addresses](stream)
        elif self._context.is_current():
            self._launch_staged(addresses, stream)
        else:
            with self._context:
                self._launch_staged(addresses, stream)

    def finish_before(self, stream: int) -> None:
        """What is queued on that stream next waits for the last launch, unless it is captured."""
        with self._context:
            if not is_capturing(stream):
                self._executor.device.last_run.hold_up(stream)

    def wait(self) -> None:
        self._executor.device.last_run.wait()

    def _deserves_a_graph(self, addresses: Addresses) -> bool:
        seen = self._sightings.pop(addresses, 0) + 1
        # Once the table is full, a new entry may push out one that is still in use.
        needed = _SIGHTINGS_FOR_A_GRAPH * (1 if len(self._bound) < _MOST_GRAPHS else 256)
        if seen >= needed or not self._may_stage:
            return True
        self._sightings[addresses] = seen
        if len(self._sightings) > _MOST_CANDIDATES:
            del self._sightings[next(iter(self._sightings))]
        return False

    def _launch_staged(self, addresses: Addresses, stream: int) -> None:
        launch = self._staged or self._stage()
        inward, outward = self._copies
        for position, staged, nbytes in inward:
            if (returned := cu.cuMemcpyDtoDAsync(staged, addresses[position], nbytes, stream))[0]:
                check(returned, "copying an input")
        launch(stream)
        for position, staged, nbytes in outward:
            if (returned := cu.cuMemcpyDtoDAsync(addresses[position], staged, nbytes, stream))[0]:
                check(returned, "copying an output")
        if not is_capturing(stream):
            self._executor.device.last_run.queued_on(stream)

    def _stage(self) -> Callable[[int], None]:
        addresses = self._executor.staging_addresses(self._sizes)
        copies = [
            (position, view.address, view.size * view.dtype.itemsize)
            for position, view in enumerate(self._views(addresses))
        ]
        sides = copies[: self._inputs], copies[self._inputs :]
        self._copies = [[copy for copy in side if copy[2]] for side in sides]
        self._staged = self._bind(addresses)
        return self._staged

    def _bind(self, addresses: Any) -> Callable[[int], None]:
        views = self._views(addresses)
        return self._executor.bind(views[: self._inputs], views[self._inputs :], self._sizes)

    def _views(self, addresses: Any) -> list[DeviceView]:
        return [
            DeviceView(address, dtype, shape, dense_strides(shape, dtype.itemsize), None, None)
            for address, (dtype, shape) in zip(addresses, self._arrays)
        ]
