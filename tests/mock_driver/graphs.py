"""Captures, graphs and their conditional nodes."""

import ctypes
import functools
import threading

from cuda.bindings import driver as cu

from tests.mock_driver.card import require
from tests.mock_driver.streams import RELAXED, Graph, Streams, Work


class Graphs(Streams):
    def __init__(self, *args, **card):
        super().__init__(*args, **card)
        self._graphs = {}  # those that the caller can name while they are captured
        self._conditions = {}

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", type(RELAXED)(0)), mode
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
        return status, 0, cu.CUgraph(id(stream.capture)), list(stream.last), [], len(stream.last)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, edges, count, replace):
        stream = self._stream(stream)
        stream.last = list(nodes) + ([] if replace else stream.last)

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

        nodes = self._graphs[int(graph)].nodes
        nodes.append(Work(next(self._numbers), list(after), run))
        return nodes[-1]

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
        for work in self._in_order(graph.nodes):
            work.action()
