"""Room for large read-only arrays, in mapped files that have no name.

A user's file is never mapped: once it is overwritten or cut short, a mapping gives other values or
SIGBUS. Nobody can open a file with no name, and the system removes it however the process ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from glassrt.support.errors import GlassError, notice
from glassrt.support.files import explaining
from glassrt.support.slabs import slabs
from glassrt.support.units import in_units

ALIGNMENT = 64
# So much of a process's arrays stays in memory, and small models never touch the disk.
HELD_BYTES = 64 << 20
SMALLEST_MAPPED = 256 << 10  # a process may have only some 65,000 mappings
_LEFT_FREE = 256 << 20  # on the disk, for its other users
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")

_held = 0
_held_lock = threading.RLock()  # the collector may run a finalizer at any time


class NoRoom(GlassError):
    """The fault lies with this machine, and not with the file that is being read."""


class Scratch:
    """Bytes that are written once, by any threads in any order, and then only read."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._file: IO[bytes] | None = None
        if nbytes >= SMALLEST_MAPPED and _held + nbytes > HELD_BYTES:
            self._file = _file_with_room(nbytes)
        if self._file:
            self._close = weakref.finalize(self, self._file.close)
        else:
            self._memory = _counted(np.zeros(nbytes, np.uint8))

    def write(self, offset: int, data: bytes | np.ndarray) -> None:
        rest = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else as_bytes(data)
        if self._file is None:
            self._memory[offset : offset + rest.size] = rest
            return
        with explaining("cannot write the temporary file that holds the weights", NoRoom):
            while rest.size:
                written = os.pwrite(self._file.fileno(), rest.data, offset)
                rest, offset = rest[written:], offset + written

    def finish(self) -> np.ndarray:
        if self._file is None:
            self._memory.flags.writeable = False
            return self._memory
        try:
            with explaining(f"cannot map {in_units(self._nbytes)} of weights", NoRoom):
                return np.asarray(_Mapping(self._file.fileno(), self._nbytes))
        finally:
            self._close()


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def aligned_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each piece starts, and at last where all end."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


def kept(array: np.ndarray) -> np.ndarray:
    """A dense and read-only copy of an array or a LazyArray."""
    scratch, offset = Scratch(array.nbytes), 0
    for slab in slabs(array):
        scratch.write(offset, slab)
        offset += slab.nbytes
    return scratch.finish().view(array.dtype).reshape(array.shape)


def folders() -> list[Path]:
    """Those that may take the files, best first. /var/tmp is on a disk where /tmp is not."""
    chosen = os.environ.get("GLASSRT_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    found = [Path("/var/tmp"), Path(os.path.expanduser(chosen or "~/.cache"))]
    with contextlib.suppress(OSError):  # no folder is writable
        found.insert(0, Path(tempfile.gettempdir()))
    return found


def _file_with_room(nbytes: int) -> IO[bytes] | None:
    for folder in folders():
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            if _is_in_memory(folder) or shutil.disk_usage(folder).free < nbytes + _LEFT_FREE:
                continue
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):  # so that a quota or another writer shows now
                os.posix_fallocate(file.fileno(), 0, nbytes)
            on_failure.pop_all()
            return file
    if nbytes > HELD_BYTES:
        notice(
            f"weights are held in memory, because none of {', '.join(map(str, folders()))} is a "
            "writable folder on a disk with room for them. Set TMPDIR to one that is"
        )
    return None


@functools.cache
def _is_in_memory(folder: Path) -> bool:
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    number = folder.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    kinds = (line.split(" - ")[1].split()[0] for line in mounts if line.split()[2] == device)
    return next(kinds, None) in _MEMORY_FILE_SYSTEMS


def _counted(memory: np.ndarray) -> np.ndarray:
    def count(nbytes: int) -> None:
        global _held
        with _held_lock:
            _held += nbytes

    if memory.nbytes >= SMALLEST_MAPPED:
        count(memory.nbytes)
        weakref.finalize(memory, count, -memory.nbytes).atexit = False
    return memory


class _Mapping:
    """Python's own mmap keeps a descriptor open for each mapping, and a process has few."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        # NumPy refuses to write. A library that ignores that, as PyTorch does, must not crash.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc().munmap, address, nbytes).atexit = False
        self.__array_interface__ = {"data": (address, True), "shape": (nbytes,), "typestr": "|u1"}


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*libc.munmap.argtypes, *[ctypes.c_int] * 3, ctypes.c_int64]
    return libc
