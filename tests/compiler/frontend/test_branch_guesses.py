"""An If whose condition follows from shapes, and whose branches differ in rank."""

import warnings

import numpy as np
import pytest

import glassrt
from tests.support.models import assert_matches, check, model, normal, oracle

pytestmark = pytest.mark.filterwarnings("error::glassrt.GlassWarning")
NUMBERS = {"one": [1], "last": [-1], "w": normal(2, 4)}


def squeeze_if_one(x, y):
    """As PyTorch exports x.squeeze(-1)."""
    return f"""{y}_size = Shape<start=-1>({x})  {y}_single = Equal({y}_size, one)
        {y} = If({y}_single) <then_branch = t () => ({y}_a) {{ {y}_a = Squeeze({x}, last) }},
                              else_branch = e () => ({y}_b) {{ {y}_b = Identity({x}) }}>"""


def detector(window, y):
    """Makes sense only of a length that its pooling turns into 1."""
    return f"""{y}_p = MaxPool<kernel_shape=[{window}], strides=[{window}]>(x)
        {squeeze_if_one(f"{y}_p", f"{y}_s")}  {y} = Gemm({y}_s, w)"""


def test_the_only_branch_that_fits_is_built(target):
    proto = model(f"(float[b,2,n] x) => (y) {{ {detector(4, 'y')} }}", **NUMBERS)
    engine = check(proto, {"x": normal(1, 2, 4)}, {"x": normal(3, 2, 7)}, target=target)
    with pytest.raises(glassrt.InputError, match="If"):
        engine.run({"x": normal(1, 2, 8)})


def test_several_wrong_guesses_are_all_turned():
    text = f"{detector(4, 'p')}  {detector(5, 'q')}  y = Add(p, q)"
    proto = model(f"(float[b,2,n] x) => (y) {{ {text} }}", **NUMBERS)
    check(proto, {"x": normal(3, 2, 6)}, target="cpu")


def test_a_branch_that_is_not_taken_asks_nothing_of_the_shapes(target):
    """As in Silero's voice detector, with a branch for each sampling rate."""
    proto = model(
        f"""(float[b,2,n] x, bool wide) => (y) {{
        y = If(wide) <then_branch = high () => (p) {{ {detector(128, "p")} }},
                      else_branch = low () => (q) {{ {detector(4, "q")} }}> }}""",
        **NUMBERS,
    )
    wide, narrow = ({"x": normal(2, 2, n), "wide": np.array(n > 9)} for n in (130, 5))
    engine = check(proto, wide, narrow, target=target)
    with pytest.raises(glassrt.InputError, match="other branch"):
        engine.run(wide | {"wide": np.array(False)})


@pytest.mark.parametrize("nested", [False, True])
def test_where_both_fit_the_other_is_compiled_once_and_can_be_bound(nested):
    text = f"{squeeze_if_one('x', 's')}  p = Flatten<axis=1>(s)"
    if nested:
        text = f"""y = If(c) <then_branch = a () => (p) {{ {text} }},
                              else_branch = b () => (q) {{ q = Flatten<axis=1>(x) }}>"""
    proto = model(f"(float[b,2,n] x, bool c) => ({'y' if nested else 'p'}) {{ {text} }}", **NUMBERS)
    context = check(proto, {"x": normal(3, 2, 5), "c": np.array(True)}, target="cpu").context()
    with warnings.catch_warnings(record=True, action="always") as notices:
        for batch in (1, 2, 3):
            feed = {"x": normal(batch, 2, 1), "c": np.array(True)}
            expected = oracle(proto)(feed)
            got = {name: np.zeros_like(x) for name, x in expected.items()}
            context.enqueue(feed, got)
            assert_matches(got, expected)
    assert len(notices) == 1
