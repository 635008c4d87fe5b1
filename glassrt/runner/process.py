"""A worker process that answers pickled requests, and dies with its parent.

It is a plain subprocess: multiprocessing breaks in a script with no main guard, and after CUDA
has started. Its temporary files go to a folder of its own, which is removed however it ends.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from glassrt.runtime.device import KernelFault
from glassrt.support.errors import BuildError
from glassrt.support.files import scratch_folder

_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
_to_parent: list[IO[bytes]] = []  # in a worker, its one channel
_POLL_SECONDS = 0.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WorkerFailure(Exception):
    """The request failed. If the worker hung or crashed, the next request starts a new one."""


class WorkerHang(WorkerFailure):
    """The deadline passed, and the worker was killed."""


class Cancelled(Exception):
    """The caller gave up on the request, and the worker was killed."""


def no_room(detail: str) -> BuildError:
    """Unlike a WorkerFailure, this is not the request's fault, and must not count against it."""
    return BuildError(
        f"cannot write temporary files in {tempfile.gettempdir()}: {detail}. "
        "Free some space, or set TMPDIR"
    )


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
        self._replies: queue.Queue[Any] = queue.Queue()
        self._resources = contextlib.ExitStack()

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(
        self,
        request: Any,
        deadline: float,
        on_note: Callable[[Any], float] | None = None,
        cancel: threading.Event | None = None,
        dump: Callable[[Any, IO[bytes]], None] = pickle.dump,
    ) -> Any:
        """`on_note` takes what the worker `tell`s on the way, and gives the next deadline."""
        self.send(request, dump)
        return self.answer(deadline, on_note, cancel)

    def send(self, request: Any, dump: Callable[[Any, IO[bytes]], None] = pickle.dump) -> None:
        """Its `answer` has to be taken before the next."""
        try:
            process = self._process or self._start()
            assert process.stdin is not None
            with contextlib.suppress(OSError):  # a dead worker shows as an empty reply
                dump(request, process.stdin)
                process.stdin.flush()
        except BaseException:
            self.stop()
            raise

    def answer(
        self,
        deadline: float,
        on_note: Callable[[Any], float] | None = None,
        cancel: threading.Event | None = None,
    ) -> Any:
        process = self._process
        assert process is not None
        try:
            while "note" in (reply := self._next_reply(process, deadline, cancel)):
                deadline = on_note(reply["note"]) if on_note else deadline
        except BaseException:  # also Ctrl-C: a late reply would pass for the next request's
            self.stop()
            raise
        if reply.get("errno") in _NO_ROOM:
            raise no_room(os.strerror(reply["errno"]))
        if "error" in reply:
            raise WorkerFailure(reply["error"])
        return reply["result"]

    def _next_reply(
        self, process: subprocess.Popen[bytes], deadline: float, cancel: threading.Event | None
    ) -> dict[str, Any]:
        end, reply = time.monotonic() + deadline, None
        while reply is None:
            if cancel is not None and cancel.is_set():
                raise Cancelled
            try:
                reply = self._replies.get(
                    timeout=min(_POLL_SECONDS, max(0, end - time.monotonic()))
                )
            except queue.Empty:
                if time.monotonic() >= end:
                    raise WorkerHang(f"did not finish within {deadline:g} s") from None
        if not reply:
            _kill(process)
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise WorkerFailure(" ".join([f"crashed with status {process.returncode}", *last]))
        return reply

    def stop(self) -> None:
        process, self._process = self._process, None
        with self._resources:
            if process is not None:
                _kill(process)
                with contextlib.suppress(OSError):
                    assert process.stdin is not None
                    process.stdin.close()

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            scratch = str(self._resources.enter_context(scratch_folder("glassrt-worker")))
            self._log = self._resources.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(os.getpid()), scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=worker_environment(self._environment | {"TMPDIR": scratch}),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        except OSError as error:
            raise BuildError(f"cannot start a worker process: {error}") from None
        self._replies = queue.Queue()
        arguments = self._process.stdout, self._replies
        threading.Thread(target=_forward_replies, args=arguments, daemon=True).start()
        return self._process


def serve(handle: Callable[[Any], Any]) -> None:
    """The worker's side."""
    parent, scratch = int(sys.argv[1]), sys.argv[2]
    tempfile.tempdir = scratch  # on a full disk, Python would move on to the working folder
    threading.Thread(target=_follow_parent, args=(parent, scratch), daemon=True).start()
    _to_parent.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what libraries print must not get into the replies
    try:
        for request in _messages(sys.stdin.buffer):
            try:
                reply = {"result": handle(request)}
            except Exception as error:
                number = error.errno if isinstance(error, OSError) else None
                reply = {"error": _describe(error), "errno": number}
            _send(reply)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
        pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
        stream.flush()


def _describe(error: BaseException) -> str:
    cause = f"\n{_describe(error.__cause__)}" if error.__cause__ else ""
    if isinstance(error, KernelFault):  # without its advice, which is for a whole run
        return f"DeviceError: {error.cause[-1500:]}"
    return f"{type(error).__name__}: {str(error)[-1500:]}{cause}"


def _messages(stream: IO[bytes]) -> Iterator[Any]:
    with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):  # the other side died
        while True:
            yield pickle.load(stream)


def _forward_replies(stream: IO[bytes], replies: queue.Queue[Any]) -> None:
    try:
        for reply in _messages(stream):
            replies.put(reply)
    finally:
        replies.put({})


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With the tools that it has started, such as ptxas."""
    if process.returncode is None:  # not reaped, so the id is still its
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _follow_parent(parent: int, scratch: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
