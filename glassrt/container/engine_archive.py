"""The members of an engine's zip, and its arrays as safetensors. No stated size is trusted."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import safetensors.numpy

from glassrt.container.codec import stored_dtype

Table = list[tuple[str, str, str]]  # each array's member, key and dtype

_SHARD_BYTES = 64 << 20
# Engines are written uncompressed. This leaves room for one that a tool has zipped again.
_MOST_INFLATION, _INFLATION_ALLOWANCE = 4, 8 << 20
# A smaller archive is checked as it is loaded, and damage in it costs no more memory than this.
_CHECKED_FIRST_BYTES = 512 << 20
_CHUNK_BYTES = 1 << 20


def check_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    for info in archive.infolist():
        # Python inflates the other methods without a bound.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename} is compressed, and not with deflate")
        if info.compress_size > file_size:
            raise ValueError(f"{info.filename} claims to be larger than the whole file")
    claimed = sum(info.file_size for info in archive.infolist())
    if claimed > _MOST_INFLATION * file_size + _INFLATION_ALLOWANCE:
        raise ValueError(f"its {file_size:,} bytes claim to unpack to {claimed:,}")


def check_checksums_if_large(archive: zipfile.ZipFile) -> None:
    """Finds damage without holding what comes before it, at the cost of reading twice."""

    def read_through(file: IO[bytes], size: int) -> None:
        for _ in range(0, size, _CHUNK_BYTES):
            file.read(_CHUNK_BYTES)  # the last read compares the CRC-32

    members = archive.infolist()
    if sum(info.file_size for info in members) > _CHECKED_FIRST_BYTES:
        _side_by_side(archive, members, read_through)


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    info = _member(archive, name)
    with archive.open(info) as member:
        return member.read(info.file_size)  # with no size, a gigabyte may be inflated at once


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise KeyError(name) from None


def write_member(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    # A ZipInfo has a fixed date, so the same engine gives the same bytes.
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
        member.write(data)


def write_arrays(archive: zipfile.ZipFile, stem: str, arrays: Sequence[np.ndarray]) -> Table:
    """Shards bound the memory that copying takes."""
    table: Table = []
    shard: dict[str, np.ndarray] = {}
    member = f"{stem}-0.safetensors"
    for number, array in enumerate(arrays):
        plain = array.dtype.kind in "biu" or array.dtype in (np.float16, np.float32, np.float64)
        bits = array if plain else array.view(f"u{array.dtype.itemsize}")
        shard[str(number)] = np.asarray(bits, order="C")
        table.append((member, str(number), array.dtype.name))
        if number + 1 == len(arrays) or sum(x.nbytes for x in shard.values()) >= _SHARD_BYTES:
            write_member(archive, member, safetensors.numpy.save(shard))
            shard, member = {}, f"{stem}-{number + 1}.safetensors"
    return table


def read_arrays(archive: zipfile.ZipFile, table: Table) -> list[np.ndarray]:
    members = {member: _member(archive, member) for member, _, _ in table}
    if len({(member, key) for member, key, _ in table}) < len(table):
        raise ValueError("an array is listed twice")
    loaded = _side_by_side(
        archive, members.values(), lambda file, size: safetensors.numpy.load(file.read(size))
    )
    shards, arrays = dict(zip(members, loaded)), []
    for member, key, name in table:
        bits, dtype = shards[member][key], stored_dtype(name)
        if bits.itemsize != dtype.itemsize:
            raise ValueError(f"array {key} of {member} is {bits.dtype}, not {dtype}")
        bits.flags.writeable = False
        arrays.append(bits.view(dtype))
    return arrays


def _side_by_side(
    archive: zipfile.ZipFile,
    members: Collection[zipfile.ZipInfo],
    read: Callable[[IO[bytes], int], Any],
) -> list[Any]:
    """Gives `read` each member and its size, in threads, so that reads and checksums overlap."""
    with contextlib.ExitStack() as stack:
        # In some releases of Python 3.12, opening a member is not safe while another is read.
        files = [stack.enter_context(archive.open(info)) for info in members]
        pool = stack.enter_context(ThreadPoolExecutor())
        return list(pool.map(read, files, [info.file_size for info in members]))
