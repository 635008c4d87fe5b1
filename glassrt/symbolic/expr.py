"""Polynomials with integer coefficients, in a canonical form so that equality is structural."""

from __future__ import annotations

import enum
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from glassrt.symbolic.memo import cached_property, remembered

Span: TypeAlias = tuple[float, float]


class Source(enum.StrEnum):
    """Where a symbol's value comes from."""

    SHAPE = "shape"  # a dim of an input
    VALUE = "value"  # an element of a small integer input, read on the host
    CAPACITY = "capacity"  # room for a size that nothing bounds; the runtime grows it
    DEVICE = "device"  # a count that a kernel writes
    INDEX = "index"  # a position inside a kernel


def _rounded(x: int, bits: int) -> int:
    """To that many significant bits, with ties to even."""
    unit = 1 << max(0, x.bit_length() - bits)
    steps, rest = divmod(x, unit)
    return (steps + (2 * rest + steps % 2 > unit)) * unit


OPERATIONS: dict[str, Callable[..., int]] = {
    # A zero divisor belongs to an empty tensor, whose other dims must still evaluate.
    "floordiv": lambda x, d: x // d if d else 0,
    "mod": lambda x, d: x % d if d else 0,
    "min": min,
    "max": max,
    "negative": lambda x: int(x < 0),
    "broadcast": lambda *sizes: max(sizes) if all(sizes) else 0,
    # Only the host computes these two.
    "wrap": lambda x, bits: (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1),
    "round": _rounded,
}
_LONGEST_KEY = 400
# Beyond this, a chain may be squaring its numbers, and its length is all that limits them.
_HIGHEST_ABRIDGED_DEGREE = 32
_MOST_REMEMBERED = 8


class Atom:
    """A factor that polynomials cannot break up: one of OPERATIONS, or a Symbol.

    A formula can name the one before it twice, and so double in length with each node of a model.
    So a long atom is abridged: its key is a digest, and walks through it remember their results.
    """

    is_abridged = False
    degree = 1  # its value grows at most as this power of its symbols
    depth = 0
    parts: tuple[Atom, ...] = ()  # the outermost abridged atoms inside it
    quotient: Dim | None = None  # of the division that left this remainder, once it was needed

    def __init__(self, kind: str, args: tuple[Dim, ...]) -> None:
        self.kind = kind
        self.args = args
        self.key = f"{kind}({', '.join(map(str, args))})"
        monomials = [monomial for arg in args for monomial in terms_of(arg)]
        atoms = [atom for monomial in monomials for atom in monomial]
        degrees = (sum(atom.degree for atom in monomial) for monomial in monomials)
        self.degree = 0 if kind in ("negative", "wrap") else max(degrees, default=0)
        self.depth = 1 + max((atom.depth for atom in atoms), default=0)
        parts = (part for a in atoms for part in ((a,) if a.is_abridged else a.parts))
        self.parts = tuple({id(part): part for part in parts}.values())
        if len(self.key) > _LONGEST_KEY and self.degree <= _HIGHEST_ABRIDGED_DEGREE:
            self._abridge()

    def _abridge(self) -> None:
        if all(s.source is not Source.INDEX for s in self.symbols):
            digest = hashlib.blake2b(self.key.encode(), digest_size=20).hexdigest()
            self.key, self.is_abridged = f"{self.kind}(#{digest})", True
            self._results: dict[tuple[int, ...], int] = {}
            _ = self.span  # now, while that takes no deep recursion

    def parts_in_order(self, is_done: Callable[[Atom], bool]) -> list[Atom]:
        """The abridged atoms inside it, innermost first. Long chains are too deep to recurse."""
        found: dict[int, Atom] = {}
        pending = list(self.parts)
        while pending:
            atom = pending.pop()
            if id(atom) not in found and not is_done(atom):
                found[id(atom)] = atom
                pending += atom.parts
        return sorted(found.values(), key=lambda atom: atom.depth)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    @cached_property
    def bounds(self) -> dict[tuple[Source, bool], Dim | None]:
        """Those worked out so far, by the source that they are free of and by being upper."""
        return {}

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(*self.args)

    @cached_property
    def span(self) -> Span:
        lows, highs = zip(*map(span, self.args))
        if self.kind == "min":
            return min(lows), min(highs)
        if self.kind == "max":
            return max(lows), max(highs)
        if self.kind == "broadcast":
            return (max(lows) if min(lows) > 0 else 0), max(highs)
        if self.kind == "negative":
            return 0, 1
        if self.kind == "wrap":
            return -(1 << lows[1] - 1), (1 << lows[1] - 1) - 1
        if self.kind == "round":
            ends = [_rounded(x, lows[1]) if isinstance(x, int) else x for x in (lows[0], highs[0])]
            return ends[0], ends[1]
        if self.kind == "mod":
            return 0, min(highs[1] - 1, highs[0] if lows[0] >= 0 else math.inf)
        divisors = max(lows[1], 1), max(highs[1], 1)
        return (
            min(_floor_ratio(lows[0], d) for d in divisors),
            max(_floor_ratio(highs[0], d) for d in divisors),
        )

    def evaluate(self, values: Mapping[str, int]) -> int:
        if not self.is_abridged:
            return self._computed(values)
        result = self._results.get(self._point(values))
        if result is None:
            for part in self.parts_in_order(lambda atom: atom._point(values) in atom._results):
                part._remember(values)
            result = self._remember(values)
        return result

    def _computed(self, values: Mapping[str, int]) -> int:
        return OPERATIONS[self.kind](*[evaluate(arg, values) for arg in self.args])

    def _point(self, values: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(values[symbol.key] for symbol in self.symbols)

    def _remember(self, values: Mapping[str, int]) -> int:
        if len(self._results) >= _MOST_REMEMBERED:
            self._results = {}
        result = self._results[self._point(values)] = self._computed(values)
        return result


class Symbol(Atom):
    """An unknown between `low` and `high` (None: unbounded). `hint` is its typical value."""

    def __init__(
        self, name: str, source: Source, low: int | None, high: Dim | None, hint: int
    ) -> None:
        self.kind = "symbol"
        self.args = ()
        self.name = name
        # A model may call a dim "n", as a kernel calls an index.
        self.key = f"%{name}" if source is Source.INDEX else name
        self.source = source
        self.low = low
        self.high = high
        self.hint = hint

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    @cached_property
    def span(self) -> Span:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else span(self.high)[1],
        )

    def evaluate(self, values: Mapping[str, int]) -> int:
        return values[self.key]


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A polynomial over atoms that is not a constant. Constants are plain ints.

    `==` compares structure. There is no `<`: use `provably_le`, or `less` for a run-time answer.
    """

    recombined: Dim | None = None  # once it was needed

    def __init__(self, terms: Terms) -> None:
        # Graded order, highest first, which long division relies on.
        self.terms = dict(sorted(terms.items(), key=_rank)) if len(terms) > 1 else terms
        self.identity = object()

    @cached_property
    def _text(self) -> str:
        return " + ".join(map(_term_text, self.terms.items())).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known until run time")

    @remembered
    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    @remembered
    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        if isinstance(other, int):
            return from_terms({monomial: c * other for monomial, c in self.terms.items()})
        total: Terms = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is nothing more."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def span(self) -> Span:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            ends: Span = (coefficient, coefficient)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in ends for b in atom.span]
                ends = min(corners), max(corners)
            low, high = low + ends[0], high + ends[1]
        return low, high


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(
    name: str,
    source: Source = Source.SHAPE,
    low: int | None = 0,
    high: Dim | None = None,
    hint: int = 1,
) -> Expr:
    return Symbol(name, source, low, high, hint).expr


def index(name: str, extent: Dim) -> Expr:
    """A position in 0..extent-1. Kernels share the object, and so what is remembered about it."""
    return _index(name, extent, getattr(extent, "identity", None))


@lru_cache(maxsize=4096)
def _index(name: str, extent: Dim, identity: object) -> Expr:
    return symbol(name, Source.INDEX, 0, extent - 1, 0)


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def from_terms(terms: Terms) -> Dim:
    if not all(terms.values()):
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(terms) if any(terms) else terms.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def span(dim: Dim) -> Span:
    """Numeric bounds, inclusive; infinite where unknown."""
    return dim.span if isinstance(dim, Expr) else (dim, dim)


def symbols_in(*dims: Dim) -> frozenset[Symbol]:
    found = [dim.symbols for dim in dims if isinstance(dim, Expr)]
    return found[0] if len(found) == 1 else frozenset().union(*found)


class FrozenValues(dict[str, int]):
    """Values that no longer change, so that `evaluate` works out each distinct dim only once."""

    def __init__(self, values: Mapping[str, int]) -> None:
        super().__init__(values)
        self.results: dict[str, int] = {}


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    if not isinstance(dim, Expr):
        return dim
    if not isinstance(values, FrozenValues):
        return _sum_of_terms(dim, values)
    if (result := values.results.get(dim._text)) is None:
        result = values.results[dim._text] = _sum_of_terms(dim, values)
    return result


def _sum_of_terms(dim: Expr, values: Mapping[str, int]) -> int:
    total = 0
    for monomial, term in dim.terms.items():
        for atom in monomial:
            term *= atom.evaluate(values)
        total += term
    return total


def fixed(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Dims that the caller knows to have no symbols."""
    return tuple(evaluate(dim, {}) for dim in dims)


def hint(dim: Dim) -> int:
    """The value at the shapes that the engine is tuned for."""
    return evaluate(dim, {s.key: s.hint for s in symbols_in(dim)})


def _floor_ratio(x: float, divisor: float) -> float:
    if x in (math.inf, -math.inf):
        return x
    return -(x < 0) if divisor == math.inf else x // divisor


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [atom.key for atom in term[0]]


def _term_text(term: tuple[Monomial, int]) -> str:
    monomial, coefficient = term
    factors = "*".join(atom.key for atom in monomial)
    if not factors:
        return str(coefficient)
    return {1: factors, -1: f"-{factors}"}.get(coefficient, f"{coefficient}*{factors}")
