"""Bounds the memory that folding takes. What exceeds the bound is computed at run time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

# For constants made from next to nothing, such as masks and tables of angles.
BASE_BYTES = 256 << 20
# Unpacking and dequantizing a 4-bit weight takes about a third of this.
BYTES_PER_STORED_ELEMENT = 128


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that folding did not make, such as a weight."""

    elements: int


class Allowance:
    def __init__(self) -> None:
        self.left = BASE_BYTES
        self._credited: set[Stored] = set()

    def credit(self, arrays: Iterable[Stored]) -> None:
        """Each counts once, however often it is used, so folding cannot raise its own allowance."""
        new = set(arrays) - self._credited
        self._credited |= new
        self.left += BYTES_PER_STORED_ELEMENT * sum(array.elements for array in new)


_current: ContextVar[Allowance] = ContextVar("allowance")


def current_allowance() -> Allowance:
    return _current.get(None) or Allowance()


@contextmanager
def new_allowance() -> Iterator[None]:
    """All folds inside the block share one allowance."""
    token = _current.set(Allowance())
    try:
        yield
    finally:
        _current.reset(token)
