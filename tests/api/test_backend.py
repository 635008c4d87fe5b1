import numpy as np
import onnx
import pytest

import glassrt
from tests.conftest import why_no_gpu
from tests.support.models import model, normal

backend = glassrt.backend
SUBTRACT = model("(float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }")
A, B = normal(3), normal(3, seed=1)


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}, [onnx.numpy_helper.from_array(A), B]])
def test_inputs_by_position_or_by_name(inputs):
    outputs = backend.run_model(SUBTRACT, inputs, "CPU")
    np.testing.assert_array_equal(outputs[0], A - B)
    assert outputs["y"] is outputs[0]


def test_the_target_keyword_overrides_the_device():
    assert backend.prepare(SUBTRACT, "CPU", target="emulator").engine.target == "emulator"


def test_run_node_with_an_omitted_input(target):
    node = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    (y,) = backend.run_node(node, [A, np.float32(0)], target=target, opt_level=0)
    np.testing.assert_array_equal(y, np.minimum(A, 0))


def test_devices():
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA:0") == (why_no_gpu() is None)
    assert not backend.supports_device("TPU")


def test_mistakes_are_named():
    with pytest.raises(glassrt.InputError, match="1 were given"):
        backend.run_model(SUBTRACT, [A], "CPU")
    with pytest.raises(glassrt.BuildError, match="precison"):
        backend.prepare(SUBTRACT, "CPU", precison="fp16")
