"""Matmuls by cuBLASLt, and convolutions by cuDNN.

A ReLU is left to the generated kernel, because neither library promises to keep a NaN in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from glassrt.compiler.fusion.narrowing import narrowings_of
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.libraries.layouts import Layouts, Strided, dense
from glassrt.compiler.templates.libraries.source import LibrarySource, Tensors
from glassrt.ir.ops.linear import Conv, NormedMatMul
from glassrt.ir.ops.moments import PartialMoments
from glassrt.plan.library_calls import ConvolutionCall, LibraryCall, MatmulCall
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Index


class _Product(LibrarySource):
    template: ContractionTemplate

    @property
    def is_plain(self) -> bool:
        op = self.template.op
        if isinstance(op, NormedMatMul) or (isinstance(op, Conv) and op.has_filler):
            return False
        gathers_moments = any(isinstance(x.op, PartialMoments) for x in self.group.stores)
        return self.template.sizes.batch == 1 and not gathers_moments

    def ending(
        self, layouts: Layouts, position: Callable[[Index], Index], shape: Sequence[Dim]
    ) -> tuple[Strided | None, Strided | None, Strided]:
        """The bias, the residual and the result."""
        sizes = layouts.fixed(shape)
        unfinished = None, None, dense(None, sizes)
        # Only a generated kernel can tell an overflow from an infinity that was there before.
        watched = narrowings_of(self.group, self.template.precision).stores
        if watched or (found := layouts.of_epilogue(position, shape)) is None:
            return unfinished
        result, addends = found
        biases = [x for x in addends if not any(x.strides[:-1])]
        residuals = [x for x in addends if x not in biases]
        if len(biases) > 1 or len(residuals) > 1 or not all(map(_is_dense, [result, *residuals])):
            return unfinished
        dtype = layouts.dtype_of(result)
        if dtype not in (self.template.dtype, dtypes.FLOAT32) or self.template.dtype.itemsize < 2:
            return unfinished
        if any(layouts.dtype_of(x) != dtype for x in addends):
            return unfinished
        bias = _relaid(biases[0], (*(1 for _ in sizes[1:]), sizes[-1])) if biases else None
        return bias, _relaid(residuals[0], sizes) if residuals else None, _relaid(result, sizes)


class CublasMatmul(_Product):
    call_type = MatmulCall

    def call_at(self, layouts: Layouts) -> tuple[LibraryCall, Tensors] | None:
        template = self.template
        op, a, b, p = template.op, template.a, template.b, template.sizes
        if template.dtype not in (*dtypes.HALVES, dtypes.FLOAT8) or not self.is_plain:
            return None
        left = layouts.of_operand(lambda r, at: op.left(r, a, b, (0, *at)), (p.m, p.k))
        right = layouts.of_operand(lambda r, at: op.right(r, a, b, (0, *at)), (p.n, p.k))
        if not (left and right) or any(x.strides[0] < x.shape[1] for x in (left, right)):
            return None
        ending = self.ending(layouts, lambda at: op.result_index(a, b, (0, *at)), (p.m, p.n))
        return MatmulCall(), (left, right, *ending)


class CudnnConvolution(_Product):
    call_type = ConvolutionCall

    def call_at(self, layouts: Layouts) -> tuple[LibraryCall, Tensors] | None:
        template, op = self.template, self.template.op
        x, w = template.a, template.b
        if type(op) is not Conv or len(op.strides) not in (2, 3):
            return None
        if template.dtype not in dtypes.HALVES or not self.is_plain:
            return None
        image = layouts.of_operand(lambda reader, at: reader.read(x, at), x.shape)
        filters = layouts.of_operand(lambda reader, at: reader.read(w, at), w.shape)
        before, after = layouts.fixed(op.before), layouts.fixed(op.after)
        if not (image and filters and _is_dense(image) and _is_dense(filters)):
            return None
        if min(before + after) < 0:
            return None
        call = ConvolutionCall(op.strides, op.dilations, before, after)
        ending = self.ending(layouts, lambda at: at, self.group.root.output.shape)
        return call, (_relaid(image, image.shape), _relaid(filters, filters.shape), *ending)


def _is_dense(x: Strided) -> bool:
    wanted = dense(None, x.shape).strides
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.strides, wanted))


def _relaid(x: Strided, shape: tuple[int, ...]) -> Strided:
    """With the usual strides for axes of size 1 too."""
    return Strided(x.value, x.offset, shape, dense(None, shape).strides)
