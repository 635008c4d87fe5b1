"""Makes a candidate of each format of a plugin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt import symbolic as sym
from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.plugins.tracing import trace
from glassrt.compiler.frontend.plugin_call import PluginInstance
from glassrt.compiler.frontend.tensorrt_plugins import NodePlugin
from glassrt.ir.scope import new_scope
from glassrt.plan.plan import (
    Argument,
    Buffer,
    HostCall,
    KernelStep,
    Operand,
    Place,
    Plan,
    PluginInfo,
    Runs,
    TensorAttribute,
    TensorMap,
    Trial,
    Variant,
    memory_order,
    strides_of,
)
from glassrt.plan.signature import Signature, Sizes
from glassrt.plugins.dims import as_size
from glassrt.plugins.errors import running_code_of
from glassrt.plugins.formats import Format
from glassrt.plugins.launches import Tensor, Workspace
from glassrt.plugins.python_code import PythonCode
from glassrt.runner.case import Case, Contents
from glassrt.runtime.commands import HostCode
from glassrt.runtime.device import bytes_at
from glassrt.support import dtypes
from glassrt.support.errors import GlassError, InputError, PluginError


@dataclass(eq=False, kw_only=True)
class PluginCandidate(Candidate):
    """Its buffers are the inputs that the node has, its outputs, and then any workspaces."""

    instance: PluginInstance
    info: PluginInfo
    failure: str | None = None  # why the plugin could not be readied for this format
    watched: bool = False  # see PluginCall
    trials: list[Trial] = field(default_factory=list)  # of all the node's formats, once it has won

    def case(self, arrays: Sequence[np.ndarray], sizes: Sizes) -> Case:
        """On these inputs, which have the model's types and order of axes."""
        numbers, reads = list(range(len(self.buffers))), list(range(len(arrays)))
        # A library's generator changes the inputs, and leaves the outputs alone.
        generates = self.info.runs == Runs.LIBRARY_SAMPLE
        step = KernelStep(
            name=self.info.op_type,
            nodes=[self.instance.node],
            reads=numbers if generates else reads,
            writes=numbers if generates else numbers[len(reads) :],
            variants=[Variant([], self.label, self.launches)],
            plugin=self.info,
        )
        buffers = [Buffer(Place.ARENA, x.dtype, sym.product(x.dims)) for x in self.buffers]
        case = Case.of(Plan(0, Signature([], []), buffers, kernels=self.kernels), step, sizes)
        case.contents = dict(enumerate(map(_stored, arrays, self.buffers, self.instance.given)))
        if self.instance.library and step.host_calls:
            case.library = self.instance.library.path
        if self.info.runs == Runs.PYTHON:
            case.python = PythonCode(self.instance.plugin.functions["enqueue"](self.info))
        return case


def candidate_for(
    instance: PluginInstance, format: Format, runs: Runs | None = None
) -> PluginCandidate:
    """It runs the plugin's GPU code, unless `runs` names host code."""
    plugin, tensors = instance.plugin, instance.tensors(format)
    if runs is None and "launch" not in plugin.functions and "enqueue" in plugin.functions:
        runs = Runs.PYTHON
    matched_by = {"plugin_version": plugin.version, "plugin_namespace": plugin.namespace}
    info = PluginInfo(
        op_type=plugin.op_type,
        domain=instance.domain,
        runs=str(runs or Runs.LIBRARY),
        format=str(format),
        file=plugin.file,
        operands=[],
        attributes={name: _plain(value) for name, value in instance.attributes.items()}
        | {name: text for name, text in matched_by.items() if text is not None},
    )
    candidate = PluginCandidate(format, instance=instance, info=info)
    names = [*plugin.inputs, *plugin.outputs]
    for name, own, tensor in zip(names, [*instance.inputs, *instance.outputs], tensors):
        role = "input" if name in plugin.inputs else "output"
        if own is None or tensor is None:
            info.operands.append(Operand(name, role, "", None))
        else:
            info.operands.append(_operand(candidate, tensor, role, own.name))
    if runs is None and "launch" in plugin.functions:
        _trace_launches(candidate, tensors)
    else:
        _call_host(candidate, tensors)
    workspaces = [tensor for tensor in candidate.buffers if isinstance(tensor, Workspace)]
    info.operands += [_operand(candidate, tensor, "workspace", "") for tensor in workspaces]
    return candidate


def interpretable(instance: PluginInstance, formats: Sequence[Format]) -> list[PluginCandidate]:
    """The candidates that need no GPU: Python's, and those that Triton's interpreter can run."""
    if "enqueue" in instance.plugin.functions:
        return [candidate_for(instance, format, Runs.PYTHON) for format in formats]
    if "launch" not in instance.plugin.functions:
        return []
    candidates = (candidate_for(instance, format) for format in formats)
    return [candidate for candidate in candidates if candidate.info.runs == Runs.TRITON]


def host_way(instance: PluginInstance, precision: str) -> Runs:
    """What computes the node with no GPU."""
    if "reference" in instance.plugin.functions:
        return Runs.REFERENCE
    if instance.library_has(Runs.LIBRARY_HOST):
        return Runs.LIBRARY_HOST
    if "enqueue" in instance.plugin.functions:
        return Runs.PYTHON
    if "launch" in instance.plugin.functions and interpretable(
        instance, instance.formats(precision)[:1]
    ):
        return Runs.TRITON
    if isinstance(instance.plugin, NodePlugin):
        raise PluginError(
            f"{instance.label}: a plugin for TensorRT's C++ interface runs only on a GPU, so it "
            "can be neither run nor calibrated on the CPU"
        )
    needed = "glassrt_plugin_compute in its library" if instance.library else "a reference function"
    needed = "an impl" if instance.plugin.output_types else needed  # it is tensorrt.plugin's
    raise PluginError(f"{instance.label}: to run with no GPU, the plugin needs {needed}")


def results_of(case: Case, results: Contents) -> list[np.ndarray]:
    """The outputs, in the format's types, with the model's order of axes."""
    return [x.view(results[x.buffer]) for x in case.tensors if x.role == "output"]


def reference_code(instance: PluginInstance) -> HostCode:
    """For the emulator, which runs neither CUDA C++ nor a library's kernels."""

    def run(step: KernelStep, operands: Sequence[Any], stream: int) -> None:
        views = [
            np.lib.stride_tricks.as_strided(
                bytes_at(x.buffer).view(x.dtype),
                x.shape,
                [stride * x.dtype.itemsize for stride in x.strides],
            )
            for x in filter(None, operands)
        ]
        inputs, outputs = views[: len(instance.given)], views[len(instance.given) :]
        shapes = [view.shape for view in outputs]
        for view, result in zip(outputs, instance.at(inputs, shapes).by_reference(inputs)):
            with np.errstate(over="ignore"):
                view[...] = result

    return run


def _trace_launches(candidate: PluginCandidate, tensors: list[Tensor | None]) -> None:
    instance, plugin = candidate.instance, candidate.instance.plugin
    try:
        with new_scope() as scope:
            tactic = {"tactic": candidate.tactic.tactic} if candidate.tactic.tactic else {}
            returned = plugin.call("launch", tensors, instance.attributes | tactic)
        if scope.requirements:
            raise PluginError("require_equal belongs in the plugin's shapes function")
        with running_code_of("its launch function", plugin.file):
            for launch in returned if isinstance(returned, list | tuple) else [returned]:
                trace(launch, candidate, plugin.file)
    except GlassError as error:
        raise PluginError(f"{instance.label}, as {candidate.label}: {error}") from error.__cause__
    all_triton = all(kernel.language == "triton" for kernel in candidate.kernels)
    candidate.info.runs = str(Runs.TRITON if all_triton else Runs.CUDA)


def _call_host(candidate: PluginCandidate, tensors: list[Tensor | None]) -> None:
    instance, info, capturable = candidate.instance, candidate.info, True
    nbytes: sym.Dim = 0
    if isinstance(instance.plugin, NodePlugin):
        info.library_digest = instance.library.digest if instance.library else ""
        try:
            state, nbytes = instance.plugin.state_for(candidate.tactic, tensors)
            info.attributes |= state
        except PluginError as error:
            candidate.failure = str(error)
    elif info.runs not in (Runs.REFERENCE, Runs.PYTHON):
        if (library := instance.library) is None:
            raise PluginError(
                f"{instance.label}: the plugin has neither a launch function nor a library"
            )
        library.host_code(info.runs)  # raises if it lacks the function
        info.library_digest, capturable = library.digest, instance.plugin.capturable
        nbytes = instance.workspace_bytes()
    if nbytes != 0:
        tensors = [*tensors, Workspace(as_size(nbytes), "uint8")]
    arguments: list[Argument] = [
        TensorMap(candidate.buffer(x), 0, x.dims, strides_of(x.dims, x.layout)) if x else None
        for x in tensors
    ]
    candidate.launches.append(HostCall(info.runs, arguments, capturable))


def _operand(candidate: Candidate, tensor: Tensor, role: str, model_name: str) -> Operand:
    number, known = candidate.buffer(tensor), tensor.known is not None
    return Operand(tensor.name, role, model_name, number, tensor.dims, tensor.layout, known)


def _stored(array: np.ndarray, tensor: Tensor, in_model: Tensor) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(tensor.dtype, copy=False)
    if dtypes.is_integer(tensor.dtype) and (converted != array).any():
        raise InputError(
            f'"{in_model.name}" has values that the plugin\'s {tensor.dtype} cannot hold'
        )
    return converted.transpose(memory_order(tensor.layout, array.ndim)).ravel()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return TensorAttribute(value.dtype, value.shape, value.tobytes())
    return value
