"""The weights that a model keeps in other files."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx

from glassrt.compiler.frontend.narrow_types import bit_width
from glassrt.container.foreign_files import placeholder_in
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError
from glassrt.support.files import cause_of, explaining, read_chunks, require_unchanged, version_of

_OVERLAP_ALLOWED = 64 << 20


class Extent(NamedTuple):
    path: Path
    file_size: int
    offset: int
    length: int
    version: tuple[int, ...]

    def chunks(self, name: str) -> Iterator[bytes]:
        failure = f'cannot read "{name}" from {self.path}'
        with explaining(failure, ModelError), self.path.open("rb") as file:
            yield from read_chunks(file, self.offset, self.length)
            require_unchanged(file, self.version)


def location_of(tensor: onnx.TensorProto) -> str:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", "").replace("\\", "/")


def locate(tensor: onnx.TensorProto, name: str, dtype: DType, folder: Path | None) -> Extent:
    """Checks all that the model says of the tensor's place, and reads none of its data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = location_of(tensor)
    if folder is None:
        raise ModelError(f'"{name}" is stored in the file {location!r}; give the model as a path')
    path, status = _find_file(name, location, folder)
    size = status.st_size
    needed = -(-math.prod(tensor.dims) * bit_width(dtype) // 8)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError as error:
        raise ModelError(f'the offset or length of "{name}" is not a number: {error}') from None
    if length < needed:
        raise ModelError(
            f'the data of tensor "{name}" does not fit {dtype}{list(tensor.dims)}: '
            f"that takes {needed:,} bytes, not {length:,}"
        )
    if offset < 0 or offset + length > size:
        raise ModelError(
            f'"{name}" is said to be bytes {offset:,} to {offset + length:,} of {path}, '
            f"which has {size:,}; the file is truncated or is another model's"
        )
    return Extent(path, size, offset, needed, version_of(status))


def check_overlap(extents: Iterable[Extent]) -> None:
    """Tensors may share an extent, which is read once. Shifted copies would multiply the file."""
    claimed: Counter[Path] = Counter()
    for extent in set(extents):
        claimed[extent.path] += extent.length
        if claimed[extent.path] > 2 * extent.file_size + _OVERLAP_ALLOWED:
            raise ModelError(
                f"the tensors in {extent.path} overlap: together they claim more than twice "
                f"its {extent.file_size:,} bytes"
            )


def _find_file(name: str, location: str, folder: Path) -> tuple[Path, os.stat_result]:
    try:
        path = Path(os.path.realpath(folder / location))
        inside = any(path.is_relative_to(root) for root in _trusted_folders(folder))
        # At a loop of links, realpath gives up and leaves the links after it unresolved.
        if not inside or (path.exists() and os.path.realpath(path, strict=True) != str(path)):
            raise ModelError(f'"{name}" is stored in {location!r}, outside the model\'s folder')
        if not path.is_file():
            problem = "is not a regular file" if os.path.lexists(path) else "does not exist"
            raise ModelError(f'"{name}" is stored in {folder / location}, which {problem}')
        with path.open("rb") as file:
            if what := placeholder_in(file.read(64)):
                raise ModelError(f'"{name}" is stored in {folder / location}, which is {what}')
        return path, path.stat()
    except (OSError, ValueError) as error:
        raise ModelError(f'cannot read "{name}" from {location!r}: {cause_of(error)}') from None


def _trusted_folders(folder: Path) -> list[Path]:
    """Hugging Face's cache makes each file of a snapshot a link into a sibling, `blobs`."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder.resolve(), *(parent.parent.resolve() / "blobs" for parent in snapshots[:1])]
