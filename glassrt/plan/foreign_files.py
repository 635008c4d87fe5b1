"""Recognizes TensorRT's engine files, and the header that Ultralytics puts before an engine."""

from __future__ import annotations

import mmap
import os

TENSORRT_ADVICE = "a TensorRT engine, which only TensorRT can run; build from the ONNX file instead"
_TENSORRT_MAGICS = (b"ftrt", b"ptrt")  # the second is that of older releases

Data = bytes | bytearray | memoryview | mmap.mmap


def prefix_length(data: Data) -> int:
    """The size of a leading 4-byte length and the JSON object that it measures; else 0."""
    end = 4 + int.from_bytes(data[:4], "little")
    return end if data[4:5] == b"{" and data[end - 1 : end] == b"}" else 0


def without_prefix(data: bytes | bytearray | memoryview) -> memoryview:
    view = memoryview(data).cast("B")
    return view[prefix_length(view) :]


def is_tensorrt_engine(source: Data | str | os.PathLike[str]) -> bool:
    if not isinstance(source, str | os.PathLike):
        start = prefix_length(source)
        return bytes(source[start : start + 4]) in _TENSORRT_MAGICS
    try:
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return is_tensorrt_engine(m)
    except (OSError, ValueError):  # unreadable or empty, which the caller finds out for itself
        return False
