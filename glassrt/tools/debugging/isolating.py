"""Cuts the nodes of a fused step out of the model, and computes their inputs on the CPU.

Fusion leaves no tensor between a step's nodes, so this is also how a NaN is pinned on one of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from glassrt.compiler.calibration import simulation
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.frontend.model_file import named_tensors, proto_of, tensor_data
from glassrt.compiler.frontend.order import (
    names_read,
    node_name,
    runnable_order,
    subgraphs,
    with_inner_nodes,
)
from glassrt.compiler.pipeline import cpu_schedule
from glassrt.compiler.target import Build
from glassrt.plan.options import BuildOptions
from glassrt.plan.source import SourceModel
from glassrt.runner.comparing import first_index, nans_in
from glassrt.runner.findings import Finding, Kind, StepTensor
from glassrt.runtime.host_arrays import as_host_array
from glassrt.support import dtypes
from glassrt.support.errors import GlassError, notices_to
from glassrt.tools.debugging.executor import Suspect
from glassrt.tools.debugging.reproducer import SmallModel, typed

Arrays = Mapping[str, np.ndarray]


def isolate(
    build: Build, inputs: Arrays, names: Sequence[str], finding: Finding | None = None
) -> tuple[SmallModel, Suspect | None]:
    """With a suspect if one node can be blamed. If the CPU fails, the model is left whole."""
    model = proto_of(build.source)
    wanted = [x for node in model.graph.node if _holds_any(node, names) for x in node.output if x]
    nodes = [n for n in runnable_order(model.graph.node, wanted) if _holds_any(n, names)]
    try:
        values = _values(build, inputs, sorted({*wanted}.union(*map(names_read, nodes))))
    except GlassError:
        nodes = []
    if not nodes:
        return _finished("The model", model, _as_declared(model, inputs), build), None
    suspect = None
    if finding and finding.kind == Kind.NAN:
        makers = (n for n in nodes if any(nans_in(values[x]).any() for x in n.output if x))
        if maker := next(makers, None):
            if build.options.precisions.half == dtypes.FLOAT16:
                values = {**values, **_overflowed(model, maker, values)}
            nodes, suspect = [maker], None if any(subgraphs(maker)) else _blame(maker, values)
    return _cut(build, model, nodes, values), suspect


def _holds_any(node: onnx.NodeProto, names: Sequence[str]) -> bool:
    return any(node_name(inner) in names for inner in with_inner_nodes([node]))


def _values(build: Build, inputs: Arrays, names: list[str]) -> Arrays:
    if not names:
        return {}
    trimmed = proto_of(build.source)
    del trimmed.graph.output[:]
    trimmed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    source = SourceModel(trimmed.SerializeToString(), build.source.weights)
    options = BuildOptions(build.options.precision, precisions=build.options.precisions)
    with notices_to(lambda text: None):
        imported = simulation.import_for([dict(inputs)], source, options, build.target)
        schedule = cpu_schedule(imported.graph, options)
    signature = imported.signature
    feed = {x.name: as_host_array(inputs[x.name], x.name, x.dtype) for x in signature.inputs}
    results = simulation.run(PreparedSchedule(schedule, signature, build.target.emulator), feed)
    return {spec.name: result for spec, result in zip(signature.outputs, results)}


def _overflowed(model: onnx.ModelProto, node: onnx.NodeProto, values: Arrays) -> Arrays:
    """The node's computed operands, with FP16's range. They were fetched with FP32's."""
    computed = {
        x for other in model.graph.node if other.op_type != "Constant" for x in other.output
    }
    names = [x for x in names_read(node) if x in computed and values[x].dtype == dtypes.FLOAT32]
    with np.errstate(over="ignore"):
        narrow = {name: values[name].astype(np.float16) for name in names}
    return {name: np.where(np.isinf(x), x, values[name]) for name, x in narrow.items()}


def _blame(node: onnx.NodeProto, values: Arrays) -> Suspect:
    entries = [("input", x) for x in node.input if x] + [("output", x) for x in node.output if x]
    tensors = [
        StepTensor(number, name, role, values[name].dtype, values[name].shape)
        for number, (role, name) in enumerate(entries)
    ]
    spoiled = next(t for t in tensors if t.role == "output" and nans_in(values[t.name]).any())
    nans = nans_in(values[spoiled.name])
    detail = (
        f'it put NaN in {int(nans.sum())} of the {nans.size} elements of "{spoiled.name}", '
        f"first at {first_index(nans, nans.shape)}"
    )
    floats = [t.name for t in tensors if t.role == "input" and dtypes.is_float(t.dtype)]
    odd = [name for name in floats if not np.isfinite(values[name]).all()]
    advice = f'Its input "{odd[0]}" already has elements that are not finite.' if odd else ""
    finding = Finding(Kind.NAN, detail, spoiled.buffer, advice=advice)
    return Suspect(finding, f'{node.op_type} "{node_name(node)}"', [node_name(node)], tensors)


def _cut(
    build: Build, model: onnx.ModelProto, nodes: list[onnx.NodeProto], values: Arrays
) -> SmallModel:
    made = {name for node in nodes for name in node.output if name}
    read = set().union(*map(names_read, nodes))
    fixed = {tensor.name for tensor in model.graph.initializer}
    fixed.update(node.output[0] for node in model.graph.node if node.op_type == "Constant")
    inputs = {name: values[name] for name in sorted(read - made - fixed)}
    graph = onnx.helper.make_graph(
        nodes,
        "reproducer",
        [typed(name, array) for name, array in inputs.items()],
        [typed(name, values[name]) for name in sorted(made - read)],
        [numpy_helper.from_array(values[name], name) for name in sorted((read - made) & fixed)],
    )
    model.graph.CopyFrom(graph)
    return _finished("The node" if len(nodes) == 1 else "The step", model, inputs, build)


def _as_declared(model: onnx.ModelProto, inputs: Arrays) -> dict[str, np.ndarray]:
    codes = {info.name: info.type.tensor_type.elem_type for info in model.graph.input}
    return {n: x.astype(onnx.helper.tensor_dtype_to_np_dtype(codes[n])) for n, x in inputs.items()}


def _finished(
    what: str, model: onnx.ModelProto, inputs: dict[str, np.ndarray], build: Build
) -> SmallModel:
    """Puts the weights back into the model."""
    for _, tensor in named_tensors(model):
        if tensor.external_data:
            array, _ = tensor_data(tensor, build.source)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    files = [plugin.file for plugin in build.target.plugins.plugins]
    return SmallModel(what, model, inputs, files)
