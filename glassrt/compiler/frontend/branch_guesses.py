"""Chooses a branch at build time for each If whose condition follows from shapes, and sets a rank.

The first guess is the branch of the typical shapes. Often, as after a squeeze-if-one, only one of
the two makes sense of the nodes that follow, and that one is then forced.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable
from typing import TypeVar

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import Site, SpecializationNeeded
from glassrt.ir import ops
from glassrt.ir.scope import current_scope
from glassrt.plan.signature import Requirement
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.symbolic import Dim

T = TypeVar("T")
_MOST_ATTEMPTS = 16  # at one graph, in search of guesses that fit


class BranchGuesses:
    def __init__(self) -> None:
        self._open: list[tuple[Hashable, bool]] = []  # in the graphs that are being imported
        self._forced: dict[Hashable, bool] = {}

    def truth_of(self, condition: Dim, site: Site) -> bool:
        """The answer to build for. Other shapes get the other program, or an error if forced."""
        scope, key = current_scope(), (site.place, condition)
        if (truth := scope.recall(("truth", condition))) is not None:
            return truth
        if key in self._forced:
            truth = self._forced[key]
            ops.require_equal(condition, int(truth), "its other branch does not fit what follows")
        else:
            guess = f"an If takes the other branch, case {zlib.crc32(str(condition).encode()):08x}"
            truth = bool(sym.hint(condition)) != site.is_refuted(guess)
            self._open.append((key, truth))
            # The host checks it even for a subgraph, so that a binding can get the other program.
            scope.root.requirements.append(
                Requirement(condition, int(truth), f"{scope.label}: {guess}")
            )
        scope.shared["truth", condition] = truth
        return truth

    def settle(self, build: Callable[[], T]) -> T:
        """Imports a model or a branch, with other guesses if the first ones make it invalid."""
        start, undo = len(self._open), current_scope().checkpoint()
        forced_before = dict(self._forced)

        def attempt() -> T:
            undo()
            del self._open[start:]
            return build()

        try:
            result = self._search(attempt, start)
            # A branch may not be taken, so the host must not fail a guess that has no alternative.
            if current_scope().parent and (guesses := dict(self._open[start:])):
                for key, truth in guesses.items():
                    if not self._is_valid(attempt, start, {key: not truth}):
                        self._forced[key] = truth
                result = attempt()
            return result
        finally:
            del self._open[start:]
            self._forced = forced_before

    def _search(self, attempt: Callable[[], T], start: int) -> T:
        """Leaves forced the guesses that it had to turn."""
        pending = [self._forced]
        errors: list[ModelError] = []
        while pending and len(errors) < _MOST_ATTEMPTS:
            self._forced = pending.pop(0)
            try:
                return attempt()
            except UnsupportedError:
                raise
            except ModelError as error:
                errors.append(error)
            guesses = reversed(dict(self._open[start:]).items())
            pending += [self._forced | {key: not truth} for key, truth in guesses]
        raise errors[0]

    def _is_valid(self, attempt: Callable[[], T], start: int, tried: dict[Hashable, bool]) -> bool:
        before, self._forced = self._forced, self._forced | tried
        try:
            self._search(attempt, start)
        except (UnsupportedError, SpecializationNeeded):
            pass  # exact shapes may yet do
        except ModelError:
            return False
        finally:
            self._forced = before
        return True
