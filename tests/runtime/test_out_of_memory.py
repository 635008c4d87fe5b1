"""Running out of memory is a clear error, keeps nothing, and leaves the process able to go on."""

import re
from unittest import mock

import numpy as np
import pytest

import glassrt
from glassrt.support.errors import OutOfMemoryError
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import assert_matches, model, normal, oracle

MIB = 1 << 20
# A row takes 256 bytes as input, 256 as output, and 2 KiB in the arena.
WIDE = model(
    "(float[n,64] x) => (y) { h = MatMul(x, up)  r = Relu(h)  y = MatMul(r, down) }",
    up=normal(64, 1024),
    down=normal(1024, 64),
)
EXPAND = model("(float[1] x, int64[1] n) => (y) { y = Expand(x, n) }")
RUNNING_SUM = model(
    "(float[1] x, int64[1] n) => (y) { e = Expand(x, n)  c = CumSum(e, a)  y = Gather(c, i) }",
    a=np.int64(0),
    i=[-1, 0, 0],
)
SMALL = {"x": normal(5, 64)}


@pytest.fixture(scope="module")
def wide_file():
    shapes = {"x": ((5, 64), (4000, 64), (8000, 64))}
    return glassrt.build(WIDE, "fp16", shapes, "sm_90", opt_level=0).serialize()


def runs_a_small_request(engine):
    assert_matches(engine.run(SMALL), oracle(WIDE)(SMALL), 1e-2)


def needed_and_free(error):
    numbers = re.search(r"([\d,]+) bytes.* has ([\d,]+) .*free", str(error.value))
    assert "out of memory" in str(error.value) and numbers, error.value
    return [int(number.replace(",", "")) for number in numbers.groups()]


def leave_free(gpu, nbytes):
    gpu.taken_by_others = gpu.memory_bytes - gpu.used_bytes - nbytes


def test_weights_that_do_not_fit(mock_gpu, wide_file):
    gpu = mock_gpu()
    leave_free(gpu, 1000)
    with pytest.raises(OutOfMemoryError) as error:
        glassrt.load(wide_file)
    assert needed_and_free(error) == [2 * 2 * 64 * 1024, 1000]
    assert gpu.holdings() == {}
    leave_free(gpu, 8 * MIB)
    runs_a_small_request(glassrt.load(wide_file))


def test_a_context_that_does_not_fit(mock_gpu, wide_file):
    gpu = mock_gpu()
    engine = glassrt.load(wide_file)
    before = gpu.holdings()
    leave_free(gpu, 100)
    with pytest.raises(OutOfMemoryError) as error:
        engine.context()
    needed, free = needed_and_free(error)
    assert needed > free == 100
    del error
    assert gpu.holdings() == before


def test_room_for_the_profile_is_not_taken_from_a_small_request(mock_gpu, wide_file):
    gpu = mock_gpu(pinnable_bytes=MIB)
    engine = glassrt.load(wide_file)
    leave_free(gpu, 9 * MIB)  # the typical shape's arena would fit, but then no input would
    runs_a_small_request(engine.context())


@pytest.mark.parametrize("arrays", ["host", "gpu", "bound"])
def test_a_run_that_does_not_fit_gives_back_what_it_took(mock_gpu, wide_file, arrays):
    gpu = mock_gpu()
    engine = glassrt.load(wide_file)
    x, y = normal(8000, 64), gpu_copy(normal(64, 8000)).transpose([1, 0])
    feed = {"x": x if arrays == "host" else gpu_copy(x)}
    leave_free(gpu, 7 * MIB)
    context, before = engine.context(), gpu.used_bytes
    with pytest.raises(OutOfMemoryError) as error:
        context.bind(feed, {"y": y}) if arrays == "bound" else context.run(feed)
    needed, free = needed_and_free(error)
    assert needed >= 8000 * 1024 * 2 and free <= 7 * MIB
    assert gpu.used_bytes == before
    runs_a_small_request(context)


def test_pinned_memory_that_runs_out(mock_gpu, wide_file):
    gpu = mock_gpu(pinnable_bytes=MIB)
    context = glassrt.load(wide_file).context()
    before = gpu.used_bytes
    with pytest.raises(OutOfMemoryError, match=r"pinning.*the host has") as error:
        context.run({"x": normal(4000, 64)})
    assert needed_and_free(error)[0] == 2 * 4000 * 64 * 4 + 16  # and two words of state
    assert (gpu.used_bytes, gpu.pinned_bytes) == (before, 0)
    runs_a_small_request(context)


@pytest.mark.parametrize(
    "call",
    [
        "cuDevicePrimaryCtxRetain",
        "cuStreamCreate",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
        "cuGraphInstantiate",
    ],
)
def test_any_call_may_run_out(mock_gpu, wide_file, call):
    gpu, made = mock_gpu(), []
    leave_free(gpu, 8 * MIB)

    def attempt():
        if not made:
            made.append(glassrt.load(wide_file))
        runs_a_small_request(made[0])

    gpu.failing[call] = "OUT_OF_MEMORY"
    with pytest.raises(OutOfMemoryError, match="out of memory") as error:
        attempt()
    assert made or gpu.holdings() == {}
    del gpu.failing[call], error
    attempt()
    made[0].close()
    assert gpu.holdings() == {}


def more_than_is_free():
    """Bytes that the card has, but not free, since the engine itself has taken more than 1 MiB."""
    from glassrt.runtime.cuda.driver import gpu_properties

    return gpu_properties(0).memory_bytes - MIB


@pytest.mark.parametrize("size", ["the card", "a petabyte"])
@pytest.mark.parametrize("arrays", ["host", "gpu"])
@pytest.mark.parametrize("proto", [EXPAND, RUNNING_SUM], ids=["output", "arena"])
def test_a_request_for_more_than_is_free(any_gpu, proto, arrays, size, monkeypatch):
    """With no host memory to stream from, that fails at once, and takes nothing from others."""
    monkeypatch.setattr("glassrt.runtime.streaming.streamer.available_host_bytes", lambda: 0)
    engine = glassrt.build(proto, target="cuda", opt_level=0)
    small = {"x": np.float32([2]), "n": np.array([5])}
    assert_matches(engine.run(small), oracle(proto)(small))
    nbytes = more_than_is_free() if size == "the card" else 1 << 50
    x = small["x"] if arrays == "host" else gpu_copy(small["x"])
    with pytest.raises(OutOfMemoryError) as error:
        engine.run({"x": x, "n": [nbytes // 4]})
    counts = [int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", str(error.value))]
    assert "out of memory" in str(error.value) and max(counts) >= nbytes - 4 * MIB
    assert_matches(engine.run(small), oracle(proto)(small))


def test_the_drivers_own_refusal_at_load_and_for_a_context(any_gpu):
    """Asking for the whole card stands in for filling it."""
    from cuda.bindings import driver as cu

    engine = glassrt.build(EXPAND, target="cuda", opt_level=0)
    small = {"x": np.float32([2]), "n": np.array([5])}
    assert_matches(engine.run(small), oracle(EXPAND)(small))
    allocate, nbytes = cu.cuMemAlloc, more_than_is_free()
    with mock.patch.object(cu, "cuMemAlloc", lambda _: allocate(nbytes)):
        for attempt in (engine.context, lambda: glassrt.load(engine.serialize())):
            with pytest.raises(OutOfMemoryError) as error:
                attempt()
            assert needed_and_free(error)[1] < nbytes
    assert_matches(glassrt.load(engine.serialize()).run(small), oracle(EXPAND)(small))
