"""Builds for a C++ program, whose builder, network and config stand for those of this process.

native/nvinfer/building/session.h is the other half. Its requests are tagged values.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from glassrt import trt
from glassrt.plugins.tensorrt import Creator, described_creators
from glassrt.runtime import nvinfer
from glassrt.support import tagged_values
from glassrt.support.dtypes import DType
from glassrt.support.errors import BuildError, GlassError
from glassrt.trt.enums import Enum
from glassrt.trt.registry import opened

_GRACE_SECONDS = 2.0  # to end by itself, once the program has gone


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._lock = threading.RLock()

    def receive(self) -> Any:
        return tagged_values.read(self._incoming)

    def send(self, *message: Any) -> None:
        data = tagged_values.encoded(message)
        with self._lock:
            self._connection.sendall(struct.pack("<Q", len(data)))
            self._connection.sendall(data)

    def exchange(self, *message: Any) -> bytes:
        with self._lock:
            self.send(*message)
            return tagged_values.encoded(self.receive())

    def ask_plugin(self, question: bytes) -> bytes:
        return self.exchange("plugin", tagged_values.decoded(question))

    def ask(self, *message: Any) -> Any:
        return nvinfer.result_of(self.exchange(*message))


class _Logger(trt.ILogger):
    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    def log(self, severity: Any, msg: str) -> None:
        self._channel.send("log", severity, msg.encode(errors="backslashreplace"))


class _Calibrator(trt.IInt8Calibrator):
    def __init__(self, channel: _Channel) -> None:
        self._ask = channel.ask

    def get_algorithm(self) -> Any:
        return trt.CalibrationAlgoType(self._ask("algorithm"))

    def get_batch(self, names: list[str]) -> list[int] | None:
        return self._ask("batch", names)

    def read_calibration_cache(self) -> bytes | None:
        return self._ask("read cache")

    def write_calibration_cache(self, cache: bytes) -> None:
        self._ask("write cache", bytes(cache))

    def _read_memory(self, address: int, dtype: DType, shape: Sequence[int]) -> np.ndarray:
        data = self._ask("memory", address, int(np.prod(shape)) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


class _Server:
    def __init__(self, channel: _Channel, releases: dict[int, ModuleType]) -> None:
        self._channel, self._releases, self._logger = channel, releases, _Logger(channel)
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}  # by their ids
        self._plugins: list[Any] = []
        self._placement: dict[str, Any] = {}

    def handle(self, kind: bytes, *given: Any) -> Any:
        if kind == b"catch up":
            return self._catch_up(*given)
        arguments = list(map(self._taken, given))
        if kind in (b"get", b"set", b"call"):
            owner, name, *more = self._objects[arguments[0]], *arguments[1:]
            if kind == b"set":
                return setattr(owner, name, *more)
            member = getattr(owner, name)
            return self._given(member(*more[0]) if kind == b"call" else member)
        makers: dict[bytes, Callable[..., Any]] = {
            b"builder": self._builder,
            b"parser": self._parser,
            b"timing cache": trt.ITimingCache,
        }
        return self._given(makers[kind](*arguments))

    def _builder(self, release: int) -> trt.Builder:
        builder = self._releases[release].Builder(self._logger)
        builder._placement = self._placement
        return builder

    def _parser(self, network: trt.INetworkDefinition) -> trt.OnnxParser:
        parser = trt.OnnxParser(network, self._logger)
        parser._plugins = lambda: self._plugins
        return parser

    def _catch_up(self, folder: bytes | None, gpu: int, libraries: list[bytes]) -> None:
        if folder:
            os.chdir(folder)
        self._placement["device"] = gpu
        firsts: dict[Any, Creator] = {}
        for described in described_creators(None, self._channel.ask_plugin):
            theirs = Creator(described, None, self._channel.ask_plugin)
            firsts.setdefault(theirs.identity, _from_its_library(theirs, described[3]) or theirs)
        self._plugins = [*firsts.values(), *opened([Path(os.fsdecode(x)) for x in libraries])]

    def _taken(self, value: Any) -> Any:
        """Bytes are text, and a list that starts with a word is something else."""
        match value:
            case [b"object", number]:
                return self._objects[number]
            case [b"enum", name, number]:
                return getattr(trt, name.decode())(number)
            case [b"bytes", data]:
                return data
            case [b"calibrator"]:
                return _Calibrator(self._channel)
            case list():
                return list(map(self._taken, value))
        return os.fsdecode(value) if isinstance(value, bytes) else value

    def _given(self, value: Any) -> Any:
        """An object stays here, and the program gets its number."""
        if isinstance(value, trt.IHostMemory):
            return bytes(value)
        if isinstance(value, trt.Dims | tuple):
            return list(value)
        if value is None or isinstance(value, str | int | float | Enum):
            return value
        if self._numbers.setdefault(id(value), len(self._objects)) == len(self._objects):
            self._objects.append(value)
        return self._numbers[id(value)]


def _from_its_library(theirs: Creator, file: bytes) -> Creator | None:
    """The same creator in this process, where a build can check its plugins."""
    with contextlib.suppress(GlassError):  # the library may need the program's own symbols
        for own in opened([Path(os.fsdecode(file))]) if file else ():
            if isinstance(own, Creator) and own.identity == theirs.identity:
                return own
    return None


def _end_with_the_program(connection: socket.socket) -> None:
    """A build would otherwise go on after the program was killed."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def serve(descriptor: int, releases: dict[int, ModuleType]) -> None:
    try:
        connection = socket.socket(fileno=descriptor)
    except OSError:
        raise BuildError("this command is for libnvinfer, which starts it to build") from None
    connection.set_inheritable(False)
    threading.Thread(target=_end_with_the_program, args=(connection,), daemon=True).start()
    channel = _Channel(connection)
    server = _Server(channel, releases)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = channel.receive()
            try:
                reply = "result", server.handle(*request)
            except Exception as error:  # such as a ValueError, which a script would get
                reply = "error", str(error) if isinstance(error, GlassError) else repr(error)
            channel.send(*reply)
