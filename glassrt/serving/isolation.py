"""Keeps a local Ray on loopback, and from contacting anything outside the machine.

Ray's defaults do otherwise, even with the dashboard and usage statistics off. These settings follow
the source of the release that pyproject.toml allows; tests/serving checks their effect.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from glassrt.support.files import scratch_folder

# Ray then takes 127.0.0.1 as the node's address, instead of the one that routes to 8.8.8.8.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LONGEST_TEMPORARY_FOLDER = 16  # a socket's path has 107 bytes, and Ray needs most of them


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def socket_folder() -> contextlib.AbstractContextManager[Path]:
    """A private temporary folder with a short path."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    return scratch_folder("grt", None if short else Path("/tmp"))


@contextlib.contextmanager
def private_home() -> Iterator[Path]:
    """A folder for Ray's logs and sockets, and the environment to import and start Ray in."""
    with socket_folder() as folder:
        # Without this file, Ray asks three clouds' metadata services where it is running.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = LOOPBACK_ONLY | {
            "HOME": str(folder),
            # What the real home held must still be found.
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "RAY_USAGE_STATS_ENABLED": "0",
            # `ray start` reports even that statistics are off. No request can be made of this.
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            # Ray's ports run any code that they are sent, and other users can reach loopback.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Each of these opens ports on all interfaces.
            "RAY_SERVE_ENABLE_HA_PROXY": "0",
            "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
            "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
        }
        with environment(variables):
            yield folder


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def keep_replica_on_loopback() -> None:
    """Once its constructor returns, a replica opens a gRPC port on all interfaces, and Ray has no
    setting for that. On a node that is itself on loopback, this moves the port there."""
    import ray
    from ray.serve._private import replica

    address, add_port = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    if _is_loopback(address):
        local = f"[{address}]:0" if ":" in address else f"{address}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, local)
