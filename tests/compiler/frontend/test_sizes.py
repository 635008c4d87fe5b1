"""Sizes that are 0, or that float32 rounds, give ONNX Runtime's shapes."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import glassrt
from glassrt import symbolic as sym
from glassrt.compiler.frontend.ops.resize_sizes import from_scales, from_sizes
from glassrt.ir import ops
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles

pytestmark = pytest.mark.filterwarnings("ignore:specialized the engine")


def reshaping(inputs, first, picks, in_branch=False):
    """The new shape is picked from: t's three sizes, the product of the first two, and -1."""
    nodes = """s = Shape(t)  a = Slice(s, zero, one)  b = Slice(s, one, two)  ab = Mul(a, b)
        all = Concat<axis=0>(s, ab, rest)  new = Gather(all, picks)  r = Reshape(t, new)"""
    if in_branch:
        branch = f"g () => (r) {{ {nodes} }}"
        nodes = f"r = If<then_branch={branch}, else_branch={branch}>(yes)".replace("r =", "z =", 1)
        inputs, nodes = f"{inputs}, bool yes", f"{nodes}  y = Identity(z)"
    else:
        nodes += "  y = Identity(r)"
    numbers = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "picks": picks}
    return model(
        f"({inputs}) => (y) {{ {first}  {nodes} }}", **{k: np.int64(v) for k, v in numbers.items()}
    )


def agree_where_valid(proto, feeds, target):
    engine, expected = glassrt.build(proto, target=target, opt_level=0), oracle(proto)
    valid = 0
    for feed in feeds:
        try:
            answer = expected(feed)
        except (Fail, RuntimeException):
            continue
        valid += 1
        assert_matches(engine.run(feed), answer)
    assert valid > 1


PICKS = [[3, 2], [3, 4], [1, 0, 2], [2, 4], [1, 4, 2], [4, 2, 1]]


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("picks", PICKS, ids=str)
def test_a_size_of_0_copies_the_inputs_dim(picks, in_branch):
    proto = reshaping("float[a,b,c] x", "t = Relu(x)", picks, in_branch)
    condition = {"yes": np.array(True)} if in_branch else {}
    shapes = itertools.product((0, 2), (0, 3), (0, 4))
    agree_where_valid(proto, [{"x": normal(*shape)} | condition for shape in shapes], "cpu")


@pytest.mark.parametrize("picks", PICKS, ids=str)
def test_a_count_of_0_copies_the_inputs_dim(picks, target):
    proto = reshaping("float[2,3,c] x, bool[3] keep", "t = Compress<axis=1>(x, keep)", picks)
    cases = itertools.product((0, 4), ([0, 0, 0], [1, 0, 1]))
    feeds = [{"x": normal(2, 3, c), "keep": np.array(keep, bool)} for c, keep in cases]
    agree_where_valid(proto, feeds, target)


def test_merging_axes_keeps_plain_dims():
    proto = reshaping("float[a,b,4] x", "t = Relu(x)", [3, 2])
    engine = check(proto, {"x": normal(2, 3, 4)}, target="cpu")
    assert (list(map(str, engine.outputs[0].shape)), len(step_titles(engine))) == (["a*b", "4"], 1)


LONG = [*range(499_000, 20_000_000, 7919), *range(2**24, 2**24 + 9)]


@pytest.mark.parametrize("scale", [0.7, 0.1, 1 / 3, 1 / 320, 1.5, 3, 300])
def test_long_axes_are_scaled_as_float32_does(scale):
    n = sym.symbol("n", high=max(LONG))
    (stretch,) = from_scales([n], ops.constant([scale], np.float32))
    expected = (np.float32(LONG) * np.float32(scale)).astype(int)
    assert [sym.evaluate(stretch.new, {"n": n}) for n in LONG] == list(expected)


@pytest.mark.parametrize("scale", [0.7, 1 / 3])
def test_a_long_axis_with_no_profile(scale):
    proto = model("(uint8[n] x) => (y) { y = Resize(x, , s) }", s=np.float32([scale]))
    context = glassrt.build(proto, target="cpu").context()
    for n in LONG[::500]:
        assert context.output_shapes({"x": (n,)})["y"] == (int(np.float32(n) * np.float32(scale)),)


def test_ties_in_an_aspect_ratio_round_as_float32_does():
    _, stretch = from_sizes([sym.symbol("h"), sym.symbol("w")], [13, 1000], "not_larger")
    for h, w in itertools.product(range(1, 120), repeat=2):
        scale = min(np.float32(13) / np.float32(h), np.float32(1000) / np.float32(w))
        expected = int(float(scale * np.float32(w)) + 0.5)
        assert sym.evaluate(stretch.new, {"h": h, "w": w}) == expected


def test_an_aspect_ratio_of_a_count(target):
    proto = model(
        """(float[22,11] x, bool[22] keep) => (y) { t = Compress<axis=0>(x, keep)
            y = Resize<keep_aspect_ratio_policy="not_larger", mode="linear">(t, , , sizes) }""",
        sizes=np.int64([13, 40]),
    )
    feeds = [{"x": normal(22, 11), "keep": np.arange(22) < n} for n in (22, 7)]
    check(proto, *feeds, target=target)


@pytest.mark.parametrize(("op", "number"), [("Mul", 0.1), ("Mul", 0.7), ("Div", 257 / 256)])
def test_a_floored_size_rounds_as_float32_does(op, number):
    proto = model(
        f"""(bool[n] x) => (y) {{ s = Shape(x)  f = Cast<to=1>(s)  g = {op}(f, a)  h = Floor(g)
            end = Cast<to=7>(h)  part = Slice(x, zero, end)  y = Shape(part) }}""",
        a=np.float32([number]),
        zero=np.int64([0]),
    )
    lengths = (10, 30, 257 * 300 + 1, 257 * 600 + 1, 257 * 4000 + 1)
    check(proto, *({"x": np.ones(n, bool)} for n in lengths), target="cpu")
