"""How far a refit moves the weights that come before each layer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx

from glassrt.compiler.frontend.model_file import named_tensors, proto_of, tensor_data
from glassrt.compiler.frontend.order import all_nodes, node_name
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")
# The positions of the operands that are only added to a node's result.
_ADDED = {"Add": (0, 1), "Sub": (0, 1)} | dict.fromkeys((*_PRODUCTS, *_NORMS), (2,))
_PEAK_OVER_TYPICAL = 4
# Their results can be far smaller than their operands, while a change keeps its size.
_CANCELLING = ("Add", "Sub", "Sum", "Relu", "LeakyRelu", "PRelu", "Gelu", "Clip", "Max", "Min")
_ORDINARY_GAIN = 2  # the limit on a range's drift allows for this much


class WeightChange:
    """Changes are relative. A bias may start as zeros, so it is held against what it joins."""

    def __init__(self, old: SourceModel, new: SourceModel, peaks: Mapping[str, float]) -> None:
        proto = proto_of(old)
        self._nodes = {node_name(node): node for node in proto.graph.node}
        self._makers = {name: node for node in proto.graph.node for name in node.output if name}
        self._stored = {tensor.name for tensor in proto.graph.initializer}
        before, self._peaks = _by_name(old), peaks
        self._functions = {(function.domain, function.name) for function in proto.functions}
        self._changed = list(_changed_tensors(before, _by_name(new)))
        self._weights = dict(before)
        self._gains = {
            name: self._gain(node) / _ORDINARY_GAIN for name, node in self._nodes.items()
        }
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
        sources = self._sources(layer) or {name: 1.0 for name, _ in self._worst}
        return sum(
            _ratio(change, min(self._added_to[name], reach))
            if name in self._added_to
            else change * sources[name]
            for name, change in self._worst
            if name in sources
        )

    def _sources(self, layer: str) -> dict[str, float] | None:
        """What its activation depends on, with the largest gain on the way. None stands for all."""
        node = self._nodes.get(layer)
        if node is None:
            return None
        plain = node.op_type in _PRODUCTS and node.input[1] in self._stored
        pending = list(node.input[:1] if plain else node.input)
        found = dict.fromkeys(pending, 1.0)
        while pending:
            if maker := self._makers.get(made := pending.pop()):
                nests = any(attribute.HasField("g") for attribute in maker.attribute)
                if nests or (maker.domain, maker.op_type) in self._functions:
                    return None
                gain = max(found[made], self._gains[node_name(maker)])
                fresh = [name for name in maker.input if found.get(name, 0) < gain]
                pending += fresh
                found |= dict.fromkeys(fresh, gain)
        return found

    def _gain(self, node: onnx.NodeProto) -> float:
        """How many times the node can magnify a relative change of its operands."""
        kind, result = node.op_type, self._peaks.get(node_name(node), math.inf)
        makers = (node_name(self._makers[x]) if x in self._makers else x for x in node.input)
        operand = max((self._peaks.get(name, 0.0) for name in makers), default=0.0)
        stored = [self._weights.get(name) for name in node.input]
        match kind, stored:
            case "Exp", _:
                return operand
            case "Pow", [_, np.ndarray() as exponent]:
                return float(np.abs(exponent).max(initial=0))
            case "BatchNormalization", [*_, np.ndarray() as mean, np.ndarray() as variance]:
                return _ratio(np.abs(mean), np.sqrt(np.abs(variance) + 1e-5)) / _PEAK_OVER_TYPICAL
            case "Conv" | "Gemm" | "MatMul", [_, np.ndarray() as w, *_] if w.ndim > 1 and w.size:
                by_rows = kind == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
                filters = len(w) if by_rows else w.shape[-1]
                norm = float(np.linalg.norm(w.astype(np.float32, copy=False))) / math.sqrt(filters)
                return _ratio(operand * norm, result)
        return _ratio(operand, result) if kind in _CANCELLING else 1.0


def _by_name(source: SourceModel) -> list[tuple[str, np.ndarray]]:
    tensors = sorted(named_tensors(proto_of(source)), key=lambda named: named[0])
    return [(name, tensor_data(tensor, source)[0]) for name, tensor in tensors]


def _changed_tensors(
    old: list[tuple[str, np.ndarray]], new: list[tuple[str, np.ndarray]]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for (name, before), (_, after) in zip(old, new):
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
