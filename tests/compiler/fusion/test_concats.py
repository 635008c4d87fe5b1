"""Concats that are read from where their pieces lie."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.passes import long_rows
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles

BETWEEN = {
    "nothing": "y = MatMul(c, w)",
    "reshape": "r = Reshape(c, rows) y = Gemm(r, w)",
    "cheap work": "m = Mul(c, gain) r = Relu(m) y = MatMul(r, w)",
}


def two_branches(between="nothing"):
    text = f"""(float[b, s, 24] x, float[b, s, 16] z) => (y) {{ p = MatMul(x, wp) a = Tanh(p)
        q = MatMul(z, wq) c = Concat<axis=-1>(a, q) {BETWEEN[between]} }}"""
    weights = {"wp": normal(24, 128), "wq": normal(16, 48), "w": normal(176, 56, scale=0.1)}
    return model(text, gain=normal(176), rows=np.array([-1, 176]), **weights)


FEEDS = [{"x": normal(b, s, 24), "z": normal(b, s, 16)} for b, s in ((2, 37), (1, 1))]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("between", BETWEEN)
def test_a_matmul_reads_the_pieces_of_a_concat(between, precision, target):
    engine = check(two_branches(between), *FEEDS, target=target, precision=precision)
    assert len(step_titles(engine)) == 3


@pytest.mark.parametrize("splits", [1, 2])
def test_the_tma_loads_each_piece(splits, kernel_target, tactic_order):
    tactic_order(lambda tactics: [ContractionTactic(64, 64, 64, splits, tma=1, stages=2)])
    engine = check(two_branches(), *FEEDS, target=kernel_target, precision="fp16")
    if engine.describe()["architecture"] in (None, "sm_90"):
        sources = [kernel["source"] for kernel in engine.describe()["kernels"]]
        assert any("matrix2.load([" in source for source in sources)


def test_pieces_are_rounded_to_8_bits_where_they_are_made(target):
    proto = two_branches()
    engine = glassrt.build(proto, "int8", target=target, samples=FEEDS, opt_level=0)
    assert_matches(engine.run(FEEDS[0]), oracle(proto)(FEEDS[0]), 0.15)
    assert [title for title in step_titles(engine) if "concat" in title] == [
        "concat+matmul+dequantize"
    ]


def dense_block(layers, nested):
    body, weights, features = ["f0 = Conv(x, stem)"], {"stem": normal(32, 8, 1, 1)}, ["f0"]
    for i in range(layers + 1):
        width = 32 + 16 * i
        pieces = [f"c{i - 1}", features[-1]] if nested and i else features
        body.append(f"""c{i} = Concat<axis=1>({", ".join(pieces)})
            n{i} = BatchNormalization(c{i}, g{i}, b{i}, b{i}, v{i}) r{i} = Relu(n{i})
            h{i} = Conv(r{i}, w{i}) f{i + 1} = Conv<pads=[1, 1, 1, 1]>(h{i}, k)""")
        features.append(f"f{i + 1}")
        weights |= {f"g{i}": normal(width), f"b{i}": normal(width, seed=1)}
        weights |= {f"v{i}": normal(width) ** 2 + 1, f"w{i}": normal(24, width, 1, 1, scale=0.1)}
    text = f"(float[n, 8, h, w] x) => (h{layers}) {{ {' '.join(body)} }}"
    return model(text, k=normal(16, 24, 3, 3, scale=0.1), **weights)


@pytest.mark.parametrize(("nested", "precision"), [(False, "fp16"), (True, "fp32")])
def test_a_dense_block_seldom_copies_its_features(nested, precision, target):
    feed = {"x": normal(1, 8, 5, 7)}
    engine = check(dense_block(9, nested), feed, target=target, precision=precision)
    copies = [title for title in step_titles(engine)[1:] if "conv" not in title]
    assert len(copies) == 2


def test_slices_that_are_joined_again_cost_nothing(target):
    text = """(float[n, 9, 8] x) => (y, z) { a, b, c = Split<axis=1>(x, sizes)
        in_order = Concat<axis=1>(b, c) y = Tanh(in_order) z = Concat<axis=1>(a, c) }"""
    engine = check(model(text, sizes=np.array([2, 3, 4])), {"x": normal(2, 9, 8)}, target=target)
    assert step_titles(engine) == ["tanh", "concat"]


def test_a_group_norm_of_a_concat_has_its_moments_from_the_convolutions(target, monkeypatch):
    """With a time embedding that is computed after the convolution that it is added to."""
    monkeypatch.setattr(long_rows, "_LARGE_GROUP", 0)
    text = """(float[n, 8, h, w] x, float[n, 8] t) => (y) { a = Conv(x, wa) p = Conv(a, wb)
        e = MatMul(t, wt) u = Unsqueeze(e, axes) b = Add(p, u) c = Concat<axis=1>(b, a)
        g = Reshape(c, groups) i = InstanceNormalization(g, gain, gain) s = Shape(c)
        r = Reshape(i, s) k = Sigmoid(r) m = Mul(r, k) shortcut = Conv(c, wc)
        q = Conv<pads=[1, 1, 1, 1]>(m, wd) y = Add(q, shortcut) }"""
    weights = {"wa": normal(16, 8, 1, 1), "wb": normal(32, 16, 1, 1), "wt": normal(8, 32)}
    weights |= {"wc": normal(8, 48, 1, 1), "wd": normal(8, 48, 3, 3), "gain": normal(4)}
    proto = model(text, axes=np.array([2, 3]), groups=np.array([0, 4, -1]), **weights)
    feed = {"x": normal(2, 8, 13, 11), "t": normal(2, 8)}
    titles = step_titles(check(proto, feed, target=target, shapes={"x": (2, 8, 13, 11)}))
    assert titles[1:4] == ["conv+moments", "matmul", "conv+add+moments"]
    assert len(titles) == 8


@pytest.mark.parametrize("side", [64, 96])
def test_a_group_norm_of_a_concat_leaves_the_next_convolution_in_fp16(side):
    """The larger image's groups have more elements than FP16 can count."""
    text = f"""(float[1, 8, {side}, {side}] x) => (y) {{ a = Conv(x, wa) b = Conv(a, wb)
        c = Concat<axis=1>(b, a) g = Reshape(c, groups) i = InstanceNormalization(g, gain, gain)
        s = Shape(c) r = Reshape(i, s) m = Conv<pads=[1, 1, 1, 1]>(r, wc) y = Conv(m, wa) }}"""
    weights = {"wa": normal(16, 8, 1, 1), "wb": normal(32, 16, 1, 1), "wc": normal(8, 48, 3, 3)}
    proto = model(text, groups=np.array([0, 4, -1]), gain=normal(4), **weights)
    check(proto, {"x": normal(1, 8, side, side)}, target="cpu", precision="fp16")
    steps = glassrt.build(proto, "fp16", target="emulator").describe()["steps"]
    assert {step["operand_type"] for step in steps if "conv" in step["name"]} == {"float16"}
    assert [step["outputs"][0]["dtype"] for step in steps[-3:-1]] == ["float16"] * 2


def test_a_half_model_stores_a_residual_once(target):
    text = """(float16[n, 16] x) => (y) { h = MatMul(x, w) l = LayerNormalization(h, gain)
        p = MatMul(l, w) y = Add(p, h) }"""
    proto = model(text, w=normal(16, 16, dtype=np.float16), gain=normal(16, dtype=np.float16))
    engine = check(proto, {"x": normal(5, 16, dtype=np.float16)}, target=target, precision="fp16")
    assert [len(step["writes"]) for step in engine.describe()["steps"]] == [1, 1, 1]
