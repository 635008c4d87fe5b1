"""Kernels loaded on a GPU, and their arguments packed for a launch or a graph's node."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from glassrt.plan.plan import Kernel, TmaTile
from glassrt.runtime.commands import Launch, Placed, StridedCopy
from glassrt.runtime.cuda.contexts import CudaContext
from glassrt.runtime.cuda.driver import check, has_conditional_nodes
from glassrt.support.errors import DeviceError, InputError

_TRITON_SCRATCH_POINTERS = (0, 0)  # every Triton kernel ends with two, which ours never use
_MOST_AXES = 16
_DEFAULT_SHARED_BYTES = 48 << 10
_COPY_THREADS = 256
_CARVEOUT_PERCENT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT


class Arguments:
    """The pointers that the driver takes. It reads as many bytes at each as that parameter has."""

    def __init__(self, words: array[int], structures: Mapping[int, Any]) -> None:
        """`structures`, such as tensor maps, are passed by value in place of the words there."""
        start, count = words.buffer_info()
        pointers = array("Q", range(start, start + 8 * count, 8))
        for position, structure in structures.items():
            pointers[position] = structure.getPtr()
        self.address = pointers.buffer_info()[0]
        self._keep_alive = words, structures, pointers


@dataclass
class KernelCall:
    handle: Any
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int
    arguments: Arguments
    doing: str  # for an error
    waits: bool = False  # as its Function does

    def sized(self, launch: Any) -> Any:
        """Fills in the fields that a launch's configuration and a node's parameters share."""
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = self.grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.block
        launch.sharedMemBytes = self.shared_bytes
        return launch


@dataclass(frozen=True)
class Function:
    module: Any
    handle: Any
    threads: int
    shared_bytes: int = 0
    waits: bool = False  # for the kernel before it, and so may be launched early
    kernel: Kernel | None = None  # None for the runtime's own
    static_bytes: int = 0  # of __shared__ arrays, which only CUDA C++ declares

    @classmethod
    def load(cls, kernel: Kernel) -> Function:
        doing = f"loading a {kernel.name} kernel of {len(kernel.cubin):,} bytes"
        module = check(cu.cuModuleLoadData(kernel.cubin), doing)
        entry = kernel.entry or kernel.name
        try:  # the driver loads lazily, so memory can run out here too
            handle = check(cu.cuModuleGetFunction(module, entry.encode()), doing)
            static_bytes = _static_shared_bytes(handle, kernel)
            _allow_shared_memory(handle, kernel.shared_bytes, static_bytes)
            if kernel.prefers_shared_memory:
                check(cu.cuFuncSetAttribute(handle, _CARVEOUT_PERCENT, 100), doing)
        except DeviceError:
            cu.cuModuleUnload(module)
            raise
        threads, waits = 32 * kernel.launch_warps, kernel.dependent_launch
        return cls(module, handle, threads, kernel.shared_bytes, waits, kernel, static_bytes)

    def call(self, grid: int, words: Sequence[int], name: str) -> KernelCall:
        """Of one of the runtime's own kernels."""
        arguments, block = Arguments(array("q", words), {}), (self.threads, 1, 1)
        return KernelCall(self.handle, (grid, 1, 1), block, 0, arguments, f'launching "{name}"')


def step_call(launch: Launch) -> KernelCall:
    function: Function = launch.function
    kernel = function.kernel
    assert kernel is not None
    words: list[int] = []
    tensor_maps: dict[int, Any] = {}
    for kind, argument in zip(kernel.parameters, launch.arguments):
        if isinstance(argument, Placed):
            tile, shape, strides = (
                kernel.tma_tiles[len(tensor_maps)],
                argument.shape,
                argument.strides,
            )
            tensor_maps[len(words)] = _tensor_map(argument.address, shape, strides, tile)
            # Triton passes the sizes and strides again, after the map.
            words += [0, *shape, *strides] if kernel.language == "triton" else [0]
        else:
            words.append(_word(kind, argument))
    if kernel.language == "triton":
        words += _TRITON_SCRATCH_POINTERS
    _allow_shared_memory(function.handle, launch.shared_bytes, function.static_bytes)
    block = launch.threads or (function.threads, 1, 1)
    return KernelCall(
        function.handle,
        launch.grid,
        block,
        launch.shared_bytes or function.shared_bytes,
        Arguments(array("Q", words), tensor_maps),
        f'launching "{launch.name}" with the grid {launch.grid} and the block {block}',
        function.waits,
    )


def _word(kind: str, argument: Any) -> int:
    if kind[0] == "*":
        return getattr(argument, "address", 0) % (1 << 64)
    if kind == "fp32":
        return int(np.array(argument, np.float32).view(np.uint32))
    if kind == "fp64":
        return struct.unpack("Q", struct.pack("d", argument))[0]
    return int(argument) % (1 << 64)


def _static_shared_bytes(handle: Any, kernel: Kernel) -> int:
    if kernel.language == "triton":
        return 0
    size = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    return int(check(cu.cuFuncGetAttribute(size, handle)))


def _allow_shared_memory(handle: Any, nbytes: int, static_bytes: int) -> None:
    if nbytes and nbytes + static_bytes > _DEFAULT_SHARED_BYTES:  # the default covers both kinds
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(handle, limit, nbytes), f"asking for {nbytes} shared bytes")


@functools.lru_cache(maxsize=4096)
def _tensor_map(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], tile: TmaTile
) -> Any:
    # Only the size of an element matters to a copy. The driver has the innermost axis first.
    kind = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[tile.itemsize]
    outer = strides[-2::-1] or (0,)  # one axis has no stride, but the driver wants an array
    steps = [1] * len(shape)
    encode: Any = cu.cuTensorMapEncodeTiled
    box: list[Any] = [[cu.cuuint32_t(size) for size in reversed(tile.box)]]
    if im2col := tile.im2col:
        encode, steps = cu.cuTensorMapEncodeIm2col, [1, *reversed(im2col.strides), 1]
        box = [list(im2col.lower[::-1]), list(im2col.upper[::-1]), *reversed(tile.box)]
    encoded = encode(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(shape),
        address,
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride * tile.itemsize) for stride in outer],
        *box,
        list(map(cu.cuuint32_t, steps)),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(tile.swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return check(encoded, "encoding a tensor map for TMA")


def support_functions(context: CudaContext) -> dict[str, Function]:
    """The runtime's own kernels."""

    def load(name: str, threads: int) -> Function:
        text = resources.files(__package__).joinpath(f"{name}.ptx").read_bytes() + b"\0"
        module = check(cu.cuModuleLoadData(text), "loading the runtime's own kernels")
        return Function(module, check(cu.cuModuleGetFunction(module, name.encode())), threads)

    if not context.support_functions:
        with context:
            functions = {"strided_copy": load("strided_copy", _COPY_THREADS)}
            if has_conditional_nodes(context.number):
                functions["set_condition"] = load("set_condition", 1)
        context.support_functions = functions
    return context.support_functions


def strided_copy_call(context: CudaContext, copy: StridedCopy) -> KernelCall:
    axes = [
        axis for axis in zip(copy.shape, copy.target_strides, copy.source_strides) if axis[0] != 1
    ]
    if len(axes) > _MOST_AXES:
        raise InputError(f'"{copy.name}" is strided and has more than {_MOST_AXES} axes')
    count = int(np.prod(copy.shape, dtype=np.int64))
    table = [word for axis in reversed(axes) for word in axis]
    # The table is the last argument, so its words simply follow.
    words = [copy.target, copy.source, count, copy.itemsize, len(axes), *table]
    words += [0] * (3 * _MOST_AXES - len(table))
    function = support_functions(context)["strided_copy"]
    return function.call(-(-count // _COPY_THREADS), words, copy.name)
