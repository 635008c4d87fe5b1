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
from glassrt.ir.graph import Length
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
    early = [*early, *_way_out(writer)]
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


def _way_out(writer: TritonWriter) -> list[str]:
    """After a fault, device dims may be too large for their buffers."""
    group, lengths = writer.group, [x for x in writer.device_dims if isinstance(x, Length)]
    needs_status = isinstance(group.root.op, DefineDim | WriteRow | Commit)
    needs_status |= any(map(relies_on_check, group.nodes))
    if not (needs_status or writer.device_dims):
        return []
    state = writer.pointer(STATE)
    if needs_status or writer.duty or len(lengths) < len(writer.device_dims):
        # If other programs may set the status meanwhile, all warps must still see the same.
        status = (
            f'tl.atomic_add({state}, 0, sem="relaxed")' if writer.faults else f"tl.load({state})"
        )
        return [f"if {status} != 0:", "    return"]
    # The state's gate never changes, so it needs no atomic, for which all programs would queue.
    return [f"if tl.load({state} + {writer.state.word_of(lengths[0].gate)}) == 0:", "    return"]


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
