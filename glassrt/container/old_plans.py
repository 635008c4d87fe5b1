"""Reads a plan of format 2, or one of format 1 that has plugins, into today's classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glassrt.plan.plan import (
    HostCall,
    Kernel,
    KernelLaunch,
    KernelStep,
    Plan,
    PluginInfo,
    Runs,
    Slicing,
    TensorMap,
    TmaTile,
    Variant,
    strides_of,
)

OLD_FAULTS = (
    "is from an earlier release, whose kernels can give wrong results: they miss FP16 overflows "
    "and some bad indices, sum FP8 products in too few bits, spread a NaN or an infinity through "
    "grouped, strided and transposed convolutions, give NaN for Pow(-inf, -0.5), do not wrap small "
    "integer inputs, and can fail on a reversed matrix"
)


def old_classes() -> dict[str, Callable[..., Any]]:
    """What to make of the classes that have changed. A plan lists its kernels before its steps."""
    kernels: list[Kernel] = []

    def kernel(descriptors: list[list[int]], **fields: Any) -> Kernel:
        tiles = [TmaTile(itemsize, swizzle, tuple(box)) for itemsize, swizzle, *box in descriptors]
        kernels.append(Kernel(**fields, tma_tiles=tiles))
        return kernels[-1]

    def variant(kernel: int, grid: Any, arguments: list[Any], **fields: Any) -> Variant:
        plain = len(arguments) - 5 * len(kernels[kernel].tma_tiles)
        maps = [
            TensorMap(buffer.buffer, offset, (rows, columns), (stride, 1))
            for buffer, offset, rows, columns, stride in zip(*[iter(arguments[plain:])] * 5)
        ]
        return Variant(**fields, launches=[KernelLaunch(kernel, (grid,), arguments[:plain] + maps)])

    def plugin_step(launches: list[Any], capturable: bool, **fields: Any) -> KernelStep:
        info = PluginInfo(**{name: fields.pop(name) for name in PluginInfo.__dataclass_fields__})
        if info.runs == Runs.LIBRARY:
            maps: list[Any] = [
                None
                if x.buffer is None
                else TensorMap(x.buffer, 0, x.shape, strides_of(x.shape, x.layout))
                for x in info.operands
            ]
            launches = [HostCall(info.runs, maps, capturable)]
        return KernelStep(**fields, plugin=info, variants=[Variant([], info.format, launches)])

    return {
        "Kernel": kernel,
        "PluginKernel": kernel,
        "Variant": variant,
        "PluginLaunch": KernelLaunch,
        "PluginStep": plugin_step,
        "Slicing": lambda turn, turns, **fields: Slicing(turn, turns, **fields),
        "Plan": lambda **fields: Plan(**fields, outdated=True),
    }
