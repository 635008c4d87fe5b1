"""Inputs for when only their shapes matter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.signature import TensorSpec
from glassrt.runtime.program import Shapes
from glassrt.support.errors import InputError


def complete_shapes(specs: Sequence[TensorSpec], known: Mapping[str, tuple[int, ...]]) -> Shapes:
    """Other inputs follow the known ones where they share dims, and are typical elsewhere."""
    for spec in specs:
        if not spec.has_rank and spec.name not in known:
            raise InputError(f'the model does not give the rank of "{spec.name}"; pass --shape')
    symbols = sym.symbols_in(*(dim for spec in specs for dim in spec.shape))
    sizes = {symbol.key: symbol.hint for symbol in symbols}
    for spec in specs:
        for dim, size in zip(spec.shape, known.get(spec.name, ())):
            if isinstance(dim, sym.Expr) and isinstance(dim.atom, sym.Symbol):
                sizes[dim.atom.key] = size
    return {spec.name: known.get(spec.name, spec.shape_at(sizes)) for spec in specs}


def random_array(
    spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Floats are normal. Integers are 0 or 1, which index any table. Masks hide nothing."""
    try:
        if "mask" in spec.name.lower():
            return np.ones(shape, spec.dtype)
        if "float" in spec.dtype.name:
            return random.standard_normal(shape, np.float32).astype(spec.dtype)
        return random.integers(0, 2, shape, np.uint8).astype(spec.dtype)
    except (ValueError, MemoryError):
        raise InputError(f'there is no room for "{spec.name}" with shape {list(shape)}') from None
