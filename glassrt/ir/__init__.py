"""The graph: immutable SSA values over a small set of core ops."""

from glassrt.ir.graph import Graph, Node, Op, Role, TensorType, Value
