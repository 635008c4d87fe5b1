"""Runs a model's graph on samples in NumPy, in any choice of precisions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import TypeVar

import numpy as np

from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.evaluator import Evaluator, PreparedSchedule, Watcher
from glassrt.compiler.frontend.importer import ImportedModel, import_model
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.compiler.fusion import schedule_graph
from glassrt.compiler.passes.legalize import give_results_buffers
from glassrt.compiler.target import Target
from glassrt.ir import Graph
from glassrt.plan.axis_order import as_stored
from glassrt.plan.options import BuildOptions, Profile
from glassrt.plan.signature import Signature, Sizes
from glassrt.plan.source import SourceModel
from glassrt.runtime.device import Device
from glassrt.runtime.program import OutOfRoom
from glassrt.support.errors import BuildError, InputError

T = TypeVar("T")


def import_for(
    feeds: Sequence[Feed],
    source: SourceModel,
    options: BuildOptions,
    target: Target,
    refuted: frozenset[str] = frozenset(),
) -> ImportedModel:
    """The samples need not fit the engine's profile: a batch of 1 can calibrate one of 32."""
    shapes = {}
    for name, first in feeds[0].items():
        if any(feed[name].ndim != first.ndim for feed in feeds):
            raise InputError(f'the samples of "{name}" differ in rank')
        sizes = list(zip(*(feed[name].shape for feed in feeds)))
        shapes[name] = Profile(tuple(map(min, sizes)), first.shape, tuple(map(max, sizes)))
    options = dataclasses.replace(options, shapes=shapes, io_layouts={})
    fixed: dict[str, np.ndarray] = {}
    while True:
        try:
            return import_model(source, options, fixed, target.plugins, refuted)
        except SpecializationNeeded as needed:
            fixed |= _shared_values(feeds, (needed.inputs & shapes.keys()) - fixed.keys(), needed)
        except BuildError as error:
            raise InputError(f"the samples do not fit the model: {error}") from None


def _shared_values(feeds: Sequence[Feed], names: Set[str], needed: SpecializationNeeded) -> Feed:
    """Of inputs that decide a rank or an axis. One graph has to serve all the samples."""
    if not names:
        raise BuildError(f"samples cannot be run, as {needed.reason}") from None
    for name in sorted(names):
        if not all(np.array_equal(feed[name], feeds[0][name]) for feed in feeds):
            raise BuildError(f'"{name}" must be the same in all samples: {needed.reason}') from None
    return {name: feeds[0][name] for name in names}


def program_in_fp32(
    graph: Graph, signature: Signature, emulator: type[Device] = Device
) -> PreparedSchedule:
    """The graph as it stands, with no further pass."""
    return PreparedSchedule(schedule_graph(give_results_buffers(graph)), signature, emulator)


def run(program: PreparedSchedule, feed: Feed, watch: Watcher | None = None) -> list[np.ndarray]:
    return with_room(Evaluator(program, watch).run, program.signature, feed)


def with_room(work: Callable[[list[np.ndarray], Sizes], T], signature: Signature, feed: Feed) -> T:
    """Gives `work` the inputs and their sizes, and again each time data outgrows a capacity."""
    inputs = [as_stored(spec, feed[spec.name]) for spec in signature.inputs]
    sizes = signature.solve({name: x.shape for name, x in feed.items()}, feed.__getitem__)
    sizes |= {s.key: s.hint for capacity in signature.capacities for s in capacity.symbols}
    while True:
        try:
            return work(inputs, sizes)
        except OutOfRoom as shortage:
            sizes[shortage.capacity] = 2 * shortage.needed


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The L2 error over the L2 norm. Infinite if shapes, infinities or NaNs do not match."""
    if got.shape != expected.shape:
        return np.inf
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.linalg.norm(got[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1)
    return float(error) if np.isfinite(error) else np.inf


def finite_peak(array: np.ndarray) -> float:
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
