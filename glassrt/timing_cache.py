"""The tuner's timings as one value, to keep in a file and take to other machines."""

from __future__ import annotations

import json
from typing import Any

from glassrt.errors import notice
from glassrt.files import sealed, unsealed

_MAGIC = b"GlassRT timings 1\n"


class TimingCache:
    """Give it to `build`, which takes timings from it and adds those that it used.

    Damaged data, or another product's, gives an empty cache and a notice.
    """

    def __init__(self, data: bytes = b"") -> None:
        data = bytes(data)
        text = unsealed(data.removeprefix(_MAGIC)) if data.startswith(_MAGIC) else None
        if data and text is None:
            notice("the timing cache is damaged or not GlassRT's, and will be made again")
        self._entries: dict[str, Any] = json.loads(text) if text else {}

    def __len__(self) -> int:
        return len(self._entries)

    def serialize(self) -> bytes:
        return _MAGIC + sealed(json.dumps(self._entries, sort_keys=True).encode())

    def combine(self, other: TimingCache) -> None:
        """Add the other's timings. Where both have one, this cache keeps its own."""
        self._entries = other._entries | self._entries
