"""Recipes give what NumPy gives, however they are cut into slabs."""

import numpy as np
import pytest

from glassrt.container.codec import Decoder, Encoder
from glassrt.plan import recipes
from glassrt.plan.recipes import Recipe
from glassrt.support import dtypes, scratch, slabs
from tests.support.marks import thorough


def random_step(rng, recipe, x):
    """A recipe that is one action longer, with its result by NumPy."""

    def then(action, result, *others, **settings):
        return Recipe(action, result.dtype, settings, (recipe, *others)), result

    axis = int(rng.integers(x.ndim))
    match rng.choice(["reshape", "transpose", "slice", "concat", "pad", "gather", "sub", "cast"]):
        case "reshape":
            shape, left = [], x.size
            for _ in range(rng.integers(4)):
                shape.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
                left //= shape[-1]
            return then("reshape", x.reshape(*shape, left), shape=(*shape, left))
        case "transpose":
            perm = tuple(rng.permutation(x.ndim).tolist())
            return then("transpose", x.transpose(perm), perm=perm)
        case "slice":
            steps = tuple(rng.choice([1, 1, 2, 3, -1, -2], x.ndim).tolist())
            starts = tuple(int(rng.integers(min(n, 3))) for n in x.shape)
            starts = tuple(a if s > 0 else n - 1 - a for a, s, n in zip(starts, steps, x.shape))
            part = x[tuple(slice(a, None, s) for a, s in zip(starts, steps))]
            return then("slice", part, starts=starts, steps=steps, shape=part.shape)
        case "concat":
            other = Recipe("neg", x.dtype, {}, (recipe,))
            return then("concat", np.concatenate([x, -x], axis), other, axis=axis)
        case "pad":
            before, after = (tuple(rng.integers(2, size=x.ndim).tolist()) for _ in range(2))
            result = np.pad(x, list(zip(before, after)), constant_values=7)
            if x.shape[axis] > 1 and not before[axis]:  # a negative amount crops
                result, before = (
                    np.delete(result, 0, axis),
                    (*before[:axis], -1, *before[axis + 1 :]),
                )
            return then("pad", result, before=before, after=after, fill=7)
        case "gather":
            index = rng.integers(-1, x.shape[axis] + 1, (3, 2)[: rng.integers(x.ndim == 1, 3)])
            framed = np.pad(x, [(1, 1) if a == axis else (0, 0) for a in range(x.ndim)])
            result = framed.take(index + 1, axis)
            return then("gather", result, recipes.literal(np.asarray(index)), axis=axis)
        case "sub":
            shape = [n if rng.random() < 0.5 else 1 for n in x.shape]
            other = rng.integers(9, size=shape).astype(x.dtype)
            return then("sub", x - other, recipes.literal(other))
    return then("cast", x.astype(rng.choice([np.float16, np.float32, np.int16])))


@pytest.mark.parametrize("chains", [300, thorough(3000)])
def test_random_recipes_in_small_slabs(chains, monkeypatch):
    monkeypatch.setattr(scratch, "SMALLEST_MAPPED", 64)
    monkeypatch.setattr(slabs, "in_threads", map)
    rng = np.random.default_rng(0)
    for _ in range(chains):
        monkeypatch.setattr(slabs, "SLAB_ELEMENTS", int(rng.choice([5, 24, 100, 1000])))
        weight = rng.integers(-99, 99, (4, 6, 18)[rng.integers(3) :]).astype(np.float32)
        recipe, expected = recipes.named("w", weight.dtype), weight
        for _ in range(rng.integers(1, 7)):
            if expected.size < 2000:
                recipe, expected = random_step(rng, recipe, expected)
        made = recipes.pack(recipe, {"w": weight})
        assert (made.dtype, made.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(np.concatenate([*slabs.slabs(made)]), expected.ravel())
        placed = np.empty(expected.size, expected.dtype)
        for address, slab in slabs.slabs_of_all([made], [64]):
            placed[(address - 64) // slab.itemsize :][: slab.size] = slab
        assert np.array_equal(placed, expected.ravel())


def doubled(times):
    recipe = recipes.named("w", dtypes.INT32)
    for _ in range(times):
        recipe = Recipe("add", dtypes.INT32, {}, (recipe, recipe))
    return recipe


def test_shared_parts_are_stored_and_computed_once():
    encoder = Encoder()
    stored = encoder.encode(doubled(16))
    assert str(stored).count("add") == 16
    made = recipes.pack(Decoder([], []).decode(stored), {"w": np.int32([1, 3])})
    assert made.tolist() == [1 << 16, 3 << 16]


def test_a_recipe_with_too_many_paths_is_refused():
    with pytest.raises(ValueError, match="too long"):
        recipes.pack(doubled(60), {"w": np.int32([1])})
