"""Inputs from, and outputs to, .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from glassrt import dtypes
from glassrt.cli.flags import usage_error
from glassrt.dtypes import DType
from glassrt.errors import GlassError, InputError, notice
from glassrt.files import replacing

# The key None holds an array that was given without a name.
Given = dict[str | None, np.ndarray]

_NPY_MAGIC = b"\x93NUMPY"
_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(arguments: Sequence[str] | None) -> Given:
    given: Given = {}
    for argument in arguments or ():
        for name, array in _read_argument(argument).items():
            if name in given:
                twice = f'"{name}" is given twice' if name else "write NAME=FILE for each .npy file"
                raise usage_error("--input", twice)
            given[name] = array
    return given


def name_inputs(given: Given, names: Sequence[str]) -> dict[str, np.ndarray]:
    if None in given and (len(names) != 1 or len(given) != 1):
        raise InputError(f"write --input NAME=FILE; the model's inputs are {list(names)}")
    return {names[0] if name is None else name: array for name, array in given.items()}


def restore_dtype(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The .npy format cannot name bfloat16, float8 or int4: they come as bytes, or widened."""
    if _is_standard(dtype):
        return array
    if array.dtype == np.dtype(f"V{dtype.itemsize}"):
        return array.view(dtype)
    if dtypes.is_narrow(dtype) and array.dtype.kind in "iuf":
        narrowed = array.astype(np.float32).astype(dtype)
        if np.array_equal(narrowed.astype(np.float32), array, equal_nan=True):
            return narrowed
    return array


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    arrays = {name: _widened(name, array) for name, array in outputs.items()}
    try:
        with replacing(path) as file:
            if path.suffix.lower() == ".npy":
                (only,) = arrays.values()
                np.save(file, only, allow_pickle=False)
                return
            # np.savez would take an output named "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise GlassError(f"cannot write {path}: {error.strerror or error}") from None


def _read_argument(argument: str) -> Given:
    name, path = _split(argument)
    arrays = _read_file(path)
    if name is None:
        return arrays
    if name not in arrays and len(arrays) != 1:
        raise InputError(f'{path} has no array "{name}"; it has {list(arrays)}')
    return {name: arrays[name] if name in arrays else next(iter(arrays.values()))}


def _split(argument: str) -> tuple[str | None, Path]:
    """Names and paths may both contain "=", so the longest ending that exists is the path."""
    starts = [0] + [at + 1 for at, character in enumerate(argument) if character == "="]
    paths = {at: os.path.expanduser(argument[at:]) for at in starts}
    start = next((at for at in starts if os.path.exists(paths[at])), starts[-1])
    return argument[: start - 1] if start else None, Path(paths[start])


def _read_file(path: Path) -> Given:
    try:
        with path.open("rb") as file:
            start = file.read(len(_NPY_MAGIC))
            file.seek(0)
            if start == _NPY_MAGIC:
                return {None: np.lib.format.read_array(file, allow_pickle=False)}
            if not start.startswith(b"PK"):
                raise InputError(f"{path} is not a .npy or .npz file")
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        archive.open(name), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds pickled objects; save arrays of numbers") from None
        raise InputError(f"{path} is truncated or not a NumPy file: {error}") from None


def _is_standard(dtype: DType) -> bool:
    return dtype != dtypes.BFLOAT16 and not dtypes.is_narrow(dtype)


def _widened(name: str, array: np.ndarray) -> np.ndarray:
    if _is_standard(array.dtype):
        return array
    wider = "int8" if "int" in array.dtype.name else "float32"
    notice(f'"{name}" is saved as {wider}, since NumPy files cannot hold {array.dtype}')
    return array.astype(np.float32).astype(wider)
