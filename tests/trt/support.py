"""Models, and the steps that every TensorRT script repeats."""

import json

import numpy as np

from glassrt import trt
from tests.support.models import model, normal

BATCHES = {"x": [(1, 8, 6, 6), (2, 8, 6, 6), (4, 8, 6, 6)]}


class Recorder(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.messages = []

    def log(self, severity, msg):
        print(severity, msg)  # shown when a test fails
        self.messages.append((severity, msg))

    def take(self, severity=trt.ILogger.ERROR):
        """The messages of one severity since they were last taken."""
        taken = [text for level, text in self.messages if level == severity]
        self.messages = [entry for entry in self.messages if entry[0] != severity]
        return "\n".join(taken)


def convolution(seed=0):
    return model(
        """(float[batch, 8, 6, 6] x) => (float[batch, 8, 6, 6] features, float[batch, 8] y) {
            [conv] summed = Conv <pads = [1, 1, 1, 1]> (x, kernel, bias)
            [relu] features = Relu(summed)
            [pool] pooled = GlobalAveragePool(features)
            [flatten] flat = Flatten(pooled)
            [softmax] y = Softmax(flat)
        }""",
        kernel=normal(8, 8, 3, 3, seed=seed, scale=0.05),
        bias=normal(8, seed=seed, scale=0.1),
    )


def embedding():
    return model(
        """(int64[1, 16] tokens) => (float[1, 16, 8] y) {
            [lookup] rows = Gather(table, tokens)
            y = Tanh(rows)
        }""",
        table=normal(20, 8),
    )


def nonzero():
    return model("(float[n] x) => (int64[1, found] y) { y = NonZero(x) }")


def reshape():
    return model(
        """(float[12] x, int64[2] sizes) => (float[a, b] y) {
            shaped = Reshape(x, sizes)
            y = Softmax(shaped)
        }"""
    )


def parsed(proto, logger, *profiles, release=trt):
    """A builder, a network, and a config that times nothing and multiplies in FP32."""
    builder = release.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse(proto.SerializeToString())
    config.builder_optimization_level = 0
    config.clear_flag(trt.BuilderFlag.TF32)
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    return builder, network, config


def built(proto, logger, *profiles, release=trt):
    builder, network, config = parsed(proto, logger, *profiles, release=release)
    return builder.build_engine_with_config(network, config)


def infer(context, memory, feed):
    engine, buffers = context.engine, {}
    for name, array in feed.items():
        assert context.set_input_shape(name, array.shape)
        buffers[name] = memory.put(array)
    for name in (name for name in engine if name not in feed):
        dtype = trt.nptype(engine.get_tensor_dtype(name))
        buffers[name] = memory.put(np.zeros(context.get_tensor_shape(name), dtype))
    for name, buffer in buffers.items():
        assert context.set_tensor_address(name, memory.address(buffer))
    assert context.execute_async_v3(memory.stream)
    return {name: memory.get(buffer) for name, buffer in buffers.items() if name not in feed}


def with_ultralytics_prefix(data):
    header = json.dumps({"task": "detect", "batch": 1}).encode()
    return len(header).to_bytes(4, "little", signed=True) + header + bytes(data)
