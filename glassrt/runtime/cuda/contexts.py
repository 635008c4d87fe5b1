"""CUDA contexts. They are the caller's, who may destroy or reset one while we hold things in it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from glassrt.runtime.cuda.driver import KERNEL_FAULTS, check, gpu_properties
from glassrt.support.errors import DeviceError

_BUFFER_ID = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class _Thread(threading.local):
    def __init__(self) -> None:
        self.capture_modes: list[Any] = []  # to go back to


_thread = _Thread()


class CudaContext:
    """Current for a `with` block, in which calls neither fail nor spoil other threads' captures."""

    def __init__(self, number: int, handle: Any, unique_id: int) -> None:
        self.number, self.handle, self._id = number, handle, unique_id
        self.support_functions: dict[str, Any] = {}
        # Even asking about a destroyed context's handle may crash. Asking about an address is
        # safe, so a byte that dies with the context stands witness for it.
        with pushed(handle), allowed_during_capture():
            self._witness = check(cu.cuMemAlloc(1), "starting CUDA")
            self._witness_id = int(check(cu.cuPointerGetAttribute(_BUFFER_ID, self._witness)))

    def is_current(self) -> bool:
        """And so alive. It is the quicker question."""
        failed, found = cu.cuCtxGetId(0)
        return not failed and found == self._id

    def is_alive(self) -> bool:
        failed, found = cu.cuPointerGetAttribute(_BUFFER_ID, self._witness)
        return int(failed) in KERNEL_FAULTS if failed else int(found) == self._witness_id

    def require_alive(self) -> None:
        if not self.is_alive():
            raise DeviceError(
                "the CUDA context that held this engine or array has been destroyed or reset; "
                "load the engine again"
            )

    def __enter__(self) -> None:
        if not self.is_current():
            self.require_alive()
        _push(self.handle)
        before = _exchange_capture_mode(THREAD_LOCAL)
        if before == _RELAXED:
            _exchange_capture_mode(before)
        _thread.capture_modes.append(before)

    def __exit__(self, *exception: object) -> None:
        _exchange_capture_mode(_thread.capture_modes.pop())
        cu.cuCtxPopCurrent()

    def release(self, free: Callable[[Any], object], *handles: Any) -> None:
        """At any time, as garbage is collected. A destroyed context took the handles with it."""
        if self.is_alive():
            with self, allowed_during_capture():
                for handle in handles:
                    free(handle)

    def release_with(self, owner: object, free: Callable[[Any], object], *handles: Any) -> None:
        weakref.finalize(owner, self.release, free, *handles).atexit = False

    def wait_for_all_streams(self) -> None:
        """cuCtxSynchronize would fail during any thread's capture, and make that capture fail.

        Freeing memory waits for the same work, and leaves captures alone.
        """
        with self:
            doing = "waiting for the GPU"
            check(cu.cuMemFree(check(cu.cuMemAlloc(1), doing)), doing)


_known: dict[int, CudaContext] = {}  # by unique id, because handles are used again
_primary: dict[int, Any] = {}  # by GPU


def current(number: int) -> CudaContext:
    """The thread's context if it has one on that GPU, as with PyCUDA, or else the primary one."""
    handle = _primary_context(number)
    failed, device = cu.cuCtxGetDevice()
    if not failed and int(device) == number:
        handle = check(cu.cuCtxGetCurrent())
    key = int(check(cu.cuCtxGetId(handle)))
    context = _known.get(key)
    if context is None or not context.is_alive():
        for dead in [other for other, known in _known.copy().items() if not known.is_alive()]:
            _known.pop(dead, None)
        context = _known[key] = CudaContext(number, handle, key)
    return context


def switched_to(number: int) -> contextlib.AbstractContextManager[None]:
    """Makes that GPU current, if another one is."""
    try:
        failed, device = cu.cuCtxGetDevice()
        stays = failed or int(device) == number
        return contextlib.nullcontext() if stays else pushed(_primary_context(number))
    except (RuntimeError, OSError, DeviceError):  # no such GPU, which the engine will report
        return contextlib.nullcontext()


def _primary_context(number: int) -> Any:
    """Retaining it starts it again after a reset."""
    gpu_properties(number)
    if number not in _primary or not check(cu.cuDevicePrimaryCtxGetState(number))[1]:
        doing = f"starting CUDA on GPU {number}"
        _primary[number] = check(cu.cuDevicePrimaryCtxRetain(number), doing)
    return _primary[number]


@contextlib.contextmanager
def pushed(handle: Any) -> Iterator[None]:
    """For a context that is known to be alive."""
    _push(handle)
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def _push(handle: Any) -> None:
    returned = cu.cuCtxPushCurrent(handle)
    if returned[0] and int(returned[0]) not in KERNEL_FAULTS:  # the next call raises those again
        check(returned)


@contextlib.contextmanager
def allowed_during_capture() -> Iterator[None]:
    """For calls that touch no stream, and that this thread's capture would otherwise die of."""
    before = _exchange_capture_mode(_RELAXED)
    try:
        yield
    finally:
        _exchange_capture_mode(before)


def _exchange_capture_mode(mode: Any) -> Any:
    """It fails in a context that has faulted or is gone, and freeing has to go on there."""
    failed, before = cu.cuThreadExchangeStreamCaptureMode(mode)
    return mode if failed else before
