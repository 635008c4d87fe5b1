"""A plan, as JSON-ready data for people and tools."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from glassrt import symbolic as sym
from glassrt.plan.library_calls import library_call
from glassrt.plan.order import direct_waits
from glassrt.plan.plan import (
    CopyStep,
    IfStep,
    KernelLaunch,
    KernelStep,
    Launch,
    LoopStep,
    Plan,
    PluginInfo,
    Runs,
    Step,
    blocks_of,
    walk,
)
from glassrt.plan.signature import Sizes, TensorSpec
from glassrt.plan.work import Work
from glassrt.runtime.program import PlanProgram
from glassrt.tools.describe.nodes import describe_nodes
from glassrt.tools.describe.tensors import describe_tensors

_KINDS = {KernelStep: "kernel", CopyStep: "copy", IfStep: "if", LoopStep: "loop"}
BRANCHES = ("then", "else")
_NO_WORK = dict.fromkeys(Work.__dataclass_fields__)


def describe_tensor(spec: TensorSpec) -> dict[str, Any]:
    entry = {
        "name": spec.name,
        "dtype": spec.dtype.name,
        "shape": [dim if isinstance(dim, int) else str(dim) for dim in spec.shape],
        "opt": [sym.hint(dim) for dim in spec.shape],
    }
    if spec.order:
        entry["layout"] = "channels_last"
    if spec.low is not None and spec.high is not None:
        entry |= {"min": list(spec.low), "max": list(spec.high)}
    return entry


def describe_plan(program: PlanProgram) -> dict[str, Any]:
    plan, placement = program.plan, program.placement
    sizes = plan.signature.typical_sizes()
    parents = {
        id(child): step.name
        for step in walk(plan.steps)
        for block in step.blocks
        for child in block
    }
    steps = [_step(plan, step, sizes, parents.get(id(step))) for step in walk(plan.steps)]
    waits = {
        step.name: [block[position].name for position in own]
        for block in blocks_of(plan)
        for step, own in zip(block, direct_waits(block))
    }
    branches = {
        child.name: branch
        for step in walk(plan.steps)
        if isinstance(step, IfStep)
        for branch, block in zip(BRANCHES, step.blocks)
        for child in block
    }
    for step in steps:
        step["waits"], step["branch"] = waits[step["name"]], branches.get(step["name"])
        if placement and (windows := placement.streamed.get(step["name"])):
            step["slabs"] = len(windows.slabs)
    tensors = describe_tensors(plan, sizes, steps)
    return _launches(plan, program.has_conditional_nodes()) | {
        "arena_bytes": placement.gpu_bytes if placement else plan.arena_layout(sizes)[1],
        "weight_bytes": plan.weight_bytes,
        "steps": steps,
        "tensors": list(tensors.values()),
        "nodes": describe_nodes(plan.account, steps, tensors),
        "kernels": [
            {"name": k.name, "source": k.source, "warps": k.warps, "shared_bytes": k.shared_bytes}
            | {"language": k.language}
            for k in plan.kernels
        ],
        "memory_limit": program.memory_limit,
        "host_bytes": placement.host_bytes if placement else 0,
    }


def _launches(plan: Plan, conditional_nodes: bool) -> dict[str, Any]:
    """What an enqueue costs the host. A count is None if the data decides it."""
    deciding = [step.name for step in walk(plan.steps) if step.blocks and not conditional_nodes]
    extra = [f'"{name}": the host reads its condition, as the driver is old' for name in deciding]
    extra += [
        f'input "{name}": its elements are sizes, so a GPU array is read back before the launch'
        for name in dict.fromkeys(value.input for value in plan.signature.host_values)
    ]
    extra += [
        f"{fault.message.partition(': ')[0]}: the run is repeated if its size outgrows the room "
        f"kept for it, at first {sym.hint(fault.capacity)}"
        for fault in plan.faults
        if fault.capacity is not None
    ]
    libraries = [
        (step, call)
        for step in walk(plan.steps)
        if isinstance(step, KernelStep)
        for call in step.host_calls
        if call.code in (Runs.LIBRARY, Runs.PYTHON) or not call.capturable or not step.plugin
    ]
    waits = bool(deciding)
    for step, call in libraries:
        reason = f'"{step.name}": the host calls its library, between graph launches'
        if not call.capturable:
            reason, waits = f"{reason}, and waits before and after", True
        elif not any(step is outermost for outermost in plan.steps):
            reason, waits = f"{reason}, and reads the conditions around it", True
        extra.append(reason)
    return {
        "graph_launches": None if deciding or libraries else 1,
        "host_synchronizations": None if waits else 0,
        "extra_launches": list(dict.fromkeys(extra)),
    }


def _plugin(step: KernelStep, plugin: PluginInfo) -> dict[str, Any]:
    mark = {"cuda": "", None: ", unchecked"}.get(plugin.checked_on, ", unchecked on a GPU")
    return {
        "kind": "plugin",
        "tactic": f"{plugin.runs}: {plugin.format}{mark}",
        "plugin": {
            "op_type": plugin.op_type,
            "runs": plugin.runs,
            "format": plugin.format,
            "file": plugin.file,
            "checked": plugin.checked_on == "cuda",
            "checked_on": plugin.checked_on,
            "capturable": all(call.capturable for call in step.host_calls),
        },
        "variants": [
            {"tactic": f"launch {number}", "kernel": kernel, "guard": []}
            for number, kernel in enumerate(step.variants[0].kernels, 1)
        ],
        "launches": [_launch(launch) for launch in step.variants[0].launches],
    }


def _launch(launch: Launch) -> dict[str, Any]:
    if isinstance(launch, KernelLaunch):
        return {"kernel": launch.kernel}
    return {"call": str(library_call(launch.code) or f"the plugin's {launch.code} code")}


def _step(plan: Plan, step: Step, sizes: Sizes, parent: str | None) -> dict[str, Any]:
    kind = _KINDS[type(step)]
    entry = {
        "name": step.name,
        "kind": kind,
        "nodes": list(step.nodes),
        "tactic": kind,
        "place": "device",
        "inside": parent,
        "writes": [f"{plan.buffers[n].dtype}[{plan.buffers[n].count}]" for n in step.writes],
        **(dataclasses.asdict(step.work) if step.work else _NO_WORK),
    }
    if not isinstance(step, KernelStep):
        return entry
    entry["tried"] = [
        {"point": x.point, "tactic": x.tactic, "microseconds": x.microseconds, "failure": x.failure}
        | ({"sustained": x.sustained} if x.sustained else {})
        for x in step.trials
    ]
    if step.plugin:
        return entry | _plugin(step, step.plugin)
    typical = step.variant_for(sizes)
    # A call that leaves no work has no kernel, so that of the variant behind it is shown.
    launches = (x for variant in (typical, *step.variants) for x in variant.launches)
    first = next(launch for launch in launches if isinstance(launch, KernelLaunch))
    name = "library" if typical.calls_host else plan.kernels[first.kernel].name
    return entry | {
        "tactic": f"{name}: {typical.tactic}",
        "kernel": first.kernel,
        "grid": math.prod(sym.evaluate(dim, sizes) for dim in first.grid)
        if typical.launches
        else 0,
        "variants": [
            {"tactic": v.tactic, "kernel": kernel, "guard": [f"{dim} >= 0" for dim in v.guard]}
            for v in step.variants
            for kernel in v.kernels
        ],
        "launches": [_launch(launch) for launch in typical.launches],
        "fusion_stopped": list(step.stopped),
    }
