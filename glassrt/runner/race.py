"""Times the candidates of one step in turns, with the card held at its power limit."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt.runner.bench import NOISE_ELEMENTS, Bench, watched
from glassrt.runner.case import Case
from glassrt.runtime.commands import Region
from glassrt.support import dtypes

# A turn is this many chains. The clock needs some tens of milliseconds to follow a kernel's
# power, so only the second half of a turn counts.
_CHAINS = 60
_CHAIN_MICROSECONDS = 1000
_MOST_REPEATS = 64
_WARMING_TURNS = 2  # after a pause the card first runs fast
_TURNS = 3  # of each case
_WEIGHT_SPREAD = 1 / 32
_INT8_SPREAD = 32


def race_seconds(bursts: Sequence[float]) -> float:
    """About how long a race takes whose cases have these times."""
    return sum(_turn_microseconds(bursts[entry]) for entry in _order(len(bursts))) / 1e6


def race(bench: Bench, cases: Sequence[Case], bursts: Sequence[float]) -> list[float]:
    """Microseconds for one run of each. The cases share their tensors."""
    device, chains = bench.device, []
    functions: list[Any] = []
    bench.place_apart(cases[0])
    try:
        for tensor in bench.case.tensors:
            if tensor.noise and tensor.buffer not in bench.case.contents:
                pattern = _lifelike(tensor.dtype, tensor.cold, tensor.buffer)
                bench.tile(Region(bench.addresses[tensor.buffer], bench.span(tensor)), pattern)
        bench.reset(bench.addresses)
        for case, burst in zip(cases, bursts):
            bench.case = case
            bench.load()
            chains.append(bench.chain(_repeats(burst)))
            functions += bench.functions
            bench.functions = []
        turns: list[list[float]] = [[] for _ in cases]
        for entry in _order(len(cases)):
            runs = _runs(bursts[entry])
            with watched(runs=2):
                took = device.time(chains[entry], runs, cold=False)
            turns[entry].append(statistics.mean(took[runs // 2 :]) / _repeats(bursts[entry]))
    finally:
        bench.functions += functions  # the next load frees them
        bench.release()  # the next case must not find this noise
    return [round(statistics.median(own[-_TURNS:]), 2) for own in turns]


def _order(count: int) -> list[int]:
    """A case's turns lie apart, so that one swing of the clock meets few of them."""
    return [0] * _WARMING_TURNS + [*range(count)] * _TURNS


def _repeats(burst: float) -> int:
    return min(_MOST_REPEATS, max(1, round(_CHAIN_MICROSECONDS / burst)))


def _runs(burst: float) -> int:
    return max(2, round(_CHAINS * _CHAIN_MICROSECONDS / max(burst, _CHAIN_MICROSECONDS)))


def _turn_microseconds(burst: float) -> float:
    return (_runs(burst) + 1) * _repeats(burst) * burst


@functools.lru_cache(64)
def _lifelike(dtype: dtypes.DType, is_weight: bool, seed: int) -> np.ndarray:
    """Power depends on the bits that flip. Each tensor has its own, or queries would equal keys."""
    noise = np.random.default_rng(seed).standard_normal(NOISE_ELEMENTS, np.float32)
    if dtype == dtypes.INT8:
        return np.clip(_INT8_SPREAD * noise, -127, 127).astype(dtype)
    # Quantizing spreads weights over their type's range.
    return (noise * _WEIGHT_SPREAD if is_weight and dtype.itemsize > 1 else noise).astype(dtype)
