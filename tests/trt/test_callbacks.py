"""Allocators, error recorders, debug listeners, progress monitors, events and captures."""

import gc

import numpy as np
import pytest

from glassrt import trt
from glassrt.trt.devices import script_device
from tests.support.models import assert_matches, model, normal, oracle
from tests.trt.conftest import HostMemory
from tests.trt.support import built, convolution, infer, parsed, reshape


class DriverMemory:
    """As the `memory` fixture, for the mock card too."""

    def __init__(self):
        self.device = script_device()
        with self.device.activated():
            self.stream = self.device.new_stream()

    def put(self, array):
        return self.device.copy_of(np.asarray(array))._memory

    def address(self, array):
        return array.address

    def get(self, array):
        return self.device.read(array.address, array.dtype, array.shape, self.stream)


@pytest.fixture
def gpu(any_gpu, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "")
    return DriverMemory()


class Pool(trt.IGpuAllocator):
    def __init__(self, device):
        super().__init__()
        self.device, self.blocks, self.full = device, {}, False

    def allocate(self, size, alignment, flags):
        if self.full:
            return None
        block = self.device.allocate(size + alignment)
        address = -(-block.address // alignment) * alignment
        self.blocks[address] = block, size
        return address

    def deallocate(self, memory):
        del self.blocks[memory]
        return True

    def contents(self):
        read = self.device.read
        return [read(at, np.dtype("u1"), (n,)).tobytes() for at, (_, n) in self.blocks.items()]


def two_steps():
    return model(
        "(float[n, 16] x) => (y) { a = Mul(x, w)\n b = Softmax <axis = 0> (a)\n y = Softmax(b) }",
        w=normal(16),
    )


def test_weights_and_arenas_come_from_the_allocator_and_go_back(gpu, logger):
    proto, pool = two_steps(), Pool(gpu.device)
    data = built(proto, logger).serialize()
    runtime = trt.Runtime(logger)
    runtime.gpu_allocator = pool
    engine = runtime.deserialize_cuda_engine(data)
    (weights,) = pool.contents()
    assert normal(16).tobytes() in weights
    context = engine.create_execution_context()
    for rows in (2, 300, 2):  # with no profile, the arena has to grow
        feed = {"x": normal(rows, 16)}
        assert_matches(infer(context, gpu, feed), oracle(proto)(feed))
    assert max(map(len, pool.contents())) >= 300 * 16 * 4

    pool.full = True
    assert engine.create_execution_context() is None
    assert runtime.deserialize_cuda_engine(data) is None
    assert logger.take().count("the GPU allocator gave no memory") == 2
    del context
    gc.collect()
    assert pool.contents() == [weights]
    del engine
    gc.collect()
    assert not pool.blocks


def test_a_first_run_with_a_shape_input_on_the_host_can_be_captured(gpu, logger):
    from cuda.bindings import driver as cu

    from glassrt.runtime.cuda.driver import check

    context, x = built(reshape(), logger).create_execution_context(), normal(12)
    sizes, on_gpu, y = np.array([3, 4]), gpu.put(x), gpu.put(np.zeros((3, 4), np.float32))
    elsewhere = gpu.put(sizes)
    for name, address in {"x": on_gpu.address, "y": y.address}.items():
        context.set_tensor_address(name, address)
    with gpu.device.activated():
        check(cu.cuStreamBeginCapture(gpu.stream, cu.CUstreamCaptureMode(0)))
        context.set_tensor_address("sizes", elsewhere.address)
        assert not context.execute_async_v3(gpu.stream)
        assert "must lie in the host's memory" in logger.take()
        context.set_tensor_address("sizes", sizes.ctypes.data)
        assert context.execute_async_v3(gpu.stream)
        graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(gpu.stream)), 0))
        expected = oracle(reshape())({"x": x, "sizes": sizes})
        sizes[:] = 0  # the graph keeps the values that it was captured with
        context._prepared.clear()
        check(cu.cuGraphLaunch(graph, gpu.stream))
    assert_matches({"y": gpu.get(y)}, expected)


def test_the_input_is_free_once_its_event_has_passed(gpu, logger):
    context, x = built(two_steps(), logger).create_execution_context(), normal(2, 16)
    on_gpu, y, zeros = gpu.put(x), gpu.put(0 * x), 0 * x
    context.set_input_shape("x", x.shape)
    for name, array in {"x": on_gpu, "y": y}.items():
        context.set_tensor_address(name, array.address)
    with gpu.device.activated():
        event, other = gpu.device.new_event(True), gpu.device.new_stream()
        assert context.set_input_consumed_event(int(event))
        assert context.get_input_consumed_event() == int(event)
        assert context.execute_async_v3(gpu.stream)
        gpu.device.wait(event)
        gpu.device.upload(on_gpu.address, zeros.ctypes.data, zeros.nbytes, other)
        gpu.device.synchronize(other)
    assert_matches({"y": gpu.get(y)}, oracle(two_steps())({"x": x}))


class Errors(trt.IErrorRecorder):
    def __init__(self):
        trt.IErrorRecorder.__init__(self)
        self.errors = []

    def report_error(self, val, desc):
        self.errors.append((val, desc))
        return False


def test_a_recorder_takes_the_errors_and_is_inherited(on_cpu, logger):
    runtime, recorder = trt.Runtime(logger), Errors()
    runtime.error_recorder = recorder
    engine = runtime.deserialize_cuda_engine(built(reshape(), logger).serialize())
    context = engine.create_execution_context()
    assert context.error_recorder is engine.error_recorder is recorder
    assert not context.set_input_shape("x", (5,))
    ((code, text),) = recorder.errors
    assert code == trt.ErrorCodeTRT.INVALID_ARGUMENT and '"x" cannot have shape [5]' in text
    assert not logger.take()
    context.error_recorder = None
    assert not context.set_input_shape("x", (5,)) and logger.take()
    assert not context.set_input_shape("absent", (5,)) and logger.take()
    assert len(recorder.errors) == 1


def test_supports_model_gives_the_runs_of_nodes(logger):
    network = trt.Builder(logger).create_network()
    parser = trt.OnnxParser(network, logger)
    assert parser.supports_model(reshape().SerializeToString()) == (True, [([0, 1], True)])
    assert network.num_layers == 0
    odd = model(
        """(float[2] x) => (y) {
            a = Relu(x)  b = Neg(a)  c = mine.Odd(b)  d = Abs(c)  e = mine.Odder(d)  y = Exp(e) }"""
    )
    assert not parser.supports_model_v2(odd.SerializeToString())
    runs = list(map(parser.get_subgraph_nodes, range(parser.num_subgraphs)))
    assert runs == [[0, 1], [3], [5]] and not parser.is_subgraph_supported(0)
    assert "Odder" in logger.take()
    assert parser.supports_model(b"junk") == (False, [])
    assert parser.parse(convolution().SerializeToString())
    assert parser.get_layer_output_tensor("conv", 0).name == "summed"


def test_a_builder_has_an_allocator_and_a_recorder_too(logger, monkeypatch):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "emulator")
    builder, network, config = parsed(two_steps(), logger, {"x": [(1, 16), (2, 16), (64, 16)]})
    pool, recorder = Pool(script_device()), Errors()
    builder.gpu_allocator, builder.error_recorder = pool, recorder
    context = builder.build_engine_with_config(network, config).create_execution_context()
    feed = {"x": normal(64, 16)}
    assert_matches(infer(context, HostMemory(), feed), oracle(two_steps())(feed))
    assert len(pool.blocks) == 2  # the weights, and one arena for the whole profile
    assert builder.build_serialized_network(builder.create_network(), config) is None
    assert recorder.errors[0][0] == trt.ErrorCodeTRT.INVALID_CONFIG


class Listener(trt.IDebugListener):
    def __init__(self):
        trt.IDebugListener.__init__(self)
        self.seen = {}

    def process_debug_tensor(self, addr, location, type, shape, name, stream):
        self.seen[name] = script_device().read(addr, np.dtype(trt.nptype(type)), shape, stream)


def test_a_listener_sees_the_debug_tensors_that_are_on(logger, memory):
    builder, network, config = parsed(convolution(), logger)
    for tensor in (network.get_input(0), network[0].get_output(0), network.get_output(1)):
        assert network.mark_debug(tensor) and network.is_debug_tensor(tensor)
    data = builder.build_serialized_network(network, config)
    engine = trt.Runtime(logger).deserialize_cuda_engine(data)
    assert list(engine) == ["x", "features", "y"] and engine.is_debug_tensor("summed")
    context, listener = engine.create_execution_context(), Listener()
    assert context.set_debug_listener(listener)
    infer(context, memory, {"x": normal(1, 8, 6, 6)})
    assert not listener.seen and not context.get_debug_state("summed")
    assert not context.set_tensor_debug_state("pooled", True) and "pooled" in logger.take()

    assert context.set_all_tensors_debug_state(True)
    proto, feed = convolution(), {"x": normal(3, 8, 6, 6)}
    proto.graph.output.add(name="summed")
    expected = oracle(proto)(feed) | feed
    got = infer(context, memory, feed)
    assert list(listener.seen) == ["x", "summed", "y"]
    assert_matches({name: (got | listener.seen)[name] for name in expected}, expected)


def test_a_debug_tensor_has_the_size_that_the_data_gave_it(logger, memory):
    proto = model("(float[n] x) => (y) { at = NonZero(x)\n y = ReduceSum(at) }")
    builder, network, config = parsed(proto, logger)
    network.mark_debug(network[0].get_output(0))
    context = builder.build_engine_with_config(network, config).create_execution_context()
    context.set_debug_listener(listener := Listener())
    context.set_tensor_debug_state("at", True)
    infer(context, memory, {"x": np.float32([0, 2, 0, 3])})
    assert listener.seen["at"].tolist() == [[1, 3]]


class Monitor(trt.IProgressMonitor):
    def __init__(self, cancel_in=None):
        trt.IProgressMonitor.__init__(self)
        self.open, self.finished, self.cancel_in = {}, {}, cancel_in

    def phase_start(self, phase_name, parent_phase, num_steps):
        assert parent_phase == next(reversed(self.open), None)
        self.open[phase_name] = list(range(num_steps))

    def step_complete(self, phase_name, step):
        assert self.open[phase_name].pop(0) == step
        return phase_name != self.cancel_in

    def phase_finish(self, phase_name):
        self.finished[phase_name] = self.open.pop(phase_name)


@pytest.mark.parametrize(
    ("target", "cancel_in"), [("cpu", None), ("cpu", "Building engine"), ("sm_90", "Compiling")]
)
def test_a_monitor_follows_a_build_and_may_cancel_it(
    target, cancel_in, logger, monkeypatch, tmp_path
):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", target)
    monkeypatch.setenv("GLASSRT_CACHE_DIR", str(tmp_path))
    builder, network, config = parsed(two_steps(), logger)
    config.progress_monitor = monitor = Monitor(cancel_in)
    data = builder.build_serialized_network(network, config)
    assert not monitor.open
    if cancel_in:
        assert data is None and "cancelled" in logger.take() and monitor.finished[cancel_in]
    else:
        assert data and monitor.finished == {"Building engine": []}
