"""Shapes written as text, such as "N, C, 2 * H" or "..., C". They are parsed, and never run."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.support.errors import PluginError, ShapeError
from glassrt.symbolic import Dim, Shape

REST = "..."  # stands for any number of axes, which are the same wherever it appears
ANY = "_"
Bindings = dict[str, Any]  # a dim for each name, and a shape for REST

_OPERATORS: dict[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sym.floordiv,
    ast.Mod: sym.modulo,
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "ceildiv": sym.ceildiv,
    "min": sym.minimum,
    "max": sym.maximum,
}


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            tree = ast.parse(f"[{text}]", mode="eval").body
            if not isinstance(text, str) or not isinstance(tree, ast.List):
                raise SyntaxError
            self.axes = tree.elts
            names = {name for axis in self.axes if not _is_rest(axis) for name in _names(axis)}
        except (SyntaxError, ValueError, RecursionError):
            raise PluginError(
                f'cannot read {text!r} as a shape; write it like "N, C, 2 * H" or "..., C"'
            ) from None
        rests = sum(map(_is_rest, self.axes))
        if rests > 1:
            raise PluginError(f'the shape "{text}" has more than one "..."')
        self.names = (names - {ANY}) | ({REST} if rests else set())
        self.has_any = ANY in names

    @property
    def defined_names(self) -> list[str]:
        """Those that an input with this pattern gives values to, in order."""
        found = (REST if _is_rest(axis) else (_multiple(axis) or (ANY,))[0] for axis in self.axes)
        return [name for name in found if name != ANY]

    def shape(self, bindings: Bindings, any_size: Callable[[], int] = lambda: 1) -> Shape:
        dims: list[Dim] = []
        for axis in self.axes:
            dims += (
                bindings[REST]
                if _is_rest(axis)
                else [_evaluate(axis, bindings | {ANY: any_size()})]
            )
        return tuple(dims)


def bind(
    inputs: Sequence[tuple[str, Pattern, Shape]],
    attributes: Mapping[str, Any],
    require_equal: Callable[[Dim, Dim, str], Dim],
) -> Bindings:
    """The value of each name, given the inputs' shapes. Integer attributes are names too."""
    bindings: Bindings = {name: x for name, x in attributes.items() if isinstance(x, int)}
    checks = []
    for name, pattern, shape in inputs:
        problem = f'its input "{name}" does not have the shape [{pattern.text}]'
        spare = len(shape) - len(pattern.axes) + (REST in pattern.names)
        if spare < 0 or (spare and REST not in pattern.names):
            raise ShapeError(f"{problem}: it has {len(shape)} axes")
        dims = iter(shape)
        for axis in pattern.axes:
            if _is_rest(axis):
                rest = tuple(next(dims) for _ in range(spare))
                if len(bindings.setdefault(REST, rest)) != spare:
                    raise ShapeError(f'{problem}: "..." is {list(bindings[REST])}')
                for ours, first in zip(rest, bindings[REST]):
                    require_equal(ours, first, problem)
                continue
            dim = next(dims)
            if found := _multiple(axis):
                bindings.setdefault(found[0], sym.floordiv(dim, found[1]))
            if ANY not in _names(axis):
                checks.append((axis, dim, problem))
    for axis, dim, problem in checks:
        require_equal(dim, _evaluate(axis, bindings), problem)
    return bindings


def _is_rest(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is Ellipsis


def _multiple(node: ast.expr) -> tuple[str, int] | None:
    """A name and its factor, for "K" or "8 * K"."""
    match node:
        case ast.Name(name):
            return name, 1
        case ast.BinOp(ast.Constant(int(factor)), ast.Mult(), ast.Name(name)) if factor > 0:
            return name, factor
        case ast.BinOp(ast.Name(name), ast.Mult(), ast.Constant(int(factor))) if factor > 0:
            return name, factor
    return None


def _names(node: ast.expr) -> set[str]:
    """Raises SyntaxError for anything but integer arithmetic."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Constant(int()):
            return set()
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _names(left) | _names(right)
        case ast.Call(ast.Name(function), [left, right], []) if function in _FUNCTIONS:
            return _names(left) | _names(right)
    raise SyntaxError


def _evaluate(node: Any, bindings: Bindings) -> Dim:
    if isinstance(node, ast.Name):
        if node.id not in bindings:
            raise ShapeError(f'no input that the node has gives the size "{node.id}"')
        return bindings[node.id]
    if isinstance(node, ast.Constant):
        return int(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.Call):
        return _FUNCTIONS[node.func.id](*(_evaluate(x, bindings) for x in node.args))  # type: ignore[attr-defined]
    return _OPERATORS[type(node.op)](
        _evaluate(node.left, bindings), _evaluate(node.right, bindings)
    )
