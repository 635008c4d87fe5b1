"""A CUDA driver over host memory, so that glassrt/runtime/cuda runs with no GPU.

Kernels run in the emulator's interpreter. Work runs as late as it may: when something waits for it,
and the latest first where nothing orders it. So a missing wait gives a wrong answer. Using a
destroyed handle fails the test. The worker that runs steps gets a mock card of its own,
where timing is slow, so build with opt_level=0.
"""

import collections
import contextlib
import gc
import os
import threading
import weakref
from unittest import mock

from cuda.bindings import driver as cu

from glassrt.runner import runner
from glassrt.runtime.commands import Placed, Window
from glassrt.runtime.cuda import contexts, driver, emit, functions
from tests.mock_driver.card import SHARED_KIB, Failure, require
from tests.mock_driver.kernels import Kernels

__all__ = ["SHARED_KIB", "MockDriver"]

# The plain names take other arguments there, and are left to fail for want of a driver.
_NAMES_IN_CUDA_12 = {
    "cuCtxCreate": "cuCtxCreate_v4",
    "cuGraphAddDependencies": "cuGraphAddDependencies_v2",
    "cuGraphAddNode": "cuGraphAddNode_v2",
    "cuStreamUpdateCaptureDependencies": "cuStreamUpdateCaptureDependencies_v2",
}


class MockDriver(Kernels):
    """Takes Card's arguments, and `pinnable_bytes`."""

    def __init__(self, *args, **card):
        super().__init__(*args, **card)
        self.calls = collections.Counter()
        self.failing = {}  # function -> the name of its error, such as OUT_OF_MEMORY
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def installed(self):
        real_load, real_call = functions.Function.load, emit.step_call

        def load(kernel):
            self._kernels[kernel.cubin] = kernel
            return real_load(kernel)

        def step_call(command):
            buffers = ((x, x.buffer if isinstance(x, Placed) else x) for x in command.arguments)
            self._windows = {x.address: own.part for x, own in buffers if isinstance(own, Window)}
            return real_call(command)

        calls = {name: self._call(name) for name in dir(self) if name.startswith("cu")}
        if cu.CUDA_VERSION < 13000:
            calls = {_NAMES_IN_CUDA_12.get(name, name): call for name, call in calls.items()}
        earlier = set(weakref.finalize._registry)
        if contexts._known:
            gc.collect()  # a real GPU's garbage goes back to the real driver
        _forget_the_card()
        with (
            mock.patch.multiple(cu, **calls),
            mock.patch.multiple(contexts, _known={}, _primary={}),
            mock.patch.object(functions.Function, "load", load),
            mock.patch.object(emit, "step_call", step_call),
            mock.patch.object(runner, "WORKER", "tests.mock_driver.worker"),
            mock.patch.dict(os.environ, MOCK_ARCHITECTURE=str(self.architecture)),
        ):
            try:
                yield self
            finally:
                # What outlives the test must not hand our addresses to another driver.
                for finalizer in reversed([*weakref.finalize._registry]):
                    alive = finalizer not in earlier and finalizer.peek()
                    if alive and getattr(alive[1], "__module__", "").startswith("glassrt.runtime"):
                        finalizer.detach()
                _forget_the_card()
            assert not self.crashes

    def _call(self, name):
        def call(*arguments):
            with self._lock:
                self.calls[name] += 1
                try:
                    require(name not in self.failing, self.failing.get(name))
                    result = getattr(self, name)(*arguments)
                except Failure as failure:
                    return getattr(cu.CUresult, f"CUDA_ERROR_{failure}"), None
            values = () if result is None else result if type(result) is tuple else (result,)
            return cu.CUresult.CUDA_SUCCESS, *values

        return call


def _forget_the_card():
    driver.gpu_properties.cache_clear()
    functions._tensor_map.cache_clear()
