"""What a trace took for granted about its inputs' sizes. The ONNX model does not check that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

Values = dict[sympy.Symbol, sympy.Integer]


def formula(size: Any) -> sympy.Basic:
    """Of a number, or of one of PyTorch's symbolic ones."""
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def symbol_values(formulas: Iterable[sympy.Basic], sizes: Iterable[int]) -> Values:
    return {dim: sympy.Integer(size) for dim, size in zip(formulas, sizes) if dim.is_Symbol}


def user_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    """What stood for each of the caller's values in the trace."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if hasattr(spec.arg, "value") else node.meta["val"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs)
        if spec.kind.name == "USER_INPUT"
    ]


class SizeConditions:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        sizes = [n for x in user_inputs(program) if isinstance(x, torch.Tensor) for n in x.shape]
        self.dims = list(map(formula, sizes))  # of all the inputs, one after the other
        self.ranges: dict[sympy.Symbol, tuple[Any, Any]] = {}
        self.guards: list[sympy.Basic] = []
        if traced := next((n.node.shape_env for n in sizes if hasattr(n, "node")), None):
            for dim in filter(lambda dim: dim.is_Symbol, self.dims):
                bounds = traced.var_to_range[dim]
                self.ranges[dim] = bounds.lower, bounds.upper
            guards = (traced.replace(guard.expr) for guard in traced.guards)
            self.guards = [x for x in guards if x.free_symbols <= self.ranges.keys()]

    def hold_for(self, shapes: Iterable[Sequence[int]]) -> bool:
        sizes = [size for shape in shapes for size in shape]
        values = symbol_values(self.dims, sizes)
        fit = all(dim.xreplace(values) == size for dim, size in zip(self.dims, sizes))
        return fit and self.broken_by(values) is None

    def broken_by(self, values: Values) -> sympy.Basic | None:
        for symbol, (low, high) in self.ranges.items():
            if not low <= values[symbol] <= high:
                return symbol >= low if values[symbol] < low else symbol <= high
        return next((guard for guard in self.guards if not _holds(guard, values)), None)


def _holds(guard: sympy.Basic, values: Values) -> bool:
    try:
        return bool(guard.xreplace(values))
    except ZeroDivisionError:
        return False
