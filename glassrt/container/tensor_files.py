"""The safetensors format, written from slabs and read as views, which its own library does not."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
import numpy as np

from glassrt.support.scratch import ALIGNMENT, as_bytes
from glassrt.support.slabs import slabs

_Count = Annotated[int, msgspec.Meta(ge=0)]
_LONGEST_HEADER = 100_000_000  # the format's limit
_TYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[_Count]
    data_offsets: tuple[_Count, _Count]


def serialized(arrays: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """A type that NumPy lacks is written as unsigned integers."""
    # The format allows no gaps. In this order, each array starts at a multiple of its items' size.
    order = sorted(arrays, key=lambda key: -math.gcd(arrays[key].nbytes, ALIGNMENT))
    header, end = {}, 0
    for key in order:
        array = arrays[key]
        name = _NAMES.get(array.dtype, f"U{8 * array.dtype.itemsize}")
        header[key] = {
            "dtype": name,
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for key in order:
        yield from (as_bytes(slab).data for slab in slabs(arrays[key]))


def views_of(data: np.ndarray) -> dict[str, np.ndarray]:
    """Raises ValueError unless the header describes exactly these bytes."""
    length = int.from_bytes(data[:8].tobytes(), "little")
    if length > min(data.size - 8, _LONGEST_HEADER):
        raise ValueError("safetensors header too large")
    header = msgspec.json.decode(data[8 : 8 + length].tobytes(), type=dict[str, _Entry])
    body, arrays, end = data[8 + length :], {}, 0
    for key, entry in sorted(header.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets[0] != end or not end <= entry.data_offsets[1] <= body.size:
            raise ValueError(f"invalid offset for tensor {key}")
        own, end = body[slice(*entry.data_offsets)], entry.data_offsets[1]
        dtype = _TYPES.get(entry.dtype)
        if dtype is None or math.prod(entry.shape) * dtype.itemsize != own.size:
            raise ValueError(f"invalid shape or type for tensor {key}")
        arrays[key] = own.view(dtype).reshape(entry.shape)
    if end != body.size:
        raise ValueError("its tensors do not fill their file")
    return arrays
