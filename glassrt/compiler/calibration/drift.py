"""How far a refit moves the weights that come before each layer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx

from glassrt.compiler.frontend.model_file import named_tensors, proto_of, tensor_data
from glassrt.compiler.frontend.nodes import node_name
from glassrt.compiler.frontend.weights import all_nodes
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")
# The positions of the operands that are only added to a node's result.
_ADDED = {"Add": (0, 1), "Sub": (0, 1)} | dict.fromkeys((*_PRODUCTS, *_NORMS), (2,))
_PEAK_OVER_TYPICAL = 4


class WeightChange:
    """Changes are relative. A bias may start as zeros, so it is held against what it joins."""

    def __init__(self, old: SourceModel, new: SourceModel, peaks: Mapping[str, float]) -> None:
        proto = proto_of(old)
        self._nodes = {node_name(node): node for node in proto.graph.node}
        self._makers = {name: node for node in proto.graph.node for name in node.output if name}
        self._stored = {tensor.name for tensor in proto.graph.initializer}
        self._functions = {(function.domain, function.name) for function in proto.functions}
        self._changed = list(_changed_tensors(old, new))
        self._added_to = _peaks_of_sums(all_nodes(proto), peaks)
        self._worst = [
            (name, _largest_step(a, b) if name in self._added_to else _worst_slice(a, b))
            for name, a, b in self._changed
        ]

    def __bool__(self) -> bool:
        return bool(self._changed)

    def largest(self) -> float:
        """Of any one tensor, as a whole."""

        def of(name: str, old: np.ndarray, new: np.ndarray) -> float:
            joined = self._added_to.get(name, 0) / _PEAK_OVER_TYPICAL * math.sqrt(old.size)
            before, step = _before_and_step(old, new)
            return _ratio(np.linalg.norm(step), max(float(np.linalg.norm(before)), joined))

        return max((of(*changed) for changed in self._changed), default=0.0)

    def before(self, layer: str, reach: float) -> float:
        """Of the layer's activation. Changes compound from layer to layer, so they are summed."""
        sources = self._sources(layer)
        return sum(
            _ratio(change, min(self._added_to[name], reach)) if name in self._added_to else change
            for name, change in self._worst
            if sources is None or name in sources
        )

    def _sources(self, layer: str) -> set[str] | None:
        """The tensors that its activation depends on. None stands for all."""
        node = self._nodes.get(layer)
        if node is None:
            return None
        plain = node.op_type in _PRODUCTS and node.input[1] in self._stored
        pending = list(node.input[:1] if plain else node.input)
        found = set(pending)
        while pending:
            if maker := self._makers.get(pending.pop()):
                nests = any(attribute.HasField("g") for attribute in maker.attribute)
                if nests or (maker.domain, maker.op_type) in self._functions:
                    return None
                fresh = {*maker.input, *maker.output} - found
                pending += fresh
                found |= fresh
        return found


def _changed_tensors(
    old: SourceModel, new: SourceModel
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    def by_name(source: SourceModel) -> list[tuple[str, np.ndarray]]:
        tensors = sorted(named_tensors(proto_of(source)), key=lambda named: named[0])
        return [(name, tensor_data(tensor, source)[0]) for name, tensor in tensors]

    for (name, before), (_, after) in zip(by_name(old), by_name(new)):
        if before is not after and before.tobytes() != after.tobytes():
            yield name, before, after


def _peaks_of_sums(nodes: Iterable[onnx.NodeProto], peaks: Mapping[str, float]) -> dict[str, float]:
    """For each tensor that is only ever added, the least peak of the results."""
    found: dict[str, float] = {}
    for node in nodes:
        for position, name in enumerate(node.input):
            added = position in _ADDED.get(node.op_type, ())
            peak = peaks.get(node_name(node), 0.0) if added else 0.0
            found[name] = min(found.get(name, peak), peak)
    return {name: peak for name, peak in found.items() if peak > 0}


def _before_and_step(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    before, after = old.astype(np.float64), new.astype(np.float64)
    with np.errstate(invalid="ignore"):  # a mask's infinities
        step = np.where(before == after, 0, after - before)
    return np.where(np.isfinite(before), before, 0), step


def _largest_step(old: np.ndarray, new: np.ndarray) -> float:
    return float(np.abs(_before_and_step(old, new)[1]).max())


def _worst_slice(old: np.ndarray, new: np.ndarray) -> float:
    """One filter, one channel or one row of a table is enough to move a range."""
    if not dtypes.is_float(old.dtype) and old.itemsize > 1:
        return math.inf  # indices or sizes
    before, step = (np.atleast_1d(x.squeeze()) ** 2 for x in _before_and_step(old, new))
    axes = range(before.ndim)
    slices = [tuple(other for other in axes if other != axis) for axis in axes]
    return math.sqrt(max(_ratio(step.sum(rest), before.sum(rest)) for rest in slices))


def _ratio(part: np.ndarray | np.floating | float, whole: np.ndarray | float) -> float:
    """The largest."""
    with np.errstate(all="ignore"):
        ratio = float(np.where(np.equal(part, 0), 0, np.divide(part, whole)).max())
    return math.inf if math.isnan(ratio) else ratio
