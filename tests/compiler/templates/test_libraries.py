"""Calls of cuBLASLt and cuDNN as tactics: on stand-ins over the mock card, and on a real one."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.autotune import autotuner, finals, tactic_workload
from glassrt.compiler.lowering import variants
from glassrt.plan.library_calls import LIBRARIES
from glassrt.plan.plan import Trial
from glassrt.runtime.libraries import calls
from glassrt.support.errors import LibraryError
from tests.conftest import CUDA
from tests.support.hopper_models import residual_block
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, model, normal, oracle, relative_error
from tests.support.projection_models import MODELS as PROJECTIONS
from tests.support.projection_models import feed as projection_feed

HALF = np.float16
FINISHED, UNFINISHED = ", algorithm 0", ", algorithm 0, then the epilogue"


@pytest.fixture(autouse=True)
def small_steps_too(monkeypatch):
    monkeypatch.setattr(variants, "_LEAST_FOR_LIBRARIES", 1)
    monkeypatch.setattr(autotuner, "_LEAST_FOR_LIBRARIES", 0)
    monkeypatch.setattr(autotuner, "EFFORTS", autotuner.EFFORTS[:1] * 2)


@pytest.fixture
def stand_ins(mock_gpu):
    from tests.mock_driver.libraries import standing_in

    with standing_in(mock_gpu(memory_bytes=1 << 30)) as libraries:
        yield libraries


@pytest.fixture(params=["mock", CUDA])
def libraries(request):
    if request.param == "mock":
        request.getfixturevalue("stand_ins")
    try:
        return {name: calls.version_of(name) for name in LIBRARIES}
    except LibraryError as error:
        pytest.skip(str(error))


@pytest.fixture
def forced(monkeypatch):
    """Each step takes its first call. One that is refused at load fails the test with the cause.

    Gives the tuner's own way of choosing.
    """
    choose = autotuner.Autotuner.choose

    def with_calls(self, choices):
        for choice in choices:
            choice.call = next(iter(choice.calls()), None)
        choose(self, choices)

    monkeypatch.setattr(autotuner.Autotuner, "choose", with_calls)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*in a library's place")
        yield choose


def build(proto, precision="fp16", **options):
    return glassrt.build(proto, precision, target="cuda", **{"opt_level": 0} | options)


def called(engine):
    tactics = (step["tactic"] for step in engine.describe()["steps"])
    return [x.removeprefix("library: ") for x in tactics if x.startswith("library: ")]


def in_half(proto):
    """The same model with FP16 for FP32."""
    half = onnx.ModelProto.FromString(proto.SerializeToString())
    for value in half.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for weight in half.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(weight).astype(HALF)
            weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    return half


def feed_for(proto):
    shapes = {
        x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in proto.graph.input
    }
    return {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}


def linear(rest="y = Add(p, b)", rows=72):
    text = f"(float[{rows},96] x, float[{rows},80] r) => (y) {{ p = MatMul(x, w) {rest} }}"
    return model(text, w=normal(96, 80, scale=0.1), b=normal(80))


def conv(rest="y = Identity(c)", attributes="pads=[1,1,1,1]", space=(12, 10)):
    sizes, weights = ",".join(map(str, space)), normal(64, 32, *[3] * len(space), scale=0.1)
    text = f"(float[2,32,{sizes}] x) => (y) {{ c = Conv<{attributes}>(x, w, b) {rest} }}"
    return model(text, w=weights, b=normal(64))


def attention(causal=0, key_heads=4, keys=512):
    """Heads lie side by side, as they do after a projection."""
    others = f"float[2,{keys},{64 * key_heads}]"
    attributes = f"q_num_heads=4, kv_num_heads={key_heads}, is_causal={causal}"
    body = f"y = Attention<{attributes}>(q, k, v)"
    return model(f"(float[2,512,256] q, {others} k, {others} v) => (y) {{ {body} }}", opset=23)


LAST = {"io_layouts": {"x": "channels_last", "y": "channels_last"}}
ODD = "strides=[2,1], dilations=[1,2], pads=[0,2,1,2]"
# The model, the call that it should get, and the options of its build.
CASES = {
    "matmul": (linear("y = Identity(p)"), "cuBLASLt matmul" + FINISHED, {}),
    "bias and residual": (linear("s = Add(p, b) y = Add(s, r)"), "cuBLASLt matmul" + FINISHED, {}),
    "gate": (linear("s = Relu(p) y = Mul(s, r)"), "cuBLASLt matmul" + UNFINISHED, {}),
    "conv and bias": (conv(), "cuDNN convolution" + FINISHED, LAST),
    "conv and relu": (conv("y = Relu(c)"), "cuDNN convolution" + UNFINISHED, LAST),
    "strided conv": (conv(attributes=ODD), "cuDNN convolution" + FINISHED, LAST),
    "attention": (attention(keys=200), "cuDNN attention" + FINISHED, {}),
    "causal, shared keys": (attention(1, key_heads=2), "cuDNN attention" + FINISHED, {}),
}


def assert_right(engine, proto, feed, tolerance):
    types = {spec.name: spec.dtype for spec in engine.inputs}
    given = {name: array.astype(types[name]) for name, array in feed.items()}
    got, again = engine.run(given), engine.run(given)
    for name, expected in oracle(proto)(feed).items():
        about = f"{called(engine)}: {got[name].ravel()[:6]} for {expected.ravel()[:6]}"
        assert relative_error(got[name], expected) < tolerance, about
        assert got[name].tobytes() == again[name].tobytes(), about


@pytest.mark.parametrize("name", CASES)
def test_a_call_matches_onnx_runtime(name, libraries, forced):
    proto, call, options = CASES[name]
    engine = build(in_half(proto), **options)
    assert called(engine) == [call], libraries
    (step,) = (x for x in engine.describe()["steps"] if x["tactic"].startswith("library"))
    assert [call.startswith(x["call"]) for x in step["launches"] if "call" in x] == [True]
    assert_right(engine, proto, feed_for(proto), 2e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_matmuls_in_other_types(precision, libraries, forced):
    text = "(float[72,128] x) => (y) { s = Softmax(x) p = MatMul(s, w) y = Add(p, b) }"
    proto = model(text, w=normal(128, 96), b=normal(96, scale=0.01))
    feed = feed_for(proto)
    engine = build(proto, precision, samples=[feed] if precision == "fp8" else None)
    assert called(engine) == ["cuBLASLt matmul" + (UNFINISHED if precision == "fp8" else FINISHED)]
    assert_right(engine, proto, feed, 6e-2 if precision == "fp8" else 1e-2)


@pytest.mark.parametrize(
    "name", [thorough(x, unless=x in ("swiglu", "activation", "halves-rms")) for x in PROJECTIONS]
)
def test_the_epilogue_takes_slices_pairs_and_heads(name, stand_ins, forced):
    proto, feed = PROJECTIONS[name][0](), projection_feed(2, 37)
    shapes = {name: array.shape for name, array in feed.items()}
    engine = build(proto, shapes=shapes, io_dtypes={"x": "fp16"})
    assert called(engine) == ["cuBLASLt matmul" + UNFINISHED]
    assert_right(engine, proto, feed, TOLERANCE["fp16"])


def test_an_overflow_is_seen_and_belongs_to_its_run(stand_ins, forced):
    text = "(float[32,32] x) => (y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    proto = model(text, u=normal(32, 32), v=normal(32, 32, seed=1), w=normal(32, 32, seed=2))
    engine = build(proto, io_dtypes={"x": "fp16"})
    assert len(called(engine)) == 3
    small, large = ({"x": normal(32, 32, scale=s).astype(HALF).astype("f4")} for s in (1, 1e4))
    assert_right(engine, proto, small, TOLERANCE["fp16"])
    assert not engine.describe()["widened"]
    with pytest.warns(glassrt.GlassWarning):
        assert_right(engine, proto, large, TOLERANCE["fp16"])
    assert engine.describe()["widened"]


def test_a_finished_call_still_reports_the_first_steps_fault(stand_ins, forced):
    text = "(int64[8] i) => (y) { g = Gather(t, i) e = Softmax(g) y = MatMul(e, w) }"
    engine = build(model(text, t=normal(4, 32, dtype=HALF), w=normal(32, 32, dtype=HALF)))
    assert called(engine) == ["cuBLASLt matmul" + FINISHED]
    assert engine._programs.general.plan.resets_status
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"i": np.full(8, 4)})
    engine.run({"i": np.full(8, 3)})


def test_other_sizes_run_our_own_kernels(stand_ins, forced):
    proto = linear(rows="n")
    shapes = {name: ((1, n), (72, n), (90, n)) for name, n in (("x", 96), ("r", 80))}
    engine = build(in_half(proto), shapes=shapes)
    for rows in (71, 72, 73):
        before = stand_ins.cublaslt.calls
        assert_right(engine, proto, {"x": normal(rows, 96), "r": normal(rows, 80)}, 2e-3)
        assert (stand_ins.cublaslt.calls > before) == (rows == 72)


def test_what_a_library_cannot_do_is_not_offered(stand_ins, forced):
    inside = """(float16[32,32] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (float16[32,32] t) { t = MatMul(x, w) },
        else_branch = b () => (float16[32,32] e) { e = Neg(x) }> }"""
    masked = "(float16[1,2,64,64] q, bool[64,64] m) => (y) { y = Attention(q, q, q, m) }"
    assert not called(build(model(inside, w=normal(32, 32, dtype=HALF))))
    assert not called(build(model(masked, opset=23)))
    assert not called(build(in_half(attention(causal=1, keys=640))))
    block, (feed,) = residual_block(2, "pads=[1,1,1,1]", 32, (48,), (2, 12, 10))
    shapes, layouts = {x: feed[x].shape for x in feed}, dict.fromkeys(feed, "channels_last")
    assert not called(build(in_half(block), shapes=shapes, io_layouts=layouts))
    assert not called(build(linear(), "fp32"))
    assert not called(build(in_half(linear()), tactic_sources=["cudnn"]))
    with pytest.raises(glassrt.BuildError, match="unknown name 'cublas'"):
        build(linear(), tactic_sources="cublas")


@pytest.mark.parametrize("lack", ["missing", "another version"])
def test_an_engine_runs_without_its_library(lack, stand_ins, forced):
    proto = linear()
    saved = build(in_half(proto)).serialize()
    assert called(glassrt.load(saved, rebuild=False))
    stand_ins.cublaslt.version = 130200
    if lack == "missing":
        stand_ins.cublaslt = None
    cause = "cannot be loaded" if lack == "missing" else "is 13.2.0 here, not 13.1.0"
    with pytest.warns(glassrt.GlassWarning, match=f"cuBLASLt {cause}"):
        engine = glassrt.load(saved, rebuild=False)
    assert not called(engine) and engine.describe()["graph_launches"] == 1
    assert_right(engine, proto, feed_for(proto), 2e-3)


def test_a_refit_keeps_the_call(stand_ins, forced, monkeypatch):
    engine = build(in_half(linear()))
    monkeypatch.setattr(autotuner.Autotuner, "choose", forced)
    weights = normal(96, 80, seed=5, scale=0.1)
    engine.refit({"w": weights.astype(HALF)})
    proto = model(
        "(float[72,96] x, float[72,80] r) => (y) { y = Gemm(x, w, b) }", w=weights, b=normal(80)
    )
    assert called(engine) and engine.describe()["graph_launches"] is None
    assert_right(engine, proto, feed_for(proto), 2e-3)


@pytest.mark.parametrize("name", ["bias and residual", "attention"])
def test_threads_and_a_callers_capture(name, libraries, forced):
    from cuda.bindings import driver as cu

    from glassrt.runtime.cuda.arrays import DeviceArray
    from glassrt.runtime.cuda.device import CudaDevice
    from glassrt.runtime.cuda.driver import check

    proto = CASES[name][0]
    engine = build(in_half(proto))
    feed = {name: array.astype(HALF) for name, array in feed_for(proto).items()}
    with contextlib.closing(CudaDevice(0)) as device, device.current:
        arrays = {x.name: DeviceArray(0, x.dtype, x.shape) for x in engine.inputs + engine.outputs}
        for key, array in feed.items():
            device.upload(arrays[key].view.address, array)
        device.execute([])
        context = engine.context()
        binding = context.bind({key: arrays[key] for key in feed}, {"y": arrays["y"]})
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        check(cu.cuStreamBeginCapture(device.stream, mode))
        try:
            binding.launch(device.stream)
        finally:
            ended = cu.cuStreamEndCapture(device.stream)
        graph = check(cu.cuGraphInstantiate(check(ended, "ending the capture"), 0))
        check(cu.cuGraphLaunch(graph, device.stream))
        got = device.download(arrays["y"].view.address, np.dtype(HALF), engine.outputs[0].shape)
        check(cu.cuGraphExecDestroy(graph))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(engine.run, [feed] * 6):
            np.testing.assert_array_equal(result["y"], got)


def tuned(proto, folder, **options):
    """The engine, and the trials of its calls."""
    engine = build(in_half(proto), opt_level=1, cache_dir=folder, **options)
    trials = [trial for step in engine.describe()["steps"] for trial in step["tried"]]
    return engine, [trial for trial in trials if trial["tactic"].startswith("cu")]


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("differs", "output differs"),
        thorough("raises", "EXECUTION_FAILED"),
        thorough("refuses", "no such algorithm"),
    ],
)
def test_a_bad_call_costs_only_itself(flaw, reason, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_SPOILED", flaw)
    engine, (good, bad, _) = tuned(linear(rows=16), tmp_path)
    assert reason in bad["failure"] and good["microseconds"] >= 6
    assert not called(engine)  # the mock card takes a microsecond for anything


@pytest.mark.thorough
def test_a_call_that_wins_is_raced_and_kept(stand_ins, tmp_path, monkeypatch):
    def cost(self, candidate, microseconds):
        return 100 + 5 * (candidate.label != "cuBLASLt matmul, algorithm 1, then the epilogue")

    monkeypatch.setattr(tactic_workload.TacticWorkload, "_cost", cost)
    monkeypatch.setattr(autotuner, "finalists", lambda choices, _: dict.fromkeys(choices, (0, 2)))
    monkeypatch.setattr(tactic_workload.Runner, "race", lambda self, cases, bursts: bursts)
    proto = linear("y = Mul(p, r)", rows=16)
    engine, trials = tuned(proto, tmp_path)
    assert called(engine) == [trials[1]["tactic"]] and trials[1]["sustained"] == 100
    assert_right(engine, proto, feed_for(proto), 2e-3)
    assert tuned(proto, tmp_path)[0].serialize() == engine.serialize()


@pytest.mark.thorough
def test_a_debug_run_makes_the_call_too(stand_ins, forced):
    proto = linear("y = Mul(p, r)")
    engine = build(in_half(proto))
    feed = {name: array.astype(HALF) for name, array in feed_for(proto).items()}
    np.testing.assert_array_equal(engine.run(feed, debug=True)["y"], engine.run(feed)["y"])


def test_a_call_has_to_win_clearly():
    def trial(burst, sustained=None):
        return Trial("opt", "", burst, sustained=sustained)

    assert finals.is_clear_win(trial(100), trial(104))
    assert not finals.is_clear_win(trial(100), trial(102))
    assert not finals.is_clear_win(trial(100, 120), trial(110, 121))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gate", "conv and bias", "causal, shared keys"])
def test_the_tuner_checks_and_times_calls(name):
    if not all(map(calls.is_installed, LIBRARIES)):
        pytest.skip("it needs both libraries")
    proto, _, options = CASES[name]
    _, trials = tuned(proto, None, **options)
    assert trials and trials[0]["microseconds"], trials
    assert not [x for x in trials if x["failure"] and "no such" not in x["failure"]], trials
