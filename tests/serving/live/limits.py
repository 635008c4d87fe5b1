"""Bad requests, limits and faults, on a local server with an engine and a model."""

import contextlib
import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import onnx
import pytest

import glassrt
from tests.serving.live import harness
from tests.serving.live.harness import eventually, lookup_request
from tests.serving.models import CENTERED, LOOKUP
from tests.support.models import normal

INFER = "/v2/models/lookup/infer"
HELD, QUEUE, LARGEST = 8, 8, 1 << 20  # a replica holds two batches of 4
FAULT, SLOW = 666, 777  # see faults/sitecustomize.py


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    folder = tmp_path_factory.mktemp("models")
    glassrt.build(LOOKUP, target="cpu", shapes={"ids": "1x1:2x2:4x4"}).save(
        folder / "lookup.engine"
    )
    onnx.save(CENTERED, folder / "zero mean.v2.onnx")
    options = ["--max-queue", QUEUE, "--max-body-mb", 1, "--batch-wait-ms", 100, "--timeout", 200]
    options += ["--target", "cpu", "--shape", "x=1x4:2x4:9x4"]
    path = [Path(__file__).parent / "faults"]
    with harness.Server(*sorted(folder.iterdir()), *options, path=path, GATE_FILE=gate) as server:
        yield server.wait_until_ready()


@contextlib.contextmanager
def busy(server, gate, pool):
    """The replica is in the middle of a run throughout."""
    slow = pool.submit(server.look_up, [[SLOW]])
    eventually(gate.exists)
    try:
        yield
    finally:
        gate.unlink()
    assert slow.result() == (200, None)


def in_flight(server):
    return server.metric("requests_in_flight", model="lookup")


def test_dependent_rows_are_never_batched(server):
    lookup, centered = server.report["models"]
    assert (lookup["max_batch_size"], centered["name"]) == (4, "zero mean.v2")
    assert "works across the batch" in centered["why_no_batching"]

    def center(seed, rows=2):
        x = normal(rows, 4, seed=seed)
        entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
        return x, *server.call("/v2/models/zero%20mean.v2/infer", json.dumps({"inputs": [entry]}))

    with ThreadPoolExecutor(6) as pool:
        for x, _, answer in pool.map(center, range(12)):
            np.testing.assert_allclose(
                answer["outputs"][0]["data"], (x - x.mean(0)).flat, atol=1e-6
            )
    assert server.metric("batches_total", model="zero mean.v2") == 12
    assert "outside the engine's profile" in center(0, rows=10)[2]["error"]


def test_a_bad_request_does_not_affect_its_batch(server, gate):
    requests = [[[1, 2]], [[3, 5000]], [[4, 5]], [[6, 7]], [[1] * 5], [[1, 0.5]]]
    with ThreadPoolExecutor(8) as pool:
        with busy(server, gate, pool):
            answers = [pool.submit(server.look_up, ids) for ids in requests]
            assert answers[-1].result() == (400, 'input "ids" is INT64, but its data holds 0.5')
            eventually(lambda: in_flight(server) == len(requests))
        assert [answer.result()[0] for answer in answers] == [200, 400, 200, 200, 400, 400]
    assert "an index is out of range" in answers[1].result()[1]
    assert "outside the engine's profile" in answers[4].result()[1]
    assert server.metric("requests_total", model="lookup", status="400") == 3


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (INFER, b"{", {}, 400, "not valid JSON"),
        (INFER, b"{}", {"Inference-Header-Content-Length": "-1"}, 400, "must be a length"),
        (INFER, b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (INFER, gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, 400, "not one whole"),
        (INFER, b"{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        (INFER, gzip.compress(bytes(LARGEST + 1)), {"Content-Encoding": "gzip"}, 413, "limit"),
        (INFER, bytes(8 * LARGEST), {}, 413, "limit of 1048576 bytes"),
        (INFER, None, {}, 405, "there is no GET"),
        ("/v2/models/lookup/versions/2/infer", b"{}", {}, 404, "has version 1"),
        ("/v1", None, {}, 404, "there is no GET"),
    ],
    ids=range(10),
)
def test_refusals_name_their_cause(server, path, body, headers, status, cause):
    got, answer = server.call(path, body, headers)
    assert got == status
    assert cause in answer["error"]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused_before_it_ends(server, chunked):
    with server.connect() as connection:
        connection.putrequest("POST", INFER)
        if chunked:
            connection.putheader("Transfer-Encoding", "chunked")
            connection.endheaders(b"%x\r\n" % (4 * LARGEST) + bytes(LARGEST + 1))
        else:
            connection.putheader("Content-Length", 1 << 40)
            connection.endheaders()
        assert connection.getresponse().status == 413


def test_a_full_queue_refuses_at_once(server, gate):
    count, room = 40, HELD - 1 + QUEUE
    with ThreadPoolExecutor(count + 1) as pool:
        with busy(server, gate, pool):
            answers = [pool.submit(server.look_up, [[number]]) for number in range(count)]
            finished = as_completed(answers, harness.PATIENCE)
            for _ in range(count - room - HELD):  # Ray's count leaves out those being handed over
                assert next(finished).result() == (503, 'the queue of model "lookup" is full')
            assert server.call("/v2/health/ready")[0] == 200
        statuses = [answer.result()[0] for answer in answers]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= QUEUE


def test_a_client_that_leaves_is_forgotten(server, gate):
    with ThreadPoolExecutor(1) as pool, busy(server, gate, pool):
        with server.connect() as connection:
            connection.request("POST", INFER, lookup_request([[1]]))
            eventually(lambda: in_flight(server) == 2)
        eventually(lambda: in_flight(server) == 1)
    assert server.look_up([[2]]) == (200, None)


def test_a_replica_with_a_cuda_fault_is_replaced(server, gate):
    (faulty,) = harness.replicas(server.process.pid, "lookup")
    gate.touch()  # holds the next replica back
    try:
        status, message = server.look_up([[FAULT]])
        assert status == 500
        assert "illegal address" in message
        eventually(lambda: server.call("/v2/models/lookup/ready")[0] == 503)
        assert [server.call(f"/v2/health/{what}")[0] for what in ("live", "ready")] == [200, 503]
    finally:
        gate.unlink()
    assert server.look_up([[1, 2]]) == (200, None)  # it waits for the new replica
    assert not harness.alive([faulty])
    eventually(lambda: server.call("/v2/health/ready")[0] == 200)


def test_sigterm_lets_requests_finish(server, gate):
    def refuses():
        host, port = server.address.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) != 0

    with ThreadPoolExecutor(2) as pool:
        with busy(server, gate, pool):
            stopped = pool.submit(server.stop, signal.SIGTERM)
            eventually(refuses)
        stopped.result()
    harness.assert_nothing_tried_to_leave()
