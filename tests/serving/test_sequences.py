"""Engines with state, through Triton's sequence extension."""

import socket
import threading
import time

import numpy as np
import onnx
import pytest

import glassrt
from glassrt.serving.runner import Failure, Runner
from glassrt.serving.sequences import Step
from glassrt.serving.settings import Settings
from tests.serving.models import RUNNING_SUM

SHAPES = {"past_0": "1x0:1x2:1x4", "x": "1x1:1x1:1x4"}


def feed(*values, index=0):
    return {"x": np.array([values], np.float32), "index": np.array([index])}


def stepper(target, **settings):
    engine = glassrt.build(RUNNING_SUM, target=target, opt_level=0, shapes=SHAPES, state="auto")
    runner = Runner(engine, None, Settings(**settings))

    def step(name, inputs, start=False, end=False, later=0):
        result = runner.run_step(inputs, Step(name, start, end), time.monotonic() + later)
        if isinstance(result, Failure):
            return f"{result.status} {result.message}"
        return result.outputs["total"].item() if inputs else None

    return step


@pytest.fixture(params=["cpu", "mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def step(request):
    if request.param == "mock":
        request.getfixturevalue("mock_gpu")()
    return stepper("cpu" if request.param == "cpu" else "cuda", max_sequences=2)


def test_each_sequence_has_its_own_state_which_a_failure_leaves_alone(step):
    assert [step(1, feed(1), start=True), step("1", feed(10, 20), start=True)] == [1, 30]
    assert step(1, feed(2)) == 3
    for flags in ({}, {"start": True}, {"end": True}):
        assert "out of range" in step(1, feed(100, index=7), **flags)
    assert step(1, feed(1, 1, 1, 1)).startswith("400 the state is full")
    assert [step(1, feed(4)), step("1", feed(5), end=True)] == [7, 35]
    assert "is not open" in step("1", feed(1))
    # The context that has just been given up is used again.
    assert [step(2, feed(6), start=True), step(1, feed(8), start=True)] == [6, 8]


def test_the_cap_and_the_idle_timeout():
    step = stepper("cpu", max_sequences=2, sequence_timeout=1000)
    assert "out of range" in step(9, feed(1, index=7), start=True)  # it takes no place
    assert [step(name, feed(name), start=True) for name in (1, 2)] == [1, 2]
    assert step(3, feed(3), start=True).startswith("503 2 sequences are open")
    assert step(3, feed(3), start=True, end=True) == 3
    assert step(2, {}, end=True) is None
    assert [step(3, feed(3), start=True), step(1, feed(1), later=900)] == [3, 2]
    assert "was idle for 1000 s" in step(1, feed(1), later=1100)
    assert [step(name, feed(name), start=True) for name in (4, 5)] == [4, 5]


@pytest.fixture(scope="module")
def clients():
    return pytest.importorskip("tests.serving.clients")


@pytest.fixture(scope="module")
def server(clients, tmp_path_factory):
    from tests.serving.live import harness

    path = tmp_path_factory.mktemp("models") / "sum.onnx"
    onnx.save(RUNNING_SUM, path)
    options = ["--target", "cpu", "--state", "auto", "--grpc-port", 0, "--timeout", 3]
    with harness.Server(path, *options, "--sequence-timeout", 500) as server:
        yield server.wait_until_ready()


def test_a_sequence_may_change_protocols(server, clients):
    with clients.Client(server, "http") as http, clients.Client(server, "grpc") as grpc:
        for name in (7, "seven"):
            assert http.run("sum", feed(1), sequence_id=name, sequence_start=True)["total"] == 1
        for name, client in [(7, grpc), ("seven", http)]:
            assert grpc.run("sum", feed(2, 3), sequence_id=name)["total"] == 6
            assert client.run("sum", {}, sequence_id=name, sequence_end=True) == {}
            with pytest.raises(clients.InferenceServerException, match="is not open"):
                client.run("sum", feed(1), sequence_id=name)
            with pytest.raises(clients.InferenceServerException, match="needs a sequence_id"):
                client.run("sum", feed(1))
        idle = grpc.get_model_config("sum").config.sequence_batching.max_sequence_idle_microseconds
        assert idle == 500_000_000


def test_a_stream_keeps_the_order_of_each_sequence(server, clients):
    requests = [
        (feed(name * n), {"sequence_id": name, "sequence_start": n == 1, "sequence_end": n == 20})
        for n in range(1, 21)
        for name in (1, 1000)
    ]
    with clients.Client(server, "grpc") as client:
        totals = [answer["total"].item() for answer in client.stream("sum", requests)]
    assert totals == [name * n * (n + 1) / 2 for n in range(1, 21) for name in (1, 1000)]


def test_requests_that_never_end_time_out(server):
    """Here, since this is the server with a short timeout."""
    grpc = pytest.importorskip("grpc")
    head = b"POST /v2/models/sum/infer HTTP/1.1\r\nContent-Length: 9\r\n"
    host, port = server.address.split(":")
    with (
        socket.create_connection((host, port), 240) as in_headers,
        socket.create_connection((host, port), 240) as in_body,
        grpc.insecure_channel(server.report["grpc"]) as channel,
    ):
        in_headers.sendall(head)
        in_body.sendall(head + b"\r\n{")
        call = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        never = threading.Event()
        try:
            error = call.future(iter(never.wait, True)).exception(240)
        finally:
            never.set()
        assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        for connection in (in_headers, in_body):
            assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408 ")
