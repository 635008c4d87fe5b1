"""Reads the text files that people write, whichever system saved them."""

import io
from pathlib import Path

from glassrt.support.errors import GlassError
from glassrt.support.files import read_bytes


def as_text(data: bytes, errors: str = "strict") -> str:
    """From UTF-8, with or without a byte order mark, and with Unix's line ends."""
    if b"\0" in data:
        raise UnicodeError("it has zero bytes, as UTF-16 does; save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()


def read_text(path: Path, kind: type[GlassError], errors: str = "strict") -> str:
    try:
        return as_text(read_bytes(path, kind), errors)
    except UnicodeError as error:
        raise kind(f"cannot read {path}: {error}") from None
