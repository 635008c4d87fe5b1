"""New weights in a built engine."""

import numpy as np
import pytest

import glassrt
from glassrt.compiler.autotune import compiler
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle

TEXT = """(float[n, 3, 9, 9] x) => (y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
    normed = BatchNormalization (c, gamma, beta, mean, variance)
    pooled = GlobalAveragePool (normed)
    flat = Reshape (pooled, rows)
    q = MatMul (flat, wq)
    k = MatMul (flat, wk)
    both = Mul (q, k)
    y = Mul (both, scale)
}"""
FEED = {"x": normal(2, 3, 9, 9)}


def weights(seed, **changed):
    shapes = {"w": (16, 3, 3, 3), "wq": (16, 24), "wk": (16, 24)}
    shapes |= dict.fromkeys(("b", "gamma", "beta", "mean", "variance"), (16,))
    arrays = {
        name: normal(*shape, seed=10 * seed + n) for n, (name, shape) in enumerate(shapes.items())
    }
    arrays["variance"] = arrays["variance"] ** 2 + 0.5
    return arrays | {"scale": np.float32(0.5), "rows": np.array([-1, 16])} | changed


def proto_with(arrays):
    return model(TEXT, **arrays)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("given", ["dict", "file"])
def test_gives_the_outputs_of_a_fresh_build(target, precision, given, tmp_path):
    new = proto_with(weights(1))
    engine = glassrt.build(proto_with(weights(0)), precision, target=target, opt_level=0)
    engine.run(FEED)
    (tmp_path / "new.onnx").write_bytes(new.SerializeToString())
    engine.refit(weights(1) if given == "dict" else tmp_path / "new.onnx")

    fresh = glassrt.build(new, precision, target=target, opt_level=0)
    for refitted in (engine, glassrt.load(engine.serialize(), target)):
        assert_matches(refitted.run(FEED), oracle(new)(FEED), TOLERANCE[precision])
        assert refitted.run(FEED)["y"].tobytes() == fresh.run(FEED)["y"].tobytes()


@pytest.mark.filterwarnings("ignore:the new weights changed")
@pytest.mark.parametrize("changed", [{"wq": normal(16, 24, seed=5)}, {"scale": np.float32(3)}])
def test_an_earlier_binding_sees_the_new_weights(target, changed):
    engine = glassrt.build(proto_with(weights(0)), target=target, opt_level=0)
    x, y = FEED["x"], np.zeros((2, 24), np.float32)
    if target == "cuda":
        torch = pytest.importorskip("torch")
        x, y = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
    binding = engine.context().bind({"x": x}, {"y": y})
    binding.launch()
    engine.refit(changed)
    binding.launch()
    got = y.cpu().numpy() if target == "cuda" else y
    assert_matches({"y": got}, oracle(proto_with(weights(0, **changed)))(FEED))


@pytest.mark.parametrize("place", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_keeps_every_kernel_and_compiles_nothing(place, monkeypatch, tmp_path):
    shapes = {"x": [(1, 3, 9, 9), (8, 3, 9, 9), (256, 3, 9, 9)]}
    built = glassrt.build(proto_with(weights(0)), "fp16", shapes, place, opt_level=1)
    engine = glassrt.load(built.serialize(), "stored", cache_dir=tmp_path)
    monkeypatch.setattr(compiler._workers, "ask", None)
    engine.refit(weights(1))
    assert all(engine.describe()[key] == built.describe()[key] for key in ("steps", "kernels"))
    assert engine._programs.generation == 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"nobody": np.zeros(3)}, "no weights named"),
        ({"wq": np.zeros((24, 16), np.float32)}, r'"wq" has shape \[16, 24\]'),
        ({"wq": np.zeros((16, 24), np.int32)}, 'weight "wq" is int32'),
        ({"wq": np.full((16, 24), np.nan)}, "NaN"),
        ({"rows": np.array([-1, 15])}, "MatMul|Reshape"),
    ],
)
def test_bad_weights_change_nothing(target, bad, message):
    engine = glassrt.build(proto_with(weights(0)), target=target, opt_level=0)
    before = engine.serialize()
    with pytest.raises(glassrt.GlassError, match=message):
        engine.refit(weights(1) | bad)
    assert engine.serialize() == before
    assert_matches(engine.run(FEED), oracle(proto_with(weights(0)))(FEED))


def test_refuses_the_file_of_another_model():
    engine = glassrt.build(proto_with(weights(0)), target="cpu")
    other = model(TEXT.replace("both = Mul", "both = Add"), **weights(1))
    with pytest.raises(glassrt.ModelError, match='node "both" differs'):
        engine.refit(other)


def test_weights_are_read_only_and_not_the_callers():
    engine = glassrt.build(proto_with(weights(0)), target="cpu")
    given = weights(1)
    engine.refit(given)
    given["w"][...] = 0
    assert engine.weights.keys() == given.keys()
    np.testing.assert_array_equal(engine.weights["w"], weights(1)["w"])
    with pytest.raises(ValueError, match="read-only"):
        engine.weights["w"][...] = 0
