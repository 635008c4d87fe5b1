"""A Triton kernel's constexpr arguments, which a plan holds as plain data."""

from __future__ import annotations

from typing import Any


def constant_from(plain: Any) -> Any:
    import triton.language as tl

    if isinstance(plain, dict):
        return tl.dtype(plain["triton_type"])
    return tuple(map(constant_from, plain)) if isinstance(plain, list) else plain
