"""What a file says of its inputs and outputs, for a model that cannot be imported yet."""

from __future__ import annotations

import contextlib
import dataclasses

import onnx

from glassrt import symbolic as sym
from glassrt.compiler.frontend.extra_outputs import add_outputs
from glassrt.compiler.frontend.inputs import Declared, declared_inputs, io_dtype, symbolic_inputs
from glassrt.compiler.frontend.layouts import check_layout_names, laid_out
from glassrt.compiler.frontend.model_file import graph_of, proto_of
from glassrt.compiler.frontend.order import runnable_order
from glassrt.plan.options import BuildOptions
from glassrt.plan.signature import ANY_RANK, Signature, TensorSpec
from glassrt.plan.source import SourceModel


def declared_signature(source: SourceModel, options: BuildOptions) -> Signature:
    model = proto_of(source)
    add_outputs(model.graph, options.extra_outputs)
    inputs, outputs = input_specs(source, options), _output_specs(model, options)
    check_layout_names(options.io_layouts, inputs + outputs)

    def in_memory(spec: TensorSpec) -> TensorSpec:
        # A declared rank may be missing or stale, so only a compilation can refuse a layout.
        return laid_out(spec, options.io_layouts.get(spec.name)) if len(spec.shape) > 2 else spec

    return Signature(list(map(in_memory, inputs)), list(map(in_memory, outputs)))


def input_specs(source: SourceModel, options: BuildOptions) -> list[TensorSpec]:
    inputs = declared_inputs(graph_of(source))
    ranked = [x for x in inputs if x.dims is not None or x.name in options.shapes]
    specs = {spec.name: spec for spec in symbolic_inputs(ranked, options.shapes)}
    return [
        dataclasses.replace(
            specs.get(x.name) or TensorSpec(x.name, x.dtype, ANY_RANK),
            dtype=io_dtype(x.name, x.dtype, options.io_dtypes),
        )
        for x in inputs
    ]


def _output_specs(model: onnx.ModelProto, options: BuildOptions) -> list[TensorSpec]:
    typed = all(info.type.tensor_type.elem_type for info in model.graph.output)
    inferred = {} if typed else _inferred_types(model)
    specs = {}
    for info in model.graph.output:
        if info.type.WhichOneof("value") in (None, "tensor_type"):
            tensor = info.type.tensor_type
            # The last resort stands only until the first compilation shows the type.
            tensor.elem_type = tensor.elem_type or inferred.get(info.name, onnx.TensorProto.FLOAT)
        declared = Declared.of(info)
        dims = (d if isinstance(d, int) else sym.symbol(d or "?") for d in declared.dims or ())
        specs[info.name] = TensorSpec(
            info.name,
            io_dtype(info.name, declared.dtype, options.io_dtypes),
            ANY_RANK if declared.dims is None else tuple(dims),
        )
    return list(specs.values())


def _inferred_types(model: onnx.ModelProto) -> dict[str, int]:
    """ONNX's own inference, which needs sorted nodes and knows only the standard's operators."""
    graph = model.graph
    nodes = runnable_order(graph.node, [info.name for info in graph.output])
    in_order = onnx.ModelProto()
    in_order.CopyFrom(model)
    del in_order.graph.node[:], in_order.graph.output[:]
    in_order.graph.node.extend(nodes)
    with contextlib.suppress(Exception):  # of many kinds; the import will say what is wrong
        graph = onnx.shape_inference.infer_shapes(in_order).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: code for name, code in types.items() if code}
