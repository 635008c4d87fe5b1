"""Writing files so that nobody ever takes half of one, or a damaged one, for the whole.

A temporary file or folder is locked while its maker lives. So what a killed process left behind
can be told from what another is still writing, and the next to come by removes it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import glob
import hashlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from glassrt.support.errors import GlassError

CHUNK_BYTES = 1 << 20
_CHANGED = "it changed while it was being read"
_TOKEN = "[0-9a-f]" * 8  # as a glob


@contextlib.contextmanager
def explaining(failure: str, kind: type[GlassError] = GlassError) -> Iterator[None]:
    """Turns an OSError into our own, such as "cannot read x: Permission denied"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {cause_of(error)}") from None


def default_folder() -> Path:
    """Of the cache."""
    if chosen := os.environ.get("GLASSRT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glassrt"


def cause_of(error: Exception) -> str:
    """Without the number and the path that an OSError's own text has."""
    return getattr(error, "strerror", None) or str(error)


def read_bytes(path: Path, kind: type[GlassError] = GlassError) -> bytes:
    with explaining(f"cannot read {path}", kind):
        return path.read_bytes()


def read_chunks(file: BinaryIO, offset: int, length: int) -> Iterator[bytes]:
    """Of a part that the file is known to have had."""
    end = offset + length
    while offset < end:
        file.seek(offset)
        if not (chunk := file.read(min(end - offset, CHUNK_BYTES))):
            raise OSError(_CHANGED)
        offset += len(chunk)
        yield chunk


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """Changes when a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_unchanged(file: BinaryIO, version: tuple[int, ...]) -> None:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and version_of(status) != version:
        raise OSError(_CHANGED)


def write_bytes(path: Path, data: bytes, kind: type[GlassError] = GlassError) -> None:
    with explaining(f"cannot write {path}", kind), replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path, lasting: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the path's place only if the block succeeds.

    A `lasting` file is one that users keep. It is on the disk before it takes that place, links
    to it are followed, and abandoned attempts at it are removed. A cache's entry needs none of it.
    """
    old = _status_of(path)
    if lasting:
        path = Path(os.path.realpath(path))
    stem = f".{os.fsdecode(os.fsencode(path.name)[:200])}"  # a name may have 255 bytes
    if lasting:
        remove_abandoned(path.parent, glob.escape(stem))
    with contextlib.ExitStack() as stack:
        while True:
            temporary = _fresh_name(path.parent, stem)
            file = stack.enter_context(temporary.open("xb"))
            # Where locks are mandatory, as on SMB, only the locked descriptor may write.
            if _claim(temporary, functools.partial(os.dup, file.fileno()), stack):
                break
        with file:
            # A private file has to stay private, but `remove_abandoned` opens it for writing.
            _inherit(temporary, old, stat.S_IWUSR)
            yield file
            file.flush()
            _inherit(temporary, old)
            if lasting:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    if lasting:
        sync(path.parent)


def sync(*paths: Path) -> None:
    """Waits until files, or the names in folders, are on the disk."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:  # a folder may be write-only, or on a file system that cannot
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
                raise


@contextlib.contextmanager
def scratch_folder(stem: str, parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default among the system's temporary files."""
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned(parent, stem)
    with contextlib.ExitStack() as stack:
        while True:
            folder = _fresh_name(parent, stem)
            folder.mkdir(0o700)
            if _claim(folder, functools.partial(os.open, folder, os.O_RDONLY), stack):
                break
        yield folder


def remove_abandoned(folder: Path, stem_pattern: str = ".*") -> None:
    for name in glob.glob(f"{stem_pattern}.{_TOKEN}.tmp", root_dir=folder):
        path = folder / name
        with contextlib.suppress(OSError):  # it is in use, gone, or another user's
            access = os.O_RDONLY if path.is_dir() else os.O_RDWR  # as NFS needs for a lock
            descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)
            finally:
                os.close(descriptor)


def sealed(data: bytes) -> bytes:
    """The data, after a line with its checksum."""
    return hashlib.sha256(data).hexdigest().encode() + b"\n" + data


def unsealed(stored: bytes) -> bytes | None:
    """None if the checksum does not match."""
    data = stored.partition(b"\n")[2]
    return data if sealed(data) == stored else None


def unsealed_json(stored: bytes) -> Any:
    """None if it is damaged."""
    try:
        return json.loads(unsealed(stored) or b"")
    except (ValueError, RecursionError):
        return None


def _status_of(path: Path) -> os.stat_result | None:
    """Of a file that is about to be replaced. A link that the system will not follow fails here."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    mode = status.st_mode
    if not stat.S_ISREG(mode):  # a rename would destroy a pipe, or /dev/null
        raise OSError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
    return status


def _inherit(path: Path, old: os.stat_result | None, more_permissions: int = 0) -> None:
    """The group, the owner and the mode, as far as this user and the file system can."""
    if old is None:
        return
    with contextlib.suppress(OSError):
        os.chown(path, -1, old.st_gid)
        os.chown(path, old.st_uid, -1)
    with contextlib.suppress(OSError):
        path.chmod(old.st_mode & 0o777 | more_permissions)


def _fresh_name(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.{secrets.token_hex(4)}.tmp"


def _claim(path: Path, open_it: Callable[[], int], stack: contextlib.ExitStack) -> bool:
    """Locks it until the stack unwinds and removes it. False if it was taken for abandoned."""
    maker = os.getpid()

    @stack.callback
    def remove() -> None:
        if os.getpid() == maker:  # a forked child leaves it alone
            _remove(path)

    try:
        descriptor = open_it()
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # on a file system with no locks, nothing counts as abandoned
        return not isinstance(error, BlockingIOError | FileNotFoundError)
    return path.exists()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
