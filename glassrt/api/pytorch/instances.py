"""The engines of one exported graph.

Dynamo passes weights as arguments, and uses one graph for all instances of a class. One engine
serves them all if the weights are its inputs. A frozen engine packs one module's weights, so it is
refitted when they change. Those that keep changing become inputs.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from glassrt.api.building import build
from glassrt.api.engine import Engine
from glassrt.api.pytorch.exported_graph import ExportedGraph
from glassrt.api.pytorch.runner import TensorRunner
from glassrt.api.pytorch.watching import Watch, can_watch, identity_of
from glassrt.compiler.frontend.pytorch.tensors import to_array
from glassrt.support import scratch
from glassrt.support.errors import InputError

# A weight becomes an input when its value has, this often, lasted for fewer than that many calls.
_MOST_SHORT_LIVES = 2
_SHORT_LIFE = 8


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Instance:
    """An engine, with the arguments at the `frozen` positions as its weights."""

    def __init__(
        self,
        exported: ExportedGraph,
        args: Sequence[Any],
        frozen: list[int],
        keywords: Mapping[str, Any],
    ) -> None:
        self._exported, self.frozen = exported, frozen
        self.passed = [at for at in exported.inputs if at not in frozen]
        self._pick = picker(self.passed)
        self.watch = Watch([args[at] for at in frozen])
        self._arrays = {at: scratch.kept(to_array(exported.stored(args[at], at))) for at in frozen}
        named = {exported.name_of(at): array for at, array in self._arrays.items()}
        named |= {name: to_array(x) for name, x in exported.translation.weights.items()}
        self.engine: Engine = build(exported.translation.with_weights(named), **keywords)
        weights = sum(exported.graph.arguments[at].is_weight for at in self.passed)
        self._runner = TensorRunner(self.engine, weights)
        self.calls = 0  # since its weights were new
        self.references: list[weakref.ref[torch.Tensor]] = []

    def run(self, args: Sequence[Any], case: Hashable) -> list[torch.Tensor]:
        self.calls += 1
        return self._runner.run(self._pick(args), case, self._stored)

    def _stored(self, passed: Sequence[Any]) -> list[torch.Tensor]:
        return list(map(self._exported.stored, passed, self.passed))

    def changes(self, args: Sequence[Any], touched: Sequence[int]) -> dict[int, np.ndarray]:
        """Some of PyTorch's code asks for the right to write, and then only reads."""
        arrays = {at: to_array(self._exported.stored(args[at], at)) for at in touched}
        return {at: x for at, x in arrays.items() if x.tobytes() != self._arrays[at].tobytes()}

    def refit(self, args: Sequence[Any], changes: Mapping[int, np.ndarray]) -> None:
        if changes:
            self.engine.refit({self._exported.name_of(at): x for at, x in changes.items()})
            weights = self.engine.weights
            self._arrays |= {at: weights[self._exported.name_of(at)] for at in changes}
            self.calls = 0
        self.watch = Watch([args[at] for at in self.frozen])


class Instances:
    def __init__(self, exported: ExportedGraph, keywords: Mapping[str, Any], freeze: bool) -> None:
        self.exported, self._keywords = exported, keywords
        self.by_identity: dict[bytes, Instance] = {}
        self._short_lives: Counter[int] = Counter()
        self._restless: set[int] = set()
        arguments = exported.graph.arguments
        weights = [at for at in exported.inputs if freeze and arguments[at].is_weight]
        self._freeze([at for at in weights if at not in exported.mutated])

    def current(self, args: Sequence[Any]) -> Instance:
        """The one for these arguments' weights, as they are now."""
        if not self._weights and self.by_identity:
            return self.by_identity[b""]
        instance = self.by_identity.get(self._identity(args))
        if instance is not None and not instance.watch.touched():
            return instance
        if instance is not None and self._renew(instance, args):
            return instance
        if self._restless:
            self._freeze([at for at in self._weights if at not in self._restless])
        frozen = [at for at in self._weights if can_watch(args[at])]
        instance = Instance(self.exported, args, frozen, self._keywords)
        key = self._identity(args)
        # An address stands for a tensor only while that is alive.
        forget = functools.partial(_forget, weakref.ref(self), key)
        instance.references = [
            weakref.ref(args[at], functools.partial(forget, at)) for at in self._weights
        ]
        self.by_identity[key] = instance
        return instance

    def _freeze(self, weights: list[int]) -> None:
        self._weights, self._pick = weights, picker(weights)
        self._restless.clear()
        self.by_identity.clear()

    def _identity(self, args: Sequence[Any]) -> bytes:
        return identity_of(self._pick(args))

    def _renew(self, instance: Instance, args: Sequence[Any]) -> bool:
        touched = [instance.frozen[n] for n in instance.watch.touched()]
        if all(can_watch(args[at]) for at in touched):
            changes = instance.changes(args, touched)
            self._count_short_lives(instance, list(changes))
            if not self._restless:
                try:
                    instance.refit(args, changes)
                    return True
                except InputError:  # a refit refuses NaN, and weights that decide a shape
                    pass
        self.by_identity.pop(self._identity(args), None)
        return False

    def _count_short_lives(self, instance: Instance, positions: Sequence[int]) -> None:
        if instance.calls < _SHORT_LIFE:
            self._short_lives.update(positions)
            self._restless |= {at for at in positions if self._short_lives[at] >= _MOST_SHORT_LIVES}


def _forget(owner: weakref.ref[Instances], key: bytes, position: int, dead: object) -> None:
    instances = owner()
    if instances is not None and (instance := instances.by_identity.pop(key, None)):
        instances._count_short_lives(instance, [position])
