"""Callers destroy streams and CUDA contexts while engines and arrays still exist."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glassrt
from glassrt import trt
from tests.support.command_line import python
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import model, normal

pytest.importorskip("cuda.bindings")
from cuda.bindings import driver as cu

from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.target import gpu_architecture

RELU = model("(float[4,64] x) => (y) { y = Relu(x) }")
X = normal(4, 64)
Y = np.maximum(X, 0)


@functools.cache
def engine_file(architecture):
    return glassrt.build(RELU, "fp32", target=f"sm_{architecture}", opt_level=0).serialize()


def load():
    return glassrt.load(engine_file(gpu_architecture(0)), "cuda")


def own_context():
    gpu_architecture(0)  # starts the driver
    return check(getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate)(None, 0, 0))


def run_strided(engine):
    """It takes the runtime's own kernels, which each context has to load."""
    result = engine.run({"x": gpu_copy(X.T).transpose([1, 0])})["y"]
    np.testing.assert_array_equal(result.numpy(), Y)
    return result


def run_through_trt():
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(engine_file(gpu_architecture(0)))
    context, x, y = engine.create_execution_context(), gpu_copy(X), gpu_copy(0 * X)
    assert context.execute_v2([x.address, y.address])
    np.testing.assert_array_equal(y.numpy(), Y)
    return context, x, y


@pytest.mark.parametrize("graphs", [True, False])
def test_a_stream_may_be_destroyed_after_a_launch(any_gpu, graphs):
    context, x = load().context(graphs), gpu_copy(X)
    for _ in range(2):
        y = gpu_copy(0 * X)
        binding = context.bind({"x": x}, {"y": y})
        with current(0):
            stream = int(check(cu.cuStreamCreate(1)))
        binding.launch(stream)
        binding.launch(stream)  # the second takes the short way
        check(cu.cuStreamDestroy(stream))
        assert context.result_shapes() == {"y": X.shape}
        np.testing.assert_array_equal(y.numpy(), Y)
    np.testing.assert_array_equal(context.run({"x": X})["y"], Y)
    context.close()


def a_context_for_each_job():
    for own in [own_context() for _ in range(3)]:
        check(cu.cuCtxSetCurrent(own))
        run_through_trt()
        run_strided(load())
        gc.collect()
        check(cu.cuCtxDestroy(own))


def engines_outlive_their_contexts():
    kept = []
    for _ in range(3):
        own = own_context()
        engine = load()
        made = [engine, run_strided(engine), run_through_trt()]
        kept.clear()  # the last job's, whose addresses and handles may be this one's now
        gc.collect()
        run_strided(engine)
        check(cu.cuCtxDestroy(own))
        kept = made
    engine.close()


def using_what_was_destroyed_is_an_error():
    own = own_context()
    engine, y = load(), gpu_copy(X)
    binding = engine.context().bind({"x": gpu_copy(X)}, {"y": y})
    binding.launch(0)
    binding.launch(0)
    check(cu.cuCtxDestroy(own))
    own_context()
    stream = int(check(cu.cuStreamCreate(1)))
    uses = [functools.partial(binding.launch, on) for on in (0, stream)]
    uses += [lambda: engine.run({"x": X}), y.numpy, y.__dlpack__]
    for use in uses:
        with pytest.raises(glassrt.DeviceError, match="destroyed or reset"):
            use()
    run_strided(load())


def the_primary_context_is_reset():
    for is_current in (False, True):
        engine = load()
        result = run_strided(engine)
        if is_current:
            check(cu.cuCtxSetCurrent(current(0).handle))
        check(cu.cuDevicePrimaryCtxReset(0))
        with pytest.raises(glassrt.DeviceError, match="destroyed or reset"):
            engine.run({"x": X})
        again = load()
        run_strided(again)
        engine.close()
        del result
        run_strided(again)


def an_engine_stays_in_its_context():
    own_context()
    engine = load()
    with ThreadPoolExecutor(1) as pool:  # a thread with no context
        np.testing.assert_array_equal(pool.submit(engine.run, {"x": X}).result()["y"], Y)
    context, y = engine.context(), gpu_copy(0 * X)
    binding = context.bind({"x": gpu_copy(X)}, {"y": y})
    own_context()
    stream = int(check(cu.cuStreamCreate(1)))
    binding.launch(stream)
    context.result_shapes()
    np.testing.assert_array_equal(y.numpy(), Y)


PROGRAMS = [
    a_context_for_each_job,
    engines_outlive_their_contexts,
    using_what_was_destroyed_is_an_error,
    the_primary_context_is_reset,
    an_engine_stays_in_its_context,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_contexts_on_the_mock(mock_gpu, program):
    gpu = mock_gpu()
    program()
    gc.collect()
    assert gpu.holdings().keys() <= {"stream"}  # the program's own


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_contexts_on_a_gpu(program):
    """In a process of its own, since other tests' libraries would not survive it."""
    name = program.__name__
    done = python(
        "-X",
        "faulthandler",
        "-c",
        f"from tests.runtime.test_cuda_lifetimes import {name}; {name}()",
    )
    assert done.status == 0 and "Traceback" not in done.err, done.err


def test_the_mock_notices_a_destroyed_stream(mock_gpu):
    gpu = mock_gpu()
    with current(0):
        stream = check(cu.cuStreamCreate(0))
    cu.cuStreamDestroy(stream)
    cu.cuStreamSynchronize(stream)
    assert gpu.crashes.pop() == "a destroyed stream was used"
