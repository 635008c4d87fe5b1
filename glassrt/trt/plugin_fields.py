"""The named arrays from which a creator makes a plugin."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassrt.support import dtypes
from glassrt.trt.enums import _numbered

PluginFieldType = _numbered(
    "PluginFieldType",
    "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 CHAR DIMS UNKNOWN BF16 INT64 FP8 INT4 FP4",
)
TensorRTPhase = _numbered("TensorRTPhase", "BUILD RUNTIME")
_NUMBERS = {
    PluginFieldType[name]: dtypes.by_name(name.lower())
    for name in ("FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32", "INT64")
} | {PluginFieldType.BF16: dtypes.BFLOAT16}


class PluginField:
    def __init__(self, name: str = "", data: Any = None, type: Any = None) -> None:
        self.name, self.data = name, data
        self.type = PluginFieldType.UNKNOWN if type is None else PluginFieldType(type)

    def __repr__(self) -> str:
        return f"<PluginField {self.name!r}: {self.type.name}>"

    @property
    def size(self) -> int:
        return 0 if self.data is None else len(self._contents())

    def _contents(self) -> bytes | np.ndarray:
        """Text, or flat numbers. An array keeps its own values, even if `type` says otherwise."""
        data = self.data.encode() if isinstance(self.data, str) else self.data
        if isinstance(data, bytes | bytearray):
            dtype = _NUMBERS.get(self.type)
            return bytes(data) if dtype is None else np.frombuffer(data, dtype)
        array = np.asarray(data).ravel()
        if array.dtype.kind == "U":
            return "".join(array.tolist()).encode()
        is_text = array.dtype.kind == "S" or self.type == PluginFieldType.CHAR
        return array.tobytes() if is_text else array

    def _as_typed(self) -> bytes | np.ndarray:
        contents, dtype = self._contents(), _NUMBERS.get(self.type)
        if isinstance(contents, bytes):
            return contents
        return contents.tobytes() if dtype is None else contents.astype(dtype)


class PluginFieldCollection(list[PluginField]):
    pass


def field_type(kind: str) -> Any:
    """For the name of an attribute's kind, such as "int" or "floats"."""
    names = {"int": "INT32", "bool": "INT32", "float": "FLOAT32", "str": "CHAR"}
    return PluginFieldType[names.get(kind.removesuffix("s"), "UNKNOWN")]
