"""The CUDA runtime on the mock driver, and the mistakes that the mock has to notice."""

import numpy as np
import pytest

import glassrt
from tests.support.gpu_arrays import gpu_copy
from tests.support.marks import thorough
from tests.support.models import assert_matches, check, model, normal, oracle

cu = pytest.importorskip("cuda.bindings.driver")

DENSE = model("(float[n,16] x) => (y) { h = MatMul(x, w)  y = Tanh(h) }", w=normal(16, 16))
DOUBLING = model(
    """(float[4] x, int64 n) => (y) { y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] v)
        => (bool go, float[4] w) { go = Identity(c)  w = Add(v, v) }> }"""
)


@pytest.mark.parametrize("architecture", [90, thorough(80)])
def test_a_run_is_one_graph_launch_and_closing_frees_everything(mock_gpu, architecture):
    gpu = mock_gpu(architecture)
    engine = check(DENSE, {"x": normal(5, 16)}, {"x": normal(5, 16, seed=1)}, target="cuda")
    assert (gpu.calls["cuGraphInstantiate"], gpu.calls["cuGraphLaunch"]) == (1, 2)
    assert gpu.used_bytes and gpu.pinned_bytes
    engine.close()
    assert gpu.holdings() == {}


def test_a_loop_is_a_conditional_node(mock_gpu):
    gpu = mock_gpu()
    check(DOUBLING, *({"x": normal(4), "n": np.array(n)} for n in (3, 0)), target="cuda")
    assert gpu.calls["cuGraphLaunch"] == 2 and gpu.calls["cuGraphAddNode"]


def test_strided_gpu_arrays_go_in_and_out(mock_gpu):

    mock_gpu()
    x = normal(16, 5)
    engine = glassrt.build(DENSE, target="cuda", opt_level=0)
    y = engine.run({"x": gpu_copy(x).transpose([1, 0])})["y"]
    assert_matches({"y": y.transpose([1, 0]).numpy().T}, oracle(DENSE)({"x": x.T}))


@pytest.mark.parametrize(("waits", "expected"), [(True, 2), (False, 1)])
def test_the_mock_shows_a_missing_wait_in_a_graph(mock_gpu, waits, expected):
    from glassrt.runtime.cuda import contexts, driver, streams

    mock_gpu()
    with contexts.current(0):
        main, side = streams.new_stream(), streams.new_stream()
        address, event = int(cu.cuMemAlloc(1)[1]), cu.cuEventCreate(0)[1]

        def order(first, second):
            driver.check(cu.cuEventRecord(event, first))
            driver.check(cu.cuStreamWaitEvent(second, event, 0))

        def capture(joins):
            cu.cuStreamBeginCapture(main, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            order(main, side)
            cu.cuMemsetD8Async(address, 1, 1, main)
            if waits:
                order(main, side)
            cu.cuMemsetD8Async(address, 2, 1, side)
            if joins:
                order(side, main)
            return driver.check(cu.cuStreamEndCapture(main))

        with pytest.raises(glassrt.DeviceError, match="unjoined"):
            capture(joins=False)
        cu.cuGraphLaunch(cu.cuGraphInstantiate(capture(joins=True), 0)[1], main)
        assert streams.download(main, address, np.dtype(np.uint8), ()) == expected
