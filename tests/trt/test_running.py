"""Engines and contexts."""

import io
import json

import numpy as np
import pytest

import glassrt
from glassrt import trt, trt8
from tests.support.models import assert_matches, model, normal, oracle
from tests.trt.support import (
    BATCHES,
    built,
    convolution,
    embedding,
    infer,
    nonzero,
    parsed,
    reshape,
    with_ultralytics_prefix,
)


class Allocator(trt.IOutputAllocator):
    def __init__(self, memory):
        trt.IOutputAllocator.__init__(self)
        self.memory, self.sizes = memory, []

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.sizes.append(size)
        self.buffer = self.memory.put(np.zeros(size, np.uint8))
        return self.memory.address(self.buffer)

    def notify_shape(self, tensor_name, shape):
        self.shape = shape

    def result(self, dtype):
        return (
            self.memory.get(self.buffer).view(dtype)[: trt.volume(self.shape)].reshape(self.shape)
        )


def test_an_engine_describes_its_tensors(on_cpu, logger):
    engine = built(convolution(), logger, BATCHES)
    assert list(engine) == ["x", "features", "y"]
    assert engine.get_tensor_shape("y") == (-1, 8)
    assert engine.get_tensor_dtype("y") == trt.float32
    assert engine.get_tensor_profile_shape("x", 0) == BATCHES["x"]
    assert engine.get_tensor_format("x") == trt.TensorFormat.LINEAR
    assert engine.get_tensor_location("x") == trt.TensorLocation.DEVICE
    assert engine.get_tensor_mode("z") == trt.TensorIOMode.NONE
    assert logger.take() == ""
    assert engine.get_tensor_shape("z") is None
    assert 'no tensor "z"' in logger.take()

    context = engine.create_execution_context()
    assert (context.infer_shapes(), context.get_tensor_shape("y")) == (["x"], (-1, 8))
    context.set_input_shape("x", (3, 8, 6, 6))
    assert (context.infer_shapes(), context.get_tensor_shape("y")) == ([], (3, 8))
    assert context.get_tensor_strides("features") == (288, 36, 6, 1)
    assert context.get_max_output_size("y") == 96


def test_misuse_is_a_logged_error(memory, logger):
    context = built(convolution(), logger, BATCHES).create_execution_context()
    for action, cause in [
        (lambda: context.execute_async_v3(0), "['x'] have not been set"),
        (lambda: context.set_input_shape("x", (5, 8, 6, 6)), "takes [1, 8, 6, 6] to [4, 8, 6, 6]"),
        (lambda: context.set_input_shape("x", (1, 8)), "cannot have shape [1, 8]"),
        (lambda: context.set_input_shape("y", (1, 8)), '"y" is not an input'),
        (lambda: context.set_tensor_address("z", 16), 'no tensor "z"'),
        (lambda: context.set_output_allocator("x", Allocator(memory)), "not one of the outputs"),
        (lambda: context.set_optimization_profile_async(1, 0), "no profile 1"),
        (lambda: context.execute_v2([0]), "1 bindings were given"),
        (
            lambda: context.set_input_shape("x", (1, 8, 6, 6)) and context.execute_async_v3(0),
            "no address",
        ),
    ]:
        assert action() is False
        assert cause in logger.take()
    feed = {"x": normal(2, 8, 6, 6)}
    assert_matches(infer(context, memory, feed), oracle(convolution())(feed))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"], indirect=True)
def test_a_host_address_is_refused_on_a_gpu(where, logger):
    context = built(convolution(), logger, BATCHES).create_execution_context()
    context.set_input_shape("x", (1, 8, 6, 6))
    arrays = [np.zeros(288, np.float32) for _ in range(3)]
    assert not context.execute_v2([array.ctypes.data for array in arrays])
    assert 'address of "x"' in logger.take()


def test_a_blocking_run_reports_bad_data(memory, logger):
    context = built(embedding(), logger).create_execution_context()
    y = memory.put(np.zeros((1, 16, 8), np.float32))
    bad, good = (memory.put(np.full((1, 16), token, np.int64)) for token in (20, 19))
    assert not context.execute_v2([memory.address(bad), memory.address(y)])
    assert "lookup" in logger.take()
    assert context.execute_v2([memory.address(good), memory.address(y)])
    assert_matches({"y": memory.get(y)}, oracle(embedding())({"tokens": np.full((1, 16), 19)}))


def test_buffers_that_come_round_again_are_bound_once(on_cpu, logger, monkeypatch):
    binds, bind = [], glassrt.Context.bind
    monkeypatch.setattr(glassrt.Context, "bind", lambda *call: binds.append(call) or bind(*call))
    context = built(embedding(), logger).create_execution_context()
    tokens, ys = np.zeros((1, 16), np.int64), np.zeros((2, 1, 16, 8), np.float32)
    for step in range(6):
        tokens[:] = step
        assert context.execute_v2([tokens.ctypes.data, ys[step // 2 % 2].ctypes.data])
        assert_matches({"y": ys[step // 2 % 2]}, oracle(embedding())({"tokens": tokens}))
    assert len(binds) == 2


def test_several_profiles(memory, logger):
    large = {"x": [(6, 8, 6, 6), (7, 8, 6, 6), (8, 8, 6, 6)]}
    data = built(convolution(), logger, BATCHES, large).serialize()
    engine = trt8.Runtime(logger).deserialize_cuda_engine(data)
    assert (engine.num_optimization_profiles, engine.num_io_tensors, engine.num_bindings) == (
        2,
        3,
        6,
    )
    assert engine.get_tensor_profile_shape("x", 1) == engine.get_profile_shape(1, 3) == large["x"]
    assert engine.get_binding_name(5) == "y [profile 1]"
    assert engine.get_binding_index("y [profile 1]") == 5

    context, feed = engine.create_execution_context(), {"x": normal(7, 8, 6, 6)}
    expected = oracle(convolution())(feed)
    assert not context.set_input_shape("x", (7, 8, 6, 6))
    assert context.set_optimization_profile_async(1, memory.stream)
    assert not context.set_input_shape("x", (4, 8, 6, 6))
    assert_matches(infer(context, memory, feed), expected)
    buffers = [memory.put(x) for x in (feed["x"], *map(np.zeros_like, expected.values()))]
    assert context.execute_v2([0, 0, 0, *map(memory.address, buffers)])
    assert_matches(dict(zip(expected, map(memory.get, buffers[1:]))), expected)


def test_sizes_that_the_data_decides(memory, logger):
    context = built(nonzero(), logger, {"x": [(1,), (4,), (8,)]}).create_execution_context()
    values = np.array([0, 3, 0, 1, 1], np.float32)
    x, y = memory.put(values), memory.put(np.zeros(5, np.int64))
    context.set_input_shape("x", (5,))
    assert (context.get_tensor_shape("y"), context.get_max_output_size("y")) == ((1, -1), 40)
    context.set_tensor_address("x", memory.address(x))
    context.set_tensor_address("y", memory.address(y))
    assert context.execute_async_v3(memory.stream)
    assert context.get_tensor_shape("y") == (1, 3)
    assert memory.get(y)[:3].tolist() == [1, 3, 4]

    allocator = Allocator(memory)
    assert context.set_output_allocator("y", allocator)
    assert context.execute_async_v3(memory.stream)
    assert allocator.result(np.int64).tolist() == [[1, 3, 4]]


def test_a_size_with_no_bound_gets_more_room(memory, logger):
    proto = model(
        "(float start, float limit) => (float[n] y) { y = Range(start, limit, step) }", step=1.0
    )
    engine, count = built(proto, logger), 300_000
    inputs = [memory.put(np.float32(value)) for value in (0, count)]
    context, allocator = engine.create_execution_context(), Allocator(memory)
    context.set_output_allocator("y", allocator)
    assert context.execute_v2([*map(memory.address, inputs), 0])
    assert len(allocator.sizes) == 2
    np.testing.assert_array_equal(allocator.result(np.float32), np.arange(count))

    context = engine.create_execution_context()
    for succeeds in (False, True):
        y = memory.put(np.zeros(context.get_max_output_size("y") // 4, np.float32))
        assert context.execute_v2(list(map(memory.address, [*inputs, y]))) is succeeds
    assert "needs more room for ['y']" in logger.take()
    np.testing.assert_array_equal(memory.get(y)[:count], np.arange(count))


def test_a_shape_input_is_read_at_each_run_from_wherever_it_is(memory, logger):
    builder, network, config = parsed(reshape(), logger)
    assert [network.get_input(i).is_shape_tensor for i in (0, 1)] == [False, True]
    profile = builder.create_optimization_profile()
    profile.set_shape_input("sizes", [2, 2], [3, 4], [6, 6])
    config.add_optimization_profile(profile)
    engine = builder.build_engine_with_config(network, config)
    assert engine.is_shape_inference_io("sizes")
    assert engine.get_tensor_location("sizes") == trt.TensorLocation.HOST
    assert engine.get_tensor_profile_values(0, "sizes") == [[2, 2], [3, 4], [6, 6]]

    context, x, y = (
        engine.create_execution_context(),
        memory.put(normal(12)),
        memory.put(normal(12)),
    )
    context.set_tensor_address("x", memory.address(x))
    context.set_tensor_address("y", memory.address(y))
    assert context.infer_shapes() == ["sizes"]

    def check(*sizes):
        assert context.get_tensor_shape("y") == sizes
        assert context.execute_async_v3(memory.stream)
        expected = oracle(reshape())({"x": normal(12), "sizes": np.array(sizes)})
        assert_matches({"y": memory.get(y).reshape(sizes)}, expected)

    on_host, on_device = np.array([3, 4]), memory.put(np.array([4, 3]))
    context.set_tensor_address("sizes", on_host.ctypes.data)
    check(3, 4)
    on_host[:] = 2, 6
    check(2, 6)
    on_host[:] = 1, 12
    assert not context.execute_async_v3(memory.stream)
    assert "cannot have the values [1, 12]" in logger.take()
    context.set_tensor_address("sizes", memory.address(on_device))
    check(4, 3)


def test_the_profiler_gets_each_layer(memory, logger):
    class Profiler(trt.IProfiler):
        def report_layer_time(self, layer_name, ms):
            times.append((layer_name, ms))

    times, feed = [], {"x": normal(2, 8, 6, 6)}
    engine = built(convolution(), logger, BATCHES)
    context = engine.create_execution_context()
    context.profiler = Profiler()
    assert_matches(infer(context, memory, feed), oracle(convolution())(feed))
    report = engine.create_engine_inspector().get_engine_information(
        trt.LayerInformationFormat.JSON
    )
    assert json.loads(report) == {"Layers": [name for name, _ in times], "Bindings": list(engine)}
    assert 0 < sum(ms for _, ms in times) < 1000


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_the_inspector_in_detail(target, logger, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", target)
    builder, network, config = parsed(convolution(), logger, BATCHES)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.set_flag(trt.BuilderFlag.FP16)
    engine = builder.build_engine_with_config(network, config)
    inspector, form = engine.create_engine_inspector(), trt.LayerInformationFormat
    layers = [
        json.loads(inspector.get_layer_information(i, form.JSON)) for i in range(engine.num_layers)
    ]
    assert layers == json.loads(inspector.get_engine_information(form.JSON))["Layers"]
    (fused,) = (layer for layer in layers if layer["LayerType"].startswith("conv"))
    assert "[ONNX Layer: conv]\x1f[ONNX Layer: relu]" in fused["Metadata"]
    first, last = layers[0]["Inputs"][0], layers[-1]["Outputs"][0]
    assert (first["Name"], first["Dimensions"]) == ("x", [2, 8, 6, 6])
    assert (last["Name"], last["Dimensions"]) == ("y", [2, 8])
    assert last["Format/Datatype"] == "Row major linear FP32"
    assert inspector.get_layer_information(0, form.ONELINE).startswith(
        f"Name: {layers[0]['Name']},"
    )
    assert inspector.get_layer_information(99, form.JSON) is None


def test_refit(memory, logger):
    engine, feed, other = (
        built(convolution(), logger, BATCHES),
        {"x": normal(2, 8, 6, 6)},
        convolution(1),
    )
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, logger)
    before = infer(context, memory, feed)
    assert (sorted(refitter.get_all_weights()), refitter.get_missing_weights()) == (
        ["bias", "kernel"],
        [],
    )
    assert refitter.get_all() == (["conv", "conv"], [trt.WeightsRole.KERNEL, trt.WeightsRole.BIAS])

    assert not refitter.set_named_weights("bias", normal(9))
    assert not refitter.set_named_weights("scale", normal(8))
    assert refitter.set_named_weights("bias", np.full(8, np.nan, np.float32))
    assert not refitter.refit_cuda_engine()
    assert_matches(infer(context, memory, feed), before, 0)

    bias = memory.put(normal(8, seed=1, scale=0.1))
    pointed = trt.Weights(trt.float32, memory.address(bias), 8)
    assert refitter.set_named_weights("bias", pointed, trt.TensorLocation.DEVICE)
    kernel = normal(8, 8, 3, 3, seed=1, scale=0.05).ravel()
    assert refitter.set_weights("conv", trt.WeightsRole.KERNEL, trt.Weights(kernel))
    assert refitter.refit_cuda_engine()
    assert_matches(infer(context, memory, feed), oracle(other)(feed))

    from_onnx = trt.OnnxParserRefitter(refitter, logger)
    assert not from_onnx.refit_from_bytes(embedding().SerializeToString())
    assert "other weights" in from_onnx.get_error(0).desc()
    assert from_onnx.refit_from_bytes(convolution().SerializeToString())
    assert refitter.refit_cuda_engine()
    assert_matches(infer(context, memory, feed), before, 0)


@pytest.mark.parametrize("kind", [trt.IStreamReader, trt.IStreamReaderV2])
def test_an_engine_comes_from_a_stream_reader(on_cpu, logger, kind):
    class Reader(kind):
        def read(self, size, stream=None):
            return file.read(min(size, 1000))

    file = io.BytesIO(built(embedding(), logger).serialize())
    assert list(trt.Runtime(logger).deserialize_cuda_engine(Reader())) == ["tokens", "y"]


def test_engines_pass_between_the_two_interfaces(memory, logger, where):
    feed = {"x": normal(2, 8, 6, 6)}
    native = glassrt.build(convolution(), shapes=BATCHES, target=where, opt_level=0)
    data = with_ultralytics_prefix(native.serialize())
    engine = trt.Runtime(logger).deserialize_cuda_engine(data)
    assert engine.get_tensor_profile_shape("x", 0) == BATCHES["x"]
    assert_matches(infer(engine.create_execution_context(), memory, feed), native.run(feed), 0)
    with engine.serialize() as again:
        assert memoryview(again).nbytes == again.nbytes
        assert_matches(glassrt.load(again, where).run(feed), oracle(convolution())(feed))


@pytest.mark.parametrize("magic", [b"ftrt", b"ptrt"])
@pytest.mark.parametrize("wrap", [bytes, with_ultralytics_prefix])
def test_an_engine_of_tensorrt_is_recognized(on_cpu, logger, magic, wrap):
    data = wrap(magic + bytes(200))
    assert trt.Runtime(logger).deserialize_cuda_engine(data) is None
    assert "build from the ONNX file" in logger.take()
    with pytest.raises(glassrt.ModelError, match="a TensorRT engine"):
        glassrt.build(data)


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04", b"\xff\xff\xff\xff{", b"\2\0\0\0{}"])
def test_a_damaged_engine_is_a_logged_error(on_cpu, logger, data):
    assert trt.Runtime(logger).deserialize_cuda_engine(data) is None
    assert "engine" in logger.take()


@pytest.mark.filterwarnings("ignore:specialized the engine")
def test_an_engine_that_is_compiled_at_first_use_gives_true_shapes(memory, logger):
    proto = model(
        """(float[2, 4] x, int64[1] axes, float limit) => (int64[a, b] y, float[c] steps) {
            sums = ReduceSum(x, axes)  y = NonZero(sums)  steps = Range(zero, limit, one) }""",
        zero=0.0,
        one=1.0,
    )
    feed = {
        "x": np.float32([[0, 1, 0, 1], [0, 1, 0, 0]]),
        "axes": np.array([0]),
        "limit": np.array(2000, np.float32),
    }
    context = built(proto, logger).create_execution_context()
    buffers = {name: memory.put(array) for name, array in feed.items()}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, memory.address(buffer))
    expected = oracle(proto)(feed)
    allocators = {name: Allocator(memory) for name in expected}
    for name, allocator in allocators.items():
        context.set_output_allocator(name, allocator)
    assert context.execute_async_v3(memory.stream)
    assert_matches({n: allocators[n].result(x.dtype) for n, x in expected.items()}, expected)
    assert context.get_tensor_shape("y") == expected["y"].shape


def test_an_engine_may_have_metadata_of_its_own_about_tensorrt(on_cpu, logger):
    engine = glassrt.build(convolution(), target="cpu")
    engine.metadata["tensorrt"] = "10.3"
    loaded = trt.Runtime(logger).deserialize_cuda_engine(engine.serialize())
    assert list(loaded) == ["x", "features", "y"]
