"""A format is one type and one layout for each of a plugin's inputs and outputs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.support.errors import PluginError

_SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_OTHERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_TYPES = {name: name for name in (*_SHORT, *_OTHERS)} | {b: a for a, b in _SHORT.items()}
LAYOUTS = ("linear", "channels_last")


@dataclass(frozen=True)
class Format:
    types: tuple[DType, ...]  # of the inputs, then the outputs
    layouts: tuple[str, ...]
    tactic: int = 0  # tells apart a plugin's ways to compute one format

    @classmethod
    def parse(cls, text: str, count: int) -> Format:
        """Reads "fp16:channels_last + int32 + fp16". A single entry stands for every tensor."""
        listed, tactic = re.split(r"#(\d+)$|$", str(text), maxsplit=1)[:2]
        entries = [entry.strip().lower().partition(":") for entry in re.split("[+,]", listed)]
        entries *= count if len(entries) == 1 else 1
        if len(entries) != count:
            raise PluginError(
                f"the format {text!r} has {len(entries)} entries, for {count} inputs and outputs"
            )
        for kind, _, layout in entries:
            if kind not in _TYPES:
                known = ", ".join([*_SHORT.values(), *_OTHERS])
                raise PluginError(f"the format {text!r} has the type {kind!r}; choose from {known}")
            if layout not in ("", *LAYOUTS):
                raise PluginError(
                    f"the format {text!r} has the layout {layout!r}; choose from {LAYOUTS}"
                )
        return cls(
            tuple(dtypes.by_name(_TYPES[kind]) for kind, _, _ in entries),
            tuple(layout or "linear" for _, _, layout in entries),
            int(tactic or 0),
        )

    def __str__(self) -> str:
        return "+".join(
            _SHORT.get(dtype.name, dtype.name) + (f":{layout}" if layout != "linear" else "")
            for dtype, layout in zip(self.types, self.layouts)
        ) + (f"#{self.tactic}" if self.tactic else "")

    @property
    def narrowest_float(self) -> DType | None:
        order = (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)
        return next((dtype for dtype in order if dtype in self.types), None)
