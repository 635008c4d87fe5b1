"""The nodes and the sizes that `glassrt plugin check` tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.frontend.importer import ImportedModel
from glassrt.compiler.frontend.plugin_call import PluginInstance, node_attributes, plugin_nodes
from glassrt.ir import Value
from glassrt.plan.signature import Sizes
from glassrt.plugins.attributes import REQUIRED
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor
from glassrt.plugins.patterns import REST, Pattern
from glassrt.plugins.plugin import Plugin
from glassrt.support import dtypes
from glassrt.support.errors import GlassError, PluginError, notice

_SMALL = (2, 3, 5, 3, 2, 3, 2)
# Sizes are left out if they need more elements than this, and thrice those of the first try.
_MOST_ELEMENTS = 1 << 22
_STAND_INS: dict[str, Any] = {
    **{"int": 1, "float": 1.0, "bool": False, "str": "", "bytes": b""},
    **{"ints": [1], "floats": [1.0], "strs": [""], "tensor": np.ones(1, np.float32)},
}
Choices = Mapping[str, int | Sequence[int]]


@dataclass
class CheckCase:
    instance: PluginInstance
    formats: list[Format]
    sizes: Sizes
    operands: Sequence[Value | None]


class _Budget:
    def __init__(self) -> None:
        self._most = 0

    def allows(self, shapes: Sequence[Sequence[int]]) -> bool:
        elements = sum(map(math.prod, shapes))
        self._most = self._most or max(_MOST_ELEMENTS, 3 * elements)
        return elements <= self._most


def awkward_sizes(names: Sequence[str], choices: Choices) -> list[Sizes]:
    """Ones, small odd sizes, whole tiles, and then each size alone just over a tile."""
    few = len(names) <= 3
    small = dict(zip(names, itertools.cycle(_SMALL)))
    sets = [dict.fromkeys(names, 1), small]
    sets.append({name: 16 if few or name == names[-1] else 2 for name in names})
    sets += [small | {name: 1031 if few else 67} for name in names]
    for name in choices.keys() & set(names):
        allowed = _listed(name, choices)
        sets += [small] * (len(allowed) - len(sets))
        sets = [sizes | {name: size} for sizes, size in zip(sets, itertools.cycle(allowed))]
    return list({tuple(sizes.items()): sizes for sizes in sets}.values())


def cases_from_patterns(
    plugin: Plugin, choices: Choices, given: Mapping[str, Any]
) -> Iterator[CheckCase | str]:
    """Or, for sizes that the plugin refuses, its reason."""
    attributes = node_attributes(plugin, _completed(plugin, given))
    numbers = {name: x for name, x in attributes.items() if isinstance(x, int)}
    patterns = [pattern or Pattern(REST) for pattern in plugin.inputs.values()]
    names = [
        n for n in dict.fromkeys(n for p in patterns for n in p.defined_names) if n not in numbers
    ]
    if unknown := sorted(choices.keys() - set(names)):
        raise PluginError(f'the plugin {plugin.op_type} has no size "{unknown[0]}"; it has {names}')
    alike: dict[tuple[bool, ...], list[Format]] = {}
    for format in plugin.formats:
        alike.setdefault(tuple(map(dtypes.is_float, format.types)), []).append(format)
    budget = _Budget()
    for formats in alike.values():
        types = list(map(dtypes.compute_type, formats[0].types))
        for number, sizes in enumerate(awkward_sizes(names, {**plugin.check_sizes, **choices})):
            rest = sizes.get(REST, 1)
            bindings = numbers | sizes | {REST: (1, 1, 1) if rest == 1 else (2, 3, rest)}
            inputs = [
                None
                if name in plugin.optional and number % 2
                else Tensor(name, dtype, pattern.shape(bindings, lambda: 3))
                for name, pattern, dtype in zip(plugin.inputs, patterns, types)
            ]
            instance = PluginInstance(plugin, "check", attributes, inputs)
            try:
                instance.infer(
                    list(plugin.outputs), dict(zip(plugin.outputs, types[len(inputs) :]))
                )
            except GlassError as error:
                yield str(error)
                continue
            fitting = [
                format for format in formats if format in instance.formats_at_any_precision()
            ]
            if budget.allows([sym.fixed(x.dims) for x in instance.given + instance.outputs]):
                yield CheckCase(instance, fitting, {}, [None] * len(instance.given))


def cases_from_model(model: ImportedModel, choices: Choices) -> Iterator[CheckCase]:
    """Each distinct node, at the typical sizes and at awkward ones that the model allows."""
    signature = model.signature
    typical, symbols = signature.typical_sizes(), signature.shape_symbols
    if unknown := sorted(choices.keys() - typical.keys()):
        raise PluginError(f'the model has no size "{unknown[0]}"; it has {list(typical)}')
    tries = [typical | {name: _listed(name, choices)[0] for name in choices}]
    for sizes in awkward_sizes([s.key for s in symbols], choices):
        within = {s.key: int(np.clip(sizes[s.key], *s.span)) for s in symbols}
        tries.append(typical | within)
    seen = set()
    for instance, node in plugin_nodes(model.graph).items():
        budget = _Budget()
        for sizes in tries:
            shapes = tuple(
                tuple(sym.evaluate(d, sizes) for d in x.dims)
                for x in instance.given + instance.outputs
            )
            key = instance.plugin, repr(instance.attributes), shapes
            holds = all(sym.evaluate(r.left - r.right, sizes) == 0 for r in signature.requirements)
            sound = holds and all(size > 0 for shape in shapes for size in shape)
            if sound and budget.allows(shapes) and key not in seen:
                seen.add(key)
                yield CheckCase(instance, instance.formats_at_any_precision(), sizes, node.inputs)


def _listed(name: str, choices: Choices) -> list[int]:
    sizes = np.ravel(np.array(choices[name], object)).tolist()
    if not sizes or not all(isinstance(n, int | np.integer) and n >= 0 for n in sizes):
        raise PluginError(f'the sizes for "{name}" must be whole numbers, not {choices[name]!r}')
    return list(map(int, sizes))


def _completed(plugin: Plugin, given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(given)
    for name, attribute in plugin.attributes.items():
        if name not in given and attribute.default is REQUIRED:
            values[name] = _STAND_INS[attribute.kind_name]
            notice(f"checking with {name}={values[name]!r}, as that attribute has no default")
    return values
