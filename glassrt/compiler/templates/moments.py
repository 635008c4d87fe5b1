"""Gathers the moments of a tile: in a convolution's epilogue, or in a kernel of their own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Sizes, Tactic, Template, power_of_two_above, size_at
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.ir import Value
from glassrt.ir.ops.moments import PIXELS_PER_SLOT
from glassrt.ir.reader import Element
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within, unravel


class Share(NamedTuple):
    """A program's part of an image: it is number `slot` of `slots`, and has `pixels` of them."""

    image: Dim
    slot: Dim
    slots: Dim
    pixels: Dim


def write_moments(
    kernel: TritonWriter,
    moments: Value,
    tile: Element,
    real_pixel: Within,
    share: Share,
    channel: Dim,
) -> None:
    """The tile is whole, and has a row for each pixel."""
    count = kernel.integer(share.pixels)

    def total(code: str, *operands: Element) -> Element:
        terms = kernel.masked(kernel.compute(code, dtypes.FLOAT32, tile, *operands), 0, real_pixel)
        sums = f"tl.sum({terms.code}, 0)[None, :]"
        return kernel.compute(sums, dtypes.FLOAT32, Element("", dtypes.FLOAT32, 0b10))

    # Squares are taken about the tile's own mean, so that an offset costs float32 no digits.
    mean = kernel.compute("{0} / {1}.to(tl.float32)", dtypes.FLOAT32, total("{0}"), count)
    spread = total("({0} - {1}) * ({0} - {1})", mean)
    mean, spread, count = (kernel.call("cast", dtypes.FLOAT64, x) for x in (mean, spread, count))
    sums = kernel.call("mul", dtypes.FLOAT64, mean, count)
    squares = kernel.compute("{0} + {1} * {2}", dtypes.FLOAT64, spread, sums, mean)
    for which, element in enumerate((sums, squares)):
        kernel.store(moments, (share.image, share.slot, which, channel), element, channel)

    if share.slots != moments.shape[1]:  # larger shares leave slots over
        zero = kernel.literal(0, dtypes.FLOAT64)
        with kernel.loop("spare", sym.ceildiv(moments.shape[1], share.slots) - 1) as spare:
            position = share.slot + (spare + 1) * share.slots
            slot = kernel.bounded(kernel.fresh("slot"), position, moments.shape[1])
            for which in range(2):
                kernel.store(moments, (share.image, slot, which, channel), zero, channel)


@dataclass(frozen=True)
class MomentsTactic(Tactic):
    channels: int

    def __str__(self) -> str:
        return f"tile {PIXELS_PER_SLOT}x{self.channels}, {self.warps} warps"


class MomentsTemplate(Template):
    name = "moments"
    can_be_sliced = True

    def tactics(self, sizes: Sizes) -> list[MomentsTactic]:
        most = power_of_two_above(size_at(self.group.shape[-1], sizes))
        choices = ((32, 4), (32, 2), (64, 4), (16, 1), (64, 8), (16, 2))
        return list(dict.fromkeys(MomentsTactic(min(n, most), warps=w) for n, w in choices))

    def write(self, kernel: TritonWriter, tactic: MomentsTactic) -> None:
        moments, (x,) = self.group.root.output, self.group.root.inputs
        images, slots, _, channels = moments.shape
        pixels = sym.product(x.shape[1:-1])
        image, slot, block = kernel.programs(images, slots, sym.ceildiv(channels, tactic.channels))
        pixel = kernel.tile("pixel", slot, PIXELS_PER_SLOT, pixels, axis=0)
        channel = kernel.tile("channel", block, tactic.channels, channels, axis=1)
        element = kernel.read(x, (image, *unravel(pixel, x.shape[1:-1]), channel))
        tile = Element(
            kernel.filled(element, PIXELS_PER_SLOT, tactic.channels), element.dtype, 0b11
        )
        share = Share(image, slot, slots, pixels_in_block(slot, PIXELS_PER_SLOT, pixels))
        write_moments(kernel, moments, tile, Within(pixel, 0, pixels), share, channel)


def pixels_in_block(block: Dim, size: int, extent: Dim) -> Dim:
    return sym.minimum(size, extent - block * size)
