"""Recognizes other products' files, and the header that Ultralytics puts before an engine."""

from __future__ import annotations

import mmap
import os
import re

TENSORRT_ADVICE = "a TensorRT engine, which only TensorRT can run; build from the ONNX file instead"
_TENSORRT_MAGICS = (b"ftrt", b"ptrt")  # the second is that of older releases
_SPACE = rb"(?:\xef\xbb\xbf)?\s*"
_LFS = "a Git LFS pointer; run `git lfs pull`"
_PAGE = "an HTML or XML page; the download may have failed"
# What a failed download leaves. These are too long for a file of weights to start so by chance.
_PLACEHOLDERS = {rb"version https://git-lfs": _LFS, rb"(?i:<!doctype html|<\?xml vers)": _PAGE}
_OTHER_FILES = {
    _SPACE + rb'[<{]?\s*"?ir_?[vV]ersion"?:': "ONNX as text; `onnx.save` writes the binary form",
    rb'.{4}\0{4}\{"': "a safetensors file, which has weights but no graph; export to ONNX",
    _SPACE + rb"version https://git-lfs": _LFS,
    _SPACE + rb"<|\xff\xfe<": _PAGE,
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or a GlassRT engine",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint; export it to ONNX",
    rb"\x1f\x8b|\xfd7zXZ": "a compressed file; unpack it",
    _SPACE + rb'\{\s*"': "JSON; the download may have failed",
}

Data = bytes | bytearray | memoryview | mmap.mmap


def prefix_length(data: Data) -> int:
    """The size of a leading 4-byte length and the JSON object that it measures; else 0."""
    end = 4 + int.from_bytes(data[:4], "little")
    return end if data[4:5] == b"{" and data[end - 1 : end] == b"}" else 0


def without_prefix(data: bytes | bytearray | memoryview) -> memoryview:
    view = memoryview(data).cast("B")
    return view[prefix_length(view) :]


def what_else_it_is(head: bytes) -> str | None:
    """For the start of a file that should be a model or an engine."""
    if is_tensorrt_engine(head):
        return TENSORRT_ADVICE
    return next((what for start, what in _OTHER_FILES.items() if re.match(start, head, re.S)), None)


def placeholder_in(head: bytes) -> str | None:
    """For the start of a file that may hold any bytes."""
    return next(
        (what for start, what in _PLACEHOLDERS.items() if re.match(_SPACE + start, head)), None
    )


def is_tensorrt_engine(source: Data | str | os.PathLike[str]) -> bool:
    if not isinstance(source, str | os.PathLike):
        start = prefix_length(source)
        return bytes(source[start : start + 4]) in _TENSORRT_MAGICS
    try:
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return is_tensorrt_engine(m)
    except (OSError, ValueError):  # unreadable or empty, which the caller finds out for itself
        return False
