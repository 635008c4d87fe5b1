"""Takes a convolution's filler back out of a tile's sums, in the rare case that it shows.

Filler changes no finite sum, so tensor cores multiply it like everything else. Afterwards each
pixel with a sum that is not finite is summed again from its real terms. That is done one pixel at
a time, so that it needs fewer registers than the rest of the kernel.
"""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.source import Code
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.templates.contraction import ContractionTemplate
from glassrt.compiler.templates.product_tiles import Accumulator
from glassrt.ir.ops.linear import Conv, is_finite
from glassrt.support import dtypes
from glassrt.symbolic import Dim
from glassrt.symbolic.indexing import Within

_EXPONENT = 0x7F800000  # these bits are all set in an infinity or a NaN
_FIRST_COLUMNS = 8  # every thread has two of these, in the same registers
_TERMS_PER_THREAD = 4


def sums_without_filler(
    kernel: TritonWriter, template: ContractionTemplate, strip: Accumulator, warps: int
) -> str:
    """The name of a variable that takes the place of `strip.total`."""
    total, name = kernel.fresh("real_total"), kernel.fresh("spoiled")
    m, pixels = strip.at[1], template.sizes.m
    rows, end = kernel.as_tensor(m).text, kernel.format(pixels).text
    # Times zero, what is not finite is a NaN. The sums' own bits would do, but ptxas 12 can take
    # those of a wgmma's accumulator for the zeros that it started with.
    exponents = f"({total} * 0.0).to(tl.int32, bitcast=True) & {_EXPONENT}"
    if is_finite(template.b):  # then the input is the cause, and has spoiled whole rows
        first = f"tl.arange(0, {strip.width})[None, :] < {_FIRST_COLUMNS}"
        exponents = f"tl.where({first}, {exponents}, 0)"
    tests = [f"(({exponents}) == {_EXPONENT})", *(test.text for test in kernel.bounds_of(m))]

    def find_first(*conditions: str) -> None:
        kernel.line(f"{name} = tl.min(tl.where({' & '.join(conditions)}, {rows}, {end}))")

    kernel.line(f"{total} = {strip.total}")
    with kernel.block(f"if tl.max({exponents}) == {_EXPONENT}:"):
        find_first(*tests)
        with kernel.block(f"while {name} < {end}:"):
            pixel = kernel.declare(name, Code(name, 0, kernel.depth), pixels)
            # For streaming, it may be any of the tile's.
            kernel.definitions.update(dict.fromkeys(sym.symbols_in(pixel), m))
            sums = _real_sums(kernel, template, strip, pixel, warps)
            kernel.line(f"{total} = tl.where({rows} == {name}, {sums}[None, :], {total})")
            find_first(*tests, f"({rows} > {name})")
    return total


def _real_sums(
    kernel: TritonWriter, template: ContractionTemplate, strip: Accumulator, pixel: Dim, warps: int
) -> str:
    op, x, w, sizes = template.op, template.a, template.b, template.sizes
    assert isinstance(op, Conv)
    group, _, n = strip.at
    depth = max(2, _TERMS_PER_THREAD * 32 * warps // strip.width)
    sums, name, parts = kernel.fresh("sums"), kernel.fresh("part"), sym.ceildiv(sizes.k, depth)
    kernel.line(f"{sums} = tl.zeros([{strip.width}], tl.float32)")
    kernel.line(f"{name} = tl.zeros([], {kernel.index_type})")
    # A NaN is final, so an image that is full of them costs few terms.
    unsettled = f"tl.max(({sums} == {sums}).to(tl.int32)) > 0"
    with kernel.block(f"while ({name} < {kernel.format(parts).text}) & ({unsettled}):"):
        part = kernel.declare(name, Code(name, 0, kernel.depth), parts)
        k = kernel.tile("term", part, depth, sizes.k, axis=0)
        inside = Within(k, 0, sizes.k)
        with kernel.loading_operands():
            left = op.left(kernel, x, w, (group, pixel, k), inside)
            right = op.right(kernel, x, w, (group, n, k), Within(n, 0, sizes.n), inside)
        rounded = (kernel.call("convert", template.dtype, factor) for factor in (left, right))
        factors = [kernel.call("convert", dtypes.FLOAT32, factor) for factor in rounded]
        product = kernel.call("mul", dtypes.FLOAT32, *factors)
        real = kernel.masked(product, 0, inside, *op.is_real(x, w, pixel, n, k))
        kernel.line(f"{sums} += tl.sum({kernel.filled(real, depth, strip.width)}, 0)")
        kernel.line(f"{name} += 1")
    return sums
