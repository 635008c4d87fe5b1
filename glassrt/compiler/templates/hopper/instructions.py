"""Writes the functions around wgmma and TMA. Their operand lists cannot be C++ templates."""

from __future__ import annotations

import textwrap

from glassrt.support import dtypes
from glassrt.support.dtypes import DType

# The types of the sum and the operands, and the depth of one instruction.
_FORMS = {
    dtypes.FLOAT16: "k16.f32.f16.f16",
    dtypes.BFLOAT16: "k16.f32.bf16.bf16",
    dtypes.FLOAT8: "k32.f32.e4m3.e4m3",
    dtypes.INT8: "k32.s32.s8.s8",
}
OPERAND_TYPES = tuple(_FORMS)


def mma(name: str, columns: int, dtype: DType, from_registers: bool = False) -> str:
    """sums (+)= a b, for 64 rows and 32 bytes along k.

    With `a` in registers, b has a row for each k, as attention's values do.
    """
    count = columns // 2
    sum_type, constraint = ("int", "r") if dtype == dtypes.INT8 else ("float", "f")
    left = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a.descriptor())']
    a = f"{{{_numbered(count, 4)}}}" if from_registers else f"%{count}"
    b = count + len(left)
    signs = "" if dtype == dtypes.INT8 else ", 1, 1"
    transposed = "" if dtype.itemsize == 1 else ", 1" if from_registers else ", 0, 0"
    instruction = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}{_FORMS[dtype]} "
        f"{{{_numbered(0, count)}}}, {a}, %{b}, p{signs}{transposed}; }}"
    )
    parameters = f"{sum_type} (&sums)[{count}], {'const u32*' if from_registers else 'Matrix'} a"
    return _function(
        f"{name}({parameters}, Matrix b, int accumulate)",
        instruction,
        [f'"+{constraint}"(sums[{i}])' for i in range(count)],
        [*left, '"l"(b.descriptor())', '"r"(accumulate)'],
    )


def tma_load(name: str, rank: int, multicast: bool = False, im2col: bool = False) -> str:
    """Starts the copy of a box. A multicast fills the same place in both blocks of a cluster."""
    taps = rank - 2 if im2col else 0
    parameters = [f"int at{i}" for i in range(rank)] + [f"u16 tap{i}" for i in range(taps)]
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global"
    operands = f"[%0], [%1, {{{_numbered(3, rank)}}}], [%2]"
    if im2col:
        opcode, operands = f"{opcode}.im2col", f"{operands}, {{{_numbered(3 + rank, taps)}}}"
    opcode += ".mbarrier::complete_tx::bytes"
    if multicast:
        opcode, operands = f"{opcode}.multicast::cluster", f"{operands}, 3"
    inputs = ['"r"(to)', '"l"(&map)', '"r"(full.address)']
    inputs += [f'"r"(at{i})' for i in range(rank)] + [f'"h"(tap{i})' for i in range(taps)]
    return _function(
        f"{name}(u32 to, const TensorMap& map, Barrier full, {', '.join(parameters)})",
        f"{opcode} {operands};",
        [],
        inputs,
    )


def cluster_dims(blocks: int) -> str:
    return f"#define CLUSTER_DIMS {f'__cluster_dims__({blocks}, 1, 1)' if blocks > 1 else ''}"


def _numbered(first: int, count: int) -> str:
    return ", ".join(f"%{number}" for number in range(first, first + count))


def _function(signature: str, instruction: str, outputs: list[str], inputs: list[str]) -> str:
    lines = [f'"{line} "' for line in textwrap.wrap(instruction, 100, break_long_words=False)]
    for operands in (outputs, inputs, ['"memory"']):
        lines += textwrap.wrap(f": {', '.join(operands)}", 100, subsequent_indent="  ")
    body = textwrap.indent("\n".join(lines), "    ")
    return f"DEVICE void {signature} {{\n  asm volatile(\n{body});\n}}"
