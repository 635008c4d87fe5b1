"""MiniLM, for the unmodified tritonclient over both protocols."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import glassrt
from examples.embed_sentences import SENTENCES, model_files, tokenize
from tests.support.models import assert_matches, oracle
from tests.test_examples import downloaded  # noqa: F401 (a fixture)

clients = pytest.importorskip("tests.serving.clients")
harness = pytest.importorskip("tests.serving.live.harness")
INPUTS, OUTPUT = ["input_ids", "attention_mask", "token_type_ids"], "last_hidden_state"


@pytest.fixture(scope="module")
def server(downloaded, tmp_path_factory):  # noqa: F811
    path = tmp_path_factory.mktemp("models") / "minilm.onnx"
    path.symlink_to(model_files(None)[0])
    options = ["--target", "cpu", "--grpc-port", 0, "--frontends", 2, "--batch-wait-ms", 50]
    with harness.Server(path, *options) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def reference(downloaded):  # noqa: F811
    return oracle(onnx.load(model_files(None)[0]))


def test_health_and_metadata_by_http(server):
    with clients.Client(server, "http") as client:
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
        with pytest.raises(clients.InferenceServerException, match='unknown model "other"'):
            client.get_model_metadata("other")


def test_health_and_metadata_by_grpc(server):
    with clients.Client(server, "grpc") as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("minilm") and client.is_model_ready("minilm", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("minilm", "2")
        about = client.get_server_metadata()
        assert (about.name, about.version) == ("glassrt", glassrt.__version__)
        assert "sequence" in about.extensions
        metadata = client.get_model_metadata("minilm")
        assert (metadata.platform, metadata.versions) == ("glassrt", ["1"])
        assert [(x.name, x.datatype, x.shape) for x in [*metadata.inputs, *metadata.outputs]] == [
            *((name, "INT64", [-1, -1]) for name in INPUTS),
            (OUTPUT, "FP32", [-1, -1, 384]),
        ]
        assert client.get_model_config("minilm", as_json=True)["config"] == {
            "name": "minilm",
            "platform": "glassrt",
            "max_batch_size": 32,
            "input": [{"name": n, "data_type": "TYPE_INT64", "dims": ["-1"]} for n in INPUTS],
            "output": [{"name": OUTPUT, "data_type": "TYPE_FP32", "dims": ["-1", "384"]}],
            "dynamic_batching": {},
            "parameters": {"batching": {"string_value": "up to 32 rows"}},
        }
        (listed,) = client.get_model_repository_index().models
        assert (listed.name, listed.version, listed.state) == ("minilm", "1", "READY")
        with pytest.raises(clients.InferenceServerException, match=r'NOT_FOUND.*model "other"'):
            client.get_model_config("other")


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("http", {}),
        ("http", {"binary": False}),
        (
            "http",
            {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        ),
        ("http", {"request_compression_algorithm": "deflate", "model_version": "1"}),
        ("grpc", {}),
        ("grpc", {"compression_algorithm": "gzip", "model_version": "1", "request_id": "a"}),
    ],
)
def test_answers_match_onnx_runtime(server, reference, protocol, options):
    feed = tokenize(model_files(None)[1], SENTENCES)
    with clients.Client(server, protocol) as client:
        assert_matches(client.run("minilm", feed, **options), reference(feed))


def test_32_clients_get_their_own_answers_from_batches(server, reference):
    together, rounds = threading.Barrier(32), 2

    def client(number):
        random, answers = np.random.default_rng(number), []
        with clients.Client(server, clients.PROTOCOLS[number // 16]) as connection:
            for _ in range(rounds):
                ids = random.integers(1000, 20_000, (1 + number % 3 // 2, 6 + number % 2))
                feed = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids))))
                feed["attention_mask"][:, 3 + number % 4 :] = 0
                together.wait(harness.PATIENCE)
                answers.append((feed, connection.run("minilm", feed)))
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
    assert server.metric("replicas", model="minilm") == 1
    assert server.metric("batches_total", replica="0") == server.metric("compute_seconds_count")


def test_every_socket_is_on_loopback(server):
    listening = server.assert_on_loopback()
    assert (len(listening), len({address.port for address in listening})) == (4, 2)


def test_ctrl_c_stops_it(server):
    server.stop(signal.SIGINT, whole_group=True)
