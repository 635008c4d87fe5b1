"""A fault belongs to its own launch, although the host does not wait for it."""

import gc

import numpy as np
import pytest

import glassrt
from glassrt import trt
from glassrt.runtime.commands import Clear
from tests.support.gpu_arrays import gpu_copy
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.trt.support import Recorder

WEIGHTS = {"table": normal(10, 32), "w": normal(32, 32, scale=0.2)}
GOOD, BAD = np.array([0, 9, -3, 4]), np.array([0, 10, -3, 4])
# The step that reports the fault decides which word it goes into, and who clears that.
LOOKUPS = {
    "only step": "y = Gather(table, i)",
    "first step": "g = Gather(table, i)  h = MatMul(g, w)  y = MatMul(h, w)",
    "second step": "h = MatMul(x, w)  y = Gather(h, i)",
    "third step": "h = MatMul(x, w)  m = MatMul(h, w)  y = Gather(m, i)",
}


def lookup(name):
    used = {
        key: array for key, array in WEIGHTS.items() if f"{key}," in LOOKUPS[name] or key == "w"
    }
    return model(f"(int64[4] i, float[10,32] x) => (y) {{ {LOOKUPS[name]} }}", **used)


def on_gpu(**arrays):

    return {name: gpu_copy(array) for name, array in arrays.items()}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_fails_its_own_launch_only(name, any_gpu):
    proto, x = lookup(name), normal(10, 32)
    context = glassrt.build(proto, target="cuda", opt_level=0).context()
    outputs = on_gpu(y=np.zeros((4, 32), np.float32))
    good, bad = (context.bind(on_gpu(i=i, x=x), outputs) for i in (GOOD, BAD))
    expected = oracle(proto)({"i": GOOD, "x": x})

    for binding in (good, bad):
        binding.launch()
    with pytest.raises(glassrt.InputError, match="out of range"):
        context.result_shapes()
    for binding in (bad, bad, good):
        binding.launch()
    assert context.result_shapes() == {"y": (4, 32)}
    assert_matches({"y": outputs["y"].numpy()}, expected)
    bad.launch()
    assert_matches(context.run({"i": GOOD, "x": x}), expected)


@pytest.mark.parametrize(("rows", "clears"), [(4, False), (0, True)])
def test_a_run_needs_a_memset_only_if_a_leading_step_is_empty(rows, clears):
    proto = model(f"(int64[n] i) => (y) {{ {LOOKUPS['first step']} }}", **WEIGHTS)
    context = glassrt.build(proto, target="emulator").context()
    context.run({"i": GOOD[:rows]})
    executor = context._executor(context._last)
    commands = executor.commands(executor.last_sizes, [0, 0])
    assert any(isinstance(command, Clear) for command in commands) == clears


def test_an_overflow_in_a_launch_is_an_error_until_a_run_widens_it(any_gpu):
    proto = model("(float[4,32] x) => (y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=WEIGHTS["w"])
    engine, feed = (
        glassrt.build(proto, "fp16", target="cuda", opt_level=0),
        {"x": normal(4, 32, scale=1e6)},
    )
    context, outputs = engine.context(), on_gpu(y=np.zeros((4, 32), np.float32))
    binding = context.bind(on_gpu(**feed), outputs)
    binding.launch()
    with pytest.raises(glassrt.InputError, match=r'node "h".*too large for FP16.*samples'):
        context.result_shapes()
    with pytest.warns(glassrt.GlassWarning, match="too large for FP16"):
        engine.run(feed)
    binding.launch()
    context.result_shapes()
    assert_matches({"y": outputs["y"].numpy()}, oracle(proto)(feed), TOLERANCE["fp16"])


@pytest.mark.parametrize("fault", ["out of range", "too large for FP16"])
def test_the_logger_hears_of_a_fault_that_the_script_waited_out(fault, any_gpu, monkeypatch):
    from glassrt.trt.cuda_device import CudaDevice

    monkeypatch.setenv("GLASSRT_TRT_TARGET", "cuda")
    logger, device, x = Recorder(), CudaDevice(0), normal(10, 32)
    data = glassrt.build(lookup("third step"), "fp16", target="cuda", opt_level=0).serialize()
    context = trt.Runtime(logger).deserialize_cuda_engine(data).create_execution_context()
    good = on_gpu(i=GOOD, x=x, y=np.zeros((4, 32), np.float32))
    bad = good | (on_gpu(i=BAD) if fault == "out of range" else on_gpu(x=x * 1e6))

    def run_and_wait(context, arrays):
        for name, array in arrays.items():
            context.set_tensor_address(name, array.address)
        assert context.execute_async_v3(0)
        with device.activated():
            device.synchronize(0)

    for arrays in (good, bad, good):
        run_and_wait(context, arrays)
    assert fault in logger.take()
    run_and_wait(context, good)
    assert context.execute_v2([good[name].address for name in context.engine])
    assert not logger.take()

    run_and_wait(context, bad)
    del context
    gc.collect()
    assert fault in logger.take()
