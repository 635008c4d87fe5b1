"""Makes a Plugin of one of TensorRT's C++ plugins at one node, from its answers to questions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from glassrt import symbolic as sym
from glassrt.ir import ops
from glassrt.plugins.dims import as_size
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor
from glassrt.plugins.plugin import Plugin
from glassrt.plugins.tensorrt import SERIALIZED, Ask, Creator, described_creators
from glassrt.runner.questions import Asker
from glassrt.runtime import nvinfer
from glassrt.support import dtypes, tagged_values
from glassrt.support.dtypes import DType
from glassrt.support.errors import ModelError, PluginError, UnsupportedError, notice

WRAPPER = "TRT_PluginV2"  # a node that holds a serialized plugin
_SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"
_NOT_FIELDS = ("plugin_version", "plugin_namespace", nvinfer.STATE, nvinfer.CLEARS_OUTPUTS)
# By the numbers of DataType, TensorFormat and DimensionOperation.
_TYPES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "bool", 5: "uint8"}
_TYPES |= {7: "bfloat16", 8: "int64"}
_TYPE_NUMBERS = {name: number for number, name in _TYPES.items()}
_LINEAR = 0
# Each has a rank, and a multiple that it pads the channels to. We never pad them.
_CHANNELS_LAST = {8: (4, 1), 2: (4, 8), 11: (4, 16), 12: (5, 1), 6: (5, 8)}
_OPERATIONS = (
    *(operator.add, operator.mul, sym.maximum, sym.minimum, operator.sub),
    *(sym.equal, sym.less, sym.floordiv, sym.ceildiv),
)
_CONSTANT, _VARYING, _SIZE_TENSOR = -1, -2, -3  # the other kinds of step
_FLOATS = ("float32", "float16", "bfloat16")


def attributes_for(
    creator: Creator, node: onnx.NodeProto, given: Mapping[str, Any]
) -> dict[str, Any]:
    """As in TensorRT, a creator gets the fields that it lists. One that lists none gets all."""
    texts = {a.name: a.s for a in node.attribute if a.type == a.STRING}
    if node.op_type == WRAPPER:
        return {SERIALIZED: texts.get("data", b"")}
    lists = {a.name: list(a.strings) for a in node.attribute if a.type == a.STRINGS}
    values, listed = {}, creator.field_types
    for name, value in (dict(given) | texts | lists).items():
        if name not in given or (name in _NOT_FIELDS and name not in listed):
            continue
        ours = name in (SERIALIZED, _SHAPE_INPUTS)
        # `create_plugin` leaves each of its fields as a tensor.
        if listed and name not in listed and not ours and not isinstance(value, np.ndarray):
            notice(f'the plugin {creator.op_type} has no field "{name}", so it does not get it')
        elif np.asarray(value).dtype == object:
            raise UnsupportedError(f'its attribute "{name}" cannot become a field of a plugin')
        else:
            values[name] = value
    return values


class NodePlugin(Plugin):
    """Its tensors have the model's names, since TensorRT's have none."""

    def __init__(
        self,
        creator: Creator,
        node: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> None:
        fields = dict(attributes)
        held = np.ravel(fields.pop(_SHAPE_INPUTS, [])).tolist()
        if not set(held) <= set(range(len(inputs) if creator.is_v3 else 0)):
            raise ModelError(f"its {_SHAPE_INPUTS}, {held}, are not inputs of an IPluginV3")
        self._creator, self._node = creator, node
        self._described = creator.described_for(node, fields)
        self._shape_inputs = sorted(set(held))
        self._positions = [i for i in range(len(inputs)) if i not in held]
        self._asker = _asker_for(creator.library, creator.identity) if creator.library else None

        types = self._infer(inputs)
        if len(outputs) > len(types):
            raise ModelError(f"it has {len(outputs)} outputs, and the plugin has {len(types)}")
        given = [*(x.name for x in inputs), *outputs, *[""] * (len(types) - len(outputs))]
        names = _distinct(given)
        results = map(Tensor, names[len(inputs) :], types, self._output_dims(inputs))
        self._combinations = self._supported([*inputs, *results], len(inputs))
        super().__init__(
            creator.op_type,
            inputs=names[: len(inputs)],
            outputs=names[len(inputs) :],
            formats=list(self._combinations),
            version=creator.version,
            namespace=creator.namespace,
        )
        self.file, self.library, self.output_types = creator.file, creator.library, types
        self.counted = self._counted()
        self.shapes(lambda *given: [list(map(as_size, y)) for y in self._output_dims(given)])
        if self._asker is None:
            self.why_unchecked = (
                "only the program that registered it has its creator. To have it checked, "
                "register it with REGISTER_TENSORRT_PLUGIN in a shared library"
            )

    def state_for(self, format: Format, tensors: Sequence[Any]) -> tuple[dict[str, Any], int]:
        """The attributes that an engine keeps for it, and the bytes of its workspace."""
        used = self._used(tensors, len(self.inputs))
        chosen = self._combinations[str(format)]
        described = [len(self._positions), list(map(_described, used, chosen))]
        saved, workspace = self._ask("state", described, format.tactic)
        cleared = sorted({output for output, _ in self.counted})
        # native/nvinfer/plugins/instance.cpp reads it.
        state = [*self._creator.identity, self._creator.release_mark, self._node, saved]
        state += [format.tactic, described, self._positions, self._aliases, cleared]
        if workspace < 0:
            raise PluginError(f"its getWorkspaceSize gave {workspace % 2**64}")
        return {nvinfer.STATE: tagged_values.encoded(state)}, workspace

    def _ask(self, topic: str, *more: Any) -> Any:
        question = tagged_values.encoded([topic, self._described, *more])
        return nvinfer.result_of((self._asker or self._creator.ask_owner)(question))

    def _used(self, tensors: Sequence[Any], input_count: int) -> list[Any]:
        """Those that it gets at run time."""
        return [*(tensors[i] for i in self._positions), *tensors[input_count:]]

    def _rule_operands(self, inputs: Sequence[Tensor]) -> list[sym.Shape]:
        values = (inputs[i].known or () for i in self._shape_inputs)
        return [*(inputs[i].dims for i in self._positions), *values]

    def _infer(self, inputs: Sequence[Tensor]) -> list[DType]:
        for x in (inputs[i] for i in self._shape_inputs if inputs[i].known is None):
            raise UnsupportedError(f'its shape input "{x.name}" is not known before the run')
        operands = self._rule_operands(inputs)
        places = {dim: (i, axis) for i, x in enumerate(operands) for axis, dim in enumerate(x)}
        numbers = {dim: number for number, dim in enumerate(places)}
        self._places = list(places.values())
        sizes = [[d if isinstance(d, int) else [numbers[d]] for d in x] for x in operands]
        own = [self._types_for(inputs[i])[0] for i in self._positions]
        answer = self._ask("outputs", own, sizes[: len(own)], sizes[len(own) :])
        types, self._steps, self._outputs, self._aliases, self._is_batched = answer
        if unknown := [number for number in types if number not in _TYPES]:
            raise UnsupportedError(f"it has an output of DataType {unknown[0]}")
        return [dtypes.by_name(_TYPES[number]) for number in types]

    def _output_dims(self, inputs: Sequence[Tensor]) -> list[sym.Shape]:
        """With the upper bound of each size that the data decides."""
        operands = self._rule_operands(inputs)
        for shape in operands[1:] if self._is_batched else ():
            problem = "its interface takes the first axis of every input for one batch"
            ops.require_equal(operands[0][0], shape[0], problem)

        @functools.cache
        def value(step: int) -> sym.Dim:
            kind, a, b = self._steps[step]
            if kind == _CONSTANT:
                return a
            if kind == _VARYING:
                operand, axis = self._places[a]
                return operands[operand][axis]
            if kind == _SIZE_TENSOR:
                return value(b)
            if _SIZE_TENSOR in (self._steps[a][0], self._steps[b][0]):
                raise UnsupportedError("its shape rule computes with a size that the data decides")
            return _OPERATIONS[kind](value(a), value(b))

        return [tuple(map(value, steps)) for steps in self._outputs]

    def _counted(self) -> dict[tuple[int, int], int]:
        counted = {
            (output, axis): self._steps[step][1]
            for output, steps in enumerate(self._outputs)
            for axis, step in enumerate(steps)
            if self._steps[step][0] == _SIZE_TENSOR
        }
        for holder in counted.values():
            if holder not in range(len(self._outputs)) or self._outputs[holder]:
                raise PluginError(f"its size tensor, output {holder}, must be a scalar output")
        return counted

    def _types_for(self, tensor: Tensor) -> list[int]:
        """Those that it can be converted to, the best first. IPluginV2 came before INT64."""
        own = tensor.dtype.name
        if own not in _TYPE_NUMBERS:
            raise UnsupportedError(f'"{tensor.name}" is {own}, which a plugin cannot be given')
        names = [own, *_FLOATS] if own in _FLOATS else [own]
        if own == "int64":
            names = ["int64", "int32"] if self._creator.is_v3 else ["int32", "int64"]
        return [_TYPE_NUMBERS[name] for name in dict.fromkeys(names)]

    def _options(self, tensor: Tensor) -> list[tuple[int, int]]:
        channels = tensor.dims[1] if tensor.rank > 1 else 0
        may_turn = tensor.dtype.name in _FLOATS and not self._counted()
        layouts = [
            number
            for number, (rank, multiple) in _CHANNELS_LAST.items()
            if may_turn and tensor.rank == rank and sym.modulo(channels, multiple) == 0
        ]
        return [(kind, x) for x in (_LINEAR, *layouts) for kind in self._types_for(tensor)]

    def _supported(self, tensors: list[Tensor], count: int) -> dict[str, list[tuple[int, int]]]:
        """For each of our formats, each tensor's DataType and TensorFormat."""
        used = self._used(tensors, count)
        options = list(map(self._options, used))
        described = [len(self._positions), [_described(x, o[0]) for x, o in zip(used, options)]]
        found: dict[str, list[tuple[int, int]]] = {}
        for picks, tactics in self._ask("formats", described, options):
            chosen = [own[pick] for own, pick in zip(options, picks)]
            entries = {id(x): _entry(*option) for x, option in zip(used, chosen)}
            text = "+".join(entries.get(id(x), x.dtype.name) for x in tensors)
            aliased = zip(self._aliases, chosen[len(self._positions) :])
            if any(tactic < 1 for tactic in tactics):
                raise PluginError(f"its tactics must be positive, unlike {min(tactics)}")
            if all(at < 0 or chosen[at : at + 1] == [option] for at, option in aliased):
                for each in [f"{text}#{tactic}" for tactic in tactics] or [text]:
                    found.setdefault(str(Format.parse(each, len(tensors))), chosen)
        # Many a V2 plugin accepts any integer type, and reads INT32.
        narrow = {
            x: own for x, own in found.items() if (_TYPE_NUMBERS["int64"], _LINEAR) not in own
        }
        if narrow and not self._creator.is_v3:
            return narrow
        if not found:
            types = ", ".join(f'"{x.name}" ({x.dtype})' for x in used)
            raise PluginError(
                f"it supports no format that GlassRT can give {types}. Those are kLINEAR, and "
                "kHWC, kHWC8 and their like where the channels need no padding"
            )
        return found


@functools.cache
def _worker_for(library: Path) -> Ask:
    """A model is imported several times in a build."""
    return functools.lru_cache(256)(Asker(library))


def _asker_for(library: Path, identity: tuple[Any, ...]) -> Ask | None:
    """None if loading the library does not register the creator by itself."""
    ask = _worker_for(library)
    there = (Creator(x, library, ask).identity for x in described_creators(library, ask))
    return ask if identity in there else None


def _described(tensor: Tensor, option: tuple[int, int]) -> list[Any]:
    """A size with no upper bound starts with its typical one as that."""
    dims = [dim if isinstance(dim, int) else -1 for dim in tensor.dims]
    typical = [max(0, sym.hint(dim)) for dim in tensor.dims]
    spans = list(zip(map(sym.span, tensor.dims), typical))
    low = [int(min(n, max(1, span[0]))) for span, n in spans]
    high = [n if span[1] == math.inf else int(span[1]) for span, n in spans]
    return [*option, dims, low, typical, high]


def _entry(kind: int, layout: int) -> str:
    return _TYPES[kind] + ("" if layout == _LINEAR else ":channels_last")


def _distinct(names: Sequence[str]) -> list[str]:
    """A node may take a tensor twice, or leave an output unnamed. "?" would make it optional."""
    found: list[str] = []
    for position, name in enumerate(names):
        is_usable = name and name not in found and not name.endswith("?")
        found.append(name if is_usable else f"{name} (tensor {position})".strip())
    return found
