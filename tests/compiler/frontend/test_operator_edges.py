"""Corners of the standard that ONNX's node tests leave out."""

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.single_node import at_run_time, check_node, node_model


def ints(*items):
    return np.array(items, np.int64)


def run_node(op, operands, target, sizes=None, **details):
    proto, (feed,) = node_model(op, operands, [sizes or {}], **details)
    return glassrt.build(proto, target=target, opt_level=0).run(feed)


@pytest.mark.parametrize("end", [2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**31), -(2**35)])
def test_only_the_largest_integers_mean_to_the_end_backwards(end):
    check_node("Slice", ["n", ints(3), ints(end), ints(0), ints(-1)], [{"n": 5}], "cpu")


def test_a_slice_of_an_axis_longer_than_int32():
    proto = model(
        """(float[1] x, int64[1] n) => (int64[1] y) {
            long = Expand(x, n) part = Slice(long, start, end) y = Shape(part) }""",
        start=ints(-(2**32)),
        end=ints(3 * 2**31),
    )
    got = glassrt.build(proto, target="cpu").run({"x": normal(1), "n": ints(2**33)})
    assert got["y"] == len(range(2**33)[-(2**32) : 3 * 2**31])


@pytest.mark.parametrize("given", [np.asarray, at_run_time])
@pytest.mark.parametrize("operands", [ints(0, 5, 0), np.int16([5, 0, 0]), np.float32([0, 5, 0])])
def test_a_range_with_no_step_is_an_error(operands, given, target):
    with pytest.raises(glassrt.GlassError, match=r"delta is 0|not finite"):
        run_node("Range", [given(x) for x in operands], target)


def test_a_range_with_a_huge_step():
    check_node("Range", list(ints(0, 5, 2**63 - 1)), [{}], "cpu")


def test_a_large_odd_power_keeps_the_sign(target):
    operands = np.float32([-1, -1, -2, -2, 2]), ints(2**24 + 1, 2**24, 3, -1, 3)
    check_node("Pow", list(map(at_run_time, operands)), [{}], target)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Pow"])
def test_constant_operands_keep_infinities_and_signed_zeros(op, target):
    x = np.float32([-np.inf, -3, -1, -0.5, -0.0, 0, 0.5, 1, 3, np.inf, np.nan])
    numbers = np.float32([-np.inf, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, 4, np.inf, np.nan])
    constants = {f"c{i}": number for i, number in enumerate(numbers)}
    calls = [f"{op}({pair})" for c in constants for pair in (f"x, {c}", f"{c}, x")] + ["Sign(x)"]
    outputs = ", ".join(f"float[11] y{i}" for i in range(len(calls)))
    nodes = " ".join(f"y{i} = {call}" for i, call in enumerate(calls))
    proto = model(f"(float[11] x) => ({outputs}) {{ {nodes} }}", **constants)
    results = glassrt.build(proto, "fp32", target=target, opt_level=0).run({"x": x})
    for call, (name, wanted) in zip(calls, oracle(proto)({"x": x}).items()):
        got, zeros = results[name], wanted == 0
        np.testing.assert_allclose(got, wanted, rtol=1e-6, err_msg=call)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(wanted[zeros]), call)


def test_clip_of_a_scalar_stays_a_scalar():
    x = at_run_time(np.array(3, np.float32))
    check_node("Clip", [x, np.float32([0]), np.float32([1])], [{}], "cpu")


def test_prelu_has_a_slope_for_each_channel_before_opset_7():
    slope = normal(3)
    proto, (feed,) = node_model("PRelu", ["2 3 3 3", slope[:, None, None]], [{}])
    assert_matches(run_node("PRelu", ["2 3 3 3", slope], "cpu", opset=6), oracle(proto)(feed))


def test_split_reads_no_sizes_as_equal_parts():
    check_node("Split", ["n", ints()], [{"n": 4}], "cpu", outputs=["a", "b"], opset=13)


@pytest.mark.parametrize(
    ("op", "operands", "details", "problem"),
    [
        ("Split", ["4", ints(1, 1, 2)], {"outputs": ["a", "b"]}, "2 outputs for 3 parts"),
        ("GatherND", ["n 2", ints([0], [1])], {"batch_dims": 1}, "differ in a batch dim"),
        ("GatherND", ["n 2", ints([0], [1])], {"batch_dims": -1}, "out of range"),
    ],
)
def test_operands_that_do_not_fit_are_an_error(op, operands, details, problem):
    with pytest.raises(glassrt.GlassError, match=problem):
        run_node(op, operands, "cpu", {"n": 3}, **details)


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize("columns", ["1", "m"])
def test_a_mask_of_one_column_broadcasts_in_opset_23(columns):
    def attention(mask):
        return model(
            f"""(float[1,2,3,8] q, float[1,2,4,8] k, bool[3,{mask}] mask) => (float[1,2,3,8] y) {{
                y = Attention(q, k, k, mask) }}""",
            opset=23,
        )

    feed = {"q": normal(1, 2, 3, 8), "k": normal(1, 2, 4, 8), "mask": np.ones((3, 1), bool)}
    expected = oracle(attention(4))(feed | {"mask": np.ones((3, 4), bool)})
    assert_matches(glassrt.build(attention(columns), target="cpu").run(feed), expected)


@pytest.mark.skipif(not onnx.defs.has("CausalConvWithState"), reason="needs a newer onnx")
@pytest.mark.parametrize(
    ("more", "attributes"), [([], {"dilation": 2}), ([None, None, "1"], {})], ids=["name", "input"]
)
def test_a_function_body_does_not_ignore_what_its_version_lacks(more, attributes):
    operands = ["1 2 5", normal(2, 1, 3), *more]
    with pytest.raises(glassrt.UnsupportedError, match=f"onnx {onnx.__version__}"):
        run_node("CausalConvWithState", operands, "cpu", opset=27, outputs="ys", **attributes)
