"""Captures, and graphs with their nodes and edges."""

import ctypes
import functools
import threading

from cuda.bindings import driver as cu

from tests.mock_driver.card import require
from tests.mock_driver.streams import GLOBAL, RELAXED, Graph, Streams, Work


class Graphs(Streams):
    def __init__(self, *args, **card):
        super().__init__(*args, **card)
        self._graphs = {}  # that the caller can name
        self._nodes = {}
        self.early_edges = 0  # programmatic ones, between kernels
        self._conditions = {}
        self.shuffler = None  # a random.Random, which then orders the nodes that no edge orders

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", GLOBAL), mode
        return before

    def cuStreamIsCapturing(self, stream):
        return cu.CUstreamCaptureStatus(int(bool(self._stream(stream).capture)))

    def cuStreamBeginCapture(self, stream, mode, graph=None):
        require(int(stream) > 2, "STREAM_CAPTURE_UNSUPPORTED")
        stream = self._stream(stream)
        require(not stream.capture, "ILLEGAL_STATE")
        stream.capture, stream.before_capture, stream.last = graph or Graph(), stream.last, []
        stream.capture.origin = stream
        stream.capture.thread = None if mode == RELAXED else threading.get_ident()
        stream.capture.is_global = mode == GLOBAL

    def cuStreamBeginCaptureToGraph(self, stream, graph, after, edges, count, mode):
        self.cuStreamBeginCapture(stream, mode, self._graphs[int(graph)])

    def cuStreamEndCapture(self, stream):
        stream = self._stream(stream)
        graph, joined = stream.capture, set(stream.last)
        require(graph, "ILLEGAL_STATE")
        require(graph.origin is stream, "STREAM_CAPTURE_UNMATCHED")
        for member in list(self._held["stream"].values()):
            if member.capture is graph:
                member.capture, member.last = None, member.before_capture
        graph.origin = None
        for work in reversed(graph.nodes):
            joined.update(work.after if work in joined else ())
        require(not graph.invalid, "STREAM_CAPTURE_INVALIDATED")
        require(joined.issuperset(graph.nodes), "STREAM_CAPTURE_UNJOINED")
        return cu.CUgraph(id(graph) if graph.as_body else self._new("graph", graph))

    def cuStreamGetCaptureInfo(self, stream):
        status, stream = self.cuStreamIsCapturing(stream), self._stream(stream)
        self._graphs[id(stream.capture)] = stream.capture
        last = list(map(self._name, stream.last))
        return status, 0, cu.CUgraph(id(stream.capture)), last, [], len(last)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, edges, count, replace):
        stream = self._stream(stream)
        stream.last = [self._nodes[int(node)] for node in nodes] + ([] if replace else stream.last)

    def cuGraphCreate(self, flags):
        handle = self._new("graph", graph := Graph())
        self._graphs[handle] = graph
        return cu.CUgraph(handle)

    def _name(self, work):
        self._nodes[work.serial] = work
        return cu.CUgraphNode(work.serial)

    def _add_node(self, graph, after, count, action, is_kernel=False):
        nodes, earlier = self._graphs[int(graph)].nodes, [self._nodes[int(node)] for node in after]
        require(len(set(earlier)) == len(earlier) == count and set(earlier) <= set(nodes))
        nodes.append(Work(next(self._numbers), earlier, action, is_kernel))
        return self._name(nodes[-1])

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        """Only programmatic ones."""
        if self.version < 12030:
            raise RuntimeError('Function "cuGraphAddDependencies_v2" not found')
        require(self.architecture >= 90, "NOT_SUPPORTED")
        require(len(sources) == len(targets) == len(edges) == count)
        for source, target, edge in zip(sources, targets, edges):
            first, second = self._nodes[int(source)], self._nodes[int(target)]
            require(ctypes.string_at(edge.getPtr(), 8) == bytes([1, 0, 1, 0, 0, 0, 0, 0]))
            require(first.is_kernel and second.is_kernel and first not in second.after)
            require({first, second} <= set(self._graphs[int(graph)].nodes))
            second.after.append(first)
            self.early_edges += 1

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        require(self.version >= 12040, "NOT_SUPPORTED")
        self._conditions[handle := next(self._numbers)] = bool(default)
        return cu.CUgraphConditionalHandle(handle)

    def cuGraphAddNode(self, graph, after, edges, count, parameters):
        """Only conditional nodes."""
        conditional, body = parameters.conditional, Graph()
        handle, repeats = int(conditional.handle), conditional.type.name.endswith("WHILE")
        self._graphs[id(body)], body.as_body = body, (ctypes.c_uint64 * 1)(id(body))
        out = ctypes.c_uint64.from_address(conditional.getPtr() + 16)  # phGraph_out has no setter
        out.value = ctypes.addressof(body.as_body)

        def run():
            while self._conditions[handle]:
                self._replay(body)
                self._conditions[handle] &= repeats

        return self._add_node(graph, after, count, run)

    def cuGraphDestroy(self, graph):
        self._drop("graph", graph)

    def cuGraphInstantiate(self, graph, flags):
        return cu.CUgraphExec(self._new("executable graph", self._get("graph", graph)))

    def cuGraphExecDestroy(self, graph):
        self._drop("executable graph", graph)

    def cuGraphLaunch(self, graph, stream):
        require(not self._stream(stream).capture, "STREAM_CAPTURE_UNSUPPORTED")
        self._queue(stream, functools.partial(self._replay, self._get("executable graph", graph)))

    def _replay(self, graph):
        for work in self._in_order(graph.nodes, self.shuffler):
            work.action()
