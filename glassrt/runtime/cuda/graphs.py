"""Commands made ready to launch many times: as one CUDA graph, unless the host has a part."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from cuda.bindings import driver as cu

from glassrt.runtime.commands import Branch, CallHost, Command, Loop
from glassrt.runtime.cuda.contexts import THREAD_LOCAL, CudaContext
from glassrt.runtime.cuda.driver import check, has_conditional_nodes
from glassrt.runtime.cuda.emit import emit
from glassrt.runtime.cuda.nodes import GraphSink
from glassrt.runtime.cuda.streams import StreamSink, download
from glassrt.runtime.device import drive_from_host

_LAST_IMPLICIT_STREAM = 2  # the null, legacy and per-thread streams are the current context's


class Replayable(Protocol):
    def launch(self, stream: int) -> None: ...


def replayable(context: CudaContext, commands: Sequence[Command]) -> Replayable:
    """The context must be current."""
    if any(_needs_host(context, command) for command in commands):
        return Pieces(context, commands)
    return Graph.build(context, commands)


def _needs_host(context: CudaContext, command: Command) -> bool:
    """Only a capture can learn a library's launches, so it is called in every run instead."""
    if isinstance(command, Branch | Loop):
        return not has_conditional_nodes(context.number) or any(
            _needs_host(context, inner) for block in command.blocks for inner in block
        )
    return isinstance(command, CallHost)


class Graph:
    def __init__(self, context: CudaContext, graph: Any) -> None:
        self._context = context
        self._handle = check(cu.cuGraphInstantiate(graph, 0), "instantiating a CUDA graph")
        context.release_with(self, cu.cuGraphExecDestroy, self._handle)

    @classmethod
    def build(cls, context: CudaContext, commands: Sequence[Command]) -> Graph:
        graph = check(cu.cuGraphCreate(0), "making a CUDA graph")
        try:
            emit(commands, GraphSink(context, graph))
            return cls(context, graph)
        finally:
            cu.cuGraphDestroy(graph)

    @classmethod
    def capture(cls, context: CudaContext, commands: Sequence[Command], stream: int) -> Graph:
        """As a caller's capture would. It is for a worker process, which has no other threads."""
        check(cu.cuStreamBeginCapture(stream, THREAD_LOCAL))
        try:
            emit(commands, StreamSink(context, stream))
        finally:
            ended = cu.cuStreamEndCapture(stream)
        graph = check(ended, "capturing a CUDA graph")
        try:
            return cls(context, graph)
        finally:
            cu.cuGraphDestroy(graph)

    def launch(self, stream: int) -> None:
        check(cu.cuGraphLaunch(self._handle, stream), "launching a CUDA graph")

    def launch_if_simple(self, stream: int) -> bool:
        """With the fewest driver calls. False if the stream needs a context, or is capturing."""
        context = self._context
        if not isinstance(stream, int):
            return False
        if not (context.is_current() or (stream > _LAST_IMPLICIT_STREAM and context.is_alive())):
            return False
        failed, capturing = cu.cuStreamIsCapturing(stream)
        return not (failed or capturing or cu.cuGraphLaunch(self._handle, stream)[0])


class Pieces:
    """Graphs, and between them the libraries that the host calls and the conditions it reads."""

    def __init__(self, context: CudaContext, commands: Sequence[Command]) -> None:
        self._context = context
        self._parts: list[Graph | Command] = []
        self._blocks: dict[int, Replayable] = {}
        for on_host, group in itertools.groupby(commands, functools.partial(_needs_host, context)):
            run = list(group)
            self._parts += run if on_host else [Graph.build(context, run)]
        for part in self._parts:
            if isinstance(part, Branch | Loop):
                self._blocks |= {id(b): replayable(context, b) for b in part.blocks if b}

    def launch(self, stream: int) -> None:
        def run(block: Sequence[Command]) -> None:
            if block:
                self._blocks[id(block)].launch(stream)

        for part in self._parts:
            if isinstance(part, Graph):
                part.launch(stream)
            elif isinstance(part, Branch | Loop):
                drive_from_host(part, functools.partial(download, stream), run)
            else:
                emit([part], StreamSink(self._context, stream))
