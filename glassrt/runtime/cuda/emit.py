"""The one routine that walks commands. It puts them into a sink: a stream, or a graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver as cu

from glassrt.runtime.commands import (
    Branch,
    CallHost,
    Clear,
    Command,
    Copy,
    Launch,
    Loop,
    Region,
    Streamed,
    StridedCopy,
)
from glassrt.runtime.cuda.contexts import CudaContext
from glassrt.runtime.cuda.driver import check
from glassrt.runtime.cuda.functions import (
    KernelCall,
    step_call,
    strided_copy_call,
    support_functions,
)

_NODE = cu.CUgraphConditionalNodeType


class Sink(ABC):
    """Takes work that is to run in order. Its context must be current."""

    context: CudaContext
    branches = False  # whether it has `last`. Otherwise it takes commands in list order
    last: list[Any]  # the nodes that its next work waits for

    @abstractmethod
    def launch(self, call: KernelCall, early: bool = False) -> None:
        """An early kernel may start before the kernels in front of it have ended."""

    @abstractmethod
    def copy(self, target: int, source: Region) -> None: ...

    @abstractmethod
    def clear(self, region: Region) -> None: ...

    @abstractmethod
    def beside(self, stream: int) -> Sink:
        """Another sink, whose work only events order with this one's."""

    @abstractmethod
    def record(self, event: int) -> None: ...

    @abstractmethod
    def wait(self, event: int) -> None: ...

    @abstractmethod
    def call_library(self, command: CallHost) -> None: ...

    @abstractmethod
    def graph(self) -> Any:
        """The graph that the work becomes a part of."""

    @abstractmethod
    def add_node(self, parameters: Any, doing: str) -> None: ...

    @abstractmethod
    def inside(self, body: Any, doing: str) -> AbstractContextManager[Sink]:
        """A sink for the body of a conditional node."""

    def decide(self, command: Branch | Loop) -> None:
        if isinstance(command, Loop):
            _emit_conditional(command, command.body, self, wanted=True)
        else:
            _emit_conditional(command, command.if_true, self, wanted=True)
            _emit_conditional(command, command.if_false, self, wanted=False)


def emit(commands: Sequence[Command], sink: Sink) -> None:
    """Leaves the sink where its next work waits for all of the commands."""
    order = _Branches(sink) if sink.branches else None
    after_our_kernel = False
    for command in commands:
        if order:
            order.go_to(command)
        if isinstance(command, Launch):
            may_overlap = after_our_kernel or sink.branches  # a graph knows what its nodes are
            sink.launch(step_call(command), early=may_overlap and command.function.waits)
        elif isinstance(command, Streamed):
            _emit_slabs(command, sink)
        elif isinstance(command, CallHost):
            sink.call_library(command)
        elif isinstance(command, Copy):
            _emit_copies([command], sink)
        elif isinstance(command, Clear):
            if command.region.nbytes:
                sink.clear(command.region)
        elif isinstance(command, StridedCopy):
            if all(command.shape):
                sink.launch(strided_copy_call(sink.context, command))
        else:
            sink.decide(command)
        after_our_kernel = isinstance(command, Launch) and command.function.waits
        if order:
            order.passed(command)
    if order:
        order.join()


class _Branches:
    """Moves a sink between the branches of a graph."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._fork = sink.last  # the nodes of the latest command that runs alone
        self._ends: dict[int, list[Any]] = {}  # those of the commands after it, by their ids
        self._awaited: set[int] = set()

    def go_to(self, command: Command) -> None:
        if command.waits is None:
            self.join()
        else:
            self._move_after([id(x) for x in command.waits if id(x) in self._ends])

    def passed(self, command: Command) -> None:
        if command.waits is None:
            self._fork, self._ends = self._sink.last, {}
        else:
            self._ends[id(command)] = self._sink.last

    def join(self) -> None:
        self._move_after([key for key in self._ends if key not in self._awaited])

    def _move_after(self, keys: list[int]) -> None:
        self._awaited.update(keys)
        nodes = {int(node): node for key in keys for node in self._ends[key]}
        self._sink.last = list(nodes.values()) if keys else self._fork


def _emit_copies(copies: Sequence[Copy], sink: Sink) -> None:
    for copy in copies:
        if copy.source.nbytes:
            sink.copy(copy.target.address, copy.source)


def _emit_slabs(command: Streamed, sink: Sink) -> None:
    """Slabs take two sets of windows in turn, so each waits for the one before the last."""
    inward, outward = map(sink.beside, command.host.streams)
    fetched, computed, flushed = (command.host.events[i : i + 2] for i in (0, 2, 4))
    for event in computed + flushed:
        sink.record(event)
    for position, slab in enumerate(command.slabs):
        side = position % 2
        inward.wait(computed[side])
        _emit_copies(slab.fetch, inward)
        inward.record(fetched[side])

        sink.wait(fetched[side])
        sink.wait(flushed[side])
        _emit_copies(slab.carry, sink)
        sink.launch(step_call(slab.launch))
        sink.record(computed[side])

        outward.wait(computed[side])
        _emit_copies(slab.flush, outward)
        outward.record(flushed[side])
    for event in flushed:
        sink.wait(event)


def _emit_conditional(
    command: Branch | Loop, body: Sequence[Command], sink: Sink, wanted: bool
) -> None:
    if not body:
        return
    context, doing = sink.context, f'adding "{command.name}" to a CUDA graph'
    handle = check(cu.cuGraphConditionalHandleCreate(sink.graph(), context.handle, 0, 0), doing)
    words = [int(handle), command.condition, command.status, int(wanted)]
    set_condition = support_functions(context)["set_condition"].call(1, words, command.name)
    sink.launch(set_condition)

    parameters: Any = cu.CUgraphNodeParams()
    parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    conditional = parameters.conditional
    is_loop = isinstance(command, Loop)
    conditional.type = _NODE.CU_GRAPH_COND_TYPE_WHILE if is_loop else _NODE.CU_GRAPH_COND_TYPE_IF
    conditional.handle, conditional.size, conditional.ctx = handle, 1, context.handle
    sink.add_node(parameters, doing)
    with sink.inside(parameters.conditional.phGraph_out[0], doing) as inner:
        emit(body, inner)
        if is_loop:
            inner.launch(set_condition)
