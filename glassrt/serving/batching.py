"""Which requests may share a run, and how they are joined and taken apart again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.container.codec import Decoder, Encoder
from glassrt.plan.signature import Signature
from glassrt.support.errors import InputError

Arrays = Mapping[str, np.ndarray]
_MOST_KEYS = 4096


@dataclass(frozen=True)
class BatchRule:
    """What `prove_independent` found."""

    most_rows: int
    batched_inputs: tuple[str, ...]  # along their first axis; the others serve every row
    output_axes: dict[str, int | None]  # None for an output that is the same for every row
    assumed: Signature  # the proof holds for inputs that fit this
    # By shapes, where they alone decide. Solving them takes longer than the rest of a request.
    _keys: dict[Any, Hashable | None] = dataclasses.field(
        default_factory=dict, init=False, compare=False
    )

    def __reduce__(self) -> tuple[Any, ...]:
        """Dims cannot be pickled, so they travel as they do in an engine file."""
        encoder = Encoder()
        assumed = encoder.encode(self.assumed)
        plain = self.most_rows, self.batched_inputs, self.output_axes
        return _decoded, (plain, assumed, encoder.atoms)

    def rows(self, inputs: Arrays) -> int:
        return len(inputs[self.batched_inputs[0]])

    def key(self, inputs: Arrays) -> Hashable | None:
        """Requests with equal keys may be joined. One with no key has to run alone."""
        if self.assumed.host_values or len(self.batched_inputs) < len(inputs):
            return self._key(inputs)
        shapes = tuple([inputs[name].shape for name in self.batched_inputs])
        if shapes not in self._keys:
            if len(self._keys) >= _MOST_KEYS:
                self._keys.clear()
            self._keys[shapes] = self._key(inputs)
        return self._keys[shapes]

    def _key(self, inputs: Arrays) -> Hashable | None:
        try:
            self.assumed.solve({name: x.shape for name, x in inputs.items()}, inputs.__getitem__)
        except InputError:
            return None
        if not 0 < self.rows(inputs) < self.most_rows:
            return None
        return tuple(
            (name, x.shape[1:]) if name in self.batched_inputs else (name, x.shape, x.tobytes())
            for name, x in sorted(inputs.items())
        )

    def groups(self, requests: Sequence[Arrays]) -> list[list[int]]:
        """The requests' positions, in groups that each fit one run, oldest first."""
        groups: list[_Group] = []
        for position, inputs in enumerate(requests):
            key = self.key(inputs)
            rows = self.most_rows if key is None else self.rows(inputs)
            group = next((g for g in groups if g.key == key and rows <= g.room), None)
            if group is None:
                groups.append(group := _Group(key, self.most_rows))
            group.members.append(position)
            group.room -= rows
        return [group.members for group in groups]

    def join(self, requests: Sequence[Arrays]) -> Arrays:
        joined = {n: np.concatenate([r[n] for r in requests]) for n in self.batched_inputs}
        return {**requests[0], **joined}

    def split(self, outputs: Arrays, requests: Sequence[Arrays]) -> list[Arrays]:
        ends = list(itertools.accumulate(map(self.rows, requests)))
        pieces = {}
        for name, x in outputs.items():
            axis = self.output_axes[name]
            if axis is None:
                pieces[name] = [x] * len(requests)
            else:
                cuts = [0, *(row * x.shape[axis] // ends[-1] for row in ends)]
                before = (slice(None),) * axis
                pieces[name] = [x[*before, a:b] for a, b in itertools.pairwise(cuts)]
        return [dict(zip(pieces, own)) for own in zip(*pieces.values())]


def _decoded(plain: tuple[Any, Any, Any], assumed: Any, atoms: list[Any]) -> BatchRule:
    return BatchRule(*plain, Decoder(atoms, []).decode(assumed))


@dataclass
class _Group:
    key: Hashable | None
    room: int
    members: list[int] = dataclasses.field(default_factory=list)
