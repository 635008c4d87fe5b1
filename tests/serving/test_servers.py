"""Servers on Ray. Each file in live/ is a pytest run of its own, so that it can have a network
namespace with nothing but loopback, and so that xdist starts its Ray only once."""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.command_line import ROOT

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["ray", "tritonclient"])), reason="needs the test extra"
)
# A new interface is down. `ip` would raise it too, but is not always installed.
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


@functools.cache
def isolated_python():
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, sys.executable, "-c", RAISE_LOOPBACK]
        try:
            if subprocess.run([*command, "-c", ""], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


def run_live(name, folder):
    from tests.serving.live.harness import kill_tree

    arguments = ["-m", "pytest", "-qrP", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    arguments += [f"--basetemp={folder / 'live'}", f"tests/serving/live/{name}.py"]
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    variables |= {"OWN_NETWORK": "1" if isolated_python() else ""}
    variables["ORT_DISABLE_TELEMETRY"] = "1"  # or the oracle would be what tries to get out
    log = folder / "log"
    with log.open("w") as file:
        command = [*(isolated_python() or [sys.executable]), *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=file)
        try:
            process.wait(900)
        finally:
            kill_tree(process)
            print(log.read_text())
    assert process.returncode == 0, "see the captured output"


def test_a_local_ray(tmp_path):
    run_live("local_ray", tmp_path)


def test_two_nodes(tmp_path):
    run_live("two_nodes", tmp_path)


def test_commands_that_end_by_themselves(tmp_path):
    run_live("short_runs", tmp_path)


@pytest.mark.thorough
def test_state_on_ray(tmp_path):
    run_live("state_on_ray", tmp_path)
