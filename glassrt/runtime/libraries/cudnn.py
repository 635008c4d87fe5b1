"""Convolution and attention by cuDNN, through its frontend."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from glassrt.plan.library_calls import AttentionCall, ConvolutionCall
from glassrt.support import dtypes

_EXTENSION = "cudnn._compiled_module"
_TYPES = {dtypes.FLOAT32: "FLOAT", dtypes.FLOAT16: "HALF", dtypes.BFLOAT16: "BFLOAT16"}
_UNWANTED = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")


@functools.cache
def binding() -> Any:
    """Only the frontend's extension module, because its package imports PyTorch."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    package = importlib.util.find_spec("cudnn")
    folders = (package and package.submodule_search_locations) or []
    spec = importlib.machinery.PathFinder.find_spec(_EXTENSION, folders)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("nvidia-cudnn-frontend is not installed")
    for name in ("cudart", "nvrtc", "cudnn"):
        load_nvidia_dynamic_lib(name)
    if _EXTENSION not in sys.modules:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[_EXTENSION] = module
    sys.modules[_EXTENSION]._set_dlhandle_cudnn(ctypes.CDLL("libcudnn.so.9")._handle)
    return sys.modules[_EXTENSION]


def version() -> int:
    return binding().backend_version()


@functools.cache
def _handle(context: Hashable) -> tuple[int, threading.Lock]:
    """It holds the stream, so one thread at a time may use it."""
    return binding().create_handle(), threading.Lock()


def prepare(
    context: Hashable, call: ConvolutionCall | AttentionCall, layouts: Sequence[Any]
) -> Callable[[Sequence[int], int], None]:
    frontend, (handle, lock) = binding(), _handle(context)
    *tensors, workspace = layouts
    with lock:
        frontend.set_stream(handle, 0)  # the last caller's may be gone
        graph = graph_of(call, tensors, handle)
        graph.build_operation_graph()
        graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(frontend.numerical_note, x) for x in _UNWANTED])
        plans = _plans(graph, workspace.shape[0] * workspace.dtype.itemsize)
        index = next((x for rank, x in enumerate(plans) if rank == call.algorithm), None)
    if index is None:
        raise LookupError(f"the heuristic has no such plan. {frontend.get_last_error_string()}")

    def run(addresses: Sequence[int], stream: int) -> None:
        by_uid = {uid: at for uid, at in enumerate(addresses[:-1], 1) if at}
        with lock:
            frontend.set_stream(handle, stream)
            graph._execute_plan_at_index(by_uid, addresses[-1], index, handle)

    return run


def graph_of(call: ConvolutionCall | AttentionCall, tensors: Sequence[Any], handle: int) -> Any:
    """A tensor's uid is its position, from 1 on. All that lies between them is FP32."""
    frontend, is_attention = binding(), isinstance(call, AttentionCall)

    def type_of(dtype: dtypes.DType) -> Any:
        return getattr(frontend.data_type, _TYPES[dtype])

    def ordered(dims: Sequence[int]) -> list[int]:
        return list(dims) if is_attention else [dims[0], dims[-1], *dims[1:-1]]

    wide = type_of(dtypes.FLOAT32)
    graph = frontend.pygraph("glassrt", type_of(tensors[0].dtype), wide, wide, handle)
    *operands, last = tensors
    made = [
        x and graph._make_tensor(ordered(x.shape), ordered(x.strides), type_of(x.dtype), uid=uid)
        for uid, x in enumerate(operands, 1)
    ]
    if isinstance(call, AttentionCall):
        result, _ = graph.sdpa(
            *made, generate_stats=False, attn_scale=call.scale, use_causal_mask=call.causal
        )
    else:
        image, filters, bias, residual = made
        result = graph.conv_fprop(
            image,
            filters,
            pre_padding=list(call.before),
            post_padding=list(call.after),
            stride=list(call.strides),
            dilation=list(call.dilations),
        )
        addends = [x for x in (residual, bias) if x is not None]
        for addend in addends:
            result = graph.add(result, addend)
        if not addends and last.dtype != operands[0].dtype:
            result = graph.identity(result)  # a lone convolution keeps the type of its operands
    result.set_output(True).set_dim(ordered(last.shape)).set_stride(ordered(last.strides))
    result.set_uid(len(tensors))._set_data_type(type_of(last.dtype))
    graph.validate()
    return graph


def _plans(graph: Any, room: int) -> Iterator[int]:
    """The positions of those that can be built, and whose workspace fits."""
    graph.deselect_workspace_greater_than(room)
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(binding().cudnnGraphNotSupportedError, RuntimeError):
            graph.build_plan_at_index(index)
            if graph.get_workspace_size_plan_at_index(index) <= room:
                yield index
