"""How a packed weight is made from the model's named weights.

An engine file stores each weight once, as the model had it, and loading replays the recipes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType


@dataclass(frozen=True, eq=False)
class Recipe:
    action: str  # "weight", "literal", or one of ACTIONS
    dtype: DType
    settings: dict[str, Any] = field(default_factory=dict)
    operands: tuple[Recipe, ...] = ()
    data: np.ndarray | None = None  # of a literal


def _slice(x: np.ndarray, starts: list[int], steps: list[int], shape: list[int]) -> np.ndarray:
    return x[tuple(slice(a, None, s) for a, s in zip(starts, steps))][tuple(map(slice, shape))]


def _arithmetic(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *xs: function(*(x.astype(dtypes.compute_type(x.dtype), copy=False) for x in xs))


# Each action with the op attributes that it takes.
ACTIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "reshape": (lambda x, shape: x.reshape(shape), ("shape",)),
    "transpose": (lambda x, perm: x.transpose(perm), ("perm",)),
    "slice": (_slice, ("starts", "steps", "shape")),
    "concat": (lambda *xs, axis: np.concatenate(xs, axis), ("axis",)),
    "pad": (
        lambda x, before, after, fill: np.pad(x, list(zip(before, after)), constant_values=fill),
        ("before", "after", "fill"),
    ),
    "cast": (lambda x: x, ()),
    "add": (_arithmetic(np.add), ()),
    "sub": (_arithmetic(np.subtract), ()),
    "mul": (_arithmetic(np.multiply), ()),
}


def named(name: str, dtype: DType) -> Recipe:
    return Recipe("weight", dtype, {"name": name})


def literal(array: np.ndarray) -> Recipe:
    return Recipe("literal", array.dtype, data=array)


def derive(
    action: str,
    attributes: Mapping[str, Any],
    dtype: DType,
    operands: Sequence[tuple[Recipe | None, np.ndarray]],
) -> Recipe | None:
    """The recipe of a folded op's result, or None if the result has to be stored as it is."""
    if action not in ACTIONS or dtypes.is_narrow(dtype) or not any(r for r, _ in operands):
        return None
    settings = {name: attributes[name] for name in ACTIONS[action][1]}
    return Recipe(action, dtype, settings, tuple(r or literal(array) for r, array in operands))


def pack(recipe: Recipe, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    if recipe.data is not None:
        return recipe.data
    if recipe.action == "weight":
        return weights[recipe.settings["name"]]
    operands = [pack(operand, weights) for operand in recipe.operands]
    with np.errstate(all="ignore"):
        result = ACTIONS[recipe.action][0](*operands, **recipe.settings)
        return np.asarray(result).astype(recipe.dtype, copy=False)
