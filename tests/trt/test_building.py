"""The parser, the network and the builder."""

import ctypes

import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt
from tests.plugins import attention
from tests.support.models import TOLERANCE, assert_matches, model, normal, oracle
from tests.trt.conftest import HostMemory
from tests.trt.support import BATCHES, built, convolution, embedding, infer, parsed

pytestmark = pytest.mark.usefixtures("on_cpu")
WARNING = trt.Logger.WARNING
Flag = trt.BuilderFlag


def run(builder, network, config, feed):
    context = builder.build_engine_with_config(network, config).create_execution_context()
    return infer(context, HostMemory(), feed)


def test_enums_and_dims_behave_as_in_tensorrt():
    assert [int(Flag[name]) for name in ("FP16", "TF32", "VERSION_COMPATIBLE", "FP8", "BF16")] == [
        0,
        6,
        13,
        15,
        17,
    ]
    assert (str(trt.float32), bool(trt.float32), trt.int64.itemsize) == ("DataType.FLOAT", True, 8)
    assert trt.nptype(trt.DataType(1)) is np.float16
    assert trt.Logger.ERROR <= trt.ILogger.Severity.WARNING < trt.Logger.INFO
    dims = trt.Dims([2, -1, 4])
    assert dims == (2, -1, 4) and (2, -1, 4) == dims and dims == [2, -1, 4] and dims != (2,)  # noqa: SIM300
    assert ((1,) + dims, dims[1:], str(dims)) == ((1, 2, -1, 4), (-1, 4), "(2, -1, 4)")
    assert trt.volume(trt.Dims4(1, 2, 3, 4)) == 24


def test_the_default_logger_filters_and_escapes(capsys):
    logger = trt.Logger()
    logger.log(trt.Logger.INFO, "quiet")
    logger.log(WARNING, "loud\x1b[2J")
    assert capsys.readouterr().err.endswith("] [TRT] [W] loud\\x1b[2J\n")


def test_a_network_lists_the_model(logger):
    _, network, _ = parsed(convolution(), logger)
    assert (network.num_inputs, network.num_outputs, network.num_layers) == (1, 2, 5)
    assert (network.get_input(0).shape, network.get_output(1).shape) == ((-1, 8, 6, 6), (-1, 8))
    layer = network.get_layer(0)
    assert (layer.name, layer.type) == ("conv", trt.LayerType.CONVOLUTION)
    assert (layer.get_input(1).shape, layer.get_output(0).shape) == ((8, 8, 3, 3), (-1, 8, 6, 6))
    assert network.get_layer(5) is None


def test_parser_errors_name_the_node(logger, tmp_path):
    parser = trt.OnnxParser(trt.Builder(logger).create_network(), logger)
    unknown = model("(float[2] x) => (float[2] y) { r = Relu(x) [odd] y = Frobnicate(r) }")
    invalid = model("(float[2] x, float[3] z) => (float[2] y) { [sum] y = Add(x, z) }")
    assert not parser.parse(unknown.SerializeToString())
    assert not parser.parse(invalid.SerializeToString())
    assert not parser.parse(b"not a model")
    assert not parser.parse_from_file(tmp_path / "absent.onnx")
    errors = [parser.get_error(i) for i in range(parser.num_errors)]
    assert [(error.code().name, error.node()) for error in errors] == [
        ("UNSUPPORTED_NODE", 1),
        ("INVALID_NODE", 0),
        ("MODEL_DESERIALIZE_FAILED", -1),
        ("MODEL_DESERIALIZE_FAILED", -1),
    ]
    assert "Frobnicate" in errors[0].desc()
    assert "absent.onnx" in logger.take()
    assert parser.supports_operator("Conv") and not parser.supports_operator("Frobnicate")


def test_bytes_find_their_external_weights_by_the_path(logger, tmp_path):
    proto, path = embedding(), tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0)
    builder = trt.Builder(logger)
    network, feed = builder.create_network(), {"tokens": np.arange(16)[None]}
    parser = trt.OnnxParser(network, logger)
    assert not parser.parse(path.read_bytes())
    assert parser.parse(path.read_bytes(), str(path))
    got = run(builder, network, builder.create_builder_config(), feed)
    assert_matches(got, oracle(embedding())(feed))


def test_outputs_are_marked_and_tensors_renamed_and_reshaped(logger):
    builder, network, config = parsed(convolution(), logger)
    features, y = network.get_output(0), network.get_output(1)
    network.unmark_output(features)
    network.mark_output(network.get_layer(2).get_output(0))
    network.get_input(0).shape = (3, 8, 6, 6)
    network.get_input(0).name, y.name = "y", "x"
    x = normal(3, 8, 6, 6)
    expected = oracle(convolution())({"x": x})
    pooled = expected["features"].mean((2, 3), keepdims=True)
    assert_matches(run(builder, network, config, {"y": x}), {"x": expected["y"], "pooled": pooled})
    assert builder.build_engine_with_config(network, config).get_tensor_shape("x") == (3, 8)
    y.name = "pooled"
    assert builder.build_engine_with_config(network, config) is None
    assert "the same name" in logger.take()


def test_inputs_and_outputs_take_other_types(logger):
    builder, network, config = parsed(embedding(), logger)
    network.get_input(0).dtype, network.get_output(0).dtype = trt.int32, trt.float16
    got = run(builder, network, config, {"tokens": np.arange(16, dtype=np.int32)[None]})
    expected = oracle(embedding())({"tokens": np.arange(16)[None]})["y"].astype(np.float16)
    assert_matches(got, {"y": expected}, TOLERANCE["fp16"])
    network.get_output(0).dtype = trt.int8
    assert builder.build_engine_with_config(network, config) is None
    assert '"y" cannot become INT8' in logger.take()


def test_channels_last_formats(logger):
    builder, network, config = parsed(convolution(), logger, BATCHES)
    network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC8)
    network.get_output(0).allowed_formats = 1 << int(trt.TensorFormat.HWC)
    engine = trt.Runtime(logger).deserialize_cuda_engine(
        builder.build_serialized_network(network, config)
    )
    assert [engine.get_tensor_format(name).name for name in engine] == ["HWC8", "HWC", "LINEAR"]
    x, context = normal(2, 8, 6, 6), engine.create_execution_context()
    got = infer(context, HostMemory(), {"x": x.transpose(0, 2, 3, 1).reshape(x.shape)})
    got["features"] = got["features"].reshape(2, 6, 6, 8).transpose(0, 3, 1, 2)
    assert_matches(got, oracle(convolution())({"x": x}))
    assert context.get_tensor_strides("x") == (288, 1, 48, 8)
    network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC16)
    assert builder.build_engine_with_config(network, config) is None
    assert "none of its allowed formats" in logger.take()


@pytest.mark.parametrize(
    ("flags", "strongly_typed", "precision", "idle"),
    [
        ("", False, "fp32", ""),
        ("TF32", False, "tf32", ""),
        ("TF32 BF16", False, "bf16", ""),
        ("TF32 BF16 FP16", False, "fp16", ""),
        ("TF32 FP16", True, "tf32", "FP16"),
        ("FP16 INT4", False, "fp16", "INT4"),
    ],
)
def test_flags_permit_a_precision(logger, flags, strongly_typed, precision, idle):
    builder, network, config = parsed(embedding(), logger)
    network.flags = strongly_typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    config.flags = sum(1 << int(Flag[name]) for name in flags.split())
    assert (
        builder.build_engine_with_config(network, config).glassrt_engine.describe()["precision"]
        == precision
    )
    assert logger.take(WARNING).partition(" has no effect")[0] == idle


def test_settings_without_effect_are_reported(logger):
    builder, network, config = parsed(embedding(), logger)
    config.set_flag(Flag.SPARSE_WEIGHTS)
    config.int8_calibrator = trt.IInt8EntropyCalibrator2()
    config.max_aux_streams = 2
    network.get_layer(1).precision = trt.float32
    assert builder.build_serialized_network(network, config)
    warnings = logger.take(WARNING)
    for name in ("SPARSE_WEIGHTS", "the calibrator", "max_aux_streams", "layer precision"):
        assert f"{name} has no effect" in warnings


def test_what_is_out_of_scope_says_so(logger):
    builder, network, config = parsed(embedding(), logger)
    with pytest.raises(glassrt.UnsupportedError, match="one GPU"):
        network.add_dist_collective()
    with pytest.raises(NotImplementedError, match="only ONNX"):
        trt.UffParser  # noqa: B018
    assert not hasattr(trt, "IPluginV3")
    assert builder.build_serialized_network(builder.create_network(), config) is None
    assert "the network is empty" in logger.take()
    config.default_device_type = trt.DeviceType.DLA
    assert builder.build_serialized_network(network, config) is None
    assert "DLA" in logger.take()


def test_loading_a_library_registers_its_plugins(logger, tmp_path):
    registry, feed = trt.get_plugin_registry(), attention.attention_inputs()
    text = (attention.EXAMPLES / "deformable_attention.cu").read_text()
    library = attention.compile_library(text.replace("MSDeform", "My"), tmp_path, "cpu")
    proto = attention.attention_model()
    proto.graph.node[1].op_type = "MyAttentionPlugin"
    assert registry.get_creator("MyAttentionPlugin") is None
    assert "there is no plugin MyAttentionPlugin" in logger.take()
    assert registry.get_plugin_creator("EfficientNMS_TRT", "1").name == "EfficientNMS_TRT"
    ctypes.CDLL(str(library))
    try:
        assert "MyAttentionPlugin" in [creator.name for creator in registry.plugin_creator_list]
        data = built(proto, logger).serialize()
        context = trt.Runtime(logger).deserialize_cuda_engine(data).create_execution_context()
        assert_matches(
            infer(context, HostMemory(), feed), attention.attention_by_onnx_runtime(feed)
        )
    finally:
        registry.deregister_library(registry.load_library(library))
    assert trt.Runtime(logger).deserialize_cuda_engine(data) is None
    assert "a plugin for MyAttentionPlugin" in logger.take()


def test_profiles_are_checked(logger):
    assert built(convolution(), logger, {"x": BATCHES["x"][::-1]}) is None
    assert "grow from min to opt to max" in logger.take()
    assert built(convolution(), logger, BATCHES, {}) is None
    assert 'profile 1 has no shapes for the dynamic input "x"' in logger.take()
    assert built(convolution(), logger, {"x": [(1, 3, 6, 6)] * 3}) is None
    assert "the model has" in logger.take()
    assert (
        built(convolution(), logger).create_execution_context().set_input_shape("x", (9, 8, 6, 6))
    )
    assert 'no profile has "x"' in logger.take(WARNING)


def test_the_range_of_all_profiles_is_tuned_at_an_inner_one(logger):
    profiles = [{"x": [(batch, 8, 6, 6)] * 3} for batch in (1, 32, 8)]
    (described,) = built(convolution(), logger, *profiles).glassrt_engine.describe()["inputs"]
    assert [described[end][0] for end in ("min", "opt", "max")] == [1, 8, 32]


def test_a_timing_cache_of_tensorrt_starts_afresh(logger):
    builder, network, config = parsed(embedding(), logger)
    cache = config.create_timing_cache(b"\xcd\xab\0\0 and so on")
    assert "not GlassRT's" in logger.take(WARNING)
    assert config.set_timing_cache(cache, ignore_mismatch=False)
    assert builder.build_serialized_network(network, config)
    again = config.create_timing_cache(memoryview(config.get_timing_cache().serialize()))
    assert cache.combine(again, ignore_mismatch=True)
    assert logger.take(WARNING) == ""
