"""The arrays of --input and --output."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from glassrt.cli.flags import usage_error
from glassrt.support.array_files import Given, is_standard, read_arrays, write_npz
from glassrt.support.errors import InputError, notice
from glassrt.support.files import explaining, replacing


def read_inputs(arguments: Sequence[str] | None) -> Given:
    given: Given = {}
    for argument in arguments or ():
        for name, array in _read_argument(argument).items():
            if name in given:
                twice = f'"{name}" is given twice' if name else "write NAME=FILE for each .npy file"
                raise usage_error("--input", twice)
            given[name] = array
    return given


def input_files(arguments: Sequence[str] | None) -> list[Path]:
    return [_split(argument)[1] for argument in arguments or ()]


def name_inputs(given: Given, names: Sequence[str]) -> dict[str, np.ndarray]:
    if None in given and (len(names) != 1 or len(given) != 1):
        raise InputError(f"write --input NAME=FILE; the model's inputs are {list(names)}")
    return {names[0] if name is None else name: array for name, array in given.items()}


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    arrays = {name: _widened(name, array) for name, array in outputs.items()}
    with explaining(f"cannot write {path}"), replacing(path) as file:
        if path.suffix.lower() == ".npy":
            (only,) = arrays.values()
            np.save(file, only, allow_pickle=False)
        else:
            write_npz(file, arrays)


def _read_argument(argument: str) -> Given:
    name, path = _split(argument)
    arrays = read_arrays(path)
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


def _widened(name: str, array: np.ndarray) -> np.ndarray:
    if is_standard(array.dtype):
        return array
    wider = "int8" if "int" in array.dtype.name else "float32"
    notice(f'"{name}" is saved as {wider}, since NumPy files cannot hold {array.dtype}')
    return array.astype(np.float32).astype(wider)
