"""Turns what `aot_impl` returned into launches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from glassrt import symbolic as sym
from glassrt.plugins import launches
from glassrt.plugins.dims import as_size
from glassrt.support.errors import PluginError
from glassrt.trt.python_plugins.expressions import KernelLaunchParams, dim_of

_COPY = """
extern "C" __global__ void copy_bytes(const void* from, void* to, long long count) {
  long long at = blockIdx.x * 256LL + threadIdx.x;
  if (at < count) ((char*)to)[at] = from ? ((const char*)from)[at] : 0;
}
"""


def launches_of(
    returned: Any,
    inputs: Sequence[launches.Tensor],
    outputs: Sequence[launches.Tensor],
    aliases: Mapping[int, int],
    counted: Collection[int],
) -> list[launches.Cuda]:
    """`aliases` and `counted` are as in Impl, and so is what happens before the kernel."""
    match returned:
        case [
            str() | bytes() as name,
            str() | bytes() as ptx,
            KernelLaunchParams() as how,
            extra,
        ]:
            pass
        case _:
            raise PluginError(
                "aot_impl must return the kernel's name, its PTX, KernelLaunchParams and "
                f"SymIntExprs, not {returned!r:.80}"
            )
    inputs = list(inputs)
    before = []
    for i, position in aliases.items():
        before.append(_copy(inputs[position], outputs[i]))
        inputs[position] = outputs[i]
    before += [_copy(None, outputs[i]) for i in sorted(counted)]
    grid, block, (shared,), scalars = (
        [as_size(dim_of(size)) for size in sizes]
        for sizes in (
            (how.grid_x, how.grid_y, how.grid_z),
            (how.block_x, how.block_y, how.block_z),
            [how.shared_mem],
            extra or (),
        )
    )
    name, ptx = (x if isinstance(x, str) else x.decode() for x in (name, ptx))
    arguments = *inputs, *scalars, *outputs
    return [*before, launches.Ptx(ptx, name, grid, block, *arguments, shared_bytes=shared)]


def _copy(source: launches.Tensor | None, target: launches.Tensor) -> launches.Cuda:
    """With no source, the target gets zeros."""
    nbytes = sym.product(target.dims) * target.dtype.itemsize
    grid = as_size(sym.ceildiv(nbytes, 256))
    return launches.Cuda(_COPY, "copy_bytes", grid, 256, source, target, as_size(nbytes))
