"""Learns from a model's plain import which axes of its state grow, and which inputs follow them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from glassrt import symbolic as sym
from glassrt.compiler.frontend.importer import ImportedModel
from glassrt.ir import Value
from glassrt.ir.graph import Length, on_device
from glassrt.ir.ops.caches import Insert
from glassrt.ir.ops.elementwise import Cast
from glassrt.ir.ops.views import with_dim
from glassrt.plan.signature import TensorSpec
from glassrt.plan.state import StateTensor
from glassrt.support.errors import BuildError
from glassrt.symbolic import Dim, Expr, Source, Symbol

_FIRST_ROOM = 1024
_ANY_LENGTH = sym.symbol("#length")
GATE = Symbol("state#open", Source.DEVICE, 0, 1, 1)


@dataclass
class StateShapes:
    """For the import with state. Its symbols are lengths where the plain one had sizes."""

    specs: dict[str, TensorSpec] = field(default_factory=dict)  # of all inputs
    tensors: list[StateTensor] = field(default_factory=list)
    lengths: list[Length] = field(default_factory=list)
    totals: dict[str, Dim] = field(default_factory=dict)  # integer inputs that repeat a length


@dataclass
class _Growth:
    symbol: Symbol
    after: Dim
    added: Dim | None  # if it grows by a number of rows that the inputs' shapes give


def state_shapes(model: ImportedModel, pairs: Mapping[str, str]) -> StateShapes:
    return _Analysis(model, pairs).shapes()


class _Analysis:
    def __init__(self, model: ImportedModel, pairs: Mapping[str, str]) -> None:
        self.model, self.pairs = model, pairs
        signature = model.signature
        self.results = {s.name: x for s, x in zip(signature.outputs, model.graph.outputs)}
        self.kept = [spec for spec in signature.inputs if spec.name in pairs]
        self.others = [spec for spec in signature.inputs if spec.name not in pairs]
        self.given = sym.symbols_in(*(dim for spec in self.others for dim in spec.shape))
        firsts = (_lone(spec.shape[0]) for spec in self.others if len(spec.shape) > 1)
        self.batches = list(dict.fromkeys(filter(None, firsts)))
        self.replaced: dict[Symbol, Dim] = {}
        self.found = StateShapes()
        self._lengths: dict[tuple[Dim, Dim], Length] = {}

    def shapes(self) -> StateShapes:
        growths = {spec.name: self._growing_axis(spec) for spec in self.kept}
        appended: list[tuple[_Growth, Length]] = []
        # An input that names a length means that of the tensors that are only appended to.
        for spec in sorted(self.kept, key=lambda x: not _is_appended(growths[x.name])):
            shape = tuple(sym.substitute(dim, self.replaced) for dim in spec.shape)
            tensor = StateTensor(spec.name, self.pairs[spec.name], spec.dtype, shape)
            if found := growths[spec.name]:
                axis, growth = found
                length = self._length_for(growth)
                self.replaced.setdefault(growth.symbol, length.expr)
                appended += [] if growth.added is None else [(growth, length)]
                shape, position = (
                    with_dim(shape, axis, length.expr),
                    self.found.lengths.index(length),
                )
                stored = with_dim(shape, axis, length.room)
                tensor = dataclasses.replace(tensor, shape=stored, axis=axis, length=position)
            self.found.specs[spec.name] = TensorSpec(spec.name, spec.dtype, shape)
            self.found.tensors.append(tensor)
        self.found.tensors.sort(key=lambda tensor: list(self.pairs).index(tensor.input))
        for growth, length in appended[:1]:
            self._find_followers(growth, length)
        for spec in self.others:
            self.found.specs[spec.name] = self._following(spec, appended)
        return self.found

    def _growing_axis(self, spec: TensorSpec) -> tuple[int, _Growth] | None:
        """It also settles the sizes of the other axes."""
        result = self.results[self.pairs[spec.name]]
        pair = f'the state "{spec.name}" is {list(spec.shape)}, and "{self.pairs[spec.name]}"'
        if result.rank != len(spec.shape):
            raise BuildError(f"{pair} is {list(result.shape)}")
        growing = []
        for axis, (old, new) in enumerate(zip(spec.shape, result.shape)):
            if isinstance(old, int):
                if (isinstance(new, int) and old != new) or sym.provably_le(old + 1, new):
                    raise BuildError(
                        f"{pair} is {list(result.shape)}; to let it grow, give it a range of shapes"
                    )
                if isinstance(result.op, Insert):  # a total that cannot exceed the cache's size
                    totals = (x for x in sym.symbols_in(new) if x.source is Source.VALUE)
                    self.found.totals |= {x.key: old for x in totals}
            elif (symbol := _lone(old)) is None:
                raise BuildError(f'the state "{spec.name}" has a formula for a size: {old}')
            elif self._grows(symbol, new):
                growing.append((axis, _Growth(symbol, new, _added(symbol, result, axis))))
            elif symbol not in self.given and symbol not in self.replaced:
                self.replaced[symbol] = self._steady_size(spec, symbol, result, axis)
        if len(growing) > 1:
            raise BuildError(
                f"{pair} is {list(result.shape)}, but state can grow along only one axis; "
                "give it shapes that fix the others"
            )
        return growing[0] if growing else None

    def _grows(self, old: Symbol, new: Dim) -> bool:
        if new == old.expr or _lone(new) in self.batches or old in self.batches:
            return False
        if isinstance(new, Expr) and new.atom and new.atom.kind == "broadcast":
            return False
        return old in sym.symbols_in(new) or old not in self.given

    def _steady_size(self, spec: TensorSpec, size: Symbol, result: Value, axis: int) -> Dim:
        """No other input has this symbol, so nothing would give it a value."""
        tied = self._tied_to(size) | sym.symbols_in(result.shape[axis])
        if batch := next((x for x in self.batches if x in tied), None):
            return batch.expr
        unnamed = size.key == re.sub(r"\W", "_", f"{spec.name}_{axis}", flags=re.ASCII)
        has_batch = any(_lone(sym.substitute(d, self.replaced)) in self.batches for d in spec.shape)
        if ("batch" in size.key.lower() or (unnamed and axis < 2)) and not has_batch:
            firsts = (x.shape[0] for x in self.others if len(x.shape) > 1)
            if (first := next(firsts, None)) is not None:
                return first
        if size.high is None:
            raise BuildError(
                f'nothing decides the size "{size}" of the state "{spec.name}"; give it a shape'
            )
        return size.high

    def _length_for(self, growth: _Growth) -> Length:
        """Lengths all start at 0, so those with one formula are always equal."""
        old, added = growth.symbol, growth.added
        after = growth.after if added is None else old.expr + added
        formula = old.expr if on_device(after) else sym.substitute(after, {old: _ANY_LENGTH})
        key = formula, old.high or 0
        if key not in self._lengths:
            name = old.key + "_" * sum(x.key.rstrip("_") == old.key for x in self.found.lengths)
            room = old.high
            if room is None:
                room = sym.symbol(f"{name}#room", Source.CAPACITY, hint=_first_room(after))
            most = room if added is None else room - added
            self._lengths[key] = Length(
                name, room, most, max(0, min(old.hint, sym.hint(most))), GATE
            )
            self.found.lengths.append(self._lengths[key])
        return self._lengths[key]

    def _find_followers(self, growth: _Growth, length: Length) -> None:
        """The sizes and integers that are only other names for the length after the run."""
        assert growth.added is not None
        total, own = length.expr + growth.added, sym.symbols_in(growth.added)
        of_state = sym.symbols_in(*(dim for spec in self.kept for dim in spec.shape))
        followers = set(sym.symbols_in(growth.after) - own - of_state)
        tied = self._tied_to(growth.symbol)
        for spec in self.others:
            size = _lone(spec.shape[-1]) if spec.shape else None
            if size is None or size in own | of_state or size in self.batches:
                continue
            named = re.search("total|past", size.key.lower()) or "mask" in spec.name.lower()
            named = named and not re.search("encoder|cross|memory", f"{spec.name} {size}".lower())
            alone = sum(size in sym.symbols_in(*other.shape) for other in self.others) == 1
            strangers = (self._tied_to(size) & self.given) - own - {size, *self.batches}
            if size in tied or (named and alone and not strangers):
                followers.add(size)
        for symbol in followers:
            if symbol.source is Source.VALUE:
                self.found.totals[symbol.key] = total
            else:
                self.replaced[symbol] = total

    def _following(self, spec: TensorSpec, appended: list[tuple[_Growth, Length]]) -> TensorSpec:
        shape = [sym.substitute(dim, self.replaced) for dim in spec.shape]
        for growth, length in appended:
            # Exporters call a mask's size "past + 1", though it is past + tokens for a prompt.
            assert growth.added is not None
            shape = [length.expr + growth.added if d == length.expr + 1 else d for d in shape]
        if on_device(*shape):  # the state's room limits it, and not its own profile
            return TensorSpec(spec.name, spec.dtype, tuple(shape))
        return spec

    def _tied_to(self, symbol: Symbol) -> set[Symbol]:
        """The symbols that the model compares or broadcasts with it."""
        return {x for dim in self._comparisons() if symbol in dim.symbols for x in dim.symbols}

    def _comparisons(self) -> Iterator[Expr]:
        dims = {r.left - r.right for r in self.model.signature.requirements}
        for node in self.model.graph.nodes:
            sizes = (dim for dim in node.output.shape if isinstance(dim, Expr))
            dims.update(atom.expr for dim in sizes for atom in dim.atoms if atom.args)
        return (dim for dim in dims if isinstance(dim, Expr))


def _first_room(after: Dim) -> int:
    return max(_FIRST_ROOM, 2 * sym.hint(after))


def _lone(dim: Dim) -> Symbol | None:
    return dim.atom if isinstance(dim, Expr) and isinstance(dim.atom, Symbol) else None


def _is_appended(found: tuple[int, _Growth] | None) -> bool:
    return found is not None and found[1].added is not None


def _added(old: Symbol, result: Value, axis: int) -> Dim | None:
    while isinstance(result.op, Cast):
        result = result.inputs[0]
    inserts = isinstance(result.op, Insert)
    added = result.inputs[1].shape[axis] if inserts else result.shape[axis] - old.expr
    symbols = sym.symbols_in(added)
    from_inputs = old not in symbols and all(x.source is Source.SHAPE for x in symbols)
    return added if from_inputs and sym.provably_le(0, added) else None
