"""The sizes at which a step over a decoder's queries and keys is tuned for one token.

A profile's lowest shapes have no past, but one token runs far more often after a long one.
"""

from __future__ import annotations

from collections.abc import Mapping

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes
from glassrt.symbolic import Dim, Source, Symbol

_LONG_PAST = 1024


def past_symbols(queries: Dim, keys: Dim) -> frozenset[Symbol]:
    """If the keys are a past and then one for each query: the symbols of that past."""
    own, past = sym.symbols_in(queries), sym.symbols_in(keys - queries)
    from_shapes = all(symbol.source is Source.SHAPE for symbol in own | past)
    return past if own and from_shapes and own.isdisjoint(past) else frozenset()


def with_decoding(points: Mapping[str, Sizes], queries: Dim, keys: Dim) -> dict[str, Sizes]:
    past, low = past_symbols(queries, keys), dict(points["low"])
    for symbol in sym.symbols_in(queries) if past else ():
        low[symbol.key] = max(symbol.low or 0, 1)
    for symbol in past:
        low[symbol.key] = int(min(max(symbol.hint, _LONG_PAST), symbol.span[1]))
    return {**points, "low": low}
