"""Servers that never become ready, and the Ray Data example."""

import re
import signal
import socket

import onnx
import pytest

from tests.serving.live import harness
from tests.serving.models import LOOKUP
from tests.support.command_line import ROOT, glassrt_command, python
from tests.support.models import model


@pytest.fixture
def path(tmp_path):
    onnx.save(LOOKUP, tmp_path / "lookup.onnx")
    return tmp_path / "lookup.onnx"


def test_a_port_in_use(path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = glassrt_command("serve", path, "--port", port).error
    assert error == f"cannot listen on 127.0.0.1, port {port}: Address already in use"


def test_bad_files_and_options_show_before_ray_starts(path, tmp_path):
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


def test_a_cluster_that_is_not_there(path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = python("-m", "glassrt", "serve", path, "--port", 0, "--ray-address", address)
    assert done.error.startswith(f"cannot join the Ray cluster at {address}: ")


def test_a_signal_while_ray_starts(path):
    with harness.Server(path, "--target", "cpu") as server:
        harness.eventually(lambda: harness.titled(harness.descendants(server.process.pid), "gcs_"))
        server.stop(signal.SIGTERM)


def test_the_ray_data_example():
    done = python(ROOT / "examples" / "batch_inference.py", "--target", "cpu")
    assert done.status == 0, done.err
    right, total = map(int, re.search(r"(\d+) of (\d+)", done.out).groups())
    assert total == 200 and right >= 190
    harness.assert_nothing_tried_to_leave()
