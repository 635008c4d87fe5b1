"""Keeps a kernel with few blocks to one on each multiprocessor.

A kernel that starts early is placed while the one before it still runs. Its blocks then pile up
wherever that one has left room, and take turns there while other multiprocessors idle. No two
blocks fit together if each claims over half of the shared memory, or over half of the registers.
Neighbouring kernels claim different ones, so that the next still finds room to start early.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TypeGuard

from glassrt import symbolic as sym
from glassrt.compiler.codegen.hardware import RESERVED_SHARED_BYTES, Hardware
from glassrt.compiler.codegen.template import ceil_div
from glassrt.plan.plan import Kernel, KernelLaunch, KernelStep, Launch, Plan, Step, blocks_of
from glassrt.symbolic import Dim

_SHARED_UNIT, _REGISTER_UNIT = 128, 8  # that they are allocated in
_REGISTERS_IN_A_LANE = 512  # of each of a multiprocessor's four schedulers
_MOST_WARPS = 32
_LEAST_BYTES = 8 << 10  # that a Triton program moves, if a claim is to repay its later start


def spread_blocks(plan: Plan, hardware: Hardware) -> None:
    """A step's claim follows from its neighbours at the typical sizes."""
    if not hardware.hopper_kernels:
        return
    sizes = plan.signature.typical_sizes()
    for block in blocks_of(plan):
        typical = [(step, step.variant_for(sizes)) for step in filter(_is_generated, block)]
        running = [(step, variant) for step, variant in typical if variant.kernels]
        kernels = [plan.kernels[variant.kernels[0]] for _, variant in running]
        holds_shared = excludes = False  # of the latest claim, and of the latest kernel
        for position, (step, variant) in enumerate(running):
            kernel, later = kernels[position], itertools.islice(kernels, position + 1, None)
            following = next((x for x in later if x.language == "cuda"), None)
            avoids_shared = holds_shared or bool(following and _is_large(following, hardware))
            if step.waits is None:  # steps that run side by side are meant to share the card
                for own in step.variants:
                    own.launches = [
                        with_claim(x, plan.kernels, hardware, avoids_shared) for x in own.launches
                    ]
            first = variant.launches[0]
            if excludes and kernel.language == "triton" and isinstance(first, KernelLaunch):
                least = _LEAST_BYTES * sym.evaluate(first.grid[0], sizes)
                if step.work and step.work.moved_bytes >= least and not variant.slicing:
                    variant.launches[0] = _claiming_shared(first, kernel, hardware)
            if excludes := kernel.spreads or _is_large(kernel, hardware):
                holds_shared = not (avoids_shared and _warps_that_claim(kernel, hardware))


def with_claim(
    launch: Launch, kernels: list[Kernel], hardware: Hardware, avoids_shared: bool
) -> Launch:
    """If its kernel asks for one."""
    if not (isinstance(launch, KernelLaunch) and (kernel := kernels[launch.kernel]).spreads):
        return launch
    if avoids_shared and (warps := _warps_that_claim(kernel, hardware)):
        idle = _if_few_blocks(warps - kernel.warps, launch, hardware)
        return replace(launch, threads=(32 * (kernel.warps + idle),))
    return _claiming_shared(launch, kernel, hardware)


def _is_generated(step: Step) -> TypeGuard[KernelStep]:
    return isinstance(step, KernelStep) and not step.plugin


def _half_of_shared(hardware: Hardware) -> int:
    return (hardware.shared_bytes - RESERVED_SHARED_BYTES) // 2


def _is_large(kernel: Kernel, hardware: Hardware) -> bool:
    return kernel.shared_bytes > _half_of_shared(hardware)


def _claiming_shared(launch: KernelLaunch, kernel: Kernel, hardware: Hardware) -> KernelLaunch:
    if _is_large(kernel, hardware):
        return launch
    claim = _half_of_shared(hardware) + _SHARED_UNIT
    return replace(launch, shared_bytes=_if_few_blocks(claim, launch, hardware))


def _warps_that_claim(kernel: Kernel, hardware: Hardware) -> int:
    """The fewest that take over half of the registers, or 0 if it has to claim shared memory."""
    if not (kernel.spreads and kernel.registers) or _is_large(kernel, hardware):
        return 0
    allocated = ceil_div(kernel.registers, _REGISTER_UNIT) * _REGISTER_UNIT
    warps = 2 * (_REGISTERS_IN_A_LANE // allocated) + 1
    return max(warps, kernel.warps) if warps <= _MOST_WARPS else 0


def _if_few_blocks(amount: int, launch: KernelLaunch, hardware: Hardware) -> Dim:
    """The amount where each block can have a multiprocessor, and otherwise 0."""
    return amount * sym.maximum(0, sym.minimum(1, hardware.multiprocessors + 1 - launch.grid[0]))
