"""The process that turns Triton source into cubins. It needs neither a GPU nor PyTorch."""

from __future__ import annotations

import base64
import hashlib
import linecache
import sys
import tempfile
import types
from typing import Any

from glassrt.compiler.autotune.process import serve


def compile_kernel(request: dict[str, Any]) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = getattr(_module_from(request["source"]), request["name"])
    types_ = request["parameters"]
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types_) if kind[0] == "*"}
    source = ASTSource(function, dict(zip(function.arg_names, types_, strict=True)), {}, aligned)
    options = {
        "num_warps": request["warps"],
        "num_stages": request["stages"],
        "enable_fp_fusion": True,
        "sanitize_overflow": False,
    }
    # Triton's own cache would keep a second, larger copy of everything.
    with tempfile.TemporaryDirectory(prefix="glassrt-") as folder:
        triton.knobs.cache.dir = folder
        triton.knobs.compilation.disable_line_info = True
        compiled = triton.compile(source, GPUTarget("cuda", request["architecture"], 32), options)
    if getattr(compiled.metadata, "global_scratch_size", 0):
        raise RuntimeError("the kernel asks for scratch memory that the plan does not give it")
    descriptors = [
        [meta["elem_size"], meta["swizzle"], *meta["block_size"]]
        for meta in getattr(compiled.metadata, "tensordesc_meta", None) or []
    ]
    # We pass a descriptor with its two sizes and two strides, and end with two scratch pointers.
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    if entry.count(".param ") != len(types_) + 4 * len(descriptors) + 2:
        raise RuntimeError("this version of Triton passes kernel arguments in an unknown way")
    return {
        "descriptors": descriptors,
        "cubin": base64.b64encode(compiled.asm["cubin"]).decode(),
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
    }


def _module_from(source: str) -> types.ModuleType:
    """Triton reads a function's text through linecache, so no file is needed."""
    name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = f"/glassrt/{name}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, path, "exec"), vars(module))
    return module


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Triton would import it if it could
    serve(compile_kernel)
