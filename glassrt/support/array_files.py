"""Reads and writes .npy and .npz files. Nothing is ever pickled or unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError
from glassrt.support.files import cause_of

# The key None holds an array that has no name.
Given = dict[str | None, np.ndarray]


def read_arrays(path: Path) -> Given:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {None: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, MemoryError) as error:
        raise InputError(f"cannot read {path}: {cause_of(error)}") from None
    except Exception as error:  # the header's parser and each decompressor have their own kinds
        if "Object arrays" in str(error):
            raise InputError(f"{path} holds pickled objects; save arrays of numbers") from None
        if "pickle" in str(error):  # NumPy takes any other file for a pickle
            raise InputError(f"{path} is not a .npy or .npz file") from None
        raise InputError(f"{path} is truncated or not a NumPy file: {error}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f'{path} is not a NumPy file: its "{name}" is not an array')
    return arrays


def array_files_in(folder: Path) -> list[Path]:
    # Hidden files include the "._name" that macOS leaves beside each one.
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.suffix.lower() in (".npz", ".npy"))


def write_npz(file: Path | BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """np.savez would take an array named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def restore_dtype(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The .npy format cannot name bfloat16, float8 or int4: they come as bytes, or widened."""
    if is_standard(dtype):
        return array
    if array.dtype == np.dtype(f"V{dtype.itemsize}"):
        return array.view(dtype)
    if dtypes.is_narrow(dtype) and array.dtype.kind in "iuf":
        narrowed = array.astype(np.float32).astype(dtype)
        if np.array_equal(narrowed.astype(np.float32), array, equal_nan=True):
            return narrowed
    return array


def is_standard(dtype: DType) -> bool:
    return dtype != dtypes.BFLOAT16 and not dtypes.is_narrow(dtype)
