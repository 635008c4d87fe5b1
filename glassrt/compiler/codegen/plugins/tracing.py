"""Turns what a plugin's `launch` function returned into kernels and launches, as plain data."""

from __future__ import annotations

import inspect
import linecache
import numbers
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.plugins import triton_source
from glassrt.compiler.codegen.triton.types import memory_type
from glassrt.plan.plan import Argument, Kernel
from glassrt.plugins.dims import Size, as_dim
from glassrt.plugins.launches import Cuda, Ptx, Tensor, Triton, Workspace
from glassrt.support import dtypes
from glassrt.support.errors import PluginError
from glassrt.support.text_files import read_text

_ANNOTATIONS = {"int32": "i32", "int64": "i64", "float32": "fp32", "float64": "fp64"}


def trace(launch: Any, candidate: Candidate, plugin_file: str) -> None:
    """Adds the launch to a candidate that has the node's operands as its buffers."""
    if isinstance(launch, Triton):
        return _triton(launch, candidate)
    if isinstance(launch, Ptx):
        return _ptx(launch, candidate)
    if isinstance(launch, Cuda):
        return _cuda(launch, candidate, plugin_file)
    raise PluginError(f"launch must return a Triton, a Cuda or a list of them, not {launch!r:.80}")


def _triton(launch: Triton, candidate: Candidate) -> None:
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
    kernel = Kernel(function.__name__, source, [], warps, stages, origins=origins)
    arguments: list[Argument] = []
    for name, value in bound.arguments.items():
        annotation = signature.parameters[name].annotation
        if "constexpr" in str(annotation) or not _is_passed_at_run_time(value):
            kernel.constants[name] = triton_source.plain_constant(value)
            continue
        argument, kind = _argument(value, candidate), _triton_type(value, str(annotation))
        # Triton's own launcher tells it the same, and it needs that to load whole vectors.
        if kind[0] == "i" and isinstance(argument, sym.Dim) and sym.modulo(argument, 16) == 0:
            kernel.multiples_of_16.append(len(arguments))
        arguments.append(argument)
        kernel.parameters.append(kind)
    candidate.launch(kernel, _axes(launch.grid, "grid"), arguments)


def _cuda(launch: Cuda, candidate: Candidate, plugin_file: str) -> None:
    source, file, line = _cuda_source(launch.source, plugin_file)
    arguments = [None if x is None else _argument(x, candidate) for x in launch.arguments]
    grid, threads = _axes(launch.grid, "grid"), _axes(launch.block, "block")
    shared_bytes = as_dim(launch.shared_bytes)
    kernel = Kernel(
        launch.name,
        source,
        # What the kernel is given. Compiling puts in what it takes, once the two are seen to fit.
        list(map(_cuda_type, launch.arguments)),
        warps=-(-sym.hint(sym.product(threads)) // 32),
        language="cuda",
        shared_bytes=sym.hint(shared_bytes),
        options=[f"-I{Path(file).parent}", *launch.options],
        origins=[(1, file, line)],
    )
    candidate.launch(kernel, grid, arguments, threads, shared_bytes)


def _ptx(launch: Ptx, candidate: Candidate) -> None:
    source, given = str(launch.source), list(launch.arguments)
    code = re.sub(r"//.*", "", source)
    entry = re.search(rf"\.entry\s+{re.escape(launch.name)}\s*\(([^)]*)\)", code)
    if entry is None:
        raise PluginError(f"the PTX has no kernel called {launch.name!r}")
    taken = re.findall(r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)[^,\[]*(\[?)", entry[1])
    kinds = ["".join(kind) for kind in taken]
    # Triton ends each kernel with pointers to scratch memory, which few kernels use.
    if kinds[len(given) :] in (["u64"], ["u64", "u64"]) and ".reqntid" in code:
        given += [None] * (len(kinds) - len(given))
    if len(kinds) != len(given):
        raise PluginError(f"{launch.name} takes {len(kinds)} arguments, and is given {len(given)}")
    parameters = []
    for number, (kind, x) in enumerate(zip(kinds, given), 1):
        is_pointer = x is None or isinstance(x, Tensor)
        if not re.fullmatch("[usb]64" if is_pointer else r"[usb]\d+", kind):
            what = "a pointer" if is_pointer else "an integer"
            raise PluginError(f"{launch.name} takes .{kind} as argument {number}, not {what}")
        parameters.append("*" if is_pointer else f"i{kind[1:]}")
    grid, threads = _axes(launch.grid, "grid"), _axes(launch.block, "block")
    warps, origins = -(-sym.hint(sym.product(threads)) // 32), [(1, "<PTX source>", 1)]
    kernel = Kernel(launch.name, source, parameters, warps, language="ptx", origins=origins)
    arguments = [None if x is None else _argument(x, candidate) for x in given]
    candidate.launch(kernel, grid, arguments, threads, as_dim(launch.shared_bytes))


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


def _argument(value: Any, candidate: Candidate) -> Argument:
    if isinstance(value, Tensor):
        if value not in candidate.buffers and not isinstance(value, Workspace):
            raise PluginError(f'"{value.name}" is neither an operand nor a Workspace')
        return candidate.pointer(value)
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


def _axes(sizes: Any, what: str) -> sym.Shape:
    dims = tuple(map(as_dim, sizes if isinstance(sizes, Sequence) else [sizes]))
    if not 1 <= len(dims) <= 3:
        raise PluginError(f"a {what} has one to three sizes, not {len(dims)}")
    return dims
