"""INT8, calibrators and the precisions of layers."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassrt
from glassrt import trt
from tests.support.command_line import glassrt_command
from tests.support.models import model, normal, oracle, relative_error
from tests.trt.conftest import HostMemory
from tests.trt.support import infer, parsed

WARNING = trt.Logger.WARNING
X = normal(16, 64)
WEIGHT = normal(64, 64, scale=0.1)


def dense(weight=WEIGHT):
    return model("(float[16, 64] x) => (float[16, 64] y) { [dense] y = MatMul(x, w) }", w=weight)


def clipped_at(reach):
    return np.clip(X, -reach, reach) @ WEIGHT


def cache_for(reach):
    return f"TRT-8600-EntropyCalibration2\nx: {struct.pack('>f', reach / 127).hex()}\n".encode()


def result(builder, network, config, memory):
    context = builder.build_engine_with_config(network, config).create_execution_context()
    return infer(context, memory, {"x": X})["y"]


class Calibrator(trt.IInt8MinMaxCalibrator):
    def __init__(self, memory, batches, cache=None):
        trt.IInt8MinMaxCalibrator.__init__(self)
        self.memory, self.batches, self.cache = memory, list(batches), cache

    def get_batch(self, names):
        if not self.batches:
            return None
        self.buffer = self.memory.put(self.batches.pop())
        return [self.memory.address(self.buffer)]

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def test_a_calibrator_gives_the_ranges_and_gets_a_cache(memory, logger):
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = Calibrator(memory, [np.clip(X, -0.5, 0.5), np.clip(X, -1, 1)], b"junk")
    assert relative_error(result(builder, network, config, memory), clipped_at(1)) < 2e-2
    assert "the calibration cache is not used" in logger.take(WARNING)
    cache = config.int8_calibrator.cache
    assert cache.splitlines()[:2] == [b"TRT-101600-MinMaxCalibration", cache_for(1).splitlines()[1]]

    edited = cache.replace(cache.splitlines()[1], cache_for(0.5).splitlines()[1])
    for stored, reach in [(cache, 1), (edited, 0.5), (cache_for(0.25), 0.25)]:
        config.int8_calibrator = Calibrator(memory, [X], stored)
        assert relative_error(result(builder, network, config, memory), clipped_at(reach)) < 2e-2
        assert len(config.int8_calibrator.batches) == 1
    assert logger.take(WARNING) == ""


def test_ranges_without_a_calibrator(on_cpu, logger):
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.INT8)
    assert 1e-3 < relative_error(result(builder, network, config, HostMemory()), X @ WEIGHT) < 2e-2
    assert "each run finds them" in logger.take(WARNING)
    network.get_input(0).dynamic_range = (-0.5, 0.5)
    assert relative_error(result(builder, network, config, HostMemory()), clipped_at(0.5)) < 2e-2


@pytest.mark.parametrize("name", ["x", "renamed"])
def test_ranges_reach_an_input_that_the_script_has_edited(on_cpu, logger, tmp_path, name):
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.INT8)
    network.get_input(0).name, network.get_input(0).dtype = name, trt.float16

    def error_at(reach):
        context = builder.build_engine_with_config(network, config).create_execution_context()
        got = infer(context, HostMemory(), {name: X.astype(np.float16)})["y"]
        return relative_error(got, clipped_at(reach))

    network.get_input(0).dynamic_range = (-0.5, 0.5)
    assert error_at(0.5) < 2e-2
    network.get_input(0).reset_dynamic_range()

    config.int8_calibrator = Calibrator(HostMemory(), [np.clip(X, -1, 1)])
    assert error_at(1) < 2e-2
    assert config.int8_calibrator.cache.splitlines()[1].startswith(f"{name}: ".encode())

    own = tmp_path / "own.json"
    glassrt.build(dense(), "int8", target="cpu", samples=X.clip(-0.25, 0.25), calibration_cache=own)
    for cache in (cache_for(0.25).replace(b"x:", f"{name}:".encode()), own.read_bytes()):
        config.int8_calibrator = Calibrator(HostMemory(), [], cache)
        assert error_at(0.25) < 2e-2
    assert logger.take(WARNING) == ""


@pytest.mark.parametrize(
    ("weight", "precision", "cause"),
    [(-WEIGHT, "int8", "was made for another model"), (WEIGHT, "fp16", "has no ranges")],
)
def test_a_cache_of_glassrts_that_does_not_fit_is_made_again(
    on_cpu, logger, tmp_path, weight, precision, cause
):
    own = tmp_path / "own.json"
    glassrt.build(dense(weight), precision, target="cpu", samples=X, calibration_cache=own)
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = Calibrator(HostMemory(), [np.clip(X, -1, 1)], own.read_bytes())
    assert relative_error(result(builder, network, config, HostMemory()), clipped_at(1)) < 2e-2
    assert f"the calibration cache is not used: it {cause}" in logger.take(WARNING)


def test_a_quantized_model_keeps_its_own_scales(on_cpu, logger):
    proto = model(
        """(float[16, 64] x) => (float[16, 64] y) {
            codes = QuantizeLinear(x, scale, zero)
            rounded = DequantizeLinear(codes, scale, zero)
            y = MatMul(rounded, w)
        }""",
        w=WEIGHT,
        scale=0.01,
        zero=np.int8(0),
    )
    builder, network, config = parsed(proto, logger)
    config.set_flag(trt.BuilderFlag.INT8)
    expected = oracle(proto)({"x": X})["y"]
    assert relative_error(result(builder, network, config, HostMemory()), expected) < 1e-5
    assert logger.take(WARNING) == ""


def test_a_refitter_does_not_keep_ranges_that_it_has_moved(memory, logger):
    text = "(float[16, 64] x) => (y) { a = MatMul(x, w)  h = Relu(a)  y = MatMul(h, v) }"
    builder, network, config = parsed(model(text, w=WEIGHT, v=WEIGHT.T.copy()), logger)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = Calibrator(memory, [X])
    engine = builder.build_engine_with_config(network, config)
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, logger)
    infer(context, memory, {"x": X})
    assert refitter.set_named_weights("w", 4 * WEIGHT) and refitter.refit_cuda_engine()
    assert "now run in FP16" in logger.take(WARNING)
    expected = np.maximum(X @ (4 * WEIGHT), 0) @ WEIGHT.T
    assert relative_error(infer(context, memory, {"x": X})["y"], expected) < 2e-2


def in_fp8():
    return model(
        """(float[16, 64] x) => (float[16, 64] y) {
            xq = QuantizeLinear(x, scale, zero)
            xd = DequantizeLinear(xq, scale, zero)
            wq = QuantizeLinear(w, scale, zero)
            wd = DequantizeLinear(wq, scale, zero)
            product = MatMul(xd, wd)
            y = MatMul(product, v)
        }""",
        w=WEIGHT,
        v=WEIGHT.T.copy(),
        scale=np.float32(2**-6),
        zero=np.zeros((), ml_dtypes.float8_e4m3fn),
    )


def operand_types(engine):
    steps = engine.glassrt_engine.describe()["steps"]
    return [step["operand_type"] for step in steps if step["multiply_adds"]]


@pytest.mark.parametrize(
    ("flags", "rest"), [("", "tf32x3"), ("FP8", "tf32x3"), ("FP8 BF16 INT8", "bfloat16")]
)
def test_fp8_is_used_where_the_model_says(memory, logger, flags, rest):
    builder, network, config = parsed(in_fp8(), logger)
    for flag in flags.split():
        config.set_flag(trt.BuilderFlag[flag])
    engine = builder.build_engine_with_config(network, config)
    assert operand_types(engine) == ["float8_e4m3fn", rest]
    assert logger.take(WARNING) == ""
    x, w = ((a * 64).astype(ml_dtypes.float8_e4m3fn).astype("f4") / 64 for a in (X, WEIGHT))
    got = infer(engine.create_execution_context(), memory, {"x": X})["y"]
    assert relative_error(got, x @ w @ WEIGHT.T) < (1e-2 if rest == "bfloat16" else 1e-3)
    rebuilt = glassrt.load(engine.serialize(), engine.glassrt_engine.target)
    assert operand_types(trt.ICudaEngine(rebuilt, logger)) == ["float8_e4m3fn", rest]


@pytest.mark.parametrize(("override", "precision"), [("0", "fp32"), ("1", "tf32")])
def test_the_environment_can_forbid_tf32(override, precision, on_cpu, logger, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    proto = model("(float[2,4] x) => (y) { y = Relu(x) }")
    builder, network, config = parsed(proto, logger)
    config.set_flag(trt.BuilderFlag.TF32)
    engine = builder.build_engine_with_config(network, config)
    assert engine.glassrt_engine.describe()["precision"] == precision


def test_modelopts_fp8_nodes_multiply_in_fp8(on_cpu, logger):
    case = Path(__file__).parents[1] / "cases" / "trt-fp8-qdq-matmul"
    builder, network, config = parsed(onnx.load(case / "model.onnx"), logger)
    assert operand_types(builder.build_engine_with_config(network, config)) == ["float8_e4m3fn"]


def test_a_gpu_without_fp8_still_builds_the_model(monkeypatch, logger):
    monkeypatch.setenv("GLASSRT_TRT_TARGET", "sm_80")
    builder, network, config = parsed(in_fp8(), logger)
    config.set_flag(trt.BuilderFlag.FP16)
    assert operand_types(builder.build_engine_with_config(network, config)) == ["float16"] * 2
    assert "sm_80 has no FP8" in logger.take(WARNING)


def test_the_fp8_flag_quantizes_nothing(on_cpu, logger):
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.FP8)
    assert relative_error(result(builder, network, config, HostMemory()), X @ WEIGHT) < 1e-6
    assert "FP8 has no effect" in logger.take(WARNING)
    network.get_layer(0).precision = trt.fp8
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    assert builder.build_engine_with_config(network, config) is None
    assert '"dense" cannot run in fp8' in logger.take()


def test_a_layer_keeps_its_precision_under_a_constraint(on_cpu, logger):
    builder, network, config = parsed(dense(), logger)
    config.set_flag(trt.BuilderFlag.FP16)
    network.get_layer(0).precision = trt.float32
    expected = oracle(dense())({"x": X})["y"]
    assert relative_error(result(builder, network, config, HostMemory()), expected) > 1e-4
    assert "layer precision has no effect" in logger.take(WARNING)
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    assert relative_error(result(builder, network, config, HostMemory()), expected) < 1e-6

    network.get_layer(0).precision = trt.bfloat16
    assert builder.build_engine_with_config(network, config)
    assert 'no effect: "dense" cannot run in bf16' in logger.take(WARNING)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    assert builder.build_engine_with_config(network, config) is None
    assert '"dense" cannot run in bf16' in logger.take()


@pytest.mark.parametrize(
    ("flags", "reach", "errors"),
    [
        ("--int8 --calib=cache", 0.5, (1e-3, 2e-2)),
        ("--best", np.inf, (1e-3, 2e-2)),
        ("--fp8 --noTF32", np.inf, (0, 1e-6)),
        ("--int8 --stronglyTyped", np.inf, (0, 1e-6)),
        ("--fp16 --layerPrecisions=d*:fp32", np.inf, (1e-4, 1e-3)),
        ("--fp16 --layerPrecisions=*:fp16,d*:fp32 --precisionConstraints=obey", np.inf, (0, 1e-6)),
    ],
)
def test_trtexec_flags(on_cpu, tmp_path, monkeypatch, flags, reach, errors):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "model.onnx")
    X.tofile("x")
    (tmp_path / "cache").write_bytes(cache_for(0.5))
    files = ("--onnx=model.onnx", "--loadInputs=x:x", "--exportOutput=y")
    done = glassrt_command("exec", *files, "--duration=0", "--warmUp=0", *flags.split())
    assert done.status == 0, done.err
    got = np.reshape(json.loads((tmp_path / "y").read_text())[0]["values"], X.shape)
    assert errors[0] <= relative_error(got, clipped_at(reach)) < errors[1]
