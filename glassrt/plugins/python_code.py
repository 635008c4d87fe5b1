"""Python that queues a plugin's work in each run, and how it reaches the worker that checks it."""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from glassrt.plan.plan import KernelStep
from glassrt.plugins.errors import running_code_of
from glassrt.support.errors import LibraryError, PluginError


class PythonCode:
    """Host code. Its function takes the placed tensors and the stream."""

    def __init__(self, function: Callable[[Sequence[Any], int], None] | bytes | Exception) -> None:
        self._function = function

    def __call__(self, step: KernelStep, placed: Sequence[Any], stream: int) -> None:
        assert step.plugin is not None and callable(self._function)
        what = f'{step.plugin.op_type} "{step.nodes[0]}": its Python code'
        try:
            with running_code_of(what, step.plugin.file):
                self._function(placed, stream)
        except PluginError as error:
            raise LibraryError(str(error)) from error.__cause__

    def __reduce__(self) -> tuple[Any, ...]:
        """What goes wrong here is kept for `load`, where it does not count against the plugin."""
        try:
            return PythonCode, (_pickled(self._function),)
        except Exception as error:
            return PythonCode, (PluginError(f"its code cannot be pickled: {error}"),)

    def load(self) -> None:
        """In the worker."""
        if sys.modules.get("torch", sys) is None:  # the worker keeps it from Triton alone
            del sys.modules["torch"]
        if isinstance(self._function, Exception):
            raise self._function
        if isinstance(self._function, bytes):
            self._function = pickle.loads(self._function)


def _pickled(function: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.CodeType):  # cloudpickle would drop the name of its file
                return marshal.loads, (marshal.dumps(item),)
            if type(item).__name__ == "JITFunction":  # it holds locks and compiled kernels
                file = item.fn.__code__.co_filename
                return _jitted, (item.fn, file, linecache.getlines(file))
            return super().reducer_override(item)

    # No other process can import a plugin's file under the name that it was given here.
    ours = [x for name, x in sys.modules.copy().items() if name.startswith("glassrt_plugin_")]
    for module in ours:
        cloudpickle.register_pickle_by_value(module)
    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def _jitted(function: Callable[..., Any], file: str, lines: list[str]) -> Any:
    """Triton reads the function's text, which may be that of a notebook's cell."""
    import triton

    linecache.cache[file] = (0, None, lines, file)
    return triton.jit(function)
