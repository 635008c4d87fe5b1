"""The parts of a server that need no Ray."""

import sys

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.compiler.frontend.model_file import read_model
from glassrt.plugins import Plugin
from glassrt.serving.independence import prove_independent
from glassrt.serving.models import ModelFile, prepare, prepare_each, prepare_in_subprocess
from glassrt.serving.resources import replica_resources
from glassrt.serving.runner import Failure, Runner
from glassrt.serving.settings import Settings
from tests.conftest import CUDA
from tests.plugins import support as plugins
from tests.serving.models import ALPHA, LOOKUP, RUNNING_SUM, SNAKE, TABLE
from tests.support.command_line import ROOT, glassrt_command
from tests.support.models import model, normal


def lookups(*rows):
    return [{"ids": np.array(ids)} for ids in rows]


def start(target):
    engine = glassrt.build(LOOKUP, target=target, opt_level=0, shapes={"ids": "1x1:2x2:8x4"})
    return Runner(engine, prove_independent(engine))


def test_bad_requests_do_not_affect_their_batch(target):
    runner = start(target)
    good = lookups([[1, 2]], [[3, 4], [5, 6]], [[7]], [[8, 9]])
    bad = lookups([[1, 5000]], [[1] * 5])
    results = runner.run([good[0], good[1], bad[0], good[2], bad[1], good[3]])
    outside, too_wide = results.pop(2), results.pop(3)
    assert (outside.status, too_wide.status) == (400, 400)
    assert "out of range" in outside.message
    assert "outside the engine's profile" in too_wide.message
    for request, answer in zip(good, results, strict=True):
        np.testing.assert_array_equal(answer.outputs["vectors"], TABLE[request["ids"]])
    runs = [(answer.run.requests, answer.run.rows) for answer in runner.run(good) if answer.run]
    assert runs == [(3, 4), (1, 1)]


def test_a_device_fault_ends_the_runner_and_a_lack_of_memory_does_not(monkeypatch):
    runner, run = start("cpu"), glassrt.Context.run

    def failing(context, inputs):
        if len(inputs["ids"]) > 1:
            raise glassrt.OutOfMemoryError("no room")
        if inputs["ids"].item() == 13:
            raise glassrt.DeviceError('CUDA error 700 (illegal address) in "out of memory"')
        return run(context, inputs)

    monkeypatch.setattr(glassrt.Context, "run", failing)
    first, large, last = runner.run(lookups([[1]], [[2], [3]], [[4]]))
    assert large == Failure(500, "the run failed: no room")
    assert runner.fault is None
    np.testing.assert_array_equal(first.outputs["vectors"], TABLE[[[1]], :])
    np.testing.assert_array_equal(last.outputs["vectors"], TABLE[[[4]], :])
    assert [result.status for result in runner.run(lookups([[13]], [[1]]))] == [500, 503]
    assert "illegal address" in runner.fault


# It takes at most two rows, and leaves its output alone.
PICKY = """
#include <glassrt_plugin.h>
int glassrt_plugin_compute(const GlassRTCall* call) {
  return call->inputs[0].shape[0] > 2 ? glassrt_fail(call, "too many rows") : 0;
}
int glassrt_plugin_enqueue(const GlassRTCall* call) { return glassrt_plugin_compute(call); }
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_request_that_a_library_refuses_does_not_end_the_runner(device, mock_gpu, tmp_path):
    mock_gpu()
    library = plugins.compile_library(PICKY, tmp_path, "cpu")
    plugin = Plugin("Picky", inputs={"x": "N"}, outputs={"y": "N"}, library=library)
    proto = plugins.model("(float[n] x) => (y, z) { y = my.Picky(x) z = Neg(x) }")
    engine = glassrt.build(proto, target=device, opt_level=0, plugins=[plugin], check_plugins=False)
    runner, small, large = Runner(engine, None), {"x": normal(2)}, {"x": normal(3)}
    for refused, answer in (runner.run([large, small]) for _ in range(2)):
        assert refused == Failure(
            500, 'the run failed: Picky "y": its library returned 1: too many rows'
        )
        assert runner.fault is None
        np.testing.assert_array_equal(answer.outputs["z"], -small["x"])


@pytest.mark.parametrize("device", ["sm_90", CUDA])
def test_replicas_get_compiled_kernels(device):
    file = ModelFile("lookup", read_model(LOOKUP), {"opt_level": 0})
    prepared = prepare_in_subprocess(file, device, None)
    assert prepared.model.batching.most_rows == 32
    engine = glassrt.load(prepared.engine, **prepared.model.load_keywords, rebuild=False)
    assert engine.describe()["kernels"]
    if device == "cuda":
        requests = lookups([[1, 2]], [[3, 4]])
        for request, answer in zip(requests, Runner(engine, prepared.model.batching).run(requests)):
            np.testing.assert_array_equal(answer.outputs["vectors"], TABLE[request["ids"]])


def test_replicas_get_the_plugins_and_no_batches():
    keywords = {"plugins": [ROOT / "examples" / "plugins" / "snake.py"]}
    prepared = prepare_in_subprocess(ModelFile("snake", read_model(SNAKE), keywords), "cpu", None)
    assert prepared.model.why_no_batching == "the plugin for Snake may mix rows"
    engine, x = glassrt.load(prepared.engine, **prepared.model.load_keywords), normal(4, 2, 3)
    (answer,) = Runner(engine, None).run([{"x": x}])
    expected = np.sin(ALPHA[:, None] * x) ** 2 / ALPHA[:, None] - x
    np.testing.assert_allclose(answer.outputs["y"], expected, atol=1e-5)


def test_a_type_that_the_protocol_lacks_is_refused():
    proto = model("(float[n] x) => (y) { y = Cast<to=17>(x) }", opset=21)
    error = prepare(ModelFile("narrow", read_model(proto), {}), "cpu", None)
    assert str(error) == 'narrow: "y" is float8_e4m3fn, which the protocol cannot carry'


@pytest.mark.parametrize(
    ("settings", "models", "gpus", "share"),
    [
        ({}, 1, 1, 1),
        ({"replicas": 2}, 1, 4, 1),
        ({"replicas": 3}, 1, 2, 0.5),
        ({"max_replicas": 3}, 2, 1, 0.1666),
        ({"replicas": 4, "gpus_per_replica": 0.25}, 1, 1, 0.25),
        ({"replicas": 9, "ray_address": "auto"}, 1, 0, 1),
    ],
)
def test_local_replicas_share_the_gpus(settings, models, gpus, share):
    assert replica_resources(Settings(**settings), "cuda", models, gpus)["num_gpus"] == share


def test_replicas_that_can_never_start_are_refused():
    with pytest.raises(glassrt.GlassError, match=r"3 replicas with 0\.6 of a GPU each do not fit"):
        replica_resources(Settings(replicas=3, gpus_per_replica=0.6), "cuda", 1, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["other/m.engine"], 'both be served as "m"'),
        (["--replicas", 0], "needs --max-replicas"),
        (["--replicas", 3, "--max-replicas", 2], "less than --replicas"),
        (["--autoscaling", "upscale_delay_s=1"], "needs --max-replicas"),
        (["--target", "sm_90"], "runs on auto, cuda"),
        (["--device", 1], "CUDA_VISIBLE_DEVICES"),
        (["--timeout", "inf"], "not a finite number"),
        (["--port", 70000], "--port"),
        (["--grpc-port", 8000], "must differ from --port"),
        (["--replicas", 2, "--frontends", 2], "with Ray"),
    ],
)
def test_usage_errors(arguments, cause):
    done = glassrt_command("serve", "m.onnx", *arguments)
    assert done.status == 2
    assert cause in done.err


@pytest.mark.parametrize(
    ("missing", "options", "extra"), [("ray", ["--replicas", 2], "ray"), ("httptools", [], "serve")]
)
def test_the_command_says_what_to_install(missing, options, extra, tmp_path, monkeypatch):
    onnx.save(LOOKUP, tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, missing, None)
    error = glassrt_command("serve", tmp_path / "m.onnx", *options).error
    assert f"pip install 'glassrt[{extra}]'" in error


def test_an_engine_with_state_needs_one_replica():
    file = ModelFile("sum", read_model(RUNNING_SUM), {"state": "auto"})
    with pytest.raises(glassrt.GlassError, match="needs exactly one replica"):
        next(prepare_each([file], "cpu", Settings(replicas=2), prepare))
