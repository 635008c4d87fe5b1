"""The sizes that an engine from a trace may take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from glassrt.compiler.frontend.pytorch.conditions import SizeConditions, Values
from glassrt.plan.options import Profile
from glassrt.support.errors import BuildError

# PyTorch bounds sizes by what CUDA's grids allow, which says nothing of the sizes that will come.
_LARGEST_MEANT_BOUND = 65534

Shapes = Mapping[str, Sequence[int]]


def _axes(tensors: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
    return ((name, axis, n) for name, x in tensors.items() for axis, n in enumerate(x.shape))


def _typical(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def own_profiles(tensors: Mapping[str, Any], conditions: SizeConditions) -> dict[str, Profile]:
    """For the inputs whose dims all have a largest size, as `Dim(max=...)` gives them."""
    points: dict[str, list[tuple[int, int, int] | None]] = {name: [] for name in tensors}
    for (name, _, size), dim in zip(_axes(tensors), conditions.dims):
        low, high = conditions.ranges.get(dim, (dim, dim))
        bounded = high.is_Integer and (low == high or high <= _LARGEST_MEANT_BOUND)
        # A range that starts at 2 means 1 too.
        low = 1 if low == 2 != high else low
        points[name].append((int(low), _typical(size), int(high)) if bounded else None)
    return {
        name: Profile(*zip(*own))  # type: ignore[misc]
        for name, own in points.items()
        if all(own) and any(point[0] != point[2] for point in own if point)
    }


def check_conditions(
    conditions: SizeConditions,
    tensors: Mapping[str, Any],
    profiles: Mapping[str, Profile],
    agrees_at: Callable[[Shapes], bool] | None,
) -> None:
    """The model's Python may have taken a branch that only some sizes take.

    Models often have a shortcut for a size of 0 or 1, which `agrees_at` may show to be harmless.
    Without it, the trace is the caller's own, which says nothing of those sizes.
    """
    smallest = 0 if agrees_at else 2
    labels: dict[sympy.Symbol, sympy.Symbol] = {}
    typical, spans = {}, {}
    for (name, axis, size), dim in zip(_axes(tensors), conditions.dims):
        span = [shape[axis] for shape in profiles[name]][::2] if name in profiles else None
        if dim.is_Integer and span and span != [dim, dim]:
            raise BuildError(
                f'the model works only with {dim} for axis {axis} of "{name}", '
                f"but its shapes have {span[0]} to {span[1]}"
            )
        if dim.is_Symbol:
            labels.setdefault(dim, sympy.Symbol(f"{name}.shape[{axis}]"))
            typical[dim] = sympy.Integer(_typical(size))
            if span or dim not in spans:
                spans[dim] = [max(smallest, end) for end in span or (2, _LARGEST_MEANT_BOUND)]
    distinct = {tuple(x.values()): x for x in _telling_sizes(conditions, typical, spans)}
    for values in distinct.values():
        if (broken := conditions.broken_by(values)) is not None:
            if agrees_at and any(values[x] < 2 for x in broken.free_symbols):
                sizes = (int(dim.xreplace(values)) for dim in conditions.dims)
                if agrees_at({n: [next(sizes) for _ in x.shape] for n, x in tensors.items()}):
                    continue
            found = ", ".join(f"{labels[x]} = {values[x]}" for x in broken.free_symbols)
            raise BuildError(
                f"the model's trace holds only if {broken.xreplace(labels)}, and so not for "
                f"{found}. Give shapes that meet this, or use torch.compile"
            )


def _telling_sizes(
    conditions: SizeConditions, typical: Values, spans: Mapping[sympy.Symbol, Sequence[int]]
) -> Iterator[Values]:
    """The ends of the profile, and the sizes around each number in the conditions."""
    numbers = {abs(int(n)) for guard in conditions.guards for n in guard.atoms(sympy.Integer)}
    for side in (0, 1):
        yield {x: sympy.Integer(span[side]) for x, span in spans.items()}
    for symbol, (low, high) in spans.items():
        for near in sorted(numbers | {low, high, int(typical[symbol])}):
            for size in range(max(near - 1, low), min(near + 1, high) + 1):
                yield typical | {symbol: sympy.Integer(size)}
