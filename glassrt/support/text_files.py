"""Reads the text files that people write, whichever system saved them."""

import io
import json


def as_text(data: bytes, errors: str = "strict") -> str:
    """From UTF-8 or UTF-16, with or without a byte order mark, and with Unix's line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
