"""Other cards and drivers than the tested ones: what they get, and what they are told."""

import subprocess
from importlib import resources

import numpy as np
import pytest

import glassrt
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.triton.helpers import helpers_for
from glassrt.plan.plan import Kernel
from glassrt.runtime.commands import Launch
from glassrt.runtime.device import KernelFault
from tests.engines import CONV, DENSE, IMAGES, STEPS, ramp
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, check, model, normal, oracle

pytest.importorskip("cuda.bindings")
from glassrt.runtime.cuda import contexts, driver, functions, streams
from tests.mock_driver import SHARED_KIB

ignores_the_warning = pytest.mark.filterwarnings("ignore:generated kernels use no tensor cores")
ROWS = {"x": ramp(3, 20)}
HEADS = "float[2,1,1024,256] q, float[2,1,4096,256] k, float[2,1,4096,256] v"
LARGE = {
    "matmul": lambda: model("(float[4096,512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 1024)),
    "conv": lambda: model(
        "(float[32,128,28,28] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        w=normal(256, 128, 3, 3),
    ),
    "attention": lambda: model(f"({HEADS}) => (y) {{ y = Attention(q, k, v) }}", 23),
}
IN_CI = {
    (75, "attention", "fp16"),
    (80, "conv", "fp16"),
    (86, "attention", "fp32"),
    (89, "matmul", "fp32"),
    (120, "matmul", "fp16"),
}


@ignores_the_warning
@pytest.mark.parametrize(
    ("architecture", "name", "precision"),
    [
        thorough(architecture, name, precision, unless=(architecture, name, precision) in IN_CI)
        for architecture in SHARED_KIB
        for name in LARGE
        for precision in ("fp32", "fp16")
    ],
)
def test_large_steps_fit_the_shared_memory(architecture, name, precision):
    description = glassrt.build(LARGE[name](), precision, target=f"sm_{architecture}").describe()
    limit = SHARED_KIB[architecture] << 10
    assert Hardware.typical(architecture).shared_bytes == limit
    assert 0 < max(kernel["shared_bytes"] for kernel in description["kernels"]) <= limit
    # Each tactic that does not fit costs seconds, and a build gives up after twelve.
    assert max(len(step["tried"]) for step in description["steps"]) <= 4


@pytest.mark.parametrize(("architecture", "name"), [(70, "Tesla V100"), (75, "Tesla T4")])
def test_volta_and_turing_run_with_a_warning(mock_gpu, architecture, name):
    mock_gpu(architecture, name=name)
    proto = model("(float[n,16] x) => (y) { h = MatMul(x, w)  y = Gelu(h) }", 20, w=normal(16, 16))
    warning = f"no tensor cores on sm_{architecture}"
    with pytest.warns(glassrt.GlassWarning, match=warning):
        engine = check(proto, {"x": normal(9, 16)}, target="auto", precision="fp16")
    assert engine.target == "cuda"
    with pytest.warns(glassrt.GlassWarning, match=warning):
        glassrt.load(engine.serialize(), rebuild=False)


@ignores_the_warning
@pytest.mark.parametrize("architecture", [70, thorough(75)])
def test_int8_without_tensor_cores_gives_the_same_sums(mock_gpu, architecture):
    mock_gpu(architecture)
    feed = {"x": IMAGES}
    options = {"shapes": {"x": IMAGES.shape}, "samples": [feed], "opt_level": 0}
    engine, simulated = (glassrt.build(CONV, "int8", target=t, **options) for t in ("cuda", "cpu"))
    assert any(step["operand_type"] == "int8" for step in engine.describe()["steps"])
    assert_matches(engine.run(feed), simulated.run(feed), TOLERANCE["fp32"])
    assert_matches(engine.run(feed), oracle(CONV)(feed), 2e-2)


def test_voltas_rounding_saturates_and_takes_nan_for_zero():
    from glassrt.targets.interpreter import InterpretedKernel

    # Under its own name, the interpreter would put NumPy in its place.
    helper = helpers_for(70)["round_to_int8"].replace("round_to_int8", "rounded")
    main = (
        "def main(x, y):\n    tl.store(y + tl.arange(0, 8), rounded(tl.load(x + tl.arange(0, 8))))"
    )
    kernel = Kernel("main", f"{helper}\n{main}", ["*fp32", "*i8"], 1, 1, False)
    x, y = np.float32([0.5, 1.5, -2.5, 127.6, -300, np.inf, -np.inf, np.nan]), np.ones(8, np.int8)
    InterpretedKernel(kernel).run("rounding", (1, 1, 1), [x.view(np.uint8), y.view(np.uint8)])
    np.testing.assert_array_equal(y, np.clip(np.rint(np.nan_to_num(x)), -128, 127))


@pytest.mark.parametrize("name", ["set_condition", "strided_copy"])
def test_the_runtimes_own_kernels_assemble_for_the_oldest_gpu(name, tmp_path):
    import triton

    source = resources.files("glassrt.runtime.cuda") / f"{name}.ptx"
    command = [triton.knobs.nvidia.ptxas.path, "-c", "-arch=sm_70", source, "-o", tmp_path / "o"]
    subprocess.run(command, check=True)
    assert name.encode() in (tmp_path / "o").read_bytes()


def test_a_gpu_that_no_table_lists_is_taken_at_its_word(mock_gpu):
    mock_gpu(72)
    with pytest.warns(glassrt.GlassWarning, match="no tensor cores on sm_72"):
        check(DENSE, ROWS, target="cuda")


@pytest.mark.parametrize(
    ("card", "failure", "message"),
    [
        ({"architecture": 61, "name": "GTX 1080"}, None, "GTX 1080 is sm_61; GlassRT needs sm_70"),
        ({"version": 11080}, None, "for CUDA 11.8.*install driver 525"),
        ({}, "NO_DEVICE", "no NVIDIA GPU was found"),
        ({}, "SYSTEM_DRIVER_MISMATCH", "driver could not start.*system driver mismatch"),
    ],
)
def test_a_gpu_that_cannot_be_used_says_why(mock_gpu, card, failure, message):
    mock_gpu(**card).failing = {"cuInit": failure} if failure else {}
    with pytest.raises(glassrt.DeviceError, match=message):
        glassrt.build(DENSE, target="cuda")
    with pytest.warns(glassrt.GlassWarning, match=f"using the CPU: .*{message}"):
        assert glassrt.build(DENSE).target == "cpu"


def test_an_old_driver_times_with_bindings_12_and_still_builds_with_13(mock_gpu):
    mock_gpu(version=12040)
    if driver.cu.CUDA_VERSION < 13000:
        assert check(DENSE, ROWS, target="cuda").context().time(ROWS, runs=1)[0] > 0
        return
    with pytest.warns(glassrt.GlassWarning, match="opt_level 0.*driver 570"):
        engine = check(DENSE, ROWS, target="cuda", opt_level=3)
    with pytest.raises(glassrt.DeviceError, match="timing needs NVIDIA driver 570"):
        engine.context().time(ROWS, runs=1)


def test_a_driver_before_conditional_nodes_runs_loops_from_the_host(mock_gpu):
    gpu = mock_gpu(version=12020)
    with pytest.warns(glassrt.GlassWarning, match="no conditional nodes"):
        engine = glassrt.build(STEPS, "fp16", target="cuda", opt_level=0)
    feed = {"ids": np.arange(4), "trips": np.array(2)}
    assert_matches(engine.run(feed), oracle(STEPS)(feed), TOLERANCE["fp16"])
    assert not gpu.calls["cuGraphAddNode"]


def test_a_cubin_that_an_old_driver_refuses_names_the_driver(mock_gpu):
    mock_gpu(version=12080).failing["cuModuleLoadData"] = "INVALID_IMAGE"
    with pytest.raises(glassrt.DeviceError, match=r"invalid image.*CUDA 12.8.*driver 580"):
        glassrt.build(DENSE, target="cuda", opt_level=0)


@pytest.mark.parametrize("status", [700, 716, 719, 721])
def test_errors_that_end_the_context_are_kernel_faults(status):
    with pytest.raises(KernelFault, match=f"CUDA error {status}"):
        driver.check((status,))


def test_static_shared_memory_counts_towards_the_default_limit(mock_gpu):
    gpu = mock_gpu()
    gpu.static_shared_bytes = 16 << 10
    plan = glassrt.build(DENSE, target="sm_90")._programs.general.plan
    kernel = Kernel("k", "", [], 1, language="cuda", cubin=plan.kernels[0].cubin)
    with contexts.current(0):
        function = functions.Function.load(kernel)
        launch = Launch("a step", function, (1, 1, 1), [], (32, 1, 1), 40 << 10)
        sink = streams.StreamSink(contexts.current(0), streams.new_stream())
        sink.launch(functions.step_call(launch))
    assert gpu.calls["cuFuncSetAttribute"] == gpu.calls["cuLaunchKernelEx"] == 1
