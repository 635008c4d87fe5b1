"""What building a graph leaves behind besides values: requirements on dims, and effects."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from glassrt.ir.graph import Node, Value
from glassrt.plan.signature import Requirement


@dataclass
class Scope:
    parent: Scope | None = None  # set inside a subgraph, which may never run
    label: str = ""  # the ONNX node being imported
    requirements: list[Requirement] = field(default_factory=list)
    effects: list[Value] = field(default_factory=list)
    # For operators to keep what equal layers need only once, such as a check of their inputs.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    draw: tuple[Value, ...] = ()  # the operands of a random op
    node_numbers: dict[Node, int] = field(default_factory=dict)  # these two are value_numbering's
    recipe_numbers: dict[Hashable, int] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def root(self) -> Scope:
        return self.parent.root if self.parent else self

    def recall(self, fact: Hashable) -> Any:
        """What it or an enclosing scope shares under that key, or None."""
        if fact in self.shared or self.parent is None:
            return self.shared.get(fact)
        return self.parent.recall(fact)

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets all that is added from now on."""
        effects, shared = list(self.effects), dict(self.shared)
        requirements = list(self.root.requirements)

        def undo() -> None:
            self.effects[:], self.root.requirements[:] = effects, requirements
            self.shared = dict(shared)

        return undo

    def fresh_name(self, stem: str) -> str:
        """A name for a symbol. Names from a model never contain '#'."""
        return self.parent.fresh_name(stem) if self.parent else f"{stem}#{next(self._numbers)}"


_current: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    # Passes run outside any scope: what they require was already required at import.
    return _current.get(None) or Scope()


@contextmanager
def new_scope(nested: bool = False) -> Iterator[Scope]:
    outer = current_scope()
    scope = Scope(outer, outer.label, draw=outer.draw) if nested else Scope()
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
