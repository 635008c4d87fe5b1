"""The bit layouts of quantized weights. A `kind` is the name of their type, such as "int4".

A code is a weight's 2, 4 or 8 bits, in the low end of a byte. Kernels read codes from 16-bit words.
A span is `run` words, and its field f holds `run` consecutive codes from f * run on. So one mask
takes neighbouring weights out of a register's two words, and they are where tensor cores want them.
"""

from __future__ import annotations

import functools
import operator

import ml_dtypes
import numpy as np

from glassrt import symbolic as sym
from glassrt.ir import Value, ops
from glassrt.support import dtypes

WORD = np.dtype(np.uint16)
WORD_BITS = 16


def is_whole(kind: str) -> bool:
    return "int" in kind


def bits_of(kind: str) -> int:
    return int((ml_dtypes.iinfo if is_whole(kind) else ml_dtypes.finfo)(dtypes.by_name(kind)).bits)


def numbers_of(codes: np.ndarray, kind: str) -> np.ndarray:
    """What each code stands for, in float32."""
    if is_whole(kind):
        spare = 8 - bits_of(kind)
        signed = (codes << spare).view(np.uint8 if kind.startswith("u") else np.int8)
        return (signed >> spare).astype(np.float32)
    every_byte = np.arange(256, dtype=np.uint8) & ((1 << bits_of(kind)) - 1)
    return every_byte.view(dtypes.by_name(kind)).astype(np.float32)[codes]


def split_bytes(data: Value, bits: int) -> Value:
    """The codes in each byte along the last axis, the lowest first."""
    if bits == 8:
        return data
    fields = [(data >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    shape = (*data.shape[:-1], data.shape[-1] * len(fields))
    return ops.reshape(ops.stack(fields, data.rank), shape)


def pack_words(codes: Value, bits: int, run: int) -> Value:
    """Each row is padded with zeros to whole spans."""
    *rows, length = codes.shape
    fields, none = WORD_BITS // bits, (0,) * codes.rank
    spans = sym.ceildiv(length, run * fields)
    padded = ops.pad(codes, none, (*none[1:], spans * run * fields - length))
    wide = ops.reshape(ops.cast(padded & ((1 << bits) - 1), WORD), (*rows, spans, fields, run))
    moved = (ops.slice_axis(wide, -2, field, 1) << field * bits for field in range(fields))
    return ops.reshape(functools.reduce(operator.or_, moved), (*rows, spans * run))


def unpack_words(words: np.ndarray, bits: int, run: int) -> np.ndarray:
    fields = WORD_BITS // bits
    runs = np.empty((words.size // run, fields), f"u{run}")  # NumPy is slow on short axes
    for field in range(fields):
        codes = (words.ravel() >> field * bits).astype(np.uint8) & ((1 << bits) - 1)
        runs[:, field] = codes.view(runs.dtype)
    return runs.view(np.uint8).reshape(*words.shape[:-1], words.shape[-1] * fields)
