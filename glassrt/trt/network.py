"""A network: the layers that a script adds, beside the nodes of a model that it has parsed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from glassrt.support.errors import GlassError
from glassrt.trt.basics import OutOfScopeError, PointsToRelease8, Scoped
from glassrt.trt.enums import DataType
from glassrt.trt.layers import parsed
from glassrt.trt.layers.adding import AddsLayers, L
from glassrt.trt.layers.attributes import REFUSALS, dims, flat_weights, member, text
from glassrt.trt.layers.base import ILayer, item_at
from glassrt.trt.layers.control import Construct, IIfConditional, ILoop
from glassrt.trt.layers.plugins import PluginLayer
from glassrt.trt.layers.tensors import AddedInput, ITensor
from glassrt.trt.logs import fail
from glassrt.trt.recording import Recording

if TYPE_CHECKING:
    from glassrt.ir import Value
    from glassrt.trt.builder import Builder
    from glassrt.trt.layers.inference import Inference
    from glassrt.trt.onnx_model import OnnxModel

_NOT_OFFERED = {
    "add_dist_collective": "an engine runs on one GPU",
    "add_rnn_v2": "build the cell in a loop, or parse ONNX's RNN, GRU or LSTM",
}


class INetworkDefinition(AddsLayers, Recording, PointsToRelease8, Scoped):
    _own_layers: ClassVar[Mapping[type, Any]] = {}  # a release's subclasses of layers

    def __init__(self, builder: Builder, flags: int) -> None:
        self.builder, self.flags = builder, int(flags)
        self.name = "Unnamed Network 0"
        self._model: OnnxModel | None = None
        self._logger = builder.logger
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._debug_tensors: dict[ITensor, None] = {}
        self._layers: list[ILayer] = []
        self._tensors: list[ITensor] = []
        self._failures: dict[ITensor, GlassError] = {}  # of inference, since the last change
        self._constructs: list[Construct] = []
        self._weights_names: dict[tuple[int, int], str] = {}  # by address and count
        self._marked_refittable: set[str] = set()

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[ILayer]:
        return (layer._as_listed() for layer in list(self._layers))

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]._as_listed()

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return bool(self._batch_axes)

    def get_flag(self, flag: Any) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def get_input(self, index: int) -> ITensor | None:
        return item_at(self._inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return item_at(self._outputs, index)

    def get_layer(self, index: int) -> ILayer | None:
        return self[index] if 0 <= index < len(self) else None

    def add_input(self, name: str, dtype: DataType, shape: Iterable[int]) -> ITensor | None:
        try:
            if not text(name) or any(name == tensor.name for tensor in self._inputs):
                raise ValueError("each input needs a name of its own")
            declared = member(DataType)(dtype), dims(0 if self._batch_axes else -1)(shape)
        except REFUSALS as error:
            fail(self._logger, f'input "{name}": {error}')
            return None
        tensor = AddedInput(self, name)
        tensor._dtype, tensor._shape = declared
        self._inputs.append(tensor)
        return tensor

    def add_loop(self) -> ILoop:
        self._constructs.append(loop := ILoop(self, f"(Unnamed Loop* {len(self._constructs)})"))
        return loop

    def add_if_conditional(self) -> IIfConditional:
        conditional = IIfConditional(self, f"(Unnamed Conditional* {len(self._constructs)})")
        self._constructs.append(conditional)
        return conditional

    def remove_tensor(self, tensor: ITensor) -> None:
        """Takes away an input, once no layer reads it any more."""
        self._require_own(tensor, "remove_tensor")
        if user := next(iter(tensor._readers), tensor._layer):
            tensor._fail(f'it cannot be removed, as the layer "{user.name}" has it')
            return
        self.unmark_output(tensor)
        self._inputs[:] = [other for other in self._inputs if other is not tensor]

    def mark_output(self, tensor: ITensor) -> None:
        self._require_own(tensor, "mark_output")
        if tensor not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor in self._outputs:
            self._outputs.remove(tensor)

    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        """It becomes an output like any other."""
        self.mark_output(tensor)
        return True

    def unmark_output_for_shapes(self, tensor: ITensor) -> bool:
        was_marked = tensor in self._outputs
        self.unmark_output(tensor)
        return was_marked

    def mark_debug(self, tensor: ITensor) -> bool:
        if getattr(tensor, "_network", None) is not self:
            return fail(self._logger, f"mark_debug: {tensor!r} is not of this network")
        self._debug_tensors[tensor] = None
        return True

    def unmark_debug(self, tensor: ITensor) -> bool:
        self._debug_tensors.pop(tensor, None)
        return True

    def is_debug_tensor(self, tensor: ITensor) -> bool:
        return tensor in self._debug_tensors

    @contextlib.contextmanager
    def _debug_outputs(self) -> Iterator[dict[str, list[str]]]:
        """The debug tensors are outputs meanwhile. Gives their names, for the engine."""
        own = self._outputs
        hidden = [x for x in self._debug_tensors if own and x not in (*self._inputs, *own)]
        self._outputs = own + hidden
        try:
            lists = {"debug_tensors": self._debug_tensors, "hidden_outputs": hidden}
            yield {key: [x.name for x in tensors] for key, tensors in lists.items()}
        finally:
            self._outputs = own

    def set_weights_name(self, weights: Any, name: str) -> bool:
        """The name by which a refit knows them. Layers that were given the same array share it."""
        try:
            identity = flat_weights(weights).identity
            if any(n == name and key != identity for key, n in self._weights_names.items()):
                raise ValueError("other weights have that name")
            if not (text(name) and identity[1]):
                raise ValueError("neither the weights nor their name may be empty")
        except REFUSALS as error:
            return fail(self._logger, f'weights "{name}": {error}')
        self._weights_names[identity] = name
        return True

    def mark_weights_refittable(self, name: str) -> bool:
        """No effect, as all weights can be refitted."""
        self._marked_refittable.add(name)
        return True

    def unmark_weights_refittable(self, name: str) -> bool:
        self._marked_refittable.discard(name)
        return True

    def are_weights_marked_refittable(self, name: str) -> bool:
        return name in self._marked_refittable

    @property
    def _batch_axes(self) -> int:
        """How many axes tensors have before those that the script sees."""
        return 0

    @property
    def _plugins(self) -> list[Any]:
        added = (
            x for layer in self._layers if isinstance(layer, PluginLayer) for x in layer._plugins
        )
        return [*(self._model.plugins if self._model else ()), *added]

    def _add(self, kind: type[L], inputs: Iterable[ITensor], /, **attributes: Any) -> L | None:
        layer = self._own_layers.get(kind, kind)(self)
        try:
            layer._set_up(list(inputs), attributes)
        except (TypeError, GlassError) as error:
            layer._fail(error)
            return None
        self._layers.append(layer)
        return layer

    def _adopt(self, model: OnnxModel) -> None:
        self._model = model
        parsed.adopt(self, model)

    def _inferred(self, tensor: ITensor) -> Value:
        try:
            return self._inference.value_of(tensor)
        except GlassError as error:
            self._failures[tensor] = error
            raise

    @functools.cached_property
    def _inference(self) -> Inference:
        from glassrt.trt.layers.inference import Inference

        return Inference(self)

    def _require_own(self, tensor: ITensor, method: str) -> None:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise TypeError(f"{method} takes a tensor of this network, not {tensor!r}")

    def _missing(self, name: str) -> AttributeError:
        if name in _NOT_OFFERED:
            return OutOfScopeError(f"{name} is not supported: {_NOT_OFFERED[name]}")
        return super()._missing(name)
