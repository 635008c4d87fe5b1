"""The creator of one of TensorRT's C++ plugins. Each of its nodes gets a Plugin of its own.

libnvinfer answers questions about it (native/nvinfer/plugins/questions.cpp):

    start                                    whether there is a GPU, whose driver it then starts
    creators, library                        the creators in it, or with "" in the whole process
    count, plugin                            how many outputs it has
    outputs, plugin, types, shapes, values   their types, and its shape rule as a list of steps
    formats, plugin, tensors, options        the combinations that it supports, with their tactics
    state, plugin, tensors, tactic           its serialized form, and the bytes of its workspace
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glassrt.plugins.plugin import Plugin
from glassrt.runtime import nvinfer
from glassrt.support import dtypes, tagged_values
from glassrt.support.errors import ModelError

SERIALIZED = "tensorrt_serialized"  # an attribute for deserializePlugin, in place of fields
# By the numbers of PluginFieldType. The others are bytes to us.
_NUMBERS = {0: "float16", 1: "float32", 2: "float64", 3: "int8", 4: "int16", 5: "int32"}
_NUMBERS |= {9: "bfloat16", 10: "int64"}
_FIELD_TYPES = {name: number for number, name in _NUMBERS.items()}
_CHAR = 6
Ask = Callable[[bytes], bytes]


class Creator(Plugin):
    def __init__(self, described: Sequence[Any], library: Path | None, ask: Ask) -> None:
        """`ask` reaches the process that it is registered in. With no library, only that has it."""
        name, version, namespace, file = map(os.fsdecode, described[:4])
        super().__init__(name, inputs=[], outputs=["outputs"], version=version, namespace=namespace)
        self.library, self.ask_owner = library, ask
        self.file = str(library or file or "the program itself")
        self.is_v3, self.release_mark = bool(described[4]), described[5]
        self.field_types = {os.fsdecode(name): kind for name, kind in described[6] if name}

    @property
    def identity(self) -> tuple[str, str | None, str | None]:
        return self.op_type, self.version, self.namespace

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Creator) and other.identity == self.identity
        return same and other.file == self.file  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.identity)

    def has_format(self, text: str, attributes: Mapping[str, Any]) -> bool:
        return nvinfer.STATE in attributes

    def described_for(self, node: str, attributes: Mapping[str, Any]) -> list[Any]:
        """The `plugin` of a question."""
        fields: Any = [[name, *self._field(name, value)] for name, value in attributes.items()]
        if SERIALIZED in attributes:
            fields = bytes(attributes[SERIALIZED])
        return [*self.identity, self.library or "", node, fields]

    def count_outputs(self, inputs: Any, attributes: Mapping[str, Any]) -> int:
        question = ["count", self.described_for(self.op_type, attributes)]
        return nvinfer.result_of(self.ask_owner(tagged_values.encoded(question)))

    def _field(self, name: str, value: Any) -> tuple[int, bytes]:
        """The attribute's own type decides the field's, but the creator may ask for 64 bits."""
        listed = self.field_types.get(name, _CHAR)
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            value = b"\0".join(value)
        if isinstance(value, bytes):
            return _CHAR, value
        if isinstance(value, np.ndarray) and value.dtype in (dtypes.UINT8, dtypes.BOOL):
            return _CHAR if listed in _NUMBERS else listed, value.tobytes()
        array, wanted = np.asarray(value), _NUMBERS.get(listed, "")
        kind = "float" if dtypes.is_float(array.dtype) else "int"
        if (not array.size and wanted) or wanted in (f"{kind}32", f"{kind}64"):
            stored = wanted
        else:
            stored = array.dtype.name if isinstance(value, np.ndarray) else f"{kind}32"
        if stored not in _FIELD_TYPES:
            raise ModelError(f'its attribute "{name}" is {array.dtype}, which no field can hold')
        converted = array.astype(dtypes.by_name(stored))
        if kind == "int" and (converted != array).any():
            raise ModelError(f'its attribute "{name}" has a value that {stored} cannot hold')
        return _FIELD_TYPES[stored], converted.tobytes()


def described_creators(library: Path | None, ask: Ask = nvinfer.ask) -> list[Any]:
    return nvinfer.result_of(ask(tagged_values.encoded(["creators", library or ""])))


def creators_in(library: Path) -> list[Creator]:
    return [Creator(x, library, nvinfer.ask) for x in described_creators(library)]


def files_with_creators() -> set[Path]:
    """Of the libraries that this process has loaded."""
    described = described_creators(None) if nvinfer.loaded() else []
    return {Path(os.fsdecode(x[3])) for x in described if x[3]}
