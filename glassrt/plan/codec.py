"""A plan to and from JSON. Decoding makes only the listed classes, and runs nothing."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from glassrt import dtypes
from glassrt.plan import plan as plans
from glassrt.plan import signature
from glassrt.plan.recipes import Recipe
from glassrt.symbolic import Atom, Expr, Source, Symbol
from glassrt.symbolic.expr import OPERATIONS

_CLASSES = {
    cls.__name__: cls
    for module in (plans, signature)
    for cls in (*vars(module).values(), Recipe)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
}


class Encoder:
    """Arrays and cubins are kept aside, and atoms are listed once."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.atoms: list[Any] = []
        self._atom_numbers: dict[Atom, int] = {}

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
        if isinstance(item, bytes | np.ndarray):
            is_bytes = isinstance(item, bytes)
            self.arrays.append(np.frombuffer(item, np.uint8) if isinstance(item, bytes) else item)
            return {"bytes" if is_bytes else "array": len(self.arrays) - 1}
        if isinstance(item, np.generic):
            return self.encode(item.item())
        fields = {f.name: self.encode(getattr(item, f.name)) for f in dataclasses.fields(item)}
        return {type(item).__name__: fields}

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atom_numbers:
            if isinstance(atom, Symbol):
                parts = [atom.name, atom.source.value, atom.low, atom.high, atom.hint]
            else:
                parts = list(atom.args)
            entry = [atom.kind, *self.encode(parts)]
            self._atom_numbers[atom] = len(self.atoms)
            self.atoms.append(entry)
        return self._atom_numbers[atom]


class Decoder:
    def __init__(self, atoms: list[Any], arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._atoms: list[Atom] = []
        for kind, *encoded in atoms:
            parts = self.decode(encoded)
            if kind == "symbol":
                self._atoms.append(Symbol(parts[0], Source(parts[1]), *parts[2:]))
            elif kind in OPERATIONS:
                self._atoms.append(Atom(kind, tuple(parts)))
            else:
                raise ValueError(f"unknown operation {kind!r}")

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
                return Expr({tuple(self._atoms[n] for n in atoms): c for c, *atoms in body})
            case "dtype":
                return dtypes.by_name(body)
            case "bytes":
                return self._arrays[body].tobytes()
            case "array":
                return self._arrays[body]
        return _CLASSES[tag](**{name: self.decode(part) for name, part in body.items()})
