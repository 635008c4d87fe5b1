"""A libcuda.so.1 whose functions call back into tests/mock_driver, in the test's own process.

Structures are read through cuda-bindings, so one that libglassrt lays out wrongly fails here too.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
import traceback
from ctypes import c_int32, c_uint32, c_uint64
from pathlib import Path

from cuda.bindings import driver as cu

_MOST_ARGUMENTS = 16
_UNKNOWN_ERROR = 999
_ATTRIBUTES_OFFSET = 40  # in a CUlaunchConfig
_NO_DEVICE = 100  # for a child process, which inherits the shim but not the mock
_OWN_PTX = 1  # the mock's one module for it, which stays loaded

# i and q are arguments of 32 and 64 bits. I and Q point to where such results go.
_PLAIN = {
    "cuInit": "i",
    "cuDriverGetVersion": "I",
    "cuDeviceGetCount": "I",
    "cuDeviceTotalMem_v2": "Qi",
    "cuDevicePrimaryCtxRetain": "Qi",
    "cuCtxGetCurrent": "Q",
    "cuCtxGetDevice": "I",
    "cuCtxPushCurrent_v2": "q",
    "cuCtxPopCurrent_v2": "Q",
    "cuMemGetInfo_v2": "QQ",
    "cuMemAlloc_v2": "Qq",
    "cuMemFree_v2": "q",
    "cuMemHostAlloc": "Qqi",
    "cuMemFreeHost": "q",
    "cuMemGetAllocationGranularity": "Qqi",
    "cuMemAddressReserve": "Qqqqq",
    "cuMemAddressFree": "qq",
    "cuMemCreate": "Qqqq",
    "cuMemRelease": "q",
    "cuMemMap": "qqqqq",
    "cuMemUnmap": "qq",
    "cuMemSetAccess": "qqqq",
    "cuMemcpyAsync": "qqqq",
    "cuMemsetD8Async": "qiqq",
    "cuFuncGetAttribute": "Iiq",
    "cuFuncSetAttribute": "qii",
    "cuStreamCreate": "Qi",
    "cuStreamDestroy_v2": "q",
    "cuStreamSynchronize": "q",
    "cuStreamIsCapturing": "qI",
    "cuStreamEndCapture": "qQ",
    "cuStreamBeginCaptureToGraph": "qqqqqi",
    "cuStreamWaitEvent": "qqi",
    "cuEventCreate": "Qi",
    "cuEventDestroy_v2": "q",
    "cuEventRecord": "qq",
    "cuEventSynchronize": "q",
    "cuGraphCreate": "Qi",
    "cuGraphDestroy": "q",
    "cuGraphConditionalHandleCreate": "Qqqii",
    "cuGraphExecDestroy": "q",
    "cuGraphLaunch": "qq",
}
_ERROR_NAMES = {int(error): error.name.encode() for error in cu.CUresult}
_cards = itertools.count(1)


class _Failed(Exception):
    pass


def _low(word):
    return c_int32(word).value


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = int(value)


def _items(address, count, kind=c_uint64):
    return list((kind * count).from_address(address)) if count else []


class Bridge:
    """Has a method for each function that is not plain."""

    def __init__(self, mock):
        self.mock = mock
        self._id_offset = next(_cards) << 32  # no two contexts of a process have one id

    def call(self, name, *arguments):
        status, *results = self.mock._call(name.partition("_v")[0])(*arguments)
        if status:
            raise _Failed(int(status))
        return results[0] if len(results) == 1 else results

    def plain(self, name, *words):
        kinds = list(zip(_PLAIN[name], words))
        given = [_low(word) if kind == "i" else word for kind, word in kinds if kind in "iq"]
        results = self.call(name, *given)
        wanted = [
            (word, c_int32 if kind == "I" else c_uint64) for kind, word in kinds if kind < "a"
        ]
        for (address, kind), result in zip(wanted, [results] if len(wanted) == 1 else results):
            _put(address, result, kind)

    def cuGetErrorName(self, error, name, *_):
        _put(name, ctypes.cast(_ERROR_NAMES[_low(error)], ctypes.c_void_p).value)

    def cuDeviceGetAttribute(self, out, attribute, device, *_):
        attribute = cu.CUdevice_attribute(_low(attribute))
        _put(out, self.call("cuDeviceGetAttribute", attribute, _low(device)), c_int32)

    def cuCtxGetId(self, context, out, *_):
        _put(out, self._id_offset + self.call("cuCtxGetId", context))

    def cuThreadExchangeStreamCaptureMode(self, mode, *_):
        wanted = cu.CUstreamCaptureMode(c_int32.from_address(mode).value)
        _put(mode, self.call("cuThreadExchangeStreamCaptureMode", wanted), c_int32)

    def cuPointerGetAttribute(self, out, attribute, address, *_):
        attribute = cu.CUpointer_attribute(_low(attribute))
        found = self.call("cuPointerGetAttribute", attribute, address)
        _put(out, found, c_uint64 if attribute.name.endswith("BUFFER_ID") else c_int32)

    def cuMemcpy(self, target, source, nbytes, *_):
        self.call("cuMemcpyAsync", target, source, nbytes, 0)
        self.call("cuStreamSynchronize", 0)

    cuMemcpyHtoD_v2 = cuMemcpyDtoH_v2 = cuMemcpy

    def cuLaunchHostFunc(self, stream, function, data, *_):
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
        self.call("_queue", stream, lambda: function(data))

    def cuModuleLoadData(self, out, image, *_):
        """The mock knows the kernels that Python has loaded. Equal headers give equal sizes."""
        known = (x for x in self.mock._kernels if x[:64] == ctypes.string_at(image, 64))
        data = next((x for x in known if x == ctypes.string_at(image, len(x))), None)
        _put(out, self.call("cuModuleLoadData", data or ctypes.string_at(image)))

    def cuModuleUnload(self, module, *_):
        if module != _OWN_PTX:
            self.call("cuModuleUnload", module)

    def cuModuleGetFunction(self, out, module, name, *_):
        _put(out, self.call("cuModuleGetFunction", module, ctypes.string_at(name)))

    def _encode(self, name, out, kind, rank, address, sizes, strides, box, steps, *layout):
        assert out % 64 == 0
        lists = _items(sizes, rank), _items(strides, max(1, rank - 1))
        rest = _items(steps, rank, c_uint32), *map(_low, layout[:4])
        self.call(name, _low(kind), rank, address, *lists, *box, *rest)
        _put(out, address)

    def cuTensorMapEncodeTiled(self, out, kind, rank, address, sizes, strides, box, *rest):
        view = out, kind, _low(rank), address, sizes, strides
        self._encode("cuTensorMapEncodeTiled", *view, [_items(box, _low(rank), c_uint32)], *rest)

    def cuTensorMapEncodeIm2col(self, out, kind, rank, address, sizes, strides, *rest):
        view = out, kind, _low(rank), address, sizes, strides
        box = [*(_items(x, _low(rank) - 2, c_int32) for x in rest[:2]), *map(_low, rest[2:4])]
        self._encode("cuTensorMapEncodeIm2col", *view, box, *rest[4:])

    def cuLaunchKernelEx(self, config, function, pointers, extra, *_):
        read, whole = cu.CUlaunchConfig(_ptr=config), cu.CUlaunchConfig()
        for name in ("gridDim", "blockDim"):
            for axis in "XYZ":
                setattr(whole, name + axis, getattr(read, name + axis))
        whole.sharedMemBytes, whole.hStream = read.sharedMemBytes, read.hStream
        if read.numAttrs:  # cuda-bindings gives only the attributes that it was given itself
            (attribute,) = _items(config + _ATTRIBUTES_OFFSET, read.numAttrs)
            whole.attrs, whole.numAttrs = [cu.CUlaunchAttribute(_ptr=attribute)], 1
        self.call("cuLaunchKernelEx", whole, function, pointers, extra)

    def _add_node(self, name, out, graph, after, count, *rest):
        _put(out, self.call(name, graph, _items(after, count), count, *rest))

    def cuGraphAddKernelNode_v2(self, out, graph, after, count, kernel, *_):
        kernel = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=kernel)
        self._add_node("cuGraphAddKernelNode", out, graph, after, count, kernel)

    def cuGraphAddMemcpyNode(self, out, graph, after, count, row, context, *_):
        row = cu.CUDA_MEMCPY3D(_ptr=row)
        self._add_node("cuGraphAddMemcpyNode", out, graph, after, count, row, context)

    def cuGraphAddMemsetNode(self, out, graph, after, count, row, context, *_):
        row = cu.CUDA_MEMSET_NODE_PARAMS(_ptr=row)
        self._add_node("cuGraphAddMemsetNode", out, graph, after, count, row, context)

    def cuGraphAddNode_v2(self, out, graph, after, edges, count, node, *_):
        node = cu.CUgraphNodeParams(_ptr=node)
        assert node.type == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        _put(out, self.call("cuGraphAddNode", graph, _items(after, count), None, count, node))

    def cuGraphAddDependencies_v2(self, graph, sources, targets, edges, count, *_):
        edges = [cu.CUgraphEdgeData(_ptr=edges + 8 * i) for i in range(count)]
        nodes = _items(sources, count), _items(targets, count)
        self.call("cuGraphAddDependencies", graph, *nodes, edges, count)

    def cuGraphInstantiateWithFlags(self, out, graph, flags, *_):
        _put(out, self.call("cuGraphInstantiate", graph, flags))

    def cuStreamGetCaptureInfo_v3(self, stream, status, number, graph, last, edges, count, *_):
        found = self.call("cuStreamGetCaptureInfo", stream)
        self._last = (c_uint64 * found[5])(*map(int, found[3]))
        _put(status, found[0], c_int32)
        _put(graph, found[2])
        _put(last, ctypes.addressof(self._last))
        _put(count, found[5])

    def cuStreamUpdateCaptureDependencies_v2(self, stream, nodes, edges, count, flags, *_):
        nodes = _items(nodes, count)
        self.call("cuStreamUpdateCaptureDependencies", stream, nodes, None, count, _low(flags))


NAMES = [*_PLAIN, *(name for name in vars(Bridge) if name.startswith("cu"))]
_bridges = []


@ctypes.CFUNCTYPE(c_int32, c_int32, ctypes.POINTER(c_uint64))
def _dispatch(number, words):
    if not _bridges:
        return int(cu.CUresult.CUDA_ERROR_DEINITIALIZED)
    bridge, name, words = _bridges[-1], NAMES[number], words[:_MOST_ARGUMENTS]
    try:
        bridge.plain(name, *words) if name in _PLAIN else getattr(bridge, name)(*words)
    except _Failed as failed:
        return failed.args[0]
    except Exception:
        bridge.mock.crashes.append(traceback.format_exc())
        return _UNKNOWN_ERROR
    return 0


@functools.cache
def library():
    """The path for GLASSRT_CUDA_DRIVER. The driver takes only integers and pointers."""
    folder = Path(tempfile.mkdtemp(prefix="mock-cuda-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    words = [f"a{i}" for i in range(_MOST_ARGUMENTS)]
    parameters, arguments = ", ".join(f"long {word}" for word in words), ", ".join(words)
    source = "int (*dispatch)(int, long*);\n" + "".join(
        f"int {name}({parameters}) {{ long all[] = {{{arguments}}};\n"
        f"return dispatch ? dispatch({number}, all) : {_NO_DEVICE}; }}\n"
        for number, name in enumerate(NAMES)
    )
    path = folder / "libmockcuda.so"
    command = ["gcc", "-x", "c", "-shared", "-fPIC", "-o", path, "-"]
    subprocess.run(command, input=source.encode(), check=True)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "dispatch")
    hook.value = ctypes.cast(_dispatch, ctypes.c_void_p).value
    return path


@contextlib.contextmanager
def serving(mock):
    """Meanwhile the shim's calls go to this MockDriver. Gives the shim's path."""
    _bridges.append(Bridge(mock))
    try:
        yield library()
    finally:
        _bridges.pop()
