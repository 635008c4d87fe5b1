"""`compare` names the step that goes wrong."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.codegen.renderer import Spelling
from glassrt.compiler.codegen.triton.renderer import TritonRenderer
from tests.compiler.calibration.test_precision_choices import FEEDS, chain, outgrowing
from tests.plugins import support as plugins
from tests.support.command_line import glassrt_command as cli
from tests.support.models import model, normal, oracle

FEED = {"x": normal(2, 8, 9, 7)}


def layered():
    return model(
        """(float[n,8,9,7] x) => (y, at) {
            c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)
            hits = Greater(x, high)  at = NonZero(hits)
            d = Conv(r, v)  t = Sinh(d)  y = Conv(t, v) }""",
        w=normal(16, 8, 3, 3, scale=0.1),
        v=normal(16, 16, 1, 1, scale=0.2),
        high=2.0,
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_right_engine_passes(precision, target):
    engine = glassrt.build(layered(), precision, target=target, opt_level=0, samples=FEED)
    for expected in (None, oracle(layered())(FEED)):
        result = glassrt.compare(engine, FEED, expected)
        assert result.passed
        assert (list(result.errors), result.culprit) == (["y", "at"], None)


@pytest.mark.parametrize(
    "options", [{}, {"io_layouts": {"x": "channels_last", "y": "channels_last"}}]
)
def test_a_planted_kernel_is_named(options, kernel_target, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(TritonRenderer.spellings, "sinh", Spelling("{0} * 1.5"))
        built = glassrt.build(layered(), "fp16", target=kernel_target, opt_level=0, **options)
    engine = glassrt.load(built.serialize()) if kernel_target == "cuda" else built
    result = glassrt.compare(engine, FEED)
    assert not result.passed
    assert (result.culprit.cause, result.culprit.nodes) == ("kernel", ["d", "t"])

    folder = result.extract(tmp_path)
    part, inputs = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    assert [node.op_type for node in part.graph.node] == ["Conv", "Sinh"]
    whole = layered()
    whole.graph.output.add(name="t")
    np.testing.assert_allclose(oracle(part)(inputs)["t"], oracle(whole)(FEED)["t"], atol=1e-4)


def test_the_first_overflow_is_named_with_its_range(target):
    proto, (feed, *_) = outgrowing()
    with pytest.warns(glassrt.GlassWarning, match=r'node "big.*too large for FP16'):
        assert glassrt.compare(glassrt.build(proto, "fp16", target="cpu"), feed).passed
    engine = glassrt.build(proto, "fp16", target=target, opt_level=0, promote=False)
    culprit = glassrt.compare(engine, feed).culprit
    assert (culprit.cause, culprit.nodes) == ("overflow", ["big"])
    _, wrote, wanted = culprit.tensors
    assert wrote["not_finite"] > 0 == wanted["not_finite"]
    assert wanted["max"] > 65504


def test_data_that_outgrows_a_capacity_is_followed(target):
    proto = model(
        """(float[1,4] x, float limit) => (y, counted) {
            counted = Range(zero, limit, one)  big = MatMul(x, up)  y = MatMul(big, down) }""",
        zero=0.0,
        one=1.0,
        up=np.full((4, 4), 300, np.float32),
        down=np.full((4, 4), 1e-3, np.float32),
    )
    engine = glassrt.build(proto, "fp16", target=target, opt_level=0, promote=False)
    feed = {"x": np.full((1, 4), 300, np.float32), "limit": np.float32(2000)}
    culprit = glassrt.compare(engine, feed).culprit
    assert (culprit.cause, culprit.nodes) == ("overflow", ["big"])


def test_an_extract_names_the_plugin_that_it_needs(tmp_path, monkeypatch):
    proto = plugins.model("(float[1,2,3] x) => (y) { y = my.Snake(x, alpha) }", alpha=normal(2))
    text = plugins.changed((plugins.EXAMPLES / "snake.py").read_text(), "value + wave", "wave")
    snake = plugins.plugin_file(tmp_path, text)
    engine = glassrt.build(proto, target="emulator", plugins=[snake], check_plugins=False)
    monkeypatch.chdir(glassrt.compare(engine, {"x": normal(1, 2, 3)}).extract(tmp_path))
    _, *again = shlex.split(Path("report.txt").read_text().splitlines()[1])
    done = cli(*again, "--target", "emulator", "--json")
    assert json.loads(done.out)["culprit"]["nodes"] == ["y"]


def test_the_layer_that_8_bits_spoil_is_named(target):
    engine = glassrt.build(chain(2), "int8", target=target, opt_level=0, samples=FEEDS)
    culprit = glassrt.compare(engine, FEEDS[0], max_error=0.1).culprit
    assert (culprit.cause, culprit.nodes[0]) == ("rounding", "m2")


def test_wrong_expectations_are_not_blamed_on_a_step():
    engine = glassrt.build(layered(), target="cpu")
    result = glassrt.compare(engine, FEED, {"y": 2 * oracle(layered())(FEED)["y"]})
    assert (result.passed, result.culprit) == (False, None)
    assert "expected outputs do not" in result.note
    with pytest.raises(glassrt.InputError, match='unknown output "z"'):
        glassrt.compare(engine, FEED, {"z": [1]})


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, (feed, *_) = outgrowing()
    onnx.save(proto, "m.onnx")
    np.savez("x.npz", **feed)
    np.save("y.npy", oracle(proto)(feed)["y"])
    common = ["compare", "m.onnx", "--precision", "fp16", "--target", "cpu", "--input", "x.npz"]
    assert cli(*common, "--samples", "x.npz", "--expect", "y.npy", "--json").json["passed"]

    failed = cli(*common, "--samples", "x.npz", "--no-promote", "--extract", "parts")
    assert failed.status == 1
    assert 'First wrong step: "matmul #3" (overflow)' in failed.out
    (part,) = tmp_path.glob("parts/*")
    monkeypatch.chdir(part)
    _, *again = shlex.split((part / "report.txt").read_text().splitlines()[1])
    report = json.loads(cli(*again, "--target", "cpu", "--json").out)
    assert report["culprit"]["nodes"] == ["big"]


SUMMING = """(float[n,4] x, int64[1] axes) => (float[a,b] y) {
    big = MatMul(x, up)  small = MatMul(big, down)  y = ReduceSum(small, axes) }"""


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
def test_an_engine_that_is_compiled_at_first_use_is_compared_and_takes_samples():
    up, down = np.full((4, 4), 300, np.float32), np.full((4, 4), 1e-3, np.float32)
    proto = model(SUMMING, up=up, down=down)
    feed = {"x": np.full((2, 4), 300, np.float32), "axes": np.array([1])}
    result = glassrt.compare(glassrt.build(proto, "fp16", target="cpu", promote=False), feed)
    assert result.errors == {"y": np.inf}
    assert "specialized for its inputs" in result.note

    engine = glassrt.build(proto, "fp16", target="cpu", samples=[feed, feed])
    np.testing.assert_allclose(engine.run(feed)["y"], oracle(proto)(feed)["y"], rtol=1e-2)
    assert glassrt.compare(engine, feed).passed
    with pytest.raises(glassrt.BuildError, match='"axes" must be the same in all samples'):
        glassrt.build(proto, "fp16", target="cpu", samples=[feed, feed | {"axes": np.array([0])}])


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
def test_a_mismatch_is_reported_for_dims_that_only_share_a_name():
    proto = model("(float[n] x, float[n] z) => (y, w) { y = Exp(x) w = Neg(z) }")
    engine = glassrt.build(proto, target="cpu", io_dtypes={"y": "fp16"})
    result = glassrt.compare(engine, {"x": np.float32([1, 20]), "z": normal(3)})
    assert result.errors == {"y": np.inf, "w": 0}
    assert "specialized for its inputs" in result.note


@pytest.mark.parametrize("given", [["a", "b"], [[1], [2, 3]], [1j, 2], np.zeros(2, "V4"), None])
def test_expected_outputs_must_be_numbers(given):
    engine = glassrt.build(model("(float[2] x) => (y) { y = Neg(x) }"), target="cpu")
    with pytest.raises(glassrt.InputError, match='"y" is not an array of real numbers'):
        glassrt.compare(engine, {"x": normal(2)}, {"y": given})


def test_an_extract_keeps_the_limit_that_was_asked_for(tmp_path, monkeypatch):
    proto = model("(float[2,32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32))
    engine = glassrt.build(proto, "int8", target="cpu", samples=normal(2, 32))
    result = glassrt.compare(engine, {"x": normal(2, 32)}, max_error=1e-3)
    monkeypatch.chdir(result.extract(tmp_path))
    _, *again = shlex.split(Path("report.txt").read_text().splitlines()[1])
    assert json.loads(cli(*again, "--target", "cpu", "--json").out)["culprit"]["nodes"] == ["y"]


def test_an_extract_keeps_explicit_fp8(tmp_path, monkeypatch):
    proto = model("(float[2,32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32))
    engine = glassrt.build(proto, "fp16+fp8", target="cpu")
    result = glassrt.compare(engine, {"x": normal(2, 32)}, max_error=1e-6)
    monkeypatch.chdir(result.extract(tmp_path))
    _, again, _, debug = Path("report.txt").read_text().splitlines()
    assert "--precision fp16+fp8" in again
    assert "--precision fp16+fp8" in debug
    done = cli(*shlex.split(again)[1:], "--target", "cpu", "--json")
    assert json.loads(done.out)["culprit"]["nodes"] == ["y"]


def test_per_token_scales_are_not_taken_for_drift():
    proto = model(
        "(float[2,32] x) => (y) { m = MatMul(x, w)  t = Sinh(m)  y = MatMul(t, w) }",
        w=normal(32, 32, scale=0.1),
    )
    engine = glassrt.build(proto, "int8", target="cpu", calibration="per-token")
    culprit = glassrt.compare(engine, {"x": 3 * normal(2, 32)}, max_error=1e-4).culprit
    assert culprit.error < 0.05


@pytest.mark.parametrize("name", ["engine", "inputs", "expected", "max_error"])
def test_a_wrong_argument_is_named(name):
    arguments = {"engine": glassrt.build(layered(), target="cpu"), "inputs": FEED}
    with pytest.raises(glassrt.InputError, match=f"{name} must be"):
        glassrt.compare(**arguments | {name: object()})
