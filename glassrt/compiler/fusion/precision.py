"""Chooses where FP32 values become 16-bit.

Kernels always compute in FP32. Lower precision only changes what is stored between kernels and
what tensor cores multiply, so nothing can overflow inside a fused norm, softmax or mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from glassrt.compiler.fusion.bounds import Bounds
from glassrt.compiler.fusion.predictors import exact_predictors
from glassrt.compiler.fusion.ranges import (
    Range,
    Ranges,
    is_exact,
    mask_operands,
    matrix_operands,
    name_of,
    subgraph_operands,
)
from glassrt.ir import Graph, Node, Role, Value
from glassrt.ir.graph import on_device
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.control import While
from glassrt.ir.ops.elementwise import COMPARISONS, Cast, Copy, is_function
from glassrt.ir.ops.external import ExternalCall
from glassrt.ir.ops.linear import SUM_TYPES, MatMul
from glassrt.ir.ops.quantized import Quantize
from glassrt.ir.ops.recurrence import Recurrence
from glassrt.ir.ops.reductions import Reduce, Softmax
from glassrt.ir.ops.sampling import Sample
from glassrt.ir.ops.sorting import MergeRuns
from glassrt.ir.ops.state import Commit, ReadState, WriteRows, buffer_of
from glassrt.ir.ops.suppression import Suppress
from glassrt.plan.precisions import FP16_MAX, HALF_TYPES, Precisions
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.slabs import any_in

_SMALLEST_HALF_TABLE = 1 << 14  # biases and norm gains stay FP32: they cost nothing
_NEED_EXACT_OPERANDS = ("floor", "ceil", "round", "sin", "cos", "tan", "mod", "fmod")


class Precision:
    def __init__(
        self, graph: Graph, choices: Precisions, outer: tuple[Precision, Node] | None = None
    ) -> None:
        """For a subgraph, `outer` is the enclosing graph's choices, and the node that owns it."""
        self.choices = choices
        self.mode, self.half = choices.default, choices.half
        self._graph = graph
        self._is_loop_body = outer is not None and isinstance(outer[1].op, While)
        self._storage: dict[Value, DType] = {}
        self._predictors: set[Node] = set()
        if self.half is not None:
            inside = outer is not None and outer[1] in outer[0]._predictors
            self._predictors = set(graph.nodes) if inside else exact_predictors(graph)
        if outer is not None:
            types = map(outer[0].storage, subgraph_operands(outer[1]))
            self._storage.update(zip(graph.inputs, types, strict=True))
        if self.half is not None:
            self._ranges: Ranges = outer[0]._ranges if outer else Ranges(graph, choices)
            halves = _with_their_state(self._half_values(), graph)
            self._storage.update(dict.fromkeys(halves, self.half))

        self._storage.update(dict.fromkeys(self._widened_weights(), dtypes.FLOAT16))

    def storage(self, value: Value) -> DType:
        return self._storage.get(value, value.dtype)

    def operand_type(self, anchor: Node) -> DType:
        """What an anchor's tensor cores multiply, but for an attention's operands in 8 bits."""
        if self.half is None or _own_type(anchor) != dtypes.FLOAT32:
            return _own_type(anchor)
        if self._is_asked_to_be_half(anchor):
            return self.half
        floats = (x for x in matrix_operands(anchor) if x.dtype not in SUM_TYPES)
        outgrown = any(map(self._ranges.is_outgrown, floats))
        outgrown |= self.choices.widens_operands(name_of(anchor))
        wide = outgrown or self._ranges.of_operands(anchor) >= Range.WIDE
        wide |= anchor in self._predictors
        return dtypes.FLOAT32 if wide or self._is_asked_to_be_wide(anchor) else self.half

    def multiplied_as(self, anchor: Node, operand: Value) -> DType:
        return operand.dtype if operand.dtype in SUM_TYPES else self.operand_type(anchor)

    def mode_of(self, anchor: Node) -> str:
        """The mode that an anchor multiplies in. TF32 has no more digits than FP16."""
        kept_wide = self.half is not None and self._ranges.of_operands(anchor) is Range.WIDE
        if not self.choices.override_for(anchor.origins or ()):
            kept_wide |= anchor in self._predictors
        return "fp32" if kept_wide or is_exact(anchor) else self.choices.of(anchor.origins or ())

    def chooses_half_storage(self, value: Value) -> bool:
        """Whether it is narrowed by the builder's choice, not by the model's or the user's."""
        narrowed = self.storage(value) != value.dtype
        asked = self._is_asked_to_be_half(value.node) or value in self._operands_asked_to_be_half
        return narrowed and not asked

    def chooses_half_operands(self, anchor: Node) -> bool:
        narrowed = self.operand_type(anchor) != _own_type(anchor)
        return narrowed and not self._is_asked_to_be_half(anchor)

    def converts_for_plugin(self, node: Node) -> bool:
        narrows = node.op == Cast(dtypes.FLOAT16) and node.inputs[0].dtype == dtypes.FLOAT32
        return narrows and name_of(node) in self._plugins and not self._is_asked_to_be_half(node)

    def surely_fits(self, value: Value) -> bool:
        """In FP16, with room for the rounding errors on the way."""
        return self._bounds[value].reach <= FP16_MAX / 2

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._graph)

    @cached_property
    def _plugins(self) -> set[str]:
        return {name_of(node) for node in self._graph.nodes if isinstance(node.op, ExternalCall)}

    @cached_property
    def _operands_asked_to_be_half(self) -> set[Value]:
        _, only_multiplied = self._multiplied_values(
            lambda node: self._multiplies_halves(node) and self._is_asked_to_be_half(node)
        )
        return only_multiplied

    def _is_asked_to_be_half(self, node: Node) -> bool:
        return self.choices.override_for(node.origins or ()) in ("fp16", "bf16")

    def _is_asked_to_be_wide(self, node: Node) -> bool:
        return self.choices.of(node.origins or ()) not in HALF_TYPES

    def _half_values(self) -> list[Value]:
        graph = self._graph
        multiplied, only_multiplied = self._multiplied_values(self._multiplies_halves)
        exact = self._fixed_values() | self._sensitive_values() | self._values_asked_for()
        exact |= self._accumulated_values() | self._measured_scales()
        sampled = {x for n in graph.nodes if isinstance(n.op, Sample) for x in n.inputs[2:]}
        halves = []
        rounded: set[Value] = set()  # downstream of tensor cores, so no longer exact anyway
        for node in graph.nodes:
            value = node.output
            if self._rounds(node) or not rounded.isdisjoint(node.inputs):
                rounded.update(node.outputs)
            if value.dtype != dtypes.FLOAT32 or value in exact:
                continue
            if self._is_asked_to_be_half(node):
                worthwhile = True
            elif node in self._predictors:
                worthwhile = False
            elif self._ranges[value] is Range.ORDINARY and not self._ranges.is_outgrown(value):
                table = value.array is not None and value.array.size >= _SMALLEST_HALF_TABLE
                worthwhile = value in multiplied or value in rounded or table or value in sampled
            else:
                worthwhile = value in only_multiplied
            if worthwhile:
                halves.append(value)
        return halves

    def _widened_weights(self) -> list[Value]:
        """An exporter may promote some products of an FP16 model, and their weights with them."""
        products = [node for node in self._graph.nodes if isinstance(node.op, MatMul)]
        if all(node.inputs[1].dtype != dtypes.FLOAT16 for node in products):
            return []
        weights = {node.inputs[1] for node in products if self.operand_type(node) == dtypes.FLOAT32}
        return [
            x
            for x in weights - self._fixed_values()
            if x.array is not None
            and x.array.size >= _SMALLEST_HALF_TABLE
            and not any_in(x.array, _changes_in_fp16)
        ]

    def _rounds(self, node: Node) -> bool:
        return node.op.role is Role.ANCHOR and self.operand_type(node).itemsize <= 2

    def _multiplies_halves(self, node: Node) -> bool:
        return node.op.role is Role.ANCHOR and self.operand_type(node) in dtypes.HALVES

    def _multiplied_values(self, by: Callable[[Node], bool]) -> tuple[set[Value], set[Value]]:
        """Those that tensor cores round, through views, and those that nothing else reads."""
        multiplied: set[Value] = set()
        otherwise_read = set(self._graph.outputs + self._graph.effects)
        for node in reversed(self._graph.nodes):
            others = node.inputs
            if by(node):
                multiplied.update(matrix_operands(node))
                others = tuple(x for x in others if x not in matrix_operands(node))
                others += mask_operands(node)
            elif _only_moves(node) and node.output in multiplied:
                multiplied.update(node.inputs)
                others = others if node.output in otherwise_read else ()
            otherwise_read.update(others)
        return multiplied, multiplied - otherwise_read

    def _fixed_values(self) -> set[Value]:
        """Those whose buffers are shared with the caller, a subgraph, a plugin or another value."""
        fixed = set(self._graph.outputs + self._graph.inputs)
        for node in self._graph.nodes:
            if node.op.role is Role.OPAQUE and not isinstance(node.op, Recurrence):
                owned = len(node.outputs) if isinstance(node.op, While) else node.op.in_place
                fixed.update(node.outputs + node.inputs[:owned])
            if isinstance(node.op, ExternalCall | Commit):
                fixed.update(node.inputs)
        return fixed

    def _values_asked_for(self) -> set[Value]:
        """The operands and results of the nodes that are to run in FP32."""
        nodes = [n for n in self._graph.nodes if n.inputs and self._is_asked_to_be_wide(n)]
        operands = self._feeding((x for node in nodes for x in node.inputs), through=_only_moves)
        return operands | {value for node in nodes for value in node.outputs}

    def _sensitive_values(self) -> set[Value]:
        """Positions and angles, where rounding would show, and scores with a mask added."""
        positions = self._feeding(
            (x for node in self._graph.nodes for x in _exact_operands(node)),
            through=lambda node: node.op.role not in (Role.ANCHOR, Role.ROW) or _picks(node),
        )
        # A mask that the caller gives may hold the lowest float, and nothing here says so.
        scores = self._feeding(
            (x for node in self._graph.nodes for x in _scores_read_by(node)),
            through=lambda node: node.op.role in (Role.VIEW, Role.POINTWISE),
        )
        masked: set[Value] = set()
        for node in self._graph.nodes:
            if node.output in scores and (_adds_mask(node) or not masked.isdisjoint(node.inputs)):
                masked.add(node.output)
        return positions | masked

    def _measured_scales(self) -> set[Value]:
        """Scales from the data's range. Times a weight's scale, they are too small for FP16."""
        nodes = self._graph.nodes
        scales = (node.inputs[1] for node in nodes if isinstance(node.op, Quantize))
        found = self._feeding((x for x in scales if x.array is None), through=_only_moves)
        for node in nodes if found else ():
            given = [x for x in node.inputs if x.array is None]
            spreads = _only_moves(node) or is_function(node.output, "mul")
            if spreads and given and found.issuperset(given):
                found.add(node.output)
        return found

    def _accumulated_values(self) -> set[Value]:
        """A loop's state on its way through a trip. Rounding it would add up over the trips."""
        graph = self._graph
        found: set[Value] = set()
        for old, new in zip(graph.inputs, graph.outputs) if self._is_loop_body else ():
            feeding = self._feeding([new], through=lambda node: node.op.role is Role.POINTWISE)
            state = {old}
            for node in graph.nodes:
                if node.output in feeding and node.op.role is Role.POINTWISE:
                    state.update(() if state.isdisjoint(node.inputs) else node.outputs)
            found |= state
        return found

    def _feeding(self, values: Iterable[Value], through: Callable[[Node], bool]) -> set[Value]:
        found = set(values)
        for node in reversed(self._graph.nodes):
            if node.output in found and through(node):
                found.update(node.inputs)
        return found


def _own_type(anchor: Node) -> DType:
    return anchor.inputs[2 if isinstance(anchor.op, Attention) else 0].dtype


def _with_their_state(halves: list[Value], graph: Graph) -> set[Value]:
    """A kept tensor and the rows written into it have one type. Only one that grows is narrowed."""
    found = set(halves)
    writes: dict[Value, list[Value]] = {}
    for value in (x for x in graph.effects if isinstance(x.op, WriteRows)):
        writes.setdefault(buffer_of(value), []).append(value)
    for kept, rows in writes.items():
        readers = (node for node in graph.users[kept] if isinstance(node.op, ReadState))
        if found.issuperset(rows) and any(on_device(*node.output.shape) for node in readers):
            found.add(kept)
        else:
            found.difference_update(rows)
    return found


def _changes_in_fp16(numbers: np.ndarray) -> np.ndarray:
    return numbers.clip(-FP16_MAX, FP16_MAX).astype(dtypes.FLOAT16) != numbers


def _only_moves(node: Node) -> bool:
    return node.op.role is Role.VIEW or isinstance(node.op, Copy)


def _picks(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.kind in ("max", "min")


def _exact_operands(node: Node) -> tuple[Value, ...]:
    if isinstance(node.op, Sample):
        return node.inputs[:1]
    return node.inputs if _needs_exact_operands(node) else ()


def _needs_exact_operands(node: Node) -> bool:
    if is_function(node.output, *COMPARISONS):
        # As in x == max(x): a stored side would be rounded, and one computed again would not.
        return all(x.array is None for x in node.inputs)
    to_integer = isinstance(node.op, Cast) and dtypes.is_integer(node.output.dtype)
    ranks = isinstance(node.op, MergeRuns | Suppress)  # rounding would make false ties
    return to_integer or ranks or is_exact(node) or is_function(node.output, *_NEED_EXACT_OPERANDS)


def _scores_read_by(node: Node) -> tuple[Value, ...]:
    if node.op.role is Role.ANCHOR:
        return mask_operands(node)
    # A row's maximum is how LogSoftmax and LogSumExp begin.
    peak = _picks(node) and node.op.role is Role.ROW
    return node.inputs if peak or isinstance(node.op, Softmax) else ()


def _adds_mask(node: Node) -> bool:
    """Unlike a bias, a mask is not a constant."""
    return is_function(node.output, "add", "sub", "where") and (
        sum(x.array is None and dtypes.is_float(x.dtype) for x in node.inputs) > 1
    )
