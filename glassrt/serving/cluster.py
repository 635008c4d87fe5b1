"""Starts a local Ray, or joins a cluster. Ray reads its settings when it is first imported."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glassrt.serving.isolation import LOOPBACK_ONLY, environment, private_home
from glassrt.support.errors import GlassError

_EXTRAS = {
    "serve": ("httptools", "uvloop", "prometheus_client", "grpc"),
    "ray": ("ray", "psutil"),
}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

# A busy machine can miss the deadlines that Ray gives its own processes to start.
_PATIENT = {"RAY_raylet_start_wait_time_s": "180", "RAY_agent_register_timeout_ms": "180000"}


def missing_from(extra: str) -> list[str]:
    return [name for name in _EXTRAS[extra] if not importlib.util.find_spec(name)]


def require(extra: str, needed_for: str) -> None:
    if missing := missing_from(extra):
        raise GlassError(f"{needed_for} needs {missing[0]}: pip install 'glassrt[{extra}]'")


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """A Ray that listens on loopback, contacts nothing outside, and ends with the block.

    Import `ray` inside the block. The options are those of `ray.init`.
    """
    require("ray", "local_ray")
    constants = sys.modules.get("ray._private.ray_constants")
    if constants and constants.ENABLE_RAY_CLUSTER:
        raise GlassError("import ray inside `with local_ray():`, or it will not keep to loopback")
    with private_home() as folder, environment(_PATIENT):
        import ray

        # On a machine with TPUs, Ray would ask Google's metadata service about them.
        resources = {"TPU": 0} | options.pop("resources", {})
        # Ray lets everyone write to its folder, so that lies inside ours.
        fixed = {"include_dashboard": False, "_temp_dir": f"{folder}/ray", "resources": resources}
        try:
            try:
                ray.init("local", **(_QUIET | options | fixed))
            except Exception as error:  # Ray raises plain Exceptions here
                raise GlassError(f"Ray could not start: {error}") from None
            yield
        finally:
            # Workers outlive the shutdown by a moment, or for as long as a kernel is stuck.
            processes = _processes_of_ray(folder)
            try:
                ray.shutdown()
            finally:
                _kill(processes)


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    # Ray's own default retries a wrong address for many minutes.
    variables = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "10"}
    # A driver takes its address from its node, so it never needs to look for a route outside.
    with environment(variables | LOOPBACK_ONLY):
        import ray

        try:
            host, _, port = address.rpartition(":")
            if host:  # Ray takes most of a minute to give up on a closed port
                socket.create_connection((host.strip("[]"), port), timeout=20).close()
            ray.init(address, **_QUIET)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise GlassError(
                f"cannot join the Ray cluster at {address}: {error}\n"
                "This machine must be one of its nodes; see `ray start --address`."
            ) from None
        try:
            yield
        finally:
            ray.shutdown()


def _processes_of_ray(folder: Path) -> list[Any]:
    """Our children that name Ray's folder on their command line, and their descendants."""
    import psutil

    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(str(folder) in word for word in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def _kill(processes: list[Any]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
