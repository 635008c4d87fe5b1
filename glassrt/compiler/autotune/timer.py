"""Has the timing worker run a contest's candidates, and checks what they computed."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.autotune.digest import majority
from glassrt.compiler.autotune.first_slab import FirstSlab, first_slab
from glassrt.compiler.autotune.process import Worker, WorkerFailure
from glassrt.compiler.codegen.generate import Candidate
from glassrt.compiler.codegen.writer import FaultStatus, Scratch
from glassrt.compiler.lowering.variants import Contest
from glassrt.ir import Value
from glassrt.ir.ops.linear import SUM_TYPES, Contraction
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.quantized import Quantize
from glassrt.plan.plan import COUNTER_SLOTS, Kernel, Plan, Trial
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import BuildError

DEADLINE = 10.0
_START_DEADLINE = 120.0


class Workload:
    """The buffers that a contest's candidates need, and each one's launch.

    With a `share` below 1, they run only their first tiles, on the start of each tensor.
    """

    def __init__(self, contest: Contest, plan: Plan, share: float = 1) -> None:
        self.contest = contest
        self.share = share
        self._plan = plan
        self._buffers: dict[Value | Scratch, dict[str, Any]] = {}

    @property
    def buffers(self) -> list[dict[str, Any]]:
        return list(self._buffers.values())

    @property
    def output_types(self) -> list[DType]:
        return [dtypes.by_name(b["dtype"]) for b in self.buffers if b["role"] == "output"]

    @property
    def multiplies_bytes(self) -> bool:
        root = self.contest.step.template.group.root
        return isinstance(root.op, Contraction) and root.inputs[0].dtype in SUM_TYPES

    @property
    def in_8_bits(self) -> bool:
        nodes = self.contest.step.template.group.nodes
        return self.multiplies_bytes or any(isinstance(node.op, Quantize) for node in nodes)

    @property
    def nbytes(self) -> int:
        return sum(b["count"] * dtypes.by_name(b["dtype"]).itemsize for b in self.buffers)

    def launch_of(self, candidate: Candidate) -> dict[str, Any]:
        grid = self._size(candidate.grid)
        slab = self._slab(candidate)
        used: dict[Any, tuple[int, int]] = slab.used if slab else {}
        # Which fault a step reports must not keep equal steps from sharing cached timings.
        given = [1 if isinstance(a, FaultStatus) else a for a in candidate.arguments]
        arguments = [
            self._buffer(a, used.get(a)) if isinstance(a, Value | Scratch) else self._size(a)
            for a in given
        ]
        if slab and candidate.tiles:
            arguments[candidate.tiles.argument + 1] = slab.tiles
            grid = min(grid, slab.tiles)
        return {"grid": grid, "arguments": arguments}

    def whole_time(self, candidate: Candidate, microseconds: float) -> float:
        slab = self._slab(candidate)
        return round(microseconds / slab.share, 2) if slab else microseconds

    def _slab(self, candidate: Candidate) -> FirstSlab | None:
        if self.share == 1:
            return None
        outputs = self.contest.step.template.group.stores
        return first_slab(candidate, outputs, self.contest.sizes, self.share)

    def _size(self, dim: sym.Dim) -> int:
        return sym.evaluate(sym.upper_bound(dim), self.contest.sizes)

    def _buffer(self, target: Value | Scratch, used: tuple[int, int] | None) -> dict[str, int]:
        template = self.contest.step.template
        entry = self._buffers.setdefault(target, {"count": 0})
        if isinstance(target, Value):
            dtype, count = template.precision.storage(target), self._size(target.size)
            source = "input" if target.array is None else "weight"
            entry["role"] = "output" if target in template.group.stores else source
            if entry["role"] == "output" and isinstance(target.op, PartialMoments):
                entry["role"] = "workspace"  # each candidate fills its slots in its own way
            if used:
                count, entry["whole"] = used[0], min(used[1], entry.get("whole", count))
            if dtype in SUM_TYPES and self.multiplies_bytes:
                entry["noise"] = True
        else:
            dtype, entry["role"] = target.dtype, target.kind
            count = COUNTER_SLOTS if target.kind == "counters" else self._size(target.count)
            if target.kind == "state":
                entry["words"] = [0, *map(self._size, self._plan.device_dims)]
                if self._plan.resets_status:
                    entry["words"].append(0)
                count = len(entry["words"])
        entry.update(dtype=dtype.name, count=max(count, entry["count"]))
        return {"buffer": list(self._buffers).index(target)}


class Timer:
    """`device` is a GPU's number, or None for the emulator."""

    def __init__(
        self, device: int | None, digest_kernels: Mapping[DType, Kernel], deadline: float = DEADLINE
    ) -> None:
        self._worker = Worker("glassrt.compiler.autotune.timing_worker")
        kernels = {dtype.name: _as_json(kernel) for dtype, kernel in digest_kernels.items()}
        self._greeting = {"action": "start", "device": device, "digest_kernels": kernels}
        self._deadline = deadline

    def close(self) -> None:
        self._worker.stop()

    def trials(self, workload: Workload, candidates: Sequence[Candidate]) -> list[Trial]:
        """Raises WorkerFailure if the buffers cannot be had."""
        launches = [workload.launch_of(candidate) for candidate in candidates]
        results: list[Any] = []
        prepared = False
        for candidate, launch in zip(candidates, launches):
            if not prepared:
                self._prepare(workload)
                prepared = True
            try:
                request = {"action": "run", "kernel": _as_json(candidate.kernel), **launch}
                results.append(self._worker.ask(request, self._deadline))
            except WorkerFailure as failure:
                self._worker.stop()  # a fault spoils the whole CUDA context
                results.append(str(failure))
                prepared = False

        digests = [result["digest"] for result in results if isinstance(result, dict)]
        verdicts = iter(
            majority(digests, workload.output_types, workload.in_8_bits) if digests else []
        )
        trials = []
        for candidate, result in zip(candidates, results):
            if isinstance(result, dict) and not next(verdicts):
                result = "its output differs from the other candidates'"
            reason = result if isinstance(result, str) else None
            time = None if reason else workload.whole_time(candidate, result["microseconds"])
            trials.append(Trial(workload.contest.point, candidate.label, time, reason))
        return trials

    def _prepare(self, workload: Workload) -> None:
        if not self._worker.running:
            try:
                self._worker.ask(self._greeting, _START_DEADLINE)
            except WorkerFailure as failure:
                raise BuildError(f"the timing worker could not start: {failure}") from None
        self._worker.ask({"action": "prepare", "buffers": workload.buffers}, _START_DEADLINE)


def _as_json(kernel: Kernel) -> dict[str, Any]:
    return dataclasses.asdict(kernel) | {"cubin": base64.b64encode(kernel.cubin).decode()}
