"""Operators defined by other operators: the model's own functions, and the standard's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from glassrt.compiler.frontend.order import domain_of
from glassrt.ir import Value
from glassrt.support.errors import UnsupportedError


def standard_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The operator's schema, if the standard defines it by a function."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None  # type: ignore[attr-defined]


def standard_body(node: onnx.NodeProto, opset: int, inputs: Sequence[Any]) -> onnx.FunctionProto:
    schema: Any = standard_schema(domain_of(node), node.op_type, opset)
    # A body ignores what it does not know, such as an attribute that a later opset added.
    unknown = [a.name for a in node.attribute if a.name not in schema.attributes]
    if unknown:
        raise UnsupportedError(
            f"its attributes {unknown} are not understood by onnx {onnx.__version__}"
        )
    if any(node.input[schema.max_input :]):
        raise UnsupportedError(f"onnx {onnx.__version__} knows {schema.max_input} inputs for it")
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type_proto(value).SerializeToString() for value in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(version)
    body = onnx.FunctionProto.FromString(data)
    body.attribute_proto.extend(
        attribute.default_value
        for attribute in schema.attributes.values()
        if attribute.default_value.name
    )
    return body


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    _resolve(copy.node, {a.name: a for a in (*function.attribute_proto, *call.attribute)})
    return copy.node


def _resolve(nodes: Sequence[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _resolve(attribute.g.node, given)


def _type_proto(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape
    )
