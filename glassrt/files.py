"""Writing files so that nobody ever takes half of one, or a damaged one, for the whole.

A temporary file or folder is locked while its maker lives. So what a killed process left behind
can be told from what another is still writing, and the next to come by removes it.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from glassrt.errors import GlassError

if sys.platform != "win32":
    import fcntl

_TOKEN = "[0-9a-f]" * 8  # as a glob


@contextlib.contextmanager
def explaining(failure: str, kind: type[GlassError] = GlassError) -> Iterator[None]:
    """Turns an OSError into our own, such as "cannot read x: Permission denied"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """Without the number and the path that an OSError's own text has."""
    return getattr(error, "strerror", None) or str(error)


def read_bytes(path: Path, kind: type[GlassError] = GlassError) -> bytes:
    with explaining(f"cannot read {path}", kind):
        return path.read_bytes()


def write_bytes(path: Path, data: bytes, kind: type[GlassError] = GlassError) -> None:
    with explaining(f"cannot write {path}", kind), replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path, tidy: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the path's place only if the block succeeds.

    `tidy` lists the folder for abandoned attempts at this path.
    """
    permissions = _permissions_of(path)
    stem = f".{os.fsdecode(os.fsencode(path.name)[:200])}"  # a name may have 255 bytes
    if tidy:
        remove_abandoned(path.parent, glob.escape(stem))
    with contextlib.ExitStack() as stack:
        while True:
            temporary = _fresh_name(path.parent, stem)
            file = stack.enter_context(temporary.open("xb"))
            # Where locks are mandatory, as on SMB, only the locked descriptor may write.
            if _claim(temporary, functools.partial(os.dup, file.fileno()), stack):
                break
        with file:
            if permissions is not None:
                with contextlib.suppress(OSError):  # some file systems have none
                    temporary.chmod(permissions)
            yield file
        os.replace(temporary, path)


@contextlib.contextmanager
def scratch_folder(stem: str) -> Iterator[Path]:
    """A private folder among the system's temporary files."""
    parent = Path(tempfile.gettempdir())
    remove_abandoned(parent, stem)
    with contextlib.ExitStack() as stack:
        while True:
            folder = _fresh_name(parent, stem)
            folder.mkdir(0o700)
            if _claim(folder, functools.partial(os.open, folder, os.O_RDONLY), stack):
                break
        yield folder


def remove_abandoned(folder: Path, stem_pattern: str = ".*") -> None:
    if sys.platform == "win32":
        return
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


def _permissions_of(path: Path) -> int | None:
    """Those of a file that is about to be replaced: a private one has to stay private."""
    try:
        mode = path.stat().st_mode
    except OSError:
        return None
    if not stat.S_ISREG(mode):  # a rename would destroy a pipe, or /dev/null
        raise OSError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
    return mode & 0o777 | stat.S_IWUSR  # `remove_abandoned` opens it for writing


def _fresh_name(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.{secrets.token_hex(4)}.tmp"


def _claim(path: Path, open_it: Callable[[], int], stack: contextlib.ExitStack) -> bool:
    """Locks it until the stack unwinds and removes it. False if it was taken for abandoned."""
    maker = os.getpid()

    @stack.callback
    def remove() -> None:
        if os.getpid() == maker:  # a forked child leaves it alone
            _remove(path)

    if sys.platform != "win32":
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
