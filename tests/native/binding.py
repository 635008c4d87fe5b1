"""libglassrt through ctypes, with the methods of Python's Engine and Context.

So a test is written once, and runs against both runtimes.
"""

import ctypes
import json
import math
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
import onnx

import glassrt

NO_GRAPHS, REPORT_EARLIER_FAULTS = 1, 2


class NeedsPython(glassrt.GlassError):
    pass


class NeedsRoom(glassrt.InputError):
    pass


_ERRORS = {
    1: glassrt.EngineFileError,
    2: NeedsPython,
    3: glassrt.InputError,
    4: NeedsRoom,
    5: glassrt.DeviceError,
    6: glassrt.OutOfMemoryError,
    7: glassrt.PluginError,
    8: AssertionError,
}


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("dims", c_int64 * 16))

    @property
    def sizes(self):
        return tuple(self.dims[: self.rank])


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, c_int32) for name in ("is_input", "dtype", "item_bytes")),
        *((name, Shape) for name in ("shape", "min", "opt", "max")),
        ("order", c_int32 * 16),
        *((name, c_int32) for name in ("holds_sizes", "data_decides_shape")),
    )


class StateInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("shape", Shape),
        ("room", Shape),
        ("address", c_void_p),
    )


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("device_plus_one", c_int32),
        ("plugin_library_count", c_int32),
        ("plugin_libraries", POINTER(c_char_p)),
        ("plugin_host_count", c_int32),
        ("plugin_hosts", c_void_p),
    )


def _dtype(info):
    return onnx.helper.tensor_dtype_to_np_dtype(info.dtype)


class Library:
    def __init__(self, path):
        self.code = ctypes.CDLL(str(path))
        self.code.glassrt_last_error.restype = self.code.glassrt_engine_manifest.restype = c_char_p
        self.code.glassrt_engine_notice.restype = c_char_p
        self.code.glassrt_engine_tensor.restype = POINTER(TensorInfo)

    def call(self, name, *arguments):
        if status := getattr(self.code, f"glassrt_{name}")(*arguments):
            raise _ERRORS[status](self.code.glassrt_last_error().decode(errors="replace"))

    def load(self, source, plugins=(), device=None):
        """From a path, or from bytes."""
        paths = (c_char_p * len(plugins))(*map(os.fsencode, plugins))
        options = LoadOptions(0 if device is None else device + 1, len(paths), paths)
        rest = byref(options), byref(handle := c_void_p())
        if isinstance(source, bytes):
            self.call("engine_from_memory", source, c_size_t(len(source)), *rest)
        else:
            self.call("engine_load", os.fsencode(source), *rest)
        return Engine(self, handle)


class _Closing:
    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Engine(_Closing):
    def __init__(self, library, handle):
        self.library, self.handle, self.contexts = library, handle, []
        code = library.code
        count = code.glassrt_engine_tensor_count(handle)
        self.tensors = [code.glassrt_engine_tensor(handle, i).contents for i in range(count)]
        self.notice = code.glassrt_engine_notice(handle)
        self.metadata = json.loads(code.glassrt_engine_manifest(handle))["metadata"]

    def context(self, graphs=True, flags=0):
        flags |= 0 if graphs else NO_GRAPHS
        self.library.call("context_create", self.handle, flags, byref(handle := c_void_p()))
        self.contexts.append(context := Context(self, handle))
        return context

    def run(self, inputs):
        with self.context() as context:
            return context.run(inputs)

    def close(self):
        for context in self.contexts:
            context.close()
        self.library.code.glassrt_engine_destroy(self.handle)
        self.handle = None


class Context(_Closing):
    def __init__(self, engine, handle):
        self.engine, self.handle = engine, handle
        named = [(info.name.decode(), number, info) for number, info in enumerate(engine.tensors)]
        self._inputs = [x for x in named if x[2].is_input]
        self._outputs = [x for x in named if not x[2].is_input]

    def call(self, name, *arguments):
        self.engine.library.call(f"context_{name}", self.handle, *arguments)

    def shape(self, name, tensor):
        self.call(name, tensor, byref(shape := Shape()))
        return shape.sizes

    def set_shapes(self, shapes, values=None):
        for name, number, _ in self._inputs:
            self.call("set_shape", number, byref(Shape(len(shapes[name]), tuple(shapes[name]))))
            if name in (values or {}):
                self.call("set_values", number, np.asarray(values[name]).tobytes())

    def output_bytes(self, shapes, values=None):
        self.set_shapes(shapes, values)
        found = {name: c_int64() for name, _, _ in self._outputs}
        for name, number, _ in self._outputs:
            self.call("bytes", number, byref(found[name]))
        return {name: nbytes.value for name, nbytes in found.items()}

    def run(self, inputs):
        self.set_shapes({name: np.shape(x) for name, x in inputs.items()})
        arrays = [
            np.asarray(inputs[name], _dtype(info)).transpose(info.order[: info.shape.rank]).copy()
            for name, _, info in self._inputs
        ]
        self.call("run", (c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)))
        results = {}
        for name, number, info in self._outputs:
            shape = self.shape("result_shape", number)
            order = [axis for axis in info.order[: info.shape.rank] if axis < len(shape)]
            stored = np.empty([shape[axis] for axis in order], _dtype(info))
            self.call("read", number, c_void_p(stored.ctypes.data), c_int64(stored.nbytes))
            results[name] = stored.transpose(np.argsort(order))
        return results

    def enqueue(self, inputs, outputs, stream=0):
        """On dense GPU arrays."""
        arrays = {name: x.__cuda_array_interface__ for name, x in (inputs | outputs).items()}
        self.set_shapes({name: x["shape"] for name, x in arrays.items()})
        for name, number, _ in self._inputs + self._outputs:
            if name in arrays:
                self.call("set_address", number, c_void_p(arrays[name]["data"][0]))
        self.call("enqueue", c_void_p(int(stream)))

    def result_shapes(self):
        return {name: self.shape("result_shape", number) for name, number, _ in self._outputs}

    def seed(self, seed):
        self.call("seed", c_uint64(seed))

    def reset_state(self):
        self.call("reset_state")

    @property
    def state(self):
        from glassrt.runtime.cuda import contexts, streams

        found = {}
        for position in range(
            self.engine.library.code.glassrt_engine_state_count(self.engine.handle)
        ):
            self.call("state", position, byref(info := StateInfo()))
            if info.address and math.prod(info.room.sizes):
                with contexts.current(0):
                    room = streams.download(0, info.address, _dtype(info), info.room.sizes)
                found[info.name.decode()] = room[tuple(map(slice, info.shape.sizes))]
        return found

    def close(self):
        self.engine.library.code.glassrt_context_destroy(self.handle)
        self.handle = None
