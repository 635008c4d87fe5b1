"""A server that joins a cluster of two nodes, each with room for one replica."""

import collections
import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from glassrt.serving.isolation import environment, private_home
from tests.serving.live import harness
from tests.serving.live.harness import eventually
from tests.serving.models import LOOKUP
from tests.support.command_line import ROOT

CLIENTS = 8


@pytest.fixture(scope="module")
def cluster():
    with private_home() as home, environment({"PYTHONPATH": str(ROOT), "RAY_TMPDIR": str(home)}):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, resources={"TPU": 0})
            cluster.worker = cluster.add_node(resources={"TPU": 0})
            yield cluster
        finally:
            processes = harness.descendants(os.getpid())
            cluster.shutdown()
            harness.kill(processes)


@pytest.fixture(scope="module")
def arguments(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "lookup.onnx"
    onnx.save(LOOKUP, path)
    return [path, "--ray-address", cluster.address]


@pytest.fixture(scope="module")
def server(arguments):
    with harness.Server(*arguments, "--replicas", 2, "--timeout", 5) as server:
        yield server.wait_until_ready()


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def replicas(pid=None):
    return harness.replicas(pid or os.getpid())


@contextlib.contextmanager
def load(server):
    """Counts outcomes. A wrong answer, a dropped connection or a hang fails the test."""
    outcomes, stop, lock = collections.Counter(), threading.Event(), threading.Lock()

    def client(number):
        for request in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            outcome = server.look_up([[number, request % 1000]])
            with lock:
                outcomes[outcome] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        try:
            yield outcomes
        finally:
            stop.set()
    for finished in clients:
        finished.result()
    print(outcomes)
    assert all(
        status == 200 or (status in (503, 504) and "replica" in why) for status, why in outcomes
    )


def wait_until_both_replicas_answer(server):
    eventually(lambda: server.metric("replicas") == 2)
    before = [server.metric("batches_total", replica=rank) for rank in "01"]
    for rank, count in zip("01", before):
        eventually(lambda: server.metric("batches_total", replica=rank) > count + 5)  # noqa: B023


def test_killing_a_replica_under_load(cluster, server):
    assert "using the CPU: the cluster has no GPU" in server.errors
    (victim,) = replicas(raylet_of(cluster.worker))
    with load(server):
        wait_until_both_replicas_answer(server)
        victim.kill()
        eventually(lambda: len(set(replicas()) - {victim}) == 2)
        wait_until_both_replicas_answer(server)
    assert len(replicas()) == 2 and victim not in replicas()
    assert {server.look_up([[n]]) for n in range(20)} == {(200, None)}


def test_replicas_that_do_not_answer_give_a_timeout(server):
    frozen = replicas()
    try:
        for process in frozen:
            process.suspend()
        assert server.look_up([[1]]) == (504, "no replica answered within 5 s")
    finally:
        for process in frozen:
            process.resume()
    eventually(lambda: server.look_up([[1]]) == (200, None))


def test_stopping_frees_the_cluster_and_leaves_it_running(cluster, server):
    server.stop(signal.SIGTERM)
    eventually(lambda: not replicas())
    eventually(lambda: not harness.titled(harness.descendants(os.getpid()), "ServeController"))
    assert cluster.remaining_processes_alive()


def test_autoscaling_adds_a_replica_whose_node_is_then_lost(cluster, arguments):
    quick = ["target_ongoing_requests=1", "upscale_delay_s=0", "look_back_period_s=2"]
    quick = [
        word
        for setting in [*quick, "metrics_interval_s=0.5"]
        for word in ("--autoscaling", setting)
    ]
    with harness.Server(*arguments, "--max-replicas", 2, *quick) as server:
        assert server.wait_until_ready().metric("replicas") == 1
        with load(server) as outcomes:
            wait_until_both_replicas_answer(server)
        assert set(outcomes) == {(200, None)}

        with load(server) as outcomes:
            wait_until_both_replicas_answer(server)
            workers = harness.descendants(raylet_of(cluster.worker))
            cluster.remove_node(cluster.worker, allow_graceful=False)
            harness.kill(workers)
            answered = outcomes[200, None]
            eventually(lambda: outcomes[200, None] > answered + 20 * CLIENTS)
    harness.assert_nothing_tried_to_leave()
