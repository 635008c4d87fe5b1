"""Candidates of several launches, generated CUDA C++, and the runner on a card."""

import dataclasses
import os
import sys

import numpy as np
import pytest

import glassrt
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.writer import Scratch
from glassrt.compiler.lowering import variants
from glassrt.plan.plan import Kernel, TensorMap, TmaTile
from glassrt.support import dtypes
from tests.plugins.support import EXAMPLES, compile_library, needs_nvrtc, plugin_file, plugin_steps
from tests.plugins.support import model as custom_model
from tests.plugins.test_building import HALVE, REFERENCE, assert_right, build, two_halvings
from tests.support.models import assert_matches, model, normal

NEGATE = "(float[2, 8, 64] x) => (y) { y = Neg(x) }"
SCALE = """import triton
import triton.language as tl


@triton.jit
def scale(x, y, factor):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + at, factor * tl.load(x + at))
"""
# Each block of a cluster of two copies a plane into shared memory by TMA, and stores it negated.
NEGATE_BY_TMA = r"""
struct alignas(64) TensorMap { char bytes[128]; };
extern "C" __global__ void __cluster_dims__(2, 1, 1)
negate(const __grid_constant__ TensorMap x, float* y, float factor, int count) {
  extern __shared__ __align__(1024) float tile[];
  __shared__ __align__(8) unsigned long long barrier;
  unsigned to = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier);
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(done) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :: "r"(done), "r"(4 * count) : "memory");
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %3, %4}], [%2];"
                 :: "r"(to), "l"(&x), "r"(done), "r"(0), "r"(blockIdx.x) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
               " @!p bra again; }" :: "r"(done) : "memory");
  asm volatile("wgmma.fence.sync.aligned;");  // only sm_90a has it
  for (int at = threadIdx.x; at < count; at += 128) y[blockIdx.x * count + at] = factor * tile[at];
}
"""


@pytest.fixture
def generating(monkeypatch):
    """Lets a test fill in the candidates for a step with one input and one output."""

    def install(fill):
        def generate(template, tactic, *arguments):
            candidate = Candidate(tactic)
            fill(candidate, *template.group.reads, *template.group.stores)
            return candidate

        monkeypatch.setattr(variants, "generate", generate)

    return install


def in_two_launches(candidate, x, y, second=-0.5):
    between = Scratch("workspace", dtypes.FLOAT32, 1024)
    kernel = Kernel("scale", SCALE, ["*fp32", "*fp32", "fp32"], warps=4)
    for source, target, factor in ((x, between, 2.0), (between, y, second)):
        candidate.launch(kernel, (4,), [*map(candidate.pointer, (source, target)), factor])


def by_tma(candidate, x, y):
    kernel = Kernel("negate", NEGATE_BY_TMA, ["tensormap", "*fp32", "fp32", "i32"], warps=4)
    kernel = dataclasses.replace(kernel, language="cuda", dependent_launch=True)
    kernel.shared_bytes, kernel.tma_tiles = 64 << 10, [TmaTile(4, 0, (1, 8, 64))]
    planes = TensorMap(candidate.buffer(x), 0, (2, 8, 64), (512, 64, 1))
    candidate.launch(kernel, (2,), [planes, candidate.pointer(y), -1.0, 512])


def assert_negates(engine):
    x = normal(2, 8, 64)
    for context in (engine.context(), engine.context(graphs=False), engine.context(debug=True)):
        assert_matches(context.run({"x": x}), {"y": -x}, 0)


def test_all_launches_of_a_candidate_are_checked_timed_and_run(any_gpu, generating, tmp_path):
    wrong = []

    def fill(candidate, x, y):
        wrong[:] = wrong or [candidate.tactic]
        in_two_launches(candidate, x, y, -0.6 if candidate.tactic in wrong else -0.5)

    generating(fill)
    engine = glassrt.build(model(NEGATE), target="cuda", opt_level=2, cache_dir=tmp_path)
    (step,) = engine.describe()["steps"]
    first, *others = step["tried"]
    assert "output differs" in first["failure"]
    assert len(others) > 1 and all(trial["microseconds"] > 0 for trial in others)
    assert list(engine.context().time_steps({"x": normal(2, 8, 64)}, runs=1)) == [step["name"]]
    assert_negates(glassrt.load(engine.serialize(), rebuild=False))


def test_generated_cuda_is_launched_as_its_generator_says(mock_gpu, generating, monkeypatch):
    needs_nvrtc()
    gpu, launches = mock_gpu(), []

    def record(config, function, pointers):
        words = [gpu.word(pointers, position) for position in range(4)]
        launches.append((config.gridDimX, config.blockDimX, config.sharedMemBytes, words))
        return lambda: None

    monkeypatch.setattr(gpu, "_kernel", record)
    generating(by_tma)
    built = glassrt.build(model(NEGATE), target="sm_90")
    glassrt.load(built.serialize(), rebuild=False).run({"x": normal(2, 8, 64)})
    ((address, sizes, strides, box),) = gpu.encoded
    assert (sizes, strides, box) == ([64, 8, 2], [256, 2048], [64, 8, 1])
    ((*config, (tensor_map, _, factor, count)),) = launches
    assert config == [2, 128, 64 << 10]
    assert (tensor_map, factor, count) == (address, np.float32(-1).view(np.uint32), 512)


@pytest.mark.gpu
def test_generated_cuda_runs_with_tma_in_clusters(generating, tmp_path):
    needs_nvrtc()
    if glassrt.build(model(NEGATE), opt_level=0).describe()["architecture"] != "sm_90":
        pytest.skip("the kernel is for sm_90")
    generating(by_tma)
    engine = glassrt.build(model(NEGATE), target="cuda", opt_level=1, cache_dir=tmp_path)
    assert all(trial["microseconds"] > 0 for trial in engine.describe()["steps"][0]["tried"])
    assert_negates(engine)


def test_arguments_that_a_cuda_kernel_does_not_take_are_refused(generating):
    needs_nvrtc()

    def fill(candidate, x, y):
        by_tma(candidate, x, y)
        candidate.kernels[0].parameters[0] = "*fp32"

    generating(fill)
    with pytest.raises(glassrt.BuildError, match="takes a tensor map as argument 1"):
        glassrt.build(model(NEGATE), target="sm_90")


def test_a_plugins_formats_are_timed_and_kept_in_the_timing_cache(any_gpu, tmp_path):
    proto = custom_model("(float[2, 8, 9] x) => (y) { y = my.Snake(x, a) }", a=normal(8) + 4)
    timings = glassrt.TimingCache()
    options = {"opt_level": 1, "timing_cache": timings, "cache_dir": tmp_path}
    engine, _, heard = build(proto, EXAMPLES / "snake.py", "cuda", "fp32", **options)
    ((trial,),) = [step["tried"] for step in plugin_steps(engine)]
    assert trial["microseconds"] > 0 and len(timings) == 1 and not heard
    assert plugin_steps(engine)[0]["plugin"]["checked"]


def test_a_guard_page_names_the_tensor_that_a_format_overruns(mock_gpu, tmp_path):
    mock_gpu()
    plugin = plugin_file(tmp_path, HALVE.format(in_half="tl.load(x + n + 64)") + REFERENCE)
    engine, formats, heard = build(two_halvings(), plugin, "cuda", cache_dir=tmp_path)
    assert formats == ["fp32+fp32"] * 2
    assert 'out-of-bounds read: it read "x", which has 128 elements, past its end' in heard[0]
    assert_right(engine)


# It runs the step on a mock card, and reports a read just past the first tensor.
SANITIZER = """#!{python}
import pickle, subprocess, sys
subprocess.run([sys.executable, "-m", "tests.mock_driver.worker", *sys.argv[-2:]])
with open(sys.argv[-1] + "/addresses", "rb") as file:
    address = next(iter(pickle.load(file).values())) + 4 * 71
print("========= Invalid __global__ read of size 4 bytes")
print("=========     at halve+0x70 in /glassrt_plugin_source.py:10")
print(f"=========     Access to {{address:#x}} is out of bounds")
"""


def test_a_step_runs_again_under_the_sanitizer(mock_gpu, tmp_path, monkeypatch):
    mock_gpu()
    (tmp_path / "compute-sanitizer").write_text(SANITIZER.format(python=sys.executable))
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    plugin = plugin_file(tmp_path, HALVE.format(in_half="pass").replace("x + at,", "x + at + 64,"))
    proto = custom_model("(float[n] x) => (y) { y = my.Halve(x) }")
    engine, _, _ = build(proto, plugin, "cuda", "fp32", check_plugins=False)
    with pytest.raises(glassrt.DebugError, match='read element 71 of "x", which has 8') as caught:
        engine.context(debug=True, reproducer_dir=tmp_path).run({"x": normal(8)})
    assert caught.value.file == str(plugin)


MISUSING_LIBRARY = """
#include <glassrt_plugin.h>
const char* glassrt_plugin_describe(void) {
  return R"({"abi": 1, "op_type": "Halve", "inputs": {"x": "..."}, "outputs": {"y": "..."}})";
}
int glassrt_plugin_enqueue(const GlassRTCall* call) {
  for (int64_t at = 0; at < glassrt_size(call->inputs); at++)
    ((float*)call->outputs[0].data)[at] = ((const float*)call->inputs[0].data)[at] / 2;
  return 0;
}
"""


def test_a_library_that_ignores_its_stream_is_waited_for(mock_gpu, tmp_path):
    """The mock's memory is the host's, so the library can compute in it at once."""
    mock_gpu()
    library = compile_library(MISUSING_LIBRARY, tmp_path, "cpu")
    proto = custom_model("(float[8] x) => (y) { y = my.Halve(x) }")
    engine, _, heard = build(proto, library, "cuda", "fp32", opt_level=1, cache_dir=tmp_path)
    assert "cannot be part of a CUDA graph" in heard[0]
    (step,) = plugin_steps(engine)
    assert not step["plugin"]["capturable"] and step["tried"][0]["microseconds"] > 0
    assert_matches(engine.run({"x": normal(8)}), {"y": normal(8) / 2}, 0)
