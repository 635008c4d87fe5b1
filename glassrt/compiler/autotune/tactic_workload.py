"""Runs a template's candidates on noise, and holds their outputs against each other."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.autotune.digest import digest_kernel, majority
from glassrt.compiler.autotune.first_slab import first_slab
from glassrt.compiler.autotune.workload import Workload
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.writer import FaultStatus, Incidental, Scratch
from glassrt.compiler.lowering.choice import Choice
from glassrt.compiler.lowering.spreading import with_claim
from glassrt.ir import Role, Value
from glassrt.ir.ops.linear import SUM_TYPES, Contraction
from glassrt.ir.ops.moments import PartialMoments
from glassrt.ir.ops.packed import packed_behind
from glassrt.ir.ops.quantized import Quantize
from glassrt.ir.ops.state import buffer_of
from glassrt.plan.plan import (
    COUNTER_SLOTS,
    Argument,
    Buffer,
    BufferArgument,
    HostCall,
    KernelLaunch,
    KernelStep,
    Launch,
    Place,
    Plan,
    TensorMap,
    Trial,
    Variant,
)
from glassrt.plan.signature import Signature
from glassrt.runner.case import Case, Request
from glassrt.runner.findings import StepTensor
from glassrt.runner.runner import DEADLINE, Runner
from glassrt.support import dtypes

DISAGREES = "its output differs from the other candidates'"
_ROLES = dict.fromkeys(["input", "weight", "given"], "input")
_ROLES |= {"output": "output", "workspace": "workspace"}

# What a call costs a run beyond its own time: it cuts the CUDA graph in two, and the kernels on
# both sides of it no longer start early.
_CALL_MICROSECONDS = 6


class TacticWorkload(Workload):
    """With a `share` below 1, only the first tiles run, on the start of each tensor."""

    deadline = DEADLINE

    def __init__(self, choice: Choice, candidates: Sequence[Candidate], share: float = 1) -> None:
        self.choice, self.point, self.candidates = choice, choice.point, candidates
        self._group = choice.step.template.group
        root = self._group.root
        self._multiplies_bytes = root.op.role is Role.ANCHOR and root.inputs[0].dtype in SUM_TYPES
        self._packed = packed_behind(root.inputs[-1]) if isinstance(root.op, Contraction) else None
        self._buffers: dict[Any, dict[str, Any]] = {}
        self._given: dict[Any, np.ndarray] = choice.step.template.trial_contents(choice.sizes)
        self._shares: dict[Candidate, float] = {}
        self._launches = {x: self._launches_of(x, share) for x in candidates}
        self.buffers = list(self._buffers.values())
        self._outputs = [n for n, buffer in enumerate(self.buffers) if buffer["role"] == "output"]
        self._tensors = [_tensor(*entry) for entry in enumerate(self.buffers)]
        self.helpers = [digest_kernel(self._tensors[n].dtype) for n in self._outputs]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def is_empty(self) -> bool:
        return any(self._blocks(x) <= 0 for own in self._launches.values() for x in own)

    def identity(self) -> list[Any]:
        launches = [
            {"grid": self._blocks(x), "arguments": [y for a in x.arguments for y in self._flat(a)]}
            for own in self._launches.values()
            for x in own
        ]
        calls = [x.code for own in self._launches.values() for x in own if isinstance(x, HostCall)]
        return [launches, self.buffers, *calls]

    def run(self, runner: Runner, candidates: Sequence[Candidate]) -> list[Trial]:
        # Only what every candidate's slab has written is compared.
        counts = (self.buffers[n].get("whole", self.buffers[n]["count"]) for n in self._outputs)
        digests = dict(zip(self._outputs, zip(self.helpers, counts)))
        request = Request(digests=digests, timed=True, deadline=self.deadline)
        outcomes = [runner.run(self._case(candidate), request) for candidate in candidates]

        types = [self._tensors[n].dtype for n in self._outputs]
        quantizes = any(isinstance(node.op, Quantize) for node in self._group.nodes)
        found = [outcome.digests for outcome in outcomes if not outcome.finding]
        # Kernels from another source share their mistakes, so they do not outvote Triton's.
        voters = [x.tactic.portable for x, y in zip(candidates, outcomes) if not y.finding]
        # Tensor cores get packed weights rounded to 16 bits, and a matrix-vector kernel does not.
        in_8_bits = self._multiplies_bytes or quantizes or bool(self._packed)
        agree = iter(majority(found, types, in_8_bits, voters) if found else [])
        trials = []
        for candidate, outcome in zip(candidates, outcomes):
            time, failure = None, None
            if outcome.finding:
                failure = str(outcome.finding)
            elif not next(agree):
                failure = DISAGREES
            elif outcome.microseconds is not None:
                time = self._cost(candidate, outcome.microseconds)
            trials.append(Trial(self.point, candidate.label, time, failure))
        return trials

    def race(self, runner: Runner, entrants: Mapping[int, Trial]) -> list[Trial]:
        """The trials of the candidates at these positions, with their sustained times."""
        candidates = [self.candidates[position] for position in entrants]
        shares = [self._shares.get(candidate, 1) for candidate in candidates]
        bursts = [(t.microseconds or 0) * share for t, share in zip(entrants.values(), shares)]
        times = runner.race(list(map(self._case, candidates)), bursts)
        return [
            dataclasses.replace(trial, sustained=self._cost(candidate, time))
            for trial, candidate, time in zip(entrants.values(), candidates, times)
        ]

    def worth_keeping(self, trials: Sequence[Trial]) -> bool:
        return any(trial.microseconds is not None for trial in trials)

    def _cost(self, candidate: Candidate, microseconds: float) -> float:
        calls = sum(isinstance(x, HostCall) for x in candidate.launches)
        return round(microseconds / self._shares.get(candidate, 1) + calls * _CALL_MICROSECONDS, 2)

    def _case(self, candidate: Candidate) -> Case:
        launches, hardware = self._launches[candidate], self.choice.step.template.hardware
        # In a plan too, a kernel's neighbours make the claim that it does not.
        turns = (
            [with_claim(x, candidate.kernels, hardware, avoids_shared) for x in launches]
            for avoids_shared in (False, True)
        )
        variants = [Variant([], candidate.label, turn) for turn in turns]
        step = KernelStep(name=self.choice.step.step.name, variants=variants)
        buffers = [Buffer(Place.ARENA, tensor.dtype, tensor.size) for tensor in self._tensors]
        plan = Plan(0, Signature([], []), buffers, kernels=candidate.kernels, steps=[step])
        words = {n: np.array(b["words"]) for n, b in enumerate(self.buffers) if "words" in b}
        given = {n: self._given[x].ravel() for n, x in enumerate(self._buffers) if x in self._given}
        return Case(plan, self.choice.sizes, self._tensors, words | given)

    def _launches_of(self, candidate: Candidate, share: float) -> list[Launch]:
        slab = share < 1 and first_slab(candidate, self._group.stores, self.choice.sizes, share)
        used: dict[Any, tuple[int, int]] = slab.used if slab else {}
        buffers = [self._buffer(target, used.get(target)) for target in candidate.buffers]
        launches = [
            x.renumbered(range(len(candidate.kernels)), buffers) for x in candidate.launches
        ]
        for launch in launches:
            launch.arguments = list(map(_for_trial, launch.arguments))
        if slab and candidate.tiles:
            (launch,), self._shares[candidate] = launches, slab.share
            launch.arguments[candidate.tiles.argument + 1] = slab.tiles
            assert isinstance(launch, KernelLaunch)
            return [dataclasses.replace(launch, grid=(min(self._blocks(launch), slab.tiles),))]
        return launches

    def _size(self, dim: sym.Dim) -> int:
        return sym.evaluate(sym.upper_bound(dim), self.choice.sizes)

    def _blocks(self, launch: Launch) -> int:
        return math.prod(map(self._size, launch.grid)) if isinstance(launch, KernelLaunch) else 1

    def _flat(self, x: Argument) -> list[Any]:
        if isinstance(x, BufferArgument | TensorMap):
            dims = (x.offset, *x.sizes, *x.strides[:-1]) if isinstance(x, TensorMap) else ()
            return [{"buffer": x.buffer}, *map(self._size, dims)]
        return [self._size(x) if isinstance(x, sym.Expr) else x]

    def _buffer(self, target: Value | Scratch, used: tuple[int, int] | None) -> int:
        """Its entry is a part of the key of cached timings."""
        # Candidates share a workspace only if theirs have one type.
        key = target if isinstance(target, Value) else (target, target.dtype)
        entry = self._buffers.setdefault(key, {"count": 0})
        if isinstance(target, Value):
            dtype = self.choice.step.template.precision.storage(target)
            count = self._size(buffer_of(target).size)
            source = "input" if target.array is None else "weight"
            entry["role"] = "output" if target in self._group.stores else source
            if entry["role"] == "output" and isinstance(target.op, PartialMoments):
                entry["role"] = "workspace"  # each candidate fills its slots in its own way
            if used:
                count, entry["whole"] = used[0], min(used[1], entry.get("whole", count))
            are_words = self._packed and target is self._packed.words
            if are_words or (dtype in SUM_TYPES and self._multiplies_bytes):
                entry["noise"] = True
            if target in self._given:
                entry.update(role="given", checksum=zlib.crc32(self._given[target].tobytes()))
        else:
            dtype, entry["role"] = target.dtype, target.kind
            count = COUNTER_SLOTS if target.kind == "counters" else self._size(target.count)
            if target.kind == "state":
                plan = self.choice.plan
                words = [0, *map(self._size, plan.device_dims)]
                entry["words"], count = [*words, 0][: plan.state_words], plan.state_words
        entry.update(dtype=dtype.name, count=max(count, entry["count"]))
        return list(self._buffers).index(key)


def _for_trial(x: Argument) -> Argument:
    """Which fault a step reports must not keep equal steps from sharing cached timings."""
    return 1 if isinstance(x, FaultStatus) else int(x) if isinstance(x, Incidental) else x


def _tensor(number: int, entry: dict[str, Any]) -> StepTensor:
    """Floats are random, since zeros run faster than real data. Zero is always a valid index."""
    dtype, role = dtypes.by_name(entry["dtype"]), _ROLES.get(entry["role"], "state")
    noise = role == "input" and (dtypes.is_float(dtype) or "noise" in entry)
    name, cold = f"{entry['role']} {number}", entry["role"] == "weight"
    return StepTensor(number, name, role, dtype, (entry["count"],), noise=noise, cold=cold)
