"""A Module or an ExportedProgram as a model for `glassrt.build`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from glassrt.compiler.frontend.pytorch import exporter
from glassrt.compiler.frontend.pytorch.conditions import user_inputs
from glassrt.compiler.frontend.pytorch.interface import Interface, leaf_names, named_arguments
from glassrt.compiler.frontend.pytorch.profiles import Shapes, check_conditions, own_profiles
from glassrt.compiler.frontend.pytorch.tensors import to_array
from glassrt.plan.options import Profile
from glassrt.plan.source import SourceModel
from glassrt.plan.wildcards import expand_wildcards
from glassrt.support import scratch
from glassrt.support.errors import BuildError, UnsupportedError, notice

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ExportedModel(NamedTuple):
    source: SourceModel
    shapes: dict[str, Profile]
    interface: Interface


def read_pytorch(model: Any, example_inputs: Any, shapes: Mapping[str, Profile]) -> ExportedModel:
    if isinstance(model, torch.export.ExportedProgram):
        if example_inputs is not None:
            raise BuildError("an ExportedProgram has its own inputs; leave out example_inputs")
        program, parameters, agrees_at = model, _positional_names(model), None
    else:
        module = getattr(model, "_orig_mod", model)  # torch.compile's wrapper has it there
        parameters, examples = _arguments(module, example_inputs)
        program = _trace(module, parameters, examples, shapes)
        agrees_at = functools.partial(_agrees, module, program, parameters, examples)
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
    profiles = own_profiles(tensors, translation.conditions) | _profiles(shapes, tensors)
    check_conditions(translation.conditions, tensors, profiles, agrees_at)
    copies: dict[Any, Any] = {}  # tied weights share one
    arrays = {}
    for name, x in translation.weights.items():
        if x.is_meta:
            raise BuildError(f'the weight "{name}" is on the meta device, and has no values')
        key = x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype
        arrays[name] = copies[key] = copies[key] if key in copies else scratch.kept(to_array(x))
    for name in profiles.keys() & interface.complex:
        profiles[name] = Profile(*((*shape, 2) for shape in profiles[name]))
    return ExportedModel(translation.with_weights(arrays), profiles, interface)


def _arguments(module: torch.nn.Module, examples: Any) -> tuple[list[str], _Arguments]:
    """With the names of the positional ones."""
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
    parameters: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            parameters += [f"{parameter.name}.{n}" for n in range(len(args) - len(parameters))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            parameters.append(parameter.name)
    return parameters, (args, kwargs)


def _trace(
    module: torch.nn.Module,
    parameters: list[str],
    examples: _Arguments,
    shapes: Mapping[str, Profile],
) -> torch.export.ExportedProgram:
    leaves = leaf_names(named_arguments(parameters, *examples))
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
    args, kwargs = pytree.tree_unflatten(leaves.values(), pytree.tree_structure(examples))
    # So that it notes where the model asks whether a size is 1.
    with symbolic_config.patch(backed_size_oblivious=True):
        return exporter.trace(module, args, kwargs, dynamic if len(dynamic) else None)


def _agrees(
    module: torch.nn.Module,
    program: torch.export.ExportedProgram,
    parameters: list[str],
    examples: _Arguments,
    shapes: Shapes,
) -> bool:
    """Whether the module and its trace give the same for the examples, brought to these shapes."""

    def results(model: Any) -> list[Any]:
        leaves = leaf_names(named_arguments(parameters, *examples))
        leaves |= {name: _repeated(leaves[name], shape) for name, shape in shapes.items()}
        args, kwargs = pytree.tree_unflatten(leaves.values(), pytree.tree_structure(examples))
        with torch.no_grad(), torch.random.fork_rng(devices=gpus):
            return pytree.tree_leaves(model(*args, **kwargs))

    tensors = (x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor))
    gpus = list({x.device for x in tensors if x.is_cuda})
    try:
        traced = results(program.module(check_guards=False))
        for got, wanted in zip(traced, results(module), strict=True):
            is_float = isinstance(wanted, torch.Tensor) and wanted.is_floating_point()
            most = torch.finfo(wanted.dtype).eps ** 0.5 if is_float else 0
            torch.testing.assert_close(got, wanted, rtol=most, atol=most, equal_nan=True)
    except Exception:  # of any kind that the model's own code raises
        return False
    return True


def _repeated(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if not x.numel():
        return x.new_ones(shape)
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x.clone()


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
