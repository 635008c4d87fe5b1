"""Bad requests, limits and faults, on a server with an engine and a model."""

import gzip
import http.client
import json
import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import onnx
import pytest

import glassrt
from tests.serving.models import CENTERED, LOOKUP, TABLE
from tests.support.models import normal

clients = pytest.importorskip("tests.serving.clients")
harness = pytest.importorskip("tests.serving.live.harness")
eventually, lookup_request = harness.eventually, harness.lookup_request

INFER = "/v2/models/lookup/infer"
HELD, QUEUE, LARGEST = 8, 8, 1 << 20  # a replica holds two batches of 4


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
    options += ["--target", "cpu", "--shape", "x=1x4:2x4:9x4", "--grpc-port", 0, "--frontends", 2]
    path = [harness.FAULTS]
    with harness.Server(*sorted(folder.iterdir()), *options, path=path, GATE_FILE=gate) as server:
        yield server.wait_until_ready()


def replica_of_lookup(server):
    """It is the first to be started, and the only one to be started again."""
    processes = sorted(
        server.children("engine_process"), key=lambda one: (one.create_time(), one.pid)
    )
    return processes[-1 if "replica of" in server.errors else 0]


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
        with server.busy(gate, pool):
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
        ("/v2/models/other/infer", bytes(LARGEST), {}, 404, "unknown model"),
        (INFER, b"{}", {"X-Long": "x" * 70_000}, 431, "headers are longer"),
        (INFER, b"{}", {"Content-Length": "two"}, 400, "not valid HTTP"),
        (INFER, b"zz\r\n", {"Transfer-Encoding": "chunked"}, 400, "chunks are malformed"),
        ("/v1", None, {}, 404, "there is no GET"),
    ],
    ids=range(14),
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
        with server.busy(gate, pool):
            answers = [pool.submit(server.look_up, [[number]]) for number in range(count)]
            finished = as_completed(answers, harness.PATIENCE)
            for _ in range(count - room - 1):  # two front ends may both take the last place
                assert next(finished).result() == (503, 'the queue of model "lookup" is full')
            assert server.call("/v2/health/ready")[0] == 200
        statuses = [answer.result()[0] for answer in answers]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= room - 1


def test_a_client_that_leaves_is_forgotten(server, gate):
    with ThreadPoolExecutor(1) as pool, server.busy(gate, pool):
        with server.connect() as connection:
            connection.request("POST", INFER, lookup_request([[1]]))
            eventually(lambda: in_flight(server) == 2)
        eventually(lambda: in_flight(server) == 1)
    assert server.look_up([[2]]) == (200, None)
    assert server.metric("requests_total", model="lookup", status="499") == 1


def test_a_connection_takes_requests_in_any_form(server):
    body = lookup_request([[1, 2]]) + b" " * 200_000
    head = f"POST {INFER}?a=b HTTP/1.1\r\nContent-Length: {len(body)}\r\n".encode()
    with server.connect() as connection:
        connection.connect()
        replies = connection.sock.makefile("rb")

        def reply(has_body=True):
            status, headers = replies.readline().split()[1], http.client.parse_headers(replies)
            return int(status), replies.read(int(headers["Content-Length"])) if has_body else None

        def assert_answered():
            status, content = reply()
            assert status == 200
            assert json.loads(content)["outputs"][0]["data"] == TABLE[1:3].ravel().tolist()

        connection.send(head + b"Expect: 100-continue\r\n\r\n")
        assert reply(has_body=False)[0] == 100
        connection.send(body)
        assert_answered()

        connection.send(b"HEAD /v2 HTTP/1.1\r\n\r\n" + 2 * (head + b"\r\n" + body))  # pipelined
        assert reply(has_body=False)[0] == 200
        assert_answered()
        assert_answered()

        for byte in head + b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n":
            connection.send(bytes([byte]))
        connection.send(body)
        assert_answered()

        connection.send(f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
        for piece in (body[:9], body[9:], b""):
            connection.send(b"%x\r\n%b\r\n" % (len(piece), piece))
        assert_answered()

        connection.send(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
        assert reply() == (200, b'{"live": true}') and replies.read() == b""


@pytest.mark.parametrize(
    ("model", "ids", "cause"),
    [
        ("lookup", np.array([[5000]]), "INVALID_ARGUMENT.*out of range"),
        ("lookup", np.zeros((1, 1), np.int32), "INVALID_ARGUMENT.*takes INT64"),
        ("lookup", np.zeros((1, LARGEST // 8), np.int64), "RESOURCE_EXHAUSTED"),
        ("other", np.array([[1]]), "NOT_FOUND.*unknown model"),
    ],
)
def test_grpc_has_the_same_limits(server, model, ids, cause):
    with clients.Client(server, "grpc") as client:
        with pytest.raises(clients.InferenceServerException, match=cause):
            client.run(model, {"ids": ids})
        assert client.run("lookup", {"ids": np.array([[3]])})["vectors"].tolist() == [[[*TABLE[3]]]]


def test_a_stream_answers_in_order_and_outlasts_errors(server):
    indices = [5000 if number % 7 == 3 else number for number in range(50)]  # more than the queue
    with clients.Client(server, "grpc") as client:
        answers = client.stream("lookup", [({"ids": np.array([[n]])}, {}) for n in indices])
    for index, answer in zip(indices, answers, strict=True):
        if index == 5000:
            assert "out of range" in answer
        else:
            np.testing.assert_array_equal(answer["vectors"], TABLE[None, None, index])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_grpc_client_that_leaves_is_forgotten(server, gate, streaming):
    with ThreadPoolExecutor(1) as pool, server.busy(gate, pool):
        with clients.Client(server, "grpc") as client:
            inputs = client.inputs({"ids": np.array([[1]])})
            if streaming:
                client.start_stream(lambda **_: None)
                client.async_stream_infer("lookup", inputs)
            else:
                call = client.async_infer("lookup", inputs, lambda **_: None)
            eventually(lambda: in_flight(server) == 2)
            client.stop_stream(cancel_requests=True) if streaming else call.cancel()
        eventually(lambda: in_flight(server) == 1)


def test_a_front_end_that_dies_is_replaced(server):
    victim, _ = server.children("frontend_process")
    victim.kill()
    eventually(lambda: not harness.alive([victim]))
    eventually(lambda: len(server.assert_on_loopback()) == 4)
    assert {server.look_up([[number]]) for number in range(20)} == {(200, None)}


def test_a_replica_that_dies_costs_the_requests_that_it_held(server, gate):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.look_up, [[harness.SLOW]])
        eventually(gate.exists)
        replica_of_lookup(server).kill()
        assert slow.result() == (503, "the replica died before it answered, and is being replaced")
    eventually(lambda: server.call("/v2/models/lookup/ready")[0] == 503)
    assert [server.call(f"/v2/health/{what}")[0] for what in ("live", "ready")] == [200, 503]
    gate.unlink()  # it held the next replica back
    assert server.look_up([[1]]) == (200, None)


def test_a_replica_with_a_cuda_fault_is_replaced(server, gate):
    faulty = replica_of_lookup(server)
    with ThreadPoolExecutor(3) as pool:
        with server.busy(gate, pool):
            queued = []
            for ids in ([[harness.FAULT]], [[1, 2]]):  # they cannot share a run
                queued.append(pool.submit(server.look_up, ids))
                eventually(lambda: in_flight(server) == 1 + len(queued))
        status, message = queued[0].result()
        assert status == 500 and "illegal address" in message
        # It waits for the new replica, unless its front end has overtaken the other.
        assert queued[1].result() == (200, None)
    eventually(lambda: not harness.alive([faulty]))
    eventually(lambda: server.call("/v2/health/ready")[0] == 200)


def test_sigterm_lets_requests_finish(server, gate):
    def refuses():
        host, port = server.address.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) != 0

    streamed = queue.Queue()
    with ThreadPoolExecutor(2) as pool, clients.Client(server, "grpc") as client:
        client.start_stream(lambda result, error: streamed.put(error or result))
        with server.busy(gate, pool):
            client.async_stream_infer("lookup", client.inputs({"ids": np.array([[3]])}))
            eventually(lambda: in_flight(server) == 2)
            stopped = pool.submit(server.stop, signal.SIGTERM)
            eventually(refuses)
        stopped.result()
        answer, end = (streamed.get(timeout=harness.PATIENCE) for _ in range(2))
    np.testing.assert_array_equal(answer.as_numpy("vectors")[0, 0], TABLE[3])
    assert "the server is stopping" in str(end)
