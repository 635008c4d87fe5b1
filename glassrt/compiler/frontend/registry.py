"""The table of ONNX operators.

An operator is one function. Its inputs arrive by position (None where omitted) and its attributes
by keyword, so an attribute that later became an input is one parameter. An attribute that the
function does not name is an error. A parameter called `site` receives the node's Site.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard, TypeVar

import numpy as np
import onnx

from glassrt import symbolic as sym
from glassrt.ir import Value, ops
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.effects import define_dim, new_device_dim
from glassrt.ir.ops.views import Input
from glassrt.support.errors import UnsupportedError
from glassrt.symbolic import Dim

F = TypeVar("F", bound=Callable[..., Any])
_FIRST_VOLUME = 1 << 16
_LARGEST_COUNT = 1 << 16


class Site(Protocol):
    """The node being imported."""

    node: onnx.NodeProto
    opset: int  # of the node's domain

    @property
    def place(self) -> tuple[str, ...]:
        """Its first output's name, after those of the nodes around it. No other node has these."""

    def call(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """Import one of the node's subgraphs on these inputs, with the outer names in scope."""

    def guess_is_one(self, size: Dim) -> bool:
        """For a dim that decides a rank. If the model then makes no sense, the guess changes."""

    def values_read(self) -> list[Any]:
        """Its inputs, and what its subgraphs take from outside."""

    def call_branch(self, graph: onnx.GraphProto) -> list[Any]:
        """As `call`, for a branch that the device chooses."""

    def guess_truth(self, condition: Dim) -> bool:
        """For a condition on the inputs' shapes that decides a rank; see branch_guesses.py."""

    def is_refuted(self, guess: str) -> bool:
        """Whether a run has failed the check with this message, so the other case is wanted."""


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int
    signature: inspect.Signature


# The standard's operators were checked against their definitions up to this opset.
NEWEST_KNOWN_OPSET = 29
# The domain of TensorRT's plugins, which are matched by op type alone.
ANY_DOMAIN = "*"
CONVERTERS: dict[tuple[str, str], list[Converter]] = {}


def onnx_op(
    *names: str, since: int = 1, domain: str = "", attributes_of: Callable[..., Any] | None = None
) -> Callable[[F], F]:
    """Register a function for opsets from `since` on. Several outputs are returned as a tuple.

    Its `**` parameter takes the keyword-only parameters of `attributes_of`, and nothing else.
    """

    def register(function: F) -> F:
        signature = inspect.signature(function)
        if attributes_of:
            *own, _ = signature.parameters.values()
            shared = inspect.signature(attributes_of).parameters.values()
            signature = inspect.Signature(own + [p for p in shared if p.kind is p.KEYWORD_ONLY])
        for name in names:
            versions = CONVERTERS.setdefault((domain, name), [])
            versions.append(Converter(function, since, signature))
            versions.sort(key=lambda converter: -converter.since)
        return function

    return register


def find_converter(domain: str, name: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get((domain, name)) or CONVERTERS.get((ANY_DOMAIN, name), [])
    return next((c for c in versions if c.since <= opset), None)


_STRINGS = "RegexFullMatch StringConcat StringNormalizer StringSplit"
_REFUSED_OPERATORS = {
    **dict.fromkeys(_STRINGS.split(), "strings are not supported; process text before the model"),
    "ImageDecoder": "decode images before the model",
}
ML_DOMAIN = "ai.onnx.ml"
NO_STRINGS = "strings are not supported; number the labels or categories before converting"
_REFUSED_IN_ML = {
    **dict.fromkeys(
        ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
        "trees are not supported; run them outside the model, or convert them to tensor operators",
    ),
    **dict.fromkeys(("CastMap", "DictVectorizer"), "maps are not supported; pass a tensor"),
    "ZipMap": (
        'maps are not supported; convert with options={"zipmap": False}, '
        "or remove the node and make its input an output"
    ),
    "CategoryMapper": NO_STRINGS,
}
REFUSED_IN_MICROSOFT = {
    **dict.fromkeys(
        ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"),
        "build the encoder and the decoder on their own, and search in your program",
    ),
    "EPContext": "it holds another compiler's result; build from the model that it was made from",
}
REFUSED_DOMAINS = {
    "com.microsoft.nchwc": (
        "its weights are laid out for one kind of CPU; "
        "save the model from ONNX Runtime at ORT_ENABLE_EXTENDED or below"
    ),
    "ai.onnx.training": "GlassRT only runs inference",
    "ai.onnx.preview.training": "GlassRT only runs inference",
}
REFUSED_IN_ANY_DOMAIN: dict[str, str] = {}  # by op type: why, and what to use instead


def why_refused(domain: str, name: str) -> str | None:
    """The reason, for an operator that is left out on purpose."""
    tables = {
        "": _REFUSED_OPERATORS,
        ML_DOMAIN: _REFUSED_IN_ML,
        "com.microsoft": REFUSED_IN_MICROSOFT,
    }
    reason = tables.get(domain, {}).get(name)
    return reason or REFUSED_DOMAINS.get(domain) or REFUSED_IN_ANY_DOMAIN.get(name)


def require_known(attribute: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise UnsupportedError(f"unknown {attribute} {value!r}")


class SpecializationNeeded(Exception):
    """The graph cannot be built before these inputs' values, or all input shapes, are known."""

    def __init__(self, inputs: frozenset[str] = frozenset(), shapes: bool = False) -> None:
        self.inputs = inputs
        self.shapes = shapes
        self.reason = ""

    @classmethod
    def of_dim(cls, dim: Dim) -> SpecializationNeeded:
        values = (s for s in sym.symbols_in(dim) if s.source is sym.Source.VALUE)
        return cls(frozenset(getattr(s, "input", "") for s in values), shapes=True)


def static_array(value: Value) -> np.ndarray:
    """Data that decides ranks or axes. If inputs decide it, the engine specializes on them."""
    if value.array is not None:
        return value.array
    if value.size == 0 and not sym.symbols_in(*value.shape):
        return np.zeros(list(map(sym.hint, value.shape)), value.dtype)
    nodes = ancestors([value])
    inputs = frozenset(node.op.label for node in nodes if isinstance(node.op, Input))
    raise SpecializationNeeded(inputs, shapes=any(node.symbols for node in nodes))


def static_ints(value: Value | Sequence[int] | int) -> list[int]:
    """An attribute, or the input that replaced it in a later opset."""
    return [int(i) for i in np.ravel(static_array(value) if isinstance(value, Value) else value)]


def static_size(dim: Dim) -> int:
    """A dim that must be known at build time, such as a count of outputs."""
    if isinstance(dim, int):
        if dim > _LARGEST_COUNT:  # the importer makes something for each
            raise UnsupportedError(
                f"it needs {dim:,} axes, parts or steps; the limit is {_LARGEST_COUNT:,}"
            )
        return dim
    raise SpecializationNeeded.of_dim(dim)


def only_on_device(value: Value | Sequence[int]) -> TypeGuard[Value]:
    """Whether a kernel has to run before a small tensor's elements are known."""
    return isinstance(value, Value) and value.array is None and value.symbolic is None


def dims_of(value: Value | Sequence[int], low: int = 0) -> list[Dim]:
    """Sizes from an attribute or an input. They may stay unknown until run time."""
    if not isinstance(value, Value):
        return list(value)
    count = static_size(value.size)
    if count <= 1 or not only_on_device(value):
        return ops.as_dims(value, low)
    # Buffers are sized for the product of the dims' room, so each starts with its share only.
    room = max(2, round(_FIRST_VOLUME ** (1 / count)))
    flat = ops.reshape(value, [count])
    ops.check(flat >= low, f"a size is below {low}")
    dims = [new_device_dim(None, low, room) for _ in range(count)]
    for position, dim in enumerate(dims):
        define_dim(dim, ops.slice_axis(flat, 0, position, 1))
    return list(dims)


def sizes_of(value: Value | Sequence[int]) -> list[Dim]:
    """As `dims_of`, where no negative number has a meaning."""
    sizes = dims_of(value)
    for size in sizes:
        ops.require_le(0, size, "a size is negative")
    return sizes
