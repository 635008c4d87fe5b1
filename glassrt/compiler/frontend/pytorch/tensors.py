"""Between PyTorch's tensors and NumPy's arrays, in any element type."""

from __future__ import annotations

import numpy as np
import torch

from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import UnsupportedError

_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def numpy_type(dtype: torch.dtype) -> DType:
    try:
        return dtypes.by_name(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"tensors of {dtype} are not supported") from None


def torch_type(dtype: DType) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise UnsupportedError(f"PyTorch has no tensors of {dtype}")
    return getattr(torch, dtype.name)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The exporter gives a complex tensor a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Always a copy, because `numpy()` marks a tensor's memory as shared for good."""
    dtype = numpy_type(tensor.dtype)
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy.view(getattr(torch, _BITS[dtype.itemsize])).numpy().view(dtype)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, in memory of PyTorch's own."""
    bits = torch.from_numpy(np.array(array, order="C").view(_BITS[array.itemsize]))
    return bits.view(torch_type(array.dtype)).clone()
