"""Runs a step several times, with its tensors placed so that mistakes show.

The first run has every tensor between poisoned margins, and shows writes. Then each tensor in turn
is put against a guard page, before it and after it, which shows reads. The interpreter needs no
guard pages, because it checks every access itself.
"""

from __future__ import annotations

import numpy as np

from glassrt.plan.plan import aligned
from glassrt.runner.bench import POISON, Bench, watched
from glassrt.runner.case import STATE_BUFFER, Case, Contents, Outcome
from glassrt.runner.comparing import differing, first_index, nans_in
from glassrt.runner.fenced import Fenced
from glassrt.runner.findings import Finding, Kind, StepTensor, out_of_bounds
from glassrt.runtime.commands import Region
from glassrt.runtime.executor import status_in
from glassrt.support import dtypes
from glassrt.support.errors import DeviceError

_PROMISED_ALIGNMENT = 16
_SMALLEST_MARGIN, _LARGEST_MARGIN = 1 << 14, 1 << 20
# Mapped, so that a far access survives the first run, and a later one can tell whose it is.
_OUTSKIRTS = 32 << 20
_SAME_RESULT = 2e-2  # loose enough for atomic sums in half precision


class Guards:
    def __init__(self, bench: Bench, case: Case, memory: Fenced) -> None:
        """Places the case on the bench, with each tensor between margins."""
        self._bench, self._device, self._case = bench, bench.device, case
        self._is_plugin = case.step.plugin is not None
        self._written = [t for t in case.tensors if t.role in ("output", "updated", "state")]
        self._inputs = [t for t in case.tensors if t.role == "input"]
        self._spoiled: list[StepTensor] = []
        self._results: Contents = {}
        spans = [aligned(tensor.nbytes) + 2 * _margin(tensor) for tensor in case.tensors]
        start = memory.reserve(sum(spans) + 2 * _OUTSKIRTS).address + _OUTSKIRTS
        self._device.fill(Region(start, sum(spans)), POISON)
        bench.case, bench.addresses = case, {}
        for tensor, span in zip(case.tensors, spans):
            bench.addresses[tensor.buffer] = start + _margin(tensor)
            start += span
        bench.restore(self._inputs, bench.addresses)

    def check(self, fence: Fenced | None) -> Outcome:
        """With no fence, stray reads are not looked for."""
        self._bench.run()
        results = self._results = self._bench.download(self._written)
        finding = self._stray_write()
        if finding is None:
            modified = self._modified_input()
            finding = (self._stray_read(fence) if fence else None) or modified
        states = [t.buffer for t in self._written if t.role == "state"]
        # A kernel that reported bad data may have left early.
        if not (STATE_BUFFER in states and status_in(self._case.plan, results[STATE_BUFFER])):
            finding = finding or self._unwritten() or self._nan()
        return Outcome(finding, results)

    def why_not_capturable(self) -> str | None:
        """On a GPU, after `check`."""
        from glassrt.runtime.cuda.device import CudaDevice
        from glassrt.runtime.cuda.graphs import Graph

        bench, device = self._bench, self._device
        assert isinstance(device, CudaDevice)
        commands = bench.commands(bench.addresses, capturable=True)
        with watched(runs=2), device.current:
            try:
                graph = Graph.capture(device.current, commands, device.stream)
            except DeviceError as error:
                return f"capturing it failed ({str(error).splitlines()[0]})"
            device.wait_for_all_streams()
            bench.reset(bench.addresses)
            graph.launch(device.stream)
            device.wait_for_all_streams()
        if self._results_differ():
            return (
                "its captured form gives other results, so it does not use the stream it is given"
            )
        return None

    def _stray_write(self) -> Finding | None:
        for tensor in self._case.tensors:
            address, margin = self._bench.addresses[tensor.buffer], _margin(tensor)
            for offset in (tensor.nbytes, -margin):
                touched = self._device.download(address + offset, dtypes.UINT8, (margin,)) != POISON
                if touched.any():
                    element = (offset + int(touched.argmax())) // tensor.dtype.itemsize
                    return out_of_bounds(tensor, "wrote", element)
        return None

    def _modified_input(self) -> Finding | None:
        finding = None
        for tensor in self._inputs:
            before = self._case.contents.get(tensor.buffer, np.zeros(1, tensor.dtype))
            changed = _bits(self._bench.download([tensor])[tensor.buffer]) != _bits(before)
            if changed.any():
                self._spoiled.append(tensor)
                detail = f"it changed {_some(changed, tensor)}"
                finding = finding or Finding(Kind.MODIFIED, detail, tensor.buffer)
        return finding

    def _stray_read(self, fence: Fenced) -> Finding | None:
        bench = self._bench
        room = fence.reserve(max(t.nbytes for t in self._case.tensors) + _OUTSKIRTS)
        end = room.address + room.nbytes
        for tensor in self._case.tensors:
            gap = -tensor.nbytes % _PROMISED_ALIGNMENT
            sides = {"before its start": room.address, "past its end": end - gap - tensor.nbytes}
            for side, address in sides.items():
                moved = {tensor.buffer: address}
                self._device.fill(Region(end - gap, gap), 0)
                bench.restore(self._spoiled, bench.addresses)
                if tensor.role == "input":
                    self._device.copy(address, bench.addresses[tensor.buffer], tensor.nbytes)
                bench.run(moved=moved, exposed=(tensor.buffer, side))
            # Alignment leaves a few bytes before the fence. They held poison, and now hold zeros.
            if gap and self._is_plugin and self._results_differ(moved):
                bench.restore(self._spoiled, bench.addresses)
                bench.run()
                if not self._results_differ():
                    detail = f'its result depends on the bytes just past the end of "{tensor.name}"'
                    return Finding(Kind.READ, detail, tensor.buffer)
        return None

    def _unwritten(self) -> Finding | None:
        """Poison can be a true result, so a second run has other poison."""
        results = self._results
        whole = [t for t in self._written if t.role == "output" and t.whole]
        poisoned = {t: _holds_only(results[t.buffer], POISON) for t in whole}
        suspect = [
            t
            for t in whole
            if poisoned[t].any() or (self._is_plugin and nans_in(results[t.buffer]).any())
        ]
        if not suspect:
            return None
        self._bench.run(poison=0)
        again = self._bench.download(suspect)
        for tensor in suspect:
            if (left := poisoned[tensor] & _holds_only(again[tensor.buffer], 0)).any():
                detail = f"it never wrote {_some(left, tensor)}"
                return Finding(Kind.UNWRITTEN, detail, tensor.buffer)
        for tensor in suspect if self._is_plugin else ():
            tainted = poisoned[tensor] | nans_in(results[tensor.buffer])
            tainted &= differing(again[tensor.buffer], results[tensor.buffer], 0)
            if tainted.any():
                detail = f"old contents of an output or a workspace reach {_some(tainted, tensor)}"
                return Finding(Kind.UNINITIALIZED, detail, tensor.buffer)
        return None

    def _nan(self) -> Finding | None:
        for tensor in self._written:
            nans = nans_in(self._results[tensor.buffer])
            if not tensor.whole:
                nans &= ~_holds_only(self._results[tensor.buffer], POISON)
            if nans.any():
                return Finding(Kind.NAN, f"it put NaN in {_some(nans, tensor)}", tensor.buffer)
        return None

    def _results_differ(self, moved: dict[int, int] | None = None) -> bool:
        """From those of the first run."""
        got = self._bench.download(self._written, moved)
        return any(
            differing(got[n], first, _SAME_RESULT).any() for n, first in self._results.items()
        )


def _margin(tensor: StepTensor) -> int:
    return min(max(aligned(tensor.nbytes), _SMALLEST_MARGIN), _LARGEST_MARGIN)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.dtype.itemsize}")


def _holds_only(array: np.ndarray, byte: int) -> np.ndarray:
    return _bits(array) == int.from_bytes(bytes([byte]) * array.dtype.itemsize)


def _some(where: np.ndarray, tensor: StepTensor) -> str:
    first = tensor.shown(first_index(where, tensor.shape))
    return f'{int(where.sum())} of the {where.size} elements of "{tensor.name}", first at {first}'
