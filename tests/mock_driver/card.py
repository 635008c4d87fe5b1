"""The card, its context, and the handles of all that a process holds."""

import collections
import itertools
import threading

from cuda.bindings import driver as cu

_CONTEXT = 0xC0
# KiB of shared memory that one block may ask for.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Failure(Exception):
    """Becomes the status of the call."""


def require(holds, error="INVALID_VALUE"):
    if not holds:
        raise Failure(error)


class Card:
    def __init__(self, architecture=90, memory_bytes=256 << 20, version=13000, name="Mock GPU"):
        self.architecture, self.version, self.name = architecture, version, name
        self.memory_bytes = memory_bytes
        self._held = collections.defaultdict(dict)  # kind -> handle or address -> object
        self._numbers = itertools.count(16)
        self._thread = threading.local()
        self._dead = False

    def holdings(self):
        """How many of each resource the process has, to compare before and after."""
        return {kind: len(held) for kind, held in self._held.items() if held}

    def _new(self, kind, thing):
        self._held[kind][handle := next(self._numbers)] = thing
        return handle

    def _get(self, kind, handle):
        require(int(handle) in self._held[kind], "INVALID_HANDLE")
        return self._held[kind][int(handle)]

    def _drop(self, kind, handle):
        self._get(kind, handle)
        del self._held[kind][int(handle)]

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, number):
        require(number == 0, "INVALID_DEVICE")
        return cu.CUdevice(0)

    def cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def cuDeviceTotalMem(self, device):
        return self.memory_bytes

    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": self.architecture % 10,
            "MULTIPROCESSOR_COUNT": 1,  # which gives large tiles, the fastest to interpret
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self._shared_bytes,
            "L2_CACHE_SIZE": 1 << 16,
            "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
        }.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    @property
    def _shared_bytes(self):
        return SHARED_KIB.get(self.architecture, 48) << 10

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _need_context(self):
        require(self._contexts, "INVALID_CONTEXT")
        require(not self._dead, "ILLEGAL_ADDRESS")

    def cuDevicePrimaryCtxRetain(self, device):
        return cu.CUcontext(_CONTEXT)

    def cuCtxGetCurrent(self):
        return cu.CUcontext(_CONTEXT if self._contexts else 0)

    def cuCtxGetDevice(self):
        self._need_context()
        return cu.CUdevice(0)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self):
        require(self._contexts, "INVALID_CONTEXT")
        return self._contexts.pop()
