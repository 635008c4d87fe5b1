"""MiniLM on two replicas of a local server, for the unmodified tritonclient."""

import ipaddress
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import glassrt
from examples.embed_sentences import SENTENCES, model_files, tokenize
from tests.serving.live import harness
from tests.support.models import assert_matches, oracle

MODEL, VOCABULARY = model_files(None)
INPUTS, OUTPUT = ["input_ids", "attention_mask", "token_type_ids"], "last_hidden_state"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "minilm.onnx"
    path.symlink_to(MODEL)
    options = ["--target", "cpu", "--replicas", 2, "--batch-wait-ms", 50]
    with harness.Server(path, *options) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def reference():
    return oracle(onnx.load(MODEL))


def connect(server):
    return triton.InferenceServerClient(
        server.address, connection_timeout=harness.PATIENCE, network_timeout=harness.PATIENCE
    )


def infer(client, feed, binary=True, **options):
    inputs = [
        triton.InferInput(name, list(x.shape), "INT64").set_data_from_numpy(x, binary)
        for name, x in feed.items()
    ]
    outputs = None if binary else [triton.InferRequestedOutput(OUTPUT, binary_data=False)]
    return {OUTPUT: client.infer("minilm", inputs, outputs=outputs, **options).as_numpy(OUTPUT)}


def test_health_and_metadata(server):
    with connect(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("minilm") and client.is_model_ready("minilm", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("minilm", "2")
        about = client.get_server_metadata()
        assert (about["name"], about["version"]) == ("glassrt", glassrt.__version__)
        assert "binary_tensor_data" in about["extensions"]
        metadata = client.get_model_metadata("minilm")
        assert metadata["inputs"] == [
            {"name": name, "datatype": "INT64", "shape": [-1, -1]} for name in INPUTS
        ]
        assert metadata["outputs"] == [{"name": OUTPUT, "datatype": "FP32", "shape": [-1, -1, 384]}]
        configuration = client.get_model_config("minilm")
        assert configuration["max_batch_size"] == 32
        assert configuration["output"][0]["dims"] == [-1, 384]
        assert [model["name"] for model in client.get_model_repository_index()] == ["minilm"]
        with pytest.raises(InferenceServerException, match='unknown model "other"'):
            client.get_model_metadata("other")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"binary": False},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate", "model_version": "1", "request_id": "a"},
    ],
)
def test_answers_match_onnx_runtime(server, reference, options):
    feed = tokenize(VOCABULARY, SENTENCES)
    with connect(server) as client:
        assert_matches(infer(client, feed, **options), reference(feed))


def test_32_clients_get_their_own_answers_from_batches(server, reference):
    together, rounds = threading.Barrier(32), 4

    def client(number):
        random, answers = np.random.default_rng(number), []
        with connect(server) as connection:
            for _ in range(rounds):
                ids = random.integers(1000, 20_000, (1 + number % 3 // 2, 6 + number % 2))
                feed = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids))))
                feed["attention_mask"][:, 3 + number % 4 :] = 0
                together.wait(harness.PATIENCE)
                answers.append((feed, infer(connection, feed)))
        return answers

    names = "batch_requests_sum", "batch_requests_count"
    before = [server.metric(name) for name in names]
    with ThreadPoolExecutor(32) as pool:
        for answers in list(pool.map(client, range(32))):
            for feed, got in answers:
                assert_matches(got, reference(feed))
    requests, runs = (server.metric(name) - start for name, start in zip(names, before))
    print(f"{requests:g} requests in {runs:g} runs")
    assert requests == 32 * rounds
    assert runs < requests
    assert server.metric("replicas", model="minilm") == 2
    assert len(server.samples("batches_total", model="minilm")) == 2


def test_every_socket_is_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *harness.descendants(server.process.pid)]
    assert len(harness.replicas(server.process.pid)) == 2
    sockets = [one for process in harness.alive(processes) for one in process.net_connections()]
    assert sum(one.status == psutil.CONN_LISTEN for one in sockets) > 5
    for one in sockets:
        for end in filter(None, [one.laddr, one.raddr]):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, one


def test_ctrl_c_stops_it_and_nothing_was_contacted(server):
    server.stop(signal.SIGINT, whole_group=True)
    harness.assert_nothing_tried_to_leave()
