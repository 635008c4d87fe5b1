"""Branches and loops. Their subgraphs are closed: what they capture arrives as operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from glassrt import symbolic as sym
from glassrt.ir.apply import Dims, apply, apply_many, constant, dims_tensor
from glassrt.ir.graph import (
    Graph,
    Op,
    Role,
    TensorType,
    Value,
    ancestors,
    next_serial,
    on_device,
)
from glassrt.ir.ops import views
from glassrt.ir.ops.effects import Check, check, define_dim, new_device_dim
from glassrt.ir.scope import Scope, current_scope, new_scope
from glassrt.support import dtypes
from glassrt.support.errors import InputError, ModelError, ShapeError, UnsupportedError
from glassrt.symbolic import Dim, Expr, Shape


class NeedsKnownPath(UnsupportedError):
    """The branch taken or the number of trips decides a rank, so the device cannot choose it."""


@dataclass(frozen=True)
class Control(Op):
    role = Role.OPAQUE
    foldable = False
    types: tuple[TensorType, ...]

    def infer(self, *inputs: Value) -> list[TensorType]:
        return list(self.types)


@dataclass(frozen=True)
class If(Control):
    """Operands: a bool scalar, then the inputs of either branch."""

    then_branch: Graph
    else_branch: Graph


@dataclass(frozen=True)
class While(Control):
    """Operands: the carried values, then the captured ones. The body takes the same.

    It runs while the first carried value, a bool scalar, is true, and returns the next carried
    values, of the same types. The results are the final carried values. Those at the end for which
    the body returns nothing are logs: it writes into them in place.
    """

    body: Graph


@dataclass
class Region:
    """Values built in a scope of their own, not yet closed into a graph."""

    outputs: list[Value]
    scope: Scope
    start: int  # nodes from this serial on belong to it


def trace(build: Callable[[], Sequence[Value]]) -> Region:
    start = next_serial()
    with new_scope(nested=True) as scope:
        return Region(list(build()), scope, start)


def captures_of(*regions: Region) -> list[Value]:
    found: dict[Value, None] = {}
    for region in regions:
        roots = region.outputs + region.scope.effects
        inside = ancestors(roots, stop=lambda node: node.serial < region.start)  # noqa: B023
        for value in [value for node in inside for value in node.inputs] + roots:
            if value.node.serial < region.start and value.array is None:
                found[value] = None
    return list(found)


def close(region: Region, own_inputs: Sequence[Value], captures: Sequence[Value]) -> Graph:
    """A graph whose inputs are the region's own placeholders, then one for each capture."""
    new = {value: views.placeholder(*value.type) for value in [*own_inputs, *captures]}
    inputs = list(new.values())
    roots = region.outputs + region.scope.effects
    for node in ancestors(roots, stop=lambda node: node.serial < region.start):
        if node.output in new or node.output.array is not None:
            continue
        clone = node.clone([new.get(value, value) for value in node.inputs])
        new.update(zip(node.outputs, clone.outputs))
    outputs, effects = (
        [new.get(v, v) for v in vs] for vs in (region.outputs, region.scope.effects)
    )
    return Graph(inputs, outputs, effects)


def check_sizes_first(region: Region, entered: Value) -> None:
    """Moves its checks of the host's sizes in front of it, where a failure keeps it from running.

    Its kernels rely on those sizes, and only kernels with device dims stop after a fault.
    """
    for effect in list(region.scope.effects):
        if not isinstance(effect.op, Check) or not isinstance(holds := effect.inputs[0].op, Dims):
            continue
        if not on_device(*holds.items):
            region.scope.effects.remove(effect)
            moved = apply(effect.op, ~entered | apply(holds))
            moved.node.origins = effect.node.origins
            current_scope().effects.append(moved)


def branch(
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> list[Value]:
    """Run one of two functions' ops. Dims on which their results differ become device dims."""
    if condition.scalar is not None:
        return list(if_true() if condition.scalar else if_false())
    condition = views.reshape(condition, ())
    if condition.dtype != dtypes.BOOL:
        raise ShapeError(f"the condition must be a bool, not {condition}")
    regions = _trace_branches(if_true, if_false)
    types, definitions = _merged_types(*regions)
    if not types:
        return []
    for side, region in enumerate(regions):
        with new_scope(nested=True) as scope:
            for dim, sizes in definitions:
                define_dim(dim, sizes[side])
        region.scope.effects += scope.effects
    check_sizes_first(regions[0], condition)
    check_sizes_first(regions[1], ~condition)
    captures = captures_of(*regions)
    op = If(tuple(types), *(close(region, [], captures) for region in regions))
    results = list(apply_many(op, condition, *captures))
    if any(region.scope.effects for region in regions):  # needed even if no result is read
        current_scope().effects.append(results[0])
    choices = zip(regions[0].outputs, regions[1].outputs, results)
    return [_as_dims(condition, *choice) for choice in choices]


def _as_dims(condition: Value, a: Value, b: Value, otherwise: Value) -> Value:
    """Sizes that are chosen by sizes stay known on the host."""
    if condition.symbolic is None or a.symbolic is None or b.symbolic is None:
        return otherwise
    if a.shape != b.shape or a.dtype not in (dtypes.INT32, dtypes.INT64):
        return otherwise
    truth = condition.symbolic.item()
    items = [sym.select(truth, x, y) for x, y in zip(a.symbolic.flat, b.symbolic.flat)]
    from_shapes = all(s.source is sym.Source.SHAPE for s in sym.symbols_in(*items))
    return dims_tensor(items, a.shape, a.dtype) if from_shapes else otherwise


def _trace_branches(*builders: Callable[[], Sequence[Value]]) -> list[Region]:
    """A branch that is invalid for these shapes fails the run that takes it, not the build."""
    outcomes: list[Region | ModelError | InputError] = []
    for build in builders:
        try:
            outcomes.append(trace(build))
        except UnsupportedError:
            raise
        except (ModelError, InputError) as error:
            outcomes.append(error)
    valid = [outcome for outcome in outcomes if isinstance(outcome, Region)]
    if not valid:
        raise next(outcome for outcome in outcomes if not isinstance(outcome, Region))

    def failing(error: Exception) -> Region:
        def build() -> list[Value]:
            check(constant(False), f"the branch taken is invalid: {error}")
            return [
                views.full([0 if on_device(dim) else dim for dim in x.shape], 0, x.dtype)
                for x in valid[0].outputs
            ]

        return trace(build)

    return [x if isinstance(x, Region) else failing(x) for x in outcomes]


def _merged_types(
    first: Region, second: Region
) -> tuple[list[TensorType], list[tuple[Expr, tuple[Dim, Dim]]]]:
    if len(first.outputs) != len(second.outputs):
        raise ShapeError("the branches give different numbers of results")
    merged: dict[tuple[Dim, Dim], Expr] = {}
    types = []
    for a, b in zip(first.outputs, second.outputs):
        if a.dtype != b.dtype:
            raise ShapeError(f"the branches give {a} and {b}")
        if a.rank != b.rank:
            raise NeedsKnownPath(f"the branches give {a} and {b}, which differ in rank")
        for sizes in zip(a.shape, b.shape):
            if sizes[0] != sizes[1] and sizes not in merged:
                merged[sizes] = new_device_dim(sym.maximum(*map(sym.upper_bound, sizes)))
        shape: Shape = tuple(merged.get(sizes, sizes[0]) for sizes in zip(a.shape, b.shape))
        types.append(TensorType(a.dtype, shape))
    return types, [(dim, sizes) for sizes, dim in merged.items()]
