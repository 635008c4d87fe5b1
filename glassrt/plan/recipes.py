"""How a packed weight is made from the model's named weights.

An engine file stores each weight once, as the model had it, and loading replays the recipes.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt.plan.actions import ACTIONS
from glassrt.plan.lazy_array import lazy
from glassrt.support.dtypes import DType

# These bound a reader's stack, and its work for one slab.
MOST_DEPTH = 200
MOST_PATHS = 1 << 16


@dataclass(frozen=True, eq=False)
class Recipe:
    action: str  # "weight", "literal", or one of ACTIONS
    dtype: DType
    settings: dict[str, Any] = field(default_factory=dict)
    operands: tuple[Recipe, ...] = ()
    data: np.ndarray | None = None  # of a literal

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    @functools.cached_property
    def paths(self) -> int:
        """To its weights and literals. Recipes may share their parts."""
        return sum(operand.paths for operand in self.operands) or 1


def named(name: str, dtype: DType) -> Recipe:
    return Recipe("weight", dtype, {"name": name})


def literal(array: np.ndarray) -> Recipe:
    return Recipe("literal", array.dtype, data=array)


def pack(recipe: Recipe, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Computes nothing yet: the result is a view or a LazyArray. Raises if the recipe is faulty."""
    if recipe.depth > MOST_DEPTH or recipe.paths > MOST_PATHS:
        raise ValueError("a weight's recipe is too long")
    return _pack(recipe, weights, {})


def _pack(
    recipe: Recipe, weights: Mapping[str, np.ndarray], known: dict[Recipe, np.ndarray]
) -> np.ndarray:
    if recipe.data is not None:
        return recipe.data
    if recipe.action == "weight":
        if recipe.settings["name"] not in weights:
            raise ValueError(f'the weight "{recipe.settings["name"]}" is missing')
        return weights[recipe.settings["name"]]
    if recipe not in known:
        action = ACTIONS[recipe.action]
        if recipe.settings.keys() != set(action.settings):
            raise ValueError(f"a weight's {recipe.action} has the settings {list(recipe.settings)}")
        operands = [_pack(operand, weights, known) for operand in recipe.operands]
        known[recipe] = lazy(action, recipe.dtype, operands, recipe.settings)
    return known[recipe]
