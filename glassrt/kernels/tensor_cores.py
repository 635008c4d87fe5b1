"""What the templates that use tl.dot share."""

from __future__ import annotations

from glassrt import dtypes
from glassrt.dtypes import DType
from glassrt.ir.reader import Element
from glassrt.kernels.writer import KernelWriter
from glassrt.symbolic.indexing import Within


def operand_tile(
    kernel: KernelWriter, element: Element, dtype: DType, shape: tuple[int, int], *inside: Within
) -> str:
    """An operand of tl.dot, zero outside its matrix."""
    return kernel.filled(kernel.call("convert", dtype, kernel.masked(element, 0, *inside)), *shape)


def dot_options(mode: str, dtype: DType) -> str:
    """FP32 accuracy takes three TF32 products; tl.dot would default to one."""
    if dtype == dtypes.INT8:
        return ", out_dtype=tl.int32"
    if dtype != dtypes.FLOAT32:
        return ""
    return f', input_precision="{"tf32x3" if mode == "fp32" else "tf32"}"'
