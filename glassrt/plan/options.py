"""What a build is asked to do."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from glassrt.plan.library_calls import LIBRARIES
from glassrt.plan.precisions import EIGHT_BIT, PRECISIONS, WEIGHT_PRECISIONS, WITH_FP8, Precisions
from glassrt.support import dtypes
from glassrt.support.arguments import (
    BY_NAME,
    INTEGER,
    NUMBER,
    SWITCH,
    TEXT,
    Kind,
    is_collection,
    optional,
    require,
)
from glassrt.support.errors import BuildError

DEFAULT_OPT_LEVEL = 3
_IO_LAYOUTS = ("linear", "channels_last")
_IO_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Profile(NamedTuple):
    """The smallest, the typical and the largest shape of an input."""

    low: tuple[int, ...]
    opt: tuple[int, ...]
    high: tuple[int, ...]


@dataclass(frozen=True)
class BuildOptions:
    """The part of a build that an engine file keeps, to rebuild from."""

    precision: str = "fp32"
    shapes: dict[str, Profile] = field(default_factory=dict)
    io_dtypes: dict[str, str] = field(default_factory=dict)
    opt_level: int = DEFAULT_OPT_LEVEL
    force_64bit_indices: bool = False
    io_layouts: dict[str, str] = field(default_factory=dict)
    extra_outputs: tuple[str, ...] = ()
    # The op types that plugins took, with the names of their files. Those are never opened.
    plugins: dict[str, str] = field(default_factory=dict)
    precisions: Precisions = field(default_factory=Precisions)
    memory_limit: int | None = None  # bytes; by default, what the GPU has free
    tactic_sources: tuple[str, ...] = tuple(LIBRARIES)  # that may compete, where installed
    state: dict[str, str] = field(default_factory=dict)  # for each such input, its output

    def __post_init__(self) -> None:
        object.__setattr__(self, "precisions", replace(self.precisions, default=self.precision))

    @property
    def precision_as_given(self) -> str:
        return self.precision + WITH_FP8 if self.precisions.explicit_fp8 else self.precision

    @classmethod
    def parse(
        cls,
        precision: str = "fp32",
        shapes: Mapping[str, Any] | None = None,
        io_dtypes: Mapping[str, Any] | None = None,
        opt_level: int = DEFAULT_OPT_LEVEL,
        force_64bit_indices: bool = False,
        io_layouts: Mapping[str, Any] | None = None,
        extra_outputs: Iterable[str] | str | None = None,
        plugins: Mapping[str, str] | None = None,
        precisions: Mapping[str, Any] | None = None,
        node_precisions: Mapping[str, Any] | None = None,
        memory_limit: int | str | None = None,
        tactic_sources: Iterable[str] | str | None = None,
        weight_precision: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> BuildOptions:
        """`precisions` has the fields that an engine file kept."""
        explicit_fp8 = str(precision).lower().endswith(WITH_FP8)
        precision = _precision(str(precision)[: -len(WITH_FP8)] if explicit_fp8 else precision)
        require(INTEGER, BuildError, opt_level=opt_level)
        require(SWITCH, BuildError, force_64bit_indices=force_64bit_indices)
        if opt_level not in range(6):
            raise BuildError(f"the optimization level must be 0 to 5, not {opt_level!r}")
        for what, given in {
            "shapes": shapes,
            "io_dtypes": io_dtypes,
            "io_layouts": io_layouts,
            "node_precisions": node_precisions,
        }.items():
            require(optional(BY_NAME), BuildError, **{what: given})
            for name in given or ():
                require(TEXT, BuildError, **{f"a name in {what}": name})
        overrides = {str(name): _precision(p) for name, p in (node_precisions or {}).items()}
        chosen: Mapping[str, Any] = precisions or {
            "overrides": overrides,
            "explicit_fp8": explicit_fp8,
            "weights": weight_precision,
        }
        weights = _weight_precision(chosen.get("weights"), precision)
        return cls(
            precision,
            {name: _profile(name, given) for name, given in (shapes or {}).items()},
            {name: _io_dtype(name, given) for name, given in (io_dtypes or {}).items()},
            int(opt_level),
            bool(force_64bit_indices),
            {name: _io_layout(name, given) for name, given in (io_layouts or {}).items()},
            _tensor_names(extra_outputs),
            dict(plugins or {}),
            Precisions(**{**chosen, "weights": weights}),
            parse_memory_limit(memory_limit),
            _tactic_sources(tactic_sources),
            state=dict(state or {}),
        )


def shape_parts(text: str) -> list[str]:
    """Splits 1x3x8, 1,3,8 or [1, 3, 8]. An empty text, or "scalar", has no dims."""
    inner = text.strip().strip("[]()").strip().rstrip(",")
    if inner.lower() in ("", "scalar"):
        return []
    return re.split(r"\s*[xX,\u00d7]\s*", inner)


def parse_shape(text: str) -> tuple[int, ...]:
    parts = shape_parts(text)
    if not all(part.isascii() and part.isdigit() and len(part) < 20 for part in parts):
        raise BuildError(f"cannot read {text!r} as a shape; write it like 1x3x224x224")
    return tuple(map(int, parts))


def parse_memory_limit(given: Any) -> int | None:
    """Bytes, or a text such as 14GiB, 1.5 GB or 512m. A bare K, M, G or T is a power of 1024."""
    if given is None:
        return None
    require(Kind(NUMBER.types | str, "bytes or a text"), BuildError, memory_limit=given)
    text = str(given).strip().lower()
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d*)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?b?)|b)?", text, re.ASCII
    )
    if match:
        number, prefix, suffix = match.groups()
        unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
        if (nbytes := int(Decimal(number) * unit)) > 0:
            return nbytes
    raise BuildError(f"cannot read {given!r} as a memory limit; give bytes, or write it like 14GiB")


def _tensor_names(given: Any) -> tuple[str, ...]:
    several = is_collection(given)
    names = list(given) if several else [] if given is None else [given]
    if not all(isinstance(name, str) for name in names):
        raise BuildError(f"extra_outputs must be the names of tensors, not {given!r}")
    return tuple(dict.fromkeys(names))


def _tactic_sources(given: Any) -> tuple[str, ...]:
    if given is None:
        return tuple(LIBRARIES)
    names = list(given) if is_collection(given) else str(given).split(",")
    chosen = {str(name).strip().lower() for name in names} - {"none", ""}
    if unknown := chosen - LIBRARIES.keys():
        raise BuildError(
            f"tactic_sources has the unknown name {min(unknown)!r}; "
            f"choose from {[*LIBRARIES, 'none']}"
        )
    return tuple(name for name in LIBRARIES if name in chosen)


def _precision(given: Any) -> str:
    if str(given).lower() not in PRECISIONS:
        raise BuildError(f"unknown precision {given!r}; choose from {PRECISIONS}")
    return str(given).lower()


def _weight_precision(given: Any, precision: str) -> str | None:
    if given is None:
        return None
    if str(given).lower() not in WEIGHT_PRECISIONS:
        raise BuildError(f"unknown weight_precision {given!r}; choose from {WEIGHT_PRECISIONS}")
    if precision in EIGHT_BIT:
        raise BuildError(
            f"the precision {precision} already rounds weights, and activations too. "
            "Use weight_precision with fp16, bf16, tf32 or fp32"
        )
    return str(given).lower()


def as_shape(name: str, given: Any) -> tuple[int, ...]:
    if isinstance(given, str):
        return parse_shape(given)
    try:
        shape = tuple(operator.index(size) for size in given)
    except TypeError:
        raise BuildError(f'the shape for "{name}" must be integers, not {given!r}') from None
    if any(size < 0 for size in shape):
        raise BuildError(f'the shape for "{name}" has a negative size: {list(shape)}')
    return shape


def _profile(name: str, given: Any) -> Profile:
    if isinstance(given, str):
        given = given.split(":")
    elif isinstance(given, Mapping):
        by_key = {str(key).lower(): shape for key, shape in given.items()}
        if by_key.keys() != {"min", "opt", "max"}:
            raise BuildError(f'give "{name}" the keys min, opt and max, not {list(given)}')
        given = [by_key["min"], by_key["opt"], by_key["max"]]
    elif isinstance(given, np.ndarray):
        given = given.tolist()
    several = isinstance(given, Sequence) and given and hasattr(given[0], "__len__")
    shapes = [as_shape(name, shape) for shape in (given if several else [given])]
    if len(shapes) not in (1, 3):
        raise BuildError(f'give "{name}" one shape or three (low, opt, high), not {len(shapes)}')
    profile = Profile(*(shapes * 3)[:3])
    if len(set(map(len, profile))) > 1 or not all(a <= b <= c for a, b, c in zip(*profile)):
        raise BuildError(
            f'the shapes for "{name}" must have one rank and grow from low to high: '
            + ", ".join(str(list(shape)) for shape in profile)
        )
    return profile


def _io_layout(name: str, given: Any) -> str:
    layout = str(given).lower().replace("-", "_")
    if layout not in _IO_LAYOUTS:
        raise BuildError(f'"{name}" can be laid out as {list(_IO_LAYOUTS)}, not {given!r}')
    return layout


def _io_dtype(name: str, given: Any) -> str:
    text = given.lower() if isinstance(given, str) else getattr(given, "__name__", str(given))
    text = _IO_DTYPES.get(text, text)
    if text not in _IO_DTYPES.values():
        raise BuildError(f'"{name}" can be given as {list(_IO_DTYPES.values())}, not {given!r}')
    return dtypes.by_name(text).name
