"""Lines of source in nested blocks, with index expressions placed as far out as they can go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.codegen.renderer import Renderer
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Atom, Dim, Source, Symbol
from glassrt.symbolic.expr import OPERATIONS, Monomial, from_terms, terms_of
from glassrt.symbolic.indexing import Within
from glassrt.symbolic.memo import remembered

# The blocks that every kernel has. Before its wait, a kernel may read only constants.
BEFORE_WAIT, AFTER_WAIT, BODY = 0, 1, 2


class Code(NamedTuple):
    text: str
    axes: int = 0  # a bit for each tile axis that it varies along
    depth: int = 0  # the outermost block that it can stand in


@dataclass
class Block:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class SourceWriter:
    renderer: ClassVar[Renderer]

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.index_dtype = _integer_type(wide)
        self.index_type = self.renderer.type_name(self.index_dtype)
        self.blocks = [Block(), Block(), Block()]
        self.host_dims: dict[tuple[Dim, bool], str] = {}  # by value, and whether it is 64-bit
        self._variables: dict[Symbol, Code] = {}
        self._bounds: dict[Symbol, Code] = {}
        self.definitions: dict[Symbol, Dim] = {}  # of the indices that follow from others
        self._counts: Counter[str] = Counter()

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def line(self, text: str, depth: int | None = None) -> None:
        self.blocks[self.depth if depth is None else depth].lines.append(text)

    def assign(self, stem: str, code: Code) -> Code:
        """A variable that holds the code, made once and as far out as its depth allows."""
        if code.text.isidentifier():
            return code
        block = self.blocks[code.depth]
        if code.text not in block.known:
            block.known[code.text] = code._replace(text=self.fresh(stem))
            block.lines.append(self.renderer.assignment(block.known[code.text].text, code.text))
        return block.known[code.text]

    def recall(self, key: Hashable) -> Any:
        return next((b.known[key] for b in reversed(self.blocks) if key in b.known), None)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.blocks.append(Block())
        yield
        inner = self.blocks.pop()
        self.blocks[-1].lines += self.renderer.block(header, inner.lines)

    def declare(self, name: str, code: Code, extent: Dim, bound: Code | None = None) -> Dim:
        """An index in 0..extent-1. Lanes where `bound` fails are masked wherever it is used."""
        index = sym.index(name, extent)
        (symbol,) = index.symbols
        if code.text != name:
            self.line(self.renderer.assignment(name, code.text), code.depth)
        self._variables[symbol] = code._replace(text=name)
        self._bounds.pop(symbol, None)
        self.definitions.pop(symbol, None)
        if bound is not None:
            self._bounds[symbol] = bound
        return index

    def bounded(self, name: str, position: Dim, extent: Dim, only_where: Dim | None = None) -> Dim:
        """Name a position that may run past its extent, such as that of a tile's lane.

        With `only_where`, it is inside wherever that other index is.
        """
        code = self.format(position)
        bound = None if only_where is None else self.all_of(self.bounds_of(only_where))
        if only_where is None and not sym.provably_le(position + 1, extent):
            limit = self.format(extent)
            bound = Code(f"{name} < {limit.text}", code.axes, max(code.depth, limit.depth))
        index = self.declare(name, code, extent, bound)
        self.definitions.update(dict.fromkeys(sym.symbols_in(index), position))
        return index

    def bounds_of(self, *dims: Dim) -> list[Code]:
        symbols = sorted(sym.symbols_in(*dims))
        return [self.assign("inside", self._bounds[s]) for s in symbols if s in self._bounds]

    def tests_for(self, condition: Within) -> list[Code]:
        position, low, high = condition.position, condition.low, condition.high
        atom = position.atom if isinstance(position, sym.Expr) else None
        if (
            isinstance(atom, Symbol)
            and atom in self._variables
            and (low, high - 1) == (0, atom.high)
        ):
            return self.bounds_of(position)
        tests = []
        for limit, operator, known in (
            (low, ">=", sym.provably_le(low, position)),
            (high, "<", sym.provably_le(position + 1, high)),
        ):
            if not known:
                left, right = self.as_tensor(position), self.format(limit)
                tests.append(self.assign("inside", _joined(f" {operator} ", [left, right])))
        return tests

    def all_of(self, tests: Sequence[Code]) -> Code | None:
        # Outermost first, so that the compiler can lift their conjunction out of a loop.
        ordered = sorted(set(tests), key=lambda test: (test.depth, test.axes, test.text))
        return self.assign("mask", _joined(" & ", ordered)) if tests else None

    def as_tensor(self, dim: Dim) -> Code:
        if isinstance(dim, int):
            return self.assign("i", Code(self.renderer.literal(dim, dtypes.INT64)))
        return self.assign("i", self.format(dim))

    def format(self, dim: Dim, wide: bool = False) -> Code:
        """Parts that the host can compute become arguments, with constant factors left visible.

        A dim with no indices in it can be `wide`: in 64 bits, whatever the index type is.
        """
        wide |= self.wide
        if isinstance(dim, int):
            return Code(str(dim))
        sums: dict[tuple[int, int], list[Code]] = {}
        for inner, weight in _weighted_products(dim, 64 if wide else 32):
            factors = [self._atom(atom, wide) for atom in inner]
            factors += self._weight(weight, wide, keep_one=not inner)
            term = _joined(" * ", factors)
            sums.setdefault((term.depth, term.axes), []).append(term)
        parts = [_joined(" + ", sums[key]) for key in sorted(sums)]
        if len(parts) > 1:
            parts = [p._replace(text=f"({p.text})") if " + " in p.text else p for p in parts]
        return _joined(" + ", parts) if parts else Code("0")

    def host_dim(self, dim: Dim, wide: bool) -> Code:
        return Code(self.host_dims.setdefault((dim, wide), f"dim{len(self.host_dims)}"))

    def device_dim(self, symbol: Symbol) -> Code:
        raise NotImplementedError

    def _weight(self, weight: Dim, wide: bool, keep_one: bool) -> list[Code]:
        if isinstance(weight, int):
            return [Code(str(weight))] if weight != 1 or keep_one else []
        factor = 1
        while all(coefficient % (2 * factor) == 0 for coefficient in weight.terms.values()):
            factor *= 2
        argument = self.host_dim(sym.floordiv(weight, factor), wide)
        return [argument, *self._weight(factor, wide, keep_one=False)]

    def _atom(self, atom: Atom, wide: bool) -> Code:
        if isinstance(atom, Symbol):
            if atom.source is not Source.DEVICE:
                return self._variables[atom]
            count = self.device_dim(atom)
            return count if wide == self.wide else self._converted(count, dtypes.INT64)
        if any(s.source is Source.INDEX for s in atom.symbols):
            return self._operation(atom, wide)
        # No guard covers the steps of a formula over counts, and as scalars they cost little.
        known = self.blocks[AFTER_WAIT].known
        if atom not in known:
            for part in (*atom.parts_in_order(lambda a: a in known or not _in_kernel(a)), atom):
                known[part] = self._operation(part, wide=True)
        return known[atom] if wide else self._converted(known[atom], self.index_dtype)

    def _converted(self, code: Code, dtype: DType) -> Code:
        return self.assign("i", code._replace(text=self.renderer.converted(code.text, dtype)))

    def _operation(self, atom: Atom, wide: bool) -> Code:
        args = [
            self.format(a) if isinstance(a, int) else self.assign("i", self.format(a, wide))
            for a in atom.args
        ]
        names = [f"({arg.text})" if arg.text.startswith("-") else arg.text for arg in args]
        if atom.kind in ("floordiv", "mod"):
            text = self._division(atom, *names)
        elif atom.kind == "negative":
            text = self.renderer.converted(f"({names[0]} < 0)", _integer_type(wide))
        else:
            text = self._folded("minimum" if atom.kind == "min" else "maximum", names)
            if atom.kind == "broadcast":
                text = self._call("where", f"{self._folded('minimum', names)} > 0", text, "0")
        return self.assign("i", _joined("", args)._replace(text=text))

    def _call(self, function: str, *operands: str) -> str:
        return self.renderer.function(function, dtypes.INT64, dtypes.INT64).format(*operands)

    def _folded(self, function: str, names: Sequence[str]) -> str:
        first, *rest = names
        return self._call(function, first, self._folded(function, rest)) if rest else first

    def _division(self, atom: Atom, x: str, divisor: str) -> str:
        """A kernel's division rounds toward zero, and that of dims rounds down."""
        if sym.provably_le(0, atom.args[0]):
            return self.renderer.index_division(x, divisor, remainder=atom.kind == "mod")
        remainder = f"({x} % {divisor} + {divisor}) % {divisor}"
        return (
            remainder if atom.kind == "mod" else self._call("div", f"({x} - {remainder})", divisor)
        )


def _integer_type(wide: bool) -> DType:
    return dtypes.INT64 if wide else dtypes.INT32


def _in_kernel(atom: Atom) -> bool:
    return any(s.source in (Source.INDEX, Source.DEVICE) for s in atom.symbols)


@remembered
def _weighted_products(dim: Dim, bits: int) -> list[tuple[Monomial, Dim]]:
    """What only the kernel knows, each with a factor that the host does."""
    weights: dict[Monomial, Dim] = {}
    for monomial, coefficient in terms_of(dim).items():
        inner = tuple(atom for atom in monomial if _in_kernel(atom))
        outer = tuple(atom for atom in monomial if not _in_kernel(atom))
        if inner and bits == 32:  # only a sum's low bits count, and Triton refuses larger factors
            coefficient = OPERATIONS["wrap"](coefficient, bits)
        weights[inner] = weights.get(inner, 0) + from_terms({outer: coefficient})
    return list(weights.items())


def _joined(operator: str, parts: Sequence[Code]) -> Code:
    if len(parts) == 1:
        return parts[0]
    texts, axes, depths = zip(*parts)
    return Code(operator.join(texts), reduce(or_, axes), max(depths))
