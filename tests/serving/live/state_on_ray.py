"""An engine with state, in one replica on Ray."""

import onnx

from tests.serving import clients
from tests.serving.live import harness
from tests.serving.models import RUNNING_SUM
from tests.serving.test_sequences import feed


def test_a_stream_of_two_sequences(tmp_path):
    onnx.save(RUNNING_SUM, tmp_path / "sum.onnx")
    options = ["--target", "cpu", "--state", "auto", "--grpc-port", 0, "--max-replicas", 1]
    requests = [
        (feed(name * n), {"sequence_id": name, "sequence_start": n == 1})
        for n in (1, 2, 3)
        for name in (1, 100)
    ]
    with harness.Server(tmp_path / "sum.onnx", *options) as server:
        with clients.Client(server.wait_until_ready(), "grpc") as client:
            totals = [answer["total"].item() for answer in client.stream("sum", requests)]
        assert totals == [1, 100, 3, 300, 6, 600]
