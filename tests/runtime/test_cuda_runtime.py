"""What only a real GPU can show: device arrays, streams, graphs and memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.models import assert_matches, model, normal, oracle
from tests.support.template_models import MODELS

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def build(proto, **options):
    return glassrt.build(proto, target="cuda", opt_level=0, **options)


def on_gpu(torch, feed):
    return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}


def on_host(tensors):
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def test_gpu_arrays_in_give_gpu_arrays_out(torch):
    proto, feed = MODELS["nonzero-into-matmul"]()
    results = build(proto).run(on_gpu(torch, feed))
    tensors = {name: torch.from_dlpack(array) for name, array in results.items()}
    assert tensors["y"].data_ptr() == results["y"].__cuda_array_interface__["data"][0]
    del results
    assert_matches(on_host(tensors), oracle(proto)(feed))


def test_host_and_gpu_arrays_mix(torch):
    proto, feed = MODELS["matmul"]()
    results = build(proto).run(feed | on_gpu(torch, {"x": feed["x"]}))
    assert_matches({"y": results["y"].numpy()}, oracle(proto)(feed))


def test_strided_and_misaligned_arrays(torch):
    proto, feed = MODELS["matmul"]()
    inputs = on_gpu(torch, feed)
    inputs["x"] = inputs["x"].T.contiguous().T
    inputs["r"] = torch.cat([torch.zeros(1).cuda(), inputs["r"].flatten()])[1:].view(70, 45)
    wide = torch.zeros(70, 90).cuda()
    build(proto).context().enqueue(inputs, {"y": wide[:, 1::2]}, 0)
    assert_matches(on_host({"y": wide[:, 1::2]}), oracle(proto)(feed))
    assert not wide[:, ::2].any()


def test_an_output_may_be_its_input(torch):
    proto = model("(float[n,n] x) => (y) { y = Transpose(x) }")
    x = torch.from_numpy(normal(700, 700)).cuda()
    build(proto).context().enqueue({"x": x}, {"y": x}, 0)
    np.testing.assert_array_equal(x.cpu().numpy(), normal(700, 700).T)


def test_a_binding_outlives_the_arena_growing(torch):
    proto = model("(float[n,64] x) => (y) { h = MatMul(x, w)  y = Softmax(h) }", w=normal(64, 64))
    context, stream = build(proto).context(), torch.cuda.Stream()
    x, y = torch.zeros(3, 64).cuda(), torch.zeros(3, 64).cuda()
    torch.cuda.synchronize()
    binding = context.bind({"x": x}, {"y": y})
    binding.launch(stream.cuda_stream)
    assert context.result_shapes() == {"y": (3, 64)}
    context.run({"x": normal(100_000, 64)})
    with torch.cuda.stream(stream):
        x.copy_(torch.from_numpy(normal(3, 64)))
        binding.launch(stream.cuda_stream)
        assert_matches(on_host({"y": y}), oracle(proto)({"x": normal(3, 64)}))


def test_enqueue_inside_the_callers_capture(torch):
    proto = model(
        """(float[5,4] x) => (y) { total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
            y = If(positive) <then_branch = a () => (p) { p = Tanh(x) },
                              else_branch = b () => (q) { q = MatMul(x, w) }> }""",
        zero=0.0,
        w=normal(4, 4),
    )
    context = build(proto).context()
    x, y = torch.zeros(5, 4).cuda(), torch.zeros(5, 4).cuda()
    context.bind({"x": x}, {"y": y})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context.enqueue({"x": x}, {"y": y}, torch.cuda.current_stream().cuda_stream)
    for sign in (1, -1, 1):
        feed = {"x": abs(normal(5, 4)) * sign}
        x.copy_(torch.from_numpy(feed["x"]))
        graph.replay()
        assert_matches(on_host({"y": y}), oracle(proto)(feed))


def test_threads_share_one_engine():
    proto, _ = MODELS["matmul"]()
    engine, expected = build(proto), oracle(proto)

    def request(rows):
        feed = {"x": normal(rows, 83), "r": normal(rows, 45)}
        assert_matches(engine.run(feed), expected(feed))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(1, 400)))


def test_a_bad_index_is_reported_and_the_engine_goes_on():
    proto, feed = MODELS["gather"]()
    engine = build(proto)
    with pytest.raises(glassrt.InputError, match="out of range"):
        engine.run({"i": feed["i"] + (1 << 40)})
    assert_matches(engine.run(feed), oracle(proto)(feed))


def test_an_unread_fault_does_not_stop_the_next_launch(torch):
    proto = model(
        "(int64[6] i) => (y) { g = Gather(w, i)  at = NonZero(g)  y = Mul(at, at) }",
        w=np.arange(5),
    )
    context, good = build(proto).context(), {"i": np.array([0, 1, 0, 4, 2, 0])}
    y = torch.zeros(1, 6, dtype=torch.int64).cuda()
    for feed in ({"i": good["i"] + 9}, good):
        context.enqueue(on_gpu(torch, feed), {"y": y}, 0)
    assert context.result_shapes() == {"y": (1, 3)}
    assert_matches(on_host({"y": y[:, :3]}), oracle(proto)(good))


def test_running_out_of_memory_is_an_error_and_the_engine_goes_on():
    proto = model(
        "(float[1] x, int64[1] n) => (y) { e = Expand(x, n)  c = CumSum(e, a)  y = Gather(c, i) }",
        a=np.int64(0),
        i=[-1, 0, 0],
    )
    engine = build(proto)
    with pytest.raises(glassrt.DeviceError, match="bytes"):
        engine.run({"x": [1.0], "n": [1 << 40]})
    assert engine.run({"x": [1.0], "n": [5]})["y"].tolist() == [5, 1, 1]


def test_tuning_fills_the_cache_and_repeats_byte_for_byte(tmp_path):
    proto, feed = MODELS["conv"]()
    for name in ("first", "second"):
        options = {"shapes": {"x": feed["x"].shape}, "opt_level": 1, "cache_dir": tmp_path}
        engine = glassrt.build(proto, "fp16", target="cuda", **options)
        engine.save(tmp_path / name)
    step = engine.describe()["steps"][-1]
    fastest = min(step["tried"], key=lambda trial: trial["microseconds"])
    assert len(step["tried"]) > 1 and step["tactic"].endswith(fastest["tactic"])
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert_matches(engine.run(feed), oracle(proto)(feed), 1e-2)


def test_tuned_build_from_standard_input_after_pytorch_started_cuda(torch, tmp_path):
    proto, feed = MODELS["layer-norm"]()[0], {"x": normal(64, 77)}
    onnx.save(proto, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    script = """
import sys, numpy as np, torch, glassrt
torch.ones(1).cuda()
engine = glassrt.build(sys.argv[1] + "/m.onnx", target="cuda", opt_level=1, cache_dir=sys.argv[1],
                       shapes={"x": (64, 77)})
assert engine.describe()["steps"][0]["tried"]
np.savez(sys.argv[1] + "/out.npz", **engine.run(dict(np.load(sys.argv[1] + "/in.npz"))))
"""
    subprocess.run([sys.executable, "-", tmp_path], input=script.encode(), check=True)
    assert_matches(dict(np.load(tmp_path / "out.npz")), oracle(proto)(feed))
