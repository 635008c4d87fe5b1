"""Makes nodes. Whatever can be folded or simplified on the spot never becomes one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassrt.ir import small_tensors
from glassrt.ir.allowance import Stored, current_allowance
from glassrt.ir.folding import LARGEST_EAGER, Folded, fold
from glassrt.ir.folding import evaluate_op as evaluate_op
from glassrt.ir.graph import Node, Op, Role, TensorType, Value
from glassrt.ir.number_limits import is_data
from glassrt.ir.reader import Element, Reader
from glassrt.plan import recipes
from glassrt.plan.lazy_array import LazyArray
from glassrt.support import dtypes
from glassrt.support.dtypes import DType
from glassrt.symbolic import Dim, Expr, Shape, fixed, symbols_in
from glassrt.symbolic.indexing import Index, Within, ravel

# A folded result may be this large even if its operands are small. Larger ones are computed at
# run time, so a small file cannot ask the importer for terabytes.
MAX_FOLDED_ELEMENTS = 1 << 22
# Shapes and axes have to fold, so results this small fold even when the allowance is used up.
_ALWAYS_FOLDED_ELEMENTS = 4096
_VIEWS = ("reshape", "transpose", "slice", "windows", "bitcast")


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A large one may hold a LazyArray. To read all of its elements, use `support.slabs`."""

    role = Role.LEAF
    array: np.ndarray = field(repr=False)
    recipe: recipes.Recipe | None = field(default=None, repr=False)
    made_from: frozenset[Stored] = field(default=frozenset(), repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def evaluate(self) -> np.ndarray:
        return np.asarray(self.array)


@dataclass(frozen=True)
class Dims(Op):
    """A small integer or bool tensor whose elements are known as dims."""

    role = Role.LEAF
    items: tuple[Dim, ...]
    shape: Shape
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> np.ndarray:
        return np.array(self.items, np.int64).astype(self.dtype).reshape(fixed(self.shape))

    def symbolic(self) -> np.ndarray:
        return small_tensors.object_array(self.items, self.shape)

    def element(self, reader: Reader, node: Node, index: Index) -> Element:
        flat = ravel(index, self.shape)
        result = reader.integer(self.items[-1])
        for position, item in enumerate(self.items[:-1]):
            here = reader.holds(Within(flat, position, position + 1))
            chosen = reader.integer(item)
            result = reader.call("where", dtypes.INT64, here, chosen, result) if here else chosen
        return reader.call("cast", self.dtype, result)


def constant(data: Any, dtype: DType | None = None, recipe: recipes.Recipe | None = None) -> Value:
    array = data
    if not isinstance(data, LazyArray) or dtype is not None or data.size <= LARGEST_EAGER:
        with np.errstate(all="ignore"):
            array = np.asarray(data)
            array = array if dtype is None else array.astype(dtype, copy=False)
    stored = [Stored(array.size)] if array.size > small_tensors.MAX_ELEMENTS else []
    return _leaf(Constant(array, recipe, frozenset(stored)))


def _leaf(op: Constant) -> Value:
    array = op.array
    node = Node(op, (), [TensorType(array.dtype, array.shape)])
    node.origins = ()
    node.output.symbolic = small_tensors.from_constant(array)
    return node.output


def dims_tensor(
    items: Sequence[Dim], shape: Sequence[Dim] | None = None, dtype: DType = dtypes.INT64
) -> Value:
    """Dims as a tensor: a vector, unless a shape is given."""
    return apply(Dims(tuple(items), (len(items),) if shape is None else tuple(shape), dtype))


def apply(op: Op, *inputs: Value) -> Value:
    (value,) = apply_many(op, *inputs)
    return value


def apply_many(op: Op, *inputs: Value) -> tuple[Value, ...]:
    inferred = op.infer(*inputs)
    types = [inferred] if isinstance(inferred, TensorType) else inferred
    simpler = op.simplify(*inputs)
    if simpler is not None:
        return (simpler,)
    node = Node(op, inputs, types)
    if not op.foldable:
        return node.outputs
    if len(types) == 1 and node.output.size == 0:
        return (_empty(node.output),)
    if all(value.array is not None for value in inputs) and _worth_folding(node):
        return _fold(node)
    if len(types) == 1 and all(value.symbolic is not None for value in inputs):
        return (_with_symbolic_elements(node),)
    return node.outputs


def _empty(like: Value) -> Value:
    if not symbols_in(*like.shape):
        return constant(np.zeros(fixed(like.shape), like.dtype))
    from glassrt.ir.ops.views import Broadcast  # views are defined on top of this module

    zero = constant(np.zeros((1,) * like.rank, like.dtype))
    return Node(Broadcast(like.shape), [zero], [like.type]).output


def _worth_folding(node: Node) -> bool:
    if node.symbols:
        return False
    given = sum(value.array.size for value in node.inputs if value.array is not None)
    made = sum(math.prod(fixed(value.shape)) for value in node.outputs)
    if node.op.name == "broadcast":  # costs nothing at run time, but memory once folded
        return made <= small_tensors.MAX_ELEMENTS
    if made > max(4 * given, MAX_FOLDED_ELEMENTS):
        return False
    needed = made + node.op.scratch_elements(*node.inputs)
    if needed <= _ALWAYS_FOLDED_ELEMENTS:
        return True
    allowance = current_allowance()
    allowance.credit(_stored_behind(node))
    return needed * node.output.dtype.itemsize <= allowance.left


def _stored_behind(node: Node) -> frozenset[Stored]:
    return frozenset().union(*(x.op.made_from for x in node.inputs if isinstance(x.op, Constant)))


def _fold(node: Node) -> tuple[Value, ...]:
    sources = [value.op for value in node.inputs if isinstance(value.op, Constant)]
    results = fold(node, [Folded(source.array, source.recipe) for source in sources])
    # A formula takes no memory, but it takes the time and perhaps the disk that its bytes would.
    if node.op.name not in _VIEWS:
        current_allowance().left -= sum(result.array.nbytes for result in results)
    values = tuple(_leaf(Constant(*result, _stored_behind(node))) for result in results)
    for value in values:
        value.node.folding.parts.update(x.node.folding for x in node.inputs)
    return values


def _with_symbolic_elements(node: Node) -> Value:
    value = node.output
    if not small_tensors.is_small(value.shape) or symbols_in(*_shapes_and_attributes(node)):
        return value
    elements = node.op.symbolic(*node.inputs)
    if elements is None:
        return value
    elements = small_tensors.object_array(np.ravel(elements), value.shape)
    value.symbolic = elements
    if isinstance(node.op, Dims) or dtypes.is_float(value.dtype):
        return value
    # An input's own elements stay on the device, unless something asks for them as dims.
    if is_data(*elements.flat):
        return value
    return dims_tensor(list(elements.flat), value.shape, value.dtype)


def _shapes_and_attributes(node: Node) -> list[Dim]:
    if isinstance(node.op, Dims):
        return []
    return [dim for value in node.inputs for dim in value.shape] + node.op.attributes_of(Expr)
