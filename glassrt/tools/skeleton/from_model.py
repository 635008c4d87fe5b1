"""Outlines a plugin for each operator of a model that nothing implements."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx

from glassrt.compiler.frontend.inputs import Declared
from glassrt.compiler.frontend.model_file import numpy_dtype, read_model
from glassrt.compiler.frontend.nodes import NodeImporter, decoded
from glassrt.compiler.frontend.order import all_graphs
from glassrt.plugins.formats import Format
from glassrt.plugins.loading import PluginSet
from glassrt.support import dtypes
from glassrt.support.errors import GlassError, PluginError
from glassrt.tools.skeleton.outline import Outline, required

_KINDS = {
    **{"INT": "int", "FLOAT": "float", "STRING": "str", "TENSOR": "tensor"},
    **{"INTS": "ints", "FLOATS": "floats", "STRINGS": "strs"},
}
_MOST_ROUNDS = 64
Types = dict[str, Declared]


def outlines_for_model(path: Path, op_types: Collection[str], plugins: PluginSet) -> list[Outline]:
    """For the given op types or, with none, for all that are unknown."""
    source = read_model(path)
    model = onnx.load_model_from_string(source.graph)
    importer = NodeImporter(model, source, plugins)
    unknown = [node for node, _ in importer.unknown_nodes(model.graph)]
    everything = [node for node, _ in importer.all_nodes(model.graph)]
    nodes = [node for node in everything if node.op_type in op_types] if op_types else unknown
    if absent := set(op_types) - {node.op_type for node in nodes}:
        raise PluginError(f"{path} has no node of the type {sorted(absent)[0]}")
    if not nodes:
        raise PluginError(
            f"GlassRT supports every operator of {path}. To replace one, name it with --op."
        )
    types, guessed = _tensor_types(model)
    return [
        _outline([node for node in nodes if node.op_type == op_type], types, guessed)
        for op_type in dict.fromkeys(node.op_type for node in nodes)
    ]


def _tensor_types(model: onnx.ModelProto) -> tuple[Types, set[str]]:
    """Where inference stops at a node, its outputs are guessed to be like its first input."""
    guessed: set[str] = set()
    for _ in range(_MOST_ROUNDS):
        with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
            model = onnx.shape_inference.infer_shapes(model)
        types: Types = {}
        for graph in all_graphs(model.graph):
            for info in (*graph.output, *graph.value_info, *graph.input):
                with contextlib.suppress(GlassError):
                    types[info.name] = Declared.of(info)
            types |= {
                t.name: Declared(t.name, numpy_dtype(t.data_type), tuple(t.dims))
                for t in graph.initializer
            }
        before = len(guessed)
        for graph in all_graphs(model.graph):
            for node in (node for node in graph.node if node.input and node.input[0] in types):
                like = types[node.input[0]]
                for name in (x for x in node.output if x and x not in types and x not in guessed):
                    code = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
                    dims = (
                        None if like.dims is None else [None if d == "" else d for d in like.dims]
                    )
                    graph.value_info.append(onnx.helper.make_tensor_value_info(name, code, dims))
                    guessed.add(name)
        if len(guessed) == before:
            break
    return types, guessed


def _outline(nodes: Sequence[onnx.NodeProto], types: Types, guessed: set[str]) -> Outline:
    outline = Outline(nodes[0].op_type, {}, {}, [], guessed=True)
    letters: dict[tuple[Any, ...], str] = {}
    kinds = []
    for side, patterns in (("input", outline.inputs), ("output", outline.outputs)):
        for position in range(max(len(getattr(node, side)) for node in nodes)):
            name = f"{side}_{position}"
            names = ["".join(getattr(node, side)[position : position + 1]) for node in nodes]
            tensors = [types.get(tensor) for tensor in names if tensor]
            if side == "input" and "" in names:
                outline.optional.add(name)
            kinds.append(next((x.dtype for x in tensors if x), dtypes.FLOAT32))
            patterns[name] = _pattern(tensors, letters, outline, side, guessed.isdisjoint(names))
    for node in nodes:
        for attribute in node.attribute:
            kind = _KINDS.get(onnx.AttributeProto.AttributeType.Name(attribute.type))
            if kind is None:
                raise PluginError(
                    f'{node.op_type}: a plugin cannot take the attribute "{attribute.name}"'
                )
            everywhere = all(
                any(a.name == attribute.name for a in other.attribute) for other in nodes
            )
            outline.attributes[attribute.name] = required(kind) if everywhere else (kind, None)
            if kind != "tensor":
                value = onnx.helper.get_attribute_value(attribute)
                outline.examples.setdefault(attribute.name, decoded(value))
    for half in (False, True):
        narrow = "fp16" if half else "fp32"
        entries = [
            narrow if dtypes.compute_type(kind) == dtypes.FLOAT32 else kind.name for kind in kinds
        ]
        outline.formats.append(Format.parse("+".join(entries), len(entries)))
    outline.formats = list(dict.fromkeys(outline.formats))
    return outline


def _pattern(
    tensors: Sequence[Declared | None],
    letters: dict[tuple[Any, ...], str],
    outline: Outline,
    side: str,
    sure: bool,
) -> str | None:
    """Axes that are equal in every node get one name."""
    shapes = [None if tensor is None else tensor.dims for tensor in tensors]
    first = next((text for text in outline.inputs.values() if text is not None), "1")
    has_rank = None not in shapes and len({len(shape or ()) for shape in shapes}) == 1
    if not has_rank or not (sure or side == "input"):
        if side == "output":
            return first
        return None if "..." in outline.inputs.values() else "..."
    dims = []
    for axis, sizes in enumerate(zip(*(shape or () for shape in shapes))):
        anonymous = any(size == "" or str(size).startswith("unk__") for size in sizes)
        fixed = len(set(sizes)) == 1 and isinstance(sizes[0], int)
        key = ("axis", axis) if anonymous and side == "output" else sizes
        if side == "input" and (key not in letters or "" in sizes):
            name = f"D{len(set(letters.values()))}"
            letters[key if "" not in sizes else (len(letters),)] = name
            letters.setdefault(("axis", axis), name)
            dims.append(name)
        else:
            dims.append(
                letters.get(key) or (str(sizes[0]) if fixed else letters.get(("axis", axis), "1"))
            )
    return ", ".join(dims)
