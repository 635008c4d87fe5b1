"""What the runner is given, what it is asked to do, and what it answers."""

from __future__ import annotations

import dataclasses
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import Kernel, KernelStep, Place, Plan, Variant, memory_order
from glassrt.plan.signature import Signature, Sizes
from glassrt.runner.findings import Finding, StepTensor

STATE_BUFFER = 0  # of a whole plan; its other state buffers are words of this one
Contents = dict[int, np.ndarray]  # flat arrays, by buffer


@dataclass
class Case:
    """One step, at one set of sizes, on one set of tensors."""

    plan: Plan  # has only this step. Its first variant runs, but a timed chain takes all in turn
    sizes: Sizes
    tensors: list[StepTensor]
    contents: Contents = field(default_factory=dict)  # what is read and has none gets zeros
    library: Path | None = None  # for the step's calls of host code
    python: Any = None  # a plugin's PythonCode, in place of a library

    @classmethod
    def of(cls, plan: Plan, step: KernelStep, sizes: Sizes) -> Case:
        """The step of a plan, in the variant that these sizes take."""
        variant = step.variant_for(sizes)
        used = {number: i for i, number in enumerate(dict.fromkeys(variant.kernels))}
        launches = [x.renumbered(used, range(len(plan.buffers))) for x in variant.launches]
        alone = dataclasses.replace(
            step, variants=[Variant([], variant.tactic, launches)], frees=[], trials=[], waits=None
        )
        kernels = [plan.kernels[number] for number in used]
        own = dataclasses.replace(
            plan, signature=Signature([], []), kernels=kernels, weights=[], steps=[alone], faults=[]
        )
        tensors = _operands(plan, alone, sizes) if step.plugin else _buffers(plan, alone, sizes)
        return cls(own, sizes, tensors)

    @property
    def step(self) -> KernelStep:
        (step,) = self.plan.steps
        assert isinstance(step, KernelStep)
        return step

    def dump(self, message: object, file: IO[bytes]) -> None:
        """Pickles a message that holds the case, with each dim as its value."""
        sizes = sym.FrozenValues(self.sizes)
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {
            sym.Expr: lambda dim: (int, (sym.evaluate(sym.upper_bound(dim), sizes),))
        }
        pickler.dump(message)

    def tensor(self, buffer: int) -> StepTensor:
        return next(tensor for tensor in self.tensors if tensor.buffer == buffer)


@dataclass(frozen=True)
class Request:
    """What to do besides running the case once."""

    checks: bool = False  # of all that lies around the tensors and in them; gives the results too
    guard_pages: bool = False  # further runs, which find stray reads
    # For each buffer to digest: the kernel that does it, and how many elements it takes.
    digests: Mapping[int, tuple[Kernel, int]] = field(default_factory=dict)
    replay: bool = False  # on a GPU, whether a CUDA graph of it gives the same results
    timed: bool = False
    deadline: float | None = None  # seconds for one run


@dataclass
class Outcome:
    finding: Finding | None = None
    results: Contents = field(default_factory=dict)
    digests: list[np.ndarray] = field(default_factory=list)
    microseconds: float | None = None
    uncapturable: str | None = None  # why it cannot be part of a CUDA graph


def home_of(plan: Plan, buffer: int) -> int:
    return STATE_BUFFER if plan.buffers[buffer].place is Place.STATE else buffer


def _role(step: KernelStep, number: int) -> str:
    if number not in step.writes:
        return "input"
    return "updated" if number in step.reads else "output"


def _operands(plan: Plan, step: KernelStep, sizes: Sizes) -> list[StepTensor]:
    assert step.plugin is not None
    found: dict[int, StepTensor] = {}
    for operand in step.plugin.operands:
        if operand.buffer is None or operand.buffer in found:
            continue
        order = memory_order(operand.layout, len(operand.shape))
        found[operand.buffer] = StepTensor(
            operand.buffer,
            operand.name,
            "workspace" if operand.role == "workspace" else _role(step, operand.buffer),
            plan.buffers[operand.buffer].dtype,
            tuple(max(0, sym.evaluate(operand.shape[axis], sizes)) for axis in order),
            operand.tensor,
            () if operand.layout == "linear" else tuple(np.argsort(order).tolist()),
            whole=True,
        )
    return list(found.values())


def _buffers(plan: Plan, step: KernelStep, sizes: Sizes) -> list[StepTensor]:
    tensors = []
    for number in dict.fromkeys(home_of(plan, n) for n in step.variants[0].buffers):
        buffer, role = plan.buffers[number], _role(step, number)
        count = max(0, sym.evaluate(buffer.count, sizes))
        shape = tuple(max(0, sym.evaluate(sym.upper_bound(d), sizes)) for d in buffer.shape or ())
        if buffer.shape is None or math.prod(shape) != count:
            shape = (count,)
        if buffer.place in (Place.STATE, Place.COUNTERS, Place.ALARM, Place.GENERATOR):
            role = "state"
        elif role == "output" and buffer.shape is None:
            role = "workspace"
        # Generated kernels leave parts of some intermediate buffers alone.
        whole = buffer.place is Place.OUTPUT and not any(
            symbol.source is sym.Source.DEVICE
            for symbol in sym.symbols_in(*plan.signature.outputs[buffer.position].shape)
        )
        name = plan.buffer_name(number)
        tensors.append(StepTensor(number, name, role, buffer.dtype, shape, whole=whole))
    return sorted(tensors, key=lambda tensor: tensor.role != "input")
