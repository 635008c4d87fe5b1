"""Takes sample inputs in any of the forms that callers have them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.plan.signature import Signature, TensorSpec, check_names
from glassrt.runtime.host_arrays import as_host_array
from glassrt.support.arguments import is_collection
from glassrt.support.array_files import array_files_in, read_arrays, restore_dtype
from glassrt.support.errors import BuildError, InputError
from glassrt.support.files import explaining

Feed = Mapping[str, np.ndarray]


class PluginSamples(list[Any]):
    """Samples that plugins are checked on, and that have no say in the precisions."""


def read_samples(
    given: Any, inputs: Sequence[TensorSpec], with_state: Signature | None = None
) -> list[Feed]:
    """A sample is a dict of arrays, a .npz file, or for a model of one input an array or a .npy.

    `inputs` are the model's. Those that are state in `with_state` may be left out.
    """
    own = with_state.inputs if with_state else inputs
    feeds: list[Feed] = []
    for label, sample in _each(given):
        if not isinstance(sample, Mapping) or None in sample:
            if len(own) != 1:
                raise InputError(f"{label} must name its arrays: {[x.name for x in own]}")
            sample = {own[0].name: sample[None] if isinstance(sample, Mapping) else sample}
        if with_state:
            sample = with_state.zero_state({n: np.shape(x) for n, x in sample.items()}) | {**sample}
        try:
            check_names(inputs, sample, "input")
            feeds.append({spec.name: _array(sample[spec.name], spec) for spec in inputs})
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
    if not feeds:
        raise BuildError("there are no samples in what was given")
    return feeds


def _each(given: Any) -> Iterable[tuple[str, Any]]:
    single = isinstance(given, str | os.PathLike | Mapping | np.ndarray)
    if not single and not is_collection(given):
        raise BuildError(f"samples must be dicts of arrays, files or folders, not {given!r}")
    for number, item in enumerate([given] if single else given):
        if not isinstance(item, str | os.PathLike):
            yield f"sample {number}", item
            continue
        path = Path(item).expanduser()
        for file in _files_in(path) if path.is_dir() else [path]:
            yield str(file), read_arrays(file)


def _files_in(folder: Path) -> list[Path]:
    with explaining(f"cannot read {folder}", InputError):
        files = array_files_in(folder)
    if not files:
        raise BuildError(f"the folder {folder} has no .npz or .npy files")
    return files


def _array(given: Any, spec: TensorSpec) -> np.ndarray:
    if isinstance(given, np.ndarray):
        given = restore_dtype(given, spec.dtype)
    # A copy, since a data loader may fill one buffer again and again.
    return np.array(as_host_array(given, spec.name, spec.dtype))
