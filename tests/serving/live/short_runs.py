"""Servers that never become ready, and the Ray Data example."""

import re
import signal
import socket

import onnx
import pytest

from tests.serving.live import harness
from tests.serving.models import LOOKUP
from tests.support.command_line import ROOT, python


@pytest.fixture
def path(tmp_path):
    onnx.save(LOOKUP, tmp_path / "lookup.onnx")
    return tmp_path / "lookup.onnx"


def test_a_cluster_that_is_not_there(path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = python("-m", "glassrt", "serve", path, "--port", 0, "--ray-address", address)
    assert done.error.startswith(f"cannot join the Ray cluster at {address}: ")


def test_a_signal_while_ray_starts(path):
    with harness.Server(path, "--target", "cpu", "--replicas", 2) as server:
        harness.eventually(lambda: harness.titled(harness.descendants(server.process.pid), "gcs_"))
        server.stop(signal.SIGTERM)


def test_the_ray_data_example():
    done = python(ROOT / "examples" / "batch_inference.py", "--target", "cpu")
    assert done.status == 0, done.err
    right, total = map(int, re.search(r"(\d+) of (\d+)", done.out).groups())
    assert total == 200 and right >= 190
    harness.assert_nothing_tried_to_leave()
