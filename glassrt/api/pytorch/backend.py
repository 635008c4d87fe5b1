"""The backend that `torch.compile(backend="glassrt")` finds through the package's entry point."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from glassrt.api.building import build
from glassrt.api.engine import Engine
from glassrt.api.pytorch.dynamo_graph import DynamoGraph, Kind
from glassrt.api.pytorch.exported_graph import ExportedGraph
from glassrt.api.pytorch.instances import Instances, picker
from glassrt.api.pytorch.results import Maker, without_gradients
from glassrt.support.arguments import SWITCH, require
from glassrt.support.errors import BuildError, ModelError

# These describe one model's inputs and outputs, and Dynamo makes graphs of its own choosing.
_ONLY_FOR_BUILD = {"example_inputs", "shapes", "samples", "tolerance", "calibration_cache"}
_ONLY_FOR_BUILD |= {"io_dtypes", "io_layouts", "extra_outputs", "state", "device", "model"}
_OPT_LEVELS = {"max-autotune": 5, "max-autotune-no-cudagraphs": 5}
_MOST_CASES = 1024
_MOST_EXPORTS = 16
_MOST_VALUES = 2  # for a float, before it becomes an input

_graphs: weakref.WeakKeyDictionary[CompiledGraph, None] = weakref.WeakKeyDictionary()


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are keywords of `glassrt.build`, and `freeze`."""
    keywords = dict(options or {})
    freeze = keywords.pop("freeze", False)
    require(SWITCH, BuildError, freeze=freeze)
    if keywords.get("weight_precision") and not freeze:
        raise BuildError("weight_precision packs a copy of the weights, so it needs freeze=True")
    known = inspect.signature(build).parameters.keys() - _ONLY_FOR_BUILD
    for name in keywords.keys() - known:
        if name in _ONLY_FOR_BUILD:
            raise BuildError(f"the option {name!r} is for glassrt.build, not for torch.compile")
        raise BuildError(f"unknown option {name!r}; choose from {sorted({*known, 'freeze'})}")
    if mode in _OPT_LEVELS:
        keywords.setdefault("opt_level", _OPT_LEVELS[mode])
    graph = DynamoGraph(module)
    if graph.gpu is None:
        keywords.setdefault("target", "cpu")
    else:
        keywords = {"target": "cuda", "device": graph.gpu} | keywords
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            keywords.setdefault("precision", "tf32")
    return CompiledGraph(graph, keywords, freeze).run


def engines() -> list[Engine]:
    """Those that torch.compile holds now, in the order of their graphs."""
    exports = (instances for graph in list(_graphs) for instances in graph.exports)
    return [x.engine for instances in exports for x in list(instances.by_identity.values())]


@dataclass(eq=False, slots=True)
class _Case:
    """What serves one set of sizes and numbers."""

    instances: Instances | None  # None if the graph only makes views
    makers: list[Maker]


class CompiledGraph:
    """It is exported at its first call, since Dynamo's trace is still open until then."""

    def __init__(self, graph: DynamoGraph, keywords: Mapping[str, Any], freeze: bool) -> None:
        self._graph, self._keywords, self._freeze = graph, keywords, freeze
        self.exports: list[Instances] = []
        self._cases: dict[Hashable, _Case] = {}
        arguments = list(enumerate(graph.arguments))
        self._integers = picker([at for at, x in arguments if x.value is not None])
        self._floats = [at for at, x in arguments if x.kind is Kind.NUMBER]  # the constant ones
        self._dynamic = [at for at, x in arguments if x.layout and x.layout.symbols]
        self._changes: Counter[int] = Counter()  # of each float
        self._lock = threading.RLock()
        _graphs[self] = None

    def run(self, *args: Any) -> list[Any]:
        graph = self._graph
        with self._lock:
            case = self._cases.get(self._key(args)) or self._new_case(args)
            instances = case.instances
            instance = instances and instances.current(args)
        outputs = []
        if instances and instance:
            exported = instances.exported
            if exported.mutated:
                exported.require_separate(args, instance.passed)
            outputs = instance.run(args, case)
            if exported.mutated:
                exported.write_back(args, outputs)
        if graph.leaves_grad_enabled is not None:
            torch._C._set_grad_enabled(graph.leaves_grad_enabled)
        if positions := graph.results.needs_grad:
            for at, x in zip(positions, without_gradients([outputs[at] for at in positions])):
                outputs[at] = x
        return [make(args, outputs) for make in case.makers]

    def _key(self, args: Sequence[Any]) -> Hashable:
        key = self._integers(args)
        if self._dynamic:
            key = *key, *[(args[at].shape, args[at].stride()) for at in self._dynamic]
        if self._floats:  # as text, which tells 0.0 from -0.0, and is equal for NaN
            key = *key, *[repr(args[at].item()) for at in self._floats]
        return key

    def _new_case(self, args: Sequence[Any]) -> _Case:
        graph, instances = self._graph, self._export_for(args)
        storings = instances.exported.outputs
        makers = graph.results.makers(graph.symbol_values(args), storings)
        if len(self._cases) >= _MOST_CASES:
            self._cases.clear()
        case = _Case(instances if storings or instances.exported.mutated else None, makers)
        self._cases[self._key(args)] = case
        return case

    def _export_for(self, args: Sequence[Any]) -> Instances:
        fixed = {at: args[at].item() for at in self._floats}
        for at, argument in enumerate(self._graph.arguments):
            if argument.kind is Kind.INTEGER and args[at] < 2:  # a trace has no such sizes
                fixed[at] = args[at]
        for instances in self.exports:
            if instances.exported.serves(args, fixed):
                return instances
        exported = self._with_float_inputs(args, fixed) or ExportedGraph(self._graph, args, fixed)
        if len(self.exports) >= _MOST_EXPORTS:
            del self.exports[0]
            self._cases.clear()
        self.exports.append(Instances(exported, self._keywords, self._freeze))
        return self.exports[-1]

    def _with_float_inputs(
        self, args: Sequence[Any], fixed: Mapping[int, Any]
    ) -> ExportedGraph | None:
        """For floats that keep changing, unless an operator needs them as constants."""
        last = self.exports[-1].exported.fixed if self.exports else fixed
        changed = [at for at in self._floats if repr(last.get(at)) != repr(fixed[at])]
        self._changes.update(changed)
        restless = {at for at in changed if self._changes[at] == _MOST_VALUES}
        if not restless:
            return None
        try:
            kept = {at: value for at, value in fixed.items() if at not in restless}
            exported = ExportedGraph(self._graph, args, kept)
        except ModelError:
            return None
        self._floats = [at for at in self._floats if at not in restless]
        self.exports.clear()
        self._cases.clear()
        return exported
