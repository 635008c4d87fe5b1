"""The slice layer. Element i of an axis is the input's at start + i * stride."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glassrt import symbolic as sym
from glassrt.trt.enums import LayerType
from glassrt.trt.layers.attributes import Attribute, dims, member
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import SampleMode

if TYPE_CHECKING:
    from glassrt.trt.layers.writer import Operand, Size, Writer

_OUT_OF_RANGE = 1 << 62


class ISliceLayer(ILayer):
    _kind = LayerType.SLICE
    _most_inputs, _shape_inputs = 6, (1, 2, 3, 5)
    start = Attribute(dims(), replaces=1)
    shape = Attribute(dims(), replaces=2)
    stride = Attribute(dims(), replaces=3)
    axes = Attribute(dims(), replaces=5)
    mode = Attribute(member(SampleMode), SampleMode.STRICT_BOUNDS)

    def _write(self, w: Writer, x: Operand, *given: Operand | None) -> Operand:
        start, shape, stride, fill, axes = (*given, *[None] * 5)[:5]
        starts = start.elements() if start else self.start
        sizes = shape.as_sizes() if shape else self.shape
        steps = stride.elements() if stride else self.stride
        chosen = axes.constant_elements("axes") if axes else self.axes or range(x.rank - w.batch)
        chosen = [w.axis(axis, x.rank) for axis in chosen]
        require(len(set(chosen)) == len(chosen), f"its axes repeat: {chosen}")
        require(
            len(starts) == len(sizes) == len(steps) == len(chosen),
            f"start, shape and stride must each have {len(chosen)} numbers for {x}",
        )
        filler = None
        if self.mode == SampleMode.FILL:
            filler = fill.cast(x.dtype).reshape([]) if fill else w.constant(0, x.dtype)
        for axis, first, size, step in zip(chosen, starts, sizes, steps):
            require(not isinstance(size, int) or size >= 0, f"a size is negative: {size}")
            y = self._viewed(w, x, axis, first, size, step, filler)
            x = y or self._gathered(w, x, axis, w.arange(size) * step + first, filler)
        return x

    def _viewed(
        self,
        w: Writer,
        x: Operand,
        axis: int,
        first: Size,
        size: Size,
        step: Size,
        filler: Operand | None,
    ) -> Operand | None:
        """As a Slice or a Pad where that is possible, since passes fuse and fold those."""
        begin, count, length = _as_dim(first), _as_dim(size), x.value.shape[axis]
        if begin is None or count is None or not isinstance(step, int):
            return None
        if (begin, count, step) == (0, length, 1):
            return x
        ends = begin, begin + (count - 1) * step
        is_inside = all(sym.provably_le(0, n) and sym.provably_le(n, length - 1) for n in ends)
        is_strict = self.mode == SampleMode.STRICT_BOUNDS
        if is_strict and isinstance(count, int) and count > 0:
            is_outside = any(sym.provably_le(n, -1) or sym.provably_le(length, n) for n in ends)
            where = f"{ends[0]} to {ends[1]} of axis {axis - w.batch}"
            require(not is_outside, f"it takes elements {where}, which {x} lacks")
        if step > 0 and (is_inside or (is_strict and sym.provably_le(0, begin))):
            y = w.op("Slice", x, [first], [first + size * step], [axis], [step])
            # Slice stops at the end of the axis. Then this fails, as strict bounds must.
            sizes = [size if other == axis else y.size(other) for other in range(y.rank)]
            return y if y.value.shape[axis] == count else y.reshape(sizes)
        only_pads = sym.provably_le(begin, 0) and sym.provably_le(length, begin + count)
        if filler and step == 1 and only_pads:
            return w.op("Pad", x, [0 - first, first + size - x.size(axis)], filler, [axis])
        return None

    def _gathered(
        self, w: Writer, x: Operand, axis: int, places: Operand, filler: Operand | None
    ) -> Operand:
        length = w.vector([x.size(axis)])
        if self.mode == SampleMode.STRICT_BOUNDS:  # Gather would count from the end
            return x.take(w.op("Where", places < 0, _OUT_OF_RANGE, places), axis)
        if self.mode == SampleMode.WRAP:
            return x.take(places % length.at_least(1), axis)
        if self.mode == SampleMode.REFLECT:
            period = (2 * length - 2).at_least(1)
            phase = w.op("Abs", places) % period
            return x.take(phase.at_most(period - phase), axis)
        if filler is None:
            return x.take(places.at_least(0).at_most(length - 1), axis)
        padded = w.op("Pad", x, [0, 1], filler, [axis])  # so that x may be empty
        return padded.take(w.op("Where", places < 0, length, places.at_most(length)), axis)


def _as_dim(size: Size) -> sym.Dim | None:
    """None if only a kernel can compute it."""
    if isinstance(size, int):
        return size
    return None if size.value.symbolic is None else size.value.symbolic.item()
