"""The process that turns source into cubins. It needs neither a GPU nor PyTorch."""

from __future__ import annotations

import base64
import contextlib
import importlib
import linecache
import os
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping
from typing import Any

from glassrt.compiler.autotune import nvrtc
from glassrt.compiler.autotune.assemblers import VARIABLES, Assembler
from glassrt.compiler.autotune.ptx import compile_ptx
from glassrt.plan.constants import constant_from
from glassrt.plan.lines import SOURCE_NAME
from glassrt.plan.plan import Kernel
from glassrt.runner.process import serve


def compile_kernel(request: tuple[Kernel, int, Assembler | None]) -> dict[str, Any]:
    """Gives an entry for the cache, or a `failure`. The assembler replaces the compiler's own."""
    kernel, architecture, assembler = request
    compilers = {"cuda": nvrtc.compile_cuda, "ptx": compile_ptx, "triton": _compile_triton}
    result = compilers[kernel.language](kernel, architecture, assembler)
    return result | {"cubin": base64.b64encode(result.get("cubin", b"")).decode()}


def _warm_up() -> None:
    importlib.import_module("triton.compiler.code_generator")
    nvrtc.obstacle(None)  # loads it


def _compile_triton(
    kernel: Kernel, architecture: int, assembler: Assembler | None
) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, CompilationError

    # Triton would hash its whole library, for the keys of a cache that is thrown away.
    triton.runtime.cache.triton_key = str
    function = getattr(_module_from(kernel.source), kernel.name)
    constants = {name: constant_from(value) for name, value in kernel.constants.items()}
    passed = [name for name in function.arg_names if name not in constants]
    kinds = dict(zip(passed, kernel.parameters, strict=True))
    signature = {name: kinds.get(name, "constexpr") for name in function.arg_names}
    aligned = {
        (function.arg_names.index(name),): [["tt.divisibility", 16]]
        for position, name in enumerate(passed)
        if kinds[name][0] == "*" or position in kernel.multiples_of_16
    }
    options = {
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,
    }
    if assembler:  # Triton remembers the PTX version that it found for equal options
        options["ptx_version"] = assembler.ptx_version
    variables = dict.fromkeys(VARIABLES.values(), assembler.path) if assembler else {}
    source = ASTSource(function, signature, constants, aligned)
    # Triton's own cache would keep a second, larger copy of everything.
    with tempfile.TemporaryDirectory(prefix="glassrt-") as folder, _environment(variables):
        triton.knobs.cache.dir = folder
        triton.knobs.compilation.disable_line_info = not kernel.from_plugin
        try:
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        except CompilationError as error:
            return {"failure": _explained(error, kernel.source)}
    if getattr(compiled.metadata, "global_scratch_size", 0):
        return {"failure": "tl.make_tensor_descriptor is not supported in plugins"}
    layouts = getattr(compiled.metadata, "tensordesc_meta", None) or []
    # We pass each tensor map with its sizes and strides, and end with two scratch pointers.
    count = len(passed) + sum(2 * len(layout["block_size"]) for layout in layouts) + 2
    if compiled.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param ") != count:
        return {"failure": "this version of Triton passes kernel arguments in an unknown way"}
    return {
        "descriptors": [[x["elem_size"], x["swizzle"], *x["block_size"]] for x in layouts],
        "cubin": compiled.asm["cubin"],
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
    }


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _module_from(source: str) -> types.ModuleType:
    """Triton reads a function's text through linecache, so no file is needed."""
    path = f"/{SOURCE_NAME}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[SOURCE_NAME] = types.ModuleType(SOURCE_NAME)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _explained(error: Any, source: str) -> str:
    """The innermost cause, at the innermost line that is the author's."""
    place, message = "", ""
    while error is not None:
        text, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", 0)
        if text and line and (start := source.find(text.strip())) >= 0:
            place = f"{SOURCE_NAME}.py({source.count(chr(10), 0, start) + line}): "
        message = (
            error.error_message if hasattr(error, "error_message") else str(error)
        ) or message
        error = error.__cause__
    return place + message


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Triton would import it if it could
    os.nice(5)  # the process that times kernels meanwhile must not wait for a core
    serve(lambda request: compile_kernel(request) if request else _warm_up())
