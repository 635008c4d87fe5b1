"""Holds a node against ONNX's schema, so that converters can trust what they are given."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx

from glassrt.compiler.frontend.registry import NEWEST_KNOWN_OPSET
from glassrt.ir import Value
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError

_Option = onnx.defs.OpSchema.FormalParameterOption
_Attribute = onnx.AttributeProto


class Operand(NamedTuple):
    name: str
    required: bool
    kinds: frozenset[str]


class Rules(NamedTuple):
    operands: list[Operand]
    attribute_types: dict[str, int]


def check_node(node: onnx.NodeProto, domain: str, opset: int, inputs: Sequence[Any]) -> None:
    """Types are compared only by kind: exporters often use one that a later opset allowed."""
    rules = _rules(domain, node.op_type, opset)
    if rules is None:
        return
    for position, operand in enumerate(rules.operands):
        if operand.required and not (position < len(node.input) and node.input[position]):
            raise ModelError(f'its inputs do not fit: "{operand.name}" is required')
    for operand, x in zip(rules.operands, inputs):
        if isinstance(x, Value) and _dtype_kind(x.dtype) not in operand.kinds:
            raise ModelError(f'its input "{operand.name}" cannot be {x.dtype}')
    for attribute in node.attribute:
        wanted = rules.attribute_types.get(attribute.name, attribute.type)
        if attribute.type != wanted and not _stands_for(attribute, wanted):
            given, needed = (
                _Attribute.AttributeType.Name(t).lower() for t in (attribute.type, wanted)
            )
            raise ModelError(f'its attribute "{attribute.name}" must be {needed}, not {given}')


def is_newer_than_known(domain: str, op_type: str, opset: int) -> bool:
    """Whether the operator has, or may have, a version that its converter has not seen."""
    if domain or opset <= NEWEST_KNOWN_OPSET or not onnx.defs.has(op_type):
        return False
    changed = onnx.defs.get_schema(op_type).since_version > NEWEST_KNOWN_OPSET
    return changed or opset > onnx.defs.onnx_opset_version()


def _stands_for(attribute: onnx.AttributeProto, wanted: int) -> bool:
    pair = (attribute.type, wanted)
    return pair in ((_Attribute.INT, _Attribute.FLOAT), (_Attribute.INTS, _Attribute.FLOATS))


@functools.cache
def _rules(domain: str, op_type: str, opset: int) -> Rules | None:
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    newest = {given.name: given.types for given in onnx.defs.get_schema(op_type, domain).inputs}
    operands = [
        Operand(
            given.name,
            given.option != _Option.Optional and position < schema.min_input,
            frozenset(map(_kind, {*given.types, *newest.get(given.name, ())})),
        )
        for position, given in enumerate(schema.inputs)
    ]
    attributes: dict[str, Any] = schema.attributes
    return Rules(operands, {name: int(a.type) for name, a in attributes.items()})


@functools.cache
def _dtype_kind(dtype: DType) -> str:
    return _kind(dtype.name)


def _kind(name: str) -> str:
    """Of a type as ONNX or NumPy spells it: "tensor(uint8)" and "int4" are both "int"."""
    name = name.replace("double", "float")
    return next((kind for kind in ("float", "int", "bool") if kind in name), name)
