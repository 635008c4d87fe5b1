"""A build runs each format, drops those that fail, and takes the cheapest of the others."""

import numpy as np
import pytest

import glassrt
from glassrt import PluginError
from glassrt.runner.runner import Runner
from tests.plugins.attention import attention_inputs, attention_model, attention_plugin
from tests.plugins.support import (
    changed,
    compile_library,
    line_of,
    model,
    notices,
    plugin_file,
    plugin_steps,
)
from tests.support.models import TOLERANCE, assert_matches, normal

HALVE = """
plugin = Plugin("Halve", inputs={{"x": "..."}}, outputs={{"y": "..."}}, formats=["fp32", "fp16"])

@triton.jit
def halve(x, y, n, HALF: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at, mask=at < n).to(tl.float32) / 2
    if HALF:
        {in_half}
    tl.store(y + at, value, mask=at < n)

@plugin.launch
def launch(x, y):
    return Triton(halve, ceildiv(x.size, 256), x, y, x.size, x.dtype == np.float16)
"""
REFERENCE = """
@plugin.reference
def reference(x):
    return x / 2
"""
# In half precision, it spins for 40 s.
SPINNING_CUDA = '''
plugin = Plugin("Halve", inputs={"x": "..."}, outputs={"y": "..."}, formats=["fp32", "fp16"])
SOURCE = """
#include <cuda_fp16.h>
__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
template <class T> __global__ void halve(const T* x, T* y, int n, long long spin) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  for (long long start = now(); at == 0 && now() - start < spin;) {}
  if (at < n) y[at] = (float)x[at] / 2;
}
"""

@plugin.launch
def launch(x, y):
    spin = 40 * 10**9 if x.dtype == np.float16 else 0
    return Cuda(SOURCE, f"halve<{x.c_type}>", ceildiv(x.size, 256), 256, x, y, x.size, spin)
'''
W = normal(32, 32, scale=0.2)


def two_halvings():
    return model(
        """(float[4, 32] x) => (y) {
            a = MatMul(x, w)  [first] b = my.Halve(a)  c = Concat<axis = 0>(b, b)
            d = MatMul(c, w)  [second] e = my.Halve(d)  y = MatMul(e, w)
        }""",
        w=W,
    )


def assert_right(engine):
    x = normal(4, 32)
    assert_matches(
        engine.run({"x": x}), {"y": np.tile(x @ W @ W @ W / 4, (2, 1))}, TOLERANCE["fp16"]
    )


def build(proto, plugin, target, precision="fp16", **options):
    with notices() as heard:
        engine = glassrt.build(
            proto, precision, target=target, plugins=[plugin], **{"opt_level": 0} | options
        )
    return engine, [step["plugin"]["format"] for step in plugin_steps(engine)], heard


def test_a_form_that_spins_is_dropped_once_and_remembered(kernel_target, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRT_DEADLINE", "5" if kernel_target == "cuda" else "1")
    spinning = HALVE.format(in_half="for _ in range(100_000): value = value * 0.5 + 1")
    plugin = plugin_file(
        tmp_path, (SPINNING_CUDA if kernel_target == "cuda" else spinning) + REFERENCE
    )
    engine, formats, heard = build(two_halvings(), plugin, kernel_target, cache_dir=tmp_path)
    assert formats == ["fp32+fp32"] * 2
    assert_right(engine)
    (warning,) = heard
    for fact in (
        "plugin Halve",
        'node "first" and 1 more',
        "format fp16+fp16",
        "hang: it did not finish",
    ):
        assert fact in warning
    assert "hang" in plugin_steps(engine)[0]["tried"][1]["failure"]

    monkeypatch.setattr(Runner, "run", lambda *a, **k: pytest.fail("it ran again"))
    engine, formats, heard = build(two_halvings(), plugin, kernel_target, cache_dir=tmp_path)
    assert formats == ["fp32+fp32"] * 2 and "remembered in the cache" in heard[0]


@pytest.mark.parametrize(
    ("in_half", "reference", "cause"),
    [
        ("value += at == 77", REFERENCE, "disagrees with the reference in 1 of the 128 elements"),
        ("value += 1", "", "disagrees with fp32+fp32"),
        ("value += tl.load(x - 1) * 0", REFERENCE, "out-of-bounds read: it read"),
    ],
    ids=["wrong", "unlike the other", "faults"],
)
def test_a_form_that_fails_is_dropped_with_its_cause(
    in_half, reference, cause, kernel_target, tmp_path
):
    plugin = plugin_file(tmp_path, HALVE.format(in_half=in_half) + reference)
    engine, formats, heard = build(two_halvings(), plugin, kernel_target)
    assert formats == ["fp32+fp32"] * 2
    assert 'node "first"' in heard[0] and cause in heard[0]
    assert_right(engine)


def test_a_form_that_does_not_compile_is_dropped_with_its_line(tmp_path):
    plugin = plugin_file(tmp_path, HALVE.format(in_half="value = tl.arange(0, 3)"))
    proto = model("(float16[8] x) => (y) { y = my.Halve(x) }")
    with notices() as heard, pytest.MonkeyPatch.context() as patch:
        patch.setattr("glassrt.compiler.pipeline.finish_plan", lambda builder, *_: builder.plan)
        glassrt.build(proto, target="sm_90", plugins=[plugin])
    assert f"does not compile: {plugin}:{line_of(plugin, 'tl.arange(0, 3)')}: arange" in heard[-1]


def test_conversions_count_in_the_choice(tmp_path):
    plugin = plugin_file(tmp_path, HALVE.format(in_half="pass"))
    for text, precision, format in (
        ("(float[64] x) => (y) { y = my.Halve(x) }", "fp16", "fp32+fp32"),
        ("(float16[64] x) => (y) { y = my.Halve(x) }", "fp32", "fp16+fp16"),
    ):
        engine, formats, _ = build(model(text), plugin, "emulator", precision, check_plugins=False)
        assert formats == [format] and len(engine.describe()["steps"]) == 1
        assert (
            sum(
                "us of conversions" in trial["tactic"] for trial in plugin_steps(engine)[0]["tried"]
            )
            == 1
        )
    assert build(two_halvings(), plugin, "emulator", check_plugins=False)[1] == ["fp16+fp16"] * 2
    assert (
        build(two_halvings(), plugin, "emulator", "fp32", check_plugins=False)[1]
        == ["fp32+fp32"] * 2
    )


def test_with_no_form_left_the_error_has_the_whole_report(tmp_path):
    plugin, _ = attention_plugin(tmp_path, "triton", "out-of-bounds read")
    with pytest.raises(PluginError) as caught:
        build(attention_model(), plugin, "emulator", samples=attention_inputs())
    for fact in (
        '"decoder_attention": no format of the plugin is left',
        "float32[1, 16, 2, 6]  <--",
    ):
        assert fact in str(caught.value)
    assert f"{plugin}:{line_of(plugin, 'sample = ')}" in str(caught.value)


def test_random_integers_are_never_fed_to_a_plugin(tmp_path):
    plugin, _ = attention_plugin(tmp_path, "triton")
    engine, _, heard = build(attention_model(), plugin, "emulator")
    assert 'unchecked: random integers may not be valid for its input "shapes"' in heard[0]
    assert plugin_steps(engine)[0]["plugin"]["checked_on"] is None


def test_samples_reach_each_plugin_through_the_layers_before_it(kernel_target, tmp_path):
    plugin = plugin_file(tmp_path, HALVE.format(in_half="pass"))
    proto = model(
        "(float[n] x) => (y) { [first] a = my.Halve(x)  b = Exp(a)  [second] y = my.Halve(b) }"
    )
    _, _, heard = build(
        proto, plugin, kernel_target, promote=False, samples=[{"x": [0.0, 1.0]}, {"x": [24.0]}]
    )
    (warning,) = heard
    assert 'node "second"' in warning and f'"b" has {np.exp(12):g}, which float16 cannot' in warning
    options = {"shapes": {"x": (3,)}, "promote": False, "samples": {"x": [24.0]}}
    (warning,) = build(proto, plugin, kernel_target, **options)[2]
    assert "no sample has shapes that the engine takes" in warning


def test_an_operand_that_overflows_moves_its_node_to_a_wider_format(kernel_target, tmp_path):
    plugin = plugin_file(tmp_path, HALVE.format(in_half="pass") + REFERENCE)
    engine, formats, _ = build(two_halvings(), plugin, kernel_target)
    assert "fp16" in formats[0]
    x = normal(4, 32, scale=1e6)
    with pytest.warns(glassrt.GlassWarning, match="too large for FP16"):
        y = engine.run({"x": x})["y"]
    half = np.concatenate([x @ W / 2] * 2)
    assert_matches({"y": y}, {"y": half @ W / 2 @ W}, TOLERANCE["fp16"])


@pytest.mark.filterwarnings("ignore::glassrt.GlassWarning")
@pytest.mark.parametrize(
    "after", ["y = MatMul(b, w)", "c = Softsign(b)  y = Mul(c, b)", "c = my.Halve(b)  y = Neg(c)"]
)
def test_a_result_that_overflows_moves_its_node_to_a_wider_format(
    after, kernel_target, tmp_path, monkeypatch
):
    # Otherwise the launch that checks between two plugins makes FP32 the cheaper format.
    monkeypatch.setattr("glassrt.compiler.autotune.conversions._LAUNCH_MICROSECONDS", 0)
    plugin = plugin_file(tmp_path, changed(HALVE, " / 2", " * 64").format(in_half="pass"))
    text = f"(float[1024, 32] x) => (y) {{ a = MatMul(x, w)  [first] b = my.Halve(a)  {after} }}"
    engine, formats, _ = build(model(text, w=W), plugin, kernel_target, check_plugins=False)
    assert formats[0] == "fp16+fp16"
    x = normal(1024, 32, scale=2000)
    b = x @ W * 64
    expected = b @ W if "MatMul" in after else b * b / (1 + abs(b)) if "Mul" in after else -64 * b
    with notices() as heard:
        assert_matches(engine.run({"x": x}), {"y": expected}, TOLERANCE["fp16"])
    assert 'node "first": a result is too large for FP16' in heard[0]
    assert plugin_steps(engine)[0]["plugin"]["format"] == "fp32+fp32"


def test_an_operand_that_overflows_the_only_format_is_an_error(target, tmp_path):
    plugin = plugin_file(tmp_path, changed(HALVE.format(in_half="pass"), '"fp32", ', ""))
    proto = model("(float[3] x) => (y) { [first] y = my.Halve(x) }")
    engine = glassrt.build(proto, "fp16", target=target, plugins=[plugin], opt_level=0)
    assert engine.run({"x": [2, np.inf, -65504]})["y"].tolist() == [1, np.inf, -32752]
    with pytest.raises(glassrt.InputError, match=r'node "first".*no format'):
        engine.run({"x": [2, 1e5, 0]})


def test_a_refit_keeps_the_format_and_runs_nothing(kernel_target, tmp_path, monkeypatch):
    plugin = plugin_file(tmp_path, HALVE.format(in_half="value += 1") + REFERENCE)
    engine, _, _ = build(two_halvings(), plugin, kernel_target)
    before, program = plugin_steps(engine), engine._programs.general
    monkeypatch.setattr(Runner, "run", lambda *a, **k: pytest.fail("it ran again"))
    engine.refit({"w": -W})
    assert plugin_steps(engine) == before and engine._programs.general is program
    engine.refit({"w": W})
    assert_right(engine)


CARELESS_LIBRARY = """
#include <glassrt_plugin.h>
const char* glassrt_plugin_describe(void) {
  return R"({"abi": 1, "op_type": "Halve", "inputs": {"x": "..."}, "outputs": {"y": "..."}})";
}
__global__ void halve(const float* x, float* y) { y[blockIdx.x] = x[blockIdx.x] / 2; }
int glassrt_plugin_enqueue(const GlassRTCall* call) {
  cudaStream_t stream = (cudaStream_t)call->stream;
  halve<<<glassrt_size(call->inputs), 1, 0, stream>>>(
      (const float*)call->inputs[0].data, (float*)call->outputs[0].data);
  return 0;
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mistake",
    [("return 0;", "return cudaStreamSynchronize(stream);"), ("0, stream>>>", "0>>>")],
    ids=["waits", "default stream"],
)
def test_a_library_that_cannot_be_captured_still_gives_right_results(mistake, tmp_path):
    library = compile_library(changed(CARELESS_LIBRARY, *mistake), tmp_path, "cuda")
    engine, _, heard = build(two_halvings(), library, "cuda")
    assert "cannot be part of a CUDA graph" in heard[0], heard
    assert engine.describe()["graph_launches"] is None
    assert_right(engine)
    assert_right(engine)
    assert len(engine.context().time({"x": normal(4, 32)}, runs=2)) == 2
    report = glassrt.plugins.check(library, target="cuda")
    assert "cannot be part of a CUDA graph" in str(report) and not report.passed
