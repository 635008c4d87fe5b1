"""The types, layouts and tactics that `autotune` lists, as a plugin's formats."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from glassrt.support.errors import PluginError
from glassrt.trt.enums import NUMPY_TYPES, DataType, TensorFormat

_OTHER_NAMES = {"FP32": "FLOAT", "FP16": "HALF"}
_UNUSABLE_TYPES = (DataType.FP8, DataType.INT4, DataType.FP4)


class AutoTuneCombination:
    """In "FP32|FP16, FP32|FP16" the choices go together, and with "*" they are independent."""

    def __init__(
        self,
        io_types: str | None = None,
        layouts: str | None = None,
        tactics: Iterable[int] | None = None,
    ) -> None:
        types = [] if io_types is None else io_types.split(",")
        orders = (layouts or "LINEAR").split(",")
        orders = orders * len(types) if len(orders) == 1 else orders
        if len(orders) != len(types):
            raise ValueError(f"{layouts!r} does not have one layout for each of {io_types!r}")
        self._entries = dict(enumerate(zip(types, orders)))
        self.tactics(tactics or ())

    def pos(self, pos: int | Iterable[int], io_types: str, layouts: str = "LINEAR") -> None:
        for position in [pos] if isinstance(pos, int) else pos:
            if position in self._entries:
                raise ValueError(f"position {position} has its types already")
            self._entries[position] = io_types, layouts

    def tactics(self, tactics: Iterable[int]) -> None:
        self._tactics = list(map(operator.index, tactics))
        if any(tactic < 1 for tactic in self._tactics):
            raise ValueError(f"tactics are positive, unlike {min(self._tactics)}")

    def _formats(self, ranks: Sequence[int]) -> Iterator[str]:
        """Those that GlassRT can give tensors of these ranks."""
        if sorted(self._entries) != list(range(len(ranks))):
            raise PluginError(
                f"a combination has the positions {sorted(self._entries)}, "
                f"for {len(ranks)} inputs and outputs"
            )
        types, layouts = zip(*(self._entries[i] for i in range(len(ranks))))
        for kinds, orders in itertools.product(_choices(types), _choices(layouts)):
            entries = list(map(_entry, kinds, orders, ranks))
            if all(entries):
                text = "+".join(entries)
                yield from [f"{text}#{tactic}" for tactic in self._tactics] or [text]


def _choices(texts: Sequence[str]) -> Iterator[tuple[str, ...]]:
    linked = [text.split("|") for text in texts]
    lengths = {len(options) for options in linked} - {1}
    if len(lengths) > 1 or any("|" in text and "*" in text for text in texts):
        raise PluginError(f"the choices in {list(texts)} do not go together")
    for index in range(max(lengths, default=1)):
        picked = (options[index % len(options)] for options in linked)
        yield from itertools.product(*([x.strip() for x in text.split("*")] for text in picked))


def _entry(kind: str, layout: str, rank: int) -> str:
    """Empty if it cannot be had."""
    dtype = DataType.__members__.get(_OTHER_NAMES.get(kind, kind))
    if dtype is None or layout not in TensorFormat.__members__:
        raise PluginError(f"{kind!r} is not a type, or {layout!r} is not a layout")
    if dtype in _UNUSABLE_TYPES:
        return ""
    if layout == "LINEAR":
        return NUMPY_TYPES[dtype].name
    fits = (layout, rank) in (("HWC", 4), ("DHWC", 5))
    return f"{NUMPY_TYPES[dtype].name}:channels_last" if fits else ""
