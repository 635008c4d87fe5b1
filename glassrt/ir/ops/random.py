"""Random numbers, as a pure function of the seed, the node, the run, the trip and the position.

So a kernel may compute an element as often as it likes, and every target gets the same one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.apply import apply
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.philox import random_bits
from glassrt.ir.reader import Element, Reader
from glassrt.ir.scope import current_scope
from glassrt.plan.generator import GENERATOR_WORDS, OFFSET, RUNS, SEED
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, ravel

# The first bit, and how many. Half a step keeps the logarithm finite.
_RADIUS_BITS, _ANGLE_BITS = (32, 32), (0, 32)
_HALF_STEP = 2.0**-33
# The series of sin(pi x) / x. A library's sine, made for any angle, takes far longer to compile.
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6, -1, -1)]


@dataclass(frozen=True)
class NextRun(Op):
    """Gives the generator's words, and counts the run in them. It is a graph's first step."""

    name = "next_run"
    role = Role.OPAQUE
    foldable = False

    def infer(self) -> TensorType:
        return TensorType(dtypes.INT64, (GENERATOR_WORDS,))


@dataclass(frozen=True)
class Random(Op):
    """Uniform on [0, 1), or standard normal, in float32 or float64.

    Operands: the result of NextRun, then the trip's number in each enclosing loop.
    """

    role = Role.PULL
    shape: Shape
    dtype: DType
    normal: bool
    stream: int  # tells the node from all others
    seed_word: int

    @property
    def name(self) -> str:
        return "random_normal" if self.normal else "random_uniform"

    def infer(self, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self, words: np.ndarray, *trips: np.ndarray) -> np.ndarray:
        key, draw = words[self.seed_word] ^ np.int64(self.stream), words[RUNS]
        for trip in trips:
            draw = random_bits(~key, trip, draw)
        shape = sym.fixed(self.shape)
        bits = random_bits(key, np.arange(math.prod(shape)), draw).reshape(shape)

        def fraction(first: int, count: int) -> np.ndarray:
            return ((bits >> first) & ((1 << count) - 1)).astype(self.dtype) * 2.0**-count

        if not self.normal:
            return fraction(*self._uniform_bits)
        radius = np.sqrt(np.log(fraction(*_RADIUS_BITS) + _HALF_STEP) * -2)
        angle = fraction(*_ANGLE_BITS) - 0.5
        return radius * angle * np.polyval(np.array(_SINE, self.dtype), angle * angle)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        def integer(function: str, *operands: Element | int) -> Element:
            given = (reader.integer(x) if isinstance(x, int) else x for x in operands)
            return reader.call(function, dtypes.INT64, *given)

        def real(function: str, *operands: Element | float) -> Element:
            given = (
                x if isinstance(x, Element) else reader.literal(x, self.dtype) for x in operands
            )
            return reader.call(function, self.dtype, *given)

        words, *trips = node.inputs
        key = integer("xor", reader.read(words, (self.seed_word,)), self.stream)
        draw = reader.read(words, (RUNS,))
        for trip in trips:
            draw = integer("random_bits", integer("not", key), reader.read(trip, ()), draw)
        bits = integer("random_bits", key, reader.integer(ravel(index, self.shape)), draw)

        def fraction(first: int, count: int) -> Element:
            part = integer("and", integer("shift_right", bits, first), (1 << count) - 1)
            return real("mul", real("cast", part), 2.0**-count)

        if not self.normal:
            return fraction(*self._uniform_bits)
        # Box and Muller's transform.
        square = real("mul", real("log", real("add", fraction(*_RADIUS_BITS), _HALF_STEP)), -2)
        angle = real("sub", fraction(*_ANGLE_BITS), 0.5)
        series = reader.literal(_SINE[0], self.dtype)
        for weight in _SINE[1:]:
            series = real("add", real("mul", series, real("mul", angle, angle)), weight)
        return real("mul", real("mul", real("sqrt", square), angle), series)

    @property
    def _uniform_bits(self) -> tuple[int, int]:
        """The highest ones, as many as the type holds exactly."""
        count = np.finfo(self.dtype).nmant + 1
        return 64 - count, count


def start_generator() -> None:
    """Call it before a graph has any other op. It leaves nothing behind unless a node draws."""
    current_scope().draw = (apply(NextRun()),)


@contextmanager
def in_trip(number: Value) -> Iterator[None]:
    """Nodes that are made inside draw other numbers for each value of an int64 scalar."""
    scope = current_scope()
    outer, scope.draw = scope.draw, (*scope.draw, number)
    try:
        yield
    finally:
        scope.draw = outer


def random(shape: Sequence[Dim], dtype: DType, normal: bool, stream: int, seeded: bool) -> Value:
    """A `seeded` node has its seed in `stream`, and repeats even if its context is given none."""
    op = Random(tuple(shape), dtype, normal, stream, OFFSET if seeded else SEED)
    return apply(op, *current_scope().draw)
