"""Compiles kernels in parallel."""

from __future__ import annotations

import base64
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from glassrt.compiler.autotune.cache import Cache, key_of, toolchain
from glassrt.compiler.autotune.process import Worker, WorkerFailure, no_room
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.plan.plan import Kernel
from glassrt.support.errors import BuildError

_DEADLINE = 180.0
_LINGER = 10.0
_ROOM_TO_COMPILE = 16 << 20


def usable_cores() -> int:
    if chosen := os.environ.get("GLASSRT_JOBS", "").strip():
        if not chosen.isdecimal():
            raise BuildError(f"GLASSRT_JOBS must be a number of processes, not {chosen!r}")
        return max(1, int(chosen))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _WorkerPool:
    """Workers take a second to start, so they stay for a while in case another build follows."""

    def __init__(self) -> None:
        self._idle: list[tuple[Worker, threading.Timer]] = []
        self._lock = threading.Lock()

    def ask(self, request: dict[str, Any], cancel: threading.Event) -> Any:
        with self._lock:
            worker, timer = self._idle.pop() if self._idle else (None, None)
        if timer:
            timer.cancel()
        worker = worker or Worker(
            "glassrt.compiler.autotune.compile_worker", {"TRITON_INTERPRET": "0"}
        )
        try:
            return worker.ask(request, _DEADLINE, cancel=cancel)
        finally:
            timer = threading.Timer(_LINGER, self._retire, [worker])
            timer.daemon = True
            with self._lock:
                self._idle.append((worker, timer))
            timer.start()

    def retire_idle(self) -> None:
        for worker, timer in list(self._idle):
            timer.cancel()
            self._retire(worker)

    def _retire(self, worker: Worker) -> None:
        with self._lock:
            if any(idle is worker for idle, _ in self._idle):
                self._idle = [entry for entry in self._idle if entry[0] is not worker]
                worker.stop()


_workers = _WorkerPool()
if hasattr(os, "register_at_fork"):  # a child must not talk to its parent's workers
    os.register_at_fork(after_in_child=_workers.__init__)  # type: ignore[misc]


class KernelCompiler:
    def __init__(self, hardware: Hardware, cache_folder: Path) -> None:
        self.hardware = hardware
        self._toolchain = toolchain()
        self._cache = Cache(cache_folder, "cubins")
        self._known: dict[str, dict[str, Any]] = {}

    def remember(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            self._known[self.key(kernel)] = {
                "cubin": base64.b64encode(kernel.cubin),
                "shared_bytes": kernel.shared_bytes,
                "warps": kernel.launch_warps,
                "descriptors": kernel.descriptors,
            }

    def key(self, kernel: Kernel) -> str:
        return key_of(self._toolchain, self._request(kernel))

    def compile(
        self, kernels: Sequence[Kernel], progress: Callable[[int, int], None]
    ) -> list[str | None]:
        """Fills in each kernel's cubin. Returns, for each, why that failed or None."""
        keys = [self.key(kernel) for kernel in kernels]
        unique = dict(zip(keys, kernels))
        results = {key: self._known.get(key) or self._cache.get(key) for key in unique}
        missing = [key for key, result in results.items() if result is None]
        pool, cancel = ThreadPoolExecutor(usable_cores()), threading.Event()
        try:
            futures = {pool.submit(self._compile_one, k, unique[k], cancel): k for k in missing}
            for done, future in enumerate(as_completed(futures), 1):
                results[futures[future]] = future.result()
                progress(done, len(missing))
        except BaseException:  # such as Ctrl-C, after which no worker may go on
            cancel.set()
            pool.shutdown(cancel_futures=True)
            _workers.retire_idle()
            raise
        pool.shutdown(wait=False)
        return [self._fill_in(kernel, results[key]) for kernel, key in zip(kernels, keys)]

    def _request(self, kernel: Kernel) -> dict[str, Any]:
        fields = ("name", "source", "parameters", "warps", "stages")
        return {"architecture": self.hardware.architecture} | {
            f: getattr(kernel, f) for f in fields
        }

    def _compile_one(self, key: str, kernel: Kernel, cancel: threading.Event) -> dict[str, Any]:
        try:
            result = _workers.ask(self._request(kernel), cancel)
        except WorkerFailure as failure:
            # ptxas does not say that a full disk is why it failed.
            if (free := shutil.disk_usage(tempfile.gettempdir()).free) < _ROOM_TO_COMPILE:
                raise no_room(f"a kernel did not compile, with {free >> 10} KiB free") from None
            return {"failure": f"does not compile: {failure}"}
        self._cache.put(key, result)
        return result

    def _fill_in(self, kernel: Kernel, result: dict[str, Any]) -> str | None:
        if "failure" in result:
            return result["failure"]
        if result["shared_bytes"] > self.hardware.shared_bytes:
            return f"needs {result['shared_bytes']} bytes of shared memory"
        kernel.cubin, kernel.shared_bytes = (
            base64.b64decode(result["cubin"]),
            result["shared_bytes"],
        )
        kernel.launch_warps, kernel.descriptors = result["warps"], result["descriptors"]
        return None
