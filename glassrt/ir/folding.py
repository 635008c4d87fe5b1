"""The result of an op on constants. A large one stays a formula, and takes no memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from glassrt.ir.graph import Node, Op, Role
from glassrt.plan import recipes
from glassrt.plan.actions import ACTIONS, elementwise
from glassrt.plan.lazy_array import LazyArray, lazy
from glassrt.plan.recipes import Recipe
from glassrt.support import dtypes, scratch, slabs
from glassrt.support.dtypes import DType
from glassrt.symbolic import fixed

# Up to this size, what is made from weights is computed at once.
LARGEST_EAGER = 1 << 14
_DEEPEST = 80  # well within recipes.MOST_DEPTH, and Python's stack
# Reductions that give the same result in any order. A sum does so only of integers.
_IN_ANY_ORDER = {"reduce_max": np.maximum, "reduce_min": np.minimum, "reduce_sum": np.add}


class Folded(NamedTuple):
    array: np.ndarray
    recipe: Recipe | None = None  # None if it has to be stored as it is


def evaluate_op(op: Op, arrays: Sequence[np.ndarray], types: Sequence[DType]) -> list[np.ndarray]:
    """Run an op in NumPy. Half types come out as float32."""
    if not op.moves_elements:
        arrays = [a.astype(dtypes.compute_type(a.dtype), copy=False) for a in arrays]
    with np.errstate(all="ignore"):
        results = op.evaluate(*arrays)
        if not isinstance(results, list | tuple):
            results = [results]
        return [
            result
            if result.dtype == dtype
            else result.astype(dtypes.compute_type(dtype), copy=False)
            for result, dtype in zip(map(np.asarray, results), types)
        ]


def fold(node: Node, operands: Sequence[Folded]) -> list[Folded]:
    op, types = node.op, [value.dtype for value in node.outputs]
    arrays, shape = [x.array for x in operands], fixed(node.output.shape)
    is_large = max([math.prod(shape), *(x.size for x in arrays)]) > slabs.SLAB_ELEMENTS
    is_wanted = is_large or any(x.recipe for x in operands)
    if is_wanted and (result := _by_actions(op, types[0], operands)):
        return [_settled(result)]
    if is_large and op.role is Role.POINTWISE:
        action = elementwise(lambda *parts: evaluate_op(op, parts, types)[0], widens=False)
        return [_settled(Folded(lazy(action, types[0], arrays)))]
    in_any_order = op.name != "reduce_sum" or dtypes.is_integer(types[0])
    if is_large and op.name in _IN_ANY_ORDER and in_any_order:
        results = [_reduced(op, arrays[0], shape)]
    else:
        results = evaluate_op(op, list(map(np.asarray, arrays)), types)
    with np.errstate(all="ignore"):
        results = [result.astype(dtype, copy=False) for result, dtype in zip(results, types)]
    is_held = (x.nbytes >= scratch.SMALLEST_MAPPED and op.name != "windows" for x in results)
    return [Folded(scratch.kept(x) if held else x) for x, held in zip(results, is_held)]


def _settled(result: Folded) -> Folded:
    array, recipe = result
    if recipe and (recipe.depth > _DEEPEST or recipe.paths >= recipes.MOST_PATHS):
        return Folded(np.asarray(array))
    if isinstance(array, LazyArray) and (array.size <= LARGEST_EAGER or array.depth > 2 * _DEEPEST):
        return Folded(array.whole(), recipe)
    return result


def _by_actions(op: Op, dtype: DType, operands: Sequence[Folded]) -> Folded | None:
    attributes = vars(op)
    if op.name == "gather" and (attributes["strict"] or len(operands) > 2):
        return None
    if op.name in ACTIONS:
        settings = {name: attributes[name] for name in ACTIONS[op.name].settings}
        return _act(op.name, dtype, *operands, **settings)
    if op.name == "dequantize":
        x, scale, zero = operands
        return _act("mul", dtype, _act("sub", dtype, _act("cast", dtype, x), zero), scale)
    if op.name == "quantize" and not attributes["inverse"] and dtype.itemsize <= 2:
        return _quantized(dtype, *operands)
    return None


def _quantized(dtype: DType, x: Folded, scale: Folded, zero: Folded) -> Folded:
    wide = dtypes.FLOAT32
    limits = (ml_dtypes.iinfo if dtypes.is_integer(dtype) else ml_dtypes.finfo)(dtype)
    low, high = (Folded(np.asarray(end, wide)) for end in (limits.min, limits.max))
    steps = _act("div", wide, x, scale)
    if dtypes.is_integer(dtype):
        steps = _act("add", wide, _act("round", wide, steps), zero)
        steps = _act("where", wide, _act("less", dtypes.BOOL, low, steps), steps, low)
    else:
        steps = _act("maximum", wide, steps, low)
    return _act("cast", dtype, _act("minimum", wide, steps, high))


def _act(action: str, dtype: DType, *operands: Folded, **settings: Any) -> Folded:
    array = lazy(ACTIONS[action], dtype, [x.array for x in operands], settings)
    if not any(x.recipe for x in operands):
        return Folded(array)
    parts = tuple(x.recipe or recipes.literal(x.array) for x in operands)
    return Folded(array, Recipe(action, dtype, settings, parts))


def _reduced(op: Op, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    total = np.empty(shape, dtypes.compute_type(x.dtype))
    for box, part in slabs.map_slabs(lambda box, y: (box, evaluate_op(op, [y], [x.dtype])[0]), x):
        place = tuple(slice(None) if size == 1 else own for own, size in zip(box, shape))
        is_first = all(own.start == 0 for own, size in zip(box, shape) if size == 1)
        total[place] = part if is_first else _IN_ANY_ORDER[op.name](total[place], part)
    return total
