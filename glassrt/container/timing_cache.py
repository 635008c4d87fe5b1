"""The autotuner's timings as one value, to keep in a file and take to other machines."""

from __future__ import annotations

import itertools
import json
from typing import Any

import msgspec

from glassrt.plan.plan import Trial
from glassrt.support.arguments import Kind, require
from glassrt.support.errors import BuildError, notice
from glassrt.support.files import sealed, unsealed_json

_MAGIC = b"GlassRT timings 1\n"


class TimingCache:
    """Give it to `build`, which takes timings from it and adds those that it used.

    Damaged data, or another product's, gives an empty cache and a notice.
    """

    def __init__(self, data: bytes = b"") -> None:
        try:
            data = bytes(memoryview(data))
        except TypeError:
            raise BuildError(f"data must be bytes, not {type(data).__name__}") from None
        entries: Any = data.startswith(_MAGIC) and unsealed_json(data.removeprefix(_MAGIC))
        try:
            msgspec.convert(entries, dict[str, list[Trial]])
            for fields in itertools.chain(*entries.values()):
                Trial(**fields)  # msgspec lets unknown fields pass
        except (msgspec.ValidationError, TypeError):
            entries = {}
            if data:
                notice("the timing cache is damaged or not GlassRT's, and will be made again")
        self._entries: dict[str, Any] = entries

    def __len__(self) -> int:
        return len(self._entries)

    def serialize(self) -> bytes:
        return _MAGIC + sealed(json.dumps(self._entries, sort_keys=True).encode())

    def combine(self, other: TimingCache) -> None:
        """Add the other's timings. Where both have one, this cache keeps its own."""
        require(Kind(TimingCache, "a TimingCache"), BuildError, other=other)
        self._entries = other._entries | self._entries


def was_a_timing_cache(data: bytes) -> bool:
    """Even if it is damaged, or is the zeros that a crash leaves. Such a file may be replaced."""
    differing = sum(ours != theirs for ours, theirs in zip(_MAGIC, data))
    near = differing <= min(len(data), len(_MAGIC)) // 4
    return near or data.startswith(b"GlassRT") or not data.strip(b"\0")
