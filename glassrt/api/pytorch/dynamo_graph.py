"""What Dynamo's graph takes and gives, and a form of it that torch.export accepts."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses import FakeTensor

from glassrt.api.pytorch.layouts import Layout, Storing, example_of, storing_of
from glassrt.api.pytorch.results import Results
from glassrt.compiler.frontend.pytorch.conditions import Values, formula, symbol_values
from glassrt.compiler.frontend.pytorch.exporter import plain_name
from glassrt.support.errors import UnsupportedError

_MODE_SWITCHES = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")
_PLAIN_ARGUMENT = re.compile(r"L(\[[^\]]*\])+")


class Kind(enum.Enum):
    TENSOR = enum.auto()
    AXIS = enum.auto()  # an integer that is the size of an axis of a tensor
    INTEGER = enum.auto()
    NUMBER = enum.auto()  # a Python float, which Dynamo passes in a tensor on the host
    UNUSED = enum.auto()


@dataclass
class Argument:
    name: str
    kind: Kind
    layout: Layout | None = None  # of a tensor
    value: sympy.Basic | None = None  # of an integer
    axis: tuple[int, int] = (0, 0)  # the argument and the axis that an AXIS is the size of
    is_weight: bool = False  # it belongs to a module, and so is likely to stay as it is


class DynamoGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        self.arguments = _arguments(placeholders)
        self.results = Results(module.graph)
        switches = [x for x in module.graph.nodes if x.target is torch._C._set_grad_enabled]
        self.leaves_grad_enabled: bool | None = switches[-1].args[0] if switches else None
        values = [example_of(node) for node in module.graph.nodes]
        devices = {x.device for x in values if isinstance(x, torch.Tensor)}
        gpus = sorted({device for device in devices if device.type != "cpu"}, key=str)
        if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
            raise UnsupportedError(
                f"a graph runs on the CPU or on one CUDA device, but has tensors on "
                f"{' and '.join(map(str, gpus))}"
            )
        self.gpu: int | None = gpus[0].index if gpus else None

    def symbol_values(self, args: Sequence[Any]) -> Values:
        values: Values = {}
        for argument, given in zip(self.arguments, args):
            if argument.layout is not None:
                layout = argument.layout
                sizes = *given.shape, *given.stride(), given.storage_offset()
                values |= symbol_values([*layout.shape, *layout.strides, layout.offset], sizes)
            elif argument.value is not None:
                values |= symbol_values([argument.value], [given])
        return values

    def exportable(
        self,
        inputs: Mapping[int, Storing],
        fixed: Mapping[int, Any],
        outputs: Sequence[Storing],
        mutated: Collection[int],
    ) -> fx.GraphModule:
        """A module without side effects, from dense real tensors to dense real tensors.

        It takes the arguments in `inputs`; an integer comes as the length of an empty tensor. It
        returns what `results` needs computed, and then the new values of the `mutated` arguments.
        """
        graph, placeholders = fx.Graph(), self._module.graph.find_nodes(op="placeholder")
        given = {position: graph.placeholder(f"input_{position}") for position in inputs}
        new: dict[fx.Node, Any] = {placeholders[at]: value for at, value in fixed.items()}
        for position, node in given.items():
            if self.arguments[position].kind is Kind.INTEGER:
                new[placeholders[position]] = graph.call_method("size", (node, 0))
                continue
            node = graph.call_method("clone", (node,)) if position in mutated else node
            new[placeholders[position]] = inputs[position].restored(_proxy(node)).node
        for node, argument in zip(placeholders, self.arguments):
            if argument.kind is Kind.AXIS:
                position, axis = argument.axis
                new[node] = graph.call_method("size", (new[placeholders[position]], axis))

        for node in self._module.graph.nodes:
            name = getattr(node.target, "__name__", node.target)
            if node.op in ("placeholder", "output") or name in _MODE_SWITCHES:
                continue
            if _is_item(node) and not isinstance(new[node.args[0]], fx.Node):
                new[node] = new[node.args[0]]
            else:
                new[node] = graph.node_copy(node, new.__getitem__)
                kept = ("nn_module_stack", "stack_trace")
                new[node].meta = {key: node.meta[key] for key in kept if key in node.meta}

        returned = []
        for node, storing in zip(self.results.computed, outputs):
            value, example = new[node], example_of(node)
            if isinstance(example, torch.Tensor):
                returned.append(storing.stored(_proxy(value)).node)
            else:
                kinds = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}
                dtype = kinds.get(type(example), torch.float64)
                returned.append(
                    graph.call_function(torch.scalar_tensor, (value,), {"dtype": dtype})
                )
        returned += [inputs[at].stored(_proxy(new[placeholders[at]])).node for at in mutated]
        graph.output(tuple(returned or [graph.call_function(torch.zeros, (1,))]))
        return fx.GraphModule(self._module, graph)

    def output_storings(self, values: Values) -> list[Storing]:
        return [storing_of(example_of(node), values) for node in self.results.computed]


def _proxy(node: fx.Node) -> Any:
    return fx.Proxy(node, fx.proxy.GraphAppendingTracer(node.graph))


def _is_item(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "item"


def _arguments(placeholders: Sequence[fx.Node]) -> list[Argument]:
    arguments = [_argument(node) for node in placeholders]
    axes: dict[sympy.Basic | None, tuple[int, int]] = {}
    names: set[str] = set()
    for position, argument in enumerate(arguments):
        for axis, dim in enumerate(argument.layout.shape if argument.layout else ()):
            axes.setdefault(dim, (position, axis))
        while argument.name in names or argument.name.startswith("output."):
            argument.name = f"input.{argument.name}"
        names.add(argument.name)
    for argument in arguments:
        if argument.kind is Kind.INTEGER and argument.value in axes:
            argument.kind, argument.axis = Kind.AXIS, axes[argument.value]
    return arguments


def _argument(node: fx.Node) -> Argument:
    example = example_of(node)
    source = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
    source = source() if callable(source) else source
    name = plain_name(source) or node.name
    if isinstance(example, torch.SymInt):
        return Argument(name, Kind.INTEGER if node.users else Kind.UNUSED, value=formula(example))
    if type(example) is not FakeTensor or example.layout != torch.strided or example.is_quantized:
        kind = getattr(example, "layout", torch.strided)
        what = type(example).__name__ if kind == torch.strided else f"tensor of {kind}"
        raise UnsupportedError(f'"{name}" is a {what}; only plain dense tensors are supported')
    if example.is_cpu and not example.ndim and node.users and all(map(_is_item, node.users)):
        return Argument(name, Kind.NUMBER)
    layout = Layout.of(example)
    stays = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_weight = bool(stays) and not _PLAIN_ARGUMENT.fullmatch(source) and not layout.symbols
    return Argument(name, Kind.TENSOR, layout, is_weight=is_weight)
