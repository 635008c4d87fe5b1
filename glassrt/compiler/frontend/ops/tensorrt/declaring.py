"""Registers a plugin's function. No ONNX schema vouches for its node, so its signature does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from glassrt.compiler.frontend.registry import ANY_DOMAIN, onnx_op, static_array
from glassrt.ir import Value
from glassrt.support import dtypes
from glassrt.support.errors import ModelError, UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])
_Parameter = inspect.Parameter
_SCALARS: dict[str, tuple[Any, str]] = {
    "int": (int, "an integer"),
    "float": (int | float, "a number"),
    "str": (str, "a string"),
}


def built_in(*op_types: str, versions: Sequence[str] = ("1",)) -> Callable[[F], F]:
    """Like onnx_op. Every plugin's node may also have plugin_version and plugin_namespace."""

    def register(function: F) -> F:
        signature = inspect.signature(function)
        parameters = signature.parameters

        @functools.wraps(function)
        def checked(
            *inputs: Any, plugin_version: Any = "1", plugin_namespace: Any = "", **attributes: Any
        ) -> Any:
            if str(plugin_version) not in versions:
                raise UnsupportedError(
                    f"plugin_version is {plugin_version!r}, and the built-in operator is version "
                    + " or ".join(versions)
                )
            for parameter, x in zip(parameters.values(), inputs):
                if not isinstance(x, Value) and not (x is None and parameter.default is None):
                    raise ModelError(f'its input "{parameter.name}" must be a tensor')
            typed = {name: _typed(parameters[name], given) for name, given in attributes.items()}
            return function(*inputs, **typed)

        common = [
            _Parameter(name, _Parameter.KEYWORD_ONLY, default="")
            for name in ("plugin_version", "plugin_namespace")
        ]
        checked.__signature__ = signature.replace(parameters=[*parameters.values(), *common])  # type: ignore[attr-defined]
        vars(checked)["versions"] = versions
        onnx_op(*op_types, domain=ANY_DOMAIN)(checked)
        return function

    return register


def require_floats(**inputs: Value | None) -> None:
    for name, x in inputs.items():
        if x is not None and not dtypes.is_float(x.dtype):
            raise ModelError(f'its input "{name}" cannot be {x.dtype}')


def _typed(parameter: _Parameter, given: Any) -> Any:
    """TensorRT hands a plugin an array for every attribute, so 3, [3] and a tensor are all one."""
    kind = str(parameter.annotation).removesuffix(" | None")
    item = kind.removeprefix("list[").removesuffix("]")
    if item not in _SCALARS:
        return given
    if isinstance(given, Value):
        given = static_array(given).ravel().tolist()
    items = given if isinstance(given, list) else [given]
    allowed, name = _SCALARS[item]
    if not all(isinstance(x, allowed) for x in items) or (item == kind and len(items) != 1):
        wanted = name if item == kind else f"a list, each item {name}"
        raise ModelError(f'its attribute "{parameter.name}" must be {wanted}')
    return items[0] if item == kind else items
