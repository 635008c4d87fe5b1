"""libglassrt packs weights to the very bits that NumPy does."""

import numpy as np
import pytest

from tests.native import recipe_engines


@pytest.mark.parametrize("kind", recipe_engines.ALL)
def test_recipes(native_on_mock, kind):
    cases, weights = recipe_engines.ALL[kind]()
    engine = native_on_mock().load(recipe_engines.engine_of(cases, weights))
    wrong = []
    for (recipe, expected), got in zip(cases, engine.context(False).run({}).values(), strict=True):
        expected, got = expected.ravel(), got.view(expected.dtype)
        bits = f"u{expected.itemsize}"
        with np.errstate(invalid="ignore"):  # nothing promises a NaN's payload
            differs = (got.view(bits) != expected.view(bits)) & (
                (got == got) | (expected == expected)
            )
        if differs.any():
            source = recipe.operands[0] if recipe.operands else recipe
            wrong.append((recipe.action, source.dtype, got[differs][:3], expected[differs][:3]))
    assert not wrong, "\n".join(map(str, wrong))
