"""Compiles kernels in parallel."""

from __future__ import annotations

import base64
import os
import queue
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from glassrt.kernels.hardware import Hardware
from glassrt.plan.plan import Kernel
from glassrt.tuning.cache import Cache, key_of, toolchain
from glassrt.tuning.process import Worker, WorkerFailure

_DEADLINE = 180.0


def usable_cores() -> int:
    if chosen := os.environ.get("GLASSRT_JOBS", "").strip():
        return max(1, int(chosen))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class KernelCompiler:
    def __init__(self, hardware: Hardware, cache_folder: Path) -> None:
        self.hardware = hardware
        self._toolchain = toolchain()
        self._cache = Cache(cache_folder, "cubins")
        # Triton's own cache would keep a second, larger copy of everything.
        self._scratch = tempfile.TemporaryDirectory(prefix="glassrt-", ignore_cleanup_errors=True)
        environment = {"TRITON_CACHE_DIR": self._scratch.name, "TRITON_INTERPRET": "0"}
        self._workers = [
            Worker("glassrt.tuning.compile_worker", environment) for _ in range(usable_cores())
        ]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._scratch.cleanup()

    def key(self, kernel: Kernel) -> str:
        return key_of(self._toolchain, self._request(kernel))

    def compile(
        self, kernels: Sequence[Kernel], progress: Callable[[int, int], None]
    ) -> list[str | None]:
        """Fills in each kernel's cubin. Returns, for each, why that failed or None."""
        keys = [self.key(kernel) for kernel in kernels]
        unique = dict(zip(keys, kernels))
        results = {key: self._cache.get(key) for key in unique}
        missing = [key for key, result in results.items() if result is None]
        pool = ThreadPoolExecutor(len(self._workers))
        try:
            futures = {pool.submit(self._compile_one, key, unique[key]): key for key in missing}
            for done, future in enumerate(as_completed(futures), 1):
                results[futures[future]] = future.result()
                progress(done, len(missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [self._fill_in(kernel, results[key]) for kernel, key in zip(kernels, keys)]

    def _request(self, kernel: Kernel) -> dict[str, Any]:
        fields = ("name", "source", "parameters", "warps", "stages")
        return {"architecture": self.hardware.architecture} | {
            f: getattr(kernel, f) for f in fields
        }

    def _compile_one(self, key: str, kernel: Kernel) -> dict[str, Any]:
        worker = self._idle.get()
        try:
            result = worker.ask(self._request(kernel), _DEADLINE)
        except WorkerFailure as failure:
            return {"failure": f"does not compile: {failure}"}
        finally:
            self._idle.put(worker)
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
        kernel.launch_warps = result["warps"]
        return None
