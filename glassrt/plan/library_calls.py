"""What a HostCall asks of cuBLASLt or cuDNN. Its arguments are TensorMaps of fixed sizes."""

from __future__ import annotations

from typing import ClassVar

import msgspec

# By their names among the tactic sources.
LIBRARIES = {"cublaslt": "cuBLASLt", "cudnn": "cuDNN"}


class LibraryCall(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Its last two arguments are the result and a workspace."""

    library: ClassVar[str]
    operation: ClassVar[str]
    algorithm: int = 0  # among those that suit us, in the order of the library's heuristic
    version: str = ""  # of the library that it was timed with, since another orders them anew

    @property
    def code(self) -> str:
        return msgspec.json.encode(self).decode()

    def __str__(self) -> str:
        return f"{LIBRARIES[self.library]} {self.operation}, algorithm {self.algorithm}"


class MatmulCall(LibraryCall, frozen=True):
    """Takes a[m, k], b[n, k], and a bias[n] and a residual[m, n] that may be None."""

    library, operation = "cublaslt", "matmul"


class ConvolutionCall(LibraryCall, frozen=True):
    """Takes an image and filters with their channels last, then the same as a matmul."""

    library, operation = "cudnn", "convolution"
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


class AttentionCall(LibraryCall, frozen=True):
    """Takes q, k and v as [batch, heads, length, width]. Keys and values may have fewer heads."""

    library, operation = "cudnn", "attention"
    scale: float
    causal: bool


def library_call(code: str) -> LibraryCall | None:
    """None for a plugin's code."""
    if not code.startswith("{"):
        return None
    return msgspec.json.decode(code, type=MatmulCall | ConvolutionCall | AttentionCall)
