"""The core ops, and the functions that build them."""

from glassrt.ir.apply import constant, dims_tensor
from glassrt.ir.ops.assemble import concat, pad, pad_space, stack
from glassrt.ir.ops.attention import fused_attention
from glassrt.ir.ops.caches import insert
from glassrt.ir.ops.control import branch
from glassrt.ir.ops.effects import as_dim, as_dims, check
from glassrt.ir.ops.elementwise import cast, copy, equal, maximum, minimum, pointwise, where
from glassrt.ir.ops.indexing import gather, take_along_axis
from glassrt.ir.ops.linear import conv, matmul
from glassrt.ir.ops.loops import loop
from glassrt.ir.ops.reductions import normalize, reduce, scan, softmax
from glassrt.ir.ops.requirements import require_equal, require_le
from glassrt.ir.ops.scatter import scatter, scatter_in_order
from glassrt.ir.ops.sorting import sort
from glassrt.ir.ops.views import (
    broadcast_shapes,
    broadcast_to,
    broadcast_together,
    full,
    iota,
    move_axis,
    placeholder,
    positive_axis,
    relabel,
    reshape,
    slice_axis,
    squeeze,
    transpose,
    unsqueeze,
    windows,
    with_dim,
)
