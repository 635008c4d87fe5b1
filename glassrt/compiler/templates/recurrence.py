"""A whole recurrent layer in one launch. A program computes one tile of the states at one time.

Programs draw tickets, in the order of time, and wait only for smaller tickets. Those have started,
so nothing can deadlock, however few programs the GPU runs at once. The programs of the next few
times load their weights meanwhile, which leaves only the states on the critical path.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.types import register_type
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import KernelWriter, Scratch
from glassrt.compiler.fusion import Group
from glassrt.compiler.fusion.precision import Precision
from glassrt.compiler.templates.tensor_cores import dot_options, operand_tile
from glassrt.ir import Value
from glassrt.ir.ops.recurrence import Recurrence, UnitInputs
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index, Within, unravel

_MOST_ROWS = 32
_WEIGHTS_OF_A_VECTOR = 8192  # that its program holds in registers


@dataclass(frozen=True)
class RecurrenceTactic(Tactic):
    rows: int  # of the batch; one row needs no tensor cores
    lanes: int  # rows of the weights: units times gates
    depth: int  # of the sum; if that is all of it, the weights are loaded before the wait

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.lanes}x{self.depth}, {self.warps} warps"


class RecurrenceTemplate(Template):
    """No size may be the device's: a program that left after a fault would not count itself."""

    name = "recurrence"

    def __init__(self, group: Group, precision: Precision, hardware: Hardware) -> None:
        super().__init__(group, precision, hardware)
        assert isinstance(group.root.op, Recurrence)
        self.op = group.root.op
        self.operands = self.op.operands(group.root.inputs)
        self.dtype = precision.operand_type(group.root)
        self.steps, self.batch = group.shape[:2]
        self.directions, self.size = sym.fixed(group.shape[2:])
        self.gates = len(self.op.formula.inputs.products)
        self.gate_slots = power_of_two_above(self.gates)

    def tactics(self, sizes: Sizes) -> list[RecurrenceTactic]:
        batch, whole = size_at(self.batch, sizes), max(16, power_of_two_above(self.size))
        rows = min(max(16, power_of_two_above(batch)), _MOST_ROWS)
        found = []
        for height, lanes, warps in ((rows, 64, 4), (16, 32, 4), (rows, 64, 8), (16, 64, 4)):
            lanes = min(lanes, self.gate_slots * whole)
            depth = self._depth(height + lanes, whole)
            found.append(RecurrenceTactic(height, lanes, depth, warps=warps))
        lanes = min(_WEIGHTS_OF_A_VECTOR // whole, self.gate_slots * whole, 64)
        leads = batch <= 2 and (found[0].depth < whole or not self.hardware.tensor_cores)
        found.insert(0 if leads else 1 if batch <= 4 else 4, RecurrenceTactic(1, lanes, whole))
        return list(dict.fromkeys(found))

    def _depth(self, rows: int, whole: int) -> int:
        """The most for which both tiles fit into shared memory, and the code stays short."""
        most = {2: 1024, 4: 128}[self.dtype.itemsize] if self.hardware.tensor_cores else 32
        depth = min(whole, most)
        while rows * depth * self.dtype.itemsize > 0.9 * self.hardware.shared_bytes:
            depth //= 2
        return depth

    def trial_contents(self, sizes: Sizes) -> dict[Value, np.ndarray]:
        """Larger weights would blow up the rounding errors in which candidates differ."""
        weights, lengths = self.operands.weights, self.operands.lengths
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, sym.fixed(weights.shape))
        found = {weights: (noise / self.size**0.5).astype(self.precision.storage(weights))}
        if lengths is not None:
            steps, batch = size_at(self.steps, sizes), size_at(self.batch, sizes)
            found[lengths] = np.full(batch, steps, lengths.dtype)
        return found

    def write(self, kernel: TritonWriter, tactic: RecurrenceTactic) -> None:
        _RecurrenceWriter(self, kernel, tactic).write()

    def given(self, kernel: KernelWriter, index: Index) -> list[Element]:
        *outer, unit = index
        columns = (gate * self.size + unit for gate in range(self.gates))
        return [kernel.read(self.operands.given, (*outer, column)) for column in columns]

    def constants(self, kernel: KernelWriter, direction: Dim, unit: Dim) -> list[Element]:
        numbers = range(len(self.op.formula.inputs.constants))
        return [kernel.read(self.operands.constants, (direction, n, unit)) for n in numbers]

    def next_states(
        self, kernel: KernelWriter, inputs: UnitInputs[Element], live: Element | None
    ) -> tuple[Element, list[Element]]:
        """The layer's result, and the states. `live` says that the sequence has not ended."""
        for value, element in zip(self.op.formula.inputs.flat(), inputs.flat(), strict=True):
            kernel.inlined[value] = lambda _, element=element: element  # type: ignore[misc]
        new = [kernel.read(value, ()) for value in self.op.formula.outputs]
        if live is None:
            return new[0], new
        pairs = (new[0], kernel.literal(0, dtypes.FLOAT32)), *zip(new, inputs.states)
        result, *states = (kernel.call("where", dtypes.FLOAT32, live, *pair) for pair in pairs)
        return result, states


class _RecurrenceWriter:
    """The workspace has the states of two times: the first as it is multiplied, then all."""

    def __init__(
        self, template: RecurrenceTemplate, kernel: TritonWriter, tactic: RecurrenceTactic
    ) -> None:
        self.template, self.kernel, self.tactic = template, kernel, tactic
        self.units = tactic.lanes // template.gate_slots
        self.fields = len(template.operands.initial) + 1
        self.pitch = -(-template.size // 16) * 16

    def write(self) -> None:
        template, kernel, rows = self.template, self.kernel, self.tactic.rows
        kernel.load_early = kernel.load_vectors_early = False
        tiles = sym.ceildiv(template.batch, rows), sym.ceildiv(template.size, self.units)
        counts = template.steps + 1, template.directions, *tiles
        kernel.grid, self.at_once = sym.product(counts), sym.product(counts[1:])
        words = 2 * template.directions * (template.batch + rows) * self.fields * self.pitch
        kernel.extents.update([kernel.grid, words])
        self.workspace = kernel.pointer(Scratch("workspace", dtypes.FLOAT32, words))
        started = kernel.pointer(Scratch("counters", dtypes.INT32))
        self.ended = f"{started} + 32"  # in another line of the cache

        drawn = f'tl.atomic_add({started}, 1, sem="relaxed").to({kernel.index_type})'
        ticket = kernel.declare("ticket", Code(drawn, 0, kernel.depth), kernel.grid)
        self.step, self.direction, block, self.tile = unravel(ticket, counts)
        self.row = kernel.tile("row", block, rows, template.batch, axis=0)
        self.unit = kernel.tile("unit", self.tile, self.units, template.size, axis=1)
        with kernel.block(f"if ticket < {kernel.format(self.at_once).text}:"):
            index = self.direction, self.row, self.unit
            self._hand_over([kernel.read(state, index) for state in template.operands.initial])
        with kernel.block(f"if ticket >= {kernel.format(self.at_once).text}:"):
            self._advance()
        kernel.line("tl.debug_barrier()")
        last = kernel.format(kernel.grid - 1).text
        with kernel.block(f'if tl.atomic_add({self.ended}, 1, sem="acq_rel") == {last}:'):
            kernel.line(f"tl.store({started}, 0)")
            kernel.line(f"tl.store({self.ended}, 0)")

    def _advance(self) -> None:
        template, kernel, step = self.template, self.kernel, self.step
        back = self.direction if template.directions == 2 else int(template.op.backwards[0])
        when = kernel.format(step - 1 + back * (template.steps + 1 - 2 * step))
        time = kernel.declare("time", when._replace(depth=kernel.depth), template.steps)
        index = time, self.row, self.direction, self.unit
        given = template.given(kernel, index)
        constants = template.constants(kernel, self.direction, self.unit)
        live = None
        if template.operands.lengths is not None:
            length = kernel.read(template.operands.lengths, (0, self.row))
            live = kernel.call("less", dtypes.BOOL, kernel.integer(time), length)
        backwards = kernel.call("cast", dtypes.BOOL, kernel.integer(back))
        products, states = self._products_and_states()
        inputs = UnitInputs(backwards, products, given, constants, states)
        result, new = template.next_states(kernel, inputs, live)
        self._hand_over(new)
        kernel.store(template.group.root.output, index, result, self.row, self.unit)

    def _hand_over(self, states: Sequence[Element]) -> None:
        template, kernel, lanes = self.template, self.kernel, (self.row, self.unit)
        for field, state in enumerate([states[0], *states]):
            address, mask = self._place(field, self.step, self.unit)
            data = kernel.call("convert", self._type_of(field), state)
            kernel.line(f"tl.store({address}, {data.code}{mask})")
        kernel.watch_operand(template.operands.initial[0], states[0], *lanes)
        is_last = Within(self.step, template.steps, template.steps + 1)
        for final, state in zip(template.group.root.outputs[1:], states):
            kernel.store(final, (self.direction, *lanes), state, *lanes, when=[is_last])

    def _products_and_states(self) -> tuple[list[Element], list[Element]]:
        template, kernel, tactic = self.template, self.kernel, self.tactic
        whole = tactic.depth >= template.size
        if whole:
            k = kernel.tile("k", 0, tactic.depth, template.size, axis=1)
            self._load_weights(k)
        # No program ends before all of the time before it have, so one count serves all times.
        earlier = kernel.format(self.step * self.at_once).text
        with kernel.block(f'while tl.atomic_add({self.ended}, 0, sem="acquire") < {earlier}:'):
            kernel.line("pass")
        states = [self._received(field, self.unit) for field in range(1, self.fields)]
        if whole:
            kernel.line(f"total = {self._product(k)}")
        else:
            kernel.line(f"total = tl.zeros([{tactic.lanes}, {tactic.rows}], tl.float32)")
            with kernel.loop("part", sym.ceildiv(template.size, tactic.depth)) as part:
                k = kernel.tile("k", part, tactic.depth, template.size, axis=1)
                self._load_weights(k)
                kernel.line(f"total += {self._product(k)}")
        if template.gates == 1:
            kernel.line("gate0 = tl.trans(total)")
        else:
            shape = f"[{tactic.rows}, {self.units}, 2, 2]"
            kernel.line(f"even, odd = tl.split(tl.reshape(tl.trans(total), {shape}))")
            kernel.line("gate0, gate2 = tl.split(even)")
            kernel.line("gate1, gate3 = tl.split(odd)")
        return [Element(f"gate{n}", dtypes.FLOAT32, 0b11) for n in range(template.gates)], states

    def _load_weights(self, k: Dim) -> None:
        template, kernel, tactic, size = self.template, self.kernel, self.tactic, self.template.size
        lane = kernel.lanes("lane", tactic.lanes, axis=0)
        own, gate = unravel(lane, (self.units, template.gate_slots))
        unit = kernel.bounded("lane_unit", self.tile * self.units + own, size)
        inside = [Within(unit, 0, size), Within(k, 0, size), Within(gate, 0, template.gates)]
        index = self.direction, gate * size + unit, k
        weights = kernel.read(template.operands.weights, index, *inside)
        tile = operand_tile(kernel, weights, template.dtype, (tactic.lanes, tactic.depth), *inside)
        kernel.line(f"weights = {tile}")

    def _product(self, k: Dim) -> str:
        """Transposed, since tensor cores want the longer side as their rows."""
        template, state = self.template, self._received(0, k).code
        if self.tactic.rows == 1:
            return f"tl.sum(weights.to(tl.float32) * {state}.to(tl.float32), 1)[:, None]"
        options = dot_options(template.precision.mode_of(template.group.root), template.dtype)
        return f"tl.dot(weights, tl.trans({state}){options})"

    def _received(self, field: int, column: Dim) -> Element:
        address, mask = self._place(field, self.step + 1, column)
        load = f'tl.load({address}{mask}{", other=0" if mask else ""}, cache_modifier=".cg")'
        name = self.kernel.assign("v", Code(load, 0b11, self.kernel.depth)).text
        return Element(name, self._type_of(field), 0b11)

    def _type_of(self, field: int) -> DType:
        return dtypes.FLOAT32 if field else self.template.dtype

    def _place(self, field: int, step: Dim, column: Dim) -> tuple[str, str]:
        """An address in the workspace, and the argument that masks it."""
        template, kernel = self.template, self.kernel
        line = (sym.modulo(step, 2) * template.directions + self.direction) * template.batch
        offset = ((line + self.row) * self.fields + field) * self.pitch
        pointer = f"tl.pointer_type({register_type(self._type_of(field))})"
        start = f"({self.workspace} + ({kernel.format(offset).text})).to({pointer})"
        mask = kernel.all_of(kernel.bounds_of(self.row, column))
        return f"{start} + ({kernel.format(column).text})", f", mask={mask.text}" if mask else ""
