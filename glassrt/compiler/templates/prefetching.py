"""Starts a product's weights on their way from memory while the previous kernel still runs."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.source import BEFORE_WAIT
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir import Value

LARGEST_PREFETCH = 24 << 20  # about half of L2


def prefetch(kernel: TritonWriter, weights: Value, hardware: Hardware) -> None:
    """The first programs share what is read first. A gated pair reads two halves side by side.

    A matrix-vector kernel does without: its short loads would queue behind the prefetch.
    """
    if weights.array is None or weights.size == 1 or not hardware.dependent_launch:
        return
    itemsize = kernel.precision.storage(weights).itemsize
    nbytes, programs = sym.hint(weights.size) * itemsize, hardware.multiprocessors
    gated = nbytes > LARGEST_PREFETCH and kernel.group.pair_distance == kernel.group.shape[-1]
    starts = [0, nbytes // 32 * 16] if gated else [0]
    total = min(nbytes, LARGEST_PREFETCH) // len(starts) // 16 * 16
    share = kernel.as_tensor(sym.ceildiv(total // 16, sym.minimum(kernel.grid, programs)) * 16).text
    kernel.line(
        f"first_byte = (tl.minimum(program, {programs}) * {share}).to(tl.int32)", BEFORE_WAIT
    )
    length = f"tl.minimum({share}, {total} - first_byte).to(tl.int32)"
    for start in starts:
        address = f"{kernel.pointer(weights)} + first_byte // {itemsize}"
        address += f" + {start // itemsize}" if start else ""
        kernel.line(f"prefetch({address}, {length})", BEFORE_WAIT)
