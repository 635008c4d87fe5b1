"""A vector times packed weights. As in matrix_vector.py, a program holds whole rows of them.

A word's fields are summed before its block's scale is applied, and everything is summed in FP32.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.template import power_of_two_above
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.fusion import Group
from glassrt.compiler.templates.matrix_vector import VectorTactic, place_program
from glassrt.compiler.templates.packed_tiles import PackedColumns, times_gains, work_type
from glassrt.ir.ops.linear import Contraction, NormedMatMul
from glassrt.ir.ops.packed import LONGEST_RUN, Packed, Unpack
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, unravel

_MOST_WARPS = 16


def packed_vector_tactics(n: int, op: Unpack, hardware: Hardware) -> list[VectorTactic]:
    """A thread takes 16 bytes from each of several rows, which share its part of the vector."""
    per_warp = 32 * LONGEST_RUN * op.fields
    depth = min(max(power_of_two_above(op.length), op.run * op.fields), _MOST_WARPS * per_warp)
    depth = max(depth, min(power_of_two_above(op.length), NormedMatMul.LONGEST_ROW))
    side_by_side = max(1, per_warp // depth)  # rows in one warp
    best = min(8, power_of_two_above(n // (4 * side_by_side * hardware.multiprocessors)))
    found = []
    for rows, teams in ((best, 1), (best // 2, 1), (2 * best, 1), (best, 2), (best // 4, 1)):
        height = min(max(1, rows) * side_by_side * teams, power_of_two_above(n))
        warps = min(max(1, depth // per_warp) * teams, _MOST_WARPS)
        found.append(VectorTactic(height, depth, warps=warps))
    return list(dict.fromkeys(found))


def write_packed_vector(
    kernel: TritonWriter, group: Group, tactic: VectorTactic, operand_type: DType
) -> None:
    op, (a, b) = group.root.op, group.root.inputs
    assert isinstance(op, Contraction) and isinstance(b.op, Unpack)
    packed, wide = Packed(*b.inputs), dtypes.FLOAT32
    (batch, m, n), height = place_program(kernel, group, tactic)
    lead = unravel(batch, b.shape[:-2])
    rows = [(*lead, group.column_at(n, side)) for side in range(group.sides)]
    width, fields = tactic.k // b.op.fields, range(b.op.fields)

    def products(part: Dim) -> list[str]:
        columns = PackedColumns(kernel, b, part, width)
        positions, vectors = columns.positions(), []
        for k, inside in positions:
            x = kernel.masked(op.left(kernel, a, b, (batch, m, k), *inside), 0, *inside)
            x = x if isinstance(op, NormedMatMul) else kernel.call("convert", operand_type, x)
            vectors.append(
                Element(kernel.filled(kernel.call("convert", wide, x), 1, width), wide, 0b10)
            )
        if isinstance(op, NormedMatMul):
            vectors = _normalized(kernel, op, vectors, [inside for _, inside in positions])
        for field, (k, inside) in zip(fields, positions):
            at = (*lead, 0, k)
            vectors[field] = times_gains(kernel, vectors[field], packed.column_gains, at, *inside)
        sums = []
        for row in rows:
            steps = columns.steps(
                row, height, work_type(kernel.precision, operand_type, packed.zeros)
            )
            terms = " + ".join(
                f"{tile}.to(tl.float32) * {x.code}" for tile, x in zip(steps, vectors)
            )
            sums.append(columns.scaled(f"({terms})", row, height, wide))
        return sums

    names = ["products", "partners"][: group.sides]
    if b.op.length <= tactic.k:
        for name, code in zip(names, products(0)):
            kernel.line(f"{name} = {code}")
    else:
        for name in names:
            kernel.line(f"{name} = tl.zeros([{height}, {width}], tl.float32)")
        with kernel.loop("step", sym.ceildiv(b.op.length, tactic.k)) as step:
            for name, code in zip(names, products(step)):
                kernel.line(f"{name} += {code}")
    totals = []
    gain = " * gain" if isinstance(op, NormedMatMul) else ""
    for total, name, row in zip(("total", "partner"), names, rows):
        kernel.line(f"{total} = tl.sum({name}, 1)[:, None]{gain}")
        totals.append(times_gains(kernel, Element(total, wide, 0b01), packed.row_gains, (*row, 0)))

    kernel.move_to(op.result_index(a, b, (batch, m, n)))
    kernel.provide(*totals)
    kernel.store_members(group.stores, batch, m, n)


def _normalized(
    kernel: TritonWriter, op: NormedMatMul, parts: list[Element], inside: list[list[Within]]
) -> list[Element]:
    """Centres the vector. Its gain can wait until after the sum."""
    length = kernel.group.root.inputs[0].shape[-1]
    if op.center:
        kernel.line(f"mean = tl.sum({' + '.join(x.code for x in parts)}, 1)[:, None] / {length}")
        mean = Element("mean", dtypes.FLOAT32)
        centered = (kernel.call("sub", dtypes.FLOAT32, x, mean) for x in parts)
        parts = [kernel.masked(x, 0, *when) for x, when in zip(centered, inside)]
    squares = " + ".join(f"{x.code} * {x.code}" for x in parts)
    kernel.line(f"gain = tl.rsqrt(tl.sum({squares}, 1)[:, None] / {length} + {op.epsilon!r})")
    return parts
