"""Runs a template, and wraps what it wrote into a whole Triton module."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.source import AFTER_WAIT, BEFORE_WAIT, BODY
from glassrt.compiler.codegen.template import Tactic, Template
from glassrt.compiler.codegen.triton.helpers import helpers_for
from glassrt.compiler.codegen.triton.overflow import overflow_helpers
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import STATE, Duty, State
from glassrt.compiler.fusion.demand import relies_on_check
from glassrt.ir.ops.effects import DefineDim
from glassrt.ir.ops.loops import WriteRow
from glassrt.ir.ops.state import Commit
from glassrt.plan.plan import EARLY_STATUS, Argument, Kernel, TensorMap

_IMPORTS = {
    "libdevice.": "from triton.language.extra import libdevice",
    "gdc_wait": "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait",
}


def generate(
    template: Template, tactic: Tactic, state: State, wide: bool, sliced: bool = False
) -> Candidate:
    """A `sliced` kernel can be launched for any range of its tiles."""
    writer = TritonWriter(template.group, template.precision, state, wide, sliced)
    template.write(writer, tactic)
    _write_duty(writer)

    early, waited, body = (writer.blocks[depth].lines for depth in (BEFORE_WAIT, AFTER_WAIT, BODY))
    dependent_launch = template.hardware.dependent_launch
    if dependent_launch:
        early = ["gdc_launch_dependents()", *early, "gdc_wait()"]
    counts = writer.has_device_dims or any(map(relies_on_check, template.group.nodes))
    if counts or isinstance(template.group.root.op, DefineDim | WriteRow | Commit):
        # After a fault, device dims may be too large for their buffers.
        status = f"tl.load({writer.pointer(STATE)})"
        if writer.faults:  # other programs may set it meanwhile, and all warps must see the same
            status = f'tl.atomic_add({writer.pointer(STATE)}, 0, sem="relaxed")'
        early = [*early, f"if {status} != 0:", "    return"]
    if any("note_overflow(" in line for line in body):
        early = ["declare_overflow_flag()", *early]
    names = [*writer.pointers.values(), *writer.host_dims.values(), *writer.faults.values()]
    names += [*(["first_tile", "end_tile"] if sliced else []), *writer.descriptors.values()]
    lines = [f"def {template.name}({', '.join(names)}):"]
    lines += [f"    {line}" for line in (*early, *waited, *body)]
    main = "\n".join(lines)
    architecture = template.hardware.architecture
    known = helpers_for(architecture) | overflow_helpers(architecture)
    helpers = [text for name, text in known.items() if f"{name}(" in main]
    functions = [f"@triton.jit\n{text}" for text in (*helpers, *writer.helpers, main)]
    imports = [line for mark, line in _IMPORTS.items() if any(mark in f for f in functions)]
    header = "\n".join(["import triton", "import triton.language as tl", *imports])

    candidate = Candidate(tactic, wide=wide, tiles=writer.tiles)
    parameters = [writer.pointer_type(target) for target in writer.pointers]
    parameters += ["i64" if is_wide else "i32" for _, is_wide in writer.host_dims]
    arguments: list[Argument] = list(map(candidate.pointer, writer.pointers))
    arguments += [dim for dim, _ in writer.host_dims]
    parameters += ["i32"] * len(writer.faults)
    arguments += writer.faults
    if writer.tiles:
        writer.tiles.argument = len(arguments)
        parameters += ["i64" if wide else "i32"] * 2
        arguments += [0, writer.tiles.count]
    for descriptor in writer.descriptors:
        matrix, (rows, columns) = descriptor.matrix, descriptor.tile
        parameters.append(f"tensordesc<{descriptor.element}[{rows},{columns}]>")
        buffer, sizes = candidate.buffer(matrix.value), (matrix.rows, matrix.columns)
        arguments.append(TensorMap(buffer, matrix.offset, sizes, (matrix.stride, 1)))
    source = "\n\n\n".join([header, *functions]) + "\n"
    kernel = Kernel(
        template.name, source, parameters, tactic.warps, tactic.stages, dependent_launch
    )
    candidate.launch(kernel, (writer.grid,), arguments)
    candidate.guard = writer.guard_dims()
    candidate.only_size_guarded = all(sym.provably_le(0, sym.lower_bound(x)) for x in writer.guard)
    return candidate


def _write_duty(writer: TritonWriter) -> None:
    if writer.duty is None:
        return
    state, first = writer.pointer(STATE), "(tl.program_id(0) == 0)"
    if writer.duty is Duty.CLEAR:
        writer.line(f"tl.store({state}, 0, mask={first})", AFTER_WAIT)
        return
    writer.line(f"early = tl.load({state} + {EARLY_STATUS})", AFTER_WAIT)
    writer.line(f"relays = {first} & (early != 0)")
    writer.line(f'tl.atomic_max({state}, early, mask=relays, sem="relaxed")')
    writer.line(f"tl.store({state} + {EARLY_STATUS}, 0, mask=relays)")
