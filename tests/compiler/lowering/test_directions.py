"""Kernels that take their tiles from the end."""

import pytest

import glassrt
from glassrt.compiler.lowering import directions
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.support.volume_models import filters, image, same


def network():
    return model(
        f"""({image(16, 2)} x) => (y) {{
            a = Conv(x, w0)  b = Relu(a)  c = Conv<{same(2)}>(b, w1)  d = Relu(c)
            e = Conv(d, w2)  f = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(e)
            y = Conv(f, w3) }}""",
        w0=filters(64, 16, 2, 1),
        w1=filters(64, 64, 2),
        w2=filters(64, 64, 2, 1),
        w3=filters(16, 64, 2, 1),
    )


def build(shape, target):
    options = {"io_layouts": {"x": "channels_last"}, "io_dtypes": {"x": "fp16"}, "opt_level": 0}
    engine = glassrt.build(network(), "fp16", {"x": shape}, target, **options)
    described = engine.describe()
    sources = [described["kernels"][step["kernel"]]["source"] for step in described["steps"]]
    return engine, ["from_the_end" in text or "- 1 - tile;" in text for text in sources]


@pytest.mark.parametrize(("images", "backwards"), [(64, [0, 1, 0, 1, 0]), (8, [0] * 5)])
def test_directions_alternate_while_results_are_large(images, backwards):
    assert build((images, 16, 56, 56), "emulator")[1] == backwards


def test_the_result_is_the_same(kernel_target, monkeypatch):
    monkeypatch.setattr(directions, "_LEAST_BYTES", 1)
    feed = {"x": normal(3, 16, 13, 11).astype("float16")}
    engine, backwards = build(feed["x"].shape, kernel_target)
    assert any(backwards)
    expected = oracle(network())({"x": feed["x"].astype("float32")})
    assert_matches(engine.run(feed), expected, TOLERANCE["fp16"])
