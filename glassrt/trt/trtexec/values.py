"""The small languages of trtexec's flag values. Each reader raises ValueError with the cause."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from glassrt.plan.options import shape_parts
from glassrt.trt.enums import DataType, MemoryPoolType, TensorFormat, mask_of

T = TypeVar("T")
TYPES = {
    "fp32": DataType.FLOAT,
    "fp16": DataType.HALF,
    "bf16": DataType.BF16,
    **{name: DataType[name.upper()] for name in ("int32", "int64", "int8", "uint8", "bool")},
    **{name: DataType[name.upper()] for name in ("fp8", "int4")},
}
_FORMATS = {"chw": TensorFormat.LINEAR} | {f.name.lower(): f for f in TensorFormat}
_POOLS = {
    "workspace": MemoryPoolType.WORKSPACE,
    "dlaSRAM": MemoryPoolType.DLA_MANAGED_SRAM,
    "dlaLocalDRAM": MemoryPoolType.DLA_LOCAL_DRAM,
    "dlaGlobalDRAM": MemoryPoolType.DLA_GLOBAL_DRAM,
    "tacticSharedMem": MemoryPoolType.TACTIC_SHARED_MEMORY,
}


class IOFormat(NamedTuple):
    dtype: DataType | None
    formats: int


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            raise ValueError(f"it must be {'an integer' if kind is int else 'a number'}") from None
        if not low <= value <= high or value == math.inf:
            raise ValueError(f"it must be from {low}" + (f" to {high}" if high != math.inf else ""))
        return value

    return read


def path(text: str) -> Path:
    if not text:
        raise ValueError("it must be a path")
    return Path(os.path.expanduser(text))  # a shell leaves the ~ in --flag=~/file


def choice(*names: str) -> Callable[[str], str]:
    return lambda text: _look_up(dict(zip(names, names)), text)


def _look_up(table: Mapping[str, T], text: str) -> T:
    for name, value in table.items():
        if name.lower() == text.lower():
            return value
    raise ValueError(f"{text!r} is not one of {', '.join(table)}")


def named(read: Callable[[str], T], rest: str = "") -> Callable[[str], dict[str, T]]:
    """Reads NAME:VALUE,... Quotes keep a name whole; failing those, its last colon ends it.

    `rest` is a pattern for how a value may go on after a comma.
    """
    item_pattern = rf"""(?:^|(?<=,))((?:'[^']*'|"[^"]*")?[^,]*{rest})(?:,|$)"""

    def read_all(text: str) -> dict[str, T]:
        found = {}
        for item in re.findall(item_pattern, text):
            if not (item := item.rstrip(",")):
                continue
            match = re.fullmatch(r"""(['"])(.*?)\1:(.*)|()(.+):(.*)""", item, re.DOTALL)
            if match is None:
                raise ValueError(f"{item!r} is not of the form NAME:VALUE")
            name, value = match.group(2, 3) if match[1] else match.group(5, 6)
            found[name] = read(value)
        return found

    return read_all


def names(text: str) -> list[str]:
    return [name.strip("'") for name in text.split(",") if name]


def for_name(given: Mapping[str, T], name: str) -> T | None:
    """An exact name wins; then the last pattern that fits, with `*` for any text."""
    if name in given:
        return given[name]
    return next((given[key] for key in reversed(list(given)) if matches(key, name)), None)


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL))


def shape(text: str) -> tuple[int, ...]:
    """Reads 1x3x8, 1,3,8 or [1, 3, 8]. A shape input's values may be negative."""
    parts = shape_parts(text)
    if not all(re.fullmatch(r"-?[0-9]+", part) for part in parts):
        raise ValueError(f"{text!r} is not a shape such as 1x3x224x224")
    return tuple(map(int, parts))


def shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Reads NAME:SHAPE,... A comma is the shape's own if only a size follows it."""
    return named(shape, rest=r"(?:,[-0-9\s\])]*(?=,|$))*")(text)


def shape_text(sizes: Any) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def types(text: str) -> list[DataType]:
    return [_look_up(TYPES, name) for name in text.split("+")]


def io_formats(text: str) -> list[IOFormat]:
    def read(item: str) -> IOFormat:
        dtype, _, formats = item.rpartition(":")
        mask = mask_of(_look_up(_FORMATS, name) for name in formats.split("+"))
        return IOFormat(_look_up(TYPES, dtype) if dtype else None, mask)

    return list(map(read, text.split(",")))


def memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([KMG])(?:i?B)?|(B))?", text, re.IGNORECASE)
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 512 (MiB) or 1.5G")
    return int(float(match[1]) * 1024 ** "BKMG".index((match[2] or match[3] or "M").upper()))


def memory_pools(text: str) -> dict[Any, int]:
    return {_look_up(_POOLS, pool): size for pool, size in named(memory_size)(text).items()}


def percentiles(text: str) -> list[float]:
    return list(map(number(float, 0, 100), text.split(",")))


def switches(text: str) -> list[str]:
    items = list(filter(None, text.split(",")))
    if not all(re.fullmatch(r"[+-]\w+", item) for item in items):
        raise ValueError("each item must be a name after + or -")
    return items


def duration(text: str) -> float:
    return math.inf if text.strip() in ("-1", "-1.0") else number(float, 0)(text)
