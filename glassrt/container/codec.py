"""A plan to and from JSON. Decoding makes only the listed classes, and runs nothing.

msgspec holds each field against its annotation. It has no unions of classes, so we tag those.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from glassrt.plan import account, signature, state
from glassrt.plan import plan as plans
from glassrt.plan.lazy_array import LazyArray
from glassrt.plan.recipes import Recipe
from glassrt.support import dtypes
from glassrt.symbolic import Atom, Dim, Expr, Source, Symbol
from glassrt.symbolic.expr import OPERATIONS

_CLASSES = {
    cls.__name__: cls
    for module in (plans, signature, state, account)
    for cls in (*vars(module).values(), Recipe)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
}
# In characters, written out. An atom can name the one before it twice, and so double each time.
_LONGEST_DIM = 1 << 20
_LONGEST_DIMS_TOGETHER = 1 << 26


def stored_dtype(name: str) -> dtypes.DType:
    if not re.fullmatch(r"bool|(u?int|b?float)\d\w*", name):
        raise ValueError(f"unknown element type {name!r}")
    return dtypes.by_name(name)


class Encoder:
    """Arrays and cubins are kept aside, and atoms, arrays and recipes are listed once."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.atoms: list[Any] = []
        self._atom_numbers: dict[Atom, int] = {}
        self._array_numbers: dict[int, int] = {}
        self._recipe_numbers: dict[Recipe, int] = {}

    def encode(self, item: Any) -> Any:
        if isinstance(item, plans.Place):
            return {"place": item.value}
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": str(item)}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, list):
            return [self.encode(part) for part in item]
        if isinstance(item, tuple):
            return {"tuple": self.encode(list(item))}
        if isinstance(item, dict):
            return {"dict": {key: self.encode(part) for key, part in item.items()}}
        if isinstance(item, Expr):
            return {"dim": [[c, *map(self._atom, monomial)] for monomial, c in item.terms.items()]}
        if isinstance(item, np.dtype):
            return {"dtype": item.name}
        if isinstance(item, bytes):
            self.arrays.append(np.frombuffer(item, np.uint8))
            return {"bytes": len(self.arrays) - 1}
        if isinstance(item, np.ndarray | LazyArray):
            if self._array_numbers.setdefault(id(item), len(self.arrays)) == len(self.arrays):
                self.arrays.append(typing.cast(np.ndarray, item))
            return {"array": self._array_numbers[id(item)]}
        if isinstance(item, Recipe) and item in self._recipe_numbers:
            return {"recipe": self._recipe_numbers[item]}
        if isinstance(item, np.generic):
            return self.encode(item.item())
        fields = {f.name: self.encode(getattr(item, f.name)) for f in dataclasses.fields(item)}
        if isinstance(item, Recipe):
            self._recipe_numbers[item] = len(self._recipe_numbers)
        return {type(item).__name__: fields}

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atom_numbers:
            for part in atom.parts_in_order(self._atom_numbers.__contains__):
                self._atom(part)
            if isinstance(atom, Symbol):
                parts = [atom.name, atom.source.value, atom.low, atom.high, atom.hint]
            else:
                parts = list(atom.args)
            entry = [atom.kind, *self.encode(parts)]
            self._atom_numbers[atom] = len(self.atoms)
            self.atoms.append(entry)
        return self._atom_numbers[atom]


class Decoder:
    def __init__(
        self, atoms: list[Any], arrays: list[np.ndarray], classes: Mapping[str, Any] = {}
    ) -> None:
        self._classes = {**_CLASSES, **classes}
        self._arrays = dict(enumerate(arrays))
        self._recipes: dict[int, Recipe] = {}  # numbered as each is complete
        self._atoms: dict[int, Atom] = {}
        self._lengths: dict[int, int] = {}  # of atoms, with the bounds of their symbols
        self._characters = 0
        for number, (kind, *encoded) in enumerate(atoms):
            before = self._characters
            atom = self._atoms[number] = _atom_from(kind, self.decode(encoded))
            written = self._characters - before
            self._lengths[number] = max(len(atom.key), 0 if atom.is_abridged else written)

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self.decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        ((tag, body),) = item.items()
        match tag:
            case "place":
                return plans.Place(body)
            case "float":
                return float(body)
            case "tuple":
                return tuple(self.decode(body))
            case "dict":
                return {key: self.decode(part) for key, part in body.items()}
            case "dim":
                return self._dim(body)
            case "dtype":
                return stored_dtype(body)
            case "bytes":  # taken out, so that none is copied twice
                return self._arrays.pop(body).tobytes()
            case "array":
                return self._arrays[body]
            case "recipe":
                return self._recipes[body]
        made = self._classes[tag](**{name: self.decode(part) for name, part in body.items()})
        cls: type = type(made)
        msgspec.convert(vars(made), _fields_of(cls))
        if isinstance(made, Recipe):
            self._recipes[len(self._recipes)] = made
        return made

    def _dim(self, terms: list[Any]) -> Expr:
        length = sum(1 + self._lengths[n] for _, *atoms in terms for n in atoms)
        self._characters += length
        if length > _LONGEST_DIM or self._characters > _LONGEST_DIMS_TOGETHER:
            raise ValueError("the formulas of its dims are too long")
        if not length or not all(isinstance(coefficient, int) for coefficient, *_ in terms):
            raise ValueError("a dim is not a polynomial")
        return Expr({tuple(self._atoms[n] for n in atoms): c for c, *atoms in terms})


def _atom_from(kind: str, parts: list[Any]) -> Atom:
    if kind == "symbol":
        hint = tuple[str, Source, int | None, Dim | None, int]
        return Symbol(*msgspec.convert(parts, _checkable(hint)))
    if kind not in OPERATIONS or (kind in ("wrap", "round") and parts[-1] not in (24, 32, 53, 64)):
        raise ValueError(f"a dim has an unknown kind of {kind!r}")
    OPERATIONS[kind](*[1] * len(parts))  # raises if it takes more or fewer
    return Atom(kind, msgspec.convert(parts, _checkable(tuple[Dim, ...])))


@functools.cache
def _fields_of(cls: Any) -> Any:
    hints = {name: _checkable(hint) for name, hint in typing.get_type_hints(cls).items()}
    return typing.TypedDict(cls.__name__, hints)  # type: ignore[operator]


@functools.cache
def _checkable(hint: Any) -> Any:
    """What was tagged is made already, so an abstract class has msgspec check only its class."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    is_union = origin in (typing.Union, types.UnionType)
    members = arguments if is_union else (hint,)
    if any(member in (Expr, plans.Place) or dataclasses.is_dataclass(member) for member in members):
        one_of = abc.ABCMeta(" or ".join(member.__name__ for member in members), (), {})
        for member in members:
            one_of.register(member)
        return one_of
    if is_union or origin in (list, tuple, dict):
        container: Any = typing.Union if is_union else origin
        return container[tuple(map(_checkable, arguments))]
    return hint
