"""One module is one release."""

import numpy as np
import pytest

from glassrt import trt, trt8
from tests.support.models import assert_matches, model, normal, oracle
from tests.trt.support import BATCHES, built, convolution, embedding, parsed, reshape

pytestmark = pytest.mark.usefixtures("on_cpu")
# Those that the bindings of TensorRT 8.6 have, and those of 10.16 do not.
DROPPED = {
    "builder": "build_engine max_batch_size",
    "config": "max_workspace_size min_timing_iterations",
    "engine": """num_bindings max_batch_size binding_is_input get_binding_name get_binding_index
        get_binding_shape get_binding_dtype get_binding_format get_location get_profile_shape
        get_profile_shape_input is_execution_binding is_shape_binding""",
    "context": """execute execute_async execute_async_v2 get_binding_shape set_binding_shape
        get_shape set_shape_input get_strides""",
    "BuilderFlag": "STRICT_TYPES ENABLE_TACTIC_HEURISTIC",
    "LayerType": "FULLY_CONNECTED",
    "PreviewFeature": "FASTER_DYNAMIC_SHAPES_0805",
}


@pytest.mark.parametrize(("release", "major"), [(trt, "10"), (trt8, "8")])
def test_the_names_agree_with_the_version(release, major, logger):
    builder, network, config = parsed(convolution(), logger, BATCHES, release=release)
    data = builder.build_serialized_network(network, config)
    engine = release.Runtime(logger).deserialize_cuda_engine(data)
    context = engine.create_execution_context()
    objects = vars(release) | {"builder": builder, "config": config}
    objects |= {"engine": engine, "context": context}
    found = {hasattr(objects[x], name) for x, names in DROPPED.items() for name in names.split()}
    assert (release.__version__.split(".")[0], found) == (major, {major == "8"})
    assert isinstance(engine, release.tensorrt.ICudaEngine)
    assert isinstance(context, release.IExecutionContext)
    assert {release.LayerType.CONVOLUTION: "found"}[network[0].type] == "found"


def test_a_dropped_name_says_where_it_is(logger):
    builder, _, config = parsed(convolution(), logger)
    with pytest.raises(AttributeError, match="import trt8 as trt"):
        config.max_workspace_size = 1 << 20
    with pytest.raises(AttributeError, match="import trt8 as trt"):
        builder.build_engine()
    with pytest.raises(AttributeError, match=r"no attribute 'nothing'$"):
        builder.nothing()


def test_bindings_that_are_not_there(logger):
    engine = built(convolution(), logger, BATCHES, release=trt8)
    assert (engine.get_binding_index("z"), engine["y"], engine[2]) == (-1, 2, "y")
    assert engine.create_execution_context().set_binding_shape(3, (1,)) is False
    assert "no binding 3" in logger.take()


def test_int64_becomes_int32(logger):
    proto = model(
        "(int64[4] tokens) => (int64[4] y) { y = Gather(table, tokens) }",
        table=np.arange(20) * 3,
    )
    engine = built(proto, logger, release=trt8)
    tokens, y = np.array([7, 0, 19, 2], np.int32), np.zeros(8, np.int32)
    assert engine.create_execution_context().execute_async_v2(
        [tokens.ctypes.data, y.ctypes.data], 0
    )
    assert y.tolist() == [21, 0, 57, 6, 0, 0, 0, 0]


def test_int64_from_elsewhere_is_not_taken_for_int32(logger):
    engine = trt8.Runtime(logger).deserialize_cuda_engine(built(embedding(), logger).serialize())
    context = engine.create_execution_context()
    tokens, y = np.full((1, 16), 19), np.zeros((1, 16, 8), np.float32)
    assert not context.execute_v2([tokens.ctypes.data, y.ctypes.data])
    assert "['tokens'] are INT64" in logger.take()
    assert engine.get_binding_dtype(0) == trt8.int64
    assert context.execute_v2([tokens.ctypes.data, y.ctypes.data])
    assert_matches({"y": y}, oracle(embedding())({"tokens": tokens}))


def test_a_shape_input_is_given_by_value(logger):
    context = built(reshape(), logger, release=trt8).create_execution_context()
    x, y = normal(12), np.zeros((6, 2), np.float32)
    assert context.set_shape_input(1, [6, 2])
    assert (context.get_shape(1), context.get_binding_shape(2)) == ([6, 2], (6, 2))
    assert context.execute_v2([x.ctypes.data, 0, y.ctypes.data])
    assert_matches({"y": y}, oracle(reshape())({"x": x, "sizes": np.array([6, 2])}))


def test_strict_types_keeps_a_layers_precision(logger):
    builder, network, config = parsed(convolution(), logger, BATCHES, release=trt8)
    config.set_flag(trt8.BuilderFlag.FP16)
    config.set_flag(trt8.BuilderFlag.STRICT_TYPES)
    network[0].precision = trt8.float32
    steps = builder.build_engine(network, config).glassrt_engine.describe()["steps"]
    assert [step["operand_type"] for step in steps if step["multiply_adds"]] == ["tf32x3"]
