"""Computes a plugin's node with no GPU: by its reference, its library, or Triton's interpreter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import Operand, Plan, PluginStep, Runs, memory_order
from glassrt.plugins.errors import PluginError
from glassrt.plugins.use import Use, step_of
from glassrt.runtime.commands import Region, commands_for
from glassrt.runtime.device import bytes_at
from glassrt.runtime.placed import HostCode, Placed
from glassrt.support import dtypes
from glassrt.support.errors import InputError, notice


def host_way(use: Use, precision: str) -> Runs:
    """What the cpu target runs for the node."""
    if "reference" in use.plugin.functions:
        return Runs.REFERENCE
    if use.library_has(Runs.LIBRARY_HOST):
        return Runs.LIBRARY_HOST
    launches = "launch" in use.plugin.functions
    if launches and step_of(use.plan(use.formats(precision)[0])).runs == Runs.TRITON:
        return Runs.TRITON
    needed = "glassrt_plugin_compute in its library" if use.library else "a reference function"
    raise PluginError(f"{use.label}: to run with no GPU, the plugin needs {needed}")


def announce_host_way(use: Use, precision: str) -> None:
    if host_way(use, precision) is Runs.TRITON:
        notice(
            f"the plugin {use.plugin.op_type} has no reference, "
            "so the CPU interprets its kernels, slowly"
        )


def compute(
    use: Use,
    arrays: Sequence[np.ndarray],
    precision: str,
    on_narrowing: Callable[[np.ndarray], None] | None = None,
) -> list[np.ndarray]:
    """`use` has fixed sizes. `on_narrowing` sees each operand that the format takes in FP16."""
    runs = host_way(use, precision)
    if runs is Runs.REFERENCE:
        return by_reference(use, arrays)
    if runs is Runs.TRITON:
        plan = use.plan(use.formats(precision)[0])
    else:
        plan = use.plan(use.plugin.formats[0], runs)
    for (number, _), array in zip(operands_of(step_of(plan), "input"), arrays):
        if on_narrowing and plan.buffers[number].dtype == dtypes.FLOAT16:
            on_narrowing(array)
    return _run_here(use, plan, arrays)


def by_reference(use: Use, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`use` has fixed sizes. Half types go in and come out as float32."""
    if not any(tensor.size for tensor in use.outputs):
        return [np.zeros(sym.fixed(tensor.dims), tensor.dtype) for tensor in use.outputs]
    operands = [x.astype(dtypes.compute_type(x.dtype), copy=False).view() for x in arrays]
    for operand in operands:
        operand.flags.writeable = False
    remaining = iter(operands)
    with np.errstate(all="ignore"):
        given = [tensor and next(remaining) for tensor in use.inputs]
        returned = use.plugin.call("reference", given, use.attributes)
        results = returned if isinstance(returned, list | tuple) else [returned]
        shapes = [None if x is None else np.shape(x) for x in results]
        if shapes != [tensor.dims for tensor in use.outputs]:
            raise PluginError(
                f"{use.label}: the reference gave the shapes {shapes}, and the shape rule "
                f"{[tensor.dims for tensor in use.outputs]}"
            )
        return [
            np.asarray(x).astype(dtypes.compute_type(t.dtype)) for x, t in zip(results, use.outputs)
        ]


def reference_code(use: Use) -> HostCode:
    """For the emulator, which runs neither CUDA C++ nor a library's kernels."""

    def run(step: PluginStep, placed: Sequence[Placed | None], stream: int) -> None:
        views: dict[str, list[np.ndarray]] = {"input": [], "output": []}
        for operand, tensor in zip(step.operands, placed):
            if tensor is not None:
                nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
                flat = bytes_at(Region(tensor.address, nbytes)).view(tensor.dtype)
                views[operand.role].append(from_memory(flat, tensor.shape, operand.layout))
        fixed = use.at(views["input"], [view.shape for view in views["output"]])
        for view, result in zip(views["output"], by_reference(fixed, views["input"])):
            with np.errstate(over="ignore"):
                view[...] = result

    return run


def operands_of(step: PluginStep, role: str) -> list[tuple[int, Operand]]:
    """Those that the node has, each with its buffer."""
    return [(x.buffer, x) for x in step.operands if x.role == role and x.buffer is not None]


def to_memory(array: np.ndarray, dtype: dtypes.DType, operand: Operand) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtypes.is_integer(dtype) and dtype != array.dtype and (converted != array).any():
        raise InputError(f'"{operand.tensor}" has values that the plugin\'s {dtype} cannot hold')
    return np.asarray(converted.transpose(memory_order(operand.layout, array.ndim)), order="C")


def from_memory(stored: np.ndarray, shape: Sequence[int], layout: str) -> np.ndarray:
    """A view with the model's order of axes."""
    order = memory_order(layout, len(shape))
    return stored.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _run_here(use: Use, plan: Plan, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    from glassrt.targets.emulator import EmulatorDevice

    step, device = step_of(plan), EmulatorDevice()
    regions = [Region(device.allocate(b.nbytes({})), b.nbytes({})) for b in plan.buffers]
    for (number, operand), array in zip(operands_of(step, "input"), arrays):
        device.upload(
            regions[number].address, to_memory(array, plan.buffers[number].dtype, operand)
        )
    code = (
        {step.name: use.library.host_code(step.runs)}
        if use.library and step.needs_host_code
        else {}
    )
    functions = list(map(device.load, plan.kernels))
    device.execute(commands_for(plan, {}, regions.__getitem__, functions, 0, code))
    return [
        from_memory(
            bytes_at(regions[n]).copy().view(plan.buffers[n].dtype), sym.fixed(x.shape), x.layout
        )
        for n, x in operands_of(step, "output")
    ]
