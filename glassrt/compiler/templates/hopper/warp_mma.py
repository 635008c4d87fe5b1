"""What the kernels have in common whose warps multiply from registers, by warp_mma.cuh."""

from __future__ import annotations

from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Template
from glassrt.compiler.codegen.writer import State
from glassrt.support.dtypes import DType


def start_kernel(
    file: str, template: Template, operand: DType, state: State
) -> tuple[CudaWriter, CudaModule]:
    kernel = CudaWriter(template.group, template.precision, state)
    kernel.restricts_pointers = False  # no load may move above the wait
    definitions = [
        *(source_file(__package__, name) for name in ("hopper.cuh", "warp_mma.cuh")),
        f"using Operand = {kernel.renderer.type_name(operand)};",
    ]
    return kernel, CudaModule(template.name, source_file(__package__, file), definitions)
