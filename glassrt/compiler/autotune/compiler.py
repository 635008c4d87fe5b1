"""Compiles kernels in parallel."""

from __future__ import annotations

import base64
import functools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from glassrt.compiler.autotune import assemblers, nvrtc
from glassrt.compiler.autotune.assemblers import Assembler
from glassrt.compiler.autotune.cache import Cache, key_of, toolchain
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.plan.lines import SOURCE_NAME, source_line
from glassrt.plan.plan import Kernel, TmaTile
from glassrt.runner.process import Worker, WorkerFailure, no_room
from glassrt.support.errors import BuildError

_DEADLINE = 180.0
_LINGER = 10.0
_ROOM_TO_COMPILE = 16 << 20
_WORKER = "glassrt.compiler.autotune.compile_worker"
_ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    # Else glibc returns a compiler's memory after each kernel, and faults it in for the next.
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
}


def usable_cores() -> int:
    if chosen := os.environ.get("GLASSRT_JOBS", "").strip():
        if not chosen.isdecimal():
            raise BuildError(f"GLASSRT_JOBS must be a number of processes, not {chosen!r}")
        return max(1, int(chosen))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _WorkerPool:
    """Workers take a second to start, so they stay for a while in case another build follows."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._lock = threading.Lock()
        self._retirement: threading.Timer | None = None

    def ask(
        self, request: tuple[Kernel, int, Assembler | None] | None, cancel: threading.Event
    ) -> Any:
        with self._lock:
            self._call_off_retirement()
            worker = self._idle.pop() if self._idle else Worker(_WORKER, _ENVIRONMENT)
        try:
            return worker.ask(request, _DEADLINE, cancel=cancel)
        finally:
            with self._lock:
                self._idle.append(worker)

    def retire_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def retire_soon(self) -> None:
        with self._lock:
            self._call_off_retirement()
            self._retirement = threading.Timer(_LINGER, self.retire_idle)
            self._retirement.daemon = True
            self._retirement.start()

    def _call_off_retirement(self) -> None:
        if self._retirement:
            self._retirement.cancel()


_workers = _WorkerPool()
# A child must not talk to its parent's workers.
os.register_at_fork(after_in_child=_workers.__init__)  # type: ignore[misc]


class _Tools(NamedTuple):
    versions: list[str]  # of all that decides what a cubin holds
    assembler: Assembler | None  # in place of the compiler's own, which is too new for the driver


def _tools_for(driver: int | None, language: str) -> _Tools:
    if language == "cuda":
        versions, majors = [nvrtc.version()], [nvrtc.major_version()]
    else:
        own = assemblers.installed()
        versions = [toolchain(), *map(str, own), os.environ.get("PTXAS_OPTIONS", "")]
        majors = [assembler.version[0] for assembler in own]
    if all(assemblers.fits(major, driver) for major in majors):
        return _Tools(versions, None)
    older = assemblers.for_driver(driver)
    return _Tools([*versions, f"assembled by {older}"], older)


class KernelCompiler:
    def __init__(self, hardware: Hardware, cache_folder: Path) -> None:
        self.hardware = hardware
        self._cache = Cache(cache_folder, "cubins")
        self._tools = functools.cache(functools.partial(_tools_for, hardware.driver))
        self._known: dict[str, dict[str, Any]] = {}  # failures too, which the cache never keeps
        self._jobs: dict[str, Future[None]] = {}
        self._pool: ThreadPoolExecutor | None = None
        self._cancelled = threading.Event()

    def remember(self, kernels: Sequence[Kernel]) -> None:
        """These need no compiling."""
        for kernel in kernels:
            self._known[self.key(kernel)] = {
                "cubin": base64.b64encode(kernel.cubin),
                "shared_bytes": kernel.shared_bytes,
                "warps": kernel.launch_warps,
                "descriptors": [[x.itemsize, x.swizzle, *x.box] for x in kernel.tma_tiles],
                "entry": kernel.entry,
                "parameters": kernel.parameters,
                "registers": kernel.registers,
            }

    def key(self, kernel: Kernel) -> str:
        fields = ["name", "source", "parameters", "warps", "stages"]
        if kernel.language == "cuda":
            fields = ["name", "source", "options", *["spreads"] * kernel.spreads]
        if kernel.from_plugin:
            fields += ["from_plugin", "constants", "multiples_of_16"]
        request = {"architecture": self.hardware.architecture}
        request |= {name: getattr(kernel, name) for name in fields}
        return key_of(self._tools(kernel.language).versions, request, *nvrtc.own_headers(kernel))

    @property
    def is_cold(self) -> bool:
        return not self._cache.folder.exists()

    def prepare(self) -> None:
        """Starts all workers, and asks the assemblers for their versions, in the background."""
        self._threads().submit(assemblers.installed)
        for _ in range(usable_cores()):
            self._threads().submit(_workers.ask, None, self._cancelled)

    def start(self, kernels: Sequence[Kernel]) -> list[Future[None]]:
        """Compiles in the background. Gives the jobs of those that are not ready yet."""
        return self._start({self.key(kernel): kernel for kernel in kernels})

    def _start(self, by_key: Mapping[str, Kernel]) -> list[Future[None]]:
        jobs = []
        for key, kernel in by_key.items():
            if key in self._known:
                continue
            if key not in self._jobs:
                if result := self._cache.get(key):
                    self._known[key] = result
                    continue
                self._jobs[key] = self._threads().submit(self._compile_one, key, kernel)
            jobs.append(self._jobs[key])
        return jobs

    def cancel(self) -> None:
        """Ends the threads. If any job is unfinished, no worker goes on either."""
        pool, self._pool = self._pool, None
        interrupted = any(key not in self._known for key in self._jobs)
        if pool:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)
            self._cancelled.clear()
            _workers.retire_soon()
        self._jobs.clear()
        if interrupted:
            _workers.retire_idle()

    def compile(
        self, groups: Sequence[Sequence[Kernel]], progress: Callable[[int, int], None]
    ) -> list[str | None]:
        """Fills in each kernel's cubin. Returns, for each group, why one failed or None."""
        keyed = [[(self.key(kernel), kernel) for kernel in group] for group in groups]
        try:
            jobs = self._start(dict(pair for group in keyed for pair in group))
            for done, job in enumerate(as_completed(jobs), 1):
                job.result()
                progress(done, len(jobs))
        except BaseException:  # such as Ctrl-C
            self.cancel()
            raise
        failures = ([self._fill_in(kernel, self._known[key]) for key, kernel in g] for g in keyed)
        return [next(filter(None, own), None) for own in failures]

    def _threads(self) -> ThreadPoolExecutor:
        self._pool = self._pool or ThreadPoolExecutor(usable_cores())
        return self._pool

    def _compile_one(self, key: str, kernel: Kernel) -> None:
        request = kernel, self.hardware.architecture, self._tools(kernel.language).assembler
        try:
            result = _workers.ask(request, self._cancelled)
        except WorkerFailure as failure:
            # ptxas does not say that a full disk is why it failed.
            if (free := shutil.disk_usage(tempfile.gettempdir()).free) < _ROOM_TO_COMPILE:
                raise no_room(f"a kernel did not compile, with {free >> 10} KiB free") from None
            result = {"failure": str(failure)}
        if "failure" not in result:
            self._cache.put(key, result)
        self._known[key] = result

    def _fill_in(self, kernel: Kernel, result: dict[str, Any]) -> str | None:
        if "failure" in result:
            return f"it does not compile: {_with_own_lines(result['failure'], kernel)}"
        if kernel.language == "cuda":
            if mismatch := nvrtc.mismatch(kernel, result["parameters"]):
                return mismatch
            kernel.entry, kernel.parameters = result["entry"], result["parameters"]
            kernel.launch_warps, kernel.registers = kernel.warps, result.get("registers", 0)
        else:
            kernel.launch_warps, kernel.shared_bytes = result["warps"], result["shared_bytes"]
            kernel.tma_tiles = [TmaTile(x[0], x[1], tuple(x[2:])) for x in result["descriptors"]]
        if kernel.shared_bytes > self.hardware.shared_bytes:
            return f"it needs {kernel.shared_bytes} bytes of shared memory, more than the GPU has"
        kernel.cubin = base64.b64decode(result["cubin"])
        return None


def _with_own_lines(message: str, kernel: Kernel) -> str:
    def place(match: re.Match[str]) -> str:
        line = source_line(kernel, int(match[1]))
        return f"{line.file}:{line.line}" if line.text else kernel.name

    return re.sub(rf"{SOURCE_NAME}\.\w+\((\d+)\)", place, message.strip())
