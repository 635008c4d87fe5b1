"""A Module or an ExportedProgram as a model for `glassrt.build`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from glassrt.compiler.frontend.pytorch import exporter
from glassrt.compiler.frontend.pytorch.conditions import SizeConditions, Values, user_inputs
from glassrt.compiler.frontend.pytorch.interface import Interface, leaf_names, named_arguments
from glassrt.compiler.frontend.pytorch.tensors import to_array
from glassrt.plan.options import Profile
from glassrt.plan.source import SourceModel
from glassrt.plan.wildcards import expand_wildcards
from glassrt.support.errors import BuildError, UnsupportedError, notice

# PyTorch bounds sizes by what CUDA's grids allow, which says nothing of the sizes that will come.
_LARGEST_MEANT_BOUND = 65534


class ExportedModel(NamedTuple):
    source: SourceModel
    shapes: dict[str, Profile]
    interface: Interface


def read_pytorch(model: Any, example_inputs: Any, shapes: Mapping[str, Profile]) -> ExportedModel:
    if isinstance(model, torch.export.ExportedProgram):
        if example_inputs is not None:
            raise BuildError("an ExportedProgram has its own inputs; leave out example_inputs")
        program, parameters = model, _positional_names(model)
    else:
        module = getattr(model, "_orig_mod", model)  # torch.compile's wrapper has it there
        program, parameters = _trace(module, example_inputs, shapes)
    args, kwargs = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    given = leaf_names(named_arguments(parameters, args, kwargs))
    interface = Interface.of(program, parameters, given)
    translation = exporter.translate(program, interface.inputs, interface.outputs)
    if translation.mutated_weights:
        raise UnsupportedError(
            f'the model changes its own "{translation.mutated_weights[0]}" as it runs, and an '
            "engine's weights are constant. Call eval(), pass it as an input, or use torch.compile"
        )
    if translation.mutated_inputs:
        notice(
            f'the model changes its input "{translation.mutated_inputs[0]}" in place. The engine '
            "leaves its inputs as they are, so return the new value if you need it"
        )
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    profiles = _own_profiles(tensors, translation.conditions) | _profiles(shapes, tensors)
    # The caller's own export took every size for 2 or more, and says nothing about 1.
    _check_conditions(translation.conditions, tensors, profiles, 2 if program is model else 1)
    copies: dict[Any, Any] = {}  # tied weights share one
    arrays = {}
    for name, x in translation.weights.items():
        if x.is_meta:
            raise BuildError(f'the weight "{name}" is on the meta device, and has no values')
        key = x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype
        arrays[name] = copies[key] = copies[key] if key in copies else to_array(x)
    for name in profiles.keys() & interface.complex:
        profiles[name] = Profile(*((*shape, 2) for shape in profiles[name]))
    return ExportedModel(translation.with_weights(arrays), profiles, interface)


def _trace(
    module: torch.nn.Module, examples: Any, shapes: Mapping[str, Profile]
) -> tuple[torch.export.ExportedProgram, list[str]]:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("TorchScript is not supported; give the Module or an ONNX file")
    if isinstance(examples, torch.Tensor):
        examples = (examples,)
    if not isinstance(examples, tuple | list | Mapping):
        raise BuildError(
            "a Module needs example_inputs: a tuple of its arguments, or a dict of them by name"
        )
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BuildError(f"example_inputs do not fit the module's forward: {error}") from None
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            parameters += [f"{parameter.name}.{n}" for n in range(len(args) - len(parameters))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            parameters.append(parameter.name)

    leaves = leaf_names(named_arguments(parameters, args, kwargs))
    profiles = _profiles(shapes, {n: x for n, x in leaves.items() if isinstance(x, torch.Tensor)})
    # A trace takes a size of 0 or 1 for a special case.
    small = any(a != c and b < 2 for profile in profiles.values() for a, b, c in zip(*profile))
    dynamic = torch.export.ShapesCollection()
    for name, x in leaves.items():
        if not isinstance(x, torch.Tensor):
            continue
        # Only shapes matter. A tensor given twice would be traced as one input.
        low, opt, high = profiles.get(name, (x.shape,) * 3)
        leaves[name] = torch.empty(high if small else opt, dtype=x.dtype, device=x.device)
        if axes := [axis for axis in range(x.ndim) if low[axis] != high[axis]]:
            dynamic[leaves[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    structure = pytree.tree_structure((args, kwargs))
    args, kwargs = pytree.tree_unflatten(leaves.values(), structure)
    # So that it notes where the model asks whether a size is 1.
    with symbolic_config.patch(backed_size_oblivious=True):
        return exporter.trace(module, args, kwargs, dynamic if len(dynamic) else None), parameters


def _positional_names(program: torch.export.ExportedProgram) -> list[str]:
    args, _ = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names
    return list(names or (f"args.{n}" for n in range(len(args))))


def _profiles(shapes: Mapping[str, Profile], tensors: Mapping[str, Any]) -> dict[str, Profile]:
    profiles = expand_wildcards(shapes, tensors)
    for name, profile in profiles.items():
        if name not in tensors:
            raise BuildError(f'a shape was given for "{name}", but the inputs are {list(tensors)}')
        if len(profile.opt) != tensors[name].ndim:
            raise BuildError(
                f'the shape {list(profile.opt)} was given for "{name}", '
                f"but its example has {tensors[name].ndim} axes"
            )
    return profiles


def _axes(tensors: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
    return ((name, axis, n) for name, x in tensors.items() for axis, n in enumerate(x.shape))


def _typical(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def _own_profiles(tensors: Mapping[str, Any], conditions: SizeConditions) -> dict[str, Profile]:
    """For the inputs whose dims all have a largest size, as `Dim(max=...)` gives them."""
    points: dict[str, list[tuple[int, int, int] | None]] = {name: [] for name in tensors}
    for (name, _, size), dim in zip(_axes(tensors), conditions.dims):
        low, high = conditions.ranges.get(dim, (dim, dim))
        bounded = high.is_Integer and (low == high or high <= _LARGEST_MEANT_BOUND)
        # A range that starts at 2 means 1 too.
        low = 1 if low == 2 != high else low
        points[name].append((int(low), _typical(size), int(high)) if bounded else None)
    return {
        name: Profile(*zip(*own))  # type: ignore[misc]
        for name, own in points.items()
        if all(own) and any(point[0] != point[2] for point in own if point)
    }


def _check_conditions(
    conditions: SizeConditions,
    tensors: Mapping[str, Any],
    profiles: Mapping[str, Profile],
    smallest: int,
) -> None:
    """The model's Python may have taken a branch that only some sizes take."""
    labels, typical, spans = {}, {}, {}
    for (name, axis, size), dim in zip(_axes(tensors), conditions.dims):
        span = [shape[axis] for shape in profiles[name]][::2] if name in profiles else None
        if dim.is_Integer and span and span != [dim, dim]:
            raise BuildError(
                f'the model works only with {dim} for axis {axis} of "{name}", '
                f"but its shapes have {span[0]} to {span[1]}"
            )
        if dim.is_Symbol:
            labels.setdefault(dim, sympy.Symbol(f"{name}.shape[{axis}]"))
            typical[dim] = sympy.Integer(_typical(size))
            if span or dim not in spans:
                spans[dim] = [max(smallest, end) for end in span or (2, _LARGEST_MEANT_BOUND)]
    for values in _telling_sizes(conditions, typical, spans):
        if (broken := conditions.broken_by(values)) is not None:
            found = ", ".join(f"{labels[x]} = {values[x]}" for x in broken.free_symbols)
            raise BuildError(
                f"the model's trace holds only if {broken.xreplace(labels)}, and so not for "
                f"{found}. Give shapes that meet this, or use torch.compile"
            )


def _telling_sizes(
    conditions: SizeConditions, typical: Values, spans: Mapping[sympy.Symbol, Sequence[int]]
) -> Iterator[Values]:
    """The ends of the profile, and the sizes around each number in the conditions."""
    numbers = {abs(int(n)) for guard in conditions.guards for n in guard.atoms(sympy.Integer)}
    for side in (0, 1):
        yield {x: sympy.Integer(span[side]) for x, span in spans.items()}
    for symbol, (low, high) in spans.items():
        for near in sorted(numbers | {low, high, int(typical[symbol])}):
            for size in range(max(near - 1, low), min(near + 1, high) + 1):
                yield typical | {symbol: sympy.Integer(size)}
