"""Refuses models that ask for far more than their files hold. docs/limits.md lists the limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import onnx

from glassrt.compiler.frontend.order import subgraphs, with_inner_nodes
from glassrt.compiler.frontend.registry import SpecializationNeeded
from glassrt.ir import Value
from glassrt.ir.graph import ancestors
from glassrt.ir.ops.views import Input
from glassrt.support.errors import ModelError, UnsupportedError
from glassrt.symbolic import Dim

# Levels of graphs and functions, with the main graph. Protobuf parses no deeper graphs either.
MAX_NESTING = 32
MAX_RANK = 64  # NumPy's
MAX_INLINED_NODES = 1 << 20
# A loop's body is imported again for each unrolled trip, and until the shapes that it carries
# settle. That multiplies with each level.
MAX_IMPORTS_OF_A_SUBGRAPH = 8192
MAX_LEVELS_IMPORTED_AGAIN = 8
CONSTANT_BYTES_LIMIT = 1 << 40
ELEMENTS_LIMIT = 1 << 63
MAX_SPARSE_ELEMENTS = 1 << 26  # unless it stores one in MAX_SPARSITY of them
MAX_SPARSITY = 1024
# The characters of one dim. Each node can multiply them, and the time that a build takes.
MAX_FORMULA = 500_000
TOO_DEEP = f"subgraphs or functions are nested more than {MAX_NESTING} deep"

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name and overload


def check_nesting(model: onnx.ModelProto) -> None:
    """Without recursion, so that whatever walks the model afterwards may recurse."""
    level = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for _ in range(MAX_NESTING):
        graphs = [graph for node in level for graph in subgraphs(node)]
        if not graphs:
            return
        level = [node for graph in graphs for node in graph.node]
    raise ModelError(TOO_DEEP)


def check_calls(
    graph: onnx.GraphProto,
    functions: Mapping[FunctionKey, onnx.FunctionProto],
    callee: Callable[[onnx.NodeProto], FunctionKey | None],
) -> None:
    """Counts the nodes that inlining would make, without making them."""
    counts: dict[FunctionKey, int] = {}

    def inlined(nodes: Sequence[onnx.NodeProto], callers: tuple[FunctionKey, ...]) -> int:
        total = 0
        for key in filter(None, map(callee, with_inner_nodes(nodes))):
            if key in callers:
                names = (name for _, name, _ in (*callers[callers.index(key) :], key))
                raise ModelError(f'the function "{key[1]}" is recursive: {" -> ".join(names)}')
            if len(callers) + 1 >= MAX_NESTING:
                raise ModelError(TOO_DEEP)
            if key not in counts:
                body = functions[key].node
                counts[key] = len(list(with_inner_nodes(body))) + inlined(body, (*callers, key))
            total += counts[key]
        return total

    if functions and (count := inlined(graph.node, ())) > MAX_INLINED_NODES:
        raise ModelError(
            f"the model's functions expand to {count:,} nodes; the limit is {MAX_INLINED_NODES:,}"
        )


def check_imports(imports: int, levels_imported_again: int) -> None:
    if imports > MAX_IMPORTS_OF_A_SUBGRAPH:
        raise UnsupportedError(
            f"nested loops would unroll its subgraph more than {MAX_IMPORTS_OF_A_SUBGRAPH} times"
        )
    if levels_imported_again > MAX_LEVELS_IMPORTED_AGAIN:
        raise UnsupportedError(
            f"loops that are unrolled, or whose shapes change, are nested more than "
            f"{MAX_LEVELS_IMPORTED_AGAIN} deep"
        )


def check_shape(name: str, shape: Sequence[Dim]) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f'"{name}" has {len(shape)} axes; the limit is {MAX_RANK}')
    # As in NumPy, an empty tensor's other dims count too: its strides are made from them.
    if math.prod(abs(size) or 1 for size in shape if isinstance(size, int)) >= ELEMENTS_LIMIT:
        raise ModelError(f'"{name}" has shape {list(shape)}, too large for 64-bit indices')


def check_result(name: str, value: Value) -> None:
    """Activations may be of any size: fusion often keeps them out of memory."""
    check_shape(name, value.shape)
    for dim in value.shape:
        if len(str(dim)) > MAX_FORMULA:
            needed = SpecializationNeeded.of_dim(dim)
            needed.reason = f'the formula for the shape of "{name}" is too long'
            raise needed
    sizes = [size for size in value.shape if isinstance(size, int)]
    nbytes = math.prod(sizes) * value.dtype.itemsize
    if nbytes < CONSTANT_BYTES_LIMIT or len(sizes) < value.rank:
        return
    if not any(isinstance(node.op, Input) or node.symbols for node in ancestors([value])):
        raise ModelError(
            f'"{name}" would be a constant of {nbytes / (1 << 40):,.1f} TiB ({value}); '
            f"a constant must be under {CONSTANT_BYTES_LIMIT >> 40} TiB"
        )


def check_sparse(name: str, shape: Sequence[int], stored: int) -> None:
    check_shape(name, shape)
    if math.prod(shape) > max(MAX_SPARSE_ELEMENTS, MAX_SPARSITY * stored):
        raise ModelError(
            f'the sparse tensor "{name}" stores {stored:,} values, '
            f"and as a dense {list(shape)} it would be too large"
        )
