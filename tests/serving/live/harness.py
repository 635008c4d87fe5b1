"""Runs `glassrt serve` as a user does. Deadlines are long, for loaded machines."""

import contextlib
import http.client
import ipaddress
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.models import TABLE
from tests.support.command_line import ROOT

PATIENCE = 240
FAULTS = Path(__file__).parent / "faults"
FAULT, SLOW = 666, 777  # see faults/sitecustomize.py


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def descendants(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def titled(processes, title):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                found.append(process)
    return found


def replicas(pid, model=""):
    """Known by their log files: Ray changes a process's title with each call."""
    found = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            names = [Path(file.path).name for file in process.open_files()]
            if any(name.startswith("replica_") and model in name for name in names):
                found.append(process)
    return found


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_tree(process):
    if process.poll() is None:
        children = descendants(process.pid)
        process.kill()
        kill(children)
        process.wait()


def assert_nothing_tried_to_leave():
    """In a namespace of our own, the kernel counts each attempt to reach another machine as a
    missing route. A query to a resolver on loopback would be a datagram."""
    if not os.environ.get("OWN_NETWORK"):
        return
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counts = {a[0][:-1] + k: v for a, b in zip(rows[::2], rows[1::2]) for k, v in zip(a, b)}
    if Path("/proc/net/snmp6").exists():
        counts |= dict(map(str.split, Path("/proc/net/snmp6").read_text().splitlines()))
    watched = {k: int(v) for k, v in counts.items() if k.endswith(("OutNoRoutes", "OutDatagrams"))}
    assert "IpOutNoRoutes" in watched and not any(watched.values()), watched


class Server:
    def __init__(self, *arguments, path=(), **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        command = [sys.executable, "-m", "glassrt", "serve", "--json", "--port", "0"]
        paths = os.pathsep.join(map(str, [*path, ROOT, *filter(None, [os.getenv("PYTHONPATH")])]))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": paths} | variables,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        kill_tree(self.process)
        print(self.errors, file=sys.stderr)
        self._folder.cleanup()

    @property
    def errors(self):
        return self._err.read_text()

    def wait_until_ready(self):
        eventually(
            lambda: self._out.read_text().endswith("\n}\n") or self.process.poll() is not None
        )
        assert self.process.poll() is None, self.errors
        self.report = json.loads(self._out.read_text())
        self.address = urlsplit(self.report["url"]).netloc
        return self

    def children(self, title):
        return titled(alive(descendants(self.process.pid)), title)

    @contextlib.contextmanager
    def busy(self, gate, pool):
        """The replica is in the middle of a run throughout."""
        slow = pool.submit(self.look_up, [[SLOW]])
        eventually(gate.exists)
        try:
            yield
        finally:
            gate.unlink()
        assert slow.result() == (200, None)

    def assert_on_loopback(self):
        """Gives the addresses that it listens at."""
        processes = alive([psutil.Process(self.process.pid), *descendants(self.process.pid)])
        sockets = [one for process in processes for one in process.net_connections()]
        for one in sockets:
            for end in filter(None, [one.laddr, one.raddr]):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, one
        return [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]

    def stop(self, number, whole_group=False):
        """It must exit with 0, and leave neither processes nor Ray's folder."""
        children = descendants(self.process.pid)
        homes = {process.environ()["HOME"] for process in titled(children, "gcs_server")}
        (os.killpg if whole_group else os.kill)(self.process.pid, number)
        try:
            assert self.process.wait(PATIENCE) == 0, self.errors
            assert not alive(children)
        finally:
            kill(children)
        assert not any(map(os.path.exists, homes))
        assert "Traceback" not in self.errors

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=PATIENCE))

    def call(self, path, body=None, headers=None):
        """The status, and the JSON or the text."""
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, (json.loads if is_json else bytes.decode)(response.read())

    def look_up(self, ids):
        """A right answer, or an error, from the model of that name."""
        status, answer = self.call("/v2/models/lookup/infer", lookup_request(ids))
        if status != 200:
            return status, answer["error"]
        (output,) = answer["outputs"]
        np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), TABLE[ids, :])
        return status, None

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"glassrt_{name}" and labels.items() <= sample.labels.items()
        ]

    def metric(self, name, **labels):
        return sum(self.samples(name, **labels))


def lookup_request(ids):
    entry = {"name": "ids", "datatype": "INT64", "shape": np.shape(ids), "data": ids}
    return json.dumps({"inputs": [entry]}).encode()
