"""Makes tensors from inside a model outputs too."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

import onnx

from glassrt.compiler.frontend.order import with_inner_nodes
from glassrt.support.errors import BuildError


def add_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    described = {info.name: info for info in (*graph.value_info, *graph.input)}
    tensors = [name for node in graph.node for name in node.output if name]
    tensors += [item.name for items in (graph.input, graph.initializer) for item in items]
    outputs, known = {info.name for info in graph.output}, set(tensors)
    for name in names:
        if name not in known:
            raise BuildError(
                f'extra_outputs names "{name}", {_why_no_tensor(graph, name, tensors)}'
            )
        if name not in outputs:
            graph.output.append(described.get(name) or onnx.ValueInfoProto(name=name))


def _why_no_tensor(graph: onnx.GraphProto, name: str, tensors: list[str]) -> str:

    for node in graph.node:
        if node.name == name:
            return f"which is a node; its outputs are {list(node.output)}"
        if any(name in inner.output for inner in with_inner_nodes([node])):
            return f'which exists only inside the {node.op_type} "{node.name}"'
    close = difflib.get_close_matches(name, tensors)
    return "which is no tensor of the model" + (f"; the nearest names are {close}" if close else "")
