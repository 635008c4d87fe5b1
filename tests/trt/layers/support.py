"""Builds networks layer by layer, and checks them against NumPy or PyTorch."""

import numpy as np

from glassrt import trt
from tests.trt.conftest import HostMemory
from tests.trt.support import Recorder, infer

TYPES = {np.dtype(trt.nptype(member)): member for member in trt.DataType}


class Script:
    """A builder, a network and a config that times nothing and multiplies in FP32."""

    def __init__(self, release=trt, flags=1):
        self.logger = Recorder()
        self.builder = release.Builder(self.logger)
        self.network = self.builder.create_network(flags)
        self.config = self.builder.create_builder_config()
        self.config.builder_optimization_level = 0
        self.config.clear_flag(trt.BuilderFlag.TF32)

    def build(self, *outputs):
        for number, tensor in enumerate(outputs):
            tensor.name = f"y{number}"
            self.network.mark_output(tensor)
        return self.builder.build_engine_with_config(self.network, self.config)


def out(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer.get_output(0)


def with_inputs(layer, **inputs):
    """Takes them as i1, i2 and so on."""
    for key, tensor in inputs.items():
        assert layer.set_input(int(key[1:]), tensor)
    return layer


def constant(network, values, dtype=None):
    array = np.asarray(values, dtype)
    return out(network.add_constant(array.shape, array))


def run(engine, *arrays):
    """The outputs of a GlassRT run, which also finds the sizes that the data decides."""
    results = engine.glassrt_engine.run(dict(zip(engine, arrays)))
    return [results[name] for name in list(engine)[len(arrays) :]]


def run_context(engine, *arrays, memory=None):
    feed = dict(zip(engine, arrays))
    return list(infer(engine.create_execution_context(), memory or HostMemory(), feed).values())


def check(layers, reference, *feeds, release=trt, tolerance=1e-5):
    """Builds with the first feed's shapes, and then with -1 wherever the feeds differ."""
    feeds = [feed if isinstance(feed, tuple) else (feed,) for feed in feeds]
    for group in [feeds[:1], feeds][: len(feeds)]:
        script, inputs = Script(release), []
        profile = script.builder.create_optimization_profile()
        for number, arrays in enumerate(zip(*group)):
            sizes = list(zip(*(array.shape for array in arrays)))
            low, high = [min(n) for n in sizes], [max(n) for n in sizes]
            shape = [a if a == b else -1 for a, b in zip(low, high)]
            inputs.append(script.network.add_input(f"x{number}", TYPES[arrays[0].dtype], shape))
            profile.set_shape(f"x{number}", low, arrays[0].shape, high)
        script.config.add_optimization_profile(profile)
        outputs = _listed(layers(script.network, *inputs))
        promised = [(tensor.shape, tensor.dtype) for tensor in outputs]
        engine = script.build(*outputs)
        assert not script.logger.take()
        for feed in group:
            expected = list(map(np.asarray, _listed(reference(*feed))))
            for got, wanted, (shape, dtype) in zip(
                run(engine, *feed), expected, promised, strict=True
            ):
                assert got.dtype == wanted.dtype == trt.nptype(dtype)
                assert got.shape == wanted.shape
                assert all(n in (-1, size) for n, size in zip(shape, got.shape, strict=True))
                got, wanted = got.astype(np.float64), wanted.astype(np.float64)
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    return [shape for shape, _ in promised]


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]
