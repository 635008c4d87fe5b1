"""Small models from text, and ONNX Runtime's answers for them."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import onnxruntime

import glassrt

# Relative L2 error against ONNX Runtime in FP32.
TOLERANCE = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}


def model(text, opset=18, **weights):
    """`text` is a graph in ONNX's textual syntax, without its name. Keywords are initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    for name, value in weights.items():
        array = np.float32(value) if isinstance(value, float) else value
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def oracle(proto, threads=0):
    """A function from inputs to ONNX Runtime's outputs, by name."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed)))


class SampleReader:
    """Samples, as ONNX Runtime's quantizer takes them."""

    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def relative_error(got, expected):
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    return np.linalg.norm(got[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1)


def assert_matches(got, expected, tolerance=TOLERANCE["fp32"]):
    """Returns the largest relative error."""
    assert list(got) == list(expected)
    errors = [0.0]
    for name, wanted in expected.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got[name], wanted, name)
        else:
            errors.append(relative_error(got[name], wanted))
            assert errors[-1] <= tolerance, name
    return max(errors)


def check(proto, *feeds, target, precision="fp32", opt_level=0, **options):
    """Build one engine, hold it against ONNX Runtime on each feed, and return it."""
    engine = glassrt.build(proto, precision, target=target, opt_level=opt_level, **options)
    expected = oracle(proto)
    for feed in feeds:
        assert_matches(engine.run(feed), expected(feed), TOLERANCE[precision])
    return engine


@contextlib.contextmanager
def allocating_at_most(nbytes):
    """Counts Python's objects and NumPy's arrays."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= nbytes
    finally:
        tracemalloc.stop()


def step_titles(engine):
    return [step["name"].split(" #")[0] for step in engine.describe()["steps"]]
