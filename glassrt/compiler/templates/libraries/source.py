"""What all candidates that call a library share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec

from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.generate import generate
from glassrt.compiler.codegen.template import Sizes, Tactic, Template
from glassrt.compiler.codegen.writer import MAX_32BIT_EXTENT, Scratch, State
from glassrt.compiler.fusion.narrowing import narrowings_of
from glassrt.compiler.templates.libraries.finishing import SUMS, DutyTemplate, FinishingTemplate
from glassrt.compiler.templates.libraries.layouts import Layouts, Strided
from glassrt.ir.graph import on_device
from glassrt.plan.library_calls import LibraryCall
from glassrt.plan.plan import Argument, HostCall, TensorMap, aligned
from glassrt.runtime.libraries.calls import version_of

WORKSPACE_BYTES = 32 << 20  # as cuBLAS recommends for Hopper
# The operands, with None for one that is left out, and then the result.
Tensors = tuple[Strided | None, ...]


@dataclass(frozen=True)
class LibraryTactic(Tactic):
    """It serves only the sizes that it was timed at, so that no run has to ask a heuristic."""

    portable = False
    call: LibraryCall
    tensors: Tensors  # so that steps share a choice only if theirs lie alike
    finishes: bool  # whether the library writes the group's result
    sizes: Sizes = field(compare=False)

    def __str__(self) -> str:
        return str(self.call) if self.finishes else f"{self.call}, then the epilogue"


class LibrarySource:
    tactic_type: ClassVar[type[Tactic]] = LibraryTactic
    call_type: ClassVar[type[LibraryCall]]
    algorithms: ClassVar[int] = 3

    def __init__(self, template: Template) -> None:
        self.template, self.group = template, template.group

    def call_at(self, layouts: Layouts) -> tuple[LibraryCall, Tensors] | None:
        """A result without a value goes to the workspace, for a kernel to finish."""
        raise NotImplementedError

    def tactics(self, sizes: Sizes) -> list[LibraryTactic]:
        group, template = self.group, self.template
        if on_device(*(x.expr for node in group.nodes for x in node.symbols)):
            return []
        layouts = Layouts(template, sizes)
        counts = layouts.fixed([x.size for x in (group.root.output, *group.reads, *group.stores)])
        if not all(0 < count < MAX_32BIT_EXTENT for count in counts):
            return []
        if narrowings_of(group, template.precision).operands:
            return []
        if (found := self.call_at(layouts)) is None:
            return []
        call, tensors = found
        finishes = tensors[-1] is not None and tensors[-1].value is not None
        calls = (msgspec.structs.replace(call, algorithm=n) for n in range(self.algorithms))
        return [LibraryTactic(each, tensors, finishes, sizes) for each in calls]

    def leads(self, sizes: Sizes) -> bool:
        return False

    def candidate(self, tactic: LibraryTactic, state: State) -> Candidate:
        """Raises a LibraryError if the library is not installed."""
        call = msgspec.structs.replace(tactic.call, version=version_of(tactic.call.library))
        layouts, template = Layouts(self.template, tactic.sizes), self.template
        found = self.call_at(layouts)  # the tactic may be an equal step's
        assert found is not None
        tensors = found[1]
        result = tensors[-1]
        assert result is not None

        candidate = Candidate(tactic)
        if not tactic.finishes or state.duty_of(self.group):
            kind = DutyTemplate if tactic.finishes else FinishingTemplate
            after = kind(self.group, template.precision, template.hardware)
            candidate = generate(after, tactic, state, wide=False)
        candidate.guard += layouts.guard

        itemsize = SUMS.dtype.itemsize
        sums = 0 if tactic.finishes else aligned(math.prod(result.shape) * itemsize) // itemsize
        room = WORKSPACE_BYTES // itemsize
        workspace = candidate.buffer(SUMS)
        candidate.buffers[workspace] = Scratch(SUMS.kind, SUMS.dtype, sums + room)

        def argument(x: Strided) -> TensorMap:
            buffer = workspace if x.value is None else candidate.buffer(x.value)
            return TensorMap(buffer, x.offset, x.shape, x.strides)

        arguments: list[Argument] = [argument(x) if x else None for x in tensors]
        arguments.append(TensorMap(workspace, sums, (room,), (1,)))
        candidate.launches.insert(0, HostCall(call.code, arguments))
        return candidate
