"""Gives the model's inputs symbolic shapes. Dim names in the file are only hints."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.model_file import numpy_dtype
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.plan.options import Profile
from glassrt.plan.signature import TensorSpec
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import BuildError, ModelError, UnsupportedError
from glassrt.symbolic import Dim, Source, Symbol

_PLACEHOLDER_NAMES = {"", "?", "none", "-1", "unk", "unknown", "dynamic"}
_TYPICAL = re.compile(r"typical=([0-9]{1,12})")
_LONGEST_NAMED_FORMULA = 400
_OPERATORS: dict[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sym.floordiv,
}


class ElementSymbol(Symbol):
    """One element of a small integer input."""

    def __init__(self, key: str, input_name: str, position: int) -> None:
        super().__init__(key, Source.VALUE, None, None, hint=1)
        self.input = input_name
        self.position = position


@dataclass(frozen=True)
class Declared:
    """An input or output as the file has it: each dim is a size or a name."""

    name: str
    dtype: DType
    dims: tuple[int | str, ...] | None
    typical: tuple[tuple[str, int], ...] = ()  # by dim name, as our export from PyTorch notes them

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> Declared:
        kind = info.type.WhichOneof("value")
        if kind != "tensor_type":
            what = (kind or "untyped").removesuffix("_type")
            raise UnsupportedError(f'"{info.name}" is {what}; inputs and outputs must be tensors')
        tensor = info.type.tensor_type
        dims = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
            for d in tensor.shape.dim
        )
        noted = ((d.dim_param, _TYPICAL.fullmatch(d.denotation)) for d in tensor.shape.dim)
        return cls(
            info.name,
            numpy_dtype(tensor.elem_type),
            dims if tensor.HasField("shape") else None,
            tuple((name, int(match[1])) for name, match in noted if match),
        )


def declared_inputs(graph: onnx.GraphProto) -> list[Declared]:
    weights = {t.name for t in graph.initializer} | {
        t.values.name for t in graph.sparse_initializer
    }
    inputs: dict[str, Declared] = {}
    for declared in (Declared.of(info) for info in graph.input if info.name not in weights):
        if inputs.setdefault(declared.name, declared) != declared:
            raise ModelError(f'two different inputs are both named "{declared.name}"')
    return list(inputs.values())


def guessed_size(name: str, axis: int, rank: int) -> int:
    """What a dim with no profile is tuned for."""
    if axis == 0 or "batch" in name.lower():
        return 1
    if rank >= 4 and axis >= 2 and not re.search("seq|past|len", name.lower()):
        return 224 if rank == 4 else 64
    return 128


def io_dtype(name: str, own: DType, chosen: Mapping[str, str]) -> DType:
    if name in chosen and not dtypes.is_float(own):
        raise BuildError(f'"{name}" is {own}; io_dtypes can change only floating-point tensors')
    return dtypes.by_name(chosen[name]) if name in chosen else own


def check_shape_names(inputs: list[Declared], profiles: Mapping[str, Profile]) -> None:
    names = [declared.name for declared in inputs]
    for name in profiles:
        if name not in names:
            raise BuildError(f'a shape was given for "{name}", but the inputs are {names}')


def symbolic_inputs(inputs: list[Declared], profiles: Mapping[str, Profile]) -> list[TensorSpec]:
    table = _DimTable()
    shapes: dict[str, list[Dim]] = {}
    axes = []
    for declared in inputs:
        profile = profiles.get(declared.name)
        dims = _checked_dims(declared, profile)
        shapes[declared.name] = [0] * len(dims)
        points = list(zip(*profile)) if profile else [None] * len(dims)
        axes += [(declared.name, axis, dim, points[axis]) for axis, dim in enumerate(dims)]
    # Plain names come before expressions over them, and those with a profile first of all.
    axes.sort(key=lambda axis: (not str(axis[2]).isidentifier(), axis[3] is None))
    typical = dict(entry for declared in inputs for entry in declared.typical)
    for name, axis, dim, sizes in axes:
        guess = typical.get(str(dim)) or guessed_size(str(dim), axis, len(shapes[name]))
        shapes[name][axis] = table.dim(dim, f"{name}_{axis}", sizes, guess)
    return [
        TensorSpec(d.name, d.dtype, tuple(shapes[d.name]), *profiles.get(d.name, (None,) * 3)[::2])
        for d in inputs
    ]


def _checked_dims(declared: Declared, profile: Profile | None) -> tuple[int | str, ...]:
    if declared.dims is None:
        if profile is None:
            needed = SpecializationNeeded(shapes=True)
            needed.reason = f'the model does not give the rank of "{declared.name}"'
            raise needed
        return ("",) * len(profile.opt)
    for shape in profile or ():
        same_rank = len(shape) == len(declared.dims)
        if not same_rank or any(
            isinstance(d, int) and d != n for d, n in zip(declared.dims, shape)
        ):
            raise BuildError(
                f'the shape {list(shape)} was given for "{declared.name}", '
                f"but the model has {list(declared.dims)}"
            )
    return declared.dims


class _DimTable:
    def __init__(self) -> None:
        self.by_name: dict[str, Dim] = {}
        self.keys: set[str] = set()

    def dim(self, declared: int | str, fallback: str, sizes: Any, guess: int) -> Dim:
        """`sizes` is the profile's low, opt and high, if there is one."""
        if isinstance(declared, int):
            return declared
        named = declared.strip().lower() not in _PLACEHOLDER_NAMES
        known = self.by_name.get(declared, self._expression(declared)) if named else None
        if known is not None and (sizes is None or self._points(known) == tuple(sizes)):
            return known
        if sizes is not None and sizes[0] == sizes[2]:
            dim: Dim = sizes[0]
        else:
            key = re.sub(r"\W", "_", declared if named else fallback, flags=re.ASCII)
            while key in self.keys or not key.isidentifier():
                key = f"_{key}"
            self.keys.add(key)
            low, typical, high = sizes or (0, guess, None)
            dim = sym.symbol(key, Source.SHAPE, low, high, typical)
        if named:
            self.by_name.setdefault(declared, dim)
        return dim

    @staticmethod
    def _points(dim: Dim) -> tuple[float, float, float]:
        return sym.span(dim)[0], sym.hint(dim), sym.span(dim)[1]

    def _expression(self, text: str) -> Dim | None:
        def visit(node: Any) -> Dim:
            if isinstance(node, ast.Name):
                return self.by_name[node.id]
            if isinstance(node, ast.Constant) and type(node.value) is int:
                return node.value
            dim = _OPERATORS[type(node.op)](visit(node.left), visit(node.right))
            if len(str(dim)) > _LONGEST_NAMED_FORMULA:  # products of sums multiply out
                raise ValueError
            return dim

        try:
            tree = ast.parse(text[:200].strip(), mode="eval").body
            dim = visit(tree) if isinstance(tree, ast.BinOp) else None
        except (SyntaxError, ValueError, KeyError, AttributeError):
            return None
        # A wrong guess at a symbolic dim is recovered from at run time; one at a number is not.
        return dim if isinstance(dim, sym.Expr) else None
