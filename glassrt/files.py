"""Writing files so that nobody ever takes half of one, or a damaged one, for the whole."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the path's place only if the block succeeds."""
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def sealed(data: bytes) -> bytes:
    """The data, after a line with its checksum."""
    return hashlib.sha256(data).hexdigest().encode() + b"\n" + data


def unsealed(stored: bytes) -> bytes | None:
    """None if the checksum does not match."""
    data = stored.partition(b"\n")[2]
    return data if sealed(data) == stored else None
