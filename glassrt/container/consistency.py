"""Checks that a stored plan's parts fit each other and the weights. It cannot judge the cubins."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sized

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan import recipes
from glassrt.plan.lazy_array import LazyArray
from glassrt.plan.library_calls import library_call
from glassrt.plan.plan import KernelLaunch, KernelStep, Place, Plan, Step, blocks_of, walk

# Above whatever folding can afford; see ir/allowance.py.
_BASE_ELEMENTS = 1 << 28
_GROWTH = 128


def check_plan(plan: Plan, weights: Mapping[str, np.ndarray]) -> None:
    """Raises ValueError, or whatever error a use of the plan would have met."""
    if not isinstance(plan, Plan):
        raise ValueError("its plan is missing")
    for step in walk(plan.steps):
        _check_step(plan, step)
    for block in blocks_of(plan):
        _check_waits(block)
    _check_buffers(plan)
    _check_weights(plan, weights)
    _check_dims(plan)
    nodes = plan.account.nodes if plan.account else []
    _check_numbers("node", (reader for node in nodes for reader in node.readers), nodes)


def _check_dims(plan: Plan) -> None:
    """Evaluating them finds a symbol that no input gives."""
    sizes = plan.signature.typical_sizes()
    plan.arena_layout(sizes)
    dims = [dim for buffer in plan.buffers for dim in (buffer.count, *(buffer.shape or ()))]
    for step in walk(plan.steps):
        for launch in step.variant_for(sizes).launches if isinstance(step, KernelStep) else ():
            dims += launch.grid if isinstance(launch, KernelLaunch) else ()
    for dim in dims:
        sym.evaluate(sym.upper_bound(dim), sizes)


def _check_numbers(kind: str, numbers: Iterable[int], among: Sized) -> None:
    for number in numbers:
        if not 0 <= number < len(among):
            raise ValueError(f"its plan refers to {kind} {number}, but has {len(among)}")


def _check_step(plan: Plan, step: Step) -> None:
    buffers = [*step.reads, *step.writes, *step.frees]
    if (condition := getattr(step, "condition", None)) is not None:
        buffers.append(condition)
    if isinstance(step, KernelStep):
        if not step.variants or step.variants[-1].guard:
            raise ValueError(f'step "{step.name}" has no variant for all sizes')
        for variant in step.variants:
            _check_numbers("kernel", variant.kernels, plan.kernels)
            accesses = variant.slicing.accesses if variant.slicing else ()
            buffers += [*variant.buffers, *(access.buffer for access in accesses)]
        if step.plugin:
            buffers += [x.buffer for x in step.plugin.operands if x.buffer is not None]
        elif step.variants[-1].calls_host or not step.variants[-1].launches:
            raise ValueError(f'step "{step.name}" has neither its kernels nor a plugin')
        elif not all(library_call(call.code) for call in step.host_calls):
            raise ValueError(f'step "{step.name}" calls host code, but has no plugin')
    _check_numbers("buffer", buffers, plan.buffers)


def _check_waits(steps: list[Step]) -> None:
    for position, step in enumerate(steps):
        if not all(0 <= other < position for other in step.waits or ()):
            raise ValueError(f'step "{step.name}" waits for a step that is not before it')


def _check_buffers(plan: Plan) -> None:
    _check_numbers("buffer", plan.arena_order, plan.buffers)
    lists: dict[Place, Sized] = {
        Place.INPUT: plan.signature.inputs,
        Place.OUTPUT: plan.signature.outputs,
        Place.WEIGHT: plan.weights,
        Place.COUNTERS: plan.buffers,  # each set has a buffer
        Place.KEPT: plan.signature.state.slots(plan.signature.typical_sizes()),
    }
    for place, among in lists.items():
        _check_numbers(place, (b.position for b in plan.buffers if b.place is place), among)


def _check_weights(plan: Plan, weights: Mapping[str, np.ndarray]) -> None:
    """Loading packs each weight, and copies the result to where its buffer lies."""
    buffers = {b.position: b for b in plan.buffers if b.place is Place.WEIGHT}
    most = _BASE_ELEMENTS + _GROWTH * sum(array.size for array in weights.values())
    for position, recipe in enumerate(plan.weights):
        if position not in buffers:
            raise ValueError(f"weight {position} has no buffer")
        made = recipes.pack(recipe, weights)
        _check_formulas(made, most)
        room = sym.evaluate(buffers[position].count, {}) * buffers[position].dtype.itemsize
        if made.nbytes != room:
            raise ValueError(f"weight {position} has {made.nbytes:,} bytes, its buffer {room:,}")


def _check_formulas(array: np.ndarray, most: int) -> None:
    """Tries each on one element of each operand, which shows a type or a setting that is wrong."""
    formulas: dict[int, LazyArray] = {}
    pending = [array]
    while pending:
        if isinstance(x := pending.pop(), LazyArray) and id(x) not in formulas:
            if x.size > most:
                raise ValueError(f"a weight's recipe would make an array of shape {list(x.shape)}")
            formulas[id(x)] = x
            pending += x.operands
    for formula in formulas.values():
        formula.try_on_zeros()
