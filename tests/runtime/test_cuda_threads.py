"""Our runs neither fail nor make others fail, beside threads that capture or wait for the GPU."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glassrt
from tests.runtime.test_one_graph import if_in_loop, two_steps
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import assert_matches, model, normal, oracle

pytest.importorskip("cuda.bindings")
from cuda.bindings import driver as cu

from glassrt.runtime.commands import CallHost, Clear, Loop, Region
from glassrt.runtime.cuda.contexts import current, pushed
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.graphs import replayable
from glassrt.runtime.cuda.streams import new_stream
from glassrt.trt.cuda_device import CudaDevice

EXPAND = model("(float[1] x, int64[1] n) => (y) { y = Expand(x, n) }")
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def build(proto):
    return glassrt.build(proto, target="cuda", opt_level=0)


def expands(engine, count):
    y = engine.run({"x": gpu_copy(np.float32([7])), "n": gpu_copy([count])})["y"]
    assert y.numpy().tolist() == [7] * count


@contextlib.contextmanager
def capturing(graphs):
    """As PyTorch does. Gives the stream, and appends the executable graph."""
    with pushed(current(0).handle):
        stream = new_stream()
        check(cu.cuStreamBeginCapture(stream, GLOBAL))
        try:
            yield stream
        finally:
            ended = cu.cuStreamEndCapture(stream)
        graphs.append(check(cu.cuGraphInstantiate(check(ended), 0)))


def test_new_shapes_while_another_thread_waits_for_the_device(any_gpu, request):
    proto, done = two_steps()[0], threading.Event()
    engine, expected, handle = build(proto), oracle(proto), current(0).handle

    def wait_for_device():
        with pushed(handle):
            while not done.wait(1e-5):
                check(cu.cuCtxSynchronize())

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait_for_device)
        try:
            for rows in range(1, 200 if request.node.get_closest_marker("gpu") else 4):
                feed = {"x": normal(rows, 64)}
                assert_matches(engine.run(feed), expected(feed))
        finally:
            done.set()
        waiting.result()


def test_two_threads_with_sizes_on_the_gpu(any_gpu):
    engine = build(EXPAND)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda count: expands(engine, count), range(1, 16)))


def test_runs_leave_another_threads_capture_whole(any_gpu):
    engine, flag, graphs = build(EXPAND), gpu_copy(np.uint8([0])), []

    def work():
        expands(engine, 3)
        assert engine.run({"x": [1.0], "n": [2]})["y"].tolist() == [1, 1]
        engine.close()

    with capturing(graphs) as stream, ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
        check(cu.cuMemsetD8Async(flag.address, 5, 1, stream))
    check(cu.cuGraphLaunch(graphs[0], stream))
    check(cu.cuStreamSynchronize(stream))
    assert flag.numpy().tolist() == [5]


def test_a_size_is_read_after_the_work_of_any_stream(any_gpu, request):
    nbytes = 1 << 30 if request.node.get_closest_marker("gpu") else 8
    context, ballast = build(EXPAND).context(), CudaDevice(0).allocate(nbytes)
    inputs, y = (
        {"x": gpu_copy(np.float32([7])), "n": gpu_copy([1])},
        gpu_copy(np.zeros(5, np.float32)),
    )
    with current(0):
        stream = new_stream()
        for _ in range(100):  # tens of milliseconds on a GPU
            check(cu.cuMemsetD8Async(ballast.address, 0, nbytes, stream))
        check(cu.cuMemsetD8Async(inputs["n"].address, 5, 1, stream))
    context.enqueue(inputs, {"y": y}, stream)
    assert context.result_shapes() == {"y": (5,)}
    assert y.numpy().tolist() == [7] * 5


def test_a_loop_joins_the_callers_capture_and_its_replays_are_waited_for(any_gpu):
    proto, feeds = if_in_loop()
    context, graphs = build(proto).context(), []
    outputs = {"y": gpu_copy(np.zeros((3, 4), np.float32)), "trips": gpu_copy(0)}
    binding = context.bind({name: gpu_copy(x) for name, x in feeds[0].items()}, outputs)
    with capturing(graphs) as stream:
        binding.launch(stream)
    check(cu.cuGraphLaunch(graphs[0], stream))
    context.result_shapes()
    assert_matches({name: x.numpy() for name, x in outputs.items()}, oracle(proto)(feeds[0]))


def test_a_library_is_called_in_each_run_and_never_captured(any_gpu):
    flags, streams = gpu_copy(np.zeros(16, np.uint8)), []
    status, condition, mark = flags.address, flags.address + 8, flags.address + 9

    def library(stream):
        check(cu.cuCtxSynchronize())  # as another thread might
        check(cu.cuMemsetD8Async(condition, 1, 2, stream))
        streams.append(stream)

    call = CallHost("library", library, capturable=True)
    body = [call, Clear("stop", Region(condition, 1))]
    commands = [call, Clear("unmark", Region(mark, 1)), Loop("loop", condition, status, body)]
    with current(0):
        stream, ready = new_stream(), replayable(current(0), commands)
        for _ in range(2):
            ready.launch(stream)
        check(cu.cuStreamSynchronize(stream))
    assert streams == [stream] * 4 and flags.numpy()[8:10].tolist() == [0, 1]


@pytest.mark.parametrize(("version", "edges"), [(13000, 1), (12020, 0)])
def test_a_graph_has_dependent_launch_and_needs_no_capture(mock_gpu, version, edges):
    gpu, (proto, feed) = mock_gpu(version=version), two_steps()
    engine = build(proto)
    for graphs in (True, False):
        assert_matches(engine.context(graphs).run(feed), oracle(proto)(feed))
    assert (gpu.early_edges, gpu.early_launches) == (edges, 1)
    assert gpu.calls["cuGraphAddKernelNode"] == 2 and not gpu.calls["cuStreamBeginCapture"]


def test_the_mock_fails_a_capture_when_any_thread_waits_for_the_device(mock_gpu):
    mock_gpu()

    def wait_for_device():
        with current(0):
            return cu.cuCtxSynchronize()[0]

    with pytest.raises(glassrt.DeviceError, match="invalidated"), capturing([]):
        assert ThreadPoolExecutor(1).submit(wait_for_device).result()
