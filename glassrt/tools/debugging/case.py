"""One step at one set of sizes, with its tensors in files that another process can read."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.container.codec import Decoder, Encoder
from glassrt.plan.plan import BufferArgument, KernelStep, Place, Plan, PluginStep, memory_order
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.tensors import buffer_name
from glassrt.tools.debugging.findings import StepTensor

STATE_BUFFER = 0  # of a whole plan; its other state buffers are words of this one


@dataclass
class Store:
    """A folder with a plan, and a file for each of its buffers that has contents."""

    folder: Path
    plan: Plan

    @classmethod
    def create(cls, folder: Path, plan: Plan) -> Store:
        specs = plan.signature.inputs, plan.signature.outputs
        encoder = Encoder()
        encoded = encoder.encode(dataclasses.replace(plan, weights=[], signature=Signature(*specs)))
        cubins = [base64.b64encode(array.tobytes()).decode() for array in encoder.arrays]
        (folder / "plan.json").write_text(json.dumps([encoded, encoder.atoms, cubins]))
        return cls(folder, plan)

    @classmethod
    def open(cls, folder: Path) -> Store:
        encoded, atoms, cubins = json.loads((folder / "plan.json").read_text())
        arrays = [np.frombuffer(base64.b64decode(text), np.uint8) for text in cubins]
        return cls(folder, Decoder(atoms, arrays).decode(encoded))

    def path(self, buffer: int, result: bool = False) -> Path:
        """Results lie aside until they are accepted, so that a step's inputs stay as they were."""
        return self.folder / f"{buffer}.{'result' if result else 'bin'}"

    def put(self, buffer: int, array: np.ndarray, result: bool = False) -> None:
        self.path(buffer, result).write_bytes(np.ravel(array).view(np.uint8).data)

    def get(self, buffer: int, result: bool = False) -> np.ndarray:
        """Flat."""
        data = np.fromfile(self.path(buffer, result), np.uint8)
        return data.view(self.plan.buffers[buffer].dtype)


@dataclass
class Case:
    store: Store
    step: KernelStep | PluginStep
    sizes: Sizes
    library: str | None = None

    def as_json(self) -> dict[str, Any]:
        folder = str(self.store.folder)
        return {
            "folder": folder,
            "step": self.step.name,
            "sizes": self.sizes,
            "library": self.library,
        }

    @cached_property
    def tensors(self) -> list[StepTensor]:
        if isinstance(self.step, PluginStep):
            return self._operands(self.step)
        arguments = self.step.variant_for(self.sizes).arguments
        numbers = [a.buffer for a in arguments if isinstance(a, BufferArgument)]
        found = map(self._buffer, dict.fromkeys(map(self.home_of, numbers)))
        return sorted(found, key=lambda tensor: tensor.role != "input")

    def tensor(self, buffer: int) -> StepTensor:
        return next(tensor for tensor in self.tensors if tensor.buffer == buffer)

    def home_of(self, buffer: int) -> int:
        return STATE_BUFFER if self.store.plan.buffers[buffer].place is Place.STATE else buffer

    def nbytes(self, tensor: StepTensor) -> int:
        return self.store.plan.buffers[tensor.buffer].nbytes(self.sizes)

    def accept_results(self) -> None:
        for tensor in self.tensors:
            if (result := self.store.path(tensor.buffer, result=True)).exists():
                result.replace(self.store.path(tensor.buffer))

    def _role(self, number: int) -> str:
        if number not in self.step.writes:
            return "input"
        return "updated" if number in self.step.reads else "output"

    def _operands(self, step: PluginStep) -> list[StepTensor]:
        found: dict[int, StepTensor] = {}
        for operand in step.operands:
            if operand.buffer is None or operand.buffer in found:
                continue
            order = memory_order(operand.layout, len(operand.shape))
            found[operand.buffer] = StepTensor(
                operand.buffer,
                operand.name,
                "workspace" if operand.role == "workspace" else self._role(operand.buffer),
                self.store.plan.buffers[operand.buffer].dtype,
                tuple(max(0, sym.evaluate(operand.shape[axis], self.sizes)) for axis in order),
                operand.tensor,
                () if operand.layout == "linear" else tuple(np.argsort(order).tolist()),
            )
        return list(found.values())

    def _buffer(self, number: int) -> StepTensor:
        plan = self.store.plan
        buffer, role = plan.buffers[number], self._role(number)
        count = max(0, sym.evaluate(buffer.count, self.sizes))
        dims = [sym.upper_bound(dim) for dim in buffer.shape or ()]
        shape = tuple(max(0, sym.evaluate(dim, self.sizes)) for dim in dims)
        if buffer.shape is None or math.prod(shape) != count:
            shape = (count,)
        if buffer.place in (Place.STATE, Place.COUNTERS, Place.ALARM):
            role = "state"
        elif role == "output" and buffer.shape is None and any(b.shape for b in plan.buffers):
            role = "workspace"
        return StepTensor(number, buffer_name(plan, number), role, buffer.dtype, shape)
