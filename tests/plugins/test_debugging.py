"""A debug run names the node, the tensor and the line."""

import json
import shlex

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import DebugError
from glassrt.runner.case import Case
from glassrt.runner.findings import Finding
from glassrt.runner.sanitizer import find_sanitizer, refine
from tests.plugins.attention import (
    MISTAKES,
    attention_by_onnx_runtime,
    attention_inputs,
    attention_model,
    attention_plugin,
)
from tests.plugins.support import line_of, model, notices, plugin_file
from tests.support.command_line import glassrt_command, python
from tests.support.models import assert_matches, normal

GPU = pytest.mark.gpu
READ, WRITE, UNWRITTEN = MISTAKES


def finding_of(proto, feed, target, plugins=(), **options):
    with notices():
        engine = glassrt.build(
            proto, target=target, opt_level=0, plugins=plugins, check_plugins=False, **options
        )
        with pytest.raises(DebugError) as caught:
            engine.run(feed, debug=True)
    print(caught.value)
    return caught.value


def rerun(found):
    """The command that the report ends with."""
    return glassrt_command(*shlex.split(str(found).splitlines()[-1])[1:])


@pytest.mark.parametrize(
    ("target", "language", "mistake"),
    [
        *(("emulator", "triton", mistake) for mistake in MISTAKES),
        ("cpu", "triton", READ),
        ("cpu", "library", READ),
        ("emulator", "library", WRITE),
        *(
            pytest.param("cuda", kind, mistake, marks=GPU)
            for kind in ("triton", "cuda")
            for mistake in MISTAKES
        ),
        pytest.param("cuda", "library", READ, marks=GPU),
    ],
)
def test_a_mistake_in_deformable_attention_gets_its_node_tensor_and_line(
    target, language, mistake, tmp_path
):
    plugin, source = attention_plugin(tmp_path, language, mistake, target)
    found = finding_of(attention_model(), attention_inputs(), target, [plugin])
    assert (found.kind, found.node) == (mistake, "decoder_attention")
    assert found.tensor == ("value" if mistake == READ else "output")
    for fact in ('value ("doubled")', "float32[1, 16, 2, 6]", "int32[2, 2]", "float32[1, 3, 12]"):
        assert fact in str(found)
    if target == "cuda" and mistake != UNWRITTEN and not find_sanitizer():
        assert "install compute-sanitizer" in str(found)
    elif target == "cuda" or language == "triton":
        assert (found.file, found.line) == (
            str(source),
            line_of(source, MISTAKES[mistake][language][2]),
        )
        assert MISTAKES[mistake][language][2] in str(found)


def test_the_reproducer_is_the_one_node_with_its_real_inputs(tmp_path):
    plugin, _ = attention_plugin(tmp_path, "triton", READ)
    feed = attention_inputs()
    onnx.save(attention_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    done = glassrt_command(
        *(
            "run",
            tmp_path / "model.onnx",
            "-i",
            tmp_path / "in.npz",
            "--plugin",
            plugin,
            "--target",
            "cpu",
        ),
        *("--debug", "--json", "--reproducer-dir", tmp_path / "it's here"),
    )
    assert done.status == 1
    (folder,) = (tmp_path / "it's here").iterdir()
    assert f'"reproducer": "{folder}"' in done.out
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == [
        "MSDeformAttentionPlugin"
    ]
    np.testing.assert_array_equal(np.load(folder / "inputs.npz")["value"], 2 * feed["features"])
    assert rerun(done.err).error.splitlines()[:2] == done.err.split("error: ")[1].splitlines()[:2]


def test_a_correct_plugin_gives_its_results_in_a_debug_run(kernel_target, tmp_path):
    plugin, _ = attention_plugin(tmp_path, "triton")
    feed = attention_inputs()
    engine = glassrt.build(
        attention_model(), target=kernel_target, opt_level=0, plugins=[plugin], check_plugins=False
    )
    assert_matches(engine.run(feed, debug=True), attention_by_onnx_runtime(feed))


DOUBLE = """
plugin = Plugin("Double", inputs={{"x": "N"}}, outputs={{"y": "N"}})

@triton.jit
def double(x, y, spare, n):
    at = tl.arange(0, 16)
    value = tl.load(x + at, mask=at < n)
    {body}

@plugin.launch
def launch(x, y):
    return Triton(double, 1, x, y, Workspace(x.size), x.size)
"""
DOUBLE_MODEL = "(float[7] a) => (b) { b = my.Double(a) }"
SMALL_MISTAKES = {
    # Seven floats end four bytes before the guard page, so this read does not fault on a GPU.
    "out-of-bounds read": ("x", "tl.store(y + at, tl.load(x + at + 1, mask=at < n), mask=at < n)"),
    "modified input": (
        "x",
        "tl.store(x + at, value + 1, mask=at < n); tl.store(y + at, value, mask=at < n)",
    ),
    "uninitialized read": (
        "y",
        "tl.store(y + at, tl.load(spare + at, mask=at < n) + value, mask=at < n)",
    ),
    "NaN": ("y", "tl.store(y + at, tl.sqrt(value), mask=at < n)"),
}


@pytest.mark.parametrize("kind", SMALL_MISTAKES)
def test_other_mistakes_are_told_apart(kind, kernel_target, tmp_path):
    tensor, body = SMALL_MISTAKES[kind]
    plugin = plugin_file(tmp_path, DOUBLE.format(body=body))
    feed = {"a": np.float32([1, 2, -3, 4, 5, 6, 7])}
    found = finding_of(model(DOUBLE_MODEL), feed, kernel_target, [plugin])
    assert (found.kind, found.tensor) == (kind, tensor)
    if kernel_target == "emulator" or kind != READ or find_sanitizer():
        assert found.line == line_of(plugin, body)


def test_a_hang_is_reported_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRT_DEADLINE", "1")
    plugin = plugin_file(
        tmp_path, DOUBLE.format(body="for _ in range(100_000): value = value * 0.5 + 1")
    )
    found = finding_of(model(DOUBLE_MODEL), {"a": normal(7)}, "cpu", [plugin])
    assert (found.kind, found.line) == ("hang", line_of(plugin, "100_000"))
    assert "did not finish within 1 s" in str(found)


def test_a_fault_in_a_normal_run_says_to_debug(kernel_target, tmp_path):
    plugin = plugin_file(
        tmp_path, DOUBLE.format(body="tl.store(y + at.to(tl.int64) * (1 << 38), value)")
    )
    onnx.save(model(DOUBLE_MODEL), tmp_path / "model.onnx")
    options = ["--plugin", plugin, "--no-check-plugins", "--random", "--target", kernel_target]
    done = python("-m", "glassrt", "run", tmp_path / "model.onnx", *options)
    assert done.status == 1 and "Traceback" not in done.err, done.err
    assert "run again with --debug" in done.err


NAN_MODEL = """(float[n, 4] x) => (y) {
    [shift] shifted = Sub(x, w)
    [root] rooted = Sqrt(shifted)
    [scale] scaled = Mul(rooted, w)
    %s
}"""


def test_the_first_nan_of_a_model_with_no_plugin_is_pinned_on_one_node(target):
    proto = model(NAN_MODEL % "y = MatMul(scaled, m)", w=np.float32([1, 1, 1, 2]), m=normal(4, 32))
    x = np.full((3, 4), 5, np.float32)
    x[2, 3] = 1.5
    found = finding_of(proto, {"x": x}, target)
    assert (found.kind, found.node, found.tensor) == ("NaN", "root", "rooted")
    assert "first at [2, 3]" in str(found) and "shifted  float32[3, 4]" in str(found)
    assert [node.op_type for node in onnx.load(found.reproducer / "model.onnx").graph.node] == [
        "Sqrt"
    ]
    np.testing.assert_array_equal(
        np.load(found.reproducer / "inputs.npz")["shifted"], x - [1, 1, 1, 2]
    )
    if target == "cpu":
        assert rerun(found).error.startswith('NaN in Sqrt "root"')


@pytest.mark.parametrize(
    ("precision", "keywords", "last", "advice"),
    [
        ("int8", {"calibration": "per-token"}, "n = Neg(k)  y = Log(n)", ""),
        (
            "fp16",
            {"node_precisions": {"*": "fp16"}},
            "y = Softmax(k)",
            'Its input "k" already has elements that are not finite',
        ),
    ],
)
def test_a_nan_in_a_narrow_precision_is_reproduced(tmp_path, precision, keywords, last, advice):
    text = f"(float[2,32] x) => (y) {{ m = MatMul(x, w)  k = Relu(m)  {last} }}"
    proto = model(text, w=np.full((32, 32), 300, np.float32))
    engine = glassrt.build(proto, precision, target="cpu", **keywords)
    x = np.full((2, 32), 300 if advice else 1, np.float32)
    with pytest.raises(glassrt.DebugError, match=advice or "Log") as caught:
        engine.context(debug=True, reproducer_dir=tmp_path).run({"x": x})
    _, *again = shlex.split(str(caught.value).splitlines()[-1])
    done = glassrt_command(*again, "--reproducer-dir", tmp_path, "--json")
    finding = json.loads(done.out)["finding"]
    assert (finding["kind"], finding["node"]) == ("NaN", "y")


def test_a_nan_that_the_model_masks_or_is_given_is_only_a_notice():
    proto = model(
        NAN_MODEL % "bad = IsNaN(scaled)  y = Where(bad, w, scaled)", w=np.ones(4, np.float32)
    )
    engine = glassrt.build(proto, target="cpu")
    with pytest.warns(glassrt.GlassWarning, match='"root" made the first NaN, which reaches no'):
        assert (engine.run({"x": np.zeros((1, 4))}, debug=True)["y"] == 1).all()
    with pytest.warns(glassrt.GlassWarning, match='first NaN is in the input "x"'):
        engine.run({"x": np.full((1, 4), np.nan)}, debug=True)


# In the form that compute-sanitizer prints.
SANITIZER_LOG = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 4 bytes
=========     at double+0x70 in /glassrt_plugin_source.py:{line}
=========     by thread (6,0,0) in block (0,0,0)
=========     Access to 0x7f000020001c is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f0000200000 of size 28 bytes
=========
========= ERROR SUMMARY: 1 error
"""


def test_the_sanitizers_report_leads_to_the_tensor_and_the_authors_line(tmp_path):
    body = SMALL_MISTAKES[READ][1]
    plugin = plugin_file(tmp_path, DOUBLE.format(body=body))
    engine = glassrt.build(
        model(DOUBLE_MODEL), target="emulator", plugins=[plugin], check_plugins=False
    )
    plan = engine._programs.general.plan
    case = Case.of(plan, plan.steps[0], {})
    starts = {tensor.buffer: 0x7F0000200000 + (i << 20) for i, tensor in enumerate(case.tensors)}
    log = SANITIZER_LOG.format(line=plan.kernels[0].source.split("\n").index(f"    {body}") + 1)
    found = refine(case, Finding("fault", "CUDA error 700"), log, starts)
    assert (found.kind, found.detail) == (READ, 'it read element 7 of "x", which has 7')
    assert found.line == (str(plugin), line_of(plugin, body), body)
    assert "no device" in refine(case, Finding("fault", ""), "========= no device", {}).advice
