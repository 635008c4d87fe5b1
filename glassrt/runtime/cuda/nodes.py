"""Puts commands into a CUDA graph, node by node.

A capture would be shorter. But while one lasts, any thread that waits for the whole device fails,
and so does the capture.
"""

from __future__ import annotations

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver as cu

from glassrt.runtime.commands import CallHost, Region
from glassrt.runtime.cuda.contexts import CudaContext
from glassrt.runtime.cuda.driver import check, has_programmatic_edges, with_edge_data
from glassrt.runtime.cuda.emit import Sink
from glassrt.runtime.cuda.functions import KernelCall

_WIDEST_ROW = 1 << 30  # a node copies rows, whose pitch has 31 bits


class GraphSink(Sink):
    branches = True

    def __init__(
        self, context: CudaContext, graph: Any, recorded: dict[int, list[Any]] | None = None
    ) -> None:
        self.context, self._graph = context, graph
        self.last = []
        self._waiting_kernels: set[int] = set()  # only their end implies that of all before them
        self._recorded = {} if recorded is None else recorded  # `last`, by event

    def launch(self, call: KernelCall, early: bool = False) -> None:
        parameters = call.sized(cu.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = call.handle, call.arguments.address
        early = early and has_programmatic_edges()
        running = [x for x in self.last if early and int(x) in self._waiting_kernels]
        ended = [x for x in self.last if not (early and int(x) in self._waiting_kernels)]
        added = cu.cuGraphAddKernelNode(self._graph, ended, len(ended), parameters)
        node = check(added, call.doing)
        if call.waits:
            self._waiting_kernels.add(int(node))
        for kernel in running:
            join = with_edge_data("cuGraphAddDependencies")
            check(join(self._graph, [kernel], [node], [_early_edge()], 1), call.doing)
        self.last = [node]

    def copy(self, target: int, source: Region) -> None:
        for offset in range(0, source.nbytes, _WIDEST_ROW):
            row = cu.CUDA_MEMCPY3D()
            row.srcMemoryType = row.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
            row.srcDevice, row.dstDevice = source.address + offset, target + offset
            row.WidthInBytes, row.Height, row.Depth = min(_WIDEST_ROW, source.nbytes - offset), 1, 1
            self._add(cu.cuGraphAddMemcpyNode, row, "copying a tensor")

    def clear(self, region: Region) -> None:
        row = cu.CUDA_MEMSET_NODE_PARAMS()
        row.dst, row.value, row.elementSize = region.address, 0, 1
        row.width, row.height = region.nbytes, 1
        self._add(cu.cuGraphAddMemsetNode, row, "clearing memory")

    def _add(self, add: Any, row: Any, doing: str) -> None:
        added = add(self._graph, self.last, len(self.last), row, self.context.handle)
        self.last = [check(added, doing)]

    def beside(self, stream: int) -> GraphSink:
        return GraphSink(self.context, self._graph, self._recorded)

    def record(self, event: int) -> None:
        self._recorded[event] = self.last

    def wait(self, event: int) -> None:
        distinct = {int(node): node for node in self.last + self._recorded[event]}
        self.last = list(distinct.values())

    def call_library(self, command: CallHost) -> None:
        raise AssertionError(f'"{command.name}" needs a stream, so it belongs between graphs')

    def graph(self) -> Any:
        return self._graph

    def add_node(self, parameters: Any, doing: str) -> None:
        add = with_edge_data("cuGraphAddNode")
        added = add(self._graph, self.last, None, len(self.last), parameters)
        self.last = [check(added, doing)]

    def inside(self, body: Any, doing: str) -> AbstractContextManager[GraphSink]:
        return contextlib.nullcontext(GraphSink(self.context, body))


@functools.cache
def _early_edge() -> Any:
    """What a capture makes of a launch with programmatic stream serialization."""
    edge: Any = cu.CUgraphEdgeData()
    edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge
