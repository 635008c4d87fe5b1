"""One export of Dynamo's graph. It serves all the sizes that its trace holds for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from glassrt.api.pytorch.dynamo_graph import DynamoGraph, Kind
from glassrt.api.pytorch.layouts import Storing
from glassrt.api.pytorch.results import without_gradients
from glassrt.compiler.frontend.pytorch import exporter
from glassrt.support.errors import UnsupportedError


class ExportedGraph:
    def __init__(self, graph: DynamoGraph, args: Sequence[Any], fixed: Mapping[int, Any]) -> None:
        """`fixed` has the numbers that become constants, by their position among the arguments."""
        self.graph, self.fixed = graph, fixed
        self.inputs = {  # by position too, with the weights first
            at: _storing(args[at])
            for at, argument in sorted(enumerate(graph.arguments), key=lambda x: not x[1].is_weight)
            if argument.kind not in (Kind.AXIS, Kind.UNUSED) and at not in fixed
        }
        self.outputs = graph.output_storings(graph.symbol_values(args))
        self.mutated: list[int] = []
        self.translation = self._translate(args)
        # The exporter leaves out what a graph writes to its inputs, but says which those are.
        if names := self.translation.mutated_inputs:
            self.mutated = sorted(int(name.removeprefix("input_")) for name in names)
            self.translation = self._translate(args)

    def name_of(self, position: int) -> str:
        return self.graph.arguments[position].name

    def stored(self, given: Any, position: int) -> torch.Tensor:
        """An argument as the engine takes it."""
        if isinstance(given, int):
            return torch.empty(given, 0, device="cpu")
        return self.inputs[position].stored(given.resolve_conj().resolve_neg())

    def serves(self, args: Sequence[Any], fixed: Mapping[int, Any]) -> bool:
        shapes = (self.stored(args[at], at).shape for at in self.inputs)
        return repr(fixed) == repr(self.fixed) and self.translation.conditions.hold_for(shapes)

    def require_separate(self, args: Sequence[Any], others: Collection[int]) -> None:
        """The export took its inputs for separate tensors."""
        for at in self.mutated:
            for other in others:
                if other != at and _overlap(args[at], args[other]):
                    raise UnsupportedError(
                        f'the graph changes "{self.name_of(at)}" in place, and reads '
                        f'"{self.name_of(other)}" from the same memory; pass a clone of one'
                    )

    def write_back(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        for at, new in zip(self.mutated, outputs[len(self.outputs) :]):
            tracked = args[at].grad_fn is not None and torch.is_grad_enabled()
            new = without_gradients([new])[0] if tracked else new
            with torch.set_grad_enabled(tracked):
                args[at].copy_(self.inputs[at].restored(new))

    def _translate(self, args: Sequence[Any]) -> exporter.Translation:
        module = self.graph.exportable(self.inputs, self.fixed, self.outputs, self.mutated)
        # Only shapes matter, and the export would take note of tensors that share memory.
        examples = [
            _stand_in(self.stored(args[at], at), self.graph.arguments[at].is_weight)
            for at in self.inputs
        ]
        dynamic = [
            dict.fromkeys(self._dynamic_axes(at), torch.export.Dim.AUTO) for at in self.inputs
        ]
        program = exporter.trace(module, examples, {}, dynamic if any(dynamic) else None)
        outputs = [f"output.{n}" for n in range(len(program.graph_signature.user_outputs))]
        return exporter.translate(program, list(map(self.name_of, self.inputs)), outputs)

    def _dynamic_axes(self, position: int) -> list[int]:
        argument = self.graph.arguments[position]
        if argument.layout is None:
            return [0] if argument.kind is Kind.INTEGER else []
        order = self.inputs[position].order or range(len(argument.layout.shape))
        return [at for at, axis in enumerate(order) if argument.layout.shape[axis].free_symbols]


def _stand_in(x: torch.Tensor, is_weight: bool) -> torch.Tensor:
    if is_weight and x.is_contiguous():  # a second set may not fit the GPU
        return x.detach()
    with torch.inference_mode(False):
        return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _storing(given: Any) -> Storing:
    if isinstance(given, torch.Tensor):
        return Storing.of(given.shape, given.stride(), given.is_complex())
    return Storing()


def _overlap(a: torch.Tensor, b: Any) -> bool:
    if not (isinstance(b, torch.Tensor) and torch._C._is_alias_of(a, b) and a.numel() * b.numel()):
        return False
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def _extent(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.storage_offset() * x.itemsize, (x.storage_offset() + last + 1) * x.itemsize
