"""Stand-ins for the bindings of cuBLASLt and cuDNN, which compute in NumPy on the mock card.

They follow the libraries' headers: cuBLASLt is column-major, and cuDNN has channels second.
MOCK_SPOILED makes an algorithm go wrong, in the worker too: "refuses", "raises" or "differs".
"""

import contextlib
import ctypes
import enum
import os
import types
from unittest import mock

import numpy as np

from glassrt.runtime.libraries import cublaslt, cudnn
from glassrt.support import dtypes


def view(card, address, dtype, shape, strides):
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    assert address % 16 == 0
    flat = card._memory(address, count * dtype.itemsize).view(dtype)
    return np.ndarray(shape, dtype, flat.view(np.uint8), 0, [n * dtype.itemsize for n in strides])


def spoiled(algorithm):
    return os.environ.get("MOCK_SPOILED") if algorithm == 1 else None


def _set(owner, attribute, address, nbytes):
    """Each attribute's value is the size that it must have."""
    assert nbytes == attribute.value[1]
    owner[attribute.name] = int.from_bytes(ctypes.string_at(address, nbytes), "little")


def _attributes(**sizes):
    return enum.Enum("Attribute", {name: (name, size) for name, size in sizes.items()})


class CublasLt:
    TYPES = {0: dtypes.FLOAT32, 2: dtypes.FLOAT16, 14: dtypes.BFLOAT16, 28: dtypes.FLOAT8}  # noqa: RUF012
    MatmulDescAttribute = _attributes(TRANSA=4, EPILOGUE=4, BIAS_POINTER=8)
    MatmulPreferenceAttribute = _attributes(
        MAX_WORKSPACE_BYTES=8,
        REDUCTION_SCHEME_MASK=4,
        **{f"MIN_ALIGNMENT_{matrix}_BYTES": 4 for matrix in "ABCD"},
    )
    Epilogue = types.SimpleNamespace(BIAS=4)
    ReductionScheme = types.SimpleNamespace(COMPUTE_TYPE=2)
    matmul_heuristic_result_dtype = np.dtype([("algo", "u8", 8), ("state", "i4")], align=True)
    matmul_desc_set_attribute = matmul_preference_set_attribute = staticmethod(_set)
    matmul_preference_create = dict

    def __init__(self, card):
        self.card, self.version, self.handles, self.calls = card, 130100, 0, 0

    def get_version(self):
        return self.version

    def create(self):
        self.card._unsafe_call()
        self.handles += 1
        return self.card._contexts[-1]

    def matmul_desc_create(self, compute_type, scale_type):
        assert (compute_type, scale_type) == (68, 0)
        return {}

    def matmul_preference_destroy(self, preference):
        preference.clear()

    def matrix_layout_create(self, kind, rows, columns, leading):
        assert leading >= rows
        return self.TYPES[kind], (rows, columns), (1, leading)

    def matmul_algo_get_heuristic(self, handle, operation, a, b, c, d, preference, most, to, count):
        assert preference["REDUCTION_SCHEME_MASK"] == 2 and c[0] == d[0]
        found = np.zeros(1 if spoiled(1) == "refuses" else most, self.matmul_heuristic_result_dtype)
        found["algo"][:, 0] = range(len(found))
        ctypes.memmove(to, found.ctypes.data, found.nbytes)
        ctypes.c_int32.from_address(count).value = len(found)

    def matmul(self, handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, *rest):
        (algorithm, workspace, room, stream), card = rest, self.card
        assert handle == card._contexts[-1]
        flaw, settings = spoiled(ctypes.c_uint64.from_address(algorithm).value), dict(operation)
        if flaw == "raises":
            raise RuntimeError("EXECUTION_FAILED (13)")
        alpha, beta = (ctypes.c_float.from_address(x).value for x in (alpha, beta))
        self.calls += 1

        def compute():
            card._memory(workspace, room)[:4096] = 0xFF
            left, right = (view(card, *x).astype(np.float32) for x in ((a, *la), (b, *lb)))
            with np.errstate(invalid="ignore"):
                total = alpha * (left.T if settings.get("TRANSA") else left) @ right
            if beta:
                total += beta * view(card, c, *lc).astype(np.float32)
            if settings.get("EPILOGUE") == 4:
                bias = view(card, settings["BIAS_POINTER"], ld[0], (len(total), 1), (1, 0))
                total += bias.astype(np.float32)
            view(card, d, *ld)[...] = total * (1.01 if flaw == "differs" else 1)

        card._queue(stream, compute)


class Tensor:
    def __init__(self, compute=None, dim=None, stride=None, dtype=None, uid=None):
        self.compute, self.dim, self.stride, self.dtype, self.uid = compute, dim, stride, dtype, uid

    def __getattr__(self, setter):
        name = {"_set_data_type": "dtype"}.get(setter, setter.removeprefix("set_"))
        return lambda value: vars(self).update({name: value}) or self

    def at(self, card, addresses):
        return view(card, addresses[self.uid], self.dtype, self.dim, self.stride)


class Graph:
    def __init__(self, frontend):
        self.frontend, self.card = frontend, frontend.card

    def _make_tensor(self, dim, stride, data_type, uid):
        assert all(stride)
        tensor = Tensor(
            lambda at: tensor.at(self.card, at).astype("f4"), dim, stride, data_type, uid
        )
        return tensor

    def _node(self, function, *operands):
        self.last = Tensor(lambda at: function(*(x.compute(at) for x in operands)))
        return self.last

    def add(self, a, b):
        return self._node(np.add, a, b)

    def identity(self, x):
        return x

    def conv_fprop(self, image, weight, pre_padding, post_padding, stride, dilation):
        def convolve(x, w):
            x, axes = np.pad(x, [(0, 0), (0, 0), *zip(pre_padding, post_padding)]), range(2, x.ndim)
            reach = [(n - 1) * gap + 1 for n, gap in zip(w.shape[2:], dilation)]
            windows = np.lib.stride_tricks.sliding_window_view(x, reach, axes)
            windows = windows[(..., *(slice(None, None, n) for n in stride + dilation))]
            taps = range(x.ndim, windows.ndim)
            return np.moveaxis(np.tensordot(windows, w, ([1, *taps], [1, *axes])), -1, 1)

        return self._node(convolve, image, weight)

    def sdpa(self, q, k, v, generate_stats, attn_scale, use_causal_mask):
        def attend(q, k, v):
            k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = q @ k.swapaxes(2, 3) * attn_scale
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            weights = np.tril(weights) if use_causal_mask else weights
            return weights / weights.sum(-1, keepdims=True) @ v

        return self._node(attend, q, k, v), None

    def get_execution_plan_count(self):
        return 3

    def get_workspace_size_plan_at_index(self, index):
        return 0

    def _execute_plan_at_index(self, addresses, workspace, index, handle):
        def compute():
            self.last.at(self.card, addresses)[...] = self.last.compute(addresses)

        self.frontend.calls += 1
        self.card._queue(self.frontend.streams[handle], compute)

    def _accept(self, *arguments):
        pass

    validate = build_operation_graph = create_execution_plans = build_plan_at_index = _accept
    deselect_numeric_notes = deselect_workspace_greater_than = _accept


class Cudnn:
    data_type = types.SimpleNamespace(
        FLOAT=dtypes.FLOAT32, HALF=dtypes.FLOAT16, BFLOAT16=dtypes.BFLOAT16
    )
    heur_mode = numerical_note = mock.Mock()
    cudnnGraphNotSupportedError = RuntimeError

    def __init__(self, card):
        self.card, self.streams, self.calls = card, {}, 0

    def backend_version(self):
        return 91900

    def create_handle(self):
        self.card._unsafe_call()
        return self.card._contexts[-1]

    def set_stream(self, handle, stream):
        self.streams[handle] = stream

    def pygraph(self, name, io_type, intermediate_type, compute_type, handle):
        return Graph(self)


@contextlib.contextmanager
def standing_in(card):
    libraries = types.SimpleNamespace(cublaslt=CublasLt(card), cudnn=Cudnn(card))
    with (
        mock.patch.object(cublaslt, "binding", lambda: libraries.cublaslt),
        mock.patch.object(cudnn, "binding", lambda: libraries.cudnn),
    ):
        yield libraries
