"""Launches one set of sizes on dense arrays whose addresses may differ at each call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from cuda.bindings import driver as cu

from glassrt.plan.plan import aligned
from glassrt.plan.signature import Sizes
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.executor import CudaExecutor
from glassrt.runtime.cuda.streams import is_capturing
from glassrt.runtime.device_arrays import DeviceView, dense_strides

Addresses = tuple[int, ...]  # of the inputs, and then the outputs

_SIGHTINGS_FOR_A_GRAPH = 4
_MOST_GRAPHS = 8  # for each set of weights, as the next is
_MOST_CANDIDATES = 32
_MOST_WEIGHT_SETS = 256
_LARGEST_STAGING = 256 << 20  # beyond it, a new graph costs less than the copies and their memory


class AddressLauncher:
    """A graph has its addresses built in, and takes milliseconds to make.

    So only addresses that keep coming back, as a caching allocator's do, get one. Any others are
    copied to and from the engine's own buffers, which have a graph too. The first `weights` inputs
    seldom move and may be large, so they are never copied.
    """

    def __init__(self, executor: CudaExecutor, sizes: Sizes, weights: int = 0) -> None:
        self._weights = weights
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
        self._staged: dict[Addresses, Callable[[int], None] | None] = {}  # by the weights
        self._copies: list[list[tuple[int, int, int]]] = []  # position, address and bytes
        self._bytes = [math.prod(shape) * dtype.itemsize for dtype, shape in self._arrays]
        self._offsets = [0, *itertools.accumulate(map(aligned, self._bytes[weights:]))]
        nbytes = self._offsets[-1]
        self._may_stage = nbytes <= _LARGEST_STAGING and not executor.streamer.layout(sizes, nbytes)

    def launch(self, addresses: Addresses, stream: int) -> None:
        if launch := self._bound.get(addresses):
            launch(stream)
        elif self._deserves_a_graph(addresses) or not (staged := self._staged_for(addresses)):
            if self._is_full():
                del self._bound[next(iter(self._bound))]
            self._bound[addresses] = self._bind(addresses)
            self._bound[addresses](stream)
        elif self._context.is_current():
            self._launch_staged(staged, addresses, stream)
        else:
            with self._context:
                self._launch_staged(staged, addresses, stream)

    def finish_before(self, stream: int) -> None:
        """What is queued on that stream next waits for the last launch, unless it is captured."""
        with self._context:
            if not is_capturing(stream):
                self._executor.device.last_run.hold_up(stream)

    def wait(self) -> None:
        self._executor.device.last_run.wait()

    def _is_full(self) -> bool:
        return len(self._bound) >= _MOST_GRAPHS * max(1, len(self._staged))

    def _deserves_a_graph(self, addresses: Addresses) -> bool:
        seen = self._sightings.pop(addresses, 0) + 1
        # Once the table is full, a new entry may push out one that is still in use.
        needed = _SIGHTINGS_FOR_A_GRAPH * (256 if self._is_full() else 1)
        if seen >= needed or not self._may_stage:
            return True
        self._sightings[addresses] = seen
        if len(self._sightings) > _MOST_CANDIDATES * max(1, len(self._staged)):
            del self._sightings[next(iter(self._sightings))]
        return False

    def _launch_staged(
        self, launch: Callable[[int], None], addresses: Addresses, stream: int
    ) -> None:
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

    def _staged_for(self, addresses: Addresses) -> Callable[[int], None] | None:
        weights = addresses[: self._weights]
        if weights not in self._staged:
            if len(self._staged) >= _MOST_WEIGHT_SETS:
                del self._staged[next(iter(self._staged))]
            self._staged[weights] = self._stage(weights)
        return self._staged[weights]

    def _stage(self, weights: Addresses) -> Callable[[int], None] | None:
        """None if a weight is misaligned, since `bind` then needs the staging area for itself."""
        if not all(view.suits_kernels for view in self._views(weights)):
            return None
        addresses = [*weights, *self._executor.reserve_staging(self._offsets)]
        copies = list(zip(itertools.count(), addresses, self._bytes))
        sides = copies[self._weights : self._inputs], copies[self._inputs :]
        self._copies = [[copy for copy in side if copy[2]] for side in sides]
        return self._bind(addresses)

    def _bind(self, addresses: Sequence[int]) -> Callable[[int], None]:
        views = self._views(addresses)
        return self._executor.bind(views[: self._inputs], views[self._inputs :], self._sizes)

    def _views(self, addresses: Sequence[int]) -> list[DeviceView]:
        return [
            DeviceView(address, dtype, shape, dense_strides(shape, dtype.itemsize), None, None)
            for address, (dtype, shape) in zip(addresses, self._arrays)
        ]
