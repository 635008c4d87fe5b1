"""Runs torch.export and the ONNX exporter, and says where in the model they fail."""

from __future__ import annotations

import ast
import contextlib
import io
import logging
import re
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from glassrt.compiler.frontend.model_file import add_weights, read_model
from glassrt.compiler.frontend.pytorch.conditions import SizeConditions
from glassrt.compiler.frontend.pytorch.decompositions import decompositions_for
from glassrt.compiler.frontend.pytorch.tensors import as_real
from glassrt.plan.source import SourceModel
from glassrt.support.errors import BuildError, UnsupportedError

try:
    from onnxscript import ir

    from glassrt.compiler.frontend.pytorch.attention import OPSET, attention
except ImportError as missing:
    raise BuildError(
        f"PyTorch's ONNX exporter needs onnxscript ({missing}): pip install 'glassrt[torch]'"
    ) from None

# Dynamo's locals and globals. The model is `self`, or `fn` or the first argument of a wrapper.
_ROOT = re.compile(r"^L\['(self|fn)'\]|^L\['args'\]\[0\](?=\.)|^[LG](?=\[)")
_one_at_a_time = threading.RLock()  # tracing changes PyTorch's global state


@dataclass
class Translation:
    """A program as ONNX. Its weights are still inputs, so one translation serves any values."""

    source: SourceModel
    weights: dict[str, torch.Tensor]
    mutated_inputs: list[str]  # by the names of the program's placeholders
    mutated_weights: list[str]
    conditions: SizeConditions

    def with_weights(self, arrays: Mapping[str, np.ndarray]) -> SourceModel:
        return add_weights(self.source, arrays)


def trace(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    with _exporting():
        try:
            program = torch.export.export(
                module, tuple(args), dict(kwargs), dynamic_shapes=dynamic_shapes, strict=False
            )
            # The caller's autocast becomes explicit casts here, and is off from then on.
            return program.run_decompositions({}) if _autocast_is_on() else program
        except Exception as error:
            raise _explained(error, "PyTorch cannot export", module) from error


def translate(
    program: torch.export.ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]
) -> Translation:
    """`inputs` and `outputs` have a name for each of the program's own that is no constant."""
    with _exporting(), torch._C._DisableAutocast():
        try:
            table = decompositions_for(program)
            exported = torch.onnx.export(
                program.run_decompositions(table) if table else program,
                dynamo=True,
                optimize=False,  # which would fold weights, and lose their names
                verbose=False,
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.aten.scaled_dot_product_attention.default: attention
                },
            )
        except Exception as error:
            raise _explained(error, "PyTorch's ONNX exporter cannot translate", None) from error
    graph, signature = exported.model.graph, exported.exported_program.graph_signature
    _name_nodes(graph)
    _name_tensors(graph, inputs, outputs)
    own = program.state_dict | program.constants
    weights = {}
    for value in [x for x in graph.initializers.values() if x.const_value is not None]:
        if isinstance(own.get(value.const_value.name), torch.Tensor):
            weights[value.name] = as_real(own[value.const_value.name].detach())
            del graph.initializers[value.name]
            value.const_value = None
            graph.inputs.append(value)
    mutated = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    proto = ir.serde.serialize_model(exported.model)
    conditions = SizeConditions(program)
    _note_typical_sizes(proto, program)
    return Translation(
        read_model(proto), weights, [*signature.user_inputs_to_mutate.values()], mutated, conditions
    )


def plain_name(source: str) -> str:
    """Dynamo's `L['self']._modules['fc']._parameters['bias']` is `fc.bias`."""
    dotted = re.sub(r"\[['\"]?([^\]'\"]*)['\"]?\]", r".\1", _ROOT.sub("", source))
    parts = (x for x in dotted.split(".") if x not in ("", "_modules", "_parameters", "_buffers"))
    return ".".join(parts)


def _autocast_is_on() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Without the remarks on the exporter's own insides, such as torchvision's absence."""
    logger = logging.getLogger("torch.onnx")
    with _one_at_a_time, warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.filterwarnings("ignore", category=FutureWarning)
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            logger.setLevel(level)


def _name_nodes(graph: Any) -> None:
    """After the module and PyTorch's operator, as `layers.0.fc/linear`."""
    seen: Counter[str] = Counter()
    for node in ir.traversal.RecursiveGraphIterator(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        *modules, operator = scopes or [node.op_type]
        module = plain_name(modules[-1]) if modules else ""
        target = re.search(r"target=[\w.]*?(\w+)(\.(default|[A-Z]\w*))?\]", _fx_text(node))
        name = f"{module}/{target[1] if target else operator}".lstrip("/")
        if node.op_type == "Constant":
            name += "/constant"
        node.name = f"{name}#{seen[name]}" if seen[name] else name
        seen[name] += 1
        node.metadata_props.clear()  # they have the paths and lines of the user's source


def _fx_text(node: Any) -> str:
    """With `aten.sum.dim_IntList` cut to `aten.sum`."""
    text = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
    return re.sub(r"(target=torch\.ops\.\w+\.\w+)\.\w+\]", r"\1]", text)


def _name_tensors(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    taken = {*inputs, *outputs}
    made = (x for node in ir.traversal.RecursiveGraphIterator(graph) for x in node.outputs)
    for value in [*made, *graph.initializers.values()]:
        if value.name in taken:
            value.name += "'"
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    # An output may be an input, a weight or another output.
    for position, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        copy = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.Node("", "Identity", [value], outputs=[copy], name=f"{name}/output"))
        graph.outputs[position] = copy
    graph.metadata_props.clear()


def _note_typical_sizes(proto: onnx.ModelProto, program: torch.export.ExportedProgram) -> None:
    """A dim with no profile is tuned for the example's size."""
    fakes = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = (n for x in fakes if isinstance(x, torch.Tensor) for n in x.shape)
    typical = {str(n): n.node.hint for n in sizes if hasattr(n, "node")}
    for info in proto.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if typical.get(dim.dim_param) is not None:
                dim.denotation = f"typical={typical[dim.dim_param]}"


def _explained(error: BaseException, failure: str, root: torch.nn.Module | None) -> Exception:
    """PyTorch's messages do not name the module, but the frames that they came through have it."""
    paths = {id(module): path for path, module in root.named_modules()} if root else {}
    module, operator, line = "the model", "", ""
    while True:
        for frame, number in traceback.walk_tb(error.__traceback__):
            local = dict(frame.f_locals)
            node, owner = local.get("node", local.get("n")), local.get("self")
            if isinstance(node, torch.fx.Node) and node.op.startswith("call"):
                operator = f"{getattr(node.target, '__name__', node.target)} in "
                if isinstance(node.target, torch._ops.OpOverload):
                    operator = f"{node.target} in "
                for path, kind in (node.meta.get("nn_module_stack") or {}).values():
                    module = _module_text(plain_name(path), getattr(kind, "__name__", kind))
            elif id(owner) in paths and frame.f_code.co_name == "forward":
                module = _module_text(paths[id(owner)], type(owner).__name__)
                line = f" at {frame.f_code.co_filename}:{number}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return UnsupportedError(f"{failure} {operator}{module}{line}: {cause}")


def _module_text(path: str, kind: str) -> str:
    kind = kind.rpartition(".")[2]
    return f'the module "{path}" ({kind})' if path else "the model"
