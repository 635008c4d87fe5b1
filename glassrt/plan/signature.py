"""An engine's inputs and outputs, and how concrete inputs give values to its symbols."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.state import State
from glassrt.support.abridging import abridged
from glassrt.support.dtypes import DType
from glassrt.support.errors import InputError
from glassrt.symbolic import Dim, Expr, Shape, Symbol

T = TypeVar("T")
Sizes = dict[str, int]  # a value for each symbol
# Only an engine that is compiled at first use has tensors of this shape.
ANY_RANK: Shape = (sym.symbol("..."),)
# Among refuted guesses, it asks for a program with 64-bit indices.
TOO_LARGE_TO_INDEX = "their tensors need 64-bit indices"


class AssumptionError(InputError):
    """The inputs break something assumed at build time. The model may still be valid for them."""


@dataclass(frozen=True)
class Requirement:
    """left == right must hold before anything runs."""

    left: Dim
    right: Dim
    message: str


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: Shape
    # The profile of an input, if one was given.
    low: tuple[int, ...] | None = None
    high: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None  # of the axes in memory, if not the model's
    squeezed: tuple[int, ...] = ()  # the axes that a result lacks when the data makes them 1

    @property
    def has_rank(self) -> bool:
        return self.shape != ANY_RANK

    def stored(self, items: tuple[T, ...]) -> tuple[T, ...]:
        """Something given for each axis, such as a shape, in the order of memory."""
        return tuple(items[axis] for axis in self.order) if self.order else items

    @cached_property
    def most_elements(self) -> Dim:
        return sym.upper_bound(sym.product(self.shape))

    @cached_property
    def largest_shape(self) -> Shape:
        """With device dims at their upper bounds."""
        return tuple(map(sym.upper_bound, self.shape))

    @cached_property
    def follows_state(self) -> bool:
        """For an input, such as a mask, that grows with the state. It is stored at its largest."""
        return self.shape != self.largest_shape

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(max(0, sym.evaluate(dim, sizes)) for dim in self.shape)

    def without_squeezed(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(shape) if n != 1 or axis not in self.squeezed)

    def largest_shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(max(0, sym.evaluate(dim, sizes)) for dim in self.largest_shape)


@dataclass(frozen=True)
class HostValue:
    """A symbol that stands for one element of an input."""

    symbol: Expr
    input: str
    position: int


@dataclass
class Signature:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    requirements: list[Requirement] = field(default_factory=list)
    host_values: list[HostValue] = field(default_factory=list)
    capacities: list[Expr] = field(default_factory=list)
    # The messages of checks that valid data can fail. Another import takes the opposite case.
    guesses: list[str] = field(default_factory=list)
    is_random: bool = False  # whether a run draws random numbers
    # If one of these is negative, some indices need 64 bits, and the plan has no kernel for that.
    index_limits: list[Dim] = field(default_factory=list)

    state: State = field(default_factory=State)  # its tensors are neither inputs nor outputs

    def guess_again(self, error: InputError, tried: Sequence[frozenset[str]]) -> frozenset[str]:
        """The guesses to refute next. Raises the error if none caused it, or both cases failed."""
        refuted = tried[-1] ^ {guess for guess in self.guesses if guess in str(error)}
        if refuted in tried:
            raise error
        return refuted

    def can_index(self, sizes: Sizes) -> bool:
        return all(sym.evaluate(limit, sizes) >= 0 for limit in self.index_limits)

    @cached_property
    def shape_symbols(self) -> list[Symbol]:
        symbols = sym.symbols_in(*(dim for spec in self.inputs for dim in spec.shape))
        return sorted(symbol for symbol in symbols if symbol.source is sym.Source.SHAPE)

    def typical_sizes(self) -> Sizes:
        """The sizes that the engine is tuned for."""
        others = sym.symbols_in(*self.capacities, *(value.symbol for value in self.host_values))
        others |= self.state.capacities
        return {symbol.key: symbol.hint for symbol in [*self.shape_symbols, *others]}

    def largest_sizes(self) -> Sizes:
        """The top of the profile, and the typical size of whatever has no top."""
        tops = {s.key: s.high for s in self.shape_symbols if isinstance(s.high, int)}
        return self.typical_sizes() | tops

    def zero_state(
        self, shapes: Mapping[str, Sequence[int]], typical: bool = False
    ) -> dict[str, np.ndarray]:
        """For inputs of these shapes: the first state, or else zeros of the typical length."""
        sizes = self.typical_sizes()
        for spec in self.inputs:
            sizes |= {str(dim): size for dim, size in zip(spec.shape, shapes.get(spec.name, ()))}
        arrays = {}
        for tensor, slot in zip(self.state.tensors, self.state.slots(sizes)):
            rows = 0
            if typical and tensor.length is not None:
                length = self.state.lengths[tensor.length].symbol
                most = sym.evaluate(sym.upper_bound(length), sizes)
                rows = max(0, min(sym.hint(length), most))
            arrays[tensor.input] = np.zeros(tensor.with_length(slot.shape, rows), slot.dtype)
        return arrays

    def solve(
        self, shapes: Mapping[str, Sequence[int]], read: Callable[[str], np.ndarray]
    ) -> Sizes:
        """Values for the host's symbols. `read` fetches a small integer input."""
        sizes: Sizes = {}
        first_use: dict[str, str] = {}
        for spec in self.inputs:
            _check_profile(spec, tuple(shapes[spec.name]))
            for axis, (dim, size) in enumerate(zip(spec.shape, shapes[spec.name])):
                atom = dim.atom if isinstance(dim, Expr) else None
                if isinstance(atom, Symbol) and atom.source is sym.Source.SHAPE:
                    sizes.setdefault(atom.key, int(size))
                    first_use.setdefault(atom.key, f'axis {axis} of "{spec.name}"')
        for spec in self.inputs:
            for axis, (dim, size) in enumerate(zip(spec.shape, shapes[spec.name])):
                if dim == spec.largest_shape[axis] and sym.evaluate(dim, sizes) != size:
                    sources = " and ".join(first_use[s.key] for s in sorted(sym.symbols_in(dim)))
                    raise AssumptionError(
                        f'input "{spec.name}" has shape {list(shapes[spec.name])}, but axis {axis} '
                        f"({dim}) should be {sym.evaluate(dim, sizes)}, going by {sources}"
                    )
        for value in self.host_values:
            sizes[str(value.symbol)] = int(read(value.input).flat[value.position])
        for requirement in self.requirements:
            left, right = (sym.evaluate(d, sizes) for d in (requirement.left, requirement.right))
            if left != right:
                given = {name: str(list(shape)) for name, shape in shapes.items()}
                given |= {v.input: f"= {read(v.input).tolist()}" for v in self.host_values}
                listed = ", ".join(f'"{name}" {what}' for name, what in given.items())
                symbols = sym.symbols_in(requirement.left, requirement.right)
                by_value = any(symbol.source is sym.Source.VALUE for symbol in symbols)
                error = InputError if by_value else AssumptionError
                sides = f"({requirement.left} and {requirement.right})"
                message = requirement.message.replace(sides, f"({left} and {right})")
                raise error(f"{abridged(message)}, with inputs {listed}")
        return sizes


def check_names(specs: Sequence[TensorSpec], given: Mapping[str, object], kind: str) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{kind}s must be a dict keyed by name, not {type(given).__name__}")
    names = [spec.name for spec in specs]
    problems = [f'unknown {kind} "{name}"' for name in given if name not in names]
    problems += [f'missing {kind} "{name}"' for name in names if name not in given]
    if problems:
        raise InputError(f"{', '.join(problems)}; the model's {kind}s are {names}")


def _check_profile(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    fixed = all(isinstance(dim, Expr) or dim == size for dim, size in zip(spec.shape, shape))
    if len(shape) == len(spec.shape) and spec.low is not None and spec.high is not None:
        inside = all(low <= size <= high for low, size, high in zip(spec.low, shape, spec.high))
        if not inside:
            limits = str(list(spec.low))
            if spec.low != spec.high:
                limits += f" to {list(spec.high)}"
            raise InputError(
                f'input "{spec.name}" has shape {list(shape)}, outside the engine\'s profile '
                f"({limits}). Build with shapes that cover it."
            )
    if len(shape) != len(spec.shape) or not fixed:
        raise InputError(
            f'input "{spec.name}" has shape {list(shape)}, but the engine takes {list(spec.shape)}'
        )
