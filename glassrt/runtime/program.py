"""A compiled model. It is shared; each context runs it through an executor of its own."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from glassrt.plan import recipes
from glassrt.plan.plan import KernelStep, Plan, aligned, walk
from glassrt.plan.precisions import Narrowing
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.source import SourceModel
from glassrt.runtime.commands import HostCode
from glassrt.runtime.device import Allocator, Arena, Device
from glassrt.runtime.generator import Generator
from glassrt.runtime.libraries.calls import ready_calls
from glassrt.runtime.state import StateMemory
from glassrt.runtime.streaming.budget import Budget, place_within
from glassrt.runtime.streaming.placement import Placement, Placer
from glassrt.runtime.target import RunTarget, gpu_architecture
from glassrt.support import progress
from glassrt.support.errors import DeviceError, InputError, notice
from glassrt.support.slabs import slabs_of_all

Shapes = dict[str, tuple[int, ...]]

_MOST_QUEUED_SLABS = 16  # the driver may keep a copy of each until the stream has taken it


class OutOfRoom(Exception):
    """A size that only the data decides outgrew its capacity. The run can be repeated with more."""

    def __init__(self, capacity: str, needed: int) -> None:
        self.capacity = capacity
        self.needed = needed


class Overflow(InputError):
    """A value that the builder chose to narrow did not fit. `run` widens it, where it can."""

    def __init__(
        self,
        narrowing: Narrowing,
        why_not_widened: str = "A launch cannot widen it, as `run` on these inputs does",
    ) -> None:
        super().__init__(narrowing, why_not_widened)
        self.narrowing = narrowing

    def __str__(self) -> str:
        return (
            f"{self.narrowing}. {self.args[1]}. Build with samples like these inputs, with that "
            "node's precision set to fp32, or in bf16."
        )


@dataclass
class ArenaSlot:
    """Holds the arena of one context, or of several that never run together."""

    arena: Arena | None = None


@dataclass(frozen=True)
class RunSettings:
    graphs: bool = True
    nvtx: bool = False
    slot: ArenaSlot = field(default_factory=ArenaSlot)
    debug: bool = False
    reproducer_dir: Path | None = None
    memory_limit: int | None = None
    state: StateMemory | None = None  # the context's, if the engine has state
    alarm: bool = False  # whether kernels report faults into pinned memory too
    generator: Generator = field(default_factory=lambda: Generator(0))  # a context has its own


class Executor(Protocol):
    """Arrays are NumPy's or, on a GPU, DeviceViews; they come in the signature's order."""

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]: ...

    def bind(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Sizes
    ) -> Callable[[int], None]:
        """A function that launches on a stream."""

    def result_sizes(self) -> Sizes:
        """Waits for the last launch, raises its fault if it had one, and adds the device dims."""

    def time(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> list[float]: ...

    def time_steps(self, inputs: Sequence[Any], sizes: Sizes, runs: int) -> dict[str, float]: ...

    def close(self) -> None: ...


class Program(Protocol):
    signature: Signature

    def executor(self, settings: RunSettings) -> Executor: ...

    def close(self) -> None: ...


class LoadedPlan:
    """A plan's weights and kernels, on a device."""

    def __init__(
        self,
        plan: Plan,
        weights: Mapping[str, np.ndarray],
        device: Device,
        host_code: Mapping[tuple[str, str], HostCode],
        allocator: Allocator | None = None,
    ) -> None:
        memory = allocator or device
        self.functions: list[Any] = []
        allocations: list[int] = []
        self.close = weakref.finalize(self, _release, device, memory, allocations, self.functions)
        self.close.atexit = False
        sizes = {b.position: b.nbytes({}) for b in plan.buffers if b.place == "weight"}
        offsets = np.cumsum([0] + [aligned(sizes[i]) for i in range(len(plan.weights))]).tolist()
        self.device = device
        try:
            allocations.append(memory.allocate(offsets[-1]))
            self.weights = [allocations[0] + offset for offset in offsets[:-1]]
            self.functions.extend(map(device.load, plan.kernels))
            self.upload(plan, weights)
            self.host_code = {**host_code, **ready_calls(plan, device)}
        except BaseException:
            self.close()  # now, since the traceback keeps this object alive
            raise

    def upload(self, plan: Plan, weights: Mapping[str, np.ndarray]) -> None:
        """In slabs, so that the host never holds a packed weight."""
        packed = [recipes.pack(recipe, weights) for recipe in plan.weights]
        with progress.counting_bytes("Uploading weights", sum(x.nbytes for x in packed)):
            for count, (address, slab) in enumerate(slabs_of_all(packed, self.weights), 1):
                self.device.upload(address, slab)
                if count % _MOST_QUEUED_SLABS == 0:
                    self.device.execute([])
        self.device.execute([])


def _release(
    device: Device, memory: Allocator, allocations: list[int], functions: list[Any]
) -> None:
    for address in allocations:
        memory.free(address)
    for function in functions:
        device.unload(function)
    device.close()


class PlanProgram:
    def __init__(
        self, plan: Plan, source: SourceModel, target: RunTarget, memory_limit: int | None = None
    ) -> None:
        self.plan = plan
        self.memory_limit = memory_limit
        self.signature = plan.signature
        self._source = source
        self._target = target
        self._loaded: LoadedPlan | None = None
        self._lock = threading.Lock()
        typical, largest = plan.signature.typical_sizes(), plan.signature.largest_sizes()
        self.placement = self._place(typical)
        if largest != typical:
            self._place(largest)
        if target.name == "cuda":
            self._load()
        if not self.has_conditional_nodes() and any(step.blocks for step in plan.steps):
            notice(
                "this driver has no conditional nodes (they came with CUDA 12.4), so the host "
                "reads each condition of an If or a Loop, between several graph launches"
            )

    def executor(self, settings: RunSettings) -> Executor:
        loaded = self._load()
        settings = dataclasses.replace(settings, memory_limit=self.memory_limit)
        if self._target.name == "emulator":
            from glassrt.runtime.executor import PlanExecutor

            return PlanExecutor(self.plan, loaded, self._new_device(), settings)
        from glassrt.runtime.cuda.executor import CudaExecutor

        return CudaExecutor(self.plan, loaded, self._target.device, settings)

    def take_weights(self, plan: Plan, source: SourceModel) -> bool:
        """Overwrites the weights where they lie, if the other plan differs in nothing else."""
        if dataclasses.replace(plan, weights=self.plan.weights) != self.plan:
            return False
        self.plan.weights, self._source = plan.weights, source
        if self._loaded is not None:
            self._loaded.device.wait_for_all_streams()
            self._loaded.upload(plan, source.weights)
        return True

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.close()

    def host_code(self) -> dict[tuple[str, str], HostCode]:
        """By step. It comes from the plugins that the caller gave, never from the engine's file."""
        return {
            (step.name, call.code): self._target.host_code(step, call.code)
            for step in walk(self.plan.steps)
            if isinstance(step, KernelStep) and step.plugin
            for call in step.host_calls
        }

    def gpu_number(self) -> int | None:
        """None on the emulator. It is an error if the plan does not fit this machine's GPU."""
        if self._target.name == "emulator":
            return None
        advice = "Save it, and load it with target='auto' to rebuild it for this machine."
        built_for = f"this engine was built for sm_{self.plan.architecture}"
        try:
            here = gpu_architecture(self._target.device)
        except DeviceError as error:
            raise DeviceError(f"{built_for}, and {error}. {advice}") from None
        if here != self.plan.architecture:
            raise DeviceError(f"{built_for}, but the GPU is sm_{here}. {advice}")
        return self._target.device

    def _place(self, sizes: Sizes) -> Placement | None:
        """Raises if nothing fits the memory limit. None if there is no need to stream."""
        if self.memory_limit is None:
            return None
        budget = Budget.under_limit(self.plan, self.memory_limit)
        if self.plan.arena_layout(sizes)[1] <= budget.room:
            return None
        guessed = any(symbol.high is None for symbol in self.signature.shape_symbols)
        if guessed and budget.room >= 0:  # the sizes that come may well be smaller
            return Placer(self.plan, sizes, staged=False).place(budget.room)
        return place_within(self.plan, sizes, budget, staged=False)

    def has_conditional_nodes(self) -> bool:
        if self._target.name != "cuda":
            return True
        from glassrt.runtime.cuda.driver import has_conditional_nodes

        return has_conditional_nodes(self._target.device)

    def _load(self) -> LoadedPlan:
        with self._lock:
            if self._loaded is None:
                host_code, weights = self.host_code(), self._source.weights
                self._loaded = LoadedPlan(
                    self.plan, weights, self._new_device(), host_code, self._target.allocator
                )
            return self._loaded

    def _new_device(self) -> Device:
        if (gpu := self.gpu_number()) is None:
            return self._target.emulator()
        from glassrt.runtime.cuda.device import CudaDevice

        return CudaDevice(gpu)
