"""Puts questions to TensorRT's C++ plugins in a worker, because their checks abort the process."""

from __future__ import annotations

import resource
import threading
from pathlib import Path

from glassrt.runner.process import Worker, WorkerFailure, serve
from glassrt.runner.runner import chosen_deadline
from glassrt.runtime import nvinfer
from glassrt.runtime.library import open_library
from glassrt.support import tagged_values
from glassrt.support.errors import PluginError

_PATIENCE = 300.0  # for starting, loading the library, and starting the driver
_IDLE_SECONDS = 5.0  # a plugin may have made the worker take memory on the GPU


class Asker:
    """For one library."""

    def __init__(self, library: Path) -> None:
        self._library, self._worker = library, Worker(__name__)
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def __call__(self, question: bytes) -> bytes:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                if not self._worker.running:
                    self._worker.ask(self._library, _PATIENCE)
                answer = self._worker.ask(question, chosen_deadline())
            except WorkerFailure as failure:
                self._worker.stop()
                cause = str(failure).replace("crashed with status -6", "aborted:")
                raise PluginError(f"the plugin's code {cause.removesuffix(':')}") from None
            self._timer = threading.Timer(_IDLE_SECONDS, self._stop)
            self._timer.daemon = True
            self._timer.start()
        return answer

    def _stop(self) -> None:
        with self._lock:
            self._worker.stop()


def _handle(request: Path | bytes) -> bytes:
    if isinstance(request, bytes):
        return nvinfer.ask(request)
    open_library(request)
    return nvinfer.ask(tagged_values.encoded(["start"]))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    serve(_handle)
