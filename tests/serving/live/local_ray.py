"""What differs when the replicas are on a Ray that the server starts."""

import signal
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import onnx
import pytest

from tests.serving import clients
from tests.serving.live import harness
from tests.serving.live.harness import eventually
from tests.serving.models import LOOKUP, TABLE

HELD, QUEUE = 8, 8  # a replica holds two batches of 4


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    path = tmp_path_factory.mktemp("models") / "lookup.onnx"
    onnx.save(LOOKUP, path)
    options = ["--target", "cpu", "--max-replicas", 1, "--grpc-port", 0, "--timeout", 200]
    options += ["--max-queue", QUEUE, "--max-batch-size", 4]
    with harness.Server(path, *options, path=[harness.FAULTS], GATE_FILE=gate) as server:
        yield server.wait_until_ready()


@pytest.mark.parametrize("protocol", clients.PROTOCOLS)
def test_both_protocols_reach_the_replica(server, protocol):
    ids = np.array([[1, 2], [3, 4]])
    with clients.Client(server, protocol) as client:
        np.testing.assert_array_equal(client.run("lookup", {"ids": ids})["vectors"], TABLE[ids])
        with pytest.raises(clients.InferenceServerException, match="out of range"):
            client.run("lookup", {"ids": ids + 5000})


def test_a_full_queue_refuses_at_once_and_the_rest_form_batches(server, gate):
    count, room = 40, HELD - 1 + QUEUE
    with ThreadPoolExecutor(count + 1) as pool:
        with server.busy(gate, pool):
            answers = [pool.submit(server.look_up, [[number]]) for number in range(count)]
            finished = as_completed(answers, harness.PATIENCE)
            for _ in range(count - room - HELD):  # Ray's count leaves out those being handed over
                assert next(finished).result() == (503, 'the queue of model "lookup" is full')
        statuses = [answer.result()[0] for answer in answers]
    assert set(statuses) == {200, 503} and statuses.count(200) >= QUEUE
    assert server.metric("batch_requests_sum") > server.metric("batch_requests_count")


def test_a_replica_with_a_cuda_fault_is_replaced(server):
    (faulty,) = harness.replicas(server.process.pid)
    status, message = server.look_up([[harness.FAULT]])
    assert status == 500 and "illegal address" in message
    eventually(lambda: not harness.alive([faulty]))
    eventually(lambda: server.look_up([[1, 2]]) == (200, None))


def test_every_socket_is_on_loopback(server):
    assert len(server.assert_on_loopback()) > 5


def test_ctrl_c_stops_it_and_nothing_was_contacted(server):
    server.stop(signal.SIGINT, whole_group=True)
    harness.assert_nothing_tried_to_leave()
