"""Assembles a kernel that a plugin gives as PTX."""

from __future__ import annotations

from typing import Any

from glassrt.compiler.autotune import assemblers
from glassrt.compiler.autotune.assemblers import Assembler
from glassrt.plan.plan import Kernel


def compile_ptx(kernel: Kernel, architecture: int, assembler: Assembler | None) -> dict[str, Any]:
    """`assembler` takes the place of the newest, for an older driver."""
    fitting = assemblers.installed()[: 1 if architecture < 100 else None]
    if not assembler and not fitting:
        return {"failure": "assembling PTX needs Triton's ptxas: pip install triton"}
    target = f"sm_{architecture}{'a' if architecture >= 90 else ''}"
    cubin = (assembler or fitting[-1]).assemble(kernel.source.encode(), [], target)
    if isinstance(cubin, str):
        return {"failure": cubin}
    # Its launch gives the shared memory.
    return {"cubin": cubin, "warps": kernel.warps, "shared_bytes": 0, "descriptors": []}
