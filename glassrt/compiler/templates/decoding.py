"""The sizes at which a step over a decoder's queries and keys is tuned for one token.

A profile's lowest shapes have no past, but one token runs far more often after a long one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes
from glassrt.symbolic import Dim, Source, Symbol

_LONG_PAST = 1024
SPLIT_PAST = 2048  # the least whose blocks of keys can give each of an H100's multiprocessors one
_LONGEST_PAST = 16384  # from here on, more keys call for no other tactic
_WORTH_A_VARIANT = 4 * SPLIT_PAST


def past_symbols(queries: Dim, keys: Dim) -> frozenset[Symbol]:
    """If the keys are a past and then one for each query: the symbols of that past."""
    own, past = sym.symbols_in(queries), sym.symbols_in(keys - queries)
    from_shapes = all(symbol.source is Source.SHAPE for symbol in own | past)
    return past if own and from_shapes and own.isdisjoint(past) else frozenset()


def cache_symbols(queries: Dim, keys: Dim) -> frozenset[Symbol]:
    """The same where the keys are a cache, of which the data says how much is filled."""
    symbols = sym.symbols_in(sym.upper_bound(keys)) - sym.symbols_in(queries)
    return frozenset(symbol for symbol in symbols if symbol.source is Source.SHAPE)


def with_decoding(
    points: Mapping[str, Sizes], queries: Dim, past: Collection[Symbol], length: int = _LONG_PAST
) -> dict[str, Sizes]:
    if not past:
        return dict(points)
    return {**points, "low": _one_token(points["low"], queries, past, length)}


def long_decoding(low: Sizes, queries: Dim, past: Collection[Symbol]) -> dict[str, Sizes]:
    """A further point, if the profile has pasts whose keys need more programs to fill the GPU."""
    if not any(isinstance(x.high, int) and x.high >= _WORTH_A_VARIANT for x in past):
        return {}
    return {"long": _one_token(low, queries, past, _LONGEST_PAST)}


def with_total(sizes: Sizes, queries: Dim, keys: Dim) -> Sizes:
    """An input may give the length after the run, of which no profile says anything."""
    totals = [x.key for x in sym.symbols_in(keys) if x.source is Source.VALUE]
    nothing = dict.fromkeys(totals, 0)
    length = sym.evaluate(sym.upper_bound(keys + queries), {**sizes, **nothing})
    return {**sizes, **dict.fromkeys(totals, length)}


def _one_token(sizes: Sizes, queries: Dim, past: Collection[Symbol], length: int) -> Sizes:
    tokens = {symbol.key: max(symbol.low or 0, 1) for symbol in sym.symbols_in(queries)}
    before = {symbol.key: int(min(max(symbol.hint, length), symbol.span[1])) for symbol in past}
    return {**sizes, **tokens, **before}
