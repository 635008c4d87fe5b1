"""The guide's examples, one of each kind."""

import re

import numpy as np
import pytest

import glassrt
from glassrt.plugins import check
from tests.plugins.attention import (
    attention_by_onnx_runtime,
    attention_inputs,
    attention_model,
    attention_plugin,
)
from tests.plugins.support import EXAMPLES, model, needs_nvrtc, notices, plugin_steps
from tests.support.command_line import PRINT_HEAVY_IMPORTS, ROOT, glassrt_command, python
from tests.support.models import TOLERANCE, assert_matches, normal, oracle, step_titles

WEIGHTS = {
    "w1": normal(8, 8, 3, scale=0.2),
    "w2": normal(8, 8, 3, seed=1, scale=0.2),
    "alpha": np.linspace(0.5, 2, 8, dtype=np.float32),
}
SNAKE = "(float[n, 8, t] x) => (float[n, 8, u] y) {{ a = Conv(x, w1)\n {}\n y = Conv(b, w2) }}"
SPELLED_OUT = """rate = Unsqueeze(alpha, one)  angle = Mul(a, rate)  wave = Sin(angle)
    square = Mul(wave, wave)  bump = Div(square, rate)  b = Add(a, bump)"""


def snake_model():
    return model(SNAKE.format("b = my.Snake(a, alpha)"), **WEIGHTS)


def snake_by_onnx_runtime(feed):
    return oracle(model(SNAKE.format(SPELLED_OUT), one=np.array([1]), **WEIGHTS))(feed)


def test_the_guide_shows_the_triton_example_as_it_is():
    guide = (ROOT / "docs" / "plugins.md").read_text()
    first = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    assert (EXAMPLES / "snake.py").read_text().endswith(first)


def test_snake_in_triton_matches_onnx_runtime_at_any_size(target):
    engine = glassrt.build(
        snake_model(), "fp16", target=target, opt_level=0, plugins=[EXAMPLES / "snake.py"]
    )
    for shape in ((1, 8, 9), (3, 8, 50), (0, 8, 9)):
        feed = {"x": normal(*shape)}
        assert_matches(engine.run(feed), snake_by_onnx_runtime(feed), TOLERANCE["fp16"])
    (step,) = plugin_steps(engine)
    assert step["plugin"]["checked"] == (target == "cuda")
    if target != "cpu":  # between convolutions, channels last needs no conversion
        assert step["plugin"]["format"] == "fp16:channels_last+fp32+fp16:channels_last"


def corner_pool_model():
    return model(
        """(float[n, 3, h, w] x) => (top, right) {
            top = my.CornerPool(x)
            right = my.CornerPool<mode = 3>(top)
        }"""
    )


def corner_pool_by_loops(x):
    top = np.stack([x[:, :, i:].max(2) for i in range(x.shape[2])], 2)
    right = np.stack([top[..., : i + 1].max(3) for i in range(x.shape[3])], 3)
    return {"top": top, "right": right}


def test_corner_pool_in_cuda_matches_plain_loops(target):
    shapes = {"x": ((1, 3, 1, 1), (2, 3, 9, 7), (4, 3, 64, 64))}
    with notices() as heard:
        engine = glassrt.build(
            corner_pool_model(), shapes=shapes, target=target, plugins=[EXAMPLES / "corner_pool.py"]
        )
    for shape in ((1, 3, 1, 1), (3, 3, 17, 33)):
        assert_matches(engine.run({"x": normal(*shape)}), corner_pool_by_loops(normal(*shape)), 0)
    assert any("runs the reference" in text for text in heard) == (target == "emulator")
    assert step_titles(engine).count("CornerPool") == 2
    if target != "cpu":  # it reads and writes the caller's arrays
        assert len(step_titles(engine)) == 2


@pytest.mark.parametrize("example", ["snake.py", "corner_pool.py"])
def test_kernels_compile_with_no_gpu_and_are_stored_unchecked(example, tmp_path):
    needs_nvrtc()
    proto = model("(float[2, 8, 9] x) => (y) { y = my.Snake(x, alpha) }", **WEIGHTS)
    proto = proto if example == "snake.py" else corner_pool_model()
    with pytest.warns(glassrt.GlassWarning, match="no GPU .* unchecked"):
        glassrt.build(proto, target="sm_86", plugins=[EXAMPLES / example]).save(
            tmp_path / "a.engine"
        )
    loaded = glassrt.load(tmp_path / "a.engine", "stored")
    assert all(step["tactic"].endswith("unchecked") for step in plugin_steps(loaded))
    assert all(
        kernel.cubin.startswith(b"\x7fELF") for kernel in loaded._programs.general.plan.kernels
    )
    shown = glassrt_command("inspect", tmp_path / "a.engine", "--details", "--source").out
    assert ("def snake(" if example == "snake.py" else "__global__ void corner_pool") in shown
    with pytest.raises(glassrt.PluginError, match=rf"\({example}\), and rebuilding it for cpu"):
        glassrt.load(tmp_path / "a.engine", "cpu")


@pytest.mark.gpu
def test_stored_kernels_need_nothing_at_load(tmp_path):
    proto = model(
        """(float[2, 8, 9] x) => (y) {
            a = my.Snake(x, alpha)  b = Unsqueeze(a, one)  y = my.CornerPool<mode = 3>(b)
        }""",
        one=np.array([1]),
        **WEIGHTS,
    )
    plugins = [EXAMPLES / "snake.py", EXAMPLES / "corner_pool.py"]
    engine = glassrt.build(proto, target="cuda", opt_level=1, plugins=plugins)
    assert all(step["tried"][0]["microseconds"] > 0 for step in plugin_steps(engine))
    assert engine.describe()["graph_launches"] == 1
    engine.save(tmp_path / "a.engine")
    x, rate = normal(2, 8, 9), WEIGHTS["alpha"][:, None]
    np.savez(
        tmp_path / "data.npz",
        x=x,
        y=np.maximum.accumulate(x + np.sin(rate * x) ** 2 / rate, 2)[:, None],
    )
    program = f"""import sys, glassrt, numpy as np
engine, data = glassrt.load(sys.argv[1], rebuild=False), np.load(sys.argv[2])
for context in (engine.context(), engine.context(graphs=False), engine.context(debug=True)):
    np.testing.assert_allclose(context.run({{"x": data["x"]}})["y"], data["y"], 1e-4, 1e-4)
{PRINT_HEAVY_IMPORTS}"""
    done = python("-c", program, tmp_path / "a.engine", tmp_path / "data.npz")
    assert (done.status, done.out) == (0, "[]\n"), done.err


def test_the_library_alone_describes_checks_and_computes_its_operator(
    target, host_library, tmp_path
):
    library = (
        attention_plugin(tmp_path, "library", target="cuda")[0]
        if target == "cuda"
        else host_library
    )
    shapes = {
        name: (x.shape,) * 2 + (attention_inputs(3)[name].shape,)
        for name, x in attention_inputs().items()
    }
    with notices():
        engine = glassrt.build(
            attention_model(), "fp16", shapes, target, opt_level=1, plugins=[library]
        )
    (step,) = plugin_steps(engine)
    assert step["plugin"]["runs"] == ("library" if target == "cuda" else "library on the host")
    if target == "cuda":
        assert [trial["failure"] for trial in step["tried"]] == [None, None]
        assert step["plugin"]["checked"] and step["plugin"]["capturable"]
    engine.save(tmp_path / "a.engine")
    with pytest.raises(
        glassrt.PluginError, match=r"MSDeformAttentionPlugin \(libplugin.so\).*--plugin"
    ):
        glassrt.load(tmp_path / "a.engine", target)
    with notices():
        engine = glassrt.load(tmp_path / "a.engine", target, plugins=[library])
    for feed in (attention_inputs(1), attention_inputs(3)):
        assert_matches(engine.run(feed), attention_by_onnx_runtime(feed), TOLERANCE["fp16"])


@pytest.mark.gpu
@pytest.mark.parametrize("example", ["snake.py", "corner_pool.py", "library"])
def test_the_examples_pass_the_check_on_a_gpu(example, tmp_path):
    plugin = (
        attention_plugin(tmp_path, example, target="cuda")[0]
        if example == "library"
        else EXAMPLES / example
    )
    report = check(plugin, target="cuda")
    assert report.passed, str(report)
    assert all(r.captured and r.compared_with and len(r.shapes) >= 5 for r in report.results), str(
        report
    )
