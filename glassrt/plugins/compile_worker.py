"""The process that compiles plugins' kernels. A compiler that never returns costs only this."""

from __future__ import annotations

import base64
import linecache
import sys
import tempfile
import types
from typing import Any

from glassrt.compiler.autotune.process import serve
from glassrt.plugins.triton_source import constant_from

# What line tables and compilers' messages call the source. Its lines lead back to the author's.
SOURCE_NAME = "glassrt_plugin_source"


def compile_kernel(request: dict[str, Any]) -> dict[str, Any]:
    if request["language"] == "cuda":
        from glassrt.plugins.nvrtc import compile_cuda

        keys = ("source", "name", "architecture", "options")
        result = compile_cuda(f"{SOURCE_NAME}.cu", *(request[key] for key in keys))
    else:
        result = _compile_triton(request)
    return result | {"cubin": base64.b64encode(result.get("cubin", b"")).decode()}


def _compile_triton(request: dict[str, Any]) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, CompilationError

    source, path = request["source"], f"/{SOURCE_NAME}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[SOURCE_NAME] = types.ModuleType(SOURCE_NAME)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    function = getattr(module, request["name"])
    constants = {name: constant_from(value) for name, value in request["constants"].items()}
    passed = [name for name in function.arg_names if name not in constants]
    kinds = dict(zip(passed, request["parameters"], strict=True))
    signature = {name: kinds.get(name, "constexpr") for name in function.arg_names}
    aligned = {
        (function.arg_names.index(passed[position]),): [["tt.divisibility", 16]]
        for position in request["multiples_of_16"]
    }
    options = {
        "num_warps": request["warps"],
        "num_stages": request["stages"],
        "enable_fp_fusion": True,
    }
    target = GPUTarget("cuda", request["architecture"], 32)
    with tempfile.TemporaryDirectory(prefix="glassrt-") as folder:
        triton.knobs.cache.dir = folder
        try:
            compiled = triton.compile(
                ASTSource(function, signature, constants, aligned), target, options
            )
        except CompilationError as error:
            return {"failure": _explained(error, source)}
    if getattr(compiled.metadata, "global_scratch_size", 0):
        return {"failure": "tl.make_tensor_descriptor is not supported in plugins"}
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    if entry.count(".param ") != len(passed) + 2:  # we end with two scratch pointers
        return {"failure": "this version of Triton passes kernel arguments in an unknown way"}
    return {
        "cubin": compiled.asm["cubin"],
        "entry": compiled.metadata.name,
        "parameters": request["parameters"],
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
    }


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
    serve(compile_kernel)
