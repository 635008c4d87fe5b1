"""ResNet-50, built layer by layer from its architecture, against its ONNX file."""

import numpy as np
import pytest
from onnx import numpy_helper

from glassrt import trt
from tests.support.models import assert_matches, normal, oracle
from tests.trt.layers.support import Script, constant, out, run
from zoo import zoo

SHAPES = (1, 3, 32, 32), (2, 3, 64, 64), (8, 3, 224, 224)
Op, Matrix = trt.ElementWiseOperation, trt.MatrixOperation


def resnet50(n, x, parameters, with_norms):
    """`parameters` gives each kernel and bias in turn. The file has its batch norms folded in."""

    def convolve(x, stride=1, activates=True):
        kernel, bias = next(parameters)
        width, own_bias = kernel.shape[2], None if with_norms else bias
        gains = np.resize(np.array([1, 2] if with_norms else [1], np.float32), len(kernel))
        filters = kernel / gains.reshape(-1, 1, 1, 1)
        layer = n.add_convolution_nd(x, len(kernel), (width, width), filters, own_bias)
        y = out(layer, stride_nd=(stride, stride), padding_nd=(width // 2, width // 2))
        if with_norms:
            y = out(n.add_scale(y, trt.ScaleMode.CHANNEL, bias, gains, np.ones_like(bias)))
        return out(n.add_activation(y, trt.ActivationType.RELU)) if activates else y

    pool = n.add_pooling_nd(convolve(x, 2), trt.PoolingType.MAX, (3, 3))
    x = out(pool, stride_nd=(2, 2), padding_nd=(1, 1))
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = convolve(convolve(convolve(x), stride), activates=False)
            shortcut = x if block else convolve(x, stride, activates=False)
            total = out(n.add_elementwise(y, shortcut, Op.SUM))
            x = out(n.add_activation(total, trt.ActivationType.RELU))
    if -1 in x.shape[2:]:
        x = out(n.add_reduce(x, trt.ReduceOperation.AVG, 0b1100, True))
    else:
        x = out(n.add_pooling_nd(x, trt.PoolingType.AVERAGE, x.shape[2:]))
    x, (matrix, bias) = out(n.add_shuffle(x), reshape_dims=(0, -1)), next(parameters)
    x = out(n.add_matrix_multiply(x, Matrix.NONE, constant(n, matrix), Matrix.TRANSPOSE))
    return out(n.add_elementwise(x, constant(n, bias[None]), Op.SUM))


def built(script, shape):
    profile = script.builder.create_optimization_profile()
    profile.set_shape("pixel_values", *(SHAPES if -1 in shape else [shape] * 3))
    script.config.add_optimization_profile(profile)
    return script.build()


def steps_of(engine):
    """Without what has the names of nodes and tensors in it."""
    steps = engine.glassrt_engine.describe()["steps"]
    named = ("nodes", "main_node", "fusion_stopped", "inputs", "outputs")
    return [{key: fact for key, fact in step.items() if key not in named} for step in steps]


@pytest.mark.parametrize(
    ("shape", "with_norms", "target"),
    [
        (SHAPES[1], False, "cpu"),
        pytest.param((-1, 3, -1, -1), True, "cpu", marks=pytest.mark.thorough),
        pytest.param(SHAPES[2], True, "emulator", marks=pytest.mark.thorough),
    ],
)
def test_it_has_the_steps_of_its_onnx_file(monkeypatch, shape, with_norms, target):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", target)
    proto, ours, theirs = zoo.make("resnet50"), Script(), Script()
    assert trt.OnnxParser(theirs.network, theirs.logger).parse(proto.SerializeToString())
    theirs.network.get_input(0).shape = shape
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    weighted = (node for node in proto.graph.node if node.op_type in ("Conv", "Gemm"))
    parameters = ([stored[name] for name in node.input[1:]] for node in weighted)
    x = ours.network.add_input("pixel_values", trt.float32, shape)
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        x.set_dimension_name(axis, name)
    ours.network.mark_output(resnet50(ours.network, x, parameters, with_norms))
    for script in (ours, theirs) if target != "cpu" else ():
        script.config.set_flag(trt.BuilderFlag.FP16)
    engine = built(ours, shape)
    assert steps_of(engine) == steps_of(built(theirs, shape))
    if target == "cpu":
        image = normal(*SHAPES[1])
        assert_matches({"logits": run(engine, image)[0]}, oracle(proto)({"pixel_values": image}))
