"""The rates that a device cannot exceed, and the least time of a step that follows from them."""

from __future__ import annotations

import functools
import timeit
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class _Card(NamedTuple):
    name: str
    multiprocessors: int
    megahertz: int
    gigabytes_per_second: int
    # Dense FP16 multiply-adds of one multiprocessor in one cycle. GeForce cards reach half of it
    # when they accumulate in FP32, but a floor has to hold for every card of an architecture.
    tensor_rate: int


_CARDS = {
    70: _Card("V100 SXM", 80, 1530, 900, 512),
    75: _Card("T4", 40, 1590, 320, 512),
    80: _Card("A100 SXM", 108, 1410, 2039, 1024),
    86: _Card("RTX 3090", 82, 1695, 936, 512),
    87: _Card("Jetson AGX Orin", 16, 1300, 205, 1024),
    89: _Card("RTX 4090", 128, 2520, 1008, 512),
    90: _Card("H100 SXM", 132, 1830, 3350, 2048),
    100: _Card("B200", 148, 1860, 8000, 4096),
    103: _Card("B300", 148, 1860, 8000, 4096),
    120: _Card("RTX 5090", 170, 2407, 1792, 512),
    121: _Card("GB10", 48, 2400, 273, 512),
}
# Against FP16. Other types are one byte wide, and twice as fast.
_TENSOR_SPEEDS = {"float16": 1, "bfloat16": 1, "tf32": 1 / 2, "tf32x3": 1 / 6}


@dataclass(frozen=True)
class Ceilings:
    """Both rates are for one microsecond."""

    source: str
    multiply_adds: float
    moved_bytes: float
    tensor_cores: bool = True

    def floor(self, step: dict[str, Any]) -> dict[str, Any] | None:
        """A step's least time, and which of the two limits sets it."""
        if step["moved_bytes"] is None or step["kind"] in ("if", "loop"):
            return None
        speed = _TENSOR_SPEEDS.get(step["operand_type"], 2) if self.tensor_cores else 1
        limits = {
            "memory": step["moved_bytes"] / self.moved_bytes,
            "arithmetic": step["multiply_adds"] / (self.multiply_adds * speed),
        }
        bound = max(limits, key=limits.__getitem__)
        return {"microseconds": limits[bound], "bound": bound}


def of_architecture(architecture: int) -> Ceilings:
    card = _card_for(architecture)
    return _of_card(card, f"the data sheet of a typical sm_{architecture} card, the {card.name}")


def of_gpu(number: int) -> Ceilings:
    from cuda.bindings import driver as cu

    from glassrt.runtime.cuda.driver import check, gpu_properties

    gpu = gpu_properties(number)
    device = check(cu.cuDeviceGet(number))
    kilohertz, memory_kilohertz, bus_bits = (
        int(check(cu.cuDeviceGetAttribute(attribute, device)))
        for attribute in (
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    bandwidth = 2 * memory_kilohertz * bus_bits // 8 // 10**6  # two transfers in a cycle
    if not (kilohertz and bandwidth):
        return of_architecture(gpu.architecture)
    card = _card_for(gpu.architecture)._replace(
        multiprocessors=gpu.multiprocessors,
        megahertz=kilohertz // 1000,
        gigabytes_per_second=bandwidth,
    )
    return _of_card(card, f"the peak clocks of this {gpu.name}")


@functools.cache
def of_host() -> Ceilings:
    """A CPU does not say what it can do, so this takes the best of a few products and copies."""
    matrix, (source, target) = np.ones((768, 768), np.float32), np.ones((2, 32 << 20), np.uint8)
    product, copy = (
        min(timeit.repeat(work, number=1, repeat=5)) * 1e6
        for work in (lambda: matrix @ matrix, lambda: np.copyto(target, source))
    )
    what = "a matrix product and a copy that NumPy just ran on this CPU"
    return Ceilings(what, len(matrix) ** 3 / product, 2 * source.nbytes / copy, tensor_cores=False)


def _card_for(architecture: int) -> _Card:
    return _CARDS[max((known for known in _CARDS if known <= architecture), default=80)]


def _of_card(card: _Card, source: str) -> Ceilings:
    rate = card.multiprocessors * card.tensor_rate * card.megahertz
    return Ceilings(source, rate, card.gigabytes_per_second * 1000)
