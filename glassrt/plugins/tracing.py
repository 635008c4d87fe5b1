"""Turns what a plugin's `launch` function returned into kernels and launches, as plain data."""

from __future__ import annotations

import inspect
import linecache
import numbers
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.triton.types import memory_type
from glassrt.plan.plan import BufferArgument, PluginKernel, PluginLaunch
from glassrt.plugins import triton_source
from glassrt.plugins.dims import Size, as_dim
from glassrt.plugins.errors import PluginError
from glassrt.plugins.launches import Cuda, Tensor, Triton
from glassrt.support import dtypes
from glassrt.support.text_files import read_text

BufferOf = Callable[[Tensor], int]
Traced = tuple[PluginKernel, PluginLaunch]
_ANNOTATIONS = {"int32": "i32", "int64": "i64", "float32": "fp32", "float64": "fp64"}


def trace(launch: Any, number: int, buffer_of: BufferOf, plugin_file: str) -> Traced:
    if isinstance(launch, Triton):
        return _triton(launch, number, buffer_of)
    if isinstance(launch, Cuda):
        return _cuda(launch, number, buffer_of, plugin_file)
    raise PluginError(f"launch must return a Triton, a Cuda or a list of them, not {launch!r:.80}")


def _triton(launch: Triton, number: int, buffer_of: BufferOf) -> Traced:
    function = triton_source.python_function(launch.kernel)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*launch.arguments, **launch.keywords)
    except TypeError as error:
        raise PluginError(
            f"the arguments do not fit the kernel {function.__name__}: {error}"
        ) from None
    bound.apply_defaults()
    source, origins = triton_source.module_source(launch.kernel)
    warps, stages = int(launch.warps), int(launch.stages)
    kernel = PluginKernel(
        function.__name__, source, [], warps, stages, False, language="triton", origins=origins
    )
    arguments = []
    for name, value in bound.arguments.items():
        annotation = signature.parameters[name].annotation
        if "constexpr" in str(annotation) or not _is_passed_at_run_time(value):
            kernel.constants[name] = triton_source.plain_constant(value)
            continue
        arguments.append(_argument(value, buffer_of))
        kernel.parameters.append(_triton_type(value, str(annotation)))
    return kernel, PluginLaunch(number, _three(launch.grid, "grid"), (), 0, arguments)


def _cuda(launch: Cuda, number: int, buffer_of: BufferOf, plugin_file: str) -> Traced:
    source, file, line = _cuda_source(launch.source, plugin_file)
    # What the kernel is given. Compiling puts in what it takes, once the two are seen to fit.
    given = list(map(_cuda_type, launch.arguments))
    options = [f"-I{Path(file).parent}", *launch.options]
    kernel = PluginKernel(
        launch.name,
        source,
        given,
        0,
        0,
        False,
        language="cuda",
        options=options,
        origins=[(1, file, line)],
    )
    arguments = [0 if x is None else _argument(x, buffer_of) for x in launch.arguments]
    grid, threads = _three(launch.grid, "grid"), _three(launch.block, "block")
    return kernel, PluginLaunch(number, grid, threads, as_dim(launch.shared_bytes), arguments)


def _cuda_source(source: str | Path, plugin_file: str) -> tuple[str, str, int]:
    """The text, the file that holds it, and the line at which it starts there."""
    if isinstance(source, Path) or (source.endswith((".cu", ".cuh")) and "\n" not in source):
        path = Path(plugin_file).parent / source
        return read_text(path, PluginError, "replace"), str(path), 1
    # The start that most of its lines agree with: text may have been put together, or formatted.
    written = [line.strip() for line in linecache.getlines(plugin_file)]
    starts = [
        there - here + 1
        for here, text in enumerate(line.strip() for line in source.split("\n"))
        for there, other in enumerate(written)
        if len(text) > 3 and text in other
    ]
    if not starts:
        return source, str(Path(plugin_file).parent / "<CUDA source>"), 1
    return source, plugin_file, max(starts, key=starts.count)


def _is_passed_at_run_time(value: Any) -> bool:
    return isinstance(value, Tensor | Size | numbers.Real) and not isinstance(value, bool)


def _is_float(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _argument(value: Any, buffer_of: BufferOf) -> BufferArgument | sym.Dim | float:
    if isinstance(value, Tensor):
        return BufferArgument(buffer_of(value))
    if not isinstance(value, Size | numbers.Real):
        raise PluginError(f"a kernel takes tensors, sizes and numbers, not {value!r:.80}")
    return float(value) if _is_float(value) else as_dim(value)


def _pointer_type(tensor: Tensor) -> str:
    return f"*{memory_type(tensor.dtype)}"


def _cuda_type(value: Any) -> str:
    if isinstance(value, Tensor):
        return _pointer_type(value)
    return "null" if value is None else "fp64" if _is_float(value) else "i64"


def _triton_type(value: Any, annotation: str) -> str:
    if isinstance(value, Tensor):
        return _pointer_type(value)
    for spelling, kind in _ANNOTATIONS.items():
        if annotation.rpartition(".")[2] in (spelling, kind):
            return kind
    if _is_float(value):
        return "fp32"
    dim = as_dim(value)
    known = [abs(size) for size in (sym.hint(dim), *sym.span(dim)) if abs(size) != float("inf")]
    return "i64" if max(known) > dtypes.highest(dtypes.INT32) else "i32"


def _three(sizes: Any, what: str) -> sym.Shape:
    dims = tuple(map(as_dim, sizes if isinstance(sizes, Sequence) else [sizes]))
    if not 1 <= len(dims) <= 3:
        raise PluginError(f"a {what} has one to three sizes, not {len(dims)}")
    return (*dims, 1, 1)[:3]
