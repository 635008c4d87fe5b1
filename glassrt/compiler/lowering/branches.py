"""Lets short steps that do not depend on each other run side by side.

Some steps always run alone. The others are dealt into a few lanes, each of which keeps list order.
A wait for another lane takes longer than one within a lane, so short branches stay in the first.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.fusion import Group
from glassrt.compiler.lowering.steps import PlanBuilder
from glassrt.ir.graph import on_device
from glassrt.plan.order import ancestry
from glassrt.plan.plan import KernelStep, Place, Plan, Step

_LANES = 4
# Times are in microseconds, and rates are what one multiprocessor does in one.
_LAUNCH = 2.0
_CROSSING = 0.7  # what a wait for another lane adds, as measured on an H200
_MULTIPLY_ADD_RATE = 2e6
_BYTE_RATE = 2e4
_FILLS_THE_CARD = 8.0  # a longer step gains nothing from company, which would only take memory


def plan_branches(builder: PlanBuilder) -> list[int]:
    """Sets the waits of the outermost steps, and gives each step's lane."""
    plan = builder.plan
    groups = {id(x.step): x.template.group for x in builder.open_steps}
    times = [_microseconds(step, builder.hardware) for step in plan.steps]
    alone = [
        time > _FILLS_THE_CARD or _needs_order(plan, step, groups.get(id(step)))
        for step, time in zip(plan.steps, times)
    ]
    if plan.resets_status:
        alone[0] = True
    lanes = [0] * len(plan.steps)
    for is_alone, run in itertools.groupby(range(len(alone)), alone.__getitem__):
        first, *rest = run
        if not is_alone and rest:
            after = ancestry(_hazards(plan.steps[first : rest[-1] + 1]))
            for part in _parts(after):
                span = slice(first + part.start, first + part.stop)
                lanes[span] = _branch(plan.steps, span, after[part, part], times[span])
    return lanes


def separate_counters(plan: Plan, lanes: Sequence[int]) -> None:
    """Gives the steps of each further lane a set of counters of their own."""
    shared = next(n for n, buffer in enumerate(plan.buffers) if buffer.place is Place.COUNTERS)
    sets = {0: shared}
    for step, lane in zip(plan.steps, lanes):
        variants = step.variants if lane and isinstance(step, KernelStep) else []
        for variant in (x for x in variants if shared in x.buffers):
            if lane not in sets:
                plan.buffers.append(dataclasses.replace(plan.buffers[shared], position=len(sets)))
                sets[lane] = len(plan.buffers) - 1
            buffers = {number: number for number in variant.buffers} | {shared: sets[lane]}
            kernels = range(len(plan.kernels))
            variant.launches = [x.renumbered(kernels, buffers) for x in variant.launches]


def _microseconds(step: Step, hardware: Hardware) -> float:
    if step.work is None:
        return _LAUNCH
    work = max(step.work.multiply_adds / _MULTIPLY_ADD_RATE, step.work.moved_bytes / _BYTE_RATE)
    return _LAUNCH + work / hardware.multiprocessors


def _needs_order(plan: Plan, step: Step, group: Group | None) -> bool:
    """Whether it depends on more than its tensors."""
    if group is None or not isinstance(step, KernelStep) or step.host_calls or step.commits:
        return True
    # A kernel with device dims leaves at once after a fault, so none may be reported while it runs.
    if on_device(*(symbol.expr for node in group.nodes for symbol in node.symbols)):
        return True
    draws = any(plan.buffers[n].place is Place.GENERATOR for x in step.variants for n in x.buffers)
    return draws or any(plan.buffers[n].place is Place.STATE for n in step.writes)


def _hazards(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier ones that write what it uses, or use what it writes."""
    writers: dict[int, list[int]] = defaultdict(list)
    users: dict[int, list[int]] = defaultdict(list)
    found = []
    for position, step in enumerate(steps):
        earlier = [*(writers[n] for n in step.reads), *(users[n] for n in step.writes)]
        found.append(sorted(set(itertools.chain(*earlier))))
        for number in step.reads:
            users[number].append(position)
        for number in step.writes:
            writers[number], users[number] = [position], [position]
    return found


def _parts(after: np.ndarray) -> list[slice]:
    """The shortest spans of which each step waits for all steps before the span."""
    # The first step that each does not wait for, which is itself at the latest.
    reach = np.minimum.accumulate(after.argmin(axis=1)[::-1])[::-1]
    starts = np.flatnonzero(reach == np.arange(len(after))).tolist()
    return [slice(a, b) for a, b in itertools.pairwise([*starts, len(after)]) if b - a > 1]


def _branch(steps: list[Step], span: slice, after: np.ndarray, times: list[float]) -> list[int]:
    """Sets the waits of one part, if that saves time."""
    lanes = _lanes(after, times)
    latest: dict[int, int] = {}
    waits = []
    for position, lane in enumerate(lanes):
        waits.append(
            [*np.flatnonzero(after[position]), *([latest[lane]] if lane in latest else [])]
        )
        latest[lane] = position
    ordered = ancestry(waits)
    waits = [np.flatnonzero(row & ~ordered[row].any(axis=0)).tolist() for row in ordered]
    if _duration(waits, lanes, times) >= sum(times):
        return [0] * len(lanes)
    before = _last_of(steps[: span.start])
    for step, own in zip(steps[span], waits):
        step.waits = [span.start + other for other in own] or before
    return lanes


def _last_of(steps: Sequence[Step]) -> list[int]:
    """Those that no other waits for."""
    last: list[int] = []
    awaited: set[int] = set()
    for position in reversed(range(len(steps))):
        if position not in awaited:
            last.insert(0, position)
        if (waits := steps[position].waits) is None:
            break
        awaited.update(waits)
    return last


def _lanes(after: np.ndarray, times: list[float]) -> list[int]:
    """Each lane takes the longest chain among the steps that are left."""
    lanes, left = [0] * len(times), np.ones(len(times), bool)
    for lane in range(_LANES):
        chain = _longest_chain(after, times, left)
        left[chain] = False
        for stretch in _stretches(after, chain):
            if sum(times[position] for position in stretch) > 2 * _CROSSING:
                for position in stretch:
                    lanes[position] = lane
    return lanes


def _longest_chain(after: np.ndarray, times: list[float], among: np.ndarray) -> list[int]:
    lengths = np.zeros(len(times))
    for position in np.flatnonzero(among):
        lengths[position] = times[position] + lengths[after[position]].max(initial=0)
    chain: list[int] = []
    while among.any():
        chain.insert(0, int(np.where(among, lengths, -1).argmax()))
        among = among & after[chain[0]]
    return chain


def _stretches(after: np.ndarray, chain: list[int]) -> list[list[int]]:
    """The chain, cut wherever a step outside it has to come in between."""
    stretches = [chain[:1]]
    for previous, position in itertools.pairwise(chain):
        if (after[position] & after[:, previous]).any():
            stretches.append([])
        stretches[-1].append(position)
    return stretches


def _duration(waits: list[list[int]], lanes: list[int], times: list[float]) -> float:
    """From the first lane and back to it."""
    ends: list[float] = []
    for own, lane, time in zip(waits, lanes, times):
        starts = (ends[other] + _CROSSING * (lanes[other] != lane) for other in own)
        ends.append(time + max(starts, default=_CROSSING * bool(lane)))
    return max(end + _CROSSING * bool(lane) for end, lane in zip(ends, lanes))
