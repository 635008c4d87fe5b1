"""The members of an engine's zip, and its arrays as safetensors. No stated size is trusted."""

from __future__ import annotations

import contextlib
import struct
import zipfile
from collections.abc import Iterable, Sequence

import numpy as np

from glassrt.container import tensor_files
from glassrt.container.codec import stored_dtype
from glassrt.support import progress
from glassrt.support.files import CHUNK_BYTES
from glassrt.support.scratch import ALIGNMENT, Scratch, aligned_offsets
from glassrt.support.slabs import in_threads

Table = list[tuple[str, str, str]]  # each array's member, key and dtype

_SHARD_BYTES = 64 << 20
# Engines are written uncompressed. This leaves room for one that a tool has zipped again.
_MOST_INFLATION, _INFLATION_ALLOWANCE = 4, 8 << 20
# A member's header, without its name and padding: the fixed part, ZIP64's field and the padding's.
_HEADER_BYTES = 30 + 20 + 6
_PADDING_FIELD = 0xD935  # as Android's zipalign has it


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


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    info = _member(archive, name)
    with archive.open(info) as member:
        return member.read(info.file_size)  # with no size, a gigabyte may be inflated at once


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise KeyError(name) from None


def write_member(archive: zipfile.ZipFile, name: str, parts: Iterable[bytes | memoryview]) -> None:
    """Uncompressed and aligned, so that a reader may map it."""
    info = zipfile.ZipInfo(name)  # it has a fixed date, so the same engine gives the same bytes
    gap = -(archive.start_dir + _HEADER_BYTES + len(name)) % ALIGNMENT
    info.extra = struct.pack("<3H", _PADDING_FIELD, 2 + gap, ALIGNMENT) + bytes(gap)
    with archive.open(info, "w", force_zip64=True) as member:
        for part in parts:
            member.write(part)


def write_arrays(archive: zipfile.ZipFile, stem: str, arrays: Sequence[np.ndarray]) -> Table:
    """In shards, whose checksums a reader can compute side by side."""
    table: Table = []
    shard: dict[str, np.ndarray] = {}
    member, nbytes = f"{stem}-0.safetensors", 0
    for number, array in enumerate(arrays):
        shard[str(number)], nbytes = array, nbytes + array.nbytes
        table.append((member, str(number), array.dtype.name))
        if number + 1 == len(arrays) or nbytes >= _SHARD_BYTES:
            write_member(archive, member, tensor_files.serialized(shard))
            shard, member, nbytes = {}, f"{stem}-{number + 1}.safetensors", 0
    return table


def read_arrays(archive: zipfile.ZipFile, table: Table) -> list[np.ndarray]:
    members = {member: _member(archive, member) for member, _, _ in table}
    if len({(member, key) for member, key, _ in table}) < len(table):
        raise ValueError("an array is listed twice")
    copies = _copied(archive, list(members.values()))
    shards, arrays = dict(zip(members, map(tensor_files.views_of, copies))), []
    for member, key, name in table:
        bits, dtype = shards[member][key], stored_dtype(name)
        if bits.itemsize != dtype.itemsize:
            raise ValueError(f"array {key} of {member} is {bits.dtype}, not {dtype}")
        arrays.append(bits.view(dtype))
    return arrays


def _copied(archive: zipfile.ZipFile, members: Sequence[zipfile.ZipInfo]) -> list[np.ndarray]:
    """The very bytes whose checksums held, whatever happens to the engine's file later."""
    *starts, end = aligned_offsets(info.file_size for info in members)
    room = Scratch(end)

    def copy(number: int) -> None:
        size = members[number].file_size
        for done in range(0, size, CHUNK_BYTES):
            chunk = files[number].read(CHUNK_BYTES)  # the last read compares the CRC-32
            if len(chunk) != min(CHUNK_BYTES, size - done):
                raise EOFError
            room.write(starts[number] + done, chunk)
            count(len(chunk))

    with contextlib.ExitStack() as stack:
        # In some releases of Python 3.12, opening a member is not safe while another is read.
        files = [stack.enter_context(archive.open(info)) for info in members]
        count = stack.enter_context(progress.counting_bytes("Loading weights", end))
        list(in_threads(copy, range(len(members))))
    whole = room.finish()
    return [whole[start : start + info.file_size] for start, info in zip(starts, members)]
