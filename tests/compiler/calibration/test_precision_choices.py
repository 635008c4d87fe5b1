"""Samples, per-node precisions and tolerances."""

import numpy as np
import pytest

import glassrt
from tests.support.models import TOLERANCE, check, model, normal, oracle, relative_error


def outgrowing():
    """The stream passes FP16's range after the second layer, and a norm brings it back."""
    proto = model(
        """(float[n,32] x) => (y) {
            a = MatMul(x, w0)  b = MatMul(a, w1)  big = MatMul(b, w2)  bigger = MatMul(big, w3)
            normed = LayerNormalization(bigger, g)  y = MatMul(normed, w4) }""",
        **{f"w{n}": normal(32, 32, seed=n, scale=s) for n, s in enumerate((1, 40, 40, 1, 0.2))},
        g=np.ones(32, np.float32),
    )
    return proto, [{"x": normal(9, 32, seed=seed)} for seed in range(3)]


def chain(touchy):
    """One layer's activation has a channel so large that 8 bits leave nothing for the others."""
    weights = {f"w{n}": normal(32, 32, seed=n, scale=32**-0.5) for n in range(4)}
    weights[f"w{touchy - 1}"][:, 0] *= 200
    weights[f"w{touchy}"][0] /= 200
    text = "m0 = MatMul(x, w0) m1 = MatMul(m0, w1) m2 = MatMul(m1, w2) y = MatMul(m2, w3)"
    return model(f"(float[n,32] x) => (y) {{ {text} }}", **weights)


FEEDS = [{"x": normal(40, 32, seed=seed)} for seed in range(3)]


def written(engine):
    steps = engine.describe()["steps"]
    return {step["nodes"][-1]: step["writes"][0].split("[")[0] for step in steps if step["nodes"]}


def test_samples_promote_only_what_outgrows_fp16(target):
    proto, (feed, *samples) = outgrowing()
    engine = check(proto, feed, target=target, precision="fp16", samples=samples)
    if target != "cpu":
        wide = {name for name, dtype in written(engine).items() if dtype == "float32"}
        assert wide == {"big", "bigger", "y"}
    for options in ({"promote": False}, {"samples": samples, "promote": False}):
        plain = glassrt.build(proto, "fp16", target=target, opt_level=0, **options)
        assert not np.isfinite(plain.run(feed)["y"]).all()


def test_promotion_reaches_into_a_branch(target):
    proto = model(
        """(float[n,32] x, bool c) => (y) { big = MatMul(x, w)
            y = If(c) <then_branch = a () => (t) { t = MatMul(big, w) },
                       else_branch = b () => (e) { e = Neg(big) }> }""",
        w=normal(32, 32, scale=100),
    )
    feed = {"x": normal(9, 32, scale=100), "c": np.array(True)}
    check(proto, feed, target=target, precision="fp16", samples=feed)


@pytest.mark.parametrize("form", ["folder", "files", "npy", "arrays", "generator"])
def test_forms_of_samples(form, tmp_path):
    proto, (feed, *samples) = outgrowing()
    for number, sample in enumerate(samples):
        np.savez(tmp_path / f"échantillon {number}.npz", x=sample["x"].astype(np.float64))
    (tmp_path / "._échantillon 0.npz").write_bytes(b"\0")
    np.save(tmp_path / "one.npy", samples[0]["x"])
    given = {
        "folder": str(tmp_path),
        "files": sorted(tmp_path.glob("é*.npz")),
        "npy": tmp_path / "one.npy",
        "arrays": [sample["x"][:4] for sample in samples],
        "generator": iter(samples),
    }[form]
    check(proto, feed, target="cpu", precision="fp16", samples=given, shapes={"x": (9, 32)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": []}, "no samples"),
        ({"samples": [{"z": normal(2, 32)}]}, 'sample 0: unknown input "z"'),
        ({"samples": [normal(2, 31)]}, "do not fit"),
        ({"samples": "nowhere.npz"}, "cannot read nowhere.npz"),
        ({"tolerance": 0.1}, "needs samples"),
        ({"tolerance": -1, "samples": FEEDS}, "positive"),
        ({"calibration": "max"}, "applies to int8"),
        ({"node_precisions": {"nobody*": "fp32"}}, "matches no node"),
        ({"node_precisions": {"a": "fp64"}}, "unknown precision"),
        ({"node_precisions": {"a": "bf16"}}, "one 16-bit type"),
        ({"node_precisions": {"normed": "int8"}, "samples": FEEDS}, "only matmuls"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(glassrt.GlassError, match=message):
        glassrt.build(outgrowing()[0], "fp16", target="cpu", **options)


def test_overrides_cure_an_overflow(target):
    proto, (feed, *_) = outgrowing()
    check(proto, feed, target=target, precision="fp16", node_precisions={"big*": "FP32"})


def test_everything_but_one_layer_in_fp32(target):
    proto = chain(1)
    options = {"precision": "fp16", "target": target, "opt_level": 0}
    errors = [
        relative_error(engine.run(FEEDS[0])["y"], oracle(proto)(FEEDS[0])["y"])
        for overrides in ({"*": "fp32"}, {"*": "fp32", "m2": "fp16"})
        for engine in [glassrt.build(proto, node_precisions=overrides, **options)]
    ]
    assert errors[0] < 1e-5 < errors[1] < TOLERANCE["fp16"]


def test_one_layer_in_int8():
    engine = glassrt.build(
        chain(1), "fp16", target="emulator", node_precisions={"m2": "int8"}, samples=FEEDS
    )
    steps = engine.describe()["steps"]
    assert ["m2" in step["nodes"] for step in steps if "int8" in step["tactic"]] == [True]


@pytest.mark.parametrize("touchy", [1, 2])
def test_a_tolerance_raises_the_sensitive_layer_alone(touchy, target):
    proto = chain(touchy)
    with pytest.warns(glassrt.GlassWarning, match="1 in fp16"):
        engine = glassrt.build(
            proto, "int8", target=target, opt_level=0, samples=FEEDS, tolerance=0.04
        )
    assert engine.describe()["raised"] == {f"m{touchy}": "fp16"}
    assert all(
        relative_error(engine.run(feed)["y"], oracle(proto)(feed)["y"]) < 0.04 for feed in FEEDS
    )


@pytest.mark.filterwarnings("ignore:for the tolerance")
@pytest.mark.parametrize("precision", ["int8", "fp16", "tf32"])
def test_a_tight_tolerance_ends_in_fp32(precision, target):
    proto = chain(1)
    options = {"target": target, "opt_level": 0, "samples": FEEDS, "tolerance": 2e-5}
    engine = glassrt.build(proto, precision, **options)
    assert relative_error(engine.run(FEEDS[0])["y"], oracle(proto)(FEEDS[0])["y"]) < 2e-5
