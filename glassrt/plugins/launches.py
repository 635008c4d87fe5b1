"""What a plugin's `launch` function takes, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.plan.plan import strides_of
from glassrt.plugins.dims import SizeLike, as_dim, as_size
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Shape

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor's description. As a kernel's argument, it is the address of the first element."""

    name: str
    dtype: DType
    dims: Shape
    layout: str = "linear"
    known: Shape | None = None

    @property
    def shape(self) -> tuple[SizeLike, ...]:
        """In the model's order of axes, whatever the layout."""
        return tuple(map(as_size, self.dims))

    @property
    def strides(self) -> tuple[SizeLike, ...]:
        """In elements."""
        return tuple(map(as_size, strides_of(self.dims, self.layout)))

    @property
    def size(self) -> SizeLike:
        return as_size(sym.product(self.dims))

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def elements(self) -> tuple[SizeLike, ...] | None:
        """Those of a small integer tensor, flat, if the host knows them before the launch."""
        return None if self.known is None else tuple(map(as_size, self.known))

    @property
    def c_type(self) -> str:
        return _C_TYPES[self.dtype.name]


class Workspace(Tensor):
    """Scratch memory for one run of a node's kernels. It starts with arbitrary contents."""

    def __init__(
        self, shape: SizeLike | Sequence[SizeLike], dtype: Any = "float32", name: str = "workspace"
    ) -> None:
        dims = tuple(map(as_dim, shape if isinstance(shape, Sequence) else [shape]))
        kind = dtypes.by_name(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        super().__init__(name, kind, dims)


class Triton:
    """Stands for `kernel[grid](*arguments, **keywords)`, with `num_warps` and `num_stages` too."""

    def __init__(self, kernel: Any, grid: Any, /, *arguments: Any, **keywords: Any) -> None:
        self.kernel, self.grid = kernel, grid
        self.warps = keywords.pop("num_warps", 4)
        self.stages = keywords.pop("num_stages", 3)
        self.arguments, self.keywords = arguments, keywords


class Cuda:
    """Stands for `name<<<grid, block, shared_bytes>>>(*arguments)`.

    source: CUDA C++ text, or the Path of a file, which may be relative to the plugin's own.
    name: the kernel's, with any template arguments, as in "scale<__half>".
    options: for NVRTC, such as "-DWIDTH=4".
    """

    def __init__(
        self,
        source: str | Path,
        name: str,
        grid: Any,
        block: Any,
        /,
        *arguments: Any,
        shared_bytes: SizeLike = 0,
        options: Sequence[str] = (),
    ) -> None:
        self.source, self.name, self.grid, self.block = source, name, grid, block
        self.arguments, self.shared_bytes, self.options = arguments, shared_bytes, list(options)


class Ptx(Cuda):
    """As Cuda, with PTX text for its source."""
