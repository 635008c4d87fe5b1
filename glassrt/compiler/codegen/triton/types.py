"""Triton's names for element types."""

from glassrt.support import dtypes
from glassrt.support.dtypes import DType


def register_type(dtype: DType) -> str:
    if dtypes.is_narrow(dtype):
        return "tl.uint8"
    return "tl.int1" if dtype == dtypes.BOOL else f"tl.{dtype.name}"


def memory_type(dtype: DType) -> str:
    """As a kernel's signature spells it."""
    if dtype == dtypes.BOOL or dtypes.is_narrow(dtype):
        return "u8"
    prefix = "bf" if dtype == dtypes.BFLOAT16 else "fp" if dtype.kind == "f" else dtype.kind
    return f"{prefix}{8 * dtype.itemsize}"
