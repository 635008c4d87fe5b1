"""What the templates that use tl.dot share."""

from __future__ import annotations

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic.indexing import Within

# The most FP8 products that are summed in a short accumulator before they move to FP32.
SHORT_SUM = 128
EIGHT_BIT_SUFFIXES = {dtypes.INT8: "_int8", dtypes.FLOAT8: "_fp8"}  # of a kernel's name


def sums_in_two_stages(dtype: DType, hardware: Hardware) -> bool:
    """Ada's and Hopper's tensor cores keep only about 14 bits of a sum of FP8 products."""
    return dtype == dtypes.FLOAT8 and hardware.architecture in (89, 90)


def operand_tile(
    kernel: TritonWriter, element: Element, dtype: DType, shape: tuple[int, int], *inside: Within
) -> str:
    """An operand of tl.dot, zero outside its matrix."""
    return kernel.filled(kernel.call("convert", dtype, kernel.masked(element, 0, *inside)), *shape)


def added_product(
    total: str, left: str, right: str, depth: int, mode: str, dtype: DType, hardware: Hardware
) -> str:
    if sums_in_two_stages(dtype, hardware):
        option = f"max_num_imprecise_acc={min(depth, SHORT_SUM)}"
        if hardware.architecture == 90:
            return f"tl.dot({left}, {right}, {total}, {option})"
        # On Ada the option only stops Triton from folding the addition into the product.
        return f"{total} + tl.dot({left}, {right}, {option})"
    if dtype == dtypes.INT8 and not hardware.tensor_cores:
        # Triton cannot multiply bytes there. FP32 holds a tile's sum of up to 1,024 exactly.
        floats = ", ".join(f"{tile}.to(tl.float16)" for tile in (left, right))
        return f"{total} + tl.dot({floats}).to(tl.int32)"
    return f"tl.dot({left}, {right}, {total}{dot_options(mode, dtype)})"


def query_tile_bytes(mode: str, dtype: DType, hardware: Hardware) -> int:
    """Shared memory for each element of the operand that attention keeps throughout."""
    if not hardware.tensor_cores:
        return 4
    return 8 if dtype == dtypes.FLOAT32 and mode == "fp32" else dtype.itemsize


def dot_options(mode: str, dtype: DType) -> str:
    """FP32 accuracy takes three TF32 products; tl.dot would default to one."""
    if dtype == dtypes.INT8:
        return ", out_dtype=tl.int32"
    if dtype != dtypes.FLOAT32:
        return ""
    return f', input_precision="{"tf32x3" if mode == "fp32" else "tf32"}"'
