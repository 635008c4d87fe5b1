"""Proves, from its graph, that an engine gives each row of a batch what it would give it alone."""

from __future__ import annotations

import dataclasses
import uuid

import onnx

from glassrt.api.engine import Engine
from glassrt.compiler.frontend.importer import ImportedModel, import_model
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.ir.number_limits import is_assumption
from glassrt.plan.options import Profile
from glassrt.serving.batching import BatchRule
from glassrt.serving.rows import Mixed, RowFlow, Rows, Unproven
from glassrt.support.errors import GlassError
from glassrt.symbolic import Expr, symbols_in

DEFAULT_MOST_ROWS = 32


def prove_independent(engine: Engine, most_rows: int | None = None) -> BatchRule:
    """The batch is the first axis of each input where that is dynamic. Raises Unproven."""
    if engine.state:
        raise Unproven("each sequence has a state of its own")
    if engine._programs.general is None:
        raise Unproven("the engine is compiled at first use, for the inputs that it is given")
    if plugins := engine._programs.options.plugins | engine._programs.target.plugins.used:
        raise Unproven(f"the plugin for {', '.join(sorted(plugins))} may mix rows")
    batched = [spec for spec in engine.inputs if spec.shape and isinstance(spec.shape[0], Expr)]
    if not batched:
        raise Unproven("no input has a dynamic first axis")
    names = tuple(spec.name for spec in batched)
    first_axes = symbols_in(*(spec.shape[0] for spec in batched))
    for spec in engine.inputs:
        if first_axes & symbols_in(*spec.shape[1:]):
            raise Unproven(f'the batch\'s size is also another dim of "{spec.name}"')
    limits = [spec.high[0] for spec in batched if spec.high]
    most_rows = min(filter(None, [*limits, most_rows]), default=DEFAULT_MOST_ROWS)
    if most_rows < 2:
        raise Unproven("the largest batch is one row")
    # The engine's own limits must hold too: it refuses a request with too few rows.
    least_rows = max([1] + [spec.low[0] for spec in batched if spec.low])
    if 2 * least_rows > most_rows:
        raise Unproven(f"two requests of at least {least_rows} rows do not fit in {most_rows}")

    model = _import_with_one_batch(engine, names, least_rows, most_rows)
    *inputs, marker = model.signature.inputs
    (batch,) = marker.shape
    assert isinstance(batch, Expr)
    flow = RowFlow(batch)
    for spec in inputs:
        if flow.counts_rows(*spec.shape[1:]) or (spec.name in names and spec.shape[0] != batch):
            raise Unproven(f'the model ties the batch\'s size to another dim, in "{spec.name}"')

    states = [Rows(0) if spec.name in names else None for spec in inputs]
    results = flow.through(model.graph, [*states, Rows(0)])
    axes: dict[str, int | None] = {}
    for spec, state in zip(model.signature.outputs, results):
        if isinstance(state, Mixed):
            raise Unproven(state.reason)
        if state and state.outer != 1:
            raise Unproven(f'output "{spec.name}" interleaves the rows of the batch')
        axes[spec.name] = state.axis if state else None
    for rule in model.signature.requirements:
        if is_assumption(rule):  # no request is refused for that
            continue
        # What holds for each request must hold for their sum.
        difference = rule.left - rule.right
        if flow.counts_rows(difference) and flow.per_row(difference) is None:
            raise Unproven(f"the model does not take every batch size: {rule.message}")
    return BatchRule(most_rows, names, axes, dataclasses.replace(model.signature, inputs=inputs))


def _import_with_one_batch(
    engine: Engine, names: tuple[str, ...], least: int, most: int
) -> ImportedModel:
    """The model, with one symbol for the first axis of all these inputs, whatever the file calls
    them. A last, unused input gives that symbol its bounds, even where no input has a profile."""
    source, options = engine._programs.source, engine._programs.options
    proto = onnx.load_model_from_string(source.graph)
    taken = {d.dim_param for info in proto.graph.input for d in info.type.tensor_type.shape.dim}
    label = "rows" if "rows" not in taken else f"rows_{uuid.uuid4().hex}"
    marker = uuid.uuid4().hex
    proto.graph.input.append(
        onnx.helper.make_tensor_value_info(marker, onnx.TensorProto.FLOAT, [0])
    )
    shapes = options.shapes | {marker: Profile((0,), (0,), (0,))}
    for info in proto.graph.input:
        if info.name in (*names, marker):
            dims = info.type.tensor_type.shape.dim
            if info.name in shapes:
                # Typically more than one row, so that the importer never guesses that it is 1.
                points = zip((least, 2 * least, most), shapes[info.name])
                shapes[info.name] = Profile(*((rows, *shape[1:]) for rows, shape in points))
                for _ in range(len(shapes[info.name].opt) - len(dims)):  # the file gives no rank
                    dims.add()
            dims[0].dim_param = label
    try:
        return import_model(
            dataclasses.replace(source, graph=proto.SerializeToString()),
            dataclasses.replace(options, shapes=shapes),
        )
    except (GlassError, SpecializationNeeded) as error:
        why = getattr(error, "reason", None) or str(error).partition("\n")[0]
        raise Unproven(f"the inputs' first axes are not one batch: {why}") from None
