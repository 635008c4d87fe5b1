"""Division, comparison and bounds of dims, simplified as far as the symbols' ranges allow.

Divisors are taken to be positive: a zero divisor only ever indexes an empty tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

from glassrt.symbolic.expr import (
    OPERATIONS,
    Atom,
    Dim,
    Expr,
    Monomial,
    Source,
    Symbol,
    Terms,
    from_terms,
    product,
    span,
    symbols_in,
    terms_of,
)
from glassrt.symbolic.memo import remembered

_LARGEST_MERGED_DIVISOR = 1 << 31  # a chain of halvings must not outgrow a kernel's integers


@remembered
def divide(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Floor quotient and remainder."""
    if divisor == 0:
        return 0, 0
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    whole, rest = _long_division(x, divisor)
    if _lies_below(rest, divisor):
        return whole, rest
    if rest == -1:
        return whole - 1, divisor - 1
    if len(terms_of(divisor)) > 1:
        whole, rest = 0, x

    # (g*a + b) // (g*d) is a // d when b stays below g.
    shared = math.gcd(*terms_of(divisor).values())
    for factor in sorted({math.gcd(c, shared) for c in terms_of(rest).values()} - {1})[::-1]:
        coarse, fine = _long_division(rest, factor)
        if _lies_below(fine, factor):
            quotient, remainder = divide(coarse, _long_division(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine

    quotient = Atom("floordiv", (rest, divisor)).expr
    remainder = Atom("mod", (rest, divisor)).expr
    offset = terms_of(rest).get((), 0)
    inner = _atom_of(rest - offset)
    if inner and inner.kind == "floordiv" and span(inner.args[1])[0] < _LARGEST_MERGED_DIVISOR:
        numerator, first = inner.args
        quotient = floordiv(numerator + first * offset, first * divisor)
    elif inner and inner.kind == "mod" and exact_quotient(inner.args[1], divisor) is not None:
        remainder = modulo(inner.args[0] + offset, divisor)
    return whole + quotient, remainder


def floordiv(x: Dim, divisor: Dim) -> Dim:
    return divide(x, divisor)[0]


def modulo(x: Dim, divisor: Dim) -> Dim:
    return divide(x, divisor)[1]


def ceildiv(x: Dim, divisor: Dim) -> Dim:
    return floordiv(x + divisor - 1, divisor)


def exact_quotient(x: Dim, divisor: Dim) -> Dim | None:
    """x / divisor, if it divides whatever the symbols' values."""
    if divisor == 0:
        return None
    whole, rest = _long_division(x, divisor)
    return whole if rest == 0 else None


def minimum(*dims: Dim) -> Dim:
    flat = _flatten("min", dims)
    cap = min((dim for dim in flat if isinstance(dim, int)), default=0)
    return _extremum("min", tuple(_saturated(dim, cap) for dim in flat), provably_le)


def maximum(*dims: Dim) -> Dim:
    return _extremum("max", dims, lambda a, b: provably_le(b, a))


def broadcast(*sizes: Dim) -> Dim:
    """The size that sizes broadcast to, when only run time tells which of them are 1."""
    distinct = [size for size in _flatten("broadcast", sizes) if size != 1] or [1]
    known = [size for size in distinct if isinstance(size, int) or span(size)[0] > 1]
    if known or len(distinct) == 1:
        return min(known or distinct, key=lambda size: isinstance(size, Expr))
    return Atom("broadcast", tuple(distinct)).expr


def less(a: Dim, b: Dim) -> Dim:
    """1 if a < b, else 0."""
    if provably_le(b, a):
        return 0
    if provably_le(a + 1, b):
        return 1
    # In lowest terms, so that 8*n < 1 and n < 1 are one condition.
    terms = terms_of(a - b)
    shared = math.gcd(*(c for monomial, c in terms.items() if monomial))
    return Atom("negative", (from_terms({m: c // shared for m, c in terms.items()}),)).expr


def equal(a: Dim, b: Dim) -> Dim:
    """1 if a == b, else 0."""
    return 1 - less(a, b) - less(b, a)


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    """`condition` must be 0 or 1."""
    return if_false + condition * (if_true - if_false)


def wrap(x: Dim, bits: int) -> Dim:
    """As a signed integer of that width holds it."""
    low, high = span(x)
    if -(1 << bits - 1) <= low and high < 1 << bits - 1:
        return x
    return OPERATIONS["wrap"](x, bits) if isinstance(x, int) else Atom("wrap", (x, bits)).expr


def unwrapped(x: Dim, bits: int) -> Dim:
    """A dim with the same lowest bits. Sums need to wrap only once, so (a + 1) - a is 1."""
    for monomial, c in terms_of(x).items():
        if len(monomial) == 1 and monomial[0].kind == "wrap" and monomial[0].args[1] == bits:
            x += (monomial[0].args[0] - monomial[0].expr) * c
    return from_terms({m: OPERATIONS["wrap"](c, bits) for m, c in terms_of(x).items()})


def round_to_bits(x: Dim, bits: int) -> Dim:
    """As a floating-point number with that many significant bits holds it."""
    if isinstance(x, int):
        return OPERATIONS["round"](x, bits)
    if x.atom and (x.atom.kind, x.atom.args[1:]) == ("round", (bits,)):
        return x
    return Atom("round", (x, bits)).expr


@remembered
def provably_le(a: Dim, b: Dim) -> bool:
    return _nonnegative(b - a, depth=3)


def upper_bound(dim: Dim, source: Source = Source.DEVICE) -> Dim:
    """A bound on `dim` that is free of one source's symbols, which must be bounded."""
    return _bound(dim, source, upper=True)


def lower_bound(dim: Dim, source: Source = Source.DEVICE) -> Dim:
    return _bound(dim, source, upper=False)


def substitute(dim: Dim, replacements: Mapping[Symbol, Dim]) -> Dim:
    done: dict[Atom, Dim] = {}

    def is_settled(atom: Atom) -> bool:
        return atom in done or atom.symbols.isdisjoint(replacements)

    def rebuilt(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return replacements.get(atom, atom.expr)
        if not is_settled(atom):
            for part in (*atom.parts_in_order(is_settled), atom):
                done[part] = _CONSTRUCTORS[part.kind](*map(visit, part.args))
        return done.get(atom, atom.expr)

    def visit(dim: Dim) -> Dim:
        if not isinstance(dim, Expr) or dim.symbols.isdisjoint(replacements):
            return dim
        return sum((product(map(rebuilt, monomial)) * c for monomial, c in dim.terms.items()), 0)

    return visit(dim)


def recombine(dim: Dim) -> Dim:
    """Join d*(x // d) + x % d back into x, so that contiguous accesses look contiguous."""
    if not isinstance(dim, Expr):
        return dim
    if dim.recombined is None:
        dim.recombined = _recombined(dim)
    return dim.recombined


def _recombined(dim: Expr) -> Dim:
    for atom in dim.atoms:
        if atom.kind != "mod":
            continue
        x, divisor = atom.args
        if atom.quotient is None:
            atom.quotient = floordiv(x, divisor)
        weight, quotient = _coefficient(dim, atom), atom.quotient
        for other in dim.atoms:
            if other.kind == "floordiv" and other.expr == quotient:
                joined = x
            elif other.kind == "mod" and other.args[0] == quotient:
                joined = modulo(x, divisor * other.args[1])
            else:
                continue
            if _coefficient(dim, other) == weight * divisor:
                return recombine(dim + weight * (joined - atom.expr - divisor * other.expr))
    return dim


_CONSTRUCTORS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "mod": modulo,
    "min": minimum,
    "max": maximum,
    "negative": lambda x: less(x, 0),
    "broadcast": broadcast,
    "wrap": wrap,
    "round": round_to_bits,
}


def _atom_of(dim: Dim) -> Atom | None:
    return dim.atom if isinstance(dim, Expr) else None


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _coefficient(dim: Expr, atom: Atom) -> Dim:
    reduced = ((_without(monomial, (atom,)), c) for monomial, c in dim.terms.items())
    return from_terms({monomial: c for monomial, c in reduced if monomial is not None})


@remembered
def _long_division(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Some q and r with x == q*divisor + r, where no term of r is a multiple of the divisor's."""
    if isinstance(divisor, int):
        parts: Terms = {
            monomial: c // divisor
            for monomial, c in terms_of(x).items()
            if c % divisor == 0 or not monomial
        }
        return from_terms(parts), x - from_terms(parts) * divisor
    leading, scale = next(iter(divisor.terms.items()))
    whole: Dim = 0
    while True:
        for monomial, c in terms_of(x).items():
            rest = _without(monomial, leading)
            if rest is not None and c % scale == 0:
                part = from_terms({rest: c // scale})
                whole, x = whole + part, x - part * divisor
                break
        else:
            return whole, x


def _lies_below(x: Dim, limit: Dim) -> bool:
    return x == 0 or (provably_le(0, x) and provably_le(x + 1, limit))


def _flatten(kind: str, dims: tuple[Dim, ...]) -> list[Dim]:
    found: set[Dim] = set()
    for dim in dims:
        atom = _atom_of(dim)
        found.update(atom.args if atom and atom.kind == kind else (dim,))
    return sorted(found, key=str)


def _saturated(dim: Dim, cap: int) -> Dim:
    """A dim that agrees wherever either is below the cap: under 1, n + min(n, 1) is n."""
    if cap <= 0 or not isinstance(dim, Expr) or any(atom.span[0] < 0 for atom in dim.atoms):
        return dim
    if min(dim.terms.values()) < 0 or all(atom.kind != "min" for atom in dim.atoms):
        return dim
    total: Dim = 0
    for monomial, c in dim.terms.items():
        factors: list[Dim] = [atom.expr for atom in monomial]
        if len(monomial) == 1 and monomial[0].kind == "min":
            below = [x for x in monomial[0].args if isinstance(x, Expr) or x < cap]
            factors = below if len(below) == 1 else factors
        total += product(factors) * c
    terms = terms_of(total)
    if all(c > 0 and all(atom.span[0] >= 0 for atom in monomial) for monomial, c in terms.items()):
        return from_terms({monomial: min(c, cap) for monomial, c in terms.items()})
    return total


def _extremum(kind: str, dims: tuple[Dim, ...], beats: Callable[[Dim, Dim], bool]) -> Dim:
    kept: list[Dim] = []
    for dim in _flatten(kind, dims):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    return kept[0] if len(kept) == 1 else Atom(kind, tuple(kept)).expr


def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = span(dim)
    if low >= 0 or high < 0 or depth == 0 or not isinstance(dim, Expr):
        return low >= 0
    if any(atom.is_abridged or atom.parts for atom in dim.atoms):
        return False  # a proof about a long chain seldom succeeds, and takes longer with each link
    for source in (Source.INDEX, Source.DEVICE):
        if any(s.source is source for s in dim.symbols):
            try:
                if _nonnegative(lower_bound(dim, source), depth):
                    return True
            except OverflowError:
                pass
            break
    for monomial, c in dim.terms.items():
        if len(monomial) == 1 and monomial[0].kind in ("min", "max"):
            atom = monomial[0]
            cases = (_nonnegative(dim + (arg - atom.expr) * c, depth - 1) for arg in atom.args)
            # The term equals one of its cases, and for one sign is at least each of them.
            return any(cases) if (atom.kind == "max") == (c > 0) else all(cases)
    return False


def _bound(dim: Dim, source: Source, upper: bool) -> Dim:
    """Raises OverflowError if there is none."""
    if not any(s.source is source for s in symbols_in(dim)):
        return dim
    # Terms that differ only in other symbols move together: i*(n - 1) is one term.
    weights: dict[Monomial, Dim] = {}
    for monomial, c in terms_of(dim).items():
        moving = tuple(a for a in monomial if any(s.source is source for s in a.symbols))
        still = tuple(a for a in monomial if a not in moving)
        weights[moving] = weights.get(moving, 0) + from_terms({still: c})

    total = weights.pop((), 0)
    for moving, weight in weights.items():
        low, high = span(weight)
        one_sign = len(moving) == 1 or all(atom.span[0] >= 0 for atom in moving)
        if one_sign and (low >= 0 or high <= 0):
            total += weight * product(_atom_bound(a, source, upper == (low >= 0)) for a in moving)
            continue
        corners = [weight]
        for atom in moving:
            ends = _atom_bound(atom, source, False), _atom_bound(atom, source, True)
            corners = [corner * end for corner in corners for end in ends]
        total += (maximum if upper else minimum)(*corners)
    return total


def _atom_bound(atom: Atom, source: Source, upper: bool) -> Dim:
    def is_settled(part: Atom) -> bool:
        known = (source, True) in part.bounds and (source, False) in part.bounds
        return known or all(s.source is not source for s in part.symbols)

    if (source, upper) not in atom.bounds:
        inner = itertools.product(atom.parts_in_order(is_settled), (False, True))
        for part, side in (*inner, (atom, upper)):
            try:
                part.bounds[source, side] = _new_bound(part, source, side)
            except OverflowError:
                part.bounds[source, side] = None
    if (bound := atom.bounds[source, upper]) is None:
        raise OverflowError(f"{atom} has no bound")
    return bound


def _new_bound(atom: Atom, source: Source, upper: bool) -> Dim:
    if isinstance(atom, Symbol):
        end = atom.high if upper else atom.low
        if end is None:
            raise OverflowError(f"{atom} has no bound")
        return _bound(end, source, upper)
    if atom.kind == "negative":
        return int(upper)
    if atom.kind in ("wrap", "round"):
        raise OverflowError(f"{atom} has no bound")
    if atom.kind == "mod":
        return _bound(atom.args[1], source, True) - 1 if upper else 0
    if atom.kind == "floordiv":
        x, divisor = atom.args
        end = _bound(x, source, upper)
        if not any(s.source is source for s in symbols_in(divisor)):
            return floordiv(end, divisor)
        return maximum(end, 0) if upper else minimum(end, 0)
    if atom.kind == "broadcast":
        return maximum(*(_bound(arg, source, True) for arg in atom.args)) if upper else 0
    ends = []
    for arg in atom.args:
        try:
            ends.append(_bound(arg, source, upper))
        except OverflowError:
            if upper == (atom.kind == "max"):
                raise
    if not ends:
        raise OverflowError(f"{atom} has no bound")
    return _CONSTRUCTORS[atom.kind](*ends)
