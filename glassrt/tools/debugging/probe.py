"""In the worker: runs one step several times, with its tensors placed so that mistakes show.

The first run has every tensor between poisoned margins, and shows writes. Then each tensor in turn
is put against unmapped memory, before it and after it, which shows reads. A fault ends the worker,
so it tells its parent beforehand which tensor is exposed. The interpreter needs none of this: it
checks every access itself.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.autotune.process import tell
from glassrt.plan.plan import Place, PluginStep, aligned
from glassrt.runtime.commands import Command, Region, RunPlugin, commands_for
from glassrt.runtime.device import Device
from glassrt.runtime.executor import status_in
from glassrt.runtime.placed import HostCode
from glassrt.support import dtypes
from glassrt.support.errors import DeviceError
from glassrt.tools.debugging.case import STATE_BUFFER, Case
from glassrt.tools.debugging.comparing import differing, first_index, nans_in
from glassrt.tools.debugging.fenced import Fenced
from glassrt.tools.debugging.findings import Finding, Kind, StepTensor

POISON = 0xFF  # NaN in every float type, and -1 in every integer type
_PROMISED_ALIGNMENT = 16
_SMALLEST_MARGIN, _LARGEST_MARGIN = 1 << 14, 1 << 20
# Mapped, so that a far access survives the first run, and a later one can tell whose it is.
_OUTSKIRTS = 32 << 20
_SAME_RESULT = 2e-2  # loose enough for atomic sums in half precision

Results = dict[int, np.ndarray]


class Probe:
    def __init__(
        self,
        case: Case,
        device: Device,
        functions: Sequence[Any],
        host_code: Mapping[str, HostCode],
    ) -> None:
        self.case, self.device = case, device
        self._functions, self._host_code = functions, host_code
        self.addresses: dict[int, int] = {}
        self._is_plugin = isinstance(case.step, PluginStep)
        self._written = [t for t in case.tensors if t.role in ("output", "updated", "state")]
        self._inputs = [t for t in case.tensors if t.role == "input"]
        self._contents = {
            t.buffer: case.store.get(t.buffer)
            for t in case.tensors
            if t.role in ("input", "updated", "state")
        }
        self._spoiled: list[StepTensor] = []

    def place_between_margins(self, memory: Fenced) -> None:
        spans = [aligned(self.case.nbytes(t)) + 2 * self._margin(t) for t in self.case.tensors]
        start = memory.reserve(sum(spans) + 2 * _OUTSKIRTS).address + _OUTSKIRTS
        self.device.fill(Region(start, sum(spans)), POISON)
        for tensor, span in zip(self.case.tensors, spans):
            self.addresses[tensor.buffer] = start + self._margin(tensor)
            start += span
        self._restore(self._inputs, self.addresses, POISON)

    def place_apart(self) -> None:
        """Each in an allocation of its exact size, whose bounds compute-sanitizer knows."""
        for tensor in self.case.tensors:
            self.addresses[tensor.buffer] = self.device.allocate(self.case.nbytes(tensor))
        self._restore(self._inputs, self.addresses, POISON)

    def examine(self, fence: Fenced | None) -> Finding | None:
        """Saves the results too. With no fence, only the results are looked at."""
        self.run()
        results = self._download(self._written)
        for number, array in results.items():
            self.case.store.put(number, array, result=True)
        finding = self._stray_write()
        if finding is None:
            modified = self._modified_input()
            finding = (self._stray_read(fence, results) if fence else None) or modified
        if (
            STATE_BUFFER in results
            and self.case.tensor(STATE_BUFFER).role == "state"
            and status_in(self.case.store.plan, results[STATE_BUFFER])
        ):
            return finding  # the kernel reported bad data, and may have left early
        return finding or self._unwritten(results) or self._nan(results)

    def run(
        self, poison: int = POISON, moved: Mapping[int, int] | None = None, exposed: Any = None
    ) -> None:
        addresses = self.addresses | dict(moved or {})
        self._reset(addresses, poison)
        commands = self._commands(addresses, capturable=False)
        self._watched(lambda: self.device.execute(commands), exposed)

    def rehearse(self, timed: bool) -> dict[str, Any]:
        """On a GPU: whether the step gives the same results from a CUDA graph, and its time."""
        self.run()
        expected = self._download(self._written)
        start = time.perf_counter()
        self.device.execute(self._commands(self.addresses, capturable=False))
        alone = (time.perf_counter() - start) * 1e6
        commands = self._commands(self.addresses, capturable=True)
        if problem := self._capture_problem(commands, expected):
            return {"uncapturable": problem, "microseconds": round(alone, 2) if timed else None}
        if not timed:
            return {"uncapturable": None, "microseconds": None}
        runs = 7 if alone < 1e5 else 1
        took = statistics.median(self.device.time(commands, runs, cold=True))
        empty = min(self.device.time([], runs=3, cold=True))
        return {"uncapturable": None, "microseconds": round(max(0.01, took - empty), 2)}

    def _capture_problem(self, commands: list[Command], expected: Results) -> str | None:
        from glassrt.runtime.cuda.graphs import Graph

        device: Any = self.device
        try:
            with device.current:
                graph = self._watched(
                    lambda: Graph.capture(device.current, commands, device.stream)
                )
        except DeviceError as error:
            return f"capturing it failed ({str(error).splitlines()[0]})"
        device.wait_for_all_streams()
        self._reset(self.addresses, POISON)

        def replay() -> None:
            with device.current:
                graph.launch(device.stream)
            device.wait_for_all_streams()

        self._watched(replay)
        if self._differ(self._download(self._written), expected):
            return (
                "its captured form gives other results, so it does not use the stream it is given"
            )
        return None

    def _watched(self, work: Callable[[], Any], exposed: Any = None) -> Any:
        tell({"running": True, "exposed": exposed})
        result = work()
        tell({"running": False, "exposed": None})
        return result

    def _commands(self, addresses: Mapping[int, int], capturable: bool) -> list[Command]:
        plan, sizes = self.case.store.plan, self.case.sizes

        def region_of(number: int) -> Region:
            buffer = plan.buffers[number]
            word = 8 * buffer.position if buffer.place is Place.STATE else 0
            address = addresses.get(self.case.home_of(number))
            return Region(0, 0) if address is None else Region(address + word, buffer.nbytes(sizes))

        steps: list[Any] = [self.case.step]
        commands = commands_for(plan, sizes, region_of, self._functions, 0, self._host_code, steps)
        for command in commands:
            command.frees = []
            if isinstance(command, RunPlugin):
                command.capturable = capturable
        return commands

    def _margin(self, tensor: StepTensor) -> int:
        return min(max(aligned(self.case.nbytes(tensor)), _SMALLEST_MARGIN), _LARGEST_MARGIN)

    def _reset(self, addresses: Mapping[int, int], poison: int) -> None:
        changing = [t for t in self.case.tensors if t.role != "input"]
        self._restore(changing + self._spoiled, addresses, poison)
        self.device.execute([])

    def _restore(
        self, tensors: Iterable[StepTensor], addresses: Mapping[int, int], poison: int
    ) -> None:
        for tensor in tensors:
            if tensor.buffer in self._contents:
                self.device.upload(addresses[tensor.buffer], self._contents[tensor.buffer])
            else:
                self.device.fill(Region(addresses[tensor.buffer], self.case.nbytes(tensor)), poison)

    def _download(
        self, tensors: Iterable[StepTensor], moved: Mapping[int, int] | None = None
    ) -> Results:
        addresses = self.addresses | dict(moved or {})
        return {
            t.buffer: self.device.download(addresses[t.buffer], t.dtype, (math.prod(t.shape),))
            for t in tensors
        }

    def _stray_write(self) -> Finding | None:
        for tensor in self.case.tensors:
            address, nbytes = self.addresses[tensor.buffer], self.case.nbytes(tensor)
            margin = self._margin(tensor)
            for offset in (nbytes, -margin):
                touched = self.device.download(address + offset, dtypes.UINT8, (margin,)) != POISON
                if touched.any():
                    element = (offset + int(touched.argmax())) // tensor.dtype.itemsize
                    return out_of_bounds(tensor, "wrote", element)
        return None

    def _modified_input(self) -> Finding | None:
        finding = None
        for tensor in self._inputs:
            now, before = self._download([tensor])[tensor.buffer], self._contents[tensor.buffer]
            changed = _bits(now) != _bits(before)
            if changed.any():
                self._spoiled.append(tensor)
                finding = finding or Finding(
                    Kind.MODIFIED, f"it changed {_some(changed, tensor)}", tensor.buffer
                )
        return finding

    def _stray_read(self, fence: Fenced, results: Results) -> Finding | None:
        room = fence.reserve(max(map(self.case.nbytes, self.case.tensors)) + _OUTSKIRTS)
        for tensor in self.case.tensors:
            nbytes = self.case.nbytes(tensor)
            gap = -nbytes % _PROMISED_ALIGNMENT
            end = room.address + room.nbytes
            for side, address in (
                ("before its start", room.address),
                ("past its end", end - gap - nbytes),
            ):
                moved = {tensor.buffer: address}
                self.device.fill(Region(end - gap, gap), 0)
                if tensor.role == "input":
                    self.device.copy(address, self.addresses[tensor.buffer], nbytes)
                self.run(moved=moved, exposed=[tensor.buffer, side])
            # Alignment leaves a few bytes before the fence. They held poison, and now hold zeros.
            if (
                gap
                and self._is_plugin
                and self._differ(self._download(self._written, moved), results)
            ):
                self.run()
                if not self._differ(self._download(self._written), results):
                    detail = f'its result depends on the bytes just past the end of "{tensor.name}"'
                    return Finding(Kind.READ, detail, tensor.buffer)
        return None

    def _unwritten(self, results: Results) -> Finding | None:
        """Poison can be a true result, so a second run has other poison."""
        whole = [t for t in self._written if t.role == "output" and self._must_be_whole(t)]
        poisoned = {t: _holds_only(results[t.buffer], POISON) for t in whole}
        suspect = [
            t
            for t in whole
            if poisoned[t].any() or (self._is_plugin and nans_in(results[t.buffer]).any())
        ]
        if not suspect:
            return None
        self.run(poison=0)
        again = self._download(suspect)
        for tensor in suspect:
            if (left := poisoned[tensor] & _holds_only(again[tensor.buffer], 0)).any():
                return Finding(
                    Kind.UNWRITTEN, f"it never wrote {_some(left, tensor)}", tensor.buffer
                )
        for tensor in suspect if self._is_plugin else ():
            tainted = poisoned[tensor] | nans_in(results[tensor.buffer])
            tainted &= differing(again[tensor.buffer], results[tensor.buffer], 0)
            if tainted.any():
                detail = f"old contents of an output or a workspace reach {_some(tainted, tensor)}"
                return Finding(Kind.UNINITIALIZED, detail, tensor.buffer)
        return None

    def _must_be_whole(self, tensor: StepTensor) -> bool:
        """The engine's own kernels leave parts of some intermediate buffers alone."""
        buffer = self.case.store.plan.buffers[tensor.buffer]
        if self._is_plugin or buffer.place is not Place.OUTPUT:
            return self._is_plugin
        shape = self.case.store.plan.signature.outputs[buffer.position].shape
        return all(symbol.source is not sym.Source.DEVICE for symbol in sym.symbols_in(*shape))

    def _nan(self, results: Results) -> Finding | None:
        for tensor in self._written:
            nans = nans_in(results[tensor.buffer])
            if not self._must_be_whole(tensor):
                nans &= ~_holds_only(results[tensor.buffer], POISON)
            if nans.any():
                return Finding(Kind.NAN, f"it put NaN in {_some(nans, tensor)}", tensor.buffer)
        return None

    def _differ(self, got: Results, expected: Results) -> bool:
        return any(differing(got[n], expected[n], _SAME_RESULT).any() for n in expected)


def out_of_bounds(tensor: StepTensor, verb: str, element: int) -> Finding:
    count = math.prod(tensor.shape)
    if 0 <= element < count:
        detail = f'it {verb} element {element} of its input "{tensor.name}"'
        return Finding(Kind.MODIFIED, detail, tensor.buffer)
    detail = f'it {verb} element {element} of "{tensor.name}", which has {count}'
    return Finding(Kind.READ if verb == "read" else Kind.WRITE, detail, tensor.buffer)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.dtype.itemsize}")


def _holds_only(array: np.ndarray, byte: int) -> np.ndarray:
    return _bits(array) == int.from_bytes(bytes([byte]) * array.dtype.itemsize)


def _some(where: np.ndarray, tensor: StepTensor) -> str:
    first = tensor.shown(first_index(where, tensor.shape))
    return f'{int(where.sum())} of the {where.size} elements of "{tensor.name}", first at {first}'
