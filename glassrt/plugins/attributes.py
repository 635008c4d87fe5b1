"""A plugin's typed attributes."""

from __future__ import annotations

import numbers
import typing
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt.support.errors import ModelError, PluginError

KINDS: dict[str, Any] = {
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "bytes": bytes,
    "ints": list[int],
    "floats": list[float],
    "strs": list[str],
    "tensor": np.ndarray,
}
REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "REQUIRED"})()


@dataclass(frozen=True)
class Attribute:
    """`kind` is int, float, bool, str, bytes, a list of the first two or of str, or np.ndarray."""

    kind: Any
    default: Any = REQUIRED

    @classmethod
    def of(cls, name: str, declared: Any) -> Attribute:
        """From an Attribute, from a kind alone, or from a default alone."""
        if not isinstance(declared, Attribute):
            is_kind = isinstance(declared, type) or typing.get_origin(declared) is not None
            declared = cls(declared) if is_kind else cls(_kind_of(declared), declared)
        if declared.kind not in KINDS.values():
            raise PluginError(
                f'the attribute "{name}" must be int, float, bool, str, bytes, list[int], '
                "list[float], list[str] or np.ndarray, or a default of such a type"
            )
        if declared.default is REQUIRED or declared.default is None:
            return declared
        try:
            return cls(declared.kind, declared.convert(name, declared.default))
        except ModelError as error:
            raise PluginError(f"the default does not fit: {error}") from None

    @property
    def kind_name(self) -> str:
        return next(name for name, kind in KINDS.items() if kind == self.kind)

    def convert(self, name: str, value: Any) -> Any:
        items = typing.get_args(self.kind)
        if items and isinstance(value, np.ndarray):
            value = value.ravel().tolist()
        try:
            if not items:
                return _converted(self.kind, value)
            return [
                _converted(items[0], x)
                for x in (value if isinstance(value, list | tuple) else [value])
            ]
        except TypeError:
            raise ModelError(
                f'its attribute "{name}" must be {self.kind_name}, not {value!r:.60}'
            ) from None


def _kind_of(default: Any) -> Any:
    if isinstance(default, list | tuple) and default:
        return list[float if any(isinstance(x, float) for x in default) else type(default[0])]  # type: ignore[misc]
    return type(default)


def _converted(kind: Any, value: Any) -> Any:
    if kind is str and isinstance(value, bytes):
        return value.decode(errors="replace")
    if kind is not np.ndarray and isinstance(value, np.ndarray | np.generic):
        if kind is bytes and value.dtype == np.uint8:
            return value.tobytes()
        value = value if value.ndim else value.item()
    if kind is np.ndarray and isinstance(value, list):
        return np.array(value, np.float32 if any(isinstance(x, float) for x in value) else None)
    accepted = {int: numbers.Integral, bool: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted):
        raise TypeError
    return value if kind is np.ndarray else kind(value)
