"""Reads a plugin's inputs and attributes from the type hints of its shape rule."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from glassrt.plugins.attributes import REQUIRED, Attribute
from glassrt.trt.python_plugins.tensors import TensorDesc


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except NameError as error:
        raise ValueError(f"the type hints of {function.__name__} cannot be read: {error}") from None


def parameters_of(rule: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The inputs' names, and the attributes' annotations."""
    hints, names = hints_of(rule), list(inspect.signature(rule).parameters)
    if missing := [name for name in names if name not in hints]:
        raise ValueError(f'the parameter "{missing[0]}" of {rule.__name__} needs a type hint')
    inputs = [name for name in names if hints[name] is TensorDesc]
    if names[: len(inputs)] != inputs:
        raise ValueError(f"{rule.__name__} must take its tensors before its attributes")
    if taken := {"outputs", "stream", "tactic"}.intersection(names):
        raise ValueError(f'"{taken.pop()}" cannot name an input or an attribute')
    return inputs, {name: hints[name] for name in names[len(inputs) :]}


def attributes_of(rule: Callable[..., Any], kinds: Mapping[str, Any]) -> dict[str, Attribute]:
    attributes = {}
    for name, kind in kinds.items():
        if kind not in (int, float, str, bool, bytes):
            if np.ndarray not in (kind, typing.get_origin(_expanded(kind))):
                raise ValueError(
                    f'the attribute "{name}" must be int, float, str, bool, bytes or an NDArray'
                )
            kind = np.ndarray
        default = inspect.signature(rule).parameters[name].default
        attributes[name] = Attribute(
            kind, REQUIRED if default is inspect.Parameter.empty else default
        )
    return attributes


def _expanded(kind: Any) -> Any:
    """From NumPy 2.5 on, NDArray is an alias that has to be looked into."""
    value = getattr(typing.get_origin(kind) or kind, "__value__", None)
    return kind if value is None else value[typing.get_args(kind) or Any]


def element_type(kind: Any) -> Any:
    """Of NDArray[np.int32] and the like; None if the annotation does not say."""
    found = [x for part in typing.get_args(_expanded(kind))[1:] for x in typing.get_args(part)]
    is_type = found and isinstance(found[0], type) and issubclass(found[0], np.generic)
    return found[0] if is_type and found[0] in np.sctypeDict.values() else None
