"""What shares a kernel, what is folded into weights, and which layout data stays in."""

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.passes import optimize
from glassrt.ir.ops.views import Transpose
from glassrt.plan.options import BuildOptions
from tests.support.models import check, model, normal, step_titles


def optimized_ops(proto):
    graph = import_model(read_model(proto), BuildOptions(), None).graph
    return [node.op for node in optimize(graph).nodes]


def count_transposes(proto):
    return sum(isinstance(op, Transpose) for op in optimized_ops(proto))


def between_convolutions(body, **weights):
    """`body` makes b from a, both of 8 channels."""
    text = f"""(float[n, 8, h, w] x) => (float[n, 8, ?, ?] y) {{
        a = Conv<pads=[1, 1, 1, 1]>(x, first) {body} y = Conv(b, second) }}"""
    filters = {"first": normal(8, 8, 3, 3, scale=0.1), "second": normal(8, 8, 3, 3, seed=1)}
    return model(text, **filters, **weights)


IMAGES = [{"x": normal(2, 8, 7, 6)}, {"x": normal(1, 8, 6, 9)}]


def test_batch_norm_and_padding_fold_into_convolutions(target):
    proto = between_convolutions(
        "c = BatchNormalization(a, gain, bias, mean, variance) r = Relu(c) b = Pad(r, pads)",
        **{name: normal(8, seed=seed) for seed, name in enumerate(["gain", "bias", "mean"])},
        variance=normal(8) ** 2 + 0.5,
        pads=np.array([0, 0, 1, 0, 0, 0, 2, 1]),
    )
    assert step_titles(check(proto, *IMAGES, target=target))[1:] == ["conv+add+maximum", "conv"]
    assert "pad" not in [op.name for op in optimized_ops(proto)]


@pytest.mark.parametrize(
    "body", ["b = Pad(a, pads, one)", "b = Pad(a, crop)", "b = Pad(a, channels)"]
)
def test_other_padding_is_not_taken_for_a_convolutions_own(body, target):
    amounts = {"pads": [0, 0, 1, 1] * 2, "crop": [0, 0, -1, 1] * 2}
    amounts["channels"] = [0, 1, 1, 0, 0, -1, 0, 0]
    lists = {name: np.array(numbers) for name, numbers in amounts.items()}
    check(between_convolutions(body, one=1.0, **lists), *IMAGES, target=target)


GROUP_NORM = """g = Reshape(a, groups) i = InstanceNormalization(g, group_gain, group_bias)
    s = Shape(a) r = Reshape(i, s) c = Mul(r, gain) d = Sigmoid(c) b = Mul(c, d)"""
CHANNELS_LAST = {
    "residual": "r = Relu(a) b = Add(r, a)",
    "pool": "b = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)",
    "squeeze and excite": "p = GlobalAveragePool(a) s = Sigmoid(p) b = Mul(a, s)",
    "split and concat": "l, r = Split<axis=1, num_outputs=2>(a) b = Concat<axis=1>(r, l)",
    "softmax": "b = Softmax<axis=1>(a)",
    "instance norm": "b = InstanceNormalization(a, flat_gain, flat_gain)",
    "group norm": GROUP_NORM,
}
PARAMETERS = {"groups": np.array([0, 2, -1]), "gain": normal(8, 1, 1), "flat_gain": normal(8)}
PARAMETERS |= {"group_gain": normal(2), "group_bias": normal(2, seed=1)}


@pytest.mark.parametrize("case", CHANNELS_LAST)
def test_data_stays_channels_last_between_convolutions(case, target):
    proto = between_convolutions(CHANNELS_LAST[case], **PARAMETERS)
    check(proto, *IMAGES, target=target)
    assert count_transposes(proto) == 2  # of the input and of the output


def test_patches_become_tokens_without_a_transpose(target):
    text = """(float[n, 8, 6, 6] x) => (float[n, 9, 8] y) { a = Conv<strides=[2, 2]>(x, w)
        r = Reshape(a, flat) t = Transpose<perm=[0, 2, 1]>(r) y = LayerNormalization(t, gain) }"""
    proto = model(text, w=normal(8, 8, 2, 2), flat=np.array([0, 8, -1]), gain=normal(8))
    check(proto, {"x": normal(2, 8, 6, 6)}, target=target)
    assert count_transposes(proto) == 1  # of the input


def test_small_group_norm_is_one_kernel(target):
    proto = between_convolutions(GROUP_NORM, **PARAMETERS)
    engine = check(proto, IMAGES[0], target=target, shapes={"x": IMAGES[0]["x"].shape})
    assert step_titles(engine)[1:] == ["conv", "normalize+mul+add+sigmoid", "conv"]


def test_projections_merge_and_attention_reads_them_in_place(target):
    projections = " ".join(
        f"""{x}0 = MatMul(x, w{x}) {x}1 = Add(b{x}, {x}0) {x}2 = Reshape({x}1, heads)
            {x} = Transpose<perm={perm}>({x}2)"""
        for x, perm in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    text = f"""(float[b, n, 16] x) => (float[b, n, 16] y) {{ {projections}
        s = MatMul(q, k) p = Softmax(s) a = MatMul(p, v) t = Transpose<perm=[0, 2, 1, 3]>(a)
        y = Reshape(t, merged) }}"""
    weights = {f"w{x}": normal(16, 16, seed=seed, scale=0.2) for seed, x in enumerate("qkv")}
    weights |= {f"b{x}": normal(16, seed=seed) for seed, x in enumerate("qkv")}
    proto = model(text, heads=np.array([0, 0, 2, 8]), merged=np.array([0, 0, 16]), **weights)
    engine = check(proto, {"x": normal(2, 7, 16)}, {"x": normal(1, 1, 16)}, target=target)
    assert step_titles(engine) == ["matmul+add", "attention"]


@pytest.mark.parametrize(
    ("body", "titles"),
    [
        ("a = MatMul(x, w) b = Tanh(a) y = Add(b, a)", ["matmul+tanh+add"]),
        ("a = MatMul(x, w) b = Transpose(a) y = Relu(b)", ["matmul+maximum"]),
        ("a = Exp(x) b = Softmax(a) y = Mul(b, a)", ["exp+softmax+mul"]),
        # These read elements that another program of the first kernel computes.
        ("a = MatMul(x, w) b = Transpose(a) y = Add(a, b)", ["matmul", "add"]),
        ("a = MatMul(x, w) y = Softmax(a)", ["matmul", "softmax"]),
        ("a = Softmax(x) y = Softmax<axis=0>(a)", ["softmax", "softmax"]),
        ("a = ReduceSum(x, last) b = Transpose(a) y = Sub(x, b)", ["reduce_sum", "sub"]),
        ("a = ReduceSum<keepdims=0>(x, last) y = Sub(x, a)", ["reduce_sum", "sub"]),
    ],
)
def test_ops_share_a_kernel_only_where_it_holds_their_operands(body, titles, target):
    text = f"(float[70, 70] x) => (float[70, 70] y) {{ {body} }}"
    proto = model(text, w=normal(70, 70, scale=0.1), last=np.array([-1]))
    assert step_titles(check(proto, {"x": normal(70, 70)}, target=target)) == titles


def test_widening_a_half_input_costs_no_kernel(target):
    text = "(float16[n, 16] x) => (float[n, 16] y) { f = Cast<to=1>(x) y = MatMul(f, w) }"
    feed = {"x": normal(5, 16, dtype=np.float16)}
    engine = check(model(text, w=normal(16, 16)), feed, target=target, precision="fp16")
    assert step_titles(engine) == ["cast+matmul"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size(target):
    chain = " ".join(f"t{i + 1} = {'Sin' if i % 2 else 'Neg'}(t{i})" for i in range(250))
    proto = model(f"(float[n] t0) => (float[n] t250) {{ {chain} }}")
    assert 2 <= len(step_titles(check(proto, {"t0": normal(9)}, target=target))) <= 4


def test_repeated_arithmetic_on_a_small_integer_input_builds_quickly(target):
    step = "a{0} = Mul(t{0}, t{0}) b{0} = Add(a{0}, t{0}) t{1} = Mod(b{0}, p)"
    steps = (step.format(i, i + 1) for i in range(30))
    proto = model(f"(int64[2] t0) => (int64[2] t30) {{ {' '.join(steps)} }}", p=np.array(1009))
    check(proto, {"t0": np.array([5, -77])}, target=target)


@pytest.mark.parametrize("start", ["t0 = Identity(x)", "t0 = Softmax(x)"])
def test_a_long_chain_of_views_does_not_blow_up_its_indices(start, target):
    step = "r{0} = Reshape(t{0}, s{2}) t{1} = Transpose<perm=[2, 0, 1]>(r{0})"
    chain = " ".join(step.format(i, i + 1, i % 2) for i in range(40))
    text = f"(float[2, 3, 35] x) => (float[?, ?, ?] t40) {{ {start} {chain} }}"
    proto = model(text, s0=np.array([5, 6, 7]), s1=np.array([2, 35, 3]))
    check(proto, {"x": normal(2, 3, 35)}, target=target)


def test_nested_copies_of_one_piece_do_not_blow_up_a_kernel(target):
    step = "c{0} = Concat<axis=0>(t{0}, t{0}, t{0}, t{0}) t{1} = Slice(c{0}, one, end, zero, three)"
    chain = " ".join(step.format(i, i + 1) for i in range(14))
    numbers = {"one": [1], "end": [16], "zero": [0], "three": [3]}
    lists = {name: np.array(x) for name, x in numbers.items()}
    proto = model(f"(float[5] t0) => (float[5] t14) {{ {chain} }}", **lists)
    check(proto, {"t0": normal(5)}, target=target)


def test_the_mean_of_equal_values_is_exact(target):
    text = "(float[3, 41] x) => (float[3, 1] y) { m = ReduceMean(x, last) y = Floor(m) }"
    check(model(text, last=np.array([-1])), {"x": np.ones((3, 41), np.float32)}, target=target)


@pytest.mark.parametrize("step", [2**31, 2**63 - 1, -(2**63) + 1])
def test_a_slice_step_beyond_any_size(step, target):
    text = "(float[n, 3] x) => (float[?, 3] y) { y = Slice(x, start, end, axis, step) }"
    numbers = {"start": 1, "end": 99 if step > 0 else -99, "axis": 0, "step": step}
    proto = model(text, **{name: np.array([n]) for name, n in numbers.items()})
    got = glassrt.build(proto, target=target, opt_level=0).run({"x": normal(4, 3)})
    np.testing.assert_array_equal(got["y"], normal(4, 3)[1:2])


@pytest.mark.parametrize("through", [onnx.TensorProto.INT32, onnx.TensorProto.FLOAT])
def test_a_small_integer_input_loses_in_a_cast_what_data_would(through, target):
    body = f"a = Cast<to={through}>(x) b = Cast<to=7>(a) d = Sub(x, b) same = Equal(x, b)"
    proto = model(f"(int64[3] x) => (int64[3] d, bool[3] same) {{ {body} }}")
    check(proto, {"x": np.array([7, 2**40 + 1, -(2**33) - 5])}, target=target)


def test_an_operand_that_may_be_one_element_or_none_is_not_read_when_empty(target):
    text = """(float[1] x, bool[1] keep, float[n] other) => (float[?] y) {
        kept = Compress(x, keep) y = Add(kept, other) }"""
    feeds = [
        {"x": normal(1), "keep": np.array([keep]), "other": normal(size, seed=1)}
        for keep, size in ((True, 3), (False, 1))
    ]
    check(model(text), *feeds, target=target)


RMS_NORM = "s = Mul(x, x) m = ReduceMean(s, last) r = Sqrt(m) d = Div(x, r) n = Mul(d, g)"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("rows", "norm", "outputs", "launches"),
    [
        (1, "n = LayerNormalization(x, g, b)", "y", 1),
        (1, RMS_NORM, "y", 1),
        (1, "n = LayerNormalization(x, g, b)", "y, n", 2),
        (2, "n = LayerNormalization(x, g, b)", "y", 2),
    ],
)
def test_a_norm_folds_into_its_matrix_vector_product(
    rows, norm, outputs, launches, precision, target
):
    text = f"(float[{rows}, 40] x) => ({outputs}) {{ {norm} y = MatMul(n, w) }}"
    weights = {"g": normal(40), "b": normal(40, seed=1), "w": normal(40, 21), "last": [-1]}
    feed = {"x": normal(rows, 40, scale=1e5)}  # beyond FP16
    engine = check(model(text, **weights), feed, target=target, precision=precision)
    assert len(step_titles(engine)) == launches


def test_two_caches_grow_in_one_kernel(target):
    text = """(float[n, 8] keys, float[n, 8] values, float[1, 8] k, float[1, 8] v) => (y, z) {
        y = Concat<axis=0>(keys, k) z = Concat<axis=0>(values, v) }"""
    sizes = {"keys": 5, "values": 5, "k": 1, "v": 1}
    feed = {name: normal(rows, 8, seed=len(name) + ord(name[0])) for name, rows in sizes.items()}
    assert step_titles(check(model(text), feed, target=target)) == ["concat"]
