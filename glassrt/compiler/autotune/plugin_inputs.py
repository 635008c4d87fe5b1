"""Valid inputs for a plugin's node: the user's samples carried to it, or generated ones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.autotune.plugin_workload import PluginWorkload
from glassrt.compiler.calibration.simulation import with_room
from glassrt.compiler.evaluator import Evaluator, PreparedSchedule
from glassrt.compiler.frontend.plugin_call import PluginCall, PluginInstance, shape_at
from glassrt.compiler.fusion import Group, schedule_graph
from glassrt.compiler.passes import optimize
from glassrt.ir import Graph, Node, Value
from glassrt.ir.graph import ancestors, on_device
from glassrt.ir.ops.views import Input
from glassrt.plan.plan import Runs
from glassrt.plan.signature import Signature, Sizes, TensorSpec, check_names
from glassrt.runner.runner import Runner
from glassrt.runtime.host_arrays import as_host_array
from glassrt.support import dtypes
from glassrt.support.errors import BuildError, InputError, PluginError, ShapeError, notice

_MOST_SAMPLES = 4
# Takes a node with its real inputs, and returns its outputs, or None to end the run.
Visitor = Callable[[PluginWorkload], list[np.ndarray] | None]


class NoValidInputs(Exception):
    """Its text says why."""


class _Enough(Exception):
    pass


class _Carrier(Evaluator):
    def __init__(self, program: PreparedSchedule, visit: Visitor) -> None:
        super().__init__(program)
        self._visit = visit

    def run_node(self, node: Node, operands: list[np.ndarray], group: Group) -> list[np.ndarray]:
        if not isinstance(node.op, PluginCall):
            return super().run_node(node, operands, group)
        results = self._visit(PluginWorkload(node.op.instance, operands, dict(self.result_sizes())))
        if results is None:
            raise _Enough
        return results


def fitting(samples: Sequence[Mapping[str, np.ndarray]], signature: Signature) -> list[Any]:
    """The first few that the engine would take. Those for calibration need not fit it."""

    def fits(sample: Mapping[str, np.ndarray]) -> bool:
        try:
            signature.solve({name: x.shape for name, x in sample.items()}, sample.__getitem__)
        except InputError:
            return False
        return True

    found = list(itertools.islice(filter(fits, samples), _MOST_SAMPLES))
    if samples and not found:
        notice("no sample has shapes that the engine takes, so none is used to check plugins")
    return found


def carry(graph: Graph, signature: Signature, sample: Mapping[str, Any], visit: Visitor) -> None:
    """Runs the model on the CPU, with the visitor in the place of each plugin."""
    try:
        check_names(signature.inputs, sample, "input")
        arrays = {s.name: as_host_array(sample[s.name], s.name, s.dtype) for s in signature.inputs}
        program = PreparedSchedule(schedule_graph(optimize(graph)), signature)
        with contextlib.suppress(_Enough):
            with_room(_Carrier(program, visit).run, signature, arrays)
    except InputError as error:
        raise BuildError(f"a sample does not fit the model: {error}") from None


def generate(
    instance: PluginInstance,
    operands: Sequence[Value | None],
    sizes: Sizes,
    runner: Runner,
    seed: int = 0,
) -> PluginWorkload:
    """`operands` are the node's in the graph, or None where there is no graph."""
    random = np.random.default_rng(seed)
    shapes = [shape_at(tensor, sizes) for tensor in instance.given]
    arrays = [_random(shape, x.dtype, random) for shape, x in zip(shapes, instance.given)]
    has_generator = "sample" in instance.plugin.functions or instance.library_has(
        Runs.LIBRARY_SAMPLE
    )
    known: dict[int, np.ndarray] = {}
    for position, (tensor, value) in enumerate(zip(instance.given, operands)):
        if value is not None and value.array is not None:
            known[position] = value.array.astype(arrays[position].dtype)
        elif tensor.known is not None:
            elements = [sym.evaluate(dim, sizes) for dim in tensor.known]
            known[position] = np.array(elements, tensor.dtype).reshape(shapes[position])
        elif value is not None and dtypes.is_integer(tensor.dtype):
            with contextlib.suppress(NoValidInputs, InputError):
                known[position] = _computed(value, sizes, None if has_generator else random)
    unknown = [
        x.name
        for i, x in enumerate(instance.given)
        if dtypes.is_integer(x.dtype) and i not in known
    ]
    if unknown and not has_generator:
        raise NoValidInputs(
            f'random integers may not be valid for its input "{unknown[0]}". Give samples, or '
            "give the plugin a sample function"
        )
    workload = PluginWorkload(
        instance, [np.array(known.get(i, x)) for i, x in enumerate(arrays)], sizes
    )
    try:
        workload.fixed.require_valid_shapes()
        if has_generator:
            workload.arrays = _sampled(workload, random, runner)
    except ShapeError as error:
        raise NoValidInputs(f"at the typical sizes, {error}") from None
    # Integers have to agree with each other, so the generator's are taken whole or not at all.
    if not unknown or "shapes" in instance.plugin.functions:
        workload.arrays = [known.get(i, x) for i, x in enumerate(workload.arrays)]
    return workload


def _random(shape: tuple[int, ...], dtype: dtypes.DType, random: np.random.Generator) -> np.ndarray:
    if dtypes.is_float(dtype):
        normal = np.asarray(random.standard_normal(shape, np.float32))
        return normal.astype(dtype).astype(dtypes.compute_type(dtype))
    return (
        np.asarray(random.random(shape) < 0.5) if dtype == dtypes.BOOL else np.zeros(shape, dtype)
    )


def _sampled(
    workload: PluginWorkload, random: np.random.Generator, runner: Runner
) -> list[np.ndarray]:
    instance = workload.instance
    if "sample" not in instance.plugin.functions:
        return workload.results(runner, Runs.LIBRARY_SAMPLE)
    given = instance.spread(workload.arrays)
    if instance.plugin.call("sample", [random, *given], instance.attributes) is not None:
        raise PluginError(
            f"the sample function of the plugin {instance.plugin.op_type} must change its arrays "
            "in place, as in x[...] = 0, and return nothing"
        )
    return workload.arrays


def _computed(value: Value, sizes: Sizes, random: np.random.Generator | None) -> np.ndarray:
    """Integers that the model makes from sizes alone or, with a generator, from float inputs."""
    nodes = ancestors([value])
    sources = [node.output for node in nodes if isinstance(node.op, Input)]
    usable = random is not None and all(dtypes.is_float(x.dtype) and x.op.label for x in sources)  # type: ignore[attr-defined]
    opaque = any(
        isinstance(n.op, PluginCall) or n.op.subgraphs() or on_device(*(s.expr for s in n.symbols))
        for n in nodes
    )
    if (sources and not usable) or opaque:
        raise NoValidInputs
    signature = Signature([], [TensorSpec("", value.dtype, value.shape)])
    program = PreparedSchedule(schedule_graph(optimize(Graph(sources, [value]))), signature)
    shapes = [tuple(sym.evaluate(dim, sizes) for dim in x.shape) for x in sources]
    inputs = [_random(shape, x.dtype, random) for shape, x in zip(shapes, sources) if random]
    return Evaluator(program).run(inputs, sizes)[0]
