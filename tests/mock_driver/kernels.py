"""Modules and launches. Kernels run in the emulator's interpreter."""

import ctypes
import functools
import itertools
import types

import numpy as np
from cuda.bindings import driver as cu

from glassrt.runtime.commands import Region
from glassrt.targets.interpreter import InterpretedKernel
from tests.mock_driver.card import require
from tests.mock_driver.graphs import Graphs
from tests.mock_driver.memory import Memory

_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}


def _rank(kind):
    """Of a Triton tensor map, whose sizes and strides follow it."""
    return kind.count(",") + 1 if "<" in kind else 0


class Kernels(Memory, Graphs):
    def __init__(self, *args, **card):
        super().__init__(*args, **card)
        self.static_shared_bytes = 0  # of each CUDA C++ kernel, which can be queued but not run
        self.early_launches = 0
        self.carveouts = []  # in percent, for each function that asked for one
        self.encoded = []  # each tensor map's address, sizes, strides and box
        self._kernels, self._entries, self._tensor_maps = {}, {}, {}
        self._windows = {}  # of the launch being made, by their addresses

    def cuModuleLoadData(self, image):
        self._need_context()
        kernel = self._kernels.get(image)
        if kernel is None:  # the runtime's own PTX, which stays loaded
            target = int(image.partition(b".target sm_")[2].split()[0])
            major, minor = map(int, image.partition(b".version ")[2].split()[0].split(b"."))
            require(target <= self.architecture, "INVALID_PTX")
            require((major + 4) * 1000 + 10 * minor <= self.version, "UNSUPPORTED_PTX_VERSION")
            return cu.CUmodule(1)
        # The ELF header's flags hold the architecture, in a place that depends on the ABI version.
        built_for = image[49 if image[8] >= 8 else 48]
        require(built_for == self.architecture, "NO_BINARY_FOR_GPU")
        require(self.version >= 13000 or image[8] < 8 or built_for >= 100, "INVALID_IMAGE")
        return cu.CUmodule(self._new("module", kernel))

    def cuModuleUnload(self, module):
        self._wait_to_free()
        self._drop("module", module)

    def cuModuleGetFunction(self, module, name):
        kernel = None if int(module) == 1 else self._get("module", module)
        entry = types.SimpleNamespace(name=name.decode(), kernel=kernel, static_bytes=0)
        if kernel and kernel.language == "cuda":
            entry.static_bytes = self.static_shared_bytes
        entry.shared_bytes = (48 << 10) - entry.static_bytes
        self._need_context()
        entry.context_id = self._context_ids[self._contexts[-1]]
        self._entries[handle := next(self._numbers)] = entry
        return cu.CUfunction(handle)

    def cuFuncGetAttribute(self, attribute, function):
        return self._entries[int(function)].static_bytes

    def cuFuncSetAttribute(self, function, attribute, nbytes):
        if cu.CUfunction_attribute(attribute).name.endswith("_CARVEOUT"):
            self.carveouts.append(nbytes)
            return
        require(nbytes + self._entries[int(function)].static_bytes <= self._shared_bytes)
        self._entries[int(function)].shared_bytes = nbytes

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, *layout):
        require(self.architecture >= 90, "NOT_SUPPORTED")
        require(address % 16 == 0 and all(int(stride) % 16 == 0 for stride in strides))
        require(all(0 < int(n) <= 1 << 32 for n in sizes) and all(int(n) <= 256 for n in box))
        require(rank == len(sizes) == len(box) and len(strides) >= max(1, rank - 1) and rank <= 5)
        self.encoded.append((address, *([int(n) for n in x] for x in (sizes, strides, box))))
        words = self._tensor_maps.setdefault(address, (ctypes.c_uint64 * 1)(address))
        return types.SimpleNamespace(getPtr=lambda: ctypes.addressof(words))

    def cuTensorMapEncodeIm2col(self, kind, rank, address, sizes, strides, *walk):
        lower, upper, channels, pixels, steps, *layout = walk
        require(3 <= rank == len(steps) == len(lower) + 2 == len(upper) + 2 and pixels <= 1024)
        box = [1] * (rank - 1) + [channels]
        return self.cuTensorMapEncodeTiled(kind, rank, address, sizes, strides, box, steps, *layout)

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        for attribute in config.attrs[: config.numAttrs]:
            require(attribute.id.name.endswith("_PROGRAMMATIC_STREAM_SERIALIZATION"))
            require(self.architecture >= 90, "NOT_SUPPORTED")
            self.early_launches += 1
        self._queue(config.hStream, self._kernel(config, function, pointers), is_kernel=True)

    def cuGraphAddKernelNode(self, graph, after, count, parameters):
        action = self._kernel(parameters, parameters.func, parameters.kernelParams)
        return self._add_node(graph, after, count, action, is_kernel=True)

    def cuGraphAddMemcpyNode(self, graph, after, count, row, context):
        require(row.Height == row.Depth == 1 and self._context(context))
        require(row.srcMemoryType == row.dstMemoryType == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED)
        action = self._copy(row.dstDevice, row.srcDevice, row.WidthInBytes)
        return self._add_node(graph, after, count, action)

    def cuGraphAddMemsetNode(self, graph, after, count, row, context):
        require(row.height == row.elementSize == 1 and row.width and self._context(context))
        return self._add_node(graph, after, count, self._fill(row.dst, row.value, row.width))

    def _kernel(self, config, function, pointers):
        entry = self._entries[int(function)]
        self._require_valid(entry.context_id in self._context_ids.values(), "context's kernel")
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        require(min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16)
        require(config.blockDimX * config.blockDimY * config.blockDimZ <= 1024)
        require(config.sharedMemBytes <= entry.shared_bytes)
        if entry.kernel:
            kinds = entry.kernel.parameters
            count = sum(1 + 2 * _rank(kind) for kind in kinds)
            action = functools.partial(self._interpret, entry.kernel, grid, self._windows)
        else:
            count = {"set_condition": 4, "strided_copy": 53}[entry.name]
            action = getattr(self, f"_{entry.name}")
        return functools.partial(action, *(self.word(pointers, at) for at in range(count)))

    @staticmethod
    def word(pointers, position):
        """The first eight bytes of a launch's argument."""
        place = ctypes.c_uint64.from_address(pointers + 8 * position).value
        return ctypes.c_int64.from_address(place).value

    def _interpret(self, kernel, grid, windows, *words):
        remaining, arguments, skipped = iter(words), [], []
        for kind, word in zip(kernel.parameters, remaining):
            part = Region(word, 0)
            if kind[0] == "*" or "<" in kind:
                part = windows.get(word) or Region(word, self._room(word))
                argument = self._memory(*part)
            else:
                argument = np.array([word]).view(_SCALARS.get(kind, np.uint64))[0].item()
            if "<" in kind:
                sizes, strides = (tuple(itertools.islice(remaining, _rank(kind))) for _ in range(2))
                argument = argument, 0, sizes, strides
            arguments.append(argument)
            skipped.append(part.address - word)
        InterpretedKernel(kernel).run(kernel.name, grid, arguments, skipped)

    def _set_condition(self, handle, condition, status, wanted):
        holds = bool(self._memory(condition, 1)[0])
        self._conditions[handle] = holds == wanted and not self._memory(status, 8).any()

    def _strided_copy(self, target, source, count, itemsize, rank, *table):
        axes = np.array(table[: 3 * rank], np.int64).reshape(rank, 3)
        for index in np.ndindex(*axes[:, 0]):
            to, start = (int(np.dot(index, axes[:, side])) for side in (1, 2))
            self._memory(target + to, itemsize)[:] = self._memory(source + start, itemsize)
