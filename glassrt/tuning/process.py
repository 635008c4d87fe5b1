"""A worker process that answers requests in lines of JSON, and dies with its parent.

It is a plain subprocess: multiprocessing breaks in a script with no main guard, and after CUDA
has started.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from glassrt.runtime.device import KernelFault

_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
_to_parent: list[IO[str]] = []  # in a worker, its one channel


class WorkerFailure(Exception):
    """The request failed. If the worker hung or crashed, the next request starts a new one."""


class WorkerHang(WorkerFailure):
    """The deadline passed, and the worker was killed."""


def worker_environment(extra: Mapping[str, str]) -> dict[str, str]:
    # The parent's whole search path, so that the worker finds the same packages.
    paths = os.pathsep.join([*filter(None, sys.path), _PACKAGE_PARENT])
    single = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **single, "PYTHONPATH": paths, **extra}


class Worker:
    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module = module
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.Queue[bytes] = queue.Queue()

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(
        self, request: Any, deadline: float, on_note: Callable[[Any], float] | None = None
    ) -> Any:
        """`on_note` takes what the worker `tell`s on the way, and gives the next deadline."""
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # a dead worker shows as an empty reply
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        while "note" in (reply := self._next_reply(process, deadline)):
            deadline = on_note(reply["note"]) if on_note else deadline
        if "error" in reply:
            raise WorkerFailure(reply["error"])
        return reply["result"]

    def _next_reply(self, process: subprocess.Popen[bytes], deadline: float) -> dict[str, Any]:
        try:
            line = self._replies.get(timeout=deadline)
        except queue.Empty:
            self.stop()
            raise WorkerHang(f"did not finish within {deadline:g} s") from None
        if not line:
            self.stop()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise WorkerFailure(" ".join([f"crashed with status {process.returncode}", *last]))
        return json.loads(line)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (read after the worker has died)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=worker_environment(self._environment),
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._replies = queue.Queue()
        arguments = self._process.stdout, self._replies
        threading.Thread(target=_forward_lines, args=arguments, daemon=True).start()
        return self._process


def serve(handle: Callable[[Any], Any]) -> None:
    """The worker's side."""
    threading.Thread(target=_follow_parent, args=(int(sys.argv[1]),), daemon=True).start()
    _to_parent.append(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # what libraries print must not get into the replies
    for line in sys.stdin:
        try:
            reply = {"result": handle(json.loads(line))}
        except Exception as error:
            reply = {"error": _describe(error)}
        _send(reply)


def follow_parent(parent: int) -> None:
    """For a process that a tool started on the parent's behalf, and so is not its child."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            while True:
                os.kill(parent, 0)
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def tell(note: Any) -> None:
    """From a worker that is handling a request: news that is not yet the answer."""
    _send({"note": note})


def _send(message: dict[str, Any]) -> None:
    for stream in _to_parent:
        print(json.dumps(message), file=stream, flush=True)


def _describe(error: BaseException) -> str:
    cause = f"\n{_describe(error.__cause__)}" if error.__cause__ else ""
    if isinstance(error, KernelFault):  # without its advice, which is for a whole run
        return f"DeviceError: {error.cause[-1500:]}"
    return f"{type(error).__name__}: {str(error)[-1500:]}{cause}"


def _forward_lines(stream: IO[bytes], lines: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _follow_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
