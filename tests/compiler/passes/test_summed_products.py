"""Two products that are added become one."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.passes import summed_products
from glassrt.compiler.templates.matrix_vector import VectorTactic
from glassrt.compiler.templates.shortcut import ShortcutTemplate
from tests.support.hopper_models import residual_block
from tests.support.models import assert_matches, check, model, normal, oracle, step_titles


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(summed_products, "_LEAST_RESULTS", 0)


def bottleneck(stride=1, filters=160, taps=1, more="", outputs="y", seed=0, dtype=np.float32):
    name, pads = {np.float32: "float", np.float16: "float16"}[dtype], [taps // 2] * 4
    text = f"""({name}[b, 8, h, w] image) => ({outputs}) {{
        c = Conv(image, first)  x = Relu(c)
        d = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>(x, inner)  r = Relu(d)
        p = Conv<pads={pads}>(r, last, bias)
        s = Conv<strides=[{stride},{stride}]>(x, shortcut)  z = Add(p, s)  y = Relu(z) {more} }}"""
    shapes = {"first": (64, 8, 1, 1), "inner": (64, 64, 3, 3), "bias": (filters,)}
    shapes |= {"last": (filters, 64, taps, taps), "shortcut": (filters, 64, 1, 1)}
    weights = {
        key: normal(*shape, scale=0.1, seed=seed + number, dtype=dtype)
        for number, (key, shape) in enumerate(shapes.items())
    }
    return model(text, **weights)


IMAGES = [{"image": normal(*shape)} for shape in ((2, 8, 9, 12), (1, 8, 1, 2))]


def merged(engine):
    return [title for title in step_titles(engine) if "concat" in title]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("stride", "taps"), [(1, 1), (2, 1), (3, 1), (1, 3), (2, 3)])
def test_a_shortcut_joins_the_last_convolution(stride, taps, precision, target):
    engine = check(bottleneck(stride, taps=taps), *IMAGES, target=target, precision=precision)
    assert merged(engine) and sum("conv" in title for title in step_titles(engine)) == 3


def test_in_a_model_exported_in_fp16():
    engine = glassrt.build(bottleneck(2, dtype=np.float16), "fp16", target="cpu")
    image = IMAGES[0]["image"].astype(np.float16)
    result = engine.run({"image": image})["y"].astype(np.float32)
    assert_matches({"y": result}, oracle(bottleneck(2))(IMAGES[0]), 5e-3)
    assert merged(engine)


@pytest.mark.parametrize(
    "proto",
    [
        bottleneck(taps=3, filters=32),
        bottleneck(2, filters=64),
        bottleneck(more="other = Tanh(s)", outputs="y, other"),
        bottleneck(outputs="y, p"),
    ],
    ids=["a window with few filters", "a costly copy", "another reader", "an output"],
)
def test_where_they_stay_apart(proto):
    assert not merged(check(proto, *IMAGES, target="cpu"))


WINDOWS = {
    "a UNet's": (2, "pads=[1,1,1,1]", 32, (48, 16), (2, 5, 6), (1, 1, 1)),
    "causal": (2, "pads=[4,1,0,1], dilations=[2,1]", 16, (32,), (2, 7, 3)),
    "uneven": (3, "dilations=[1,2,1], pads=[2,1,0,0,3,2]", 16, (16, 16, 32), (1, 3, 4, 5)),
}


def block_engine(proto, feeds, target):
    layouts = dict.fromkeys(feeds[0], "channels_last")
    shapes = {name: [feed[name].shape for feed in feeds] for name in feeds[0]}
    shapes = {name: (np.min(x, 0).tolist(), x[0], x[0]) for name, x in shapes.items()}
    return check(proto, *feeds, target=target, io_layouts=layouts, shapes=shapes)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_shortcut_joins_a_window(name, target):
    engine = block_engine(*residual_block(*WINDOWS[name], count=40), target)
    assert step_titles(engine) == merged(engine) and len(merged(engine)) == 1


def test_for_a_few_pixels_the_sum_is_taken_whole(kernel_target, monkeypatch):
    def vectors(template, sizes):
        return [x for x in tactics(template, sizes) if isinstance(x, VectorTactic)]

    tactics = ShortcutTemplate.tactics
    monkeypatch.setattr(ShortcutTemplate, "tactics", vectors)
    block = residual_block(2, "pads=[1,1,1,1]", 32, (48, 16), (1, 2, 2), count=40)
    (step,) = block_engine(*block, kernel_target).describe()["steps"]
    assert "matrix-vector" in step["tactic"]


def test_a_shortcut_of_many_pieces_stays_apart():
    block = residual_block(2, "pads=[1,1,1,1]", 16, (16, 32, 48, 64), (1, 4, 5))
    assert sum("conv" in title for title in step_titles(block_engine(*block, "cpu"))) == 2


def test_a_window_still_reads_a_concat_where_its_pieces_lie():
    proto, feeds = residual_block(2, "pads=[1,1,1,1]", 64, (16, 48), (1, 4, 5))
    proto.graph.node[2].input[0] = "both"
    assert step_titles(block_engine(proto, feeds, "cpu"))[:2] == ["concat+conv+add"] * 2


def test_an_overflow_in_a_shortcut_is_widened(target):
    engine = glassrt.build(bottleneck(taps=3), "fp16", target=target, opt_level=0)
    feed = {"image": IMAGES[0]["image"] * 3e5}
    with pytest.warns(glassrt.GlassWarning, match="FP16"):
        assert_matches(engine.run(feed), oracle(bottleneck(taps=3))(feed), 5e-3)


def test_the_shortcut_reads_no_neighbour(target):
    proto, feeds = residual_block(*WINDOWS["a UNet's"], count=40)
    engine, feed = block_engine(proto, feeds, target), feeds[0]
    feed["z1"][1, 3, 2, 2] = np.inf
    assert (np.isfinite(engine.run(feed)["y"]) == np.isfinite(oracle(proto)(feed)["y"])).all()


def test_a_shortcut_is_not_rounded_on_its_own():
    """The two terms cancel, so a rounding of either would be all that is left."""
    w = normal(48, 16, 1, 1, dtype=np.float16)
    text = """(float16[1, 16, 4, 5] image) => (y) {
        x = Relu(image)  s = Conv(x, w)  c = Conv<pads=[1,1,1,1]>(x, window)  y = Add(c, s) }"""
    proto = model(text, w=w, window=np.pad(-w, [(0, 0), (0, 0), (1, 1), (1, 1)]))
    feed = {"image": normal(1, 16, 4, 5, dtype=np.float16)}
    engine = glassrt.build(proto, "fp16", target="cpu", io_layouts={"image": "channels_last"})
    assert abs(engine.run(feed)["y"]).max() < 1e-5


def parallel_block(second="z"):
    text = f"""(float[b, s, 64] x, float[b, s, 128] z, float[b, 1, 128] row) => (y) {{
        [left] p = MatMul(x, w)  a = Add(p, u)  q = MatMul({second}, v)  c = Add(t, q)
        y = Add(a, c) }}"""
    weights = {"w": normal(64, 40), "v": normal(128, 40, seed=1)}
    return model(text, u=normal(40), t=normal(40, seed=1), **weights)


TOKENS = {"x": normal(2, 37, 64), "z": normal(2, 37, 128, seed=1), "row": normal(2, 1, 128)}


def test_two_matmuls_with_their_biases(target):
    assert len(step_titles(check(parallel_block(), TOKENS, target=target))) == 1


def test_a_broadcast_product_stays_apart():
    assert not merged(check(parallel_block("row"), TOKENS, target="cpu"))


def test_each_keeps_a_precision_of_its_own():
    engine = glassrt.build(parallel_block(), "fp16", target="cpu", node_precisions={"left": "fp32"})
    assert not merged(engine)


@pytest.mark.parametrize("taps", [1, 3])
def test_a_refit_reaches_both_weights(taps):
    engine = glassrt.build(bottleneck(2, taps=taps), target="cpu")
    other = bottleneck(2, taps=taps, seed=9)
    engine.refit(other)
    assert_matches(engine.run(IMAGES[0]), oracle(other)(IMAGES[0]))
