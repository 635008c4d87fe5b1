"""Writes a small model that shows a finding again, with its inputs and the command to run."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glassrt.compiler.frontend.plugin_nodes import FORMAT_ATTRIBUTE
from glassrt.plan.plan import TensorAttribute
from glassrt.plan.precisions import EIGHT_BIT, WITH_FP8
from glassrt.runner.case import Case
from glassrt.support.array_files import is_standard, write_npz
from glassrt.support.files import sync

_LARGEST_INLINE_MODEL = 1 << 30


@dataclass
class SmallModel:
    what: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    plugin_files: list[str] = field(default_factory=list)
    weight_precision: str | None = None

    @property
    def plugin_flags(self) -> list[str]:
        return [word for file in dict.fromkeys(self.plugin_files) for word in ("--plugin", file)]

    def precision_flags(self, precision: str, inputs_file: str) -> list[str]:
        flags = ["--precision", precision]
        if self.weight_precision:
            flags += ["--weight-precision", self.weight_precision]
        if precision.removesuffix(WITH_FP8) == "fp16":  # widening would hide an overflow
            flags.append("--no-promote")
        if precision.removesuffix(WITH_FP8) not in EIGHT_BIT:
            return flags
        if self.inputs and not self.plugin_files:  # samples would need a plugin's reference
            return [*flags, "--samples", inputs_file]
        return [*flags, "--calibration", "per-token"]


def typed(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def of_plugin(case: Case) -> SmallModel:
    """The node in the format that failed, on the very bytes that it was given."""
    step, plugin = case.step, case.step.plugin
    assert plugin is not None
    inputs, constants, outputs = {}, [], []
    names: dict[str, list[str]] = {"input": [], "output": [], "workspace": []}
    for operand in plugin.operands:
        names[operand.role].append("" if operand.buffer is None else operand.name)
        if operand.buffer is None or operand.role == "workspace":
            continue
        tensor = case.tensor(operand.buffer)
        if operand.role == "output":
            code = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            outputs.append(helper.make_tensor_value_info(operand.name, code, None))
            continue
        array = np.array(tensor.view(case.contents[operand.buffer]), order="C")
        if operand.known:
            constants.append(numpy_helper.from_array(array, operand.name))
        else:
            inputs[operand.name] = array
    node = helper.make_node(
        plugin.op_type, names["input"], names["output"], step.nodes[0], domain=plugin.domain
    )
    attributes = plugin.attributes | {FORMAT_ATTRIBUTE: plugin.format}
    node.attribute.extend(_attribute(n, x) for n, x in attributes.items() if x is not None)
    graph = helper.make_graph(
        [node], "reproducer", [typed(*x) for x in inputs.items()], outputs, constants
    )
    opsets = [helper.make_opsetid(*entry) for entry in ({plugin.domain: 1} | {"": 18}).items()]
    return SmallModel(
        "The node", helper.make_model(graph, opset_imports=opsets), inputs, [plugin.file]
    )


def write(
    small: SmallModel, report: Sequence[str], target: str, precision: str, parent: Path | None
) -> tuple[Path, list[str]]:
    """Into a new folder. Returns that, and the lines that tell of it."""
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="glassrt-reproducer-", dir=parent)).absolute()
    large = sum(len(t.raw_data) for t in small.model.graph.initializer) > _LARGEST_INLINE_MODEL
    onnx.save(
        small.model, folder / "model.onnx", save_as_external_data=large, location="weights.bin"
    )
    write_npz(folder / "inputs.npz", {name: _savable(x) for name, x in small.inputs.items()})
    words = ["glassrt", "run", str(folder / "model.onnx"), "--debug", "--target", target]
    words += small.precision_flags(precision, str(folder / "inputs.npz"))
    if small.inputs:
        words += ["--input", str(folder / "inputs.npz")]
    words += small.plugin_flags
    command = shlex.join(words)
    (folder / "report.txt").write_text(
        "\n".join([*report, "", command, ""]), errors="backslashreplace"
    )
    sync(*folder.iterdir(), folder, folder.parent)
    return folder, [f"{small.what} and its inputs are in {folder}. To run it:", f"  {command}"]


def _savable(array: np.ndarray) -> np.ndarray:
    """A type that NumPy's files cannot name is kept as its bytes."""
    return array if is_standard(array.dtype) else array.view(f"V{array.dtype.itemsize}")


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, TensorAttribute):
        value = numpy_helper.from_array(np.frombuffer(value.data, value.dtype).reshape(value.shape))
    if isinstance(value, list) and not value:
        return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS)
    return helper.make_attribute(name, value)
