"""Fills the holes of recurrence.cu, which keeps a recurrent layer's weights in registers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.module import CudaModule, source_file
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.template import Sizes, Tactic, ceil_div, size_at
from glassrt.compiler.codegen.writer import Scratch, State
from glassrt.compiler.templates.recurrence import RecurrenceTemplate
from glassrt.ir.ops.recurrence import UnitInputs
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim

_PATIENCE = 200_000  # cycles for all blocks to start
_MOST_REGISTERS = 200  # for weights, states and sums


@dataclass(frozen=True)
class HopperRecurrenceTactic(Tactic):
    portable = False
    rows: int  # of the batch
    lanes: int  # rows of the weights: units times gates

    def __str__(self) -> str:
        return f"Hopper tile {self.rows}x{self.lanes}, {self.warps} warps"


class HopperRecurrence:
    tactic_type: ClassVar[type[Tactic]] = HopperRecurrenceTactic

    def __init__(self, template: RecurrenceTemplate) -> None:
        self.template = template

    def leads(self, sizes: Sizes) -> bool:
        return True

    def tactics(self, sizes: Sizes) -> list[HopperRecurrenceTactic]:
        template, found = self.template, []
        if template.dtype not in dtypes.HALVES:
            return []
        batch = size_at(template.batch, sizes)
        for rows, lanes, warps in itertools.product((8, 16, 32), (16, 32, 64, 128), (4, 8)):
            tactic = HopperRecurrenceTactic(rows, lanes, warps=warps)
            units, chunks = lanes // template.gate_slots, self._chunks(tactic)
            registers = (lanes + rows) * chunks // 2 + lanes * rows // 32
            fits = registers <= _MOST_REGISTERS and units % 8 == 0 and units * rows <= 32 * warps
            blocks = size_at(self._blocks(tactic), sizes)
            if fits and rows < max(16, 2 * batch) and blocks <= template.hardware.multiprocessors:
                # Cycles to receive the state from all blocks, to multiply, and to add up the sums.
                cycles = min(rows, batch) * template.size / 16 + 2 * blocks
                cycles += 128 * chunks + warps * lanes * rows / 64
                found.append((cycles, str(tactic), tactic))
        return [tactic for *_, tactic in sorted(found)]

    def _chunks(self, tactic: HopperRecurrenceTactic) -> int:
        """Of 32 elements of the state, for each warp."""
        return ceil_div(self.template.size, 32 * tactic.warps)

    def _blocks(self, tactic: HopperRecurrenceTactic) -> Dim:
        template = self.template
        tiles = ceil_div(template.size, tactic.lanes // template.gate_slots)
        return template.directions * tiles * sym.ceildiv(template.batch, tactic.rows)

    def candidate(self, tactic: HopperRecurrenceTactic, state: State) -> Candidate:
        template, inputs = self.template, self.template.op.formula.inputs
        writer, blocks = CudaWriter(template.group, template.precision, state), self._blocks(tactic)
        slot = template.directions * template.batch * ceil_div(template.size, 8) * 8
        halves = slot * (2 * len(inputs.states) + template.steps + 1)
        writer.pointer(Scratch("workspace", dtypes.INT32, sym.floordiv(halves, 2)))
        writer.pointer(Scratch("counters", dtypes.INT32))
        writer.extents.update([halves, (template.steps + 2) * blocks])
        writer.guard.append(template.hardware.multiprocessors - blocks)
        self._write_holes(writer)

        operand = writer.renderer.type_name(template.dtype)
        spelled = "f16" if template.dtype == dtypes.FLOAT16 else "bf16"
        module = CudaModule(
            template.name,
            source_file(__package__, "recurrence.cu"),
            [
                source_file(__package__, "hopper.cuh"),
                f'using Operand = {operand};\n#define OPERAND "{spelled}"',
            ],
            {
                "SIZE": template.size,
                "DIRECTIONS": template.directions,
                "REVERSED": template.op.backwards[0],
                "GATES": template.gates,
                "GATE_SLOTS": template.gate_slots,
                "STATES": len(inputs.states),
                "CONSTANTS": len(inputs.constants),
                "WARPS": tactic.warps,
                "LANE_BLOCKS": tactic.lanes // 16,
                "ROW_BLOCKS": tactic.rows // 8,
                "CHUNKS": self._chunks(tactic),
                "PATIENCE": _PATIENCE,
            },
            {"steps": template.steps, "batch": template.batch},
        )
        shared_bytes = 2 * tactic.warps * tactic.rows * (tactic.lanes + 4) * 4
        return module.candidate(writer, tactic, blocks, shared_bytes)

    def _write_holes(self, writer: CudaWriter) -> None:
        template, operands = self.template, self.template.operands
        size, inputs = template.size, template.op.formula.inputs
        extents = {"time": template.steps, "row": template.batch, "unit": size, "lane_unit": size}
        extents |= {"direction": template.directions, "gate": template.gates}

        def at(*names: str) -> tuple[Dim, ...]:
            return tuple(writer.variable(name, extents[name]) for name in names)

        def assign(array: str, elements: list[Element]) -> None:
            for number, element in enumerate(elements):
                writer.line(f"{array}[{number}] = float({element.code});")

        def held(array: str, count: int) -> list[Element]:
            return [Element(f"{array}[{number}]", dtypes.FLOAT32) for number in range(count)]

        states = held("states", len(inputs.states))
        with writer.hole("weights"):
            direction, gate, unit = at("direction", "gate", "lane_unit")
            with writer.vector("k", writer.variable("vector", ceil_div(size, 8)), 8, size) as k:
                weight = writer.read(operands.weights, (direction, gate * size + unit, k))
                inside = f"8 * vector + e < {size} ? " if size % 8 else ""
                writer.line(f"values[e] = {inside}float({weight.code}){' : 0' * bool(inside)};")
        with writer.hole("constants"):
            direction, row, unit = at("direction", "row", "unit")
            assign("constants", template.constants(writer, direction, unit))
            if operands.lengths is not None:
                writer.line(f"length = {writer.read(operands.lengths, (0, row)).code};")
        with writer.hole("initial"):
            index = at("direction", "row", "unit")
            assign("states", [writer.read(state, index) for state in operands.initial])
        with writer.hole("given"):
            assign("given", template.given(writer, at("time", "row", "direction", "unit")))
        with writer.hole("cell"):
            arrays = (held(name, len(getattr(inputs, name))) for name in UnitInputs._fields[1:])
            own = UnitInputs(Element("backwards", dtypes.BOOL), *arrays)
            live = None if operands.lengths is None else Element("(time < length)", dtypes.BOOL)
            result, new = template.next_states(writer, own, live)
            # All are computed before any is assigned, as one may be another's old value.
            kept = [writer.compute("float({0})", dtypes.FLOAT32, x) for x in (result, *new)]
            writer.line(f"result = {kept[0].code};")
            assign("states", kept[1:])
        with writer.hole("watch"):
            writer.watch_operand(operands.initial[0], states[0])
        log, *finals = template.group.root.outputs
        with writer.hole("result"):
            index = at("time", "row", "direction", "unit")
            writer.store(log, index, Element("result", dtypes.FLOAT32))
        with writer.hole("finals"):
            index = at("direction", "row", "unit")
            for final, element in zip(finals, states):
                writer.store(final, index, element)
