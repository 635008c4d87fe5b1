"""Hands a plugin's one-step plan and its inputs to the examiner, and takes the results back."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from glassrt.plan.plan import Plan
from glassrt.plan.signature import Sizes
from glassrt.plugins.on_host import from_memory, operands_of, to_memory
from glassrt.plugins.use import Use, step_of
from glassrt.support import dtypes
from glassrt.tools.debugging.case import Case, Store


def case_for(
    use: Use, plan: Plan, arrays: Sequence[np.ndarray], sizes: Sizes, parent: Path
) -> Case:
    step = step_of(plan)
    store = Store.create(Path(tempfile.mkdtemp(dir=parent)), plan)
    for (number, operand), array in zip(operands_of(step, "input"), arrays):
        store.put(number, to_memory(array, plan.buffers[number].dtype, operand))
    library = str(use.library.path) if use.library and step.needs_host_code else None
    return Case(store, step, sizes, library)


def stored_results(case: Case, role: str = "output") -> list[np.ndarray]:
    """In the format's types, with the model's order of axes."""
    results = []
    for number, operand in operands_of(step_of(case.store.plan), role):
        tensor = case.tensor(number)
        flat = case.store.get(number, result=True)
        results.append(from_memory(flat, tensor.shown(tensor.shape), operand.layout))
    return results


def results_of(case: Case, use: Use) -> list[np.ndarray]:
    """In the types that the cpu target computes with."""
    pairs = zip(stored_results(case), use.outputs)
    return [array.astype(dtypes.compute_type(tensor.dtype)) for array, tensor in pairs]
