"""Debug tensors are further outputs of the engine, in memory that the context owns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from glassrt.runtime.program import Shapes
from glassrt.trt.basics import Dims
from glassrt.trt.enums import DATA_TYPES, TensorLocation
from glassrt.trt.logs import ILogger, fail

if TYPE_CHECKING:
    from glassrt.trt.devices import HostDevice
    from glassrt.trt.engine import ICudaEngine


class IDebugListener:
    def process_debug_tensor(
        self, addr: int, location: Any, type: Any, shape: Dims, name: str, stream: int
    ) -> Any:
        raise NotImplementedError("a debug listener has to define process_debug_tensor")


class DebugTensors:
    """The part of a context that deals with them."""

    engine: ICudaEngine
    _logger: ILogger
    _device: HostDevice
    _addresses: dict[str, int]
    _ready: Any

    def __init__(self) -> None:
        self._listener: IDebugListener | None = None
        self._debugged: set[str] = set()
        self._debug_bytes: dict[str, int] = {}
        self._debug_memory: list[Any] = []  # outgrown blocks too, since graphs may write them

    def set_debug_listener(self, listener: IDebugListener | None) -> bool:
        self._listener, self._ready = listener, None
        return True

    def get_debug_listener(self) -> IDebugListener | None:
        return self._listener

    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        if not self._is_marked(name):
            return False
        (self._debugged.add if flag else self._debugged.discard)(name)
        self._ready = None
        return True

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        return all(self.set_tensor_debug_state(name, flag) for name in self.engine._debug_tensors)

    def get_debug_state(self, name: str) -> bool:
        return self._is_marked(name) and name in self._debugged

    def _is_marked(self, name: str) -> bool:
        marked = self.engine._debug_tensors
        return name in marked or fail(
            self._logger, f'"{name}" is not one of the debug tensors, which are {marked}'
        )

    @property
    def _is_listening(self) -> bool:
        return self._listener is not None and bool(self._debugged)

    def _make_debug_room(self, name: str, nbytes: int) -> None:
        if nbytes > (old := self._debug_bytes.get(name, -1)):
            self._debug_bytes[name] = max(nbytes, 2 * old)
            self._debug_memory.append(self._device.allocate(self._debug_bytes[name]))
            self._addresses[name] = self._debug_memory[-1].address

    def _tell_listener(self, shapes: Shapes, on_host: Any, stream: int) -> None:
        """After the run, in the order of marking."""
        assert self._listener is not None
        for name in filter(self._debugged.__contains__, self.engine._debug_tensors):
            address, dtype = self._addresses[name], DATA_TYPES[self.engine._specs[name].dtype]
            host = name in on_host and not self._device.can_reach(address)
            place = TensorLocation.HOST if host else TensorLocation.DEVICE
            shape = Dims(shapes[name])
            self._listener.process_debug_tensor(address, place, dtype, shape, name, stream)
