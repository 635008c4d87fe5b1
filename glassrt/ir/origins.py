"""What the passes note about ONNX nodes, beyond a core node's `origins`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from glassrt.plan.account import Reason


class Serving(tuple[str, ...]):
    """The origins of a node that only prepares an operand for them, as a cast before a product.

    It takes their precision, but does not compute them.
    """


class Folding:
    """The ONNX nodes that went into a constant. It holds no arrays, so it keeps none alive."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.parts: set[Folding] = set()

    def all_names(self) -> set[str]:
        seen, pending = {self}, [self]
        while pending:
            parts = pending.pop().parts - seen
            seen |= parts
            pending += parts
        return {name for part in seen for name in part.names}


class Removal(NamedTuple):
    reason: Reason
    same_as: str | None = None


_removals: ContextVar[dict[str, Removal]] = ContextVar("removals")


@contextmanager
def noting_removals() -> Iterator[dict[str, Removal]]:
    """By ONNX node, why the last of its core nodes went. Others of them may have stayed."""
    removals: dict[str, Removal] = {}
    token = _removals.set(removals)
    try:
        yield removals
    finally:
        _removals.reset(token)


def note_removal(names: Iterable[str], reason: Reason, same_as: str | None = None) -> None:
    _removals.get({}).update(dict.fromkeys(names, Removal(reason, same_as)))
