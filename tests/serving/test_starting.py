"""How a server without Ray starts, and how it ends."""

import pickle
import re
import signal
import socket
import time

import onnx
import pytest

import glassrt
from glassrt.serving.models import prepare
from tests.conftest import CUDA
from tests.serving.models import LOOKUP
from tests.support.command_line import glassrt_command
from tests.support.models import model

pytest.importorskip("httptools")
harness = pytest.importorskip("tests.serving.live.harness")


@pytest.fixture
def path(tmp_path):
    onnx.save(LOOKUP, tmp_path / "lookup.onnx")
    return tmp_path / "lookup.onnx"


@pytest.mark.parametrize("option", ["--port", "--grpc-port"])
def test_a_port_in_use(path, option):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        error = glassrt_command("serve", path, "--port", 0, option, port).error
    assert error == f"cannot listen on 127.0.0.1, port {port}: Address already in use"


def test_bad_files_and_options_are_named(path, tmp_path):
    def serve(*arguments):
        return glassrt_command("serve", *arguments, "--port", 0, "--target", "cpu")

    onnx.save(model("(float[n] x) => (y) { y = Unheard(x) }"), tmp_path / "odd.onnx")
    (tmp_path / "cut.engine").write_bytes(b"PK\x03\x04")
    assert re.match("odd: .*Unheard", serve(tmp_path / "odd.onnx").error, re.DOTALL)
    assert re.match("cut: .*truncated", serve(tmp_path / "cut.engine").error)
    assert "cannot read" in serve(tmp_path / "none.onnx").error
    assert "the target is cpu" in serve(path, "--gpus-per-replica", 0.5).error
    assert 'has a tensor "x"' in serve(path, "--shape", "x=1").err
    assert "fixed when the engine" in serve(tmp_path / "cut.engine", "--precision", "fp16").err


def test_the_timing_cache_gets_what_was_timed(path, tmp_path, monkeypatch):
    def timing(file, *rest):
        file = pickle.loads(pickle.dumps(file))  # as for another process
        file.keywords["timing_cache"]._entries[file.name] = []
        return prepare(file, *rest)

    monkeypatch.setattr("glassrt.serving.server.prepare_in_subprocess", timing)
    onnx.save(model("(float[n] x) => (y) { y = Unheard(x) }"), tmp_path / "odd.onnx")
    cache, earlier = tmp_path / "timings", glassrt.TimingCache()
    earlier._entries["earlier"] = []
    cache.write_bytes(earlier.serialize())
    options = ["--port", 0, "--target", "cpu", "--timing-cache", cache]
    assert "Unheard" in glassrt_command("serve", path, tmp_path / "odd.onnx", *options).error
    assert glassrt.TimingCache(cache.read_bytes())._entries.keys() == {"earlier", "lookup"}


@pytest.mark.parametrize("card", [pytest.param("mock", marks=pytest.mark.thorough), CUDA])
def test_the_timing_cache_is_written_once_the_server_is_ready(card, tmp_path):
    onnx.save(model("(float[4,8] x) => (y) { y = Softmax(x) }"), tmp_path / "m.onnx")
    cache = tmp_path / "timings"
    options = ["--target", "cuda", "--opt-level", 1, "--timing-cache", cache, "--frontends", 1]
    variables = {"path": [harness.FAULTS], "MOCK_GPU": "1"} if card == "mock" else {}
    with harness.Server(tmp_path / "m.onnx", *options, **variables) as server:
        server.wait_until_ready()
        assert len(glassrt.TimingCache(cache.read_bytes())) > 0


def test_it_needs_no_ray_and_nothing_outlives_it(path, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    with harness.Server(path, "--target", "cpu", path=[tmp_path]) as server:
        assert server.wait_until_ready().look_up([[1]]) == (200, None)
        assert server.report["grpc"] is None and len(server.assert_on_loopback()) == 1
        children = harness.descendants(server.process.pid)
        server.process.kill()
        harness.eventually(lambda: not harness.alive(children))


def test_a_signal_while_it_starts(path):
    with harness.Server(path, "--target", "cpu") as server:
        harness.eventually(lambda: server.children("engine_process"))
        server.stop(signal.SIGINT, whole_group=True)


@pytest.mark.thorough
def test_a_stuck_replica_is_replaced_and_an_idle_one_is_not(path, tmp_path):
    variables = {"GATE_FILE": tmp_path / "gate", "STUCK_SECONDS": "4"}
    options = ["--target", "cpu", "--timeout", 2]
    with harness.Server(path, *options, path=[harness.FAULTS], **variables) as server:
        server.wait_until_ready()
        time.sleep(7)
        assert not server.errors
        assert server.look_up([[harness.SLOW]]) == (504, "no replica answered within 2 s")
        harness.eventually(lambda: "was in one run for 4 s" in server.errors)
        harness.eventually(lambda: server.metric("replicas") == 0)
        variables["GATE_FILE"].unlink()
        harness.eventually(lambda: server.look_up([[1]]) == (200, None))


@pytest.mark.thorough
def test_a_client_that_reads_only_after_sending_slowly_still_gets_its_status(path):
    with (
        harness.Server(path, "--target", "cpu", "--timeout", 0.2) as server,
        server.wait_until_ready().connect() as connection,
    ):
        body = (time.sleep(0.2) or b" " for _ in range(10))
        connection.request("POST", "/v2/models/lookup/infer", body, {"Content-Length": 10})
        assert connection.getresponse().status == 408
