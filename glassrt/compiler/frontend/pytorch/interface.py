"""How a PyTorch model's nested arguments and results map to an engine's named tensors."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from glassrt.support.errors import InputError, UnsupportedError


def named_arguments(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    if len(args) > len(parameters):
        raise InputError(f"the model takes {len(parameters)} arguments, not {len(args)}")
    named = dict(zip(parameters, args))
    if twice := named.keys() & kwargs.keys():
        raise InputError(f'the argument "{min(twice)}" is given twice')
    return named | dict(kwargs)


def leaf_names(named: Mapping[str, Any]) -> dict[str, Any]:
    """`past=[(k, v)]` has the leaves `past.0.0` and `past.0.1`."""
    leaves = {}
    for name, value in named.items():
        if isinstance(value, torch.Tensor):
            leaves[name] = value
        else:
            for path, leaf in pytree.tree_flatten_with_path(value)[0]:
                leaves[".".join([name, *map(_key_text, path)])] = leaf
    return leaves


def _key_text(key: Any) -> str:
    return str(next(getattr(key, field) for field in ("idx", "key", "name") if hasattr(key, field)))


@dataclass
class Interface:
    parameters: list[str]  # the names of positional arguments
    inputs: list[str]
    constants: dict[str, Any]  # the arguments that are no tensors, which the trace has fixed
    outputs: list[str]
    results: list[list[Any]]  # for each leaf: "tensor" or "number" and a name, or "constant" and it
    complex: list[str]  # the inputs and outputs that have a last axis for their two parts
    structure: Any  # of the results, as a TreeSpec

    @classmethod
    def of(
        cls, program: torch.export.ExportedProgram, parameters: list[str], given: Mapping[str, Any]
    ) -> Interface:
        if numbers := [name for name, x in given.items() if isinstance(x, torch.SymInt)]:
            raise UnsupportedError(f'the input "{numbers[0]}" is a dynamic integer, not a tensor')
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        constants = {name: x for name, x in given.items() if name not in tensors}
        returned = zip(program.graph.output_node().args[0], program.graph_signature.output_specs)
        leaves = [leaf for leaf, spec in returned if spec.kind.name == "USER_OUTPUT"]
        structure = program.call_spec.out_spec
        outputs, results = {}, []
        for name, leaf in zip(_result_names(structure), leaves, strict=True):
            if not isinstance(leaf, torch.fx.Node):
                results.append(["constant", leaf])
                continue
            while name in given or name in outputs:
                name = f"output.{name}"
            outputs[name] = value = leaf.meta["val"]
            results.append(["tensor" if isinstance(value, torch.Tensor) else "number", name])
        if not outputs:
            raise UnsupportedError("the model returns no tensor")
        both = (tensors | outputs).items()
        paired = [name for name, x in both if isinstance(x, torch.Tensor) and x.is_complex()]
        return cls(parameters, list(tensors), constants, list(outputs), results, paired, structure)

    def to_json(self) -> dict[str, Any]:
        plain = replace(self, structure=_described(self.structure))
        return json.loads(json.dumps(vars(plain), default=repr))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Interface:
        outline = _outline(fields["structure"])
        return cls(**{**fields, "structure": pytree.tree_structure(outline)})


def _result_names(structure: Any) -> list[str]:
    """A tuple's items are `output.0` and so on. A dict's go by their keys."""
    outline = _outline(_described(structure))
    paths = ([*map(_key_text, path)] for path, _ in pytree.tree_flatten_with_path(outline)[0])
    named = isinstance(outline, Mapping) or hasattr(outline, "_fields")
    return [".".join(path if named else ["output", *path]) for path in paths]


def _described(structure: Any) -> Any:
    """As JSON. A class from elsewhere becomes a dict of its fields."""
    if structure.is_leaf():
        return None
    children = [_described(structure.child(n)) for n in range(structure.num_children)]
    kind, context = structure.type, structure.context
    if kind is collections.namedtuple:
        return {"kind": "namedtuple", "keys": list(context._fields), "children": children}
    # A dataclass's context has its fields, and then those that are None.
    keys = context[0] if isinstance(context, list) and context[:1] else None
    keys = keys if isinstance(keys, list) else context
    if not isinstance(keys, list) or len(keys) != len(children):
        return {"kind": "list" if kind is list else "tuple", "children": children}
    return {"kind": "dict", "keys": keys, "children": children}


def _outline(described: Any) -> Any:
    """The same nesting, in Python's own containers, around zeros."""
    if described is None:
        return 0
    children, kind = list(map(_outline, described["children"])), described["kind"]
    if kind == "namedtuple":
        return collections.namedtuple("Result", described["keys"], rename=True)(*children)  # type: ignore[call-arg]
    if kind == "dict":
        return dict(zip(map(_hashable, described["keys"]), children))
    return children if kind == "list" else tuple(children)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
