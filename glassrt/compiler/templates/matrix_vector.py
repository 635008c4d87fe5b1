"""Products with only a few rows, as in decoding, where tensor cores would mostly multiply padding.

A program holds whole rows of the weights in registers. It loads them before its wait, so that only
the vector's load and one sum lie between the previous kernel's end and its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import Tactic, power_of_two_above
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.ir.ops.linear import Contraction, NormedMatMul
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within

MOST_VECTORS = 4  # each reads all of the weights again
_LARGEST_TILE = 1 << 14
# A tile's height against the usual one, and the weights that a thread holds.
_SHAPES = ((1, 32), (2, 128), (2, 32), (2, 64), (0.5, 32), (1, 16), (4, 64), (0.5, 16))


@dataclass(frozen=True)
class VectorTactic(Tactic):
    n: int
    k: int

    def __str__(self) -> str:
        return f"matrix-vector, tile {self.n}x{self.k}, {self.warps} warps"


def vector_tactics(n: int, k: int, hardware: Hardware) -> list[VectorTactic]:
    depth = min(power_of_two_above(k), NormedMatMul.LONGEST_ROW)
    share = power_of_two_above(n // (4 * hardware.multiprocessors))
    rows = max(1, 512 // depth, min(share, _LARGEST_TILE // (2 * depth)))
    found = []
    for scale, per_thread in _SHAPES:
        height = min(max(1, int(rows * scale)), power_of_two_above(n))
        if height * depth <= _LARGEST_TILE:
            warps = min(max(height * depth // (32 * per_thread), 1), 16)
            found.append(VectorTactic(height, depth, warps=warps))
    return list(dict.fromkeys(found))


def place_program(kernel: TritonWriter, group: Group, tactic: VectorTactic) -> tuple[Index, int]:
    """A program's batch, vector and columns or pairs of them, and how many of those it has."""
    assert isinstance(group.root.op, Contraction)
    p = group.root.op.product(*group.root.inputs)
    kernel.guard.append(MOST_VECTORS - sym.upper_bound(p.m))
    height = max(1, tactic.n // group.sides)
    extent = sym.floordiv(p.n, group.sides)
    batch, block, m = kernel.programs(p.batch, sym.ceildiv(extent, height), p.m)
    batch = kernel.bounded("batch", batch, p.batch) if p.batch != 1 else 0
    m = kernel.bounded("m", m, p.m) if p.m != 1 else 0
    kernel.begin_vector(m)
    return (batch, m, kernel.tile("n", block, height, extent, axis=0)), height


def write_matrix_vector(
    kernel: TritonWriter, group: Group, tactic: VectorTactic, operand_type: DType
) -> None:
    op, (a, b) = group.root.op, group.root.inputs
    assert isinstance(op, Contraction)
    p = op.product(a, b)
    (batch, m, n), height = place_program(kernel, group, tactic)
    extent = sym.floordiv(p.n, group.sides)
    columns = [group.column_at(n, side) for side in range(group.sides)]

    def widened(element: Element, rows: int, inside: Within, rounded: bool = True) -> str:
        element = kernel.masked(element, 0, inside)
        element = kernel.call("convert", operand_type, element) if rounded else element
        return kernel.filled(kernel.call("convert", dtypes.FLOAT32, element), rows, tactic.k)

    def products(part: Dim) -> list[str]:
        k = kernel.tile("k", part, tactic.k, p.k, axis=1)
        inside = Within(k, 0, p.k)
        weights = [
            op.right(kernel, a, b, (batch, c, k), Within(n, 0, extent), inside) for c in columns
        ]
        vector = op.left(kernel, a, b, (batch, m, k), Within(m, 0, p.m), inside)
        kernel.line(f"vector = {widened(vector, 1, inside, not isinstance(op, NormedMatMul))}")
        if isinstance(op, NormedMatMul):
            _normalize(kernel, op, inside)
        return [f"{widened(side, height, inside)} * vector" for side in weights]

    names = ["products", "partners"][: group.sides]
    if sym.span(p.k)[1] <= tactic.k:
        for name, code in zip(names, products(0)):
            kernel.line(f"{name} = {code}")
    else:
        for name in names:
            kernel.line(f"{name} = tl.zeros([{height}, {tactic.k}], tl.float32)")
        with kernel.loop("step", sym.ceildiv(p.k, tactic.k)) as step:
            for name, code in zip(names, products(step)):
                kernel.line(f"{name} += {code}")
    totals = ["total", "partner"][: group.sides]
    gain = " * gain" if isinstance(op, NormedMatMul) else ""
    for total, name in zip(totals, names):
        kernel.line(f"{total} = tl.sum({name}, 1)[:, None]{gain}")

    kernel.move_to(op.result_index(a, b, (batch, m, n)))
    kernel.provide(*(Element(total, dtypes.FLOAT32, 0b01) for total in totals))
    kernel.store_members(group.stores, batch, m, n)


def _normalize(kernel: TritonWriter, op: NormedMatMul, inside: Within) -> None:
    """Centres the vector. Its gain can wait until after the sum."""
    length = inside.high
    if op.center:
        centered = Element(
            f"(vector - tl.sum(vector, 1)[:, None] / {length})", dtypes.FLOAT32, 0b10
        )
        kernel.line(f"vector = {kernel.masked(centered, 0, inside).code}")
    kernel.line(f"variance = tl.sum(vector * vector, 1)[:, None] / {length}")
    kernel.line(f"gain = tl.rsqrt(variance + {op.epsilon!r})")
